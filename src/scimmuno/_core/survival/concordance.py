"""Rank statistics of censored times, vectorized over permutations and bootstrap resamples.

A *signed rank* encodes an outcome in one number: the dense rank of its duration from 1, negated if it is censored.
"""

import numpy as np
from numpy.typing import NDArray

from scimmuno._core.aggregate import list_group_members
from scimmuno._core.compiled import compile_kernel

_TIE_TOLERANCE = 1e-9


def encode_signed_ranks(duration: NDArray, event: NDArray) -> NDArray[np.float64]:
    """Return the signed ranks of ``duration`` and ``event``. All have shape (n_samples,)."""
    return (np.unique(duration, return_inverse=True)[1] + 1.0) * np.where(event, 1, -1)


def compute_logrank_scores(ranks: NDArray, weights: NDArray, strata: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return ``event - H(duration)`` for the weighted Nelson-Aalen cumulative hazard H of each stratum.

    These are the martingale residuals without covariates (Peto and Peto 1972). The signed ``ranks`` and the result have
    shape (..., n_samples), and ``weights`` and ``strata`` (n_samples,).
    """
    draws = ranks.reshape(-1, ranks.shape[-1])
    scores = np.empty(draws.shape)
    shape = (len(draws), int(np.abs(draws).max()) + 1)
    for rows in filter(len, list_group_members(strata)):
        event = draws[:, rows] > 0
        bins = np.abs(draws[:, rows]).astype(np.intp) + shape[1] * np.arange(shape[0])[:, None]
        exits, events = (
            np.bincount(bins.ravel(), (mask * weights[rows]).ravel(), shape[0] * shape[1]).reshape(shape)
            for mask in (np.ones_like(event), event)
        )
        at_risk = np.cumsum(exits[:, ::-1], axis=1)[:, ::-1]
        scores[:, rows] = event - np.cumsum(events / np.maximum(at_risk, 1e-12), axis=1).ravel()[bins]
    return scores.reshape(ranks.shape)


def compute_deviance_scores(ranks: NDArray, weights: NDArray, strata: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return the deviance residuals (Therneau, Grambsch and Fleming 1990), centered in each stratum.

    For the `compute_logrank_scores` M of the same arguments, they are ``sign(M) sqrt(-2 (M + event log(event - M)))``.
    They are more symmetric than M, which suits a least-squares fit.
    """
    martingale = compute_logrank_scores(ranks, weights, strata)
    deviance = -2 * (martingale + np.log(np.where(ranks > 0, 1 - martingale, 1)))
    scores = np.sign(martingale) * np.sqrt(np.maximum(deviance, 0))
    for rows in filter(len, list_group_members(strata)):
        scores[..., rows] -= np.average(scores[..., rows], axis=-1, weights=weights[rows], keepdims=True)
    return scores


@compile_kernel(fastmath=True)
def _sum_pairs(scores: NDArray, ranks: NDArray, weights: NDArray) -> NDArray:
    """Return the weights of the concordant and of the comparable pairs, shape (2, n_draws), in one stratum."""
    sums = np.zeros((2, len(scores)))
    exit_times = np.empty(scores.shape[1])
    for draw in range(len(scores)):
        for j, rank in enumerate(ranks[draw]):
            exit_times[j] = rank if rank > 0 else 0.5 - rank  # a subject censored at an event's time outlived it
        for i, rank in enumerate(ranks[draw]):
            if rank < 0:
                continue
            concordant = 0.0
            comparable = 0.0
            for j in range(len(exit_times)):
                weight = weights[draw, j] * (exit_times[j] > rank)
                difference = scores[draw, i] - scores[draw, j]
                concordant += weight * (0.5 * (difference > _TIE_TOLERANCE) + 0.5 * (difference >= -_TIE_TOLERANCE))
                comparable += weight
            sums[0, draw] += weights[draw, i] * concordant
            sums[1, draw] += weights[draw, i] * comparable
    return sums


def compute_c_index(scores: NDArray, ranks: NDArray, weights: NDArray, strata: NDArray[np.intp]) -> NDArray:
    """Return the C-index of Harrell et al. (1982) over the pairs within a stratum; NaN if no pair is comparable.

    The risk ``scores`` s, the signed ``ranks`` and ``weights`` w have shape (..., n_samples), whose leading axes
    broadcast to the shape of the result. Over the pairs in which i had an event while j was still under observation,

        C = sum_ij w_i w_j ([s_i > s_j] + [s_i = s_j] / 2) / sum_ij w_i w_j
    """
    arrays = np.broadcast_arrays(scores, ranks, weights)
    stratum_sums = [
        _sum_pairs(*(np.array(array[..., rows].reshape(-1, len(rows)), np.float64, order="C") for array in arrays))
        for rows in filter(len, list_group_members(strata))
    ]
    concordant, comparable = np.sum(stratum_sums, axis=0)
    return (concordant / np.where(comparable > 0, comparable, np.nan)).reshape(arrays[0].shape[:-1])
