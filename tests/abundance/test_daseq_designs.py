"""In every design, DA-seq detects a simulated population, and controls the type I error without one."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from synthetic.cohorts import assert_finds_blob, make_blobs, make_sample_table

import scimmuno as si
from scimmuno._errors import TooFewSubjectsWarning


def build_partly_paired_samples():
    table = make_sample_table(7, 7)
    table.loc[7:9, "subject"] = ["p0", "p1", "p2"]
    return table


def build_two_matched_samples():
    return make_sample_table(8, 2, paired=True)


def build_longitudinal_samples():
    return pd.concat([make_sample_table().assign(visit="Pre"), make_sample_table().assign(visit="Post")])


IMBALANCED_BATCHES = np.repeat(["x", "y", "x", "y"], [6, 2, 2, 6])
DESIGNS = {
    "3 v 3": (make_sample_table(3, 3), 400, {}),
    "10 v 10": (make_sample_table(10, 10), 120, {}),
    "paired": (make_sample_table(5, 5, paired=True), 200, {}),
    "partly paired": (build_partly_paired_samples(), 200, {}),
    "two matched": (build_two_matched_samples(), 400, {}),
    "several samples a subject": (make_sample_table(4, 4).iloc[np.repeat(range(8), [1, 3, 1, 2, 4, 1, 1, 2])], 200, {}),
    "three times the cells": (make_sample_table(), np.repeat([450, 150], 6), {}),
    "ten times the cells": (make_sample_table(), np.repeat([80, 800], 6), {}),
    "batch and covariates": (
        make_sample_table(8, 8, run=IMBALANCED_BATCHES, sex=["f", "m"] * 8, age=np.arange(16.0) * 7 % 11),
        200,
        {"batch_key": "run", "covariate_keys": ["sex", "age"]},
    ),
}


@pytest.mark.parametrize("name", DESIGNS)
def test_simulated_population_is_detected(name):
    table, cells_per_sample, arguments = DESIGNS[name]
    adata = make_blobs(table, cells_per_sample=cells_per_sample, fold=8, noise=0.1)
    si.tl.daseq(adata, **arguments)
    assert_finds_blob(adata)
    region = adata.uns["daseq"]["regions"].loc["DA1"]
    assert (region["label"], region["direction"]) == ("more in b", "up")
    assert 2 < region["log2fc"] < 3.5
    assert adata.uns["daseq"]["global_pvalue"] <= region["pvalue"] < 0.1


@pytest.mark.parametrize("name", [*DESIGNS, "continuous", "time"])
def test_type_1_error_is_controlled_under_the_null(name):
    table, cells_per_sample, arguments = {
        **DESIGNS,
        "continuous": (make_sample_table(score=np.geomspace(1, 50, 12)), 200, {"condition_key": "score"}),
        "time": (build_longitudinal_samples(), 100, {"time_key": "visit", "times": ("Pre", "Post")}),
    }[name]
    # The batch and the visit have true effects, which are not the tested term.
    log_fold = 1.5 * np.asarray(table.get("run", table.get("visit", table["condition"])).isin(["y", "Post"]))
    runs = []
    for seed in range(40):
        adata = make_blobs(
            table, log_fold=log_fold, cells_per_sample=np.asarray(cells_per_sample) // 2, seed=seed, noise=0.4
        )
        si.tl.daseq(adata, n_permutations=199, random_state=seed, n_jobs=1, **arguments)
        result = adata.uns["daseq"]
        runs.append(
            [
                (adata.obs["daseq_call"] != "none").any(),
                result["global_pvalue"] <= 0.1,
                (result["regions"]["pvalue"] <= 0.1).any(),
            ]
        )
    assert (np.sum(runs, axis=0) <= 9).all()  # the 99.5th percentile of Binomial(40, 0.1)


def test_pseudoreplicates_do_not_increase_significance():
    original = make_blobs(make_sample_table(3, 3), fold=1, noise=0.8, cells_per_sample=150, seed=3)
    copies = ad.concat([original] * 6, label="copy", index_unique="-")
    copies.X += np.random.default_rng(0).normal(0, 0.3, copies.shape).astype(np.float32)
    copies.obs["sample"] = copies.obs["sample"].astype(str) + copies.obs["copy"].astype(str)
    assert si.tl.daseq(copies, subject_key="sample", copy=True).uns["daseq"]["global_pvalue"] < 0.01
    assert si.tl.daseq(copies, copy=True).uns["daseq"]["global_pvalue"] > 0.1


def test_direction_is_adjusted_where_a_batch_reverses_it():
    table = make_sample_table(10, 10, run=np.repeat(["x", "y", "x", "y"], [2, 8, 8, 2]))
    adata = make_blobs(
        table,
        log_fold=1.3 * (table["condition"] == "b") + 3.5 * (table["run"] == "y") - 2,
        cells_per_sample=600,
        noise=0.05,
    )
    proportion = (adata.obs["blob"] == 0).groupby(adata.obs["condition"]).mean()
    assert proportion["b"] < proportion["a"]
    si.tl.daseq(adata, batch_key="run")
    population_obs = adata.obs[adata.obs["blob"] == 0]
    assert (population_obs["daseq_call"] == "up").mean() > 0.7
    assert (population_obs["daseq_log2fc"] > 0).mean() > 0.95
    region = adata.uns["daseq"]["regions"].loc["DA1"]
    assert region["da_score"] < 0 < region["log2fc"]


def test_association_with_a_continuous_phenotype_is_detected():
    table = make_sample_table(7, 7, crp=np.random.default_rng(0).permutation(np.linspace(0, 60, 14)))
    adata = make_blobs(table, log_fold=-(table["crp"] - 30) / 20)
    si.tl.daseq(adata, condition_key="crp")
    assert_finds_blob(adata, "down")
    assert "more with lower crp" in set(adata.uns["daseq"]["regions"]["label"])
    assert adata.obs["daseq_measure"][adata.obs["blob"] == 0].mean() < -0.3


def test_a_group_by_time_interaction_is_detected():
    table = build_longitudinal_samples()
    is_late = (table["visit"] == "Post").to_numpy()
    is_group_b = (table["condition"] == "b").to_numpy()
    adata = make_blobs(table, log_fold=np.where(is_group_b, 1, -1) * (is_late - 0.5) * 1.6, cells_per_sample=300)
    with pytest.raises(ValueError, match="`times` must name the earlier and the later"):
        si.tl.daseq(adata, time_key="visit", times=("Pre",))
    si.tl.daseq(adata, time_key="visit")
    assert_finds_blob(adata)
    assert adata.uns["daseq"]["regions"].loc["DA1", "label"] == "gains more from Pre to Post in b"
    assert adata.obs["daseq_measure"][adata.obs["blob"] == 0].mean() > 0.3
    si.tl.daseq(adata)
    assert (adata.obs["daseq_call"] == "none").all()


def test_contrast_among_four_groups_equals_the_analysis_of_those_two():
    adata = make_blobs(make_sample_table(10, 10).assign(condition=np.repeat(list("adbc"), 5)))
    with pytest.raises(ValueError, match="'e' is not a value of 'condition'. Available: 'a', 'b', 'c', 'd'"):
        si.tl.daseq(adata, contrast=("e", "a"))
    si.tl.daseq(adata, contrast=("b", "d"))
    assert_finds_blob(adata)
    is_compared = adata.obs["condition"].isin(["b", "d"]).to_numpy()
    subset_result = si.tl.daseq(adata[is_compared], reference="d", copy=True)
    np.testing.assert_array_equal(adata.obs["daseq_qvalue"][is_compared], subset_result.obs["daseq_qvalue"])
    assert adata.obs["daseq_measure"][~is_compared].isna().all()


def test_an_integer_condition_with_few_values_requires_a_contrast():
    adata = make_blobs(make_sample_table(stage=[1, 2, 3] * 4))
    with pytest.raises(ValueError, match="may be groups or a scale"):
        si.tl.daseq(adata, condition_key="stage")
    si.tl.daseq(adata, condition_key="stage", contrast=(3, 1))
    assert adata.uns["daseq"]["wording"]["up"] == "more in stage = 3"


@pytest.mark.parametrize("argument", ["covariate_keys", "batch_key"])
def test_a_column_collinear_with_the_condition_raises(argument):
    with pytest.raises(ValueError, match="confounded with 'site'"):
        si.tl.daseq(make_blobs(make_sample_table(site=np.repeat(["x", "y"], 6))), **{argument: "site"})


def test_a_subject_level_covariate_changes_nothing_in_a_paired_design():
    adata = make_blobs(make_sample_table(paired=True, sex=["f", "m"] * 6))
    unadjusted, adjusted = (si.tl.daseq(adata, covariate_keys=keys, copy=True) for keys in ([], ["sex"]))
    np.testing.assert_allclose(unadjusted.obs["daseq_t"], adjusted.obs["daseq_t"], atol=1e-6)


def test_an_unreplicated_design_warns_and_has_no_pvalues():
    adata = make_blobs(make_sample_table(1, 1), cells_per_sample=1500, fold=10, noise=0)
    with pytest.warns(TooFewSubjectsWarning, match="too few subjects"):
        si.tl.daseq(adata)
    result = adata.uns["daseq"]
    assert_finds_blob(adata)
    assert adata.obs["daseq_qvalue"].isna().all()
    assert result["regions"]["pvalue"].isna().all()
    assert np.isnan(result["global_pvalue"])
    assert "too few subjects" in result["note"]
    assert "`" not in result["note"]
    assert ((adata.obs["daseq_measure"] > result["cell_level_range"][1]) == (adata.obs["daseq_call"] == "up")).all()


def test_identical_samples_give_no_call():
    adata = ad.concat([make_blobs(make_sample_table(1, 0), cells_per_sample=300)] * 4, label="sample", index_unique="-")
    adata.obs["subject"] = adata.obs["sample"]
    adata.obs["condition"] = np.repeat(["a", "b"], 600)
    si.tl.daseq(adata)
    assert (adata.obs["daseq_call"] == "none").all()
    assert np.abs(adata.obs["daseq_measure"]).max() < 1e-3


def simulate_marker_cohort(rate_in_blob, seed=0):
    adata = make_blobs(make_sample_table(3, 3), fold=1, cells_per_sample=500, seed=seed)
    adata.obsm["X_pca"] = adata.X.copy()
    adata.X[:, 0] = np.random.default_rng(seed).random(adata.n_obs) < np.where(
        adata.obs["blob"] == 0, rate_in_blob, 0.1
    )
    return adata


def test_marker_compares_expressing_cells_within_samples():
    adata = simulate_marker_cohort(0.7)
    si.tl.daseq(adata, marker="m0")
    assert_finds_blob(adata)
    assert adata.uns["daseq"]["regions"].loc["DA1", "label"] == "more in m0+ cells"
    assert (adata.uns["daseq"]["samples"].groupby("subject", observed=True).size() == 2).all()


def test_type_1_error_is_controlled_for_a_random_marker():
    pvalues = [
        si.tl.daseq(simulate_marker_cohort(0.1, seed), marker="m0", copy=True).uns["daseq"]["global_pvalue"]
        for seed in range(20)
    ]
    assert np.sum(np.array(pvalues) <= 0.1) <= 6


def test_an_unexpressed_marker_raises():
    with pytest.raises(ValueError, match="0 of 3,000 cells are above it"):
        si.tl.daseq(simulate_marker_cohort(0.5), marker="m0", marker_threshold=5)


def test_samples_outside_the_contrast_need_no_covariates_and_no_recorded_reference():
    table = make_sample_table(9, 6, stage=np.r_[[np.nan] * 3, np.arange(12) % 3])
    adata = make_blobs(table.assign(condition=["healthy"] * 3 + list(table["condition"][3:])))
    si.pp.setup_cohort(adata, sample_key="sample", covariate_keys="stage", reference="healthy")
    with pytest.raises(ValueError, match="'stage' is missing or not finite for the samples 's00', 's01', 's02'."):
        si.tl.daseq(adata, contrast="b")
    patients = adata[adata.obs["condition"] != "healthy"].copy()
    with pytest.raises(ValueError, match="recorded reference 'healthy'"):
        si.tl.daseq(patients)
    assert_finds_blob(si.tl.daseq(patients, contrast=("b", "a"), copy=True))


def test_a_numeric_covariate_stored_as_text_raises():
    with pytest.raises(ValueError, match="'age' is stored as text"):
        si.tl.daseq(make_blobs(make_sample_table(age=[str(30 + i % 9) for i in range(12)])), covariate_keys="age")
