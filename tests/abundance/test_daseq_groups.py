"""DA-seq with several groups, visits, a formula or survival."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import scimmuno as si

TYPE_PROPORTIONS = np.array([0.4, 0.25, 0.15, 0.1, 0.06, 0.04])
CHANGED_TYPE = 4


def simulate_types(samples, folds, seed=0, cell_count=200):
    """Return cells of distinct types, of which one is `folds` times as abundant in each sample."""
    rng = np.random.default_rng(seed)
    subject = pd.factorize(samples["subject"])[0]
    weights = TYPE_PROPORTIONS * np.exp(0.25 * rng.normal(size=(len(samples), 6)))[subject]
    weights[:, CHANGED_TYPE] *= folds
    cell_type = np.concatenate([rng.choice(6, cell_count, p=row / row.sum()) for row in weights])
    obs = samples.assign(sample=[f"s{index}" for index in range(len(samples))]).loc[samples.index.repeat(cell_count)]
    obs = obs.assign(is_changed=cell_type == CHANGED_TYPE).reset_index(drop=True).rename(index=str)
    return ad.AnnData(obs=obs, obsm={"X_pca": 8 * np.eye(6)[cell_type] + rng.normal(size=(len(cell_type), 6))})


def make_groups(size=8):
    return pd.DataFrame({"subject": [f"p{i}" for i in range(3 * size)], "condition": np.repeat(list("abc"), size)})


def assert_recovered(adata):
    is_called = adata.obs["daseq_call"] != "none"
    assert is_called[adata.obs["is_changed"]].mean() > 0.9
    assert adata.obs["is_changed"][is_called].mean() > 0.9


@pytest.fixture(scope="module")
def three_groups():
    samples = make_groups()
    adata = simulate_types(samples, np.where(samples["condition"] == "b", 6, 1))
    si.tl.daseq(adata)
    return adata


def test_overall_test_names_the_enriched_group_and_its_pairs(three_groups):
    assert_recovered(three_groups)
    obs = three_groups.obs
    assert set(obs["daseq_group"][obs["is_changed"]].dropna()) == {"b"}
    assert obs["daseq_group"][obs["daseq_call"] == "none"].isna().all()
    result = three_groups.uns["daseq"]
    assert result["regions"].loc["DA1", ["label", "group"]].tolist() == ["more in b", "b"]
    rows = result["table"].query("region == 'DA1'").set_index("contrast")
    assert rows.index[rows["qvalue"] <= 0.1].tolist() == ["overall", "b versus a", "c versus b"]
    expected = np.log2(6 / (1 + 5 * TYPE_PROPORTIONS[CHANGED_TYPE]))
    assert rows.loc["b versus a", "ci_low"] < expected < rows.loc["b versus a", "ci_high"]


def test_a_population_that_one_group_lacks_is_enriched_in_another():
    samples = make_groups()
    adata = simulate_types(samples, np.where(samples["condition"] == "a", 0.3, 3), seed=1)
    si.tl.daseq(adata)
    assert_recovered(adata)
    assert adata.uns["daseq"]["regions"].loc["DA1", "contrast"] == "a versus the rest"
    assert set(adata.obs["daseq_group"][adata.obs["is_changed"]].dropna()) <= {"b", "c"}


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.filterwarnings("ignore:Writing zarr v2")
def test_regions_of_a_saved_overall_test_are_recomputed_equally(three_groups, tmp_path, suffix):
    getattr(three_groups.copy(), f"write_{suffix}")(tmp_path / f"result.{suffix}")
    adata = getattr(ad, f"read_{suffix}")(tmp_path / f"result.{suffix}")
    si.tl.daseq_regions(adata)
    for name in ("regions", "table"):
        pd.testing.assert_frame_equal(
            adata.uns["daseq"][name], three_groups.uns["daseq"][name], check_categorical=False
        )


def test_overall_test_has_plots_and_a_report(three_groups, tmp_path):
    legend = si.pl.daseq_embedding(three_groups, color="call").get_legend()
    assert [text.get_text().partition(" (")[0] for text in legend.get_texts()] == [f"most in {name}" for name in "abc"]
    si.report.write_html(three_groups, tmp_path / "report.html")
    assert "It differs in b versus a (more in b) and c versus b (more in b)" in (tmp_path / "report.html").read_text()


def test_enriched_group_is_refused_as_a_cell_type(three_groups):
    with pytest.raises(ValueError, match="daseq_group"):
        si.tl.differential_abundance(three_groups, groupby="daseq_group", copy=True)


def test_three_equal_groups_rarely_give_a_call():
    results = [simulate_types(make_groups(5), 1, seed, cell_count=40) for seed in range(20)]
    for seed, adata in enumerate(results):
        si.tl.daseq(adata, n_permutations=299, random_state=seed, n_jobs=1)
    assert sum(adata.obs["daseq_qvalue"].min() <= 0.1 for adata in results) <= 3


def test_a_change_at_one_visit_in_one_arm_is_found_with_missed_visits():
    samples = pd.merge(make_groups().query("condition != 'c'"), pd.Series(["d0", "d7", "d28"], name="visit"), "cross")
    samples = samples.drop(index=[2, 16, 29])
    adata = simulate_types(samples, np.where((samples["condition"] == "b") & (samples["visit"] == "d7"), 6, 1))
    si.tl.daseq(adata, time_key="visit")
    assert_recovered(adata)
    rows = adata.uns["daseq"]["table"].query("region == 'DA1' and qvalue <= 0.1")
    assert rows["contrast"].tolist() == ["overall", "b versus a, change from d0 to d7"]


def test_a_formula_tests_an_interaction():
    samples = pd.DataFrame({"subject": range(24), "condition": list("ab") * 12, "sex": np.repeat(["F", "M"], 12)})
    adata = simulate_types(samples, np.where((samples["condition"] == "b") & (samples["sex"] == "M"), 10, 1))
    si.tl.daseq(adata, formula="~ condition * sex", contrast="condition:sex")
    assert_recovered(adata)
    assert adata.uns["daseq"]["regions"].loc["DA1", "direction"] == "up"


def test_a_population_that_raises_the_hazard_gets_its_hazard_ratio():
    rng = np.random.default_rng(0)
    risk = rng.normal(size=60)
    time = rng.exponential(np.exp(-1.5 * risk))
    follow_up = rng.uniform(0, 4, 60)
    samples = pd.DataFrame({"subject": range(60), "days": np.minimum(time, follow_up), "died": time <= follow_up})
    adata = simulate_types(samples, np.exp(risk), cell_count=100)
    si.tl.daseq(adata, duration_key="days", event_key="died")
    assert_recovered(adata)
    region = adata.uns["daseq"]["regions"].loc["DA1"]
    assert region["label"] == "more with shorter survival"
    assert 1.5 < region["hazard_ci_low"] < region["hazard_ratio"] < region["hazard_ci_high"] < 10
    si.tl.daseq_regions(adata)
    assert adata.uns["daseq"]["regions"].loc["DA1", "hazard_ratio"] == region["hazard_ratio"]
    adata.obs["died"] = ~adata.obs["died"]
    with pytest.raises(ValueError, match="died"):
        si.tl.daseq_regions(adata)


def test_a_main_effect_beside_an_interaction_names_its_reference_level():
    samples = pd.DataFrame({"subject": range(16), "condition": list("ab") * 8, "sex": np.repeat(["F", "M"], 8)})
    adata = simulate_types(samples, 1, cell_count=20)
    si.tl.daseq(adata, formula="~ condition * sex", n_permutations=99)
    assert adata.uns["daseq"]["wording"]["up"] == "more in b at sex = F"


def test_a_formula_does_not_replace_survival_that_the_call_names():
    adata = simulate_types(make_groups(3).assign(days=np.arange(9.0), died=1), 1, cell_count=20)
    si.pp.setup_cohort(adata, sample_key="sample", duration_key="days", event_key="died")
    with pytest.raises(ValueError, match="ask different questions"):
        si.tl.daseq(adata, formula="~ condition", duration_key="days", event_key="died")
