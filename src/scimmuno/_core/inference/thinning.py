"""Correction for unequal sample sizes (cell counts or library sizes), by thinning and subsampling.

The logarithm of a small count is biased low, and more so in a small sample, so sizes that differ between
groups would shift their means. A count is therefore replaced by the *expected* transform after binomial thinning of its
sample to a common size.

The logarithm is a mixture of ``1 - exp(-t j)`` over ``t``, whose expectation has a closed form for a binomial ``j``,
so one quadrature rule serves every count.
"""

import numpy as np
from numpy.typing import NDArray

from scimmuno._core.matrices import Matrix
from scimmuno._core.ordering import order_rows, restore_order

from .design import Design

_STEP = 0.5
_T = np.exp(np.arange(-40, 40, _STEP))
_LOG1P_WEIGHTS = _STEP * np.exp(-_T)


def compute_common_size(sample_sizes: NDArray) -> float:
    """Return the size to thin to: the 10% quantile of ``sample_sizes``, which one failed sample does not determine.

    ``sample_sizes`` has shape (n_samples,).
    """
    return float(np.quantile(sample_sizes, 0.1))


def compute_balanced_sizes(design: Design, sample_sizes: NDArray, max_ratio: float) -> NDArray[np.intp]:
    """Return the number of cells to use of each sample, so that sizes vary with the labels by at most ``max_ratio``.

    Large samples are less noisy than small ones. If they also form one group, the labels are not exchangeable, and no
    weighting corrects that exactly. Little power is lost, since the smaller samples limit the precision.

    ``sample_sizes`` and the result have shape (n_samples,). For the tested columns' term in a regression of the log
    sizes, the result is ``ceil(size * min(1, max_ratio * exp(min(term) - term)))``.
    """
    tested = design.get_tested_columns()
    coefficients = np.linalg.lstsq(np.hstack([tested, design.nuisance]), np.log(sample_sizes), rcond=None)[0]
    trend = tested @ coefficients[: tested.shape[1]]
    excess = np.maximum(trend - trend.min() - np.log(max_ratio), 0)
    return np.ceil(sample_sizes * np.exp(-excess)).astype(np.intp)


def draw_subsample_mask(
    sample: NDArray[np.intp], sizes: NDArray[np.intp], rng: np.random.Generator
) -> NDArray[np.bool_]:
    """Return a mask, shape (n_cells,), of ``sizes[s]`` random cells of each sample ``s``.

    ``sample`` has shape (n_cells,), and ``sizes`` (n_samples,).
    """
    sample_sizes = np.bincount(sample)
    keep_mask = np.ones(len(sample), dtype=bool)
    if (sizes < sample_sizes).any():
        order = rng.permutation(len(sample))
        order = order[np.argsort(sample[order], kind="stable")]
        keep_mask[order] = np.arange(len(order)) < np.repeat(
            np.cumsum(sample_sizes) - sample_sizes + sizes, sample_sizes
        )
    return keep_mask


def draw_canonical_mask(
    points: Matrix, sample: NDArray[np.intp], label: NDArray[np.intp], sizes: NDArray[np.intp], rng: np.random.Generator
) -> NDArray[np.bool_]:
    """Like `draw_subsample_mask`, but independent of the order of ``points``. ``label`` breaks ties between them.

    ``points`` has shape (n_cells, n_dimensions), and ``label`` (n_cells,).
    """
    order = order_rows(points, sample, label)
    return restore_order(draw_subsample_mask(sample[order], sizes, rng), order)


def draw_even_subsample(sample: NDArray[np.intp], n: int, rng: np.random.Generator) -> NDArray[np.intp]:
    """Return the indices of about ``n`` cells, drawn as evenly from the samples as their sizes allow.

    ``sample`` has shape (n_cells,), and the result (n_drawn,).
    """
    sample_sizes = np.bincount(sample)
    sorted_sizes = np.sort(sample_sizes)
    total_at_cap = np.cumsum(sorted_sizes) + sorted_sizes * np.arange(len(sorted_sizes))[::-1]
    cap = np.ceil(np.interp(n, np.r_[0, total_at_cap], np.r_[0, sorted_sizes])).astype(np.intp)
    return np.flatnonzero(draw_subsample_mask(sample, np.minimum(sample_sizes, cap), rng))


def compute_thinned_log1p(counts: NDArray, keep_fraction: float) -> NDArray[np.float64]:
    """Return E log(1 + j) for j ~ Binomial(count, keep_fraction).

    The result has the shape of ``counts``. If ``keep_fraction >= 1``, j is ``count * keep_fraction``.
    """
    distinct, inverse = np.unique(counts, return_inverse=True)
    # A sample below the common size cannot be thinned, and is scaled up instead.
    log_generating = np.log1p(keep_fraction * np.expm1(-_T)) if keep_fraction < 1 else -keep_fraction * _T
    return (-np.expm1(np.multiply.outer(distinct, log_generating)) @ _LOG1P_WEIGHTS)[inverse]
