"""A linear model for many features, with the subject as the unit of replication.

The effect is estimated in two error strata, within and between subjects, and the estimates are pooled by precision.
Variances may differ between the groups, and are moderated across features (Smyth 2004). The fraction of variance that
is due to sampling, and so the weight of a small sample, is selected by REML.
"""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from math import log

import numpy as np
from numpy.typing import NDArray
from scipy.special import digamma, polygamma, stdtr, stdtrit

from scimmuno._core.matrices import Matrix

from .design import Design, compute_log_permutation_count, permute_labels
from .sandwich import SandwichWeights, compute_mean_covariance, compute_pooled_weights, compute_sandwich_weights
from .strata import ResidualMap, Whitening, build_residual_map, find_usable_strata

MIN_PERMUTATIONS = 200
"""A design with fewer relabelings than this is tested by rotation."""

_SAMPLING_FRACTIONS = (0.0, 0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 1.0)
_PRIOR_DF_GRID = np.geomspace(0.2, 50, 200)
_EPSILON = 1e-12
_BLOCK_FEATURES = 256


@dataclass(frozen=True)
class _Stratum:
    residuals: ResidualMap
    """Scaled so that the prior variance is one if the groups vary equally."""
    covariance: NDArray[np.float64]
    """The result of `compute_mean_covariance`."""
    membership: Matrix
    """Positive where a sample belongs to a row, shape (n_rows, n_samples)."""
    prior_df: float = 0.0
    decorrelation: NDArray[np.float64] | None = None
    """The symmetric matrix, shape (n_rows, n_rows), that ``residuals`` applies to the rows, if any."""

    def weigh_labels(self, design: Design, labels: NDArray[np.float64]) -> SandwichWeights:
        """Return the weights for ``labels``, shape (n_draws, n_samples). A subject in both groups is in the upper."""
        column = self.residuals.compute_residuals(design.get_tested_column(labels).T).T
        group = self.membership @ (labels > design.label.mean()).T > 0
        return compute_sandwich_weights(self.residuals, column, group.T, self.covariance)

    def compute_score(self, weights: SandwichWeights, values: NDArray, dtype: type) -> tuple[NDArray, NDArray]:
        """Return the score and its moderated variance, each of shape (n_draws, n_features)."""
        score, variance = weights.compute_score(self.residuals.compute_residuals(values).astype(dtype, copy=False))
        own_fraction = weights.df / (weights.df + self.prior_df)
        variance *= own_fraction.astype(dtype)
        variance += ((1 - own_fraction) * weights.information * weights.inflation).astype(dtype)
        return score, np.maximum(variance, _EPSILON, out=variance)


@dataclass(frozen=True)
class Estimate:
    """The tested coefficient of each feature. All fields and properties have shape (n_features,)."""

    effect: NDArray[np.float64]
    standard_error: NDArray[np.float64]
    df: NDArray[np.float64]

    @property
    def t(self) -> NDArray[np.float64]:
        return self.effect / self.standard_error

    @property
    def pvalue(self) -> NDArray[np.float64]:
        return 2 * stdtr(self.df, -np.abs(self.t))

    @property
    def margin(self) -> NDArray[np.float64]:
        """Half the width of the 95% confidence interval."""
        return stdtrit(self.df, 0.975) * self.standard_error


def is_testable(design: Design) -> bool:
    """Return whether ``design`` has residual degrees of freedom at the subject level, after adjustment."""
    return design.is_replicated and bool(find_usable_strata(design))


def fit_variance_prior(variance: NDArray[np.float64], df: float, max_prior_df: float = np.inf) -> tuple[float, float]:
    """Fit a scaled inverse chi-square by the moments of log variances; return its scale and df.

    ``variance`` has shape (n_features,). With ``e = log(variance) - digamma(df / 2) + log(df / 2)`` (Smyth 2004),

        trigamma(prior_df / 2) = var(e) - trigamma(df / 2)
        log(scale) = mean(e) + digamma(prior_df / 2) - log(prior_df / 2)

    Unlike in the paper, ``prior_df`` is limited to the range 0.2 to 50, and to ``max_prior_df``.
    """
    variance = variance[variance > _EPSILON]
    if len(variance) < 3:
        return float(variance.mean()) if len(variance) else 1.0, 0.0
    logs = np.log(variance) - digamma(df / 2) + log(df / 2)
    excess = logs.var(ddof=1) - polygamma(1, df / 2)
    prior_df = min(float(np.interp(-excess, -polygamma(1, _PRIOR_DF_GRID / 2), _PRIOR_DF_GRID)), max_prior_df)
    return float(np.exp(logs.mean() + digamma(prior_df / 2) - log(prior_df / 2))), prior_df


def _convert_df(t: NDArray[np.float32], df: NDArray[np.float64], new_df: float) -> NDArray[np.float32]:
    """Return the values that have the p-values of ``t`` with ``new_df`` instead of ``df`` degrees of freedom.

    Both have the same normal deviate (Wallace 1959), ``(8 df + 1) / (8 df + 3) sqrt(df log(1 + t^2 / df))``.
    """
    exponent = df / new_df * np.square((8 * df + 1) / (8 * df + 3) * (8 * new_df + 3) / (8 * new_df + 1))
    logs = np.log1p(np.square(t) / df.astype(np.float32)) * exponent.astype(np.float32)
    return np.copysign(np.sqrt(np.float32(new_df) * np.expm1(logs.clip(max=60))), t)


def _sum_squares(residuals: NDArray) -> NDArray:
    return np.einsum("ij,ij->j", residuals, residuals)


def _compute_reml_deviance(errors: ResidualMap, values: NDArray[np.float64]) -> float:
    """Return the mean REML deviance of the features, each with its own scale profiled out."""
    return float(
        errors.df * np.log(_sum_squares(errors.compute_residuals(values)) + _EPSILON).mean() - errors.log_jacobian
    )


def select_residual_map(stratum: Whitening, design: Design, values: NDArray, sizes: NDArray) -> ResidualMap:
    """Return the residual map of ``stratum`` with the sampling fraction that REML selects for ``values``."""
    has_equal_noise = not np.ptp(sizes) and not np.ptp(np.bincount(design.subject))
    fractions = _SAMPLING_FRACTIONS[:1] if has_equal_noise else _SAMPLING_FRACTIONS
    tested = design.get_tested_columns()
    candidates = (build_residual_map(stratum, design, sizes, fraction) for fraction in fractions)
    return min(candidates, key=lambda residuals: _compute_reml_deviance(residuals.add_columns(tested), values))


def fit_stratum_prior(
    errors: ResidualMap, values: NDArray, variance: NDArray[np.float64], df: float, max_borrowing: float
) -> tuple[float, float]:
    """Return the scale and the df of the prior of the sandwich estimates ``variance``, which have ``df``.

    ``errors`` maps ``values``, shape (n_samples, n_features), to the residuals of the full model.
    """
    # The pooled variances have more degrees of freedom, so they show better how much the features differ.
    max_prior_df = fit_variance_prior(_sum_squares(errors.compute_residuals(values)), errors.df)[1]
    scale, prior_df = fit_variance_prior(variance, df, max_prior_df or np.inf)
    return scale, min(prior_df, max_borrowing * errors.df)


class SubjectModel:
    """The sample weights and variance priors of a design, estimated from representative features.

    Parameters
    ----------
    design
        A design that `is_testable`.
    values
        Shape (n_samples, n_features).
    sizes
        Each sample's cell count or library size, shape (n_samples,).
    max_borrowing
        The maximum ratio of the prior's degrees of freedom to a feature's own.
    """

    def __init__(self, design: Design, values: NDArray, sizes: NDArray, *, max_borrowing: float = np.inf) -> None:
        self.design = design
        self._max_borrowing = max_borrowing
        sizes = np.asarray(sizes, dtype=np.float64)
        self._strata = [self._fit_stratum(stratum, values, sizes) for stratum in find_usable_strata(design)]
        self._observed = [stratum.weigh_labels(design, design.label[None]) for stratum in self._strata]

    def _fit_stratum(self, stratum: Whitening, values: NDArray, sizes: NDArray) -> _Stratum:
        best_residuals = select_residual_map(stratum, self.design, values, sizes)
        return self._fit_prior(best_residuals, abs(best_residuals.whitening), values)

    def _fit_prior(self, residual_map: ResidualMap, membership: Matrix, values: NDArray) -> _Stratum:
        residuals = residual_map.compute_residuals(values)
        covariance = compute_mean_covariance(residuals)
        weights = _Stratum(residual_map, covariance, membership).weigh_labels(self.design, self.design.label[None])
        variance = weights.compute_score(residuals)[1] / (weights.information * weights.inflation)
        errors = residual_map.add_column(self.design.get_tested_column())
        scale, prior_df = fit_stratum_prior(errors, values, variance[0], weights.df.item(), self._max_borrowing)
        scaled = ResidualMap(residual_map.whitening / np.sqrt(scale), residual_map.basis)
        return _Stratum(scaled, covariance, membership, prior_df)

    def decorrelate(self, values: NDArray, ridge: float) -> "SubjectModel":
        """Return the model in which subjects that are similar over all features have correlated errors.

        The covariance of the rows is ``K + ridge I``, for the mean covariance K of the features, scaled to a mean
        eigenvalue of one (Kang et al. 2008). K does not depend on the labels, so `draw_null_t` stays valid. It includes
        their effect, however, so the statistics are smaller than Student's, most of all if many features change.
        """
        model = copy(self)
        vars(model).pop("contrast", None)
        model._strata = []
        for stratum in self._strata:
            eigenvalues, vectors = np.linalg.eigh(stratum.covariance * stratum.residuals.df)
            decorrelation = vectors / np.sqrt(eigenvalues.clip(0) + ridge) @ vectors.T
            residual_map = ResidualMap(decorrelation @ stratum.residuals.whitening, stratum.residuals.basis)
            fitted = self._fit_prior(residual_map, stratum.membership, values)
            model._strata.append(replace(fitted, decorrelation=decorrelation))
        model._observed = [stratum.weigh_labels(self.design, self.design.label[None]) for stratum in model._strata]
        return model

    @property
    def uses_permutations(self) -> bool:
        """Whether null draws are permutations rather than rotations."""
        return compute_log_permutation_count(self.design) >= log(MIN_PERMUTATIONS)

    @property
    def df(self) -> float:
        """The degrees of freedom of all strata and their priors together."""
        return float(self._compute_df(self._observed).sum())

    @property
    def inflation(self) -> float:
        """The largest average ratio, in any stratum, of an effect's variance to that if the groups varied equally."""
        return max(weights.inflation.item() for weights in self._observed)

    @cached_property
    def contrast(self) -> NDArray[np.float64]:
        """The weight of each sample's value in the estimated effect, shape (n_samples,)."""
        return self.estimate_effects(np.eye(len(self.design.label))).effect

    def _compute_df(self, weights: list[SandwichWeights]) -> NDArray[np.float64]:
        """Return shape (n_strata, n_draws, 1)."""
        return np.array([w.df + stratum.prior_df for stratum, w in zip(self._strata, weights, strict=True)])

    def _pool_strata(self, weights: list[SandwichWeights], values: NDArray, dtype: type) -> tuple[NDArray, tuple]:
        """Return the score statistic, shape (n_draws, n_features), and each stratum's part of its variance."""
        results = (stratum.compute_score(w, values, dtype) for stratum, w in zip(self._strata, weights, strict=True))
        scores, variances = zip(*results, strict=True)
        return sum(scores[1:], scores[0]), variances

    def estimate_effects(self, values: NDArray) -> Estimate:
        """Estimate the effect on each column of ``values``, shape (n_samples, n_features).

        In each stratum, x and y are the residuals of the tested column and of a feature, in units of the prior SD. The
        variance V of `SandwichWeights` is moderated as in Smyth (2004), and the sums are over the strata:

            W = (df V + prior_df inflation |x|^2) / (df + prior_df)
            effect = sum x.y / sum |x|^2,    standard_error = sqrt(sum W) / sum |x|^2
        """
        score, variances = self._pool_strata(self._observed, values, np.float64)
        information = sum(weights.information.item() for weights in self._observed)
        variance = np.sum(variances, axis=0)[0]
        # Satterthwaite's degrees of freedom for a sum of two independent variances.
        df_denominator = np.sum(np.square(variances) / self._compute_df(self._observed), axis=0)[0]
        return Estimate(score[0] / information, np.sqrt(variance) / information, variance**2 / df_denominator)

    def _draw_weights(self, n: int, rng: np.random.Generator) -> list[SandwichWeights]:
        if self.uses_permutations:
            labels = permute_labels(self.design, n, rng)
            return [stratum.weigh_labels(self.design, labels) for stratum in self._strata]
        weights = []
        for stratum, observed in zip(self._strata, self._observed, strict=True):
            direction = stratum.residuals.project_out(rng.standard_normal((observed.column.size, n))).T
            if stratum.decorrelation is not None:
                direction = direction @ stratum.decorrelation
            direction *= np.sqrt(observed.information) / np.linalg.norm(direction, axis=1, keepdims=True)
            weights.append(compute_pooled_weights(stratum.residuals, direction))
        return weights

    def draw_null_t(self, values: NDArray, n: int, rng: np.random.Generator) -> NDArray[np.float32]:
        """Return ``n`` draws of the t statistics under the null hypothesis, shape (n, n_features).

        With fewer than `MIN_PERMUTATIONS` relabelings, the tested column is randomly rotated in the residual space,
        which is exact for Gaussian values (Langsrud 2005).

        Each draw has its own degrees of freedom, and is converted to those of the observed labels. If the groups vary
        unequally, their subjects are not exchangeable, and the draws' tails are too light. `NullDistribution`
        therefore never gives a smaller p-value than Student's distribution.

        ``values`` has shape (n_samples, n_features).
        """
        weights = self._draw_weights(n, rng)
        df = self._compute_df(weights).sum(axis=0)
        t = np.empty((n, values.shape[1]), np.float32)
        for start in range(0, values.shape[1], _BLOCK_FEATURES):
            block = slice(start, start + _BLOCK_FEATURES)
            score, variances = self._pool_strata(weights, values[:, block], np.float32)
            t[:, block] = _convert_df(score / np.sqrt(sum(variances[1:], variances[0])), df, self.df)
        return t
