from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.special import softmax

from scimmuno._core.prediction.features import fit_features
from scimmuno._core.prediction.methods import ALL_METHODS, Method, parse_method
from scimmuno._core.prediction.novelty import fit_novelty
from scimmuno._core.prediction.outcome import ClassOutcome
from scimmuno._core.prediction.validation import cross_validate
from scimmuno._data.accessors import Data
from scimmuno._design.cohort import BatchKey
from scimmuno._docs import inject_docs
from scimmuno._errors import InvalidInputError, format_names
from scimmuno._results.storage import check_key, get_writable_data, store_result
from scimmuno._validation import check_number
from scimmuno.models._prediction.diagnostics import (
    emit_warnings,
    find_confounded_batches,
    list_confounding_notes,
    list_input_notes,
    quote_names,
)
from scimmuno.models._prediction.task import (
    PredictionTask,
    check_unused_arguments,
    list_unused_arguments,
    resolve_method,
    resolve_n_folds,
    resolve_task,
)
from scimmuno.models._prediction.training_data import (
    TrainingData,
    get_storage_arguments,
    list_novelty_requests,
    load_training_data,
)

from .outcome_tables import create_evidence_table, create_metrics_table, create_predictions_table, format_summary


@inject_docs
def predict_outcome(
    adata: Data,
    *,
    target: str | None = None,
    methods: Any = None,
    groupby: str | None = None,
    cv: int | Literal["loo"] | None = None,
    contrast: Any = None,
    n_permutations: int | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    features: str | Iterable[str] | None = None,
    layer: str | None = None,
    population: Any = None,
    tube_key: str | None = None,
    distances: pd.DataFrame | None = None,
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
    key_added: str = "outcome",
    copy: bool = False,
) -> "Data | None":
    """Cross-validate the prediction of a sample-level class, number or survival time, with a permutation test.

    Folds are grouped by subject. See :doc:`/prediction/prediction`. :class:`scimmuno.models.OutcomeModel` fits a
    method for use on new samples.

    Parameters
    ----------
    {adata}
    target
        A categorical or continuous column with one value per sample. Default: the recorded survival outcome, else the
        condition.
    methods
        ``"auto"`` by default, ``"all"``, or one or more of the :doc:`methods </prediction/prediction_methods>`: names,
        scikit-learn estimators, or a mapping from your own names to either. The primary method, which is tested and
        stored as ``headline``, is ``"auto"`` if that is among them, and otherwise the first.
    groupby
        The column of cell types. Default: Leiden clusters, which this function computes.
    cv
        The number of folds, or ``"loo"`` for leave-one-subject-out. Default: ``"loo"`` up to 60 subjects, else 10.
    contrast
        The classes to predict, with the reference last, as in ``("R", "NR")``; or one class, to contrast with the
        design's reference. Default: all.
    n_permutations
        The number of permutations in the test; 0 skips it. Default: 999 for ``"auto"``, and fewer for slower methods.
    options
        Hyperparameters by method, as in ``{"supercell": {"n_cells": 30}}``.
    features, layer
        The features and the layer for mean expression and supercells. Default: all of ``X``. Other methods,
        including ``"auto"``, use the representation.
    population
        The values of ``groupby`` from which supercells are drawn. Default: all cells.
    tube_key
        A column that splits each sample into tubes with their own marker panels.
    distances
        Precomputed distances between samples, for the method ``"maw"`` and the table ``"distances"``.
    duration_key, event_key
        The follow-up time and the event indicator of a :doc:`survival outcome </prediction/survival>`, in place of
        ``target``.
    censored
        A ``target`` that looks like a censored survival time is rejected. Pass False if it is not censored.
    sample_key, subject_key, covariate_keys, batch_key
        Overrides of the design that :func:`scimmuno.pp.setup_cohort` recorded.
    use_rep, n_pcs, neighbors_key
        The representation, as in :func:`daseq`. Gene expression without one is reduced to 30 principal components.
    {random_state}
    {n_jobs}
    {key_added}
    {copy}

    Returns
    -------
    Sets the following, described in :doc:`/reference/results`, and returns the copy if ``copy=True``.

    - ``uns["outcome"]["verdict"]``: a summary of the primary method's result
    - ``uns["outcome"]["metrics"]``: a row per method, with ``auc``, ``r2`` or ``c_index``, its interval and p-value
    - ``uns["outcome"]["predictions"]``: a row per method and sample

    Examples
    --------
    >>> import scimmuno as si
    >>> adata = si.datasets.simulate_cohort(n_subjects=8, n_cells=300, n_genes=200)
    >>> si.tl.predict_outcome(adata)
    >>> bool(adata.uns["outcome"]["metrics"].loc["auto", "pvalue"] < 0.05)
    True
    """
    check_key(adata, key_added, "predict_outcome")
    if n_permutations is not None:
        check_number("n_permutations", n_permutations, 0, 100_000, integer=True)
    task = resolve_task(
        adata,
        target=target,
        contrast=contrast,
        duration_key=duration_key,
        event_key=event_key,
        censored=censored,
        distances=distances,
        groupby=groupby,
        population=population,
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
    named_methods = _resolve_methods(task, methods, options or {})
    n_folds = resolve_n_folds(task, cv)
    primary_name = "auto" if "auto" in named_methods else next(iter(named_methods))
    primary = named_methods[primary_name]
    n_permutations = primary.learner.n_permutations if n_permutations is None else n_permutations
    check_unused_arguments(task, *named_methods.values())
    confounded = find_confounded_batches(adata, task)
    requests = [request for method in named_methods.values() for request in method.requests]
    requests += list_novelty_requests(primary, has_distances=distances is not None)
    training = load_training_data(adata, task, requests)

    result = _evaluate_methods(task, training, named_methods, primary_name, n_folds, n_permutations)

    params = {"n_folds": n_folds, "n_permutations": n_permutations, "options": _format_options(options or {})}
    notes = [*list_confounding_notes(confounded), *result["notes"]]
    uns = {"params": task.params | params, **result, "notes": notes, "confounded": list(confounded)}
    emit_warnings(confounded)
    adata = get_writable_data(adata, copy=copy)
    store_result(adata, key_added, "predict_outcome", uns, **get_storage_arguments(task, training, key_added))
    return adata if copy else None


def _name_methods(methods: Any) -> dict[str, Any]:
    """Return ``methods`` as a mapping: a name keeps itself, and an estimator gets the name of its class."""
    if isinstance(methods, Mapping):
        return {str(name): method for name, method in methods.items()}
    is_single = hasattr(methods, "fit") or not isinstance(methods, Iterable) or isinstance(methods, str)
    is_estimator_with_tables = (
        isinstance(methods, tuple) and len(methods) == 2 and hasattr(methods[0], "fit") and isinstance(methods[1], str)
    )
    methods = [methods] if is_single or is_estimator_with_tables else list(methods)
    names = [
        str(method) if isinstance(method, str) else type(method[0] if isinstance(method, tuple) else method).__name__
        for method in methods
    ]
    if len(set(names)) < len(names):
        raise InvalidInputError(f"`methods` has duplicate names: {format_names(names)}.", "Pass it as a mapping.")
    return dict(zip(names, methods, strict=True))


def _resolve_methods(task: PredictionTask, methods: Any, options: Mapping[str, Mapping[str, Any]]) -> dict[str, Method]:
    """Return the methods by the names of their rows in the metrics table."""
    if methods is None:
        methods = "auto" if task.distances is None else "maw"
    if isinstance(methods, str) and methods == "all":
        methods = [
            name
            for name in ALL_METHODS
            if isinstance(task.outcome, parse_method(name, has_distances=False).learner.outcome_types)
        ]
    methods = _name_methods(methods)
    if not methods:
        raise InvalidInputError("`methods` is empty.", "Omit it for the default.")
    if task.covariate_encoding:
        methods["covariates"] = "covariates"
    if invalid := [name for name, value in options.items() if name not in methods or not isinstance(value, Mapping)]:
        raise InvalidInputError(
            f"`options` must map method names to options, as in {{'forest': {{'n_trees': 100}}}}. It has "
            f"{format_names(invalid)}, and the methods are {format_names(methods)}."
        )
    return {name: resolve_method(task, method, options.get(name)) for name, method in methods.items()}


def _format_options(options: Mapping[str, Mapping[str, Any]]) -> list[str]:
    return [f"{name}: {key}={value}" for name, values in options.items() for key, value in values.items()]


def _evaluate_methods(
    task: PredictionTask,
    training: TrainingData,
    methods: Mapping[str, Method],
    primary_name: str,
    n_folds: int,
    n_permutations: int,
) -> dict[str, Any]:
    """Cross-validate ``methods``, test the primary one, and return the entries of ``uns``."""
    outcome = task.outcome
    primary = methods[primary_name]
    fits = dict(zip(methods, fit_features(methods.values(), training.cells, training.covariates), strict=True))
    results = {
        name: cross_validate(
            method.learner,
            fits[name].features,
            outcome,
            n_folds=n_folds,
            n_permutations=n_permutations if name == primary_name else 0,
            seed=task.seed,
            n_jobs=task.n_jobs,
        )
        for name, method in methods.items()
    }
    novelty_state, novelty = fit_novelty(
        training.cells.values(), primary.novelty_input, task.distances, outcome.subject
    )
    is_outlier = novelty > novelty_state["threshold"]
    novelty_table = pd.DataFrame({"novelty": novelty, "unlike_training": is_outlier})
    metrics = create_metrics_table(task, methods, results)
    notes = list_input_notes(task, training)
    notes += [
        f"The primary method, {quote_names(primary_name)}, does not use the argument {quote_names(name)}."
        for name in list_unused_arguments(task, primary)
    ]
    if is_outlier.any():
        notes.append(f"Unlike all other samples: {quote_names(*task.samples.index[is_outlier])}.")
    outputs = [result.predictions.outputs for result in results.values()]
    return {
        "classes": task.target.classes,
        "headline": primary_name,
        "verdict": format_summary(task, metrics, primary_name),
        "notes": notes,
        "metrics": metrics,
        "predictions": create_predictions_table(task, results, results[primary_name].fold, novelty_table),
        "scores": np.array([result.predictions.scores for result in results.values()]),
        "probabilities": softmax(outputs, axis=2) if isinstance(outcome, ClassOutcome) else None,
        "null": results[primary_name].null_performance,
        "evidence": create_evidence_table(task, primary, fits[primary_name].features),
    }
