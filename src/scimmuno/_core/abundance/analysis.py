"""The steps of DA-seq, from neighborhoods to differentially abundant cells."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from scimmuno._core.inference.design import Design
from scimmuno._core.inference.model import is_testable
from scimmuno._core.neighbors.communities import EdgeSource, SharedNeighbors, build_shared_neighbors
from scimmuno._core.parallel import limit_blas_threads

from .delineation import find_members
from .evidence import Evidence, compute_evidence
from .local_statistics import compute_local_statistics
from .measure import compute_cell_level_thresholds, compute_da_measure, compute_group_weights, measure_cells
from .neighborhoods import Neighborhoods
from .populations import Populations, find_populations

DEFAULT_RESOLUTION = 0.1


@dataclass(frozen=True)
class CellStatistics:
    """Arrays of shape (n_cells,), unless stated otherwise. Without a test, the test statistics are NaN."""

    scores: NDArray[np.float32]
    """Shape (n_cells, n_scales)."""
    measure: NDArray[np.float64]
    direction: NDArray[np.intp]
    """1 or -1 for a differentially abundant cell, otherwise 0."""
    qvalue: NDArray[np.float64]
    t: NDArray[np.float64]
    log2fc: NDArray[np.float64]
    pvalue: NDArray[np.float64]
    """Adjusted for the family-wise error rate over all cells."""

    def copy_from(self, other: "CellStatistics", mask: NDArray[np.bool_]) -> None:
        for field in fields(self):
            getattr(self, field.name)[mask] = getattr(other, field.name)[mask]


@dataclass(frozen=True)
class DaseqResult:
    """Each compared cell's statistics, for the design in which it differs most."""

    cells: CellStatistics
    design_index: NDArray[np.intp]
    """That design, shape (n_cells,)."""
    enriched_index: NDArray[np.intp]
    """The design in which the cell's population has the largest positive effect, shape (n_cells,)."""
    global_pvalue: float = np.nan
    evidence: Evidence | None = None
    """That of the most significant design."""
    is_subject_specific: NDArray[np.bool_] | None = None
    thresholds: tuple[float, float] | None = None
    """The limits of the measure that replace ``evidence`` if the designs are not testable."""


class _StrongestDesign:
    """Keeps each cell's statistics from the design with the largest ``strength``, of those added so far."""

    def __init__(self, cell_count: int) -> None:
        self.index = np.zeros(cell_count, np.intp)
        self._design_count = 0

    def add_design(self, cells: CellStatistics, strength: NDArray[np.float64]) -> None:
        if self._design_count:
            is_stronger = strength > self._strength
            self.cells.copy_from(cells, is_stronger)
            self.index[is_stronger] = self._design_count
            strength = np.maximum(strength, self._strength)
        else:
            self.cells: CellStatistics = cells
        self._strength: NDArray[np.float64] = strength
        self._design_count += 1


def _describe_cells(
    neighborhoods: Neighborhoods, designs: Sequence[Design], sample: NDArray, rng: np.random.Generator, n_jobs: int
) -> DaseqResult:
    """Call cells by the thresholds of Zhao et al. (2021), who permute labels over cells."""
    strongest = _StrongestDesign(len(sample))
    enrichment = []
    thresholds = []
    for design in designs:
        weights = compute_group_weights(design, np.bincount(sample))
        scores, measure = measure_cells(neighborhoods, sample, weights, rng, n_jobs=n_jobs)
        thresholds.append(compute_cell_level_thresholds(neighborhoods, sample, weights, rng, n_jobs=n_jobs))
        direction = (measure > thresholds[-1][1]).astype(np.intp) - (measure < thresholds[-1][0])
        enrichment.append(measure.copy())
        missing = np.full((4, len(sample)), np.nan)
        strongest.add_design(CellStatistics(scores, measure, direction, *missing), np.abs(measure))
    limits = (float(np.min(thresholds)), float(np.max(thresholds)))
    return DaseqResult(strongest.cells, strongest.index, np.argmax(enrichment, axis=0), thresholds=limits)


def _test_cells(
    neighborhoods: Neighborhoods,
    designs: Sequence[Design],
    sample: NDArray[np.intp],
    edge_source: EdgeSource,
    rng: np.random.Generator,
    *,
    fdr: float,
    n_permutations: int,
    n_jobs: int,
) -> DaseqResult:
    """Test the same populations in each design, with Bonferroni's correction for the number of designs."""
    strongest = _StrongestDesign(len(sample))
    populations: Populations | None = None
    evidences = []
    for design in designs:
        weights = compute_group_weights(design, np.bincount(sample))
        local = compute_local_statistics(neighborhoods, design, sample, weights, n_jobs=n_jobs)
        if populations is None:
            node_graph = neighborhoods.build_node_graph(edge_source, n_jobs=n_jobs)
            populations = find_populations(node_graph, rng, n_jobs=n_jobs)
        evidence = compute_evidence(populations, design, sample, rng, n_permutations=n_permutations, n_jobs=n_jobs)
        evidences.append(evidence)
        is_member = find_members(populations, evidence, local, sample, rng)
        significance = evidence.compute_significance(populations.node, is_member)
        pvalue, qvalue = (np.minimum(values * len(designs), 1) for values in significance)
        t = evidence.t[populations.node]
        direction = np.sign(t).astype(np.intp) * (qvalue <= fdr)
        measure = compute_da_measure(local.scores, sample, weights, rng)
        cells = CellStatistics(local.scores, measure, direction, qvalue, t, local.log2fc, pvalue)
        strongest.add_design(cells, evidence.node_evidence[populations.node])
    assert populations is not None
    best_set = np.array([evidence.best_set for evidence in evidences])[strongest.index, populations.node]
    enriched_index = np.argmax([evidence.set_t for evidence in evidences], axis=0)[best_set]
    enriched_index = np.where(strongest.cells.t > 0, strongest.index, enriched_index)
    evidence = min(evidences, key=lambda evidence: evidence.global_pvalue)
    global_pvalue = min(evidence.global_pvalue * len(designs), 1)
    return DaseqResult(
        strongest.cells, strongest.index, enriched_index, global_pvalue, evidence, local.is_subject_specific
    )


@limit_blas_threads()
def run_daseq(
    neighborhoods: Neighborhoods,
    designs: Sequence[Design],
    sample: NDArray[np.intp],
    edge_source: EdgeSource,
    rng: np.random.Generator,
    *,
    fdr: float,
    n_permutations: int,
    graph_seed: int,
    n_jobs: int,
) -> tuple[DaseqResult, SharedNeighbors]:
    """Compute the DA measure of each cell, test it, and build the graph of the significant cells.

    ``designs`` span the hypothesis, such as each group against the rest. ``sample`` has shape (n_cells,), and indexes
    their rows. If they are testable, ``direction = sign(t) * (qvalue <= fdr)``, for the `compute_evidence` of the cells
    that `find_members` keeps.
    """
    if all(map(is_testable, designs)):
        result = _test_cells(
            neighborhoods, designs, sample, edge_source, rng, fdr=fdr, n_permutations=n_permutations, n_jobs=n_jobs
        )
    else:
        result = _describe_cells(neighborhoods, designs, sample, rng, n_jobs)
    graph = build_shared_neighbors(
        edge_source, result.cells.direction, graph_seed, precomputed=neighborhoods.nearest, n_jobs=n_jobs
    )
    return result, graph
