"""The shared-nearest-neighbor graph, and its Leiden communities."""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

from scimmuno._core.aggregate import compact_codes

from .duplicates import contract_nodes, find_duplicate_nodes, find_duplicate_rows, find_first_occurrences
from .kernels import compute_jaccard
from .labels import impute_labels, renumber_by_size
from .leiden import LeidenFlavor, run_leiden
from .space import EXACT_LIMIT, MetricSpace

N_NEIGHBORS = 20

_MAX_GRAPH_CELLS = 100_000
_MIN_CLUSTER_SIZE = 5
_MIN_JACCARD = 1 / 15
# Millions of cells are assigned to a subset of the nodes, which these two constants bound.
_MAX_DISTANCE_COUNT = 3e10
_MIN_REFERENCE_COUNT = 8192


class CellGraph(NamedTuple):
    """A nearest-neighbor graph, shape (n_nodes, n_nodes), and each analyzed cell's row in it, shape (n_cells,)."""

    neighbors: csr_matrix
    rows: NDArray[np.intp]


EdgeSource = CellGraph | MetricSpace
"""An existing graph, or the points in which to search for neighbors."""


@dataclass(frozen=True)
class SharedNeighbors:
    """The shared-nearest-neighbor graph of the cells with a nonzero direction. Several cells may share a node."""

    node: NDArray[np.intp]
    """Each cell's node or -1, shape (n_cells,)."""
    weights: csr_matrix
    """The Jaccard indices of the nodes' neighbor sets, with each edge stored once."""

    def find_regions(
        self,
        direction: NDArray,
        *,
        resolution: float,
        min_cells: int,
        seed: int,
        n_iterations: int = 2,
        flavor: LeidenFlavor = "igraph",
    ) -> NDArray[np.intp]:
        """Return each cell's community or -1. Those of direction 1 are numbered first, each by descending size.

        ``direction`` and the result have shape (n_cells,).
        """
        region = np.full(len(direction), -1)
        for code in sorted(set(np.unique(direction)) - {0}, key=lambda code: (code < 0, abs(code))):
            cells = np.flatnonzero((direction == code) & (self.node >= 0))
            nodes, cell_node = compact_codes(self.node[cells])
            community = renumber_by_size(
                run_leiden(self.weights[nodes][:, nodes], resolution, seed, n_iterations, flavor)[cell_node]
            )
            region[cells] = np.where(np.bincount(community)[community] >= min_cells, region.max() + 1 + community, -1)
        return region


def build_shared_neighbors(
    source: EdgeSource,
    direction: NDArray,
    seed: int,
    *,
    precomputed: NDArray | None = None,
    min_jaccard: float = _MIN_JACCARD,
    n_jobs: int,
) -> SharedNeighbors:
    """Build the graph of the cells with a nonzero ``direction``.

    ``precomputed`` may hold each cell's `N_NEIGHBORS` nearest cells in a `MetricSpace`, which saves the search.

    ``direction`` has shape (n_cells,), and ``precomputed`` (n_cells, N_NEIGHBORS). An edge's weight is the Jaccard
    index of its cells' neighbor sets, which include the cells themselves. Edges below ``min_jaccard`` are dropped.
    """
    if isinstance(source, MetricSpace):
        return _build_from_space(source, direction, seed, precomputed, min_jaccard, n_jobs)
    rows = source.rows[direction != 0]
    node = np.where(direction != 0, np.cumsum(direction != 0) - 1, -1)
    representative = find_first_occurrences(find_duplicate_nodes(source.neighbors)[rows])
    return _weight_edges(source.neighbors[rows], rows, node, representative, min_jaccard)


def _build_from_space(
    space: MetricSpace, direction: NDArray, seed: int, precomputed: NDArray | None, min_jaccard: float, n_jobs: int
) -> SharedNeighbors:
    """Search among up to `EXACT_LIMIT` cells, and assign each other cell to the nearest node of its direction."""
    subsample = np.sort(np.random.default_rng(seed).permutation(len(space))[:EXACT_LIMIT])
    node_columns = np.flatnonzero(direction[subsample])
    cells = subsample[node_columns]
    k = min(N_NEIGHBORS, len(subsample))
    node = np.full(len(space), -1)
    node[cells] = np.arange(len(cells))
    for sign in np.unique(direction[cells]):
        unassigned = np.flatnonzero((direction == sign) & (node < 0))
        if len(unassigned):
            references = cells[direction[cells] == sign]
            max_reference_count = max(_MIN_REFERENCE_COUNT, _MAX_DISTANCE_COUNT / len(unassigned))
            references = references[:: ceil(len(references) / max_reference_count)]
            node[unassigned] = node[references[space.find_nearest(unassigned, references, 1, n_jobs=n_jobs)[:, 0]]]
    if precomputed is None or len(subsample) < len(space):
        nearest = space.find_nearest(cells, subsample, k, n_jobs=n_jobs)
    else:
        nearest = precomputed[cells]
    indptr = k * np.arange(len(cells) + 1)
    neighbors = csr_matrix((np.ones(nearest.size, bool), nearest.ravel(), indptr), (len(cells), len(subsample)))
    # Each cell is its own nearest neighbor, so only identical cells have equal rows in `nearest`.
    return _weight_edges(neighbors, node_columns, node, find_duplicate_rows(nearest), min_jaccard)


def _weight_edges(
    neighbors: csr_matrix,
    node_columns: NDArray[np.intp],
    node: NDArray[np.intp],
    representative: NDArray[np.intp],
    min_jaccard: float,
) -> SharedNeighbors:
    """Weight the edges between nodes by the Jaccard index of their rows of ``neighbors``, shape (n_nodes, n_cells).

    Each node is merged into its ``representative``, so that identical cells share a community.
    """
    node_count = len(node_columns)
    sets = csr_matrix((np.ones(neighbors.nnz, bool), neighbors.indices, neighbors.indptr), neighbors.shape)
    sets = sets + csr_matrix((np.ones(node_count, bool), (np.arange(node_count), node_columns)), sets.shape)
    adjacency = sets[:, node_columns]
    rows, columns = (adjacency + adjacency.T).nonzero()
    sources = rows[rows < columns].astype(np.int64)
    targets = columns[rows < columns].astype(np.int64)
    similarity = compute_jaccard(
        sets.indptr.astype(np.int64), sets.indices.astype(np.int64), sources, targets, sets.shape[1]
    )
    keep_mask = similarity >= min_jaccard
    weights = csr_matrix((similarity[keep_mask], (sources[keep_mask], targets[keep_mask])), (node_count, node_count))
    return SharedNeighbors(np.append(representative, -1)[node], contract_nodes(weights, representative))


def cluster_cells(
    space: MetricSpace,
    graph: csr_matrix | None,
    *,
    nodes: NDArray[np.intp] | None = None,
    flavor: LeidenFlavor = "igraph",
    resolution: float,
    seed: int,
    n_jobs: int,
) -> NDArray[np.intp]:
    """Return Leiden clusters of all cells, numbered by descending size.

    The edges are those of ``graph``. Without one, or above `_MAX_GRAPH_CELLS`, they are searched in a subsample.
    ``nodes`` holds the row of ``graph`` for each cell of ``space``, if their orders differ.

    ``graph`` has shape (n_cells, n_cells), and ``nodes`` and the result (n_cells,).
    """
    source: EdgeSource = space
    if graph is not None and len(space) <= _MAX_GRAPH_CELLS:
        source = CellGraph(graph, np.arange(len(space)) if nodes is None else nodes)
    direction = np.ones(len(space), np.intp)
    shared_neighbors = build_shared_neighbors(source, direction, seed, n_jobs=n_jobs)
    labels = shared_neighbors.find_regions(
        direction, resolution=resolution, min_cells=_MIN_CLUSTER_SIZE, seed=seed, flavor=flavor
    )
    return impute_labels(space.points, labels, space.metric, EXACT_LIMIT, n_jobs)
