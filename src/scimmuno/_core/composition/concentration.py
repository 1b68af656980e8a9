"""Populations whose cells come from one or a few subjects, such as malignant clones."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scimmuno._core.aggregate import sum_by_group
from scimmuno._core.inference.design import Design

MAX_CARRIERS = 3
CARRIED_FRACTION = 0.95
_MIN_CELLS_PER_CARRIER = 10
"""Were a population spread evenly over twice its carriers, 10 cells would all come from one half with p = 0.001."""


class Concentration(NamedTuple):
    """How each population is distributed over the subjects. All fields have shape (n_populations,)."""

    n_subjects: NDArray[np.intp]
    """The subjects with any of its cells."""
    top_subject_share: NDArray[np.float64]
    patient_specific: NDArray[np.bool_]


def find_carriers(subject_proportions: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return a mask, shape (n_subjects, n_populations), of the fewest subjects that hold `CARRIED_FRACTION` of each."""
    order = np.argsort(-subject_proportions, axis=0, kind="stable")
    ordered = np.take_along_axis(subject_proportions, order, axis=0)
    is_needed = np.cumsum(ordered, axis=0) - ordered < CARRIED_FRACTION * ordered.sum(axis=0)
    return np.take_along_axis(is_needed, np.argsort(order, axis=0), axis=0)


def measure_concentration(design: Design, counts: NDArray, cell_counts: NDArray) -> Concentration:
    """Describe ``counts``, shape (n_samples, n_populations), as proportions of ``cell_counts``, shape (n_samples,).

    A population is patient-specific if it has at most `MAX_CARRIERS` carriers, and these are at most half of the
    subjects of their groups. One that every patient of a small group has is therefore a difference between groups.
    """
    subject_counts = sum_by_group(counts, design.subject, design.n_subjects)
    proportions = subject_counts / np.bincount(design.subject, cell_counts)[:, None]
    is_carrier = find_carriers(proportions)
    carrier_counts = is_carrier.sum(axis=0)
    peer_counts = np.full(counts.shape[1], design.n_subjects)
    groups, group = np.unique(design.label, return_inverse=True)
    if design.nominal or len(groups) == 2:
        membership = sum_by_group(np.eye(len(groups))[group], design.subject, design.n_subjects)
        peer_counts = np.count_nonzero(membership @ (membership.T @ is_carrier), axis=0)
    is_specific = (
        (carrier_counts > 0)
        & (carrier_counts <= np.minimum(MAX_CARRIERS, peer_counts / 2))
        & ((subject_counts * is_carrier).sum(axis=0) >= _MIN_CELLS_PER_CARRIER * carrier_counts)
    )
    top_shares = proportions.max(axis=0) / np.maximum(proportions.sum(axis=0), 1e-300)
    return Concentration(np.count_nonzero(subject_counts, axis=0), top_shares, is_specific)
