from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import pandas as pd

from scimmuno._core.prediction.base import SampleFeatures
from scimmuno._core.prediction.features import FittedFeatures, fit_features
from scimmuno._core.prediction.learners.distance_based import PseudoMixture
from scimmuno._core.prediction.learners.linear import ElasticNet
from scimmuno._core.prediction.methods import DEFAULT_TABLE, Method, parse_tables
from scimmuno._core.prediction.representations.mixtures import ComponentDistances
from scimmuno._core.prediction.stability import SELECTORS, compute_lasso_path, select_with_stability
from scimmuno._data.accessors import Data
from scimmuno._design.cohort import BatchKey
from scimmuno._design.contrast import Comparison, format_group_name
from scimmuno._design.survival import HAZARD_COLUMNS
from scimmuno._docs import inject_docs
from scimmuno._errors import InvalidInputError, format_suggestions
from scimmuno._results.storage import check_key, get_writable_data, store_result
from scimmuno._validation import check_number
from scimmuno.models._prediction.diagnostics import emit_warnings, find_confounded_batches, list_confounding_notes
from scimmuno.models._prediction.task import PredictionTask, check_unused_arguments, resolve_task
from scimmuno.models._prediction.training_data import TrainingData, get_storage_arguments, load_training_data

from .biomarker_tests import (
    add_hazard_ratios,
    fit_mixed_models,
    load_mixed_model_data,
    resolve_comparison,
    screen_candidates,
)

_TESTS = ("univariate", "mixed")


@inject_docs
def biomarkers(
    adata: Data,
    *,
    method: Literal[
        "lasso", "forest", "fisher", "mrmr", "forward", "backward", "components", "univariate", "mixed"
    ] = "lasso",
    table: str = DEFAULT_TABLE,
    n_features: int = 5,
    fdr: float = 0.1,
    target: str | None = None,
    groupby: str | None = None,
    contrast: Any = None,
    features: str | Iterable[str] | None = None,
    layer: str | None = None,
    tube_key: str | None = None,
    duration_key: str | None = None,
    event_key: str | None = None,
    censored: bool | None = None,
    sample_key: str | None = None,
    subject_key: str | None = None,
    covariate_keys: str | Iterable[str] | None = None,
    batch_key: BatchKey = None,
    use_rep: str | None = None,
    n_pcs: int | None = None,
    neighbors_key: str | None = None,
    random_state: int = 0,
    n_jobs: int = -1,
    key_added: str = "biomarkers",
    copy: bool = False,
) -> "Data | None":
    """Find the cell types and features that are associated with an outcome, by feature selection or hypothesis tests.

    The stability of a selection is measured in 30 training folds, each of two thirds of the subjects. See
    :doc:`/prediction/biomarkers`.

    Parameters
    ----------
    {adata}
    method
        ``"univariate"`` and ``"mixed"`` are hypothesis tests, and the others are feature selectors.
    table
        The candidate features: any of ``proportions``, ``means`` and ``type_means``, joined by ``+``. The methods
        ``"components"`` and ``"mixed"`` define their own.
    n_features
        The maximum number of features that a selector selects.
    fdr
        The false discovery rate: a test selects the features with a q-value up to this.
    target, groupby, contrast, features, layer, tube_key, duration_key, event_key, censored
        As in :func:`predict_outcome`.
    sample_key, subject_key, covariate_keys, batch_key, use_rep, n_pcs, neighbors_key, random_state, n_jobs
        As in :func:`predict_outcome`.
    {key_added}
    {copy}

    Returns
    -------
    Sets ``uns["biomarkers"]["table"]``, a row per candidate with the best first, described in
    :doc:`/reference/results`. For survival it has hazard ratios. Returns the copy if ``copy=True``.

    Examples
    --------
    >>> import scimmuno as si
    >>> adata = si.datasets.simulate_cohort(n_subjects=10, n_cells=300, n_genes=200)
    >>> si.tl.biomarkers(adata, groupby="state", table="proportions")
    >>> sorted(adata.uns["biomarkers"]["table"]["feature"][:2])
    ['exhausted abundance', 'memory abundance']
    """
    if method not in (*SELECTORS, *_TESTS):
        raise InvalidInputError(f"There is no method {method!r}.", format_suggestions(method, [*SELECTORS, *_TESTS]))
    check_number("n_features", n_features, 1, integer=True)
    check_number("fdr", fdr, 0, 1)
    check_key(adata, key_added, "biomarkers")
    candidates = Method(parse_tables(table), ElasticNet())
    task = resolve_task(
        adata,
        target=target,
        contrast=contrast,
        duration_key=duration_key,
        event_key=event_key,
        censored=censored,
        groupby=groupby,
        features=features,
        layer=layer,
        tube_key=tube_key,
        sample_key=sample_key,
        subject_key=subject_key,
        covariate_keys=covariate_keys,
        batch_key=batch_key,
        use_rep=use_rep,
        n_pcs=n_pcs,
        neighbors_key=neighbors_key,
        random_state=random_state,
        n_jobs=n_jobs,
    )
    confounded = find_confounded_batches(adata, task)
    entries: dict[str, Any] = {}
    if method == "mixed":
        comparison = resolve_comparison(adata, task)
        training, matrices = load_mixed_model_data(adata, task)
        results = fit_mixed_models(adata, task, training, matrices, comparison)
    else:
        candidates = Method((ComponentDistances(),), PseudoMixture()) if method == "components" else candidates
        check_unused_arguments(task, candidates)
        screening = _resolve_screening(adata, task, method)
        training = load_training_data(adata, task, candidates.requests)
        results, entries = _rank_candidates(task, training, candidates, screening, method, n_features)
    uns = {
        "params": task.params | {"method": method, "table": table, "n_features": n_features, "fdr": fdr},
        "classes": task.target.classes,
        **entries,
        "table": _format_table(task, results, fdr if method in _TESTS else None),
        "notes": list_confounding_notes(confounded),
    }
    emit_warnings(confounded)
    adata = get_writable_data(adata, copy=copy)
    store_result(adata, key_added, "biomarkers", uns, **get_storage_arguments(task, training, key_added))
    return adata if copy else None


def _resolve_screening(data: Data, task: PredictionTask, method: str) -> Comparison | None:
    """Return the design of the univariate tests. For a selector they are optional, and None means there are none."""
    if method == "components":
        return None
    try:
        return resolve_comparison(data, task)
    except InvalidInputError:
        if method in _TESTS:
            raise
        return None


def _rank_candidates(
    task: PredictionTask,
    training: TrainingData,
    candidates: Method,
    screening: Comparison | None,
    method: str,
    max_count: int,
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return a row per candidate feature, and any further entries of ``uns``."""
    (fit,) = fit_features([candidates], training.cells, training.covariates)
    if method == "components":
        return _select_features(task, fit.features, method, max_count), {}
    tests = _test_features(task, training, fit, screening)
    if method in _TESTS:
        return tests, {}
    table = _select_features(task, fit.features, method, max_count).join(
        tests.filter(["label", "qvalue", *HAZARD_COLUMNS])
    )
    if method != "lasso":
        return table, {}
    path = compute_lasso_path(fit.features.values, task.outcome, task.seed)
    path_entries = {
        "penalties": path.penalties,
        "chosen_penalty": path.tuned_penalty,
        "features": [fit.features.names[index] for index in path.indices],
        "coefficients": path.coefficients,
    }
    return table, {"path": path_entries}


def _label_effects(task: PredictionTask, effects: Any) -> pd.Categorical:
    """Return the direction of ``effects``, which have shape (n_features,) or (n_features, n_classes)."""
    key = task.target.key
    labels = [f"higher in {format_group_name(key, name)}" for name in task.target.classes]
    if task.target.survival is not None:
        labels = ["higher with longer survival", "higher with shorter survival"]
    effects = np.asarray(effects)
    codes = effects.argmax(axis=1) if effects.ndim > 1 else np.where(np.isnan(effects), -1, effects > 0)
    return pd.Categorical.from_codes(codes, pd.Index(labels or [f"falls with {key}", f"rises with {key}"]))


def _test_features(
    task: PredictionTask, training: TrainingData, fit: FittedFeatures, screening: Comparison | None
) -> pd.DataFrame:
    """Return each feature's direction and its univariate test. Covariates are adjusted for, not tested."""
    outcome = task.outcome
    covariances = (fit.features.values.T * outcome.weights) @ (outcome.target - outcome.mean)
    table = pd.DataFrame({"feature": fit.features.names})
    if screening is None:
        table = table.assign(effect=np.nan, qvalue=np.nan)
    else:
        table = table.join(screen_candidates(screening, fit.blocks, training.cells))
    features = fit.features
    table = add_hazard_ratios(table, task, features.values[:, : len(table) - features.n_covariates])
    if len(task.target.classes) > 2:
        return table.assign(label=_label_effects(task, covariances / outcome.mean))
    return table.assign(label=_label_effects(task, table["effect"].fillna(pd.Series(covariances[:, -1]))))


def _select_features(task: PredictionTask, features: SampleFeatures, method: str, max_count: int) -> pd.DataFrame:
    selection, frequency = select_with_stability(
        method, features.values, task.outcome, max_count, seed=task.seed, n_jobs=task.n_jobs
    )
    rank = np.full(len(frequency), np.nan)
    rank[selection.indices] = np.arange(len(selection.indices)) + 1
    columns = {"feature": features.names, "chosen": rank > 0, "rank": rank, "frequency": frequency}
    table = pd.DataFrame(columns | selection.statistics)
    return table.sort_values(["rank", "frequency"], ascending=[True, False], kind="stable")


def _format_table(task: PredictionTask, table: pd.DataFrame, fdr: float | None) -> pd.DataFrame:
    """Return ``table`` as it is stored. ``fdr`` is None for a selector, whose table is already ranked."""
    if fdr is not None:
        table = table.assign(chosen=table["qvalue"] <= fdr, label=_label_effects(task, table["effect"]))
        table = table.dropna(subset="pvalue").sort_values(["qvalue", "pvalue"], kind="stable")
    leading_columns = [name for name in ("feature", "label", "chosen") if name in table]
    return table[leading_columns].join(table.drop(columns=leading_columns)).reset_index(drop=True)
