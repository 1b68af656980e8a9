import mudata
import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_1samp
from synthetic.cohorts import assert_same, make_sample_table
from synthetic.genome import create_topic_result

import scimmuno as si


def simulate_topic_cohort(table=None, *, cells_per_sample=80, fold=1.0, by="condition", seed=0, n_topics=12):
    """Return two cell types, one dominant topic per cell, and subject effects. In type x, topic 0 depends on `by`."""
    rng = np.random.default_rng(seed)
    table = make_sample_table(10, 10) if table is None else table
    sample = np.repeat(np.arange(len(table)), cells_per_sample)
    obs = table.assign(sample=[f"s{i}" for i in range(len(table))]).iloc[sample]
    cell_type = rng.integers(2, size=len(obs))
    subject = pd.factorize(obs["subject"])[0]
    logits = rng.normal(0, 0.7, (len(table), n_topics))[subject] + 3 * (np.arange(n_topics) % 2 == cell_type[:, None])
    logits[:, 0] += (
        np.log(fold) * (cell_type == 0) * (obs[by] if obs[by].dtype.kind == "f" else obs[by] == obs[by].iloc[-1])
    )
    proportions = 0.9 * np.eye(n_topics)[(logits + rng.gumbel(size=logits.shape)).argmax(axis=1)] + 0.1 / n_topics
    loadings = pd.DataFrame(rng.normal(size=(30, n_topics)), [f"g{i}" for i in range(30)])
    return create_topic_result({"rna": loadings}, proportions, obs.assign(cell_type=np.array(["x/1", "y"])[cell_type]))


def run_association(mdata, **options):
    si.tl.topic_association(mdata, **options)
    return mdata.uns["topic_association"]["table"]


def test_a_differential_topic_is_detected_in_its_type_and_round_trips(tmp_path):
    mdata = simulate_topic_cohort(fold=20)
    top_row = run_association(mdata, groupby="cell_type").iloc[0]
    assert top_row[["group", "topic", "label"]].tolist() == ["x/1", 0, "more in b"]
    assert top_row["qvalue"] < 0.01
    proportion = pd.Series(mdata.obsm["moetm_topics"][:, 0], mdata.obs_names)[mdata.obs["cell_type"] == "x/1"]
    means = proportion.groupby([mdata.obs["condition"], mdata.obs["sample"]], observed=True).mean()
    assert top_row["effect"] == pytest.approx(means["b"].mean() - means["a"].mean(), rel=0.05)
    mdata.write_h5mu(tmp_path / "a.h5mu")
    assert_same(mudata.read_h5mu(tmp_path / "a.h5mu").uns["topic_association"], mdata.uns["topic_association"])
    with pytest.raises(ValueError, match="stale"):
        si.pl.topic_association(mdata[:100])


@pytest.mark.parametrize(
    ("table", "cells_per_sample"),
    [
        (make_sample_table(10, 10), 80),
        (make_sample_table(10, 10), [400] * 10 + [40] * 10),
        (make_sample_table(5, 5, paired=True), 80),
    ],
    ids=["even", "tenfold depth", "paired"],
)
def test_subject_effects_keep_the_type_i_error_rate(table, cells_per_sample):
    runs = [
        run_association(simulate_topic_cohort(table, cells_per_sample=cells_per_sample, seed=seed), groupby="cell_type")
        for seed in range(30)
    ]
    assert np.mean([(run["qvalue"] <= 0.1).any() for run in runs]) <= 0.2
    assert 0.01 < np.mean(pd.concat(runs)["pvalue"] <= 0.05) < 0.07


def test_other_traits_are_adjusted_for_the_condition_and_may_be_missing():
    age = np.r_[np.linspace(20, 50, 10), np.linspace(45, 75, 10)]
    severity = ["none"] * 10 + ["mild", "severe"] * 4 + [None] * 2
    mdata = simulate_topic_cohort(
        make_sample_table(10, 10, age=np.where(np.arange(20) == 3, np.nan, age), severity=severity), fold=30
    )
    options = {"traits": "age", "topics": [0, 2, 4]}
    assert (
        run_association(mdata, adjust_for_condition=False, **options).iloc[0]["qvalue"]
        < 0.01
        < run_association(mdata, **options)["qvalue"].min()
    )
    assert mdata.uns["topic_association"]["tests"].loc[0, ["n_subjects", "adjusted_for"]].tolist() == [19, "condition"]
    with pytest.warns(UserWarning, match="confounded with condition"):
        run_association(mdata, traits="severity", covariate_keys=[])
    sizes = mdata.uns["topic_association"]["tests"].set_index("comparison")["n_subjects"]
    assert sizes.tolist() == [18, 14, 8, 14]
    assert list(sizes.index[::2]) == ["overall, confounded with condition", "severe versus mild"]


def test_a_continuous_trait_is_tested_and_a_collinear_covariate_raises():
    mdata = simulate_topic_cohort(
        make_sample_table(10, 10, score=np.linspace(0, 1, 20).round(2)[np.arange(20) * 7 % 20]), fold=40, by="score"
    )
    top_row = run_association(mdata, traits="score", groupby="cell_type").iloc[0]
    assert top_row[["topic", "label"]].tolist() == [0, "more with higher score"]
    mdata.obs["site"] = mdata.obs["condition"]
    with pytest.raises(ValueError, match="confounded with 'site'"):
        run_association(mdata, covariate_keys="site")


def test_groups_are_tested_overall_and_survival_has_hazard_ratios():
    months = np.r_[np.linspace(5, 30, 30), np.linspace(1, 4, 15)]
    table = make_sample_table(30, 15, arm=np.repeat(["x", "y", "z"], 15), months=months, died=np.arange(45) % 5 > 0)
    mdata = simulate_topic_cohort(table, fold=20)
    rows = run_association(mdata, condition_key="arm").query("qvalue <= 0.01")
    assert rows.query("topic == 0")["contrast"].tolist() in (
        ["overall", "z versus x", "z versus y"],
        ["overall", "z versus y", "z versus x"],
    )
    assert len([ax for ax in si.pl.topic_association(mdata).axes if ax.images]) == 2
    top_row = run_association(mdata, formula="~ arm", contrast="arm[T.z] - arm[T.y]").iloc[0]
    assert top_row[["topic", "label"]].tolist() == [0, "more in z"]
    row = run_association(mdata, duration_key="months", event_key="died").set_index("topic").loc[0]
    assert row["label"] == "more with shorter survival"
    assert row["qvalue"] < 0.1 and row["hazard_ci_low"] > 1
    assert si.pl.forest(mdata, key="topic_association", features=0).axes[0].get_yticklabels()[0].get_text() == "topic 0"


def test_cell_types_are_compared_within_subjects():
    mdata = simulate_topic_cohort()
    si.tl.topic_association(mdata, groupby="cell_type", traits=[])
    table = mdata.uns["topic_association"]["cell_types"].set_index(["group", "topic"])
    assert sorted(table.loc["y"].query("qvalue < 0.01").index) == list(range(1, 12, 2))
    proportion = pd.Series(mdata.obsm["moetm_topics"][:, 1], mdata.obs_names, float)
    means = proportion.groupby([mdata.obs["cell_type"], mdata.obs["subject"]], observed=True).mean()
    expected = ttest_1samp(means["y"] - means["x/1"], 0, alternative="greater").pvalue
    assert table.loc[("y", 1), "pvalue"] == pytest.approx(expected, rel=1e-3)

    rng = np.random.default_rng(0)
    pvalues = []
    for _ in range(20):
        mdata.obs["cell_type"] = rng.permutation(mdata.obs["cell_type"])
        si.tl.topic_association(mdata, groupby="cell_type", traits=[])
        pvalues += [*mdata.uns["topic_association"]["cell_types"]["pvalue"]]
    assert 0.02 < np.mean(np.array(pvalues) < 0.05) < 0.08

    mdata.obs = mdata.obs[["cell_type"]]
    si.tl.topic_association(mdata, groupby="cell_type")
    assert mdata.uns["topic_association"]["cell_types"]["pvalue"].isna().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"traits": "cell_type"}, "several values"),
        ({"traits": []}, "nothing to relate"),
        ({"topics": 12}, "from 0 to 11"),
        ({"groupby": "cell_type", "min_cells": 500}, "min_cells=500"),
    ],
)
def test_invalid_arguments_raise_and_store_nothing(options, message):
    mdata = simulate_topic_cohort()
    with pytest.raises(ValueError, match=message):
        run_association(mdata, **options)
    assert "topic_association" not in mdata.uns
