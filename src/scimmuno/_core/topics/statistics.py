"""Detection of unused and duplicate topics, and subject-level tests of topic proportions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr

from scimmuno._core.aggregate import sum_by_group
from scimmuno._core.inference.design import Design
from scimmuno._core.inference.joint import JointModel, fit_model
from scimmuno._core.inference.model import Estimate
from scimmuno._core.inference.significance import NullDistribution
from scimmuno._core.inference.thinning import compute_balanced_sizes, draw_subsample_mask
from scimmuno._core.ordering import order_rows

UNUSED = -1

_MIN_DOMINANT_CELLS = 5
_MIN_CONCORDANCE = 0.95
_NULL_STATISTICS = 200_000
_JOINT_DRAW_COST = 4
"""A joint test gets this many times fewer null statistics, since each takes longer."""
_MAX_BORROWING = 1.0
_MAX_CELL_COUNT_RATIO = 1.2


def find_representatives(dominant_counts: NDArray[np.intp], loadings: Sequence[NDArray]) -> NDArray[np.intp]:
    """Return for each topic its own index, that of the more used topic that it duplicates, or `UNUSED`.

    ``dominant_counts`` is the number of cells in which each topic is the largest. Two topics are duplicates if their
    loadings a and b have 2 a.b / (a.a + b.b) >= `_MIN_CONCORDANCE` in every modality.

    ``dominant_counts`` and the result have shape (n_topics,), and each of ``loadings`` (n_features, n_topics).
    """
    is_duplicate = np.full((len(dominant_counts), len(dominant_counts)), bool(loadings))
    for products in (matrix.T.astype(np.float64) @ matrix for matrix in loadings):
        is_duplicate &= 2 * products >= _MIN_CONCORDANCE * np.add.outer(np.diag(products), np.diag(products))
    representative = np.full(len(dominant_counts), UNUSED)
    distinct_topics = list[int]()
    for topic in np.argsort(-dominant_counts, kind="stable"):
        if dominant_counts[topic] >= _MIN_DOMINANT_CELLS or not distinct_topics:
            representative[topic] = next((other for other in distinct_topics if is_duplicate[topic, other]), topic)
            distinct_topics += [topic] * int(representative[topic] == topic)
    return representative


def compute_sample_means(
    design: Design, proportions: NDArray, sample: NDArray[np.intp], rng: np.random.Generator
) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Return mean proportions (n_samples, n_topics) and cell counts, subsampled to balance the counts by label.

    ``proportions`` has shape (n_cells, n_topics), ``sample`` (n_cells,), and the counts (n_samples,).
    """
    n_cells = compute_balanced_sizes(design, np.bincount(sample), _MAX_CELL_COUNT_RATIO)
    order = order_rows(proportions, sample)
    subsample_indices = order[draw_subsample_mask(sample[order], n_cells, rng)]
    return sum_by_group(proportions[subsample_indices], sample[subsample_indices], len(n_cells)) / n_cells[
        :, None
    ], n_cells


def estimate_proportion_effects(
    design: Design, means: NDArray[np.float64], n_cells: NDArray[np.intp], rng: np.random.Generator
) -> tuple[Estimate, NDArray[np.float64]]:
    """Return the effects on the mean proportions ``means`` (n_samples, n_topics), and their p-values.

    The means are not transformed, since a square root or a logarithm would be biased in samples with few cells. They
    are skewed, so each p-value is the maximum of the parametric one and two permutation p-values.

    ``n_cells`` has shape (n_samples,), and the p-values (n_topics,).
    """
    std = means.std(axis=0)
    model = fit_model(design, means / std, n_cells, max_borrowing=_MAX_BORROWING)
    estimate = model.estimate_effects(means / std)
    draw_count = min(20_000, _NULL_STATISTICS // len(std))
    # The pooled null distribution resolves small p-values, and each topic's own reflects its skewness.
    if isinstance(model, JointModel):
        null_pvalues = model.draw_null_pvalues(means / std, draw_count // _JOINT_DRAW_COST, rng)
        observed = estimate.pvalue * (1 + 1e-6)  # a draw that repeats the observed labels must count as a tie
        pooled_pvalues = (1 + np.searchsorted(np.sort(null_pvalues, axis=None), observed)) / (1 + null_pvalues.size)
        topic_pvalues = (null_pvalues <= observed).mean(axis=0)
    else:
        draws = model.draw_null_t(means / std, draw_count, rng)
        pooled_pvalues = NullDistribution(draws, model.df).compute_pvalues(estimate.t)
        topic_pvalues = (np.abs(draws) >= np.abs(estimate.t)).mean(axis=0)
    effects = replace(estimate, effect=estimate.effect * std, standard_error=estimate.standard_error * std)
    return effects, np.max([estimate.pvalue, pooled_pvalues, topic_pvalues], axis=0)


def compute_paired_pvalues(differences: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return one-sided t test p-values for a positive mean of each column of ``differences`` (n_subjects, n_topics)."""
    if len(differences) < 2:
        return np.full(differences.shape[1], np.nan)
    error = np.maximum(differences.std(axis=0, ddof=1), 1e-9) / np.sqrt(len(differences))
    return stdtr(len(differences) - 1, -differences.mean(axis=0) / error)
