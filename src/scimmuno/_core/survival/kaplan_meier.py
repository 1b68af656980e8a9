"""The product-limit estimate of a survival function (Kaplan and Meier 1958)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri


class SurvivalCurve(NamedTuple):
    """A right-continuous step function with its pointwise 95% interval. Every array has shape (1 + n_times,)."""

    time: NDArray[np.float64]
    """0, and then each distinct duration."""
    survival: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]


def estimate_survival_curve(duration: NDArray, event: NDArray) -> SurvivalCurve:
    """Return ``S(t) = prod(1 - d / n)`` over the times up to t, with d events among n subjects at risk.

    The interval is that of ``log(-log S)`` with Greenwood's variance ``sum(d / (n (n - d))) / log(S)^2``. ``duration``
    and ``event`` have shape (n_subjects,).
    """
    time, time_index, exits = np.unique(duration, return_inverse=True, return_counts=True)
    events = np.bincount(time_index, event)
    at_risk = np.cumsum(exits[::-1])[::-1]
    survival = np.r_[1, np.cumprod(1 - events / at_risk)]
    variance = np.r_[0, np.cumsum(events / (at_risk * np.maximum(at_risk - events, 1)))]
    log_survival = np.log(np.where((survival > 0) & (survival < 1), survival, 0.5))
    factor = np.exp(ndtri(0.975) * np.sqrt(variance) / -log_survival)
    return SurvivalCurve(np.r_[0, time], survival, survival**factor, survival ** (1 / factor))
