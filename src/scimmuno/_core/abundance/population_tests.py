"""A subject-level test of each candidate population."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from scipy.special import stdtrit

from scimmuno._core.inference.design import Design
from scimmuno._core.inference.model import SubjectModel
from scimmuno._core.inference.thinning import (
    compute_balanced_sizes,
    compute_common_size,
    compute_thinned_log1p,
    draw_subsample_mask,
)
from scimmuno._core.parallel import run_jobs

from .populations import Populations

_MAX_SIZE_RATIO = 1.5
_MAX_DILUTION = np.log(2)
_MIN_REFERENCE_COUNT = 5
"""From this many cells a sample, log(1 + count) has over 80% of the slope of the logarithm."""
_MEAN_COUNT_BREAKS = (2, 8, 32)
_MIN_SETS_PER_PRIOR = 30
_MAX_SETS_PER_PRIOR = 1000
_MIN_DECORRELATED_COUNT = 2
"""With fewer cells a sample, the variance is mostly sampling noise, which subjects do not share."""
_RIDGE = 0.25
_MODEL_WEIGHTS = (1, 2)
"""Of the plain and the decorrelated test. The latter covers about half of the prior, so both have equal totals."""
_MAX_OBSERVED_LOG_RATIO = 600
_MAX_LOG_RATIO = 80
"""Keeps sums of null likelihood ratios finite in single precision."""
_TAIL_PROBABILITY = 0.001
"""About the p-value that one population needs in order to be called."""


@dataclass(frozen=True)
class PopulationTests:
    """``t`` and ``ratio`` have shape (n_sets,)."""

    t: NDArray[np.float64]
    ratio: NDArray[np.float64]
    """The likelihood ratio of the effect beyond dilution."""
    null_ratios: NDArray[np.float32]
    """The likelihood ratios under the null hypothesis, shape (n_sets, n_draws)."""
    uses_permutations: bool


def _compute_log_ratio(t: NDArray, df: NDArray | float) -> NDArray:
    """Return the log likelihood ratio of a t test, ``(df + 1) / 2 log(1 + t^2 / df)``."""
    return np.log1p(np.square(t) / df) * ((df + 1) / 2)


def _split_by_mean_count(mean_counts: NDArray[np.float64]) -> list[NDArray[np.intp]]:
    """Return groups of sets with similar sampling noise, each large enough for a prior of the variance."""
    order = np.argsort(mean_counts, kind="stable")
    breaks = [0]
    for index in np.searchsorted(mean_counts[order], _MEAN_COUNT_BREAKS):
        if min(index - breaks[-1], len(order) - index) >= _MIN_SETS_PER_PRIOR:
            breaks.append(index)
    return np.split(order, breaks[1:])


def _estimate_dilution(effect: NDArray, mean_counts: NDArray, sizes: NDArray) -> float:
    """Return the effect that unchanged populations show because others changed: the median over cells.

    It is limited to twofold. Beyond that, a population has displaced most cells, and their loss is a finding too.
    """
    weights = sizes * (mean_counts >= min(_MIN_REFERENCE_COUNT, np.median(np.sort(mean_counts)[-_MIN_SETS_PER_PRIOR:])))
    median = np.quantile(effect, 0.5, weights=weights, method="inverted_cdf")
    return float(np.clip(median, -_MAX_DILUTION, _MAX_DILUTION))


def _draw_null_ratios(model: SubjectModel, values: NDArray, n_draws: int, seed: int) -> NDArray[np.float32]:
    """Return null likelihood ratios, shape (n_sets, n_draws). Equal seeds give the same relabelings.

    If the smaller group varies more, permuted statistics have too light tails. They are then scaled up to Student's,
    and fully so once that doubles the variance of the effect.
    """
    t = model.draw_null_t(values, n_draws, np.random.default_rng(seed))
    if model.inflation > 1:
        quantile = float(np.quantile(np.abs(t[:, :: 1 + t.size // 200_000]), 1 - _TAIL_PROBABILITY))
        scale = max(1.0, float(stdtrit(model.df, 1 - _TAIL_PROBABILITY / 2)) / max(quantile, 1.0))
        t *= scale ** min(model.inflation - 1, 1.0)
    return np.exp(_compute_log_ratio(t, model.df).clip(max=_MAX_LOG_RATIO)).T


def run_population_tests(
    populations: Populations,
    design: Design,
    sample: NDArray[np.intp],
    rng: np.random.Generator,
    *,
    n_draws: int,
    n_jobs: int,
) -> PopulationTests:
    """Fit a `SubjectModel` to each set's log(1 + count), at a common sample size. ``sample`` has shape (n_cells,).

    For the dilution b, the likelihood ratio is that of ``effect - clip(effect, min(b, 0), max(b, 0))``, so a
    population must change both as a proportion and relative to most other cells. The decorrelated model has a
    smaller standard error, and its effect is limited to that excess: otherwise a population that merely predicts the
    noise of a changed one would have evidence too.
    """
    cells_per_sample = compute_balanced_sizes(design, np.bincount(sample), _MAX_SIZE_RATIO)
    is_counted = draw_subsample_mask(sample, cells_per_sample, rng)
    shape = (populations.node_leaves.shape[0], len(cells_per_sample))
    node_counts = csr_matrix((is_counted.astype(np.float64), (populations.node, sample)), shape)
    values = csr_matrix(populations.sum_over_nodes(node_counts)).T.toarray(order="C")
    keep_fractions = compute_common_size(cells_per_sample) / cells_per_sample
    mean_counts = keep_fractions @ values / len(values)
    for row, keep_fraction in zip(values, keep_fractions, strict=True):
        row[:] = compute_thinned_log1p(row, keep_fraction)

    seed = int(rng.integers(2**31))
    estimates = np.ones((2, 3, len(mean_counts)))  # the effects, standard errors and df of both models
    is_common = np.zeros(len(mean_counts), bool)
    null_ratios = np.zeros((len(mean_counts), n_draws), np.float32)

    def run_tests(sets: NDArray[np.intp]) -> bool:
        representative_values = values[:, sets[:: 1 + len(sets) // _MAX_SETS_PER_PRIOR]]
        models = [SubjectModel(design, representative_values, cells_per_sample)]
        if np.median(mean_counts[sets]) >= _MIN_DECORRELATED_COUNT and len(sets) >= _MIN_SETS_PER_PRIOR:
            is_common[sets] = True
            models.append(models[0].decorrelate(representative_values, _RIDGE))
        for model, weight, model_estimates in zip(models, _MODEL_WEIGHTS, estimates, strict=False):
            estimate = model.estimate_effects(values[:, sets])
            model_estimates[:, sets] = estimate.effect, estimate.standard_error, np.full(len(sets), model.df)
            null_ratios[sets] += weight * _draw_null_ratios(model, values[:, sets], n_draws, seed)
        return models[0].uses_permutations

    uses_permutations, *_ = run_jobs(run_tests, _split_by_mean_count(mean_counts), n_jobs=n_jobs, title="Testing")
    effect, standard_error, df = estimates.swapaxes(0, 1)
    dilution = _estimate_dilution(effect[0], mean_counts, populations.sizes)
    excess = effect[0] - np.clip(effect[0], min(dilution, 0), max(dilution, 0))
    supported = np.clip(effect[1], np.minimum(excess, 0), np.maximum(excess, 0))
    ratios = np.exp(
        _compute_log_ratio(np.array([excess, supported]) / standard_error, df).clip(max=_MAX_OBSERVED_LOG_RATIO)
    )
    ratios[1] *= is_common
    return PopulationTests(effect[0] / standard_error[0], _MODEL_WEIGHTS @ ratios, null_ratios, uses_permutations)
