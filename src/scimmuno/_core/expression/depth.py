"""The sequencing depth of samples, compared within lineages, and binomial thinning to a lower one.

Cell types differ in their library sizes, so a change of composition would otherwise be taken for one of depth. Given
the fitted `Lineages`, a sample's result depends on its own cells alone, so new samples are treated like training ones.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix, vstack

from scimmuno._core.aggregate import list_group_members, log_normalize
from scimmuno._core.ordering import invert_order, order_rows

_MAX_FITTED_CELLS = 20_000
_MAX_MEASURED_CELLS = 2000
"""Per sample. The log library size has an SD of about 0.5, so this measures the depth to about 1%."""
_LINEAGE_COUNT = 8
_COMPONENT_COUNT = 10
_BACKFITTING_STEPS = 10


class Lineages(NamedTuple):
    """Coarse cell types, found at equal depth so that they do not separate deep samples from shallow ones."""

    log_size: float
    """The median log library size to which a sample is thinned before its cells are assigned."""
    components: NDArray[np.float32]
    """Shape (n_genes, n_components)."""
    centers: NDArray[np.float32]
    """Shape (n_lineages, n_components)."""
    effects: NDArray[np.float64]
    """Each lineage's contribution to the log library size, shape (n_lineages,)."""


def compute_log_sizes(counts: csr_matrix) -> NDArray[np.float64]:
    """Return the logarithm of each row's total, shape (n_cells,)."""
    return np.log(np.maximum(np.asarray(counts.sum(axis=1, dtype=np.float64)).ravel(), 1))


def _thin_rows(counts: csr_matrix, rates: NDArray[np.float64] | float, rng: np.random.Generator) -> csr_matrix:
    """Keep each count of row ``i``, and the remainder of a fractional count, with probability ``rates[i]``."""
    entry_rates = np.repeat(np.broadcast_to(rates, counts.shape[0]), np.diff(counts.indptr))
    remainders, integer_counts = np.modf(counts.data)
    values = rng.binomial(integer_counts.astype(np.int64), entry_rates).astype(np.float32)
    if remainders.any():
        values += remainders * (rng.random(len(values)) < entry_rates)
    thinned = csr_matrix((values, counts.indices.copy(), counts.indptr.copy()), counts.shape)
    thinned.eliminate_zeros()
    return thinned


def _compute_means(values: NDArray[np.float64], group: NDArray[np.intp]) -> NDArray[np.float64]:
    return np.bincount(group, values) / np.maximum(np.bincount(group), 1)


def fit_lineages(counts: csr_matrix, sample: NDArray[np.intp], rates: NDArray, log_size: float, seed: int) -> Lineages:
    """Cluster random cells after thinning each sample by its entry of ``rates``, and fit the lineages' effects.

    ``counts`` has shape (n_cells, n_genes), and ``sample`` (n_cells,). The model ``log size = sample effect + lineage
    effect`` is fitted by backfitting.
    """
    from sklearn.cluster import KMeans
    from sklearn.decomposition import TruncatedSVD

    rng = np.random.default_rng(seed)
    rows = rng.permutation(order_rows(counts, sample))[:_MAX_FITTED_CELLS]
    values = log_normalize(_thin_rows(counts[rows], rates[sample[rows]], rng))
    svd = TruncatedSVD(min(_COMPONENT_COUNT, min(values.shape) - 1), random_state=seed)
    points = svd.fit_transform(values)
    kmeans = KMeans(min(_LINEAGE_COUNT, len(points)), random_state=seed).fit(points)
    log_sizes = compute_log_sizes(counts[rows])
    effects = np.zeros(kmeans.labels_.max() + 1)
    for _ in range(_BACKFITTING_STEPS):
        sample_effects = _compute_means(log_sizes - effects[kmeans.labels_], sample[rows])
        effects = _compute_means(log_sizes - sample_effects[sample[rows]], kmeans.labels_)
    return Lineages(log_size, svd.components_.T, kmeans.cluster_centers_[: len(effects)], effects)


def measure_log_depths(counts: csr_matrix, sample: NDArray[np.intp], lineages: Lineages, seed: int) -> NDArray:
    """Return each sample's mean log library size less the effects of its cells' lineages, shape (n_samples,)."""
    depths = []
    for rows in list_group_members(sample):
        rng = np.random.default_rng(seed)
        values = counts[rows]
        rate = min(1.0, np.exp(lineages.log_size - np.median(compute_log_sizes(values))))
        values = values[rng.permutation(order_rows(values))[:_MAX_MEASURED_CELLS]]
        points = log_normalize(_thin_rows(values, rate, rng)) @ lineages.components
        lineage = np.square(points[:, None] - lineages.centers).sum(axis=2).argmin(axis=1)
        depths.append(np.mean(compute_log_sizes(values) - lineages.effects[lineage]))
    return np.array(depths)


def thin_samples(counts: csr_matrix, sample: NDArray[np.intp], rates: NDArray[np.float64], seed: int) -> csr_matrix:
    """Return ``counts``, shape (n_cells, n_genes), with each sample thinned by its entry of ``rates``."""
    blocks = []
    orders = []
    for rows, rate in zip(list_group_members(sample), rates, strict=True):
        rows = rows[order_rows(counts[rows])] if rate < 1 else rows
        blocks.append(_thin_rows(counts[rows], rate, np.random.default_rng(seed)) if rate < 1 else counts[rows])
        orders.append(rows)
    return vstack(blocks, format="csr", dtype=np.float32)[invert_order(np.concatenate(orders))]
