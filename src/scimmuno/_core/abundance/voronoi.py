"""K-means partitions at several scales. Unlike communities of a graph, they cut a continuum into convex parts."""

import numpy as np
from numpy.typing import NDArray

from scimmuno._core.neighbors.euclidean import append_ones, expand_points

_CLUSTER_COUNTS = (8, 16, 32, 64)
_FIT_POINT_COUNT = 2048
_ITERATION_COUNT = 8


def _assign_points(extended_points: NDArray[np.float32], centers: NDArray[np.float32]) -> NDArray[np.intp]:
    return (extended_points @ expand_points(centers).T).argmin(axis=1)


def _choose_centers(points: NDArray[np.float32], count: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return ``count`` of ``points`` by k-means++ (Arthur and Vassilvitskii 2007). So is each prefix."""
    indices = [0]
    distances = np.full(len(points), np.inf)
    for quantile in rng.random(count - 1):
        differences = points - points[indices[-1]]
        distances = np.minimum(distances, np.einsum("ij,ij->i", differences, differences))
        cumulative = np.cumsum(distances)
        indices.append(int(np.searchsorted(cumulative, quantile * cumulative[-1])))
    return points[indices]


def find_voronoi_partitions(points: NDArray, node_sizes: NDArray, rng: np.random.Generator) -> NDArray[np.intp]:
    """Return the labels, shape (n_partitions, n_nodes), of ``points``, shape (n_nodes, n_dimensions).

    Each partition is fitted by Lloyd's algorithm to one subsample. scikit-learn's overhead would exceed that work.
    """
    extended = append_ones((points - points.mean(axis=0)).astype(np.float32))
    subsample = extended[rng.choice(len(points), _FIT_POINT_COUNT, p=node_sizes / node_sizes.sum())]
    counts = (np.array(_CLUSTER_COUNTS) * 2 ** rng.uniform(-0.5, 0.5)).astype(np.intp)
    initial_centers = _choose_centers(subsample[:, :-1], counts[-1], rng)
    partitions = []
    for count in counts:
        centers = initial_centers[:count]
        for _ in range(_ITERATION_COUNT):
            sums = np.eye(len(centers), dtype=np.float32).take(_assign_points(subsample, centers), 0).T @ subsample
            sums = sums[sums[:, -1] > 0]
            centers = sums[:, :-1] / sums[:, -1:]
        partitions.append(_assign_points(extended, centers))
    return np.array(partitions)
