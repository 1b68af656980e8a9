"""Sums over the risk sets of a stratified Cox model, with Efron's correction for ties."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy import sparse


@dataclass(frozen=True)
class RiskSets:
    """The linear map ``A``, shape (n_events, n_subjects), from subjects to the risk set of each event.

    ``A[e, i]`` is 1 if subject ``i`` of the same stratum is at risk at the time of event ``e``, and ``1 - l / d`` if
    ``e`` is number ``l`` (from 0) of ``d`` tied events that include ``i`` (Efron 1977). It is applied as a cumulative
    sum, in linear time. The last axis of every argument holds the subjects in the sequence `order`.
    """

    order: NDArray[np.intp]
    """The subjects by stratum and decreasing duration; among ties, the censored ones come first."""
    event: NDArray[np.bool_]
    """The event indicators in that sequence."""
    strata: list[slice]
    interpolation: sparse.csr_array
    """The map from cumulative sums to risk sets, shape (n_events, n_subjects)."""

    @classmethod
    def from_survival(cls, duration: NDArray, event: NDArray, strata: NDArray | None = None) -> "RiskSets":
        """Build the risk sets from arrays of shape (n_subjects,)."""
        strata = np.zeros(len(duration), np.intp) if strata is None else strata
        event = np.asarray(event, bool)
        order = np.lexsort((event, -np.asarray(duration, float), strata))
        event = event[order]
        starts_stratum = np.r_[True, np.diff(strata[order]) != 0]
        starts_tie = starts_stratum | np.r_[True, (np.diff(duration[order]) != 0) | (event[1:] != event[:-1])]
        tie = np.cumsum(starts_tie)[event] - 1
        first = np.flatnonzero(starts_tie)[tie]
        tie_size = np.diff(np.flatnonzero(np.r_[starts_tie, True]))[tie]
        fraction = (np.flatnonzero(event) - first) / tie_size
        weights = np.r_[1 - fraction, fraction * ~starts_stratum[first]]
        indices = (np.tile(np.arange(len(tie)), 2), np.r_[first + tie_size - 1, np.maximum(first - 1, 0)])
        bounds = np.flatnonzero(np.r_[starts_stratum, True])
        return cls(
            order,
            event,
            [slice(start, stop) for start, stop in pairwise(bounds)],
            sparse.csr_array((weights, indices), shape=(len(tie), len(order))),
        )

    def sum_at_risk(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return ``values @ A.T``, shape (..., n_events), for ``values`` of shape (..., n_subjects)."""
        totals = np.empty(values.shape)
        for stratum in self.strata:
            np.cumsum(values[..., stratum], axis=-1, out=totals[..., stratum])
        sums = self.interpolation @ totals.reshape(-1, len(self.order)).T
        return sums.T.reshape(*values.shape[:-1], len(sums))

    def accumulate_hazard(self, increments: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return ``increments @ A``, shape (n_models, n_subjects), for ``increments`` (n_models, n_events)."""
        hazard = self.interpolation.T @ increments.T
        for stratum in self.strata:
            hazard[stratum] = np.cumsum(hazard[stratum][::-1], axis=0)[::-1]
        return hazard.T
