"""Candidate populations: the clusters of several random hierarchies, from a dozen cells to whole lineages.

They are found without the labels. A distinct population recurs in every hierarchy and at several levels, whereas a
continuum is cut differently each time.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from operator import call
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import block_diag, csr_matrix

from scimmuno._core.aggregate import compact_codes, sum_by_group
from scimmuno._core.parallel import run_jobs

from .louvain import aggregate_nodes, move_nodes
from .voronoi import find_voronoi_partitions

_HIERARCHY_COUNT = 6
_FINE_HIERARCHY_COUNT = 2
"""Fine levels hold most of the sets, so only this many hierarchies have them, with proportionally more weight."""
_VORONOI_FAMILY_COUNT = 3
_VORONOI_RUNS_PER_FAMILY = 2
_VORONOI_LEVEL_WEIGHT = 1.5
_MIN_CELLS = 10
_MAX_FRACTION = 2 / 3
"""A set with more of the cells is the complement of a population."""
_MIN_NODES_PER_RESOLUTION = 8
_CELLS_PER_RESOLUTION = 64
"""At a resolution of the number of cells divided by this, communities have about a dozen cells."""
_MIN_RESOLUTION = 0.1
_MAX_NODES = 30_000
_MAX_COARSE_CLUSTERS = 256


class NodeGraph(NamedTuple):
    """A graph whose nodes are cells, or small groups of them."""

    node: NDArray[np.intp]
    """Each cell's node, shape (n_cells,)."""
    weights: csr_matrix
    """Shape (n_nodes, n_nodes), with each edge stored once."""
    points: NDArray[np.float32] | None
    """The nodes' coordinates, if there are any."""


class _SetFamily(NamedTuple):
    """The sets of one hierarchy, or of a few k-means partitions. The fields are as in `Populations`."""

    leaf: NDArray[np.intp]
    leaf_sets: csr_matrix
    sizes: NDArray[np.float64]
    prior: NDArray


@dataclass(frozen=True)
class Populations:
    """Overlapping sets of nodes. Each level of each hierarchy is a partition into such sets."""

    node: NDArray[np.intp]
    """Each cell's node, shape (n_cells,)."""
    node_leaves: csr_matrix
    """Each node's finest cluster in each hierarchy, as indicators of shape (n_nodes, n_leaves)."""
    leaf_sets: csr_matrix
    """The sets that contain each leaf, as indicators of shape (n_leaves, n_sets)."""
    sizes: NDArray[np.float64]
    """Each set's number of cells."""
    prior: NDArray[np.float64]
    """Each set's weight. It sums to one, and is equal for all partitions and for the sets of a partition."""

    def sum_over_nodes(self, values: NDArray | csr_matrix) -> NDArray | csr_matrix:
        """Sum ``values``, shape (n_nodes, ...), within each set, to shape (n_sets, ...)."""
        return self.leaf_sets.T @ (self.node_leaves.T @ values)

    def sum_over_sets(self, values: NDArray) -> NDArray:
        """Sum ``values``, shape (n_sets, ...), over the sets that contain each node, to shape (n_nodes, ...)."""
        return self.node_leaves @ (self.leaf_sets @ values)


def _iter_communities(graph: csr_matrix, resolution: float, rng: np.random.Generator) -> Iterator[NDArray[np.intp]]:
    """Yield each node's community at ``resolution``, and then at each half of the previous one."""
    degree = np.asarray(graph.sum(axis=1, dtype=np.float64)).ravel()
    total_degree = degree.sum() or 1.0
    arrays = (graph.indptr.astype(np.int64), graph.indices.astype(np.uint32), graph.data.astype(np.float32))
    labels = np.arange(len(degree))
    while resolution > _MIN_RESOLUTION:
        community = move_nodes(*arrays, degree, resolution / total_degree, rng.permutation(len(degree)))
        arrays = aggregate_nodes(*arrays, community, np.argsort(community, kind="stable"))
        degree = np.bincount(community, degree)
        labels = community.astype(np.intp)[labels]
        resolution /= 2
        yield labels


def _iter_ward_clusters(points: NDArray, labels: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
    """Yield ever coarser unions of the clusters ``labels``, which need not be connected in the graph."""
    from scipy.cluster.hierarchy import fcluster, linkage

    cluster_count = labels.max() + 1
    if cluster_count > 3:
        tree = linkage(sum_by_group(points, labels, cluster_count) / np.bincount(labels)[:, None], "ward")
        while (cluster_count := cluster_count // 2) > 1:
            yield fcluster(tree, cluster_count, "maxclust")[labels].astype(np.intp) - 1


def _to_indicators(labels: NDArray[np.intp]) -> csr_matrix:
    """Return the indicator matrix of each row's labels, given as partitions of shape (n_partitions, n_rows)."""
    offsets = np.r_[0, np.cumsum(labels.max(axis=1) + 1)]
    indices = (labels + offsets[:-1, None]).T.ravel()
    indptr = np.arange(labels.shape[1] + 1) * len(labels)
    return csr_matrix((np.ones(len(indices), np.float32), indices, indptr), (labels.shape[1], offsets[-1]))


def _collect_sets(
    leaf: NDArray[np.intp], levels: NDArray[np.intp], level_weights: NDArray, node_sizes: NDArray
) -> _SetFamily:
    """Return the distinct clusters of testable size in ``levels`` (n_levels, n_nodes), each a union of leaves."""
    leaf_sets = _to_indicators(levels[:, np.unique(leaf, return_index=True)[1]])
    sizes = leaf_sets.T @ np.bincount(leaf, node_sizes)
    level = np.repeat(np.arange(len(levels)), levels.max(axis=1) + 1)
    is_tested = (sizes >= max(1, min(_MIN_CELLS, np.median(sizes)))) & (
        sizes <= max(_MAX_FRACTION * node_sizes.sum(), sizes[sizes > 0].min())
    )
    prior = (level_weights / np.bincount(level, is_tested).clip(1))[level[is_tested]]
    checksums = leaf_sets.T @ np.random.default_rng(0).random(leaf_sets.shape[0])
    _, distinct, inverse = np.unique(checksums[is_tested], return_index=True, return_inverse=True)
    columns = np.flatnonzero(is_tested)[distinct]
    return _SetFamily(leaf, leaf_sets[:, columns], sizes[columns], np.bincount(inverse, prior))


def _build_hierarchy(
    graph: csr_matrix,
    points: NDArray | None,
    node_sizes: NDArray,
    resolution: float,
    index: int,
    rng: np.random.Generator,
) -> _SetFamily:
    levels = list(_iter_communities(graph, resolution * 2 ** rng.uniform(-0.5, 0.5), rng))
    fine_count = sum(labels.max() >= _MAX_COARSE_CLUSTERS for labels in levels[:-1])
    if points is not None and levels[fine_count].max() < _MAX_COARSE_CLUSTERS:
        levels += _iter_ward_clusters(points, levels[fine_count])
    level_weights = np.where(np.arange(len(levels)) < fine_count, _HIERARCHY_COUNT / _FINE_HIERARCHY_COUNT, 1)
    start = fine_count if index >= _FINE_HIERARCHY_COUNT else 0
    return _collect_sets(levels[start], np.array(levels[start:]), level_weights[start:], node_sizes)


def _build_voronoi_sets(points: NDArray, node_sizes: NDArray, rng: np.random.Generator) -> _SetFamily:
    levels = np.vstack([find_voronoi_partitions(points, node_sizes, rng) for _ in range(_VORONOI_RUNS_PER_FAMILY)])
    leaf = np.unique(np.ravel_multi_index(tuple(levels), tuple(levels.max(axis=1) + 1)), return_inverse=True)[1]
    return _collect_sets(leaf, levels, np.full(len(levels), _VORONOI_LEVEL_WEIGHT), node_sizes)


def find_populations(node_graph: NodeGraph, rng: np.random.Generator, *, n_jobs: int) -> Populations:
    """Cluster ``node_graph`` by Louvain's method at every scale, by Ward's method and by k-means."""
    used_nodes, node = compact_codes(node_graph.node)
    graph = (node_graph.weights + node_graph.weights.T)[used_nodes][:, used_nodes]
    points = None if node_graph.points is None else node_graph.points[used_nodes]
    resolution = max(1.0, min(len(node) / _CELLS_PER_RESOLUTION, len(used_nodes) / _MIN_NODES_PER_RESOLUTION))
    if len(used_nodes) > _MAX_NODES:
        for labels in _iter_communities(graph, resolution, rng):
            if labels.max() < _MAX_NODES:
                break
        node = labels[node]
        indicators = _to_indicators(labels[None])
        graph = (indicators.T @ graph @ indicators).tocsr()
        points = None if points is None else indicators.T @ points / np.bincount(labels)[:, None]
        resolution = min(resolution, graph.shape[0] / _MIN_NODES_PER_RESOLUTION)
    node_sizes = np.bincount(node)
    jobs = [
        partial(_build_hierarchy, graph, points, node_sizes, resolution, index, child_rng)
        for index, child_rng in enumerate(rng.spawn(_HIERARCHY_COUNT))
    ]
    if points is not None:
        jobs += [partial(_build_voronoi_sets, points, node_sizes, child) for child in rng.spawn(_VORONOI_FAMILY_COUNT)]
    families = run_jobs(call, jobs, n_jobs=n_jobs, title="Finding populations")
    leaves, leaf_sets, sizes, priors = zip(*families, strict=True)
    prior = np.concatenate(priors)
    return Populations(
        node, _to_indicators(np.array(leaves)), block_diag(leaf_sets, "csr"), np.concatenate(sizes), prior / prior.sum()
    )
