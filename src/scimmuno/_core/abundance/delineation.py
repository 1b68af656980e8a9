"""The cells that belong to a differentially abundant population.

A set that merely overlaps such a population has evidence too, and passes it to all of its cells. The labels of the
cells themselves show where the effect ends.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

from scimmuno._core.aggregate import compact_codes, list_group_members
from scimmuno._core.logistic import fit_ridge_logistic

from .evidence import Evidence, find_row_maxima
from .local_statistics import LocalStatistics
from .populations import Populations

_MIN_RELATIVE_EFFECT = 0.625
"""A smoothed step has its edge at half its height. Slightly more trades recall for precision; see the benchmarks."""
_SUFFICIENT_SCORE = 0.5
"""Half the height of the highest possible step: a threefold change is not a boundary, however strong its peak."""
_MIN_RELATIVE_SET_EFFECT = 0.25
_SEPARATE_QUANTILE = 0.95
"""A population beside a peak is a finding of its own at an adjusted p-value of 0.05."""
_RELATIVE_SET_SIZES = (0.25, 1.2)
_MIN_CORE_CELLS = 10
_MAX_FIT_CELLS = 20_000
_PRIOR_CELLS = 10


def _find_peaks(populations: Populations, evidence: Evidence) -> NDArray[np.intp]:
    """Return each node's peak: follow its best set to that set's node with the most evidence, and repeat."""
    peak = np.arange(len(evidence.t))
    set_leaves = csr_matrix(populations.leaf_sets.T)
    leaf_nodes = csr_matrix(populations.node_leaves.T)
    for sign in (1, -1):
        has_sign = np.sign(evidence.t) == sign
        heights = evidence.node_evidence * has_sign
        leaf_peak = find_row_maxima(leaf_nodes, heights)
        set_peak = leaf_peak[find_row_maxima(set_leaves, heights[leaf_peak])]
        target = set_peak[evidence.best_set]
        is_higher = (heights[target] > heights) | ((heights[target] == heights) & (target > np.arange(len(peak))))
        peak = np.where(has_sign & is_higher, target, peak)
    while (peak[peak] != peak).any():
        peak = peak[peak]
    return peak


def _predict_scores(local_scores: NDArray, cell_contrast: NDArray[np.float64], rng: np.random.Generator) -> NDArray:
    """Return each cell's DA score, as a logistic regression of its own label on ``local_scores`` predicts it."""
    rows = rng.permutation(len(local_scores))[:_MAX_FIT_CELLS]
    weight = np.abs(cell_contrast[rows])
    is_upper = cell_contrast[rows] > 0
    if is_upper.any() and (cell_contrast[rows] < 0).any():
        x = (local_scores - local_scores[rows].mean()) / (local_scores[rows].std() + 1e-6)
        terms = np.column_stack([np.ones(len(rows)), x[rows]])
        beta = fit_ridge_logistic(terms, is_upper, weight / weight.sum(), _PRIOR_CELLS / len(rows), np.zeros(2))
        if beta[1] > 0:  # in a uniform population, the labels of the other samples tend to oppose a cell's own
            return np.tanh((beta[0] + beta[1] * x) / 2)
    return np.full(len(local_scores), _compute_score(cell_contrast))


def _compute_score(cell_contrast: NDArray[np.float64]) -> float:
    return cell_contrast.sum() / max(np.abs(cell_contrast).sum(), 1e-300)


def _summarize_peak(
    populations: Populations, set_evidence: NDArray, set_scores: NDArray, peak: int, min_evidence: float
) -> tuple[float, float, NDArray[np.bool_]]:
    """Return the score and size of the sets of ``peak``, weighted by evidence, and the mask of nodes that may belong.

    ``set_evidence`` and ``set_scores`` are positive in the peak's direction. A node is excluded if its own sets of
    about that size hardly differ, as in a distinct population that has evidence only from its union with the peak's.
    It stays if sets without the peak, and with most of its score, give it ``min_evidence``.
    """
    sets = populations.leaf_sets[populations.node_leaves[[peak]].indices].indices
    terms = set_evidence[sets].clip(0)
    score = np.average(set_scores[sets], weights=terms)
    size = np.exp(np.average(np.log(populations.sizes[sets]), weights=terms))
    is_comparable = np.searchsorted(_RELATIVE_SET_SIZES, populations.sizes / size) == 1
    excess = populations.prior * populations.sizes * is_comparable * (set_scores - _MIN_RELATIVE_SET_EFFECT * score)
    own_evidence = set_evidence.clip(0) * (set_scores >= _MIN_RELATIVE_EFFECT * score)
    own_evidence[sets] = 0
    is_separate = populations.sum_over_sets(own_evidence) > min_evidence
    return score, size, (populations.sum_over_sets(excess) >= 0) | is_separate


def find_members(
    populations: Populations,
    evidence: Evidence,
    local: LocalStatistics,
    sample: NDArray[np.intp],
    rng: np.random.Generator,
) -> NDArray[np.bool_]:
    """Return the mask, shape (n_cells,), of the cells that have `_MIN_RELATIVE_EFFECT` of their peak's DA score.

    The candidates are the cells with more evidence than the median null draw has anywhere. Among those of one peak, a
    cell's score is predicted from its neighborhood's. The peak's score is that of its sets or, if they are impure, the
    higher one of half as many cells with the best predictions.
    """
    is_member = np.zeros(len(sample), bool)
    is_candidate = (evidence.node_evidence > np.median(evidence.null_maxima)) & (evidence.t != 0)
    candidates = np.flatnonzero(is_candidate[populations.node])
    if not len(candidates):
        return is_member
    cell_contrast = (local.contrast / np.bincount(sample))[sample]
    node_sums = np.column_stack([np.bincount(populations.node, w) for w in (cell_contrast, np.abs(cell_contrast))])
    difference, total = populations.sum_over_nodes(node_sums).T
    set_scores = difference / total.clip(1e-300)
    min_evidence = float(np.quantile(evidence.null_maxima, _SEPARATE_QUANTILE))
    peaks, cell_peak = compact_codes(_find_peaks(populations, evidence)[populations.node[candidates]])
    for peak, rows in zip(peaks, list_group_members(cell_peak), strict=True):
        sign = np.sign(evidence.t[peak])
        score, size, may_belong = _summarize_peak(
            populations, sign * evidence.set_evidence, sign * set_scores, peak, min_evidence
        )
        cells = candidates[rows][may_belong[populations.node[candidates[rows]]]]
        if len(cells):
            contrast = sign * cell_contrast[cells]
            scores = _predict_scores(sign * local.adjusted_score[cells], contrast, rng)
            core_size = min(len(cells), max(_MIN_CORE_CELLS, int(size / 2)))
            core_score = _compute_score(contrast[scores >= np.partition(scores, -core_size)[-core_size]])
            is_member[cells] = scores >= min(_MIN_RELATIVE_EFFECT * max(score, core_score), _SUFFICIENT_SCORE)
    return is_member
