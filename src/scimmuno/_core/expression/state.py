"""Pseudobulk differential expression: normalization, and the subject-level model by expression level."""

from dataclasses import astuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter

from scimmuno._core.inference.design import Design
from scimmuno._core.inference.fold_change import FoldChange, estimate_fold_change
from scimmuno._core.inference.joint import fit_model
from scimmuno._core.inference.model import Estimate
from scimmuno._core.inference.thinning import compute_common_size, compute_thinned_log1p
from scimmuno._core.ordering import invert_order

# Few subjects cannot reveal an unusually variable feature, so the weight of the variance prior is capped.
_MAX_BORROWING = 2.0
_MIN_COUNT = 3
_MIN_EXPRESSING_FRACTION = 0.2
_TREND_WINDOW = 75
_SIZE_FEATURES = 1000
_MIN_SIZE_FEATURES = 10
_FEATURES_PER_LEVEL = 200
_MAX_LEVELS = 10


def estimate_library_sizes(counts: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return library sizes that are robust to a few strongly induced features, given (n_samples, n_features) counts.

    Each is the sample's median ratio to the pooled profile, over abundant features.

    The result has shape (n_samples,): ``size_s = median_j (count_sj + 1/6) / profile_j``, or the total count if fewer
    than `_MIN_SIZE_FEATURES` features are abundant.
    """
    total = np.maximum(counts.sum(axis=1), 1)
    profile = (counts / total[:, None]).mean(axis=0)
    abundant = np.argsort(-profile, kind="stable")[:_SIZE_FEATURES]
    abundant = abundant[profile[abundant] * compute_common_size(total) >= 5]
    if len(abundant) < _MIN_SIZE_FEATURES:
        return total
    # Adding 1/6 corrects the difference between a Poisson count's median and its mean.
    library_sizes = np.median((counts[:, abundant] + 1 / 6) / profile[abundant], axis=1)
    return np.maximum(library_sizes, 1)


def compute_log2_expression(
    counts: NDArray[np.float64], features: NDArray[np.bool_]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return log2(1 + count) of ``features`` after thinning to a common library size, and the library sizes.

    ``counts`` has shape (n_samples, n_features), the mask ``features`` (n_features,), and the results
    (n_samples, n_selected) and (n_samples,). Each value is the expectation from `compute_thinned_log1p`.
    """
    library_sizes = estimate_library_sizes(counts)
    keep_fractions = compute_common_size(library_sizes) / library_sizes
    logs = [
        compute_thinned_log1p(row, fraction) for row, fraction in zip(counts[:, features], keep_fractions, strict=True)
    ]
    return np.array(logs) / np.log(2), library_sizes


def remove_depth_trend(means: NDArray[np.float64]) -> NDArray[np.float64]:
    """Subtract from each sample the running median of its deviations, over features sorted by mean.

    The mean of log counts rises with sequencing depth, by an amount that depends on the expression level. A panel of
    fewer than `_FEATURES_PER_LEVEL` features is returned unchanged, since all of them may truly change.

    ``means`` and the result have shape (n_samples, n_features).
    """
    if means.shape[1] < _FEATURES_PER_LEVEL:
        return means
    order = np.argsort(means.mean(axis=0), kind="stable")
    deviation = means - means.mean(axis=0)
    offset = np.empty_like(means)
    offset[:, order] = [median_filter(row[order], _TREND_WINDOW, mode="mirror") for row in deviation]
    return means - offset


def is_expressed(counts: NDArray[np.float64], group_count: int = 2) -> NDArray[np.bool_]:
    """Return a mask of the features that reach `_MIN_COUNT`, at the median library size, in 20% of the samples.

    ``counts`` has shape (n_samples, n_features), and the mask (n_features,). At least two samples are required.
    The fraction falls with a ``group_count`` above two, so that a feature of one group remains.
    """
    total = np.maximum(counts.sum(axis=1, keepdims=True), 1)
    expressing = np.count_nonzero(counts / total * np.median(total) >= _MIN_COUNT, axis=0)
    return expressing >= max(2, _MIN_EXPRESSING_FRACTION * (2 / group_count) * len(counts))


def _split_by_level(values: NDArray[np.float64]) -> list[NDArray[np.intp]]:
    """Return the column indices of ``values`` in bins of similar mean."""
    level_count = int(np.clip(values.shape[1] // _FEATURES_PER_LEVEL, 1, _MAX_LEVELS))
    return np.array_split(np.argsort(values.mean(axis=0), kind="stable"), level_count)


def estimate_fold_change_by_level(design: Design, counts: NDArray[np.float64], library_sizes: NDArray) -> FoldChange:
    """Run `estimate_fold_change`, sharing variances among features of similar mean.

    ``counts`` has shape (n_samples, n_features), and ``library_sizes`` (n_samples,).
    """
    result = np.empty((3, counts.shape[1]))
    for level in _split_by_level(counts / library_sizes[:, None]):
        result[:, level] = estimate_fold_change(design, counts[:, level], library_sizes, max_borrowing=_MAX_BORROWING)
    return FoldChange(*result)


def estimate_by_level(design: Design, values: NDArray[np.float64], library_sizes: NDArray) -> Estimate:
    """Estimate each feature's effect, sharing variances among features of similar mean.

    ``values`` has shape (n_samples, n_features), and ``library_sizes`` (n_samples,). Each level has one model. For a
    `JointDesign`, the result is a `JointEstimate`.
    """
    levels = _split_by_level(values)
    estimates = [
        fit_model(design, block, library_sizes, max_borrowing=_MAX_BORROWING).estimate_effects(block)
        for block in (values[:, level] for level in levels)
    ]
    fields = np.hstack([astuple(estimate) for estimate in estimates])
    return type(estimates[0])(*fields[:, invert_order(np.concatenate(levels))])
