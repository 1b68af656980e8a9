import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import SurvfuncRight
from synthetic.cohorts import assert_same
from synthetic.survival import make_survival_blobs

import scimmuno as si
from scimmuno._core.survival.concordance import compute_c_index, compute_logrank_scores, encode_signed_ranks
from scimmuno._core.survival.cox import compute_martingale_residuals
from scimmuno._core.survival.kaplan_meier import estimate_survival_curve


def run_prediction(adata, **arguments):
    si.tl.predict_outcome(adata, **{"groupby": "cell_type", "cv": 4, "n_permutations": 99, "n_jobs": 1} | arguments)
    return adata.uns["outcome"]


def count_concordance(score, duration, event, batch):
    outlived = (duration[None] > duration[:, None]) | ((duration[None] == duration[:, None]) & ~event[None])
    is_comparable = event[:, None] & outlived & (batch[None] == batch[:, None])
    return (np.sign(score[:, None] - score[None])[is_comparable].mean() + 1) / 2


@pytest.fixture(scope="module")
def predicted():
    adata = make_survival_blobs(covariate_keys="age")
    run_prediction(adata, methods=["auto", "ridge:proportions", "maw"])
    return adata


@given(st.integers(0, 1000))
def test_c_index_counts_comparable_pairs_and_weights_repeat_subjects(seed):
    rng = np.random.default_rng(seed)
    score, duration, event, batch, counts = (rng.integers(size, size=30) for size in (4, 6, 2, 2, 3))
    rows = np.repeat(np.arange(30), counts)
    expected = count_concordance(score[rows], duration[rows], event[rows] == 1, batch[rows])
    assert compute_c_index(score, encode_signed_ranks(duration, event), counts, batch) == pytest.approx(expected)


def test_logrank_scores_are_the_residuals_of_a_stratified_cox_model():
    rng = np.random.default_rng(0)
    duration = rng.random((3, 20))
    event = rng.random((3, 20)) < 0.6
    strata = np.arange(20) % 2 * 2
    actual = compute_logrank_scores(np.array(list(map(encode_signed_ranks, duration, event))), np.ones(20), strata)
    expected = [compute_martingale_residuals(*draw, None, strata) for draw in zip(duration, event, strict=True)]
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_kaplan_meier_estimate_and_interval_follow_statsmodels():
    rng = np.random.default_rng(0)
    duration = np.r_[rng.integers(1, 15, 40), 20]
    event = np.r_[rng.random(40) < 0.6, False]
    expected = SurvfuncRight(duration, event)
    curve = estimate_survival_curve(duration, event)
    rows = np.isin(curve.time, expected.surv_times)
    np.testing.assert_allclose(curve.survival[rows], expected.surv_prob)
    margin = 1.959964 * expected.surv_prob_se / expected.surv_prob / -np.log(expected.surv_prob)
    np.testing.assert_allclose(
        np.log(-np.log(curve.low[rows])), np.log(-np.log(expected.surv_prob)) + margin, atol=1e-6
    )


def test_planted_hazard_is_predicted_beyond_the_covariates(predicted, tmp_path):
    result = predicted.uns["outcome"]
    row = result["metrics"].loc["auto"]
    assert (result["metrics"]["c_index"].drop("covariates") > 0.65).all()
    assert row["pvalue"] <= 0.05 and row["gain_low"] > 0
    assert result["evidence"]["explanation"].str.extract(r"(type \d)")[0].dropna().iloc[0] == "type 0"
    rows = result["predictions"].query("method == 'auto'")
    columns = (rows[name].to_numpy() for name in ("score", "truth", "event", "batch"))
    assert row["c_index"] == pytest.approx(count_concordance(*columns))
    predicted.copy().write_h5ad(tmp_path / "results.h5ad")
    assert_same(ad.read_h5ad(tmp_path / "results.h5ad").uns["outcome"]["predictions"], result["predictions"])


def test_outcomes_that_differ_only_by_batch_are_not_predicted():
    rows = []
    for seed in range(10):
        adata = make_survival_blobs(30, log_hazard_ratio=0, seed=seed, cells_per_sample=30)
        is_shifted = (adata.obs["batch"] == "y").to_numpy()
        adata.X[is_shifted] += 3
        adata.obs.loc[is_shifted, "days"] /= 20
        rows.append(run_prediction(adata, cv=3, n_permutations=39)["metrics"].loc["auto"])
    metrics = pd.DataFrame(rows)
    assert (metrics["pvalue"] <= 0.05).sum() <= 2
    assert metrics["c_index"].mean() == pytest.approx(0.5, abs=0.1)  # three standard errors


def test_a_held_out_score_does_not_depend_on_the_outcomes_of_its_fold(predicted):
    expected = predicted.uns["outcome"]["predictions"].query("method == 'auto' and fold == 0")
    adata = predicted.copy()
    is_held_out = adata.obs["sample"].isin(expected["sample"])
    adata.obs.loc[is_held_out, "days"] = 1000 - adata.obs.loc[is_held_out, "days"]
    adata.obs.loc[is_held_out, "event"] = True
    actual = run_prediction(adata)["predictions"].query("method == 'auto' and fold == 0")
    np.testing.assert_allclose(actual["score"], expected["score"], atol=1e-4)


def test_kaplan_meier_plot_splits_at_each_batchs_median_and_counts_those_at_risk(predicted):
    ax = si.pl.kaplan_meier(predicted)
    rows = predicted.uns["outcome"]["predictions"].query("method == 'auto'")
    high = rows[rows["score"] > rows.groupby("batch", observed=True)["score"].transform("median")]
    expected = SurvfuncRight(high["truth"], high["event"])
    time, survival = ax.get_lines()[1].get_data()
    np.testing.assert_allclose(survival[np.isin(time, expected.surv_times)], expected.surv_prob)
    np.testing.assert_array_equal(ax.collections[3].get_offsets()[:, 0], high["truth"][~high["event"]])
    texts = [text.get_text() for text in ax.texts]
    assert texts[texts.index("High") + 1 :] == [str((high["truth"] >= tick).sum()) for tick in ax.get_xticks()]
    assert len(si.pl.kaplan_meier(predicted, n_groups=3).get_lines()) == 3


def test_other_prediction_plots_draw_survival_or_name_the_right_plot(predicted):
    rows = predicted.uns["outcome"]["predictions"].query("method == 'auto' and event")
    np.testing.assert_allclose(si.pl.outcome_scores(predicted).collections[0].get_offsets(), rows[["truth", "score"]])
    assert "C-index" in si.pl.outcome_methods(predicted).get_xlabel()
    with pytest.raises(ValueError, match=r"pl\.kaplan_meier"):
        si.pl.roc(predicted)


def test_a_saved_model_ranks_new_patients_without_their_outcome(tmp_path):
    model = si.models.OutcomeModel(groupby="cell_type").fit(make_survival_blobs())
    model.save(tmp_path / "model.npz")
    new = make_survival_blobs(seed=1)
    truth = si.get.samples(new)
    new = ad.AnnData(new.X, obs=new.obs[["sample"]], var=new.var)
    loaded = si.models.OutcomeModel.load(tmp_path / "model.npz")
    risk = loaded.predict_table(new)["predicted"]
    pd.testing.assert_series_equal(risk, model.predict_table(new)["predicted"])
    assert count_concordance(risk.to_numpy(), *(truth[name].to_numpy() for name in ("days", "event", "batch"))) > 0.7
    assert loaded.fit(make_survival_blobs()).predict_table(new)["predicted"].equals(risk)


def test_the_question_is_survival_unless_the_call_names_the_condition():
    adata = make_survival_blobs(16)
    adata.obs["arm"] = np.where(adata.obs["age"] > 60, "a", "b")
    adata.obs.loc[adata.obs["subject"] == "p3", "days"] = np.nan
    si.pp.setup_cohort(adata, **dict(adata.uns["cohort"]) | {"condition_key": "arm", "covariate_keys": "arm"})
    for arguments in ({}, {"target": "days"}):
        result = run_prediction(adata, n_permutations=0, **arguments)
        assert list(result["metrics"]["c_index"].index) == ["auto", "covariates"]
        assert result["predictions"]["subject"].nunique() == 15
    for arguments in ({"target": "arm"}, {"contrast": ("a", "b")}):
        result = run_prediction(adata, n_permutations=0, **arguments)
        assert list(result["metrics"]["auc"].index) == ["auto"]
    with pytest.raises(ValueError, match="not a survival outcome"):
        si.pl.kaplan_meier(adata)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"methods": "svm"}, "only categorical outcomes"),
        ({"target": "age", "duration_key": "days"}, "do not apply"),
        ({"batch_key": "subject"}, "outlived another within a batch"),
    ],
)
def test_invalid_survival_tasks_are_refused(arguments, message):
    adata = make_survival_blobs(12, cells_per_sample=20)
    with pytest.raises(ValueError, match=message):
        run_prediction(adata, **arguments)
    assert "outcome" not in adata.uns


@pytest.mark.parametrize("method", ["lasso", "univariate", "mixed"])
def test_biomarkers_give_hazard_ratios(method):
    adata = make_survival_blobs(covariate_keys="age")
    si.tl.biomarkers(adata, method=method, groupby="cell_type", table="proportions", n_jobs=1)
    table = adata.uns["biomarkers"]["table"]
    row = table.iloc[0]
    assert (row["feature"], row["label"]) == ("type 0 abundance", "higher with shorter survival")
    assert row["chosen"] and 1 < row["hazard_ci_low"] < row["hazard_ratio"] < row["hazard_ci_high"]
    assert table.loc[table["feature"] != "age", "hazard_ratio"].notna().all()
    if method == "univariate":
        samples = si.get.samples(adata)
        log_counts = np.log(pd.crosstab(adata.obs["sample"], adata.obs["cell_type"]) + 0.5)
        clr = log_counts["type 0"] - log_counts.mean(axis=1)
        design = np.column_stack([clr / clr.std(), samples["age"]])
        expected = PHReg(samples["days"], design, samples["event"], strata=samples["batch"].to_numpy()).fit()
        assert row["hazard_ratio"] == pytest.approx(np.exp(expected.params[0]), rel=1e-4)
        assert si.pl.biomarkers(adata).axes[0].collections[1].get_offsets()[0, 0] == row["hazard_ratio"]


def test_maw_test_finds_a_planted_hazard_and_not_shuffled_ones():
    adata = make_survival_blobs()
    si.tl.mixtures(adata, groupby="cell_type")
    si.tl.maw(adata, n_jobs=1)
    samples = si.get.samples(adata)[["days", "event"]]
    rng = np.random.default_rng(0)
    pvalues = []
    for _ in range(21):
        si.tl.maw_test(adata, n_permutations=99)
        pvalues.append(adata.uns["maw_test"]["pvalue"])
        shuffled = samples.sample(frac=1, random_state=rng).set_axis(samples.index)
        adata.obs[["days", "event"]] = shuffled.loc[adata.obs["sample"]].set_axis(adata.obs_names)
    assert pvalues[0] == 0.01
    assert np.count_nonzero(np.array(pvalues[1:]) <= 0.05) <= 3


def test_report_says_that_the_lung_cohorts_cells_show_no_signal(load_cohort, tmp_path, monkeypatch):
    monkeypatch.setattr("scimmuno.report._sections.cohort._add_sample_check", lambda *_: None)  # the slowest figure
    adata = load_cohort("lung_survival")[::6].copy()
    si.pp.setup_cohort(adata, sample_key="sample", duration_key="time_days", event_key="event")
    assert "no clear evidence that survival" in run_prediction(adata, use_rep="X")["verdict"]
    si.report.write_html(adata, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "There is no evidence that survival" in page and "Survival by held-out risk score" in page
