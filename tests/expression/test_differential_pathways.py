import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.sparse import csr_matrix

import scimmuno as si
from scimmuno._core.expression.gene_sets import run_gene_set_tests
from scimmuno._design.contrast import create_design

GENES = [f"G{index}" for index in range(400)]
GENE_SETS = {f"set {index}": GENES[20 * index : 20 * index + 20] for index in range(20)}
MEMBERS = csr_matrix(np.kron(np.eye(20), np.ones(20)))


def draw_profiles(rng, sample_count):
    """Return log expression in which the genes of each set correlate at 0.5."""
    return rng.normal(size=(sample_count, 400)) + np.repeat(rng.normal(size=(sample_count, 20)), 20, axis=1)


def simulate_counts(groups="ab", seed=0):
    """Return two cell types. Half of "set 3" is induced in the monocytes of the last group."""
    rng = np.random.default_rng(seed)
    condition = np.repeat(list(groups), 10)
    rates = np.exp(1 + 0.15 * draw_profiles(rng, 2 * len(condition)))
    rates[-10:, 60:70] *= 4
    rows = np.repeat(np.arange(len(rates)), 12)
    sample = rows % len(condition)
    cell_type = np.where(rows < len(condition), "T", "monocyte")
    obs = pd.DataFrame({"sample": sample.astype(str), "condition": condition[sample], "cell_type": cell_type})
    return ad.AnnData(rng.poisson(rates[rows]).astype(np.float32), obs.rename(index=str), pd.DataFrame(index=GENES))


def run_pathways(adata, gene_sets=GENE_SETS, **options):
    si.tl.differential_pathways(adata, gene_sets=gene_sets, groupby="cell_type", batch_key=False, **options)
    return adata.uns["differential_pathways"]["table"]


def test_an_induced_set_is_found_in_its_cell_type_with_its_genes():
    row = run_pathways(simulate_counts()).query("qvalue <= 0.1").squeeze()
    assert row[["group", "gene_set", "label", "n_genes"]].tolist() == ["monocyte", "set 3", "more in b", 20]
    assert set(row["leading_genes"].split(", ")[:10]) == set(GENES[60:70])


def test_three_groups_are_tested_overall_and_then_in_pairs():
    rows = run_pathways(simulate_counts("abc")).query("qvalue <= 0.1")
    assert set(rows["gene_set"]) == {"set 3"}
    assert set(rows["contrast"]) == {"overall", "c versus a", "c versus b"}


def test_correlated_genes_keep_the_level_where_a_test_of_genes_does_not():
    rng = np.random.default_rng(0)
    label = np.repeat([0.0, 1.0], 5)
    pvalues = []
    naive_pvalues = []
    for _ in range(200):
        values = draw_profiles(rng, 10)
        pvalues.append(run_gene_set_tests(create_design(label), values, np.ones(10), MEMBERS).pvalue)
        effects = values[5:].mean(axis=0) - values[:5].mean(axis=0)
        naive_pvalues.append(stats.ttest_ind(effects[:20], effects[20:]).pvalue)
    assert 0.02 < np.mean(np.array(pvalues) <= 0.05) < 0.06
    assert np.mean(np.array(naive_pvalues) <= 0.05) > 0.3


def test_random_sets_are_not_reported_when_most_genes_change():
    rng = np.random.default_rng(0)
    label = np.repeat([0.0, 1.0], 8)
    values = rng.normal(size=(16, 400)) + np.outer(label, rng.normal(1, 3, 400))
    tests = run_gene_set_tests(create_design(label), values, np.ones(16), MEMBERS)
    assert np.mean(tests.estimate.pvalue <= 0.05) > 0.7
    assert np.mean(tests.pvalue <= 0.05) <= 0.15


@given(seed=st.integers(0, 1000))
def test_effects_are_differences_of_mean_z_scores_in_any_unit(seed):
    rng = np.random.default_rng(seed)
    values = draw_profiles(rng, 8)
    rescaled = values * rng.uniform(0.1, 10, 400) + rng.normal(size=400)
    tests = run_gene_set_tests(create_design(np.repeat([0.0, 1.0], 4)), rescaled, np.ones(8), MEMBERS)
    scores = stats.zscore(values).reshape(8, 20, 20).mean(axis=2)
    np.testing.assert_allclose(tests.estimate.effect, scores[4:].mean(axis=0) - scores[:4].mean(axis=0), atol=1e-9)


def test_sets_match_symbols_beside_identifiers_in_any_case():
    adata = simulate_counts()
    expected = run_pathways(adata.copy())
    adata.var = pd.DataFrame({"gene_symbols": GENES}, [f"ENSG{index:011}" for index in range(400)])
    gene_sets = {name: [gene.lower() for gene in genes] + genes[:3] for name, genes in GENE_SETS.items()}
    pd.testing.assert_frame_equal(run_pathways(adata, gene_sets), expected)
    heatmap = si.pl.leading_genes(adata, gene_set="set 3").axes[1]
    assert {label.get_text() for label in heatmap.get_yticklabels()[:10]} == set(GENES[60:70])


@pytest.mark.parametrize(
    ("gene_sets", "message"), [({"x": ["Cd4", "Cd8a"]}, "do not match"), ({"x": GENES[:3]}, "min_size=5")]
)
def test_unusable_sets_are_refused(gene_sets, message):
    adata = simulate_counts()
    with pytest.raises(ValueError, match=message):
        run_pathways(adata, gene_sets)
    assert not adata.uns


def test_plots_and_the_report_show_a_saved_result(tmp_path):
    adata = simulate_counts("abc")
    run_pathways(adata, {f"<b>${name}$": genes for name, genes in GENE_SETS.items()})
    si.tl.differential_state(adata, groupby="cell_type", batch_key=False)
    adata.write_h5ad(tmp_path / "result.h5ad")
    adata = ad.read_h5ad(tmp_path / "result.h5ad")
    assert si.pl.differential_pathways(adata).get_yticklabels()[0].get_text() == r"<b>\$set 3\$"
    volcano = si.pl.volcano(adata, groups="monocyte", contrasts="c versus a").axes[0]
    assert {text.get_text() for text in volcano.texts} < set(GENES[60:70])
    z_scores = si.pl.leading_genes(adata, n_features=10).axes[1].images[0].get_array()
    assert (z_scores[:, 20:].mean(axis=1) > z_scores[:, :20].mean(axis=1) + 1.5).all()
    si.report.write_html(adata, tmp_path / "report.html")
    assert "most clearly &lt;b&gt;$set 3$ in monocyte" in (tmp_path / "report.html").read_text()


def test_interferon_signaling_is_induced_in_every_tested_type_of_kang(load_cohort, data_dir):
    table = run_pathways(load_cohort("kang"), data_dir / "reference" / "reactome.gmt.gz")
    rows = table[table["gene_set"] == "Interferon-Signaling"]
    assert len(rows) == 5
    assert (rows["qvalue"] <= 0.05).all()
    assert set(rows["label"]) == {"more in stim"}
