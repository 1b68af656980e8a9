"""The two error strata of a cohort: differences between subjects, and changes within them.

Each stratum has at most one value per subject and design term, so its degrees of freedom depend on the number of
subjects and not of samples.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

from scimmuno._core.matrices import Matrix, to_dense

from .design import Design, JointDesign

_TOLERANCE = 1e-8
_MIN_SPARSE_ROWS = 100  # subjects
_MIN_INFORMATION_FRACTION = 0.05
_MAX_LEVERAGE = 1 - 1e-10

Whitening = Callable[[Design, NDArray[np.float64], float], NDArray[np.float64]]


def compute_basis(columns: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return an orthonormal basis of ``columns``. The tolerance is absolute, so that rounding error adds no rank.

    ``columns`` has shape (n_rows, n_columns), and the basis (n_rows, rank).
    """
    left, singular, _ = np.linalg.svd(columns, full_matrices=False)
    return left[:, singular > _TOLERANCE]


def _mix_variances(sampling_variance: NDArray[np.float64], sampling_fraction: float) -> NDArray[np.float64]:
    """Return a mixture of constant biological variance and, with weight ``sampling_fraction``, sampling variance."""
    return (1 - sampling_fraction) + sampling_fraction * sampling_variance / np.median(sampling_variance)


def whiten_between_subjects(
    design: Design, sizes: NDArray[np.float64], sampling_fraction: float
) -> NDArray[np.float64]:
    """Return the matrix, shape (n_subjects, n_samples), that maps samples to subject means of unit variance.

    ``sizes`` has shape (n_samples,). A sample's weight is proportional to ``1 / (1 / size + 1 / median(sizes))``.
    """
    precision = 1 / (1 / sizes + 1 / np.median(sizes))
    mean = np.zeros((design.n_subjects, len(sizes)))
    mean[design.subject, np.arange(len(sizes))] = precision
    mean /= mean.sum(axis=1, keepdims=True)
    return mean / np.sqrt(_mix_variances(mean**2 @ (1 / sizes), sampling_fraction))[:, None]


def whiten_within_subjects(design: Design, sizes: NDArray[np.float64], sampling_fraction: float) -> NDArray[np.float64]:
    """Return the matrix, shape (n_contrasts, n_samples), of within-subject contrasts with unit variance.

    ``sizes`` has shape (n_samples,). For the ``sampling_fraction`` f, a sample's variance is
    ``1 - f + f (1 / size) / median(1 / sizes)``.
    """
    inverse_std = 1 / np.sqrt(_mix_variances(1 / sizes, sampling_fraction))
    terms = np.hstack([design.nuisance, design.get_tested_columns()])
    order = np.argsort(design.subject, kind="stable")
    sample_counts = np.bincount(design.subject)[design.subject[order]]
    blocks = [np.empty((0, len(sizes)))]
    for sample_count in np.unique(sample_counts[sample_counts > 1]):
        rows = order[sample_counts == sample_count].reshape(-1, sample_count)
        scale = inverse_std[rows][..., None]
        means = np.average(terms[rows], axis=1, weights=np.broadcast_to(scale**2, terms[rows].shape), keepdims=True)
        left, singular, _ = np.linalg.svd((terms[rows] - means) * scale, full_matrices=False)
        subject, component = np.nonzero(singular > _TOLERANCE)
        blocks.append(np.zeros((len(subject), len(sizes))))
        np.put_along_axis(blocks[-1], rows[subject], (left * scale)[subject, :, component], axis=1)
    return np.vstack(blocks)


@dataclass(frozen=True)
class ResidualMap:
    """The linear map from samples to a stratum's residuals after regression on a set of columns.

    It is stored as two factors, so that applying it is linear in the number of samples rather than quadratic.

    It is ``(I - basis basis') whitening``, with ``whitening`` of shape (n_rows, n_samples) and ``basis``
    (n_rows, rank).
    """

    whitening: Matrix
    basis: NDArray[np.float64]
    """An orthonormal basis of the whitened columns."""

    @property
    def df(self) -> int:
        return len(self.basis) - self.basis.shape[1]

    def project_out(self, whitened: NDArray) -> NDArray[np.float64]:
        """Project ``whitened``, shape (n_rows, ...), onto the orthogonal complement of the columns."""
        fitted = self.basis @ (self.basis.T @ whitened)
        return np.subtract(whitened, fitted, out=fitted)

    def compute_residuals(self, values: NDArray) -> NDArray[np.float64]:
        """Return the residuals, shape (n_rows, ...), of ``values``, shape (n_samples, ...)."""
        return self.project_out(self.whitening @ values)

    def add_column(self, column: NDArray[np.float64]) -> "ResidualMap":
        """Return the map whose regression also includes ``column``, shape (n_samples,)."""
        added = self.compute_residuals(column)
        return ResidualMap(self.whitening, np.column_stack([self.basis, added / np.linalg.norm(added)]))

    def add_columns(self, columns: NDArray[np.float64]) -> "ResidualMap":
        """Like `add_column`, for ``columns`` of shape (n_samples, n_columns) and of any rank."""
        return ResidualMap(self.whitening, np.hstack([self.basis, compute_basis(self.compute_residuals(columns))]))

    def find_row_subjects(self, subject: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return the subject of each row, given each sample's ``subject``."""
        return subject[np.abs(to_dense(self.whitening)).argmax(axis=1)]

    def list_subject_rows(self, subject: NDArray[np.intp]) -> dict[int, NDArray[np.intp]]:
        """Return the rows of each subject that has any, given each sample's ``subject``."""
        row_subject = self.find_row_subjects(subject)
        return {int(code): np.flatnonzero(row_subject == code) for code in np.unique(row_subject)}

    @property
    def log_jacobian(self) -> float:
        """The log determinant of the map times its transpose, in the `df` dimensions that it spans."""
        gram = to_dense(self.whitening @ self.whitening.T)
        inner = self.basis.T @ np.linalg.solve(gram, self.basis)
        return float(np.linalg.slogdet(gram)[1] + np.linalg.slogdet(inner)[1])


def build_residual_map(
    stratum: Whitening, design: Design, sizes: NDArray[np.float64] | None = None, sampling_fraction: float = 0.0
) -> ResidualMap:
    """Return the map to the residuals of ``stratum`` after regression on the nuisance columns.

    ``sizes`` has shape (n_samples,), and defaults to equal sizes.
    """
    whitening = stratum(design, np.ones(len(design.label)) if sizes is None else sizes, sampling_fraction)
    explained = compute_basis(whitening @ design.nuisance)
    return ResidualMap(whitening if len(whitening) < _MIN_SPARSE_ROWS else csr_matrix(whitening), explained)


def remove_unreplicated(residuals: ResidualMap, design: JointDesign) -> ResidualMap:
    """Add to the regression each direction that one subject determines alone, such as the mean of a group of one.

    Such a direction has leverage 1 in the full model, so its variance cannot be estimated.
    """
    full_basis = residuals.add_columns(design.tested).basis
    directions = [residuals.basis]
    for rows in residuals.list_subject_rows(design.subject).values():
        if np.square(full_basis[rows]).sum() > _MAX_LEVERAGE:
            leverages, vectors = np.linalg.eigh(full_basis[rows] @ full_basis[rows].T)
            directions.append(np.zeros((len(full_basis), np.count_nonzero(leverages > _MAX_LEVERAGE))))
            directions[-1][rows] = vectors[:, leverages > _MAX_LEVERAGE]
    return ResidualMap(residuals.whitening, compute_basis(np.hstack(directions)))


def is_confounded(design: Design) -> bool:
    """Return whether every tested column is collinear with the nuisance columns."""
    basis = compute_basis(design.nuisance)
    tested = design.get_tested_columns()
    return bool(np.linalg.norm(tested - basis @ (basis.T @ tested)) < 1e-6)


def find_usable_strata(design: Design) -> list[Whitening]:
    """Return the strata that have residual degrees of freedom and `_MIN_INFORMATION_FRACTION` of the information.

    With several tested columns, that is the fraction averaged over an orthonormal basis of them.
    """
    columns = {}
    for stratum in (whiten_within_subjects, whiten_between_subjects):
        residuals = build_residual_map(stratum, design)
        if isinstance(design, JointDesign) and residuals.df > 1:
            residuals = remove_unreplicated(residuals, design)
        if residuals.df > 1:
            columns[stratum] = residuals.compute_residuals(design.get_tested_columns())
    if not columns:
        return []
    stacked = np.vstack(list(columns.values()))
    basis = compute_basis(stacked) if np.square(stacked).sum() > _TOLERANCE else stacked[:, :0]
    blocks = np.split(basis, np.cumsum([len(block) for block in columns.values()])[:-1])
    return [
        stratum
        for stratum, block in zip(columns, blocks, strict=True)
        if np.square(block).sum() > _MIN_INFORMATION_FRACTION * basis.shape[1]
    ]
