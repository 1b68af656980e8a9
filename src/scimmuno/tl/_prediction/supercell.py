from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import pandas as pd

from scimmuno._core.prediction.base import SampleFeatures
from scimmuno._core.prediction.features import fit_features
from scimmuno._core.prediction.learners.supercell_svm import SupercellSvm
from scimmuno._core.prediction.outcome import ClassOutcome
from scimmuno._core.prediction.panel_reduction import cross_validate_panels, rank_markers
from scimmuno._core.prediction.validation import Split, create_splits
from scimmuno._data.accessors import Data, to_list
from scimmuno._design.cohort import BatchKey, get_design_key
from scimmuno._docs import inject_docs
from scimmuno._errors import Argument, InvalidInputError, Message
from scimmuno._results.storage import check_key, get_writable_data, store_result
from scimmuno._validation import check_number
from scimmuno.models._prediction.diagnostics import emit_warnings, find_confounded_batches, list_confounding_notes
from scimmuno.models._prediction.task import resolve_method, resolve_n_folds, resolve_task
from scimmuno.models._prediction.training_data import get_storage_arguments, load_training_data

_DEFAULT_SIZES = (1, 3, 10, 30, 100, 500)


@inject_docs
def supercell(
    adata: Data,
    *,
    n_cells: int | Iterable[int] = _DEFAULT_SIZES,
    n_supercells: int = 100,
    agreement: float = 0.95,
    population: Any = None,
    groupby: str | None = None,
    target: str | None = None,
    contrast: Any = None,
    cv: int | Literal["loo"] | None = None,
    features: str | Iterable[str] | None = None,
    layer: str | None = None,
    tube_key: str | None = None,
    sample_key: str | None = None,
    subject_key: str | None = None,
    batch_key: BatchKey = None,
    use_rep: str | None = None,
    n_pcs: int | None = None,
    neighbors_key: str | None = None,
    random_state: int = 0,
    n_jobs: int = -1,
    key_added: str = "supercell",
    copy: bool = False,
) -> "Data | None":
    """Find the smallest numbers of cells and markers that separate two classes of subjects :cite:p:`Candia2013`.

    A supercell is the mean of random cells of one sample. A linear SVM classifies the supercells, with recursive
    feature elimination inside each cross-validation fold. See :doc:`/prediction/biomarkers`.

    Parameters
    ----------
    {adata}
    n_cells
        The supercell sizes to evaluate. The marker ranking is that of the largest.
    n_supercells
        The number of supercells per sample.
    agreement
        A sample is classified only if more than this fraction of its supercells get the same class.
    population, groupby
        Draw supercells only from the cells whose column ``groupby`` has a value in ``population``.
    target, contrast, cv, features, layer, tube_key
        As in :func:`predict_outcome`. With over 100 features and no selection, the markers are the dimensions of the
        representation.
    sample_key, subject_key, batch_key, use_rep, n_pcs, neighbors_key, random_state, n_jobs
        As in :func:`predict_outcome`.
    {key_added}
    {copy}

    Returns
    -------
    Sets the following, described in :doc:`/reference/results`, and returns the copy if ``copy=True``.

    - ``uns["supercell"]["markers"]``: the markers, best first
    - ``uns["supercell"]["accuracy"]``: held-out results for each number of cells and of markers

    Examples
    --------
    >>> import scimmuno as si
    >>> adata = si.datasets.simulate_cohort(n_subjects=6, n_cells=400, n_genes=200)
    >>> panel = ["PDCD1", "CD3D", "CD14", "NKG7"]
    >>> si.tl.supercell(adata, groupby="cell_type", population="CD8 T", features=panel)
    >>> adata.uns["supercell"]["markers"].loc[0, "marker"]
    'PDCD1'
    """
    for size in (sizes := to_list(n_cells)) or [None]:
        check_number("n_cells", size, 1, 100_000, integer=True)
    check_key(adata, key_added, "supercell")
    task = resolve_task(
        adata,
        target=target or get_design_key(adata, "condition"),
        contrast=contrast,
        groupby=groupby,
        population=population,
        features=features,
        layer=layer,
        tube_key=tube_key,
        sample_key=sample_key,
        subject_key=subject_key,
        covariate_keys=[],
        batch_key=batch_key,
        use_rep=use_rep,
        n_pcs=n_pcs,
        neighbors_key=neighbors_key,
        random_state=random_state,
        n_jobs=n_jobs,
    )
    outcome = task.outcome
    if not isinstance(outcome, ClassOutcome) or outcome.n_classes != 2:
        raise InvalidInputError(
            f"`tl.supercell` needs two classes of {task.target.key!r}.",
            "Pass a column of classes as `target`."
            if task.target.survival is not None
            else Message("Name them in {}.", Argument("contrast")),
        )
    sizes = sorted(set(map(int, sizes)))
    splits = create_splits(outcome, resolve_n_folds(task, cv), task.seed)
    options = {"n_supercells": n_supercells, "agreement": agreement}
    methods = [resolve_method(task, "supercell", options | {"n_cells": size}) for size in sizes]
    confounded = find_confounded_batches(adata, task)
    training = load_training_data(adata, task, methods[0].requests)

    fits = fit_features(methods, training.cells, training.covariates)
    supercells = {size: fit.features for size, fit in zip(sizes, fits, strict=True)}
    uns = {
        "params": task.params | options | {"n_cells": sizes, "n_folds": len(splits)},
        "notes": list_confounding_notes(confounded),
        "samples": task.labels,
        **_evaluate_panels(SupercellSvm(agreement=agreement), supercells, outcome, splits, n_jobs),
    }

    emit_warnings(confounded)
    adata = get_writable_data(adata, copy=copy)
    store_result(adata, key_added, "supercell", uns, **get_storage_arguments(task, training, key_added))
    return adata if copy else None


def _evaluate_panels(
    learner: SupercellSvm,
    supercells: dict[int, SampleFeatures],
    outcome: ClassOutcome,
    splits: list[Split],
    n_jobs: int,
) -> dict[str, Any]:
    """Return the entries of ``uns``, given ``supercells`` by ascending size. All but the accuracy are the largest's."""
    rows = []
    for size, features in supercells.items():
        margins, fold_ranks = cross_validate_panels(learner, features.values, outcome, splits, n_jobs)
        for n_markers, panel_margins in enumerate(margins, 1):
            scores, is_unclassified = learner.pool_margins(panel_margins)
            auc = float(outcome.compute_performance(scores, outcome.values, outcome.weights))
            rates = outcome.compute_call_rates(scores, is_unclassified)
            rows.append({"n_cells": size, "n_markers": n_markers, **rates, "auc": auc})
    ranks, states = rank_markers(learner, features.values, outcome)
    order = np.argsort(ranks)
    slopes = np.array([state["slopes"][:, 1] for state in states])
    weights = slopes[:, order] / np.maximum(np.abs(slopes).sum(axis=1, keepdims=True), 1e-300)
    markers = {
        "marker": np.array(features.names, object)[order],
        "rank": ranks[order],
        "weight": weights[-1],
        "frequency": (fold_ranks <= ranks).mean(axis=0)[order],
    }
    return {
        "markers": pd.DataFrame(markers),
        "weights": weights,
        "accuracy": pd.DataFrame(rows),
        "margins": margins[..., 1].astype(np.float32),
    }
