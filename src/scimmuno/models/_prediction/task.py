"""The prediction task: the arguments and the cohort's design, resolved into plain values."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scimmuno._core.prediction.base import State
from scimmuno._core.prediction.methods import Method, parse_method
from scimmuno._core.prediction.outcome import Outcome
from scimmuno._data.accessors import Data, to_labels, to_list
from scimmuno._data.conventions import COHORT_KEY
from scimmuno._design.cohort import BatchKey, Cohort, resolve_cohort
from scimmuno._design.covariates import fit_covariate_encoding
from scimmuno._design.leakage import check_no_label_leakage
from scimmuno._design.target import Target, resolve_target
from scimmuno._design.undeclared import resolve_undeclared
from scimmuno._errors import Argument, InvalidInputError, Message, format_names
from scimmuno._pipeline.feature_source import fit_feature_sources
from scimmuno._validation import check_number

from .schema import CellParams

_MAX_LEAVE_ONE_OUT_SUBJECTS = 60
_DEFAULT_N_FOLDS = 10
_INPUTS_BY_ARGUMENT = {
    "features": {"expression", "markers"},
    "layer": {"expression", "markers"},
    "population": {"population"},
}


@dataclass(frozen=True)
class PredictionTask:
    """The outcome and the covariates of the included samples, and the parameters for reading their cells."""

    cohort: Cohort
    target: Target
    cell_params: CellParams
    covariate_encoding: list[State]
    distances: NDArray[np.float64] | None
    n_jobs: int

    @property
    def outcome(self) -> Outcome:
        return self.target.outcome

    @property
    def seed(self) -> int:
        return self.cell_params["random_state"]

    @property
    def samples(self) -> pd.DataFrame:
        """The rows of the cohort's sample table that are included."""
        return self.cohort.table.iloc[self.target.rows]

    @property
    def labels(self) -> pd.DataFrame:
        """The columns ``subject`` and ``truth`` of stored results by sample; for survival, ``event`` and ``batch``."""
        values = self.outcome.values
        classes = self.target.classes
        truth = pd.Categorical.from_codes(values.astype(int), pd.Index(classes)) if classes else values
        columns = {"subject": to_labels(self.samples[self.cohort.subject_key]), "truth": truth}
        if (survival := self.target.survival) is not None:
            columns |= {"truth": survival.duration, "event": survival.event}
            if self.cohort.batch_key is not None:
                columns["batch"] = to_labels(self.samples[self.cohort.batch_key])
        return pd.DataFrame(columns, index=self.samples.index.rename("sample"))

    @property
    def params(self) -> dict[str, Any]:
        """The resolved arguments, as results and model files record them."""
        omitted_names = ["condition_key", "reference"] + ["duration_key", "event_key"] * (self.target.survival is None)
        keys = {name: value for name, value in self.cohort.keys.items() if name not in omitted_names}
        return {"target": self.target.key, **keys, **self.cell_params}


def _to_names(value: Any) -> list[str] | None:
    return None if value is None else [str(name) for name in to_list(value)]


def _resolve_predictor_cohort(data: Data, target: str | None, contrast: Any, **design: Any) -> Cohort:
    """Return the cohort, with neither the target nor the batch among its covariates."""
    recorded_duration_key = None if design["censored"] is False else data.uns.get(COHORT_KEY, {}).get("duration_key")
    design["condition_key"] = None if target == (design["duration_key"] or recorded_duration_key) else target
    cohort = resolve_cohort(data, **design)
    if cohort.duration_key is not None and (design["condition_key"] is not None or contrast is not None):
        if design["duration_key"] is not None or design["event_key"] is not None or cohort.condition_key is None:
            raise InvalidInputError(
                Message(
                    "The outcome is the survival time {}, so `target` and {} do not apply.",
                    repr(cohort.duration_key),
                    Argument("contrast"),
                ),
                "To predict survival in some of the groups, subset the cells.",
            )
        design["condition_key"] = cohort.condition_key  # a contrast names groups of the recorded condition
        cohort = resolve_cohort(data, **design)
    if cohort.duration_key is None and cohort.condition_key in cohort.covariate_keys:
        design["covariate_keys"] = [key for key in cohort.covariate_keys if key != cohort.condition_key]
        cohort = resolve_cohort(data, **design)
    if cohort.batch_key in cohort.covariate_keys:
        raise InvalidInputError(
            f"Column {cohort.batch_key!r} is the batch, which is never a predictor.",
            Message("Remove it from {}.", Argument("covariate_keys")),
        )
    return cohort


def resolve_task(
    data: Data,
    *,
    target: str | None,
    contrast: Any,
    groupby: str | None,
    features: str | Iterable[str] | None,
    layer: str | None,
    tube_key: str | None,
    sample_key: str | None,
    subject_key: str | None,
    covariate_keys: str | Iterable[str] | None,
    batch_key: BatchKey,
    use_rep: str | None,
    n_pcs: int | None,
    neighbors_key: str | None,
    random_state: int,
    n_jobs: int,
    population: Any = None,
    duration_key: str | None = None,
    event_key: str | None = None,
    censored: bool | None = None,
    distances: Any = None,
    min_subjects: int = 3,
) -> PredictionTask:
    """Validate the arguments that :func:`scimmuno.tl.predict_outcome` documents, and resolve them against ``data``."""
    check_number("random_state", random_state, 0, 2**32 - 1, integer=True)
    cohort = _resolve_predictor_cohort(
        data,
        target,
        contrast,
        duration_key=duration_key,
        event_key=event_key,
        sample_key=sample_key,
        subject_key=subject_key,
        covariate_keys=covariate_keys,
        batch_key=batch_key,
        censored=censored,
    )
    cohort = resolve_undeclared(data, cohort, use_rep=use_rep)
    resolved_target = resolve_target(data, cohort, contrast, min_subjects)
    cell_params = CellParams(
        groupby=groupby,
        population=_to_names(population),
        features=_to_names(features),
        layer=layer,
        tube_key=tube_key,
        use_rep=use_rep,
        n_pcs=n_pcs,
        neighbors_key=neighbors_key,
        random_state=int(random_state),
    )
    check_no_label_leakage(data, groupby=groupby)
    if features is not None:  # reports an unknown name even if no method reads the features
        fit_feature_sources(data, cell_params["features"], layer, allow_missing=False)
    samples = cohort.table.iloc[resolved_target.rows]
    distance_matrix = resolve_distances(distances, samples.index)
    covariate_encoding = fit_covariate_encoding(samples[cohort.covariate_keys])
    return PredictionTask(cohort, resolved_target, cell_params, covariate_encoding, distance_matrix, n_jobs)


def resolve_distances(distances: Any, rows: pd.Index, columns: pd.Index | None = None) -> NDArray[np.float64] | None:
    """Return ``distances`` from the samples ``rows`` to ``columns``, or the symmetric ones among ``rows``."""
    if distances is None:
        return None
    if not isinstance(distances, pd.DataFrame):
        raise TypeError("`distances` must be a DataFrame with the sample names as its index and columns.")
    must_be_symmetric = columns is None
    columns = rows if columns is None else columns
    distances = distances.rename(index=str, columns=str)
    for required, available in ((rows, distances.index), (columns, distances.columns)):
        if len(invalid := required.difference(available.drop_duplicates(keep=False))):
            raise InvalidInputError(
                f"`distances` must name each sample once. Missing or duplicated: {format_names(invalid)}."
            )
    values = distances.loc[rows, columns].to_numpy(float)
    if not (np.isfinite(values) & (values >= 0)).all():
        raise InvalidInputError("`distances` must be finite and non-negative.")
    if must_be_symmetric and not np.allclose(values - np.diag(np.diag(values)), values.T, atol=1e-3 * values.max()):
        raise InvalidInputError(
            "`distances` must be symmetric, with zeros on the diagonal.", "Convert similarities to distances first."
        )
    return values


def resolve_method(task: PredictionTask, method: Any, options: Mapping[str, Any] | None) -> Method:
    """Return the parsed ``method`` with its ``options``, after checking that it supports the task."""
    parsed = parse_method(
        method, has_distances=task.distances is not None, is_survival=task.target.survival is not None
    )
    parsed = parsed.with_options(options or {})
    if not isinstance(task.outcome, parsed.learner.outcome_types):
        supported = " and ".join(outcome_type.description for outcome_type in parsed.learner.outcome_types)
        raise InvalidInputError(
            f"Method {method!r} supports only {supported} outcomes, but `target={task.target.key!r}` is "
            f"{task.outcome.description}."
        )
    if not (parsed.representations or task.covariate_encoding):
        raise InvalidInputError(Message("Method 'covariates' needs {}.", Argument("covariate_keys")))
    return parsed


def resolve_n_folds(task: PredictionTask, cv: int | str | None) -> int:
    """Return the number of folds that the argument ``cv`` specifies."""
    n_subjects = task.outcome.n_subjects
    if cv is None or cv == "loo":
        return n_subjects if cv or n_subjects <= _MAX_LEAVE_ONE_OUT_SUBJECTS else _DEFAULT_N_FOLDS
    if isinstance(cv, bool) or not isinstance(cv, int | np.integer) or not 2 <= cv <= n_subjects:
        raise InvalidInputError(
            f"`cv` must be 'loo', or a number of folds from 2 to the {n_subjects} subjects, got {cv!r}."
        )
    return int(cv)


def list_unused_arguments(task: PredictionTask, *methods: Method) -> list[str]:
    """Return the names of the arguments that were passed, and that none of ``methods`` reads."""
    return [
        name
        for name, inputs in _INPUTS_BY_ARGUMENT.items()
        if task.cell_params.get(name) is not None and not any(inputs & method.inputs for method in methods)
    ]


def check_unused_arguments(task: PredictionTask, *methods: Method) -> None:
    """Raise an error for an argument that would have no effect."""
    for name in list_unused_arguments(task, *methods):
        readers = "'supercell'" if name == "population" else "'supercell' and the tables 'means' and 'type_means'"
        raise InvalidInputError(
            f"`{name}` would have no effect: only {readers} can use it.",
            "Select such a method, or subset or transform the data first.",
        )
