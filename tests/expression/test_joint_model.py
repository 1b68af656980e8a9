"""The F test of a joint design, and stage-wise q-values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_rel
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.oneway import anova_oneway

from scimmuno._core.inference.design import JointDesign, deserialize_design, serialize_design
from scimmuno._core.inference.joint import JointModel
from scimmuno._core.inference.significance import adjust_stagewise


def make_design(level, subject=None):
    subject = np.arange(len(level)) if subject is None else subject
    tested = np.eye(level.max() + 1)[level][:, 1:]
    return JointDesign(1.0 * level, subject, 0 * level, np.ones((len(level), 1)), tested=tested)


def run_test(design, values):
    return JointModel(design, values, np.ones(len(values)), max_borrowing=2).estimate_effects(values)


def test_independent_groups_give_the_statistic_of_brown_and_forsythe():
    group = np.repeat([0, 1, 2], [5, 9, 14])
    values = np.random.default_rng(0).normal(group, np.array([3, 1, 2])[group])
    expected = anova_oneway(values, group, use_var="bf")
    df = expected.df[1]
    actual = run_test(make_design(group), values[:, None])
    assert np.r_[actual.f, actual.df] == pytest.approx([expected.statistic * df / (df + 1), df])
    assert 1 < actual.df_numerator.item() <= expected.df[0]


def test_visits_give_the_repeated_measures_statistic():
    values = np.random.default_rng(0).normal(size=(9, 4)).cumsum(axis=1)
    centered = values - values.mean(axis=1, keepdims=True)
    covariance = np.cov(centered.T)
    df = np.trace(covariance) / np.linalg.norm(covariance, 2)
    f = 9 * np.square(centered.mean(axis=0)).sum() / np.trace(covariance)
    actual = run_test(make_design(np.tile(range(4), 9), np.repeat(range(9), 4)), values.reshape(-1, 1))
    assert np.r_[actual.f, actual.df_numerator, actual.df] == pytest.approx([f * 24 / 25, df, 8 * df])
    pairs = run_test(make_design(np.tile(range(2), 9), np.repeat(range(9), 2)), values[:, :2].reshape(-1, 1))
    assert pairs.f.item() == pytest.approx(ttest_rel(values[:, 0], values[:, 1]).statistic ** 2 * 8 / 9)


def test_a_group_of_one_subject_is_left_out():
    group = np.repeat([0, 1, 2, 3], [6, 6, 6, 1])
    values = np.random.default_rng(0).normal(size=(19, 1)) + 50 * (group[:, None] == 3)
    expected = run_test(make_design(group[:-1]), values[:-1]).pvalue
    assert run_test(make_design(group), values).pvalue == pytest.approx(expected)


@pytest.mark.parametrize("has_visits", [False, True])
def test_unequal_variances_and_missed_visits_keep_the_level(has_visits):
    rng = np.random.default_rng(0)
    group = np.repeat([0, 1, 2], [5, 10, 20])
    design = make_design(group)
    values = rng.normal(size=(35, 4000)) * np.array([3, 1, 1])[group, None]
    if has_visits:
        is_attended = rng.random(48) > 0.2
        design = make_design(np.tile(range(4), 12), np.repeat(range(12), 4)).select_samples(is_attended)
        steps = rng.normal(size=(12, 4, 4000)) * np.array([3, 0.3, 1, 2])[:, None]
        values = steps.cumsum(axis=1).reshape(48, -1)[is_attended]
    pvalues = run_test(design, values * rng.lognormal(0, 0.4, 4000)).pvalue
    assert 0.015 < np.mean(pvalues < 0.05) < 0.06
    assert np.mean(pvalues < 0.005) < 0.008


@given(st.integers(0, 1000))
def test_the_result_does_not_depend_on_the_coding_of_the_groups(seed):
    rng = np.random.default_rng(seed)
    design = make_design(np.repeat([0, 1, 2], [4, 6, 5]))
    values = rng.normal(size=(15, 6))
    recoded = serialize_design(design) | {"tested": design.tested @ rng.normal(size=(2, 2)) + rng.normal(size=2)}
    assert run_test(deserialize_design(recoded), values).pvalue == pytest.approx(run_test(design, values).pvalue)


@given(st.integers(0, 1000), st.floats(0.01, 0.5))
def test_stagewise_qvalues_reject_what_the_procedure_does_at_each_level(seed, level):
    rng = np.random.default_rng(seed)
    overall = rng.random(20) ** 4
    contrasts = np.sort(rng.random((20, 3)) ** 4)
    is_selected = multipletests(overall, level, "fdr_bh")[0]
    holm = np.maximum.accumulate(contrasts * [3, 2, 1], axis=1)
    qvalues, contrast_qvalues = adjust_stagewise(np.r_[overall, np.nan], np.vstack([contrasts, [0, 0, 0]]))
    np.testing.assert_array_equal(qvalues[:-1] <= level, is_selected)
    np.testing.assert_array_equal(
        contrast_qvalues[:-1] <= level, is_selected[:, None] & (holm <= level * is_selected.mean())
    )
    assert np.isnan(contrast_qvalues[-1]).all()
