"""Changes in abundance relative to the populations that do not change.

A sample shows only proportions, so every log fold change has the same unknown offset. As in LinDA (Zhou et al. 2022),
most populations are assumed not to change, and the offset is the mode of the effects. Unlike in LinDA, the mode only
selects a reference. Each population is then tested by its log ratio to that reference, so that the standard error
includes the variance of the reference, which is not negligible among ten cell types as it is among 500 taxa.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from scimmuno._core.inference.design import Design
from scimmuno._core.inference.joint import JointModel
from scimmuno._core.inference.model import Estimate, SubjectModel

from .log_abundance import LogAbundance, compute_log_abundance

_MODE_GRID_SIZE = 400
_MEAN_SHIFT_STEPS = 10
_MIN_WEIGHT = 1e-200
_TIE_PENALTY = 1e-6  # of equal modes, as with two labels, the one whose proportions change least is selected
_BANDWIDTH = 2.985
"""In standard errors: the constant of Welsch's weight function that is 95% efficient for Gaussian errors."""


class CompositionTest(NamedTuple):
    """The natural log fold changes of the populations."""

    relative: Estimate
    """Relative to the reference."""
    proportion: Estimate
    """As a fraction of all cells."""
    reference_weights: NDArray[np.float64]
    """Shape (n_labels,), with a sum of one."""
    log_ratios: NDArray[np.float64]
    """The tested values, shape (n_samples, n_populations)."""


def _subtract_reference(
    populations: LogAbundance, labels: LogAbundance, weights: NDArray[np.float64], is_eligible: NDArray[np.bool_]
) -> LogAbundance:
    """Return the log ratio of each population to the weighted geometric mean of its eligible labels."""
    eligible_weights = weights[:, None] * is_eligible
    return replace(
        populations, values=populations.values - labels.values @ (eligible_weights / eligible_weights.sum(0))
    )


def _select_columns(abundance: LogAbundance, columns: slice) -> LogAbundance:
    return LogAbundance(abundance.values[:, columns], abundance.slopes[columns], abundance.total_counts[columns])


def _compute_kernels(effects: NDArray, standard_errors: NDArray, candidates: NDArray) -> NDArray[np.float64]:
    """Return K, shape (n_candidates, n_labels), for ``effects`` and ``candidates`` that have a vector in each row."""
    return np.exp(-cdist(candidates, effects, "sqeuclidean") / np.square(_BANDWIDTH * standard_errors))


def compute_reference_weights(labels: LogAbundance, model: SubjectModel | JointModel) -> NDArray[np.float64]:
    """Return each label's weight in the reference, shape (n_labels,).

    For the effect b_j, and the standard error s_j of its log ratio to the other labels,

        K_j(m) = exp(-((b_j - m) / (c s_j))^2),    mode = argmax_m sum_j K_j(m),    weight_j = K_j(mode) / s_j^2

    with c = `_BANDWIDTH`. In that log ratio, the other labels are weighted by their squared slopes, so that those with
    a few cells add little noise. In a joint test b_j is a vector, and the mode is found by mean shift from each b_j.
    """
    is_other = ~np.eye(len(labels.slopes), dtype=bool)
    ratios = _subtract_reference(labels, labels, np.square(labels.slopes), is_other)
    standard_errors = ratios.estimate_effects(model).standard_error
    effects = labels.estimate_effects(model).effect
    if isinstance(model, JointModel):
        vectors = model.compute_effect_vectors(labels.values)
        candidates = vectors = vectors * (effects / np.linalg.norm(vectors, axis=1).clip(_MIN_WEIGHT))[:, None]
        for _ in range(_MEAN_SHIFT_STEPS):
            precisions = _compute_kernels(vectors, standard_errors, candidates) / np.square(standard_errors)
            candidates = precisions @ vectors / precisions.sum(axis=1, keepdims=True)
    else:
        vectors = effects[:, None]
        candidates = np.quantile(effects, np.linspace(0, 1, _MODE_GRID_SIZE))[:, None]
    kernels = _compute_kernels(vectors, standard_errors, candidates)
    mode_index = (kernels.sum(axis=1) - _TIE_PENALTY * np.linalg.norm(candidates, axis=1)).argmax()
    weights = kernels[mode_index] / np.square(standard_errors)
    return np.maximum(weights / weights.sum(), _MIN_WEIGHT)


def run_composition_test(
    design: Design, counts: NDArray, label_counts: NDArray, is_eligible: NDArray[np.bool_]
) -> CompositionTest:
    """Test each population relative to the reference, and as a plain proportion.

    Parameters
    ----------
    design
        A design that `is_testable`.
    counts
        The cells of each population, shape (n_samples, n_populations). Populations may overlap, as nested gates do.
    label_counts
        A partition of each sample's cells, shape (n_samples, n_labels), from which the reference is selected.
    is_eligible
        Whether each label may serve as a reference for each population, shape (n_labels, n_populations). Every
        population needs at least one such label, and neither matrix of counts may have an empty column.
    """
    cell_counts = label_counts.sum(axis=1)
    all_counts = np.hstack([counts, label_counts])

    def split_abundance(sizes: NDArray) -> tuple[LogAbundance, LogAbundance]:
        abundance = compute_log_abundance(design, all_counts, sizes)
        return _select_columns(abundance, slice(counts.shape[1])), _select_columns(
            abundance, slice(counts.shape[1], None)
        )

    populations, labels = split_abundance(cell_counts)
    model = populations.fit_model(design, cell_counts)
    proportion = populations.estimate_effects(model)
    weights = compute_reference_weights(labels, model)
    # Dilution lowers the counts of unchanged populations as a smaller sample would, so the thinning must follow it.
    populations, labels = split_abundance(np.exp(np.log(label_counts + 0.5) @ weights))
    ratios = _subtract_reference(populations, labels, weights, is_eligible)
    return CompositionTest(
        ratios.estimate_effects(ratios.fit_model(design, cell_counts)), proportion, weights, ratios.values
    )
