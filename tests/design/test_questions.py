"""Several groups, trends, visits, formulas and survival, through the tools that test them."""

import html

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from statsmodels.duration.hazard_regression import PHReg
from synthetic.cohorts import assert_same
from synthetic.designs import VISITS, make_study

import scimmuno as si
from scimmuno._design.cohort import resolve_cohort
from scimmuno._design.question import resolve_question
from scimmuno._errors import TooFewSubjectsWarning
from scimmuno.report._html.document import Section

KEY = "differential_abundance"
SURVIVAL = {"duration_key": "months", "event_key": "died"}


def compute_table(adata, **arguments):
    si.tl.differential_abundance(adata, **arguments)
    return adata.uns[KEY]["table"]


def list_calls(table):
    return sorted(table.query("qvalue <= 0.01")[["group", "contrast"]].itertuples(index=False, name=None))


def make_response_study(**settings):
    """Type t0 rises in week 1, in arm b alone."""

    def compute_log_fold(obs):
        return (obs["condition"] == "b") & (obs["visit"] == "week 1")

    return make_study(arms="ab", visits=VISITS, missed_fraction=0.15, log_fold=compute_log_fold, **settings)


def test_three_groups_are_tested_overall_and_then_in_pairs(tmp_path):
    adata = make_study(log_fold=lambda obs: 1.5 * (obs["condition"] == "c"))
    table = compute_table(adata)
    assert list_calls(table) == [("t0", "c versus a"), ("t0", "c versus b"), ("t0", "overall")]
    assert table["contrast"].eq("overall").tolist() == [True] * 8 + [False] * 24
    qvalues = table.pivot(index="group", columns="contrast", values="qvalue")
    assert qvalues.ge(qvalues["overall"], axis=0).all(axis=None)
    adata.write_h5ad(tmp_path / "counts.h5ad")
    assert_same(ad.read_h5ad(tmp_path / "counts.h5ad").uns[KEY], adata.uns[KEY])
    columns = ["effect", "ci_low", "pvalue"]
    pair = compute_table(adata, contrast=("c", "b"))
    np.testing.assert_array_equal(table.loc[table["contrast"] == "c versus b", columns], pair[columns])


def test_a_group_of_one_subject_has_no_contrast():
    with pytest.warns(TooFewSubjectsWarning, match="'d versus a'"):
        table = compute_table(make_study(arms="abcd", subjects_per_arm=4)[:13].copy())
    assert set(table["contrast"]) == {"overall", "b versus a", "c versus a", "c versus b"}


def test_a_trend_follows_the_order_of_the_groups():
    adata = make_study(log_fold=lambda obs: np.log(2) * obs["condition"].map({"b": 0, "a": 1, "c": 2}))
    with pytest.raises(ValueError, match="order of the groups"):
        compute_table(adata, contrast="trend")
    expected = compute_table(adata, contrast=("trend", "b", "a", "c"))
    assert expected.loc[0, ["group", "label"]].tolist() == ["t0", "more toward c"]
    assert expected.loc[0, "ci_low"] < 1 < expected.loc[0, "ci_high"]
    adata.obs["condition"] = pd.Categorical(adata.obs["condition"], ["b", "a", "c"], ordered=True)
    assert_same(compute_table(adata, contrast="trend"), expected)
    adata.obs["condition"] = adata.obs["condition"].cat.rename_categories({"c": "trend"})
    assert set(compute_table(adata, contrast="trend")["contrast"]) == {"trend versus b"}


def test_visits_are_tested_for_any_change_and_for_a_difference_between_arms():
    adata = make_response_study()
    table = compute_table(adata, time_key="visit")
    assert list_calls(table) == [("t0", "b versus a, change from pre to week 1"), ("t0", "overall")]
    arm = adata[adata.obs["condition"] == "b"].copy()
    table = compute_table(arm, time_key="visit")
    assert list_calls(table) == [("t0", "overall"), ("t0", "week 1 versus pre")]
    assert compute_table(arm, condition_key="visit").loc[0, "pvalue"] == pytest.approx(table.loc[0, "pvalue"])


def test_a_change_that_the_arms_share_is_no_interaction():
    def compute_log_fold(obs):
        return 1.0 * (obs["condition"] == "b") + (obs["visit"] == "week 1")

    settings = {"arms": "ab", "visits": VISITS, "missed_fraction": 0.2, "log_fold": compute_log_fold}
    tables = [compute_table(make_study(seed=seed, **settings), time_key="visit") for seed in range(4)]
    assert not list_calls(pd.concat(tables))


@pytest.mark.parametrize(
    "arguments", [{}, {"time_key": "visit"}, {"formula": "~ condition * sex", "contrast": "sex:condition"}]
)
def test_the_directions_span_the_overall_hypothesis(arguments):
    adata = make_study(visits=VISITS, missed_fraction=0.1)
    question = resolve_question(adata, resolve_cohort(adata), **arguments)
    joint = question.overall.design
    directions = np.column_stack([direction.design.get_tested_column() for direction in question.directions])
    spans = ([joint.tested], [directions], [joint.tested, directions])
    assert len({np.linalg.matrix_rank(np.hstack([joint.nuisance, *columns])) for columns in spans}) == 1


@pytest.mark.parametrize(
    ("contrast", "weights"),
    [
        ("age", {"age": 1}),
        (("c", "b"), {"condition[T.c]": 1, "condition[T.b]": -1}),
        ("condition[T.b] + condition[T.b]:sex[T.M] / 2", {"condition[T.b]": 1, "condition[T.b]:sex[T.M]": 0.5}),
        ({"sex[T.M]": -2}, {"sex[T.M]": -2}),
    ],
)
def test_a_formula_gives_the_contrast_of_least_squares(contrast, weights):
    adata = make_study()
    adata.X = np.log(adata.X)
    formula = "~ condition * sex + age"
    si.tl.differential_state(adata, groupby=None, min_cells=1, formula=formula, contrast=contrast)
    coefficients = smf.ols(f"y {formula}", adata.obs.assign(y=adata.X[:, 0])).fit().params
    actual = adata.uns["differential_state"]["table"].set_index("feature").loc["t0", "effect"]
    assert actual == pytest.approx(sum(coefficients[name] * weight for name, weight in weights.items()), rel=1e-4)


def test_a_formula_keeps_the_subjects_and_reads_labels_as_text():
    adata = make_response_study()
    expected = compute_table(adata, time_key="visit").loc[0, "pvalue"]
    adata.obs["treatment arm"] = adata.obs["condition"].map({"a": "a", "b": "b - (x) + $1"})
    formula = "~ `treatment arm` * C(visit)"
    table = compute_table(adata, formula=formula, contrast="treatment arm:C(visit)")
    assert np.log(table.loc[0, "pvalue"]) == pytest.approx(np.log(expected), rel=0.1)
    table = compute_table(adata, formula=formula, contrast="treatment arm[T.b - (x) + $1]")
    assert set(table["contrast"]) == {"b - (x) + $1 versus a at visit = pre"}
    adata.obs["visit"] = np.roll(adata.obs["visit"], 1)
    with pytest.raises(ValueError, match="stale"):
        si.pl.forest(adata)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"formula": "~ print(age)"}, "not a valid formula"),
        ({"formula": "~ {age + 1}"}, "not a valid formula"),
        ({"formula": "age ~ sex"}, "not a valid formula"),
        ({"formula": "~ sex:"}, "not a valid formula"),
        ({"formula": "~ 1"}, "no term"),
        ({"formula": "~ log(risk)"}, "not finite"),
        ({"formula": "~ log(sex)"}, "needs numbers"),
        ({"formula": "~ condition + subject"}, "rank deficient"),
        ({"formula": "~ sex", "contrast": "age"}, "neither a term"),
        ({"formula": "~ age", "contrast": "age = 1"}, "has a constant"),
        ({"formula": "~ sex", "contrast": [0, 1, 0]}, "rows of 2"),
        ({"formula": "~ sex", "time_key": "age"}, "cannot be combined"),
        ({"formula": "~ sex", **SURVIVAL}, "different questions"),
        ({"contrast": ("trend", "a", "a")}, "each once"),
    ],
)
def test_invalid_questions_raise_and_store_nothing(arguments, message):
    adata = make_study(subjects_per_arm=4)
    with pytest.raises(ValueError, match=message):
        compute_table(adata, **arguments)
    assert not adata.uns


def test_survival_gives_the_hazard_ratios_of_a_cox_model():
    adata = make_study(subjects_per_arm=20, log_fold=lambda obs: 0.6 * obs["risk"])
    table = compute_table(adata, **SURVIVAL)
    assert list_calls(table) == [("t0", "survival")]
    assert table.loc[0, "label"] == "more with shorter survival"
    ax = si.pl.forest(adata).axes[0]
    np.testing.assert_allclose(ax.collections[1].get_offsets()[:, 0], table["hazard_ratio"])
    assert ax.get_xscale() == "log"

    adata.X = np.log(adata.X)
    si.tl.differential_state(adata, groupby=None, min_cells=1, covariate_keys="age", **SURVIVAL)
    row = adata.uns["differential_state"]["table"].set_index("feature").loc["t0"]
    columns = np.column_stack([adata.X[:, 0] / adata.X[:, 0].std(ddof=1), adata.obs["age"]])
    expected = PHReg(adata.obs["months"], columns, adata.obs["died"], ties="efron").fit()
    limits = np.log([row["hazard_ci_low"], row["hazard_ci_high"]])
    assert limits == pytest.approx(expected.conf_int()[0], rel=1e-3)


def test_a_gene_of_one_of_many_groups_is_tested():
    rng = np.random.default_rng(0)
    obs = make_study(arms="abcdefgh", subjects_per_arm=3).obs
    counts = rng.poisson(50, (len(obs), 30))
    counts[obs["condition"] != "h", 0] = 0
    adata = ad.AnnData(counts, obs=obs)
    si.tl.differential_state(adata, groupby=None, min_cells=1, formula="~ condition")
    assert set(adata.uns["differential_state"]["table"].query("qvalue <= 0.01")["feature"]) == {"0"}
    axes = si.pl.differential_state(adata, contrasts="h versus a").axes
    assert axes[0].get_yticklabels()[0].get_text().startswith("0 (q = ")


def test_trajectories_show_the_mean_of_each_arm():
    adata = make_response_study()
    compute_table(adata, time_key="visit")
    ax = si.pl.trajectories(adata, groups="t0").axes[0]
    expected = (
        pd.Series(np.log2((adata.X[:, 0] + 0.5) / 30), adata.obs_names)
        .groupby([adata.obs["condition"], adata.obs["visit"]])
        .mean()
    )
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines[-2:]], expected.unstack())
    assert len(ax.lines) == adata.obs["subject"].nunique() + 2
    changes = si.pl.trajectories(adata, groups="t0", from_baseline=True).axes[0].lines[-1].get_ydata()
    assert changes == pytest.approx([0, 1.3, 0], abs=0.25)
    compute_table(adata)
    with pytest.raises(ValueError, match="several times"):
        si.pl.trajectories(adata)


@pytest.mark.parametrize(
    ("arguments", "sentence"),
    [
        ({"time_key": "visit"}, "t0: change over visit differs with condition (overall q = "),
        ({"formula": "~ visit"}, "For week 1 versus pre: more in week 1"),
        (SURVIVAL, "martingale residuals"),
    ],
)
def test_the_report_describes_each_design(arguments, sentence, tmp_path, monkeypatch):
    monkeypatch.setattr(Section, "add_figure", lambda *_: None)
    adata = make_response_study(subjects_per_arm=16)
    compute_table(adata, **arguments)
    si.tl.differential_state(adata, groupby=None, min_cells=1, counts=True, **arguments)
    si.report.write_html(adata, tmp_path / "report.html")
    page = html.unescape((tmp_path / "report.html").read_text("utf-8"))
    assert sentence in page
    assert "Counts were summed" in page
