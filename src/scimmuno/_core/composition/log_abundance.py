"""The logarithm of a count per unit of sample size, and its subject-level test."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from scimmuno._core.inference.design import Design
from scimmuno._core.inference.joint import JointModel, fit_model
from scimmuno._core.inference.model import Estimate, SubjectModel
from scimmuno._core.inference.strata import compute_basis
from scimmuno._core.inference.thinning import compute_balanced_sizes, compute_common_size, compute_thinned_log1p

_MAX_BORROWING = 2.0  # as for features: few subjects cannot reveal an unusually variable population
_MIN_SLOPE = 1e-9
_SIZE_RESOLUTION = 1e9  # `compute_balanced_sizes` rounds to integers


@dataclass(frozen=True)
class LogAbundance:
    """Log abundances, up to a constant for each population."""

    values: NDArray[np.float64]
    """Shape (n_samples, n_populations), on the natural log scale."""
    slopes: NDArray[np.float64]
    """The derivative of ``E log(1 + count)`` by the log abundance, shape (n_populations,); near 0 for low counts."""
    total_counts: NDArray[np.float64]
    """Shape (n_populations,)."""

    def fit_model(self, design: Design, cell_counts: NDArray) -> SubjectModel | JointModel:
        """Fit the variance prior on the scale of ``log(1 + count)``, where rare and common populations vary alike."""
        return fit_model(design, self.values * self.slopes, cell_counts, max_borrowing=_MAX_BORROWING)

    def estimate_effects(self, model: SubjectModel | JointModel) -> Estimate:
        """Return the log fold changes.

        A population that one group lacks has no finite fold change, so the estimate and its standard error are scaled
        to at most ``log(1 + 2 total_count)``, the ratio to half a cell. That leaves the p-value unchanged.
        """
        estimate = model.estimate_effects(self.values * self.slopes)
        divisor = np.maximum(self.slopes, np.abs(estimate.effect) / np.log1p(2 * self.total_counts))
        return replace(estimate, effect=estimate.effect / divisor, standard_error=estimate.standard_error / divisor)


def compute_log_abundance(design: Design, counts: NDArray, sizes: NDArray) -> LogAbundance:
    """Return the logarithm of ``counts``, shape (n_samples, n_populations), per unit of ``sizes``, shape (n_samples,).

    The logarithm of a low count depends on the sample's size, so samples are first thinned, in expectation, to sizes
    that do not vary with the labels, and to at most a common size. Adding 1 attenuates changes of low counts, which
    division by the slope undoes to first order:

        value = E log(1 + thinned count) / slope - log(thinned size)

    The slope is averaged over samples with the weights that they have in the tested contrast.
    """
    sizes = sizes * (_SIZE_RESOLUTION / sizes.max())
    balanced_sizes = compute_balanced_sizes(design, sizes, 1.0)
    thinned_sizes = np.minimum(sizes, np.minimum(balanced_sizes, compute_common_size(balanced_sizes)))
    # For K ~ Binomial(y, r), the derivative of E f(K) by log r is y (E f(K) - E f(K')), with K' ~ Binomial(y - 1, r).
    count_pairs = np.hstack([counts, np.maximum(counts - 1, 0)])
    rows = [compute_thinned_log1p(*row) for row in zip(count_pairs, thinned_sizes / sizes, strict=True)]
    logs, lower_logs = np.hsplit(np.array(rows), 2)
    basis = compute_basis(design.nuisance)
    tested = design.get_tested_columns()
    weights = np.linalg.norm(compute_basis(tested - basis @ (basis.T @ tested)), axis=1)
    slopes = np.maximum(weights @ (counts * (logs - lower_logs)) / weights.sum(), _MIN_SLOPE)
    values = logs / slopes - np.log(thinned_sizes / thinned_sizes.max())[:, None]
    return LogAbundance(values, slopes, counts.sum(axis=0))


def estimate_abundance_effects(design: Design, counts: NDArray, sizes: NDArray, cell_counts: NDArray) -> Estimate:
    """Return the log fold change of ``counts / sizes``. ``cell_counts``, shape (n_samples,), weight the samples."""
    abundance = compute_log_abundance(design, counts, sizes)
    return abundance.estimate_effects(abundance.fit_model(design, cell_counts))
