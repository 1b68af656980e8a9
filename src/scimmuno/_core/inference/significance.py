"""Multiple-testing correction, and empirical p-values of single features and of sets from null t statistics."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtr

_N_RANKS = 60
_MAX_POOLED_STATISTICS = 10**6
_TIE_FACTOR = 1 - 1e-4  # a draw that repeats the observed labels must count as a tie


def adjust_fdr(pvalues: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return Benjamini-Hochberg q-values. A NaN in ``pvalues`` stays NaN, and does not count as a test.

    Both arrays have shape (n_tests,). For m ascending p-values, ``q_i = min over j >= i of m p_j / j``
    (Benjamini and Hochberg 1995).
    """
    from scipy.stats import false_discovery_control  # takes 0.6 s, which tools without q-values should not pay

    is_tested = ~np.isnan(pvalues)
    qvalues = np.full(len(pvalues), np.nan)
    qvalues[is_tested] = false_discovery_control(pvalues[is_tested])
    return qvalues


def adjust_holm(pvalues: NDArray[np.float64], max_true_nulls: ArrayLike = np.inf) -> NDArray[np.float64]:
    """Return p-values adjusted for the family-wise error rate by Holm's method. NaN does not count as a test.

    Both arrays have shape (..., m), with a family on the last axis. In ascending order, the result is
    ``min(1, max over j <= i of min(m - j + 1, max_true_nulls) p_j)`` (Holm 1979, Shaffer 1986).
    """
    order = np.argsort(pvalues, axis=-1)
    remaining = np.count_nonzero(~np.isnan(pvalues), axis=-1, keepdims=True) - np.arange(pvalues.shape[-1])
    scaled = np.take_along_axis(pvalues, order, -1) * np.minimum(remaining, np.asarray(max_true_nulls)[..., None])
    adjusted = np.empty(pvalues.shape)
    np.put_along_axis(adjusted, order, np.maximum.accumulate(scaled, axis=-1), -1)
    return np.minimum(adjusted, 1)


def adjust_stagewise(
    overall_pvalues: NDArray[np.float64], contrast_pvalues: NDArray[np.float64], max_true_nulls: ArrayLike = np.inf
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the q-values of the overall tests, shape (m,), and of their contrasts, shape (m, n_contrasts).

    At the level a, stage-wise testing selects R features by Benjamini-Hochberg, and tests their contrasts by
    `adjust_holm` at the level ``a R / m``. Of the selected features, an expected fraction of at most a then has any
    false rejection (Heller et al. 2009, Van den Berge et al. 2017). A q-value is the least a that rejects:

        q_contrast = max(q_overall, min over j of max(q_(j), p_holm m / j))

    for the ascending overall q-values ``q_(j)``. ``max_true_nulls``, a number or one for each feature, is the most
    contrasts that can have no effect if the overall hypothesis is false. A contrast of an untested feature gets NaN.
    """
    qvalues = adjust_fdr(overall_pvalues)
    ascending = np.sort(qvalues[~np.isnan(qvalues)])
    scaled = adjust_holm(contrast_pvalues, max_true_nulls) * len(ascending)
    # Up to this rank the second term of the maximum is the larger one, and after it the first.
    rank = np.searchsorted(ascending * np.arange(1, len(ascending) + 1), scaled)
    levels = np.minimum(np.append(ascending, 1)[rank], np.where(rank > 0, scaled / rank.clip(1), np.inf))
    return qvalues, np.maximum(levels, qvalues[:, None])


def get_top_ranks(subsample_size: int) -> NDArray[np.intp]:
    """Return geometrically spaced ranks from 1 to ``subsample_size``."""
    return np.unique(np.geomspace(1, subsample_size, _N_RANKS).round().astype(np.intp))


@dataclass(frozen=True)
class SetTest:
    """The test of a DA-seq region in a result of format 1, which stays valid after selection.

    With fractions taken of *all* features, a set's Simes statistic is never smaller than that of all features. Its
    p-value against the null draws of the latter therefore holds for all sets simultaneously.
    """

    null_simes: NDArray[np.float64]
    df: float
    subsample_size: int

    def compute_pvalue(self, t: NDArray, n_features: int) -> float:
        """Return the p-value of the set with statistics ``t``, out of ``n_features`` in total.

        ``t`` has shape (set_size,), and ``null_simes`` (n_draws,). The statistic of Simes (1986) is
        ``S = min_i p_(i) n_features / i``, here over a geometric grid of ranks i. The p-value is
        ``(1 + count(null_simes <= S)) / (1 + n_draws)``.
        """
        ranks = get_top_ranks(self.subsample_size)
        positions = np.ceil(ranks * n_features / self.subsample_size).astype(np.intp)
        in_range = positions <= len(t)
        top_t = np.sort(np.abs(t))[::-1][positions[in_range] - 1] * _TIE_FACTOR
        pvalues = 2 * stdtr(self.df, -top_t.astype(np.float64))
        observed = np.min(pvalues * self.subsample_size / ranks[in_range], initial=np.inf)
        return float((1 + np.count_nonzero(self.null_simes <= observed)) / (1 + len(self.null_simes)))


class NullDistribution:
    """The null t statistics, shape (n_draws, subsample_size), of a random subsample of the features."""

    def __init__(self, null_t: NDArray[np.float32], df: float) -> None:
        self._df = df
        self._pooled = np.sort(np.abs(null_t[:, :: max(1, null_t.size // _MAX_POOLED_STATISTICS)]), axis=None)

    def compute_pvalues(self, t: NDArray) -> NDArray[np.float64]:
        """Return for each of ``t`` the fraction of the pooled null statistics that are at least as extreme.

        ``t`` and the result have shape (n_features,): ``p = (1 + count(|null| >= |t|)) / (1 + n_pooled)``, or
        the p-value of Student's distribution if that is larger.
        """
        smaller_count = np.searchsorted(self._pooled, (np.abs(t) * _TIE_FACTOR).astype(np.float32))
        pvalues = (1 + len(self._pooled) - smaller_count) / (1 + len(self._pooled))
        return np.maximum(pvalues, 2 * stdtr(self._df, -np.abs(t)))
