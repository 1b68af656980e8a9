"""DA-seq sees populations of any size, whatever else differs between the subjects."""

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_matrix
from synthetic.cohorts import assert_finds_blob, make_blobs, make_sample_table

import scimmuno as si
from scimmuno._core.abundance.louvain import aggregate_nodes, move_nodes


def to_arrays(graph):
    return graph.indptr.astype(np.int64), graph.indices.astype(np.uint32), graph.data.astype(np.float32)


@given(st.integers(0, 2**32 - 1))
def test_local_moving_raises_modularity_and_aggregation_sums_edges(seed):
    network = nx.planted_partition_graph(4, 15, 0.5, 0.05, seed=seed)
    graph = csr_matrix(nx.to_scipy_sparse_array(network, dtype=float))
    degree = np.asarray(graph.sum(axis=1)).ravel()
    community = move_nodes(*to_arrays(graph), degree, 1 / degree.sum(), np.random.default_rng(seed).permutation(60))
    indicators = np.equal.outer(community, np.unique(community))
    assert nx.community.modularity(network, [np.flatnonzero(column) for column in indicators.T]) > 0.25
    indptr, indices, weights = aggregate_nodes(*to_arrays(graph), community, np.argsort(community))
    expected = indicators.T @ graph @ indicators
    np.fill_diagonal(expected, 0)
    np.testing.assert_array_equal(csr_matrix((weights, indices, indptr), expected.shape).toarray(), expected)


def test_a_population_is_found_although_each_subjects_cells_lie_elsewhere_in_it():
    adata = make_blobs(make_sample_table(10, 10), fold=3, cells_per_sample=300, n_dims=12)
    shifts = np.random.default_rng(2).normal(size=(20, 6, 12))
    adata.X += shifts[np.repeat(np.arange(20), 300), adata.obs["blob"]].astype(np.float32)
    assert_finds_blob(si.tl.daseq(adata, copy=True))


def test_a_population_below_the_smallest_neighborhood_is_found():
    table = make_sample_table(10, 10)
    adata = make_blobs(table, log_fold=np.log(np.repeat([0.02, 0.16], 10)), cells_per_sample=500)
    si.tl.daseq(adata, k=[200, 400])
    assert (adata.obs["blob"] == 0).sum() < 150
    assert_finds_blob(adata)


def test_cells_that_a_sixfold_expansion_dilutes_are_not_called():
    adata = make_blobs(
        make_sample_table(10, 10), log_fold=np.log(np.repeat([1, 6], 10)), cells_per_sample=600, noise=0.1
    )
    si.tl.daseq(adata)
    assert_finds_blob(adata)
    assert (adata.obs["daseq_call"] == "down").mean() < 0.02


def test_qvalues_do_not_depend_on_the_fdr():
    adata = make_blobs(fold=3)
    strict, lenient = (si.tl.daseq(adata, fdr=fdr, copy=True).obs for fdr in (0.01, 0.3))
    assert (lenient["daseq_call"] != "none").any()
    np.testing.assert_array_equal(strict["daseq_qvalue"], lenient["daseq_qvalue"])
    assert (strict["daseq_qvalue"] <= 2 * strict["daseq_pvalue"]).all()


def test_a_few_variable_patients_rarely_give_a_call():
    table = make_sample_table(20, 5)
    call_count = 0
    for seed in range(30):
        log_fold = np.random.default_rng(seed).normal(size=25) * np.repeat([0.1, 1], [20, 5])
        adata = make_blobs(table, log_fold=log_fold, cells_per_sample=100, noise=0.05, n_blobs=3, seed=seed)
        si.tl.daseq(adata, n_permutations=199, n_jobs=1)
        call_count += (adata.obs["daseq_call"] != "none").any()
    assert call_count <= 7  # the 99th percentile of Binomial(30, 0.1)


@pytest.mark.parametrize("are_clones_similar", [True, False])
def test_malignant_clones_are_called_together_or_described_as_patient_specific(are_clones_similar, tmp_path):
    rng = np.random.default_rng(0)
    adata = make_blobs(make_sample_table(8, 8), fold=1, cells_per_sample=300, n_dims=10)
    is_malignant = (adata.obs["condition"] == "b").to_numpy() & (rng.random(adata.n_obs) < 0.7)
    centers = 4 * rng.normal(size=(16, 10)) + 20 if are_clones_similar else 8 * rng.normal(size=(16, 10))
    clone = np.repeat(np.arange(16), 300)[is_malignant]
    adata.X[is_malignant] = centers[clone] + rng.normal(size=(len(clone), 10))
    si.tl.daseq(adata)
    np.testing.assert_allclose(adata.uns["daseq"]["samples"]["specific_share"], np.repeat([0, 0.7], 8), atol=0.1)
    if are_clones_similar:
        assert (adata.obs["daseq_call"][is_malignant] == "up").mean() > 0.9
    assert not (adata.obs["daseq_call"][~is_malignant] == "up").any()
    si.report.write_html(adata, tmp_path / "report.html")
    assert "In 0 of 8 samples of “a” and 8 of 8 samples of “b”" in (tmp_path / "report.html").read_text()
