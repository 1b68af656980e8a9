"""The F test of several columns at once, valid under unequal variances and correlated visits.

It is the ANOVA-type statistic of Brunner, Dette and Munk (1997), in the strata and with the weights and the variance
prior of `SubjectModel`. For an orthonormal basis U of the tested columns over both strata, the values y, and the
covariance V of ``U'y``,

    F = |U'y|^2 / trace(V),    df_numerator = trace(V) / max(eigenvalues(V))

V is a sandwich estimate over subjects with the CR2 correction (Bell and McCaffrey 2002), moderated across features.
Unlike Wald's statistic, F does not invert V, so it keeps its level with few subjects. For one feature and independent
groups, it is the statistic of Brown and Forsythe (1974), up to the factor below.

Unlike in the paper, the numerator's degrees of freedom match the mean of ``|U'y|^2`` and the decay of its tail, which
the largest eigenvalue sets. Matching its variance instead makes p-values near 0.001 up to 1.8 times too frequent. And
a feature's own V is multiplied by ``(df + 1) / df``, the jackknife's factor for one sample with V's degrees of freedom.
That matters only where a few subjects determine V, as in a small and variable group, where F is otherwise too liberal.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import fdtrc

from .design import Design, JointDesign, list_exchangeability_blocks
from .model import Estimate, SubjectModel, fit_stratum_prior, select_residual_map
from .strata import (
    ResidualMap,
    Whitening,
    compute_basis,
    find_usable_strata,
    remove_unreplicated,
    whiten_between_subjects,
)

_EPSILON = 1e-12
_MIN_RESIDUAL_FRACTION = 1e-10
_BLOCK_ENTRIES = 2**22


@dataclass(frozen=True)
class JointEstimate(Estimate):
    """A joint test. ``effect`` is the root mean square of the tested coefficients, so `t` is the root of `f`."""

    df_numerator: NDArray[np.float64]

    @property
    def f(self) -> NDArray[np.float64]:
        return np.square(self.t)

    @property
    def pvalue(self) -> NDArray[np.float64]:
        return fdtrc(self.df_numerator, self.df, self.f)


@dataclass(frozen=True)
class _Sandwich:
    """The terms of one stratum's part of V that do not depend on the feature."""

    errors: ResidualMap
    """The map to the residuals of the full model."""
    rows: NDArray[np.intp]
    """Each subject's rows, shape (n_subjects, max_rows), padded with 0."""
    loadings: NDArray[np.float64]
    """``U' (I - H)^(-1/2)`` for each subject's rows, shape (n_subjects, rank, max_rows), padded with 0."""
    prior: NDArray[np.float64]
    """The mean of V over features of unit variance, shape (rank, rank)."""
    working: NDArray[np.float64]
    """V for independent rows whose variance depends only on the group, shape (rank, rank)."""
    df: float
    """Satterthwaite's degrees of freedom of ``trace(V)`` under that working model."""

    def compute_subject_scores(self, errors: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return shape (n_features, rank, n_subjects) for the full model's ``errors``, shape (n_rows, n_features)."""
        return np.ascontiguousarray((self.loadings @ errors[self.rows]).transpose(2, 1, 0))


@dataclass(frozen=True)
class _Stratum:
    residuals: ResidualMap
    """Scaled so that the prior variance is one."""
    basis: NDArray[np.float64]
    """Its rows of U."""
    sandwich: _Sandwich
    prior_df: float
    is_between: bool


def _get_variance_groups(design: Design) -> NDArray[np.float64]:
    """Return each subject's label, shape (n_subjects,). Those with several labels form one group."""
    low, high = design.compute_subject_range(design.label)
    return np.where(low == high, low, np.inf)


def _build_sandwich(design: JointDesign, residuals: ResidualMap, basis: NDArray, values: NDArray) -> _Sandwich:
    """Return the sandwich of the columns ``basis``, shape (n_rows, rank), with a prior from ``values``."""
    errors = residuals.add_columns(design.tested)
    subject_rows = residuals.list_subject_rows(design.subject)
    row_counts = np.array([len(indices) for indices in subject_rows.values()])
    is_row = np.arange(row_counts.max()) < row_counts[:, None]
    rows = np.zeros(is_row.shape, np.intp)
    rows[is_row] = np.concatenate(list(subject_rows.values()))
    columns = basis[rows] * is_row[..., None]
    fitted = errors.basis[rows] * is_row[..., None]
    leverages, vectors = np.linalg.eigh(fitted @ fitted.mT)
    has_residual = 1 - leverages > _MIN_RESIDUAL_FRACTION
    corrections = has_residual / np.sqrt((1 - leverages).clip(_MIN_RESIDUAL_FRACTION))
    loadings = columns.mT @ (vectors * corrections[:, None, :]) @ vectors.mT * is_row[:, None, :]

    unit_errors = errors.compute_residuals(values)
    squares = np.square(unit_errors).sum(axis=0)
    unit_errors = unit_errors[:, squares > _EPSILON] / np.sqrt(squares[squares > _EPSILON] / errors.df)
    if not unit_errors.size:
        unit_errors = errors.project_out(np.eye(len(basis))) * np.sqrt(len(basis))
    subject_errors = unit_errors[rows] * is_row[..., None]
    covariances = subject_errors @ subject_errors.mT / unit_errors.shape[1]
    prior = (loadings @ covariances @ loadings.mT).sum(axis=0)

    group = np.unique(_get_variance_groups(design)[list(subject_rows)], return_inverse=True)[1]
    residual_counts = row_counts - leverages.sum(axis=1)
    variances = np.bincount(group, np.einsum("ijj->i", covariances)) / np.bincount(group, residual_counts).clip(1e-6)
    contributions = variances.clip(_EPSILON)[group, None, None] * (columns.mT @ columns)
    noise = np.square(contributions).sum(axis=(1, 2)) / (residual_counts / row_counts).clip(1e-6)
    working = contributions.sum(axis=0)
    return _Sandwich(errors, rows, loadings, prior, working, max(1.0, float(np.trace(working) ** 2 / noise.sum())))


def _compute_numerator_df(covariance: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return ``trace(V) / max(eigenvalues(V))`` for ``covariance`` of shape (..., rank, rank)."""
    return (np.einsum("...jj->...", covariance) / np.linalg.eigvalsh(covariance)[..., -1].clip(1e-300)).clip(1)


class JointModel:
    """The counterpart of `SubjectModel`, with the same parameters, for a `JointDesign`."""

    def __init__(self, design: JointDesign, values: NDArray, sizes: NDArray, *, max_borrowing: float = np.inf) -> None:
        self.design = design
        sizes = np.asarray(sizes, dtype=np.float64)
        strata = [self._fit_stratum(stratum, values, sizes, max_borrowing) for stratum in find_usable_strata(design)]
        columns = [stratum.residuals.compute_residuals(design.tested) for stratum in strata]
        self._norm = float(np.linalg.norm(np.vstack(columns)))
        basis = compute_basis(np.vstack(columns) / self._norm)
        blocks = np.split(basis, np.cumsum([len(block) for block in columns])[:-1])
        self._strata = [
            replace(stratum, basis=block, sandwich=_build_sandwich(design, stratum.residuals, block, values))
            for stratum, block in zip(strata, blocks, strict=True)
        ]

    def _fit_stratum(self, stratum: Whitening, values: NDArray, sizes: NDArray, max_borrowing: float) -> _Stratum:
        """Fit the weights and the variance prior, from the test of this stratum alone."""
        residuals = remove_unreplicated(select_residual_map(stratum, self.design, values, sizes), self.design)
        basis = compute_basis(residuals.compute_residuals(self.design.tested))
        sandwich = _build_sandwich(self.design, residuals, basis, values)
        scores = sandwich.compute_subject_scores(sandwich.errors.compute_residuals(values))
        variance = np.square(scores).sum(axis=(1, 2)) / max(np.trace(sandwich.prior), _EPSILON)
        scale, prior_df = fit_stratum_prior(sandwich.errors, values, variance, sandwich.df, max_borrowing)
        scaled = ResidualMap(residuals.whitening / np.sqrt(scale), residuals.basis)
        return _Stratum(scaled, basis, sandwich, prior_df, stratum is whiten_between_subjects)

    def compute_effect_vectors(self, values: NDArray) -> NDArray[np.float64]:
        """Return ``U'y``, shape (n_features, rank), scaled so that its length is `JointEstimate.effect`."""
        scores = [stratum.residuals.compute_residuals(values).T @ stratum.basis for stratum in self._strata]
        return np.sum(scores, axis=0) / self._norm

    def _test_residuals(self, residuals: list[NDArray[np.float64]]) -> NDArray[np.float64]:
        """Return the fields of `JointEstimate`, shape (4, n_features), from each stratum's residuals."""
        score = covariance = working = noise = np.zeros(())
        for stratum, values in zip(self._strata, residuals, strict=True):
            sandwich = stratum.sandwich
            df = sandwich.df + stratum.prior_df
            scores = sandwich.compute_subject_scores(sandwich.errors.project_out(values))
            moderated = ((sandwich.df + 1) * scores @ scores.mT + stratum.prior_df * sandwich.prior) / df
            variance = np.einsum("ijj->i", moderated).clip(_EPSILON)
            score = score + values.T @ stratum.basis
            covariance = covariance + moderated
            working = working + variance[:, None, None] * sandwich.working / np.trace(sandwich.working)
            noise = noise + np.square(variance) / df
        variance = np.einsum("ijj->i", working)
        df_numerator = _compute_numerator_df(covariance)
        # Correlated visits lower both degrees of freedom by one factor (Greenhouse and Geisser 1959).
        sphericity = np.minimum(df_numerator / _compute_numerator_df(working), 1)
        effect = np.linalg.norm(score, axis=1) / self._norm
        return np.array(
            [effect, np.sqrt(variance) / self._norm, (sphericity * variance**2 / noise).clip(1), df_numerator]
        )

    def estimate_effects(self, values: NDArray) -> JointEstimate:
        """Test each column of ``values``, shape (n_samples, n_features)."""
        rank = self._strata[0].basis.shape[1]
        step = max(1, _BLOCK_ENTRIES // (rank * (rank + self.design.n_subjects)))
        results = [
            self._test_residuals([stratum.residuals.compute_residuals(block) for stratum in self._strata])
            for block in np.array_split(values, range(step, values.shape[1], step), axis=1)
        ]
        return JointEstimate(*np.hstack(results))

    def draw_null_pvalues(self, values: NDArray, n: int, rng: np.random.Generator) -> NDArray[np.float64]:
        """Return ``n`` draws of the p-values under the null hypothesis, shape (n, n_features).

        The residuals of the nuisance model are resampled (Freedman and Lane 1983): subjects exchange their means within
        their batches, and each subject's changes get a random sign.
        """
        observed = [stratum.residuals.compute_residuals(values) for stratum in self._strata]
        subject_count = self.design.n_subjects
        blocks = list_exchangeability_blocks(self.design, np.arange(subject_count))
        step = max(1, _BLOCK_ENTRIES // (values.size * self._strata[0].basis.shape[1]))
        pvalues = []
        for draw_count in np.diff(np.r_[0:n:step, n]):
            order = np.tile(np.arange(subject_count), (draw_count, 1))
            for block in blocks:
                order[:, block] = rng.permuted(order[:, block], axis=1)
            signs = rng.choice([-1.0, 1.0], (subject_count, draw_count, 1))
            draws = []
            for stratum, residuals in zip(self._strata, observed, strict=True):
                row_signs = signs[stratum.residuals.find_row_subjects(self.design.subject)]
                resampled = residuals[order.T] if stratum.is_between else row_signs * residuals[:, None]
                draws.append(stratum.residuals.project_out(resampled.reshape(len(residuals), -1)))
            pvalues.append(JointEstimate(*self._test_residuals(draws)).pvalue.reshape(draw_count, -1))
        return np.vstack(pvalues)


def fit_model(
    design: Design, values: NDArray, sizes: NDArray, *, max_borrowing: float = np.inf
) -> SubjectModel | JointModel:
    """Return the `JointModel` of a `JointDesign`, and the `SubjectModel` of any other."""
    if isinstance(design, JointDesign):
        return JointModel(design, values, sizes, max_borrowing=max_borrowing)
    return SubjectModel(design, values, sizes, max_borrowing=max_borrowing)
