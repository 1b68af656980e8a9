"""The tests of location and dispersion on distances."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.spatial.distance import pdist, squareform
from scipy.stats import binom, f_oneway, ttest_ind, ttest_rel
from synthetic.cohorts import make_blobs, make_sample_table

import scimmuno as si
from scimmuno._core.inference.design import Design, permute_labels
from scimmuno._core.inference.permanova import compute_gower_matrix, run_distance_tests, run_welch_test


def make_design(label, *covariates, subject=None):
    subject = np.arange(len(label)) if subject is None else subject
    return Design(label, subject, np.zeros(len(label), int), np.column_stack([np.ones(len(label)), *covariates]))


def compute_welch_test(points, design):
    tested = np.vstack([design.label, permute_labels(design, 1999, np.random.default_rng(0))])
    return run_welch_test(compute_gower_matrix(squareform(pdist(points.reshape(len(points), -1)))), design, tested)


def test_permanova_of_one_variable_is_anova():
    rng = np.random.default_rng(0)
    label = np.repeat([0.0, 1], [9, 12])
    values = rng.normal(size=21) + 0.7 * label
    result = run_distance_tests(squareform(pdist(values[:, None])), make_design(label), 9999, rng)
    expected = f_oneway(values[:9], values[9:])
    assert (result.pseudo_f, result.r2) == pytest.approx((expected.statistic, np.corrcoef(values, label)[0, 1] ** 2))
    assert result.permanova_pvalue == pytest.approx(expected.pvalue, abs=0.02)


def test_welch_statistic_matches_t_tests_and_the_sandwich_estimator():
    rng = np.random.default_rng(0)
    label = np.repeat([0.0, 1], [14, 6])
    values = rng.normal(size=20) * (1 + 2 * label) + 2 * label
    t, pvalue = compute_welch_test(values, make_design(label))
    expected = ttest_ind(values[14:], values[:14], equal_var=False)
    assert t == pytest.approx(abs(expected.statistic))
    assert pvalue == pytest.approx(expected.pvalue, abs=0.05)

    paired_design = make_design(np.repeat([0.0, 1], 10), subject=np.tile(np.arange(10), 2))
    expected_t = ttest_rel(values[10:], values[:10]).statistic
    assert compute_welch_test(values, paired_design)[0] == pytest.approx(abs(expected_t))

    score, age = rng.normal(size=(2, 20))
    fit = sm.OLS(values, np.column_stack([score, age, np.ones(20)])).fit(cov_type="HC2")
    assert compute_welch_test(values, make_design(score, age))[0] == pytest.approx(abs(fit.tvalues[0]))


def test_welch_statistic_of_many_variables_uses_their_total_variance():
    label = np.repeat([0.0, 1], [14, 6])
    points = np.random.default_rng(0).normal(size=(20, 4)) * (1 + label[:, None])
    groups = points[:14], points[14:]
    variance = sum(group.var(axis=0, ddof=1).sum() / len(group) for group in groups)
    expected = np.linalg.norm(groups[0].mean(axis=0) - groups[1].mean(axis=0)) / np.sqrt(variance)
    assert compute_welch_test(points, make_design(label))[0] == pytest.approx(expected)


def test_dispersion_ratio_estimates_the_ratio_of_standard_deviations():
    rng = np.random.default_rng(0)
    label = np.repeat([0.0, 1], [20, 5])
    points = rng.normal(size=(25, 200)) * (1 + 2 * label[:, None])
    result = run_distance_tests(squareform(pdist(points)), make_design(label), 999, rng)
    assert result.dispersion_ratio == pytest.approx(3, rel=0.06)
    assert result.dispersion_pvalue < 0.01


def test_identical_samples_do_not_differ():
    result = run_distance_tests(np.zeros((8, 8)), make_design(np.repeat([0.0, 1], 4)), 99, np.random.default_rng(0))
    assert (result.pvalue, result.dispersion_pvalue, result.dispersion_ratio) == (1, 1, 1)


def test_variable_patients_differ_in_dispersion_and_not_in_location():
    tables = []
    for seed in range(40):
        noise = np.repeat([0.2, 0.7], [20, 5])[:, None]
        adata = make_blobs(make_sample_table(20, 5), fold=1, noise=noise, seed=seed, n_dims=2)
        si.tl.maw(adata, groupby="blob", n_jobs=1)
        si.tl.maw_test(adata, n_permutations=199, n_jobs=1)
        tables.append(adata.uns["maw_test"]["table"].filter(like="pvalue") <= 0.05)
    rejection_counts = sum(tables).iloc[0]
    assert rejection_counts["pvalue"] <= binom.ppf(0.99, 40, 0.05)
    assert rejection_counts["dispersion_pvalue"] > binom.ppf(0.999, 40, 0.05)
    assert rejection_counts["permanova_pvalue"] >= 20


def test_a_trend_is_found_and_an_absent_interaction_is_not():
    dose = np.resize(["low", "middle", "high"], 18)
    log_fold = 1.2 * np.resize([-1, 0, 1], 18)
    adata = make_blobs(make_sample_table(9, 9, dose=dose), log_fold=log_fold, cells_per_sample=60)
    si.tl.mixtures(adata, groupby="blob")
    si.tl.maw(adata, n_jobs=1)
    si.tl.maw_test(adata, condition_key="dose", contrast=("trend", "low", "middle", "high"), n_permutations=199)
    assert adata.uns["maw_test"]["pvalue"] <= 0.01
    si.tl.maw_test(adata, formula="~ condition * dose", contrast="condition:dose", n_permutations=199)
    assert len(adata.uns["maw_test"]["table"]) == 2
    assert adata.uns["maw_test"]["pvalue"] > 0.1
