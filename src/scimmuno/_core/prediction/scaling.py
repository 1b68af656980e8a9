"""Standardization of feature tables and of decision values."""

import numpy as np
from numpy.typing import NDArray

from .base import State
from .outcome import ClassOutcome, Outcome, SurvivalOutcome

_MAX_Z_SCORE = 4.0
_MIN_RISK_SD = 1e-10
"""Risk scores that vary less than this are rounding errors."""


def fit_scaling(table: NDArray, weights: NDArray[np.float64]) -> State:
    """Return each column's weighted mean and inverse SD, which is 0 for a constant column.

    ``table`` has shape (n_rows, n_features), ``weights`` (n_rows,), and both results (n_features,).
    """
    weights = weights / weights.sum()
    center = weights @ table
    std = np.sqrt(weights @ np.square(table - center))
    is_variable = std > 1e-7 * np.abs(center) + 1e-30
    return {"center": center, "inverse_std": is_variable / np.where(is_variable, std, 1)}


def apply_scaling(state: State, table: NDArray) -> NDArray[np.float64]:
    """Return z-scores clipped to `_MAX_Z_SCORE`, which limits the influence of one outlying feature.

    ``table`` and the result have shape (..., n_features).
    """
    return np.clip((table - state["center"]) * state["inverse_std"], -_MAX_Z_SCORE, _MAX_Z_SCORE)


def compute_score_scale(scores: NDArray[np.float64], outcome: Outcome) -> NDArray[np.float64]:
    """Return the SD of the difference between two classes' ``scores`` (..., n_samples, n_classes); 1 for regression.

    For survival it is the SD of the risk scores. The result has the shape of the leading axes.
    """
    weights = outcome.weights / outcome.n_subjects
    if isinstance(outcome, SurvivalOutcome):
        std = np.sqrt(np.square(scores - weights[None] @ scores)[..., 0] @ weights)
        return np.where(std > _MIN_RISK_SD, std, 1)
    if not isinstance(outcome, ClassOutcome):
        return np.ones(scores.shape[:-2])
    variance = weights @ (scores - weights[None] @ scores).var(axis=-1, ddof=1).T
    return np.where(variance > 1e-60, np.sqrt(2 * variance), 1)


def compute_row_space(table: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return an orthonormal basis, shape (n_features, min(table.shape)), that spans every ridge solution.

    ``table`` has shape (n_samples, n_features).
    """
    return np.linalg.qr(table.T)[0] if table.shape[1] > len(table) else np.eye(table.shape[1])
