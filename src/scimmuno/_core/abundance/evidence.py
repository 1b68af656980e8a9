"""Each cell's evidence of differential abundance, summed over the populations that contain it, and its significance."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

from scimmuno._core.inference.design import Design
from scimmuno._core.inference.significance import get_top_ranks
from scimmuno._core.ordering import invert_order

from .population_tests import run_population_tests
from .populations import Populations

_NULL_CELL_COUNT = 1024
_NODES_PER_BLOCK = 256
_THRESHOLD_COUNT = 100
_NULL_QUANTILE = 0.95
_TEST_FRACTION = 0.5
"""False calls are of two kinds, which share the FDR equally: false populations, and cells just outside a true one."""
_TIE_FACTOR = 1 - 1e-3  # a draw that repeats the observed labels must count as a tie


@dataclass(frozen=True)
class Evidence:
    """The weighted sum of the likelihood ratios of the sets that contain a node, and its null distribution."""

    node_evidence: NDArray[np.float64]
    """Shape (n_nodes,), from the sets that have the direction of ``t``."""
    set_evidence: NDArray[np.float64]
    """Each set's term of that sum, with the sign of its effect."""
    best_set: NDArray[np.intp]
    """Each node's set with the largest term."""
    t: NDArray[np.float64]
    """The t statistic of ``best_set``."""
    null_maxima: NDArray[np.float32]
    """The largest evidence of any node, shape (n_draws,)."""
    fractions: NDArray[np.float64]
    null_top: NDArray[np.float32]
    """The evidence that each of ``fractions`` of the cells reaches, shape (n_draws, n_fractions)."""
    observed_top: NDArray[np.float64]
    uses_permutations: bool

    @property
    def global_pvalue(self) -> float:
        return float(self.compute_adjusted_pvalues(self.node_evidence.max()))

    def compute_adjusted_pvalues(self, evidence: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the probability that any node reaches ``evidence`` by chance (Westfall and Young 1993)."""
        smaller_count = np.searchsorted(np.sort(self.null_maxima), evidence * _TIE_FACTOR)
        return 1 - smaller_count / (1 + len(self.null_maxima))

    def compute_significance(self, node: NDArray[np.intp], is_member: NDArray[np.bool_]) -> tuple[NDArray, NDArray]:
        """Return each cell's adjusted p-value and its q-value. Both are 1 unless the cell ``is_member``.

        If the fraction R of the cells reaches a threshold, and R* in a null draw, the false discovery rate is estimated
        as in Yekutieli and Benjamini (1999). Where S is zero, it is the adjusted p-value.

            S = max(0, R - 95% quantile of R*),    FDR = mean of R* / (R* + S)

        The q-value is that FDR divided by `_TEST_FRACTION`.
        """
        member_counts = np.bincount(node[is_member], minlength=len(self.t))
        thresholds = np.unique(np.quantile(self.null_maxima, np.linspace(0.5, 1, _THRESHOLD_COUNT)))
        rank = np.searchsorted(thresholds, self.node_evidence * _TIE_FACTOR)
        observed = np.cumsum(np.bincount(rank, member_counts, len(thresholds) + 1)[:0:-1])[::-1] / len(node)
        null = np.r_[0, self.fractions][(self.null_top[:, :, None] >= thresholds).sum(axis=1)]
        true_fraction = observed - np.quantile(null, _NULL_QUANTILE, axis=0)
        fdr = np.where(true_fraction > 0, np.mean(null / (null + true_fraction.clip(1e-30)), axis=0), 1)
        pvalues = self.compute_adjusted_pvalues(self.node_evidence)
        qvalues = np.clip(np.minimum.accumulate(np.r_[1, fdr])[rank], self.global_pvalue, pvalues)
        return np.where(is_member, pvalues[node], 1), np.where(
            is_member, (qvalues / _TEST_FRACTION).clip(max=1)[node], 1
        )


def find_row_maxima(indicators: csr_matrix, values: NDArray) -> NDArray[np.intp]:
    """Return for each row of ``indicators`` its column with the largest of ``values``; any for an empty row."""
    order = np.argsort(values, kind="stable")
    rank = invert_order(order)
    ranks = csr_matrix((rank[indicators.indices], indicators.indices, indicators.indptr), indicators.shape)
    return order[ranks.max(axis=1).toarray().ravel()]


def compute_evidence(
    populations: Populations,
    design: Design,
    sample: NDArray[np.intp],
    rng: np.random.Generator,
    *,
    n_permutations: int,
    n_jobs: int,
) -> Evidence:
    """Test the ``populations``, and combine the tests for each node. ``sample`` has shape (n_cells,)."""
    tests = run_population_tests(populations, design, sample, rng, n_draws=n_permutations, n_jobs=n_jobs)
    terms = populations.prior * tests.ratio
    leaf_best = find_row_maxima(populations.leaf_sets, terms)
    best_set = leaf_best[find_row_maxima(populations.node_leaves, terms[leaf_best])]
    t = tests.t[best_set]
    node_evidence = np.where(
        t > 0, populations.sum_over_sets(terms * (tests.t >= 0)), populations.sum_over_sets(terms * (tests.t <= 0))
    )

    leaf_null = populations.leaf_sets.multiply(populations.prior).astype(np.float32).tocsr() @ tests.null_ratios
    null_maxima = np.zeros(n_permutations, np.float32)
    for start in range(0, len(t), _NODES_PER_BLOCK):
        block = populations.node_leaves[start : start + _NODES_PER_BLOCK] @ leaf_null
        np.maximum(null_maxima, block.max(axis=0), out=null_maxima)
    null_nodes = populations.node[rng.integers(len(sample), size=_NULL_CELL_COUNT)]
    ranks = get_top_ranks(_NULL_CELL_COUNT)
    null_top = np.sort(np.ascontiguousarray((populations.node_leaves[null_nodes] @ leaf_null).T))[:, -ranks]
    return Evidence(
        node_evidence=node_evidence,
        set_evidence=terms * np.sign(tests.t),
        best_set=best_set,
        t=t,
        null_maxima=null_maxima,
        fractions=ranks / _NULL_CELL_COUNT,
        null_top=null_top,
        observed_top=np.sort(node_evidence[null_nodes])[-ranks],
        uses_permutations=tests.uses_permutations,
    )
