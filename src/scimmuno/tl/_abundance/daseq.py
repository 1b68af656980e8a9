import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scimmuno._core.abundance.analysis import DEFAULT_RESOLUTION, DaseqResult, run_daseq
from scimmuno._core.abundance.local_statistics import compute_contrast
from scimmuno._core.abundance.measure import compute_group_weights
from scimmuno._core.abundance.neighborhoods import MetricNeighborhoods, Neighborhoods, compute_default_scales
from scimmuno._core.neighbors.communities import EdgeSource, SharedNeighbors
from scimmuno._core.ordering import scatter_rows
from scimmuno._data.accessors import Data, to_list
from scimmuno._data.features import get_feature_values
from scimmuno._data.representation import Geometry, resolve_geometry
from scimmuno._design.cohort import BatchKey, Cohort, resolve_cohort
from scimmuno._design.contrast import Comparison, compare_expressing
from scimmuno._design.model_matrix import list_formula_keys
from scimmuno._design.question import Question, resolve_question
from scimmuno._design.undeclared import resolve_undeclared
from scimmuno._docs import inject_docs
from scimmuno._errors import Argument, InvalidInputError, Message, TooFewSubjectsWarning
from scimmuno._results.storage import check_key, get_writable_data
from scimmuno._validation import check_number

from .compared_cells import (
    ComparedCells,
    build_graph_neighborhoods,
    build_space,
    find_region_graph,
    order_compared_cells,
)
from .daseq_designs import compares_groups, store_designs
from .daseq_regions import RegionSettings, store_with_regions
from .daseq_tables import CALLS

_MIN_CELLS = 20
_MAX_SCALES = 100
_MAX_PERMUTATIONS = 20_000
_MIN_PERMUTATIONS_PER_DIRECTION = 100
"""With fewer, the correction for many groups or visits would leave no q-value under 0.02."""
# The HTML report shows this text verbatim, so it has no markup.
_UNREPLICATED_NOTE = (
    "There are too few subjects to estimate the variance between subjects: each group needs at least two, and their "
    "number must exceed that of the design terms. Calls use the published cell-level thresholds and describe only "
    "these samples, so all p-values and q-values are missing."
)


@inject_docs
def daseq(
    adata: Data,
    *,
    k: int | Iterable[int] | None = None,
    fdr: float = 0.1,
    threshold: float | None = None,
    resolution: float = DEFAULT_RESOLUTION,
    min_cells: int | None = None,
    groupby: str | None = None,
    contrast: Any = None,
    time_key: str | None = None,
    times: Sequence[Any] | None = None,
    formula: str | None = None,
    marker: str | None = None,
    marker_threshold: float = 0.0,
    layer: str | None = None,
    sample_key: str | None = None,
    condition_key: str | None = None,
    subject_key: str | None = None,
    covariate_keys: str | Iterable[str] | None = None,
    batch_key: BatchKey = None,
    reference: Any = None,
    duration_key: str | None = None,
    event_key: str | None = None,
    use_rep: str | None = None,
    n_pcs: int | None = None,
    neighbors_key: str | None = None,
    n_permutations: int = 999,
    random_state: int = 0,
    n_jobs: int = -1,
    key_added: str = "daseq",
    copy: bool = False,
) -> "Data | None":
    """Test for differential abundance of single cells between groups of subjects, without clustering.

    This computes the DA-seq measure :cite:p:`Zhao2021`, tests the populations of every scale that contain each cell,
    with the subject as the unit of replication, and groups the significant cells into regions.
    See :doc:`/abundance/daseq`.

    Parameters
    ----------
    adata
        An AnnData or MuData with a neighbor graph, a PCA, or a marker panel in ``X``.
    k
        The neighborhood sizes of the measure, in cells. Default: ten, chosen from the numbers of cells and samples.
    fdr
        The false discovery rate of the calls.
    threshold, resolution, min_cells, groupby
        The settings of the regions; see :func:`daseq_regions`, which changes them without refitting.
    {contrast}
    {formula}
    marker
        A feature. If set, cells that do and do not express it are compared within each sample, instead of conditions.
    marker_threshold, layer
        A cell expresses ``marker`` if its value in ``X``, or in ``layer``, is above the threshold.
    {design}
    {representation}
    n_permutations
        The number of null draws. The smallest possible global p-value is ``1 / (n_permutations + 1)``, times the
        number of groups if there are more than two.
    {random_state}
    {n_jobs}
    {key_added}
    {copy}

    Returns
    -------
    Sets the following, described in :doc:`/reference/results`, and returns the copy if ``copy=True``.

    - ``obs["daseq_measure"]``, ``obs["daseq_qvalue"]``, ``obs["daseq_call"]``, ``obs["daseq_region"]``
    - ``obs["daseq_log2fc"]``, ``obs["daseq_t"]``, ``obs["daseq_pvalue"]``, ``obs["daseq_sample"]``
    - ``obsm["daseq_scores"]``
    - ``uns["daseq"]``, with the table ``regions`` and ``global_pvalue``
    - after an overall test, ``obs["daseq_group"]``, ``obs["daseq_contrast"]`` and pairs in ``uns["daseq"]["table"]``

    Examples
    --------
    >>> import scanpy as sc, scimmuno as si
    >>> adata = si.datasets.simulate_cohort(n_subjects=8, n_cells=400)
    >>> sc.pp.normalize_total(adata); sc.pp.log1p(adata); sc.pp.pca(adata, n_comps=15)
    >>> si.tl.daseq(adata, groupby="cell_type")
    >>> adata.uns["daseq"]["regions"].loc["DA1", ["label", "dominant"]].tolist()
    ['more in disease', 'CD8 T']
    """
    check_number("fdr", fdr, 0, 1)
    check_number("n_permutations", n_permutations, 19, _MAX_PERMUTATIONS, integer=True)
    cohort = resolve_cohort(
        adata,
        sample_key=sample_key,
        condition_key=condition_key,
        subject_key=subject_key,
        covariate_keys=covariate_keys,
        batch_key=batch_key,
        reference=reference,
        duration_key=duration_key,
        event_key=event_key,
    )
    check_key(adata, key_added, "daseq")
    cohort = resolve_undeclared(adata, cohort, use_rep=use_rep, ignored_keys=[time_key, *list_formula_keys(formula)])
    if marker is None:
        question = resolve_question(adata, cohort, contrast=contrast, time_key=time_key, times=times, formula=formula)
    else:
        _check_marker_arguments(contrast=contrast, time_key=time_key, formula=formula, duration_key=duration_key)
        question = _ask_about_marker(cohort, marker, get_feature_values(adata, marker, layer), marker_threshold)
    comparison = question.comparisons[0]
    geometry = resolve_geometry(adata, use_rep=use_rep, n_pcs=n_pcs, neighbors_key=neighbors_key)
    scales = _resolve_scales(k, comparison, along_graph=geometry.points is None)
    settings = RegionSettings(threshold, resolution, int(scales[0]) if min_cells is None else min_cells, groupby)
    settings.check_values(adata)

    cells = order_compared_cells(geometry, comparison.cells, comparison.sample)
    if len(question.directions) > 1:
        n_permutations = max(n_permutations, _MIN_PERMUTATIONS_PER_DIRECTION * len(question.directions))
    options = {"fdr": fdr, "n_permutations": n_permutations, "n_jobs": n_jobs}
    result, graph = _run_on_geometry(geometry, cells, question, scales, random_state, options)
    if result.evidence is None:
        warnings.warn(TooFewSubjectsWarning(_UNREPLICATED_NOTE), stacklevel=2)

    params = {
        **question.params,
        "k": scales,
        "fdr": fdr,
        "marker": marker,
        "marker_threshold": None if marker is None else marker_threshold,
        "layer": layer,
        "use_rep": geometry.use_rep,
        "n_pcs": None if geometry.points is None else geometry.points.shape[1],
        "metric": geometry.metric,
        "neighbors_key": neighbors_key,
        "n_permutations": n_permutations,
        "random_state": random_state,
    }
    uns = {"params": params, **store_designs(question), **_summarize_result(result, question, cells)}
    obs = _build_columns(result, cells, question, adata.n_obs)
    scores = scatter_rows(result.cells.scores, cells.rows, adata.n_obs, np.nan)
    region = settings.find_regions(graph, obs, cells.rows, random_state)
    adata = get_writable_data(adata, copy=copy)
    store_with_regions(adata, key_added, uns, obs, scores, region, settings)
    return adata if copy else None


def _check_marker_arguments(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InvalidInputError(
                Message("`marker` replaces the conditions, so it cannot be combined with {}.", Argument(name))
            )


def _ask_about_marker(cohort: Cohort, marker: str, values: NDArray[np.float64], threshold: float) -> Question:
    comparisons = [compare_expressing(cohort, marker, values, threshold)]
    return Question(cohort.drop_survival(), comparisons, None, comparisons, {"condition": marker})


def _run_on_geometry(
    geometry: Geometry,
    cells: ComparedCells,
    question: Question,
    scales: NDArray[np.int64],
    seed: int,
    options: dict[str, Any],
) -> tuple[DaseqResult, SharedNeighbors]:
    """Build the neighborhoods, in the representation or else along the graph, and pass ``options`` to `run_daseq`."""
    rng = np.random.default_rng(seed)
    graph = find_region_graph(geometry, cells)
    neighborhoods: Neighborhoods
    if geometry.points is None:
        assert graph is not None
        neighborhoods = build_graph_neighborhoods(geometry, cells, scales)
        edge_source: EdgeSource = graph
    else:
        space = build_space(geometry, cells)
        neighborhoods = MetricNeighborhoods(space, scales, rng, n_jobs=options["n_jobs"])
        edge_source = space if graph is None else graph
    designs = [direction.design for direction in question.directions]
    return run_daseq(neighborhoods, designs, cells.sample, edge_source, rng, graph_seed=seed, **options)


def _build_columns(result: DaseqResult, cells: ComparedCells, question: Question, n_obs: int) -> dict[str, Any]:
    """Return the columns of ``obs``, by suffix. Cells that were not compared have missing values and no call."""

    def expand_column(values: NDArray, fill_value: float = np.nan) -> NDArray:
        return scatter_rows(values, cells.rows, n_obs, fill_value)

    statistics = result.cells
    columns = {
        "measure": expand_column(statistics.measure),
        "qvalue": expand_column(statistics.qvalue),
        "call": pd.Categorical.from_codes(np.choose(expand_column(statistics.direction, 0) + 1, [1, 2, 0]), CALLS),
        "log2fc": expand_column(statistics.log2fc),
        "t": expand_column(statistics.t),
        "pvalue": expand_column(statistics.pvalue),
        "sample": pd.Categorical.from_codes(expand_column(cells.sample, -1), question.comparisons[0].samples.index),
    }
    if question.overall is not None:
        titles = pd.Index([direction.effect_labels["title"] for direction in question.directions], dtype=object)
        columns["contrast"] = pd.Categorical.from_codes(expand_column(result.design_index, -1), titles)
    if compares_groups(question):
        groups = pd.Index([direction.group for direction in question.directions], dtype=object)
        codes = np.where(statistics.direction == 0, -1, result.enriched_index)
        columns["group"] = pd.Categorical.from_codes(expand_column(codes, -1), groups)
    return columns


def _summarize_result(result: DaseqResult, question: Question, cells: ComparedCells) -> dict[str, Any]:
    """Return the entries of ``uns`` that describe the samples and the test."""
    samples = question.comparisons[0].samples.copy()
    cells_per_sample = np.bincount(cells.sample)
    if question.overall is None:
        design = question.contrasts[0].design
        samples["contrast"] = compute_contrast(design, cells_per_sample)
        samples["score_weight"] = np.diff(compute_group_weights(design, cells_per_sample), axis=0)[0]
    summary = {"samples": samples, "global_pvalue": result.global_pvalue}
    if (evidence := result.evidence) is None:
        return summary | {"test": "none", "note": _UNREPLICATED_NOTE, "cell_level_range": result.thresholds}
    samples["specific_share"] = np.bincount(cells.sample, result.is_subject_specific) / cells_per_sample
    return summary | {
        "test": "permutation" if evidence.uses_permutations else "rotation",
        "null": {
            "shares": evidence.fractions,
            "observed": _to_deviate(evidence.observed_top),
            "quantiles": _to_deviate(np.quantile(evidence.null_top, [0.05, 0.5, 0.95], axis=0)),
        },
    }


def _to_deviate(evidence: NDArray) -> NDArray[np.float64]:
    """Return ``evidence`` on the scale of a z-score, whose likelihood ratio is ``exp(z^2 / 2)``."""
    return np.sqrt(2 * np.log1p(evidence, dtype=np.float64))


def _resolve_scales(k: int | Iterable[int] | None, comparison: Comparison, *, along_graph: bool) -> NDArray[np.int64]:
    n_cells = len(comparison.cells)
    if n_cells < _MIN_CELLS:
        raise InvalidInputError(f"The compared samples hold {n_cells} cells, and DA-seq needs at least {_MIN_CELLS}.")
    if k is None:
        return compute_default_scales(np.bincount(comparison.sample), along_graph=along_graph)
    sizes = to_list(k)
    if not 0 < len(sizes) <= _MAX_SCALES:
        raise InvalidInputError(f"`k` must hold 1 to {_MAX_SCALES} neighborhood sizes, not {len(sizes)}.")
    for size in sizes:
        check_number("k", size, 2, n_cells - 1, integer=True)
    return np.unique(np.array(sizes, dtype=np.int64))
