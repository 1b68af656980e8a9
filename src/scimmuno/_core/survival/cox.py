"""The proportional hazards model (Cox 1972), with strata and Efron's ties. Every row is one subject."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .risk_sets import RiskSets

_JITTER = 1e-8
"""The penalty on standardized coefficients that keeps the information matrix of collinear columns invertible."""
_PRIOR_SD = 2.5
"""The SD of the normal prior on a log hazard ratio per SD that the likelihood determines less well than that."""
_MAX_ITERATIONS = 40
_MAX_HALVINGS = 20
_TOLERANCE = 1e-9
"""The increase in log-likelihood, as a Newton step predicts it, below which that step is the last."""
_MIN_LOG_RISK = -300.0
_CHUNK_SIZE = 2**17


@dataclass(frozen=True)
class CoxFit:
    """The maximum of the partial likelihood."""

    coefficients: NDArray[np.float64]
    """Log hazard ratios per unit of each covariate, shape (n_covariates,)."""
    standard_errors: NDArray[np.float64]
    """From the observed information, shape (n_covariates,)."""
    expected_events: NDArray[np.float64]
    """Each subject's cumulative hazard at the end of its follow-up, shape (n_subjects,)."""


def _compute_log_risk(design: NDArray[np.float64], beta: NDArray[np.float64]) -> NDArray[np.float64]:
    log_risk = (beta[:, None] @ design)[:, 0]
    return np.maximum(log_risk - log_risk.max(axis=1, keepdims=True), _MIN_LOG_RISK)


def _compute_objective(risk_sets: RiskSets, design: NDArray, beta: NDArray, penalty: NDArray) -> NDArray[np.float64]:
    """Return the penalized log partial likelihood, shape (n_models,)."""
    log_risk = _compute_log_risk(design, beta)
    log_totals = np.log(risk_sets.sum_at_risk(np.exp(log_risk)))
    return log_risk @ risk_sets.event - log_totals.sum(axis=1) - (penalty * beta**2).sum(axis=1) / 2


def _compute_derivatives(
    risk_sets: RiskSets, design: NDArray, beta: NDArray, penalty: NDArray
) -> tuple[NDArray, NDArray, NDArray]:
    """Return the gradient and the negative Hessian of the objective, and each subject's expected events."""
    risk = np.exp(_compute_log_risk(design, beta))
    totals = risk_sets.sum_at_risk(risk)
    expected = risk * risk_sets.accumulate_hazard(1 / totals)
    means = risk_sets.sum_at_risk(design * risk[:, None]) / totals[:, None]
    gradient = (design @ (risk_sets.event - expected)[..., None])[..., 0] - penalty * beta
    information = (design * expected[:, None]) @ design.swapaxes(1, 2) - means @ means.swapaxes(1, 2)
    return gradient, information + penalty[..., None] * np.eye(beta.shape[1]), expected


def maximize_likelihood(
    risk_sets: RiskSets, design: NDArray[np.float64], penalty: NDArray | float, start: NDArray | float = 0.0
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Fit many models at once, by Newton's method with step halving, under the penalty ``sum(penalty * beta**2) / 2``.

    ``design`` has shape (n_models, n_terms, n_subjects), with the subjects in the order of ``risk_sets``. ``penalty``
    and ``start`` broadcast to the coefficients. Returns those, shape (n_models, n_terms), and the penalized information
    at the last iteration, shape (n_models, n_terms, n_terms).
    """
    beta = np.array(np.broadcast_to(start, design.shape[:2]), float)
    penalties = np.broadcast_to(np.maximum(penalty, _JITTER), beta.shape)
    information = np.empty((*beta.shape, beta.shape[1]))
    active = np.arange(len(beta))
    objective = _compute_objective(risk_sets, design, beta, penalties)
    for _ in range(_MAX_ITERATIONS):
        gradient, information[active], _ = _compute_derivatives(risk_sets, design, beta[active], penalties[active])
        step = np.linalg.solve(information[active], gradient[..., None])[..., 0]
        beta[active] += step
        is_unfinished = np.abs((gradient * step).sum(axis=1)) > 2 * _TOLERANCE
        active, design, step, previous = (array[is_unfinished] for array in (active, design, step, objective))
        if not len(active):
            break
        objective = _compute_objective(risk_sets, design, beta[active], penalties[active])
        for _ in range(_MAX_HALVINGS):
            is_worse = objective < previous - _TOLERANCE
            if not is_worse.any():
                break
            step[is_worse] /= 2
            worse = active[is_worse]
            beta[worse] -= step[is_worse]
            objective[is_worse] = _compute_objective(risk_sets, design[is_worse], beta[worse], penalties[worse])
    return beta, information


def _standardize_columns(values: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the standardized transpose of ``values`` and the sample SD of each column; 1 for a constant one."""
    is_constant = np.ptp(values, axis=0) <= 1e-12 * np.abs(values).max(axis=0)
    centered = (values - values.mean(axis=0)) * ~is_constant
    scale = np.where(is_constant, 1.0, np.sqrt((centered**2).sum(axis=0) / max(len(values) - 1, 1)))
    return np.ascontiguousarray((centered / scale).T), scale


def _to_matrix(covariates: NDArray | None, row_count: int) -> NDArray[np.float64]:
    return np.empty((row_count, 0)) if covariates is None else np.asarray(covariates, float)


def fit_cox(duration: NDArray, event: NDArray, covariates: NDArray | None, strata: NDArray | None = None) -> CoxFit:
    """Fit ``hazard_i(t) = baseline[strata_i](t) * exp(covariates_i @ beta)``.

    ``covariates`` has shape (n_subjects, n_covariates), and the other arrays (n_subjects,). There must be an event.
    """
    risk_sets = RiskSets.from_survival(duration, event, strata)
    design, scale = _standardize_columns(_to_matrix(covariates, len(duration))[risk_sets.order])
    beta = maximize_likelihood(risk_sets, design[None], 0.0)[0]
    _, information, sorted_expected = _compute_derivatives(risk_sets, design[None], beta, np.full(beta.shape, _JITTER))
    expected = np.empty(len(duration))
    expected[risk_sets.order] = sorted_expected[0]
    return CoxFit(beta[0] / scale, np.sqrt(np.abs(np.diag(np.linalg.inv(information[0])))) / scale, expected)


def compute_martingale_residuals(
    duration: NDArray, event: NDArray, covariates: NDArray | None = None, strata: NDArray | None = None
) -> NDArray[np.float64]:
    """Return observed minus expected events under `fit_cox`, shape (n_subjects,); positive for an early event.

    They sum to 0 in each stratum, and their inner product with a feature is the Cox score of that feature (Therneau,
    Grambsch and Fleming 1990).
    """
    return np.asarray(event, float) - fit_cox(duration, event, covariates, strata).expected_events


def _fit_features(
    risk_sets: RiskSets, covariates: NDArray, start: NDArray, features: NDArray, penalty: float
) -> NDArray[np.float64]:
    """Return the coefficient and the standard error, shape (2, n_features), of each row of ``features``."""
    estimates = np.empty((2, len(features)))
    chunk_length = max(_CHUNK_SIZE // (covariates.size + features.shape[1]), 1)
    for offset in range(0, len(features), chunk_length):
        chunk = features[offset : offset + chunk_length, None]
        design = np.concatenate([np.broadcast_to(covariates, (len(chunk), *covariates.shape)), chunk], axis=1)
        penalties = np.r_[np.zeros(len(start)), penalty]
        beta, information = maximize_likelihood(risk_sets, design, penalties, np.r_[start, 0.0])
        variance = np.linalg.inv(information)[:, -1, -1]
        estimates[:, offset : offset + chunk_length] = beta[:, -1], np.sqrt(np.where(variance > 0, variance, np.inf))
    return estimates


def _estimate_complete_features(risk_sets: RiskSets, covariates: NDArray, features: NDArray) -> NDArray[np.float64]:
    covariates = _standardize_columns(covariates[risk_sets.order])[0]
    features = _standardize_columns(features[risk_sets.order])[0]
    start = maximize_likelihood(risk_sets, covariates[None], 0.0)[0][0]
    estimates = np.full((2, len(features)), np.nan)
    is_variable = features.any(axis=1)
    estimates[:, is_variable] = _fit_features(risk_sets, covariates, start, features[is_variable], 0.0)
    is_divergent = (estimates[1] > _PRIOR_SD) | (np.abs(estimates[0]) > 4 * _PRIOR_SD)
    estimates[:, is_divergent] = _fit_features(risk_sets, covariates, start, features[is_divergent], _PRIOR_SD**-2)
    return estimates


def estimate_hazard_ratios(
    duration: NDArray, event: NDArray, covariates: NDArray | None, strata: NDArray | None, features: NDArray
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Fit one Cox model of ``covariates`` and one column of ``features``, shape (n_subjects, n_features), per column.

    Returns the log hazard ratio per sample SD of each feature and its standard error, both of shape (n_features,).
    A subject with a NaN is excluded from that feature's model; a constant feature, or one without events, gives NaN.
    If the likelihood is monotone or nearly so, the estimate is the posterior mode under a weak normal prior.
    """
    covariates = _to_matrix(covariates, len(duration))
    strata = np.zeros(len(duration), np.intp) if strata is None else strata
    features = np.asarray(features, float)
    is_measured = np.isfinite(features)
    columns_by_pattern: dict[bytes, list[int]] = {}
    for column, pattern in enumerate(np.packbits(is_measured, axis=0).T):
        columns_by_pattern.setdefault(pattern.tobytes(), []).append(column)
    estimates = np.full((2, features.shape[1]), np.nan)
    for columns in columns_by_pattern.values():
        rows = np.flatnonzero(is_measured[:, columns[0]])
        if event[rows].any():
            risk_sets = RiskSets.from_survival(duration[rows], event[rows], strata[rows])
            selected_features = features[:, columns][rows]
            estimates[:, columns] = _estimate_complete_features(risk_sets, covariates[rows], selected_features)
    return estimates[0], estimates[1]
