"""`tl.differential_abundance`, its plots and its section of the report."""

import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.collections import PathCollection
from scipy.stats import binom, spearmanr, ttest_ind, ttest_rel
from synthetic.cohorts import assert_same, make_sample_table, make_typed_blobs

import scimmuno as si

KEY = "differential_abundance"


def make_counts(table=None, *, folds=(1,) * 8, cell_count=2000, noise=0.25, seed=0, base=None):
    """Samples by types, with each type `folds` times as abundant in group b. Type 0 is the largest."""
    rng = np.random.default_rng(seed)
    table = make_sample_table(8, 8) if table is None else table
    names = [f"s{index}" for index in range(len(table))]
    weights = (0.7 ** np.arange(len(folds)) if base is None else base) * np.exp(
        noise * rng.normal(size=(len(table), len(folds)))
    )
    weights[table["condition"] == "b"] *= folds
    counts = rng.multinomial(cell_count, weights / weights.sum(axis=1, keepdims=True))
    var = pd.DataFrame(index=[f"t{index}" for index in range(len(folds))])
    return ad.AnnData(counts, obs=table.assign(sample=names).set_axis(names), var=var)


def compute_table(adata, **arguments):
    si.tl.differential_abundance(adata, **arguments)
    return adata.uns[KEY]["table"].astype({"group": str}).set_index("group").sort_index()


def list_calls(table, column="qvalue"):
    return list(table.index[table[column] <= 0.05])


@pytest.mark.parametrize("is_paired", [False, True])
def test_two_abundant_types_give_the_t_test_of_their_log_ratio(is_paired):
    adata = make_counts(make_sample_table(7, 7, paired=is_paired), folds=(1.4, 1), cell_count=10**6)
    ratios = np.log2(adata.X[:, 0] / adata.X[:, 1])
    expected = (ttest_rel if is_paired else ttest_ind)(ratios[7:], ratios[:7])
    row = compute_table(adata).loc["t0"]
    assert row["effect"] == pytest.approx(ratios[7:].mean() - ratios[:7].mean(), rel=1e-3)
    assert [row["ci_low"], row["ci_high"]] == pytest.approx(expected.confidence_interval(), abs=0.02)
    assert row["pvalue"] == pytest.approx(expected.pvalue, rel=0.25)


def test_proportions_agree_with_propeller(data_dir):
    counts, sheet = (data_dir / "composition" / f"adams_{name}.csv" for name in ("counts", "samples"))
    adata = si.tl.differential_abundance(counts, sample_sheet=sheet, condition_key="Disease_Identity")
    table = adata.uns[KEY]["table"]
    assert list(adata.uns[KEY]["contrasts"].index) == ["COPD versus Control", "IPF versus Control", "IPF versus COPD"]
    overall = table[table["contrast"] == "overall"].set_index("group")
    np.testing.assert_allclose(overall["qvalue"], sm.stats.multipletests(overall["pvalue"], method="fdr_bh")[1])
    expected = pd.read_csv(data_dir / "reference" / "adams_propeller.csv", index_col=0)
    assert spearmanr(overall.loc[expected.index, "proportion_pvalue"], expected["pvalue"]).statistic > 0.9
    actual = table[table["contrast"] == "IPF versus Control"].set_index("group").loc[expected.index]
    np.testing.assert_allclose(actual["proportion_other"], expected["mean_IPF"], rtol=1e-5)
    np.testing.assert_allclose(actual["proportion_reference"], expected["mean_Control"], rtol=1e-5)
    assert np.corrcoef(actual["proportion_effect"], expected["logit_IPF"])[0, 1] > 0.85


def test_diluted_types_are_not_called():
    table = compute_table(make_counts(folds=(6, *[1] * 7)))
    assert list_calls(table) == ["t0"]
    assert table.loc["t0", "label"] == "more in b"
    assert table.loc["t0", "ci_low"] < np.log2(6) < table.loc["t0", "ci_high"]
    assert table.loc["t0", "reference_weight"] < 0.01
    assert len(list_calls(table, "proportion_qvalue")) == 8


@pytest.mark.parametrize(
    "arguments",
    [
        {"cell_count": np.repeat([300, 3000], 8), "base": 0.4 ** np.arange(8)},
        {"table": make_sample_table(20, 5), "noise": np.repeat([0.2, 0.7], [20, 5])[:, None]},
    ],
    ids=["rare types at tenfold depth", "variable patients"],
)
def test_null_cohorts_keep_the_error_rate(arguments):
    tables = [compute_table(make_counts(seed=seed, **arguments)) for seed in range(30)]
    assert sum((table["qvalue"] <= 0.1).any() for table in tables) <= binom.ppf(0.99, 30, 0.1)
    assert 0.42 < pd.concat(tables)["pvalue"].mean() < 0.58


def test_fold_change_of_a_rare_type_is_not_attenuated():
    base = np.array([1, 1, 1, 1, 0.002])  # one cell in a sample of group a
    table = compute_table(make_counts(make_sample_table(150, 150), folds=(1, 1, 1, 1, 4), base=base))
    assert table.loc["t4", "effect"] == pytest.approx(2, abs=0.25)


@settings(max_examples=8)
@given(st.integers(0, 2**32 - 1), st.integers(2, 9), st.integers(20, 5000))
def test_order_is_irrelevant_and_the_reference_sets_the_sign(seed, type_count, cell_count):
    rng = np.random.default_rng(seed)
    adata = make_counts(make_sample_table(4, 4), folds=rng.lognormal(size=type_count), cell_count=cell_count, seed=seed)
    expected = compute_table(adata)
    actual = compute_table(adata[rng.permutation(8), rng.permutation(type_count)].copy(), reference="b")
    np.testing.assert_allclose(actual["effect"], -expected["effect"], atol=1e-6)
    np.testing.assert_allclose(actual["pvalue"], expected["pvalue"], atol=1e-6)
    tested = expected.dropna(subset="pvalue")
    assert ((tested["ci_low"] * tested["ci_high"] > 0) == (tested["pvalue"] < 0.05)).all()


def test_batches_continuous_phenotypes_and_time_follow_the_design():
    batch = np.repeat(list("xyxy"), [8, 2, 2, 8])
    adata = make_typed_blobs(make_sample_table(10, 10, run=batch), log_fold=2.0 * (batch == "y"))
    assert list_calls(compute_table(adata, groupby="cell_type", batch_key=False)) == ["type 0"]
    assert not list_calls(compute_table(adata, groupby="cell_type", batch_key="run"))

    score = np.linspace(-1, 1, 16)
    adata = make_typed_blobs(make_sample_table(8, 8, score=score), log_fold=score)
    table = compute_table(adata, groupby="cell_type", condition_key="score")
    assert table.loc["type 0", "ci_low"] < score.std() / np.log(2) < table.loc["type 0", "ci_high"]
    assert table.loc["type 0", "label"] == "more with higher score"

    visits = pd.concat([make_sample_table(day=0.0), make_sample_table(day=7.0)])
    is_treated = visits["condition"] == "b"
    adata = make_typed_blobs(visits, log_fold=is_treated * (1.2 * (visits["day"] > 0) - 1), cells_per_sample=600)
    table = compute_table(adata, groupby="cell_type", time_key="day")
    assert list_calls(table) == ["type 0"]
    assert table.loc["type 0", "effect"] == pytest.approx(1.2 / np.log(2), abs=0.4)
    assert len(si.pl.abundance_shares(adata, groups="type 0").axes[0].lines) == 12
    assert {text.get_text() for text in si.pl.abundance_bars(adata).texts} == {"a\n0.0", "a\n7.0", "b\n0.0", "b\n7.0"}


def test_absolute_counts_show_a_change_that_all_types_share():
    adata = make_counts()
    adata.obs["per_ul"] = np.repeat([1500.0, 500], 8) * np.random.default_rng(0).lognormal(0, 0.1, 16)
    adata.obs.loc["s0", "per_ul"] = np.nan
    table = compute_table(adata, total_key="per_ul")
    assert not list_calls(table)
    assert len(list_calls(table, "absolute_qvalue")) == 8
    absolute = adata.to_df().mul(adata.obs["per_ul"] / 2000, axis=0)
    np.testing.assert_allclose(table["absolute_reference"], absolute[:8].mean())
    np.testing.assert_allclose(table["absolute_effect"], -np.log2(3), atol=0.45)
    points = si.pl.abundance_shares(adata, groups="t1", absolute=True).axes[0].collections[-1].get_offsets()
    np.testing.assert_allclose(points[:, 1], absolute["t1"].dropna())
    adata.obs.loc[adata.obs["condition"] == "b", "per_ul"] = np.nan
    assert compute_table(adata, total_key="per_ul")["absolute_pvalue"].isna().all()


def make_clones():
    """Each of six patients has a clone of 70% of its cells, and all have blasts that no control has."""
    counts = make_counts(make_sample_table(6, 6), cell_count=np.repeat([2000, 600], 6))
    frame = counts.to_df().assign(blasts=np.repeat([0, 50], 6))
    for index in range(6):
        frame[f"<clone {index}>"] = 1400 * (np.arange(12) == 6 + index)
    return si.tl.differential_abundance(frame, sample_sheet=counts.obs)


def test_clones_are_patient_specific_and_do_not_make_other_types_differ(tmp_path):
    adata = make_clones()
    table = adata.uns[KEY]["table"].set_index("group")
    assert sorted(table.index[table["patient_specific"]]) == [f"<clone {index}>" for index in range(6)]
    assert list_calls(table) == ["blasts"]
    si.report.write_html(adata, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "1 cell type differs in abundance. More in b: blasts. 6 cell types are patient-specific." in page
    assert "&lt;clone 0&gt; (up to 68% of a sample, in p6)" in page
    assert "12 subjects (12 samples, 24,300 cells)" in page


def test_a_gate_includes_its_children():
    adata = make_typed_blobs(cells_per_sample=500)
    adata.X = adata.X * 0 + adata.obs[["blob"]].to_numpy("float32")
    gates = [si.gates.Rectangle("parent", {"m0": (-0.5, 1.5)})]
    for blob in range(5):
        parent = "parent" if blob < 2 else None
        gates.append(si.gates.Rectangle(f"g{blob}", {"m0": (blob - 0.5, blob + 0.5)}, parent=parent))
    si.tl.gate(adata, gates)
    table = compute_table(adata, groupby="gate")
    assert table.loc["parent", "n_cells"] == (adata.obs["blob"] < 2).sum()
    assert list_calls(table) == ["g0", "parent"]
    assert (adata.uns[KEY]["label_counts"].sum(axis=1) == 500).all()


def test_cells_tables_and_mudata_agree_and_results_round_trip(tmp_path):
    adata = make_typed_blobs(make_sample_table(8, 4).assign(condition=np.repeat(["a", "c/d", "$b$"], 4)))
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories({"type 1": "CD4/CD8 $x$"})
    expected = compute_table(adata, groupby="cell_type")
    pd.crosstab(adata.obs["sample"], adata.obs["cell_type"]).to_csv(tmp_path / "counts.csv")
    sheet = adata.obs.drop_duplicates("sample")[["sample", "subject", "condition"]].iloc[::-1].reset_index(drop=True)
    from_file = si.tl.differential_abundance(tmp_path / "counts.csv", sample_sheet=sheet)
    assert_same(compute_table(from_file), expected)
    assert_same(compute_table(mudata.MuData({"protein": adata.copy()}), groupby="cell_type"), expected)
    for name, data in (("cells", adata), ("counts", from_file)):
        data.write_h5ad(tmp_path / f"{name}.h5ad")
        reloaded = ad.read_h5ad(tmp_path / f"{name}.h5ad")
        assert_same(reloaded.uns[KEY], data.uns[KEY])
        assert len(si.pl.differential_abundance(reloaded).axes) == 3
    reloaded.X[0, 0] += 50
    with pytest.raises(ValueError, match="stale"):
        si.pl.abundance_bars(reloaded)


def test_plots_show_the_stored_values():
    adata = make_counts(make_sample_table(6, 6, paired=True), folds=(6, *[1] * 7))
    table = compute_table(adata)
    percent = adata.to_df() / 20

    ax = si.pl.differential_abundance(adata).axes[0]
    points = next(artist for artist in ax.collections if isinstance(artist, PathCollection))
    names = [label.get_text() for label in ax.get_yticklabels()]
    np.testing.assert_allclose(points.get_offsets()[:, 0], table.loc[names, "effect"])
    assert names[0] == "t0" and len(np.unique(points.get_facecolors()[1:], axis=0)) == 1

    ax = si.pl.abundance_shares(adata, groups="t0").axes[0]
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], percent["t0"].to_numpy().reshape(2, 6).T)
    assert ax.get_title().startswith("t0\nmore in b\nq = ")

    bars = si.pl.abundance_bars(adata, groups=["t2", "t0"]).collections
    heights = [[np.ptp(path.vertices[:, 1]) for path in bar.get_paths()] for bar in bars]
    np.testing.assert_allclose(heights, [percent["t2"], percent["t0"], 100 - percent["t2"] - percent["t0"]])
    with pytest.raises(ValueError, match="Pass `total_key`"):
        si.pl.differential_abundance(adata, scale="absolute")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda frame: frame / 2000, "'t0' in sample 's0' of `adata` is not a whole number"),
        (lambda frame: frame.assign(note="ok"), "'note' in sample 's0'"),
        (lambda frame: frame.assign(total=frame.sum(axis=1)), "'total' of `adata` is the sum of the other columns"),
        (lambda frame: frame.mul(frame.index != "s3", axis=0), "'s3' of `adata` have no cells"),
        (lambda frame: frame.rename(index={"s1": "s0"}), "several rows for 's0'"),
        (lambda frame: frame.rename(index={"s1": "other"}), "'other'"),
        (lambda frame: frame.T, "No column of `sample_sheet` names the samples"),
        (lambda frame: frame[["t0"]], "needs at least two cell types"),
        (lambda frame: frame.iloc[7:], "Each group needs at least two subjects"),
    ],
)
def test_invalid_tables_are_rejected(edit, message):
    adata = make_counts()
    with pytest.raises(ValueError, match=message):
        si.tl.differential_abundance(edit(adata.to_df()), sample_sheet=adata.obs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Pass `groupby`"),
        ({"groupby": "daseq_call"}, "comes from DA-seq"),
        ({"groupby": "cell_type", "total_key": "condition"}, "'condition' is not numeric"),
        ({"groupby": "cell_type", "total_key": "zero"}, "'zero' is not positive"),
        ({"groupby": "cell_type", "sample_sheet": "sheet.csv"}, "io.attach_sample_sheet"),
    ],
)
def test_invalid_arguments_leave_the_object_unchanged(simulated_adata, arguments, message):
    simulated_adata.obs["zero"] = 0.0
    keys = set(simulated_adata.uns)
    with pytest.raises(ValueError, match=message):
        si.tl.differential_abundance(simulated_adata, **arguments)
    assert set(simulated_adata.uns) == keys
