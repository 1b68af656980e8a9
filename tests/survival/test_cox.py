import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.duration.hazard_regression import PHReg

from scimmuno._core.survival.cox import compute_martingale_residuals, estimate_hazard_ratios, fit_cox


def simulate_subjects(seed, n_subjects=60):
    """Return durations with many ties, events, two covariates and three strata."""
    rng = np.random.default_rng(seed)
    covariates = rng.normal(size=(n_subjects, 2)) * [1, 10] + [0, 60]
    duration = np.ceil(5 * rng.exponential(np.exp(-0.7 * covariates[:, 0])))
    return duration, rng.random(n_subjects) < 0.7, covariates, rng.integers(3, size=n_subjects)


def test_fit_equals_statsmodels_with_ties_and_strata():
    duration, event, covariates, strata = simulate_subjects(0)
    expected = PHReg(duration, covariates, event, strata=strata, ties="efron").fit()
    actual = fit_cox(duration, event, covariates, strata)
    np.testing.assert_allclose(actual.coefficients, expected.params, rtol=1e-6)
    np.testing.assert_allclose(actual.standard_errors, expected.bse, rtol=1e-6)


def test_hazard_ratios_equal_one_model_per_feature_on_its_measured_subjects():
    duration, event, covariates, strata = simulate_subjects(1)
    features = np.random.default_rng(0).lognormal(size=(len(duration), 4))
    features[:7, 1] = np.nan
    actual = np.array(estimate_hazard_ratios(duration, event, covariates, strata, features))
    for column, feature in enumerate(features.T):
        rows = ~np.isnan(feature)
        design = np.column_stack([covariates[rows], feature[rows] / feature[rows].std(ddof=1)])
        expected = PHReg(duration[rows], design, event[rows], strata=strata[rows], ties="efron").fit()
        np.testing.assert_allclose(actual[:, column], [expected.params[-1], expected.bse[-1]], rtol=1e-4)


def test_coefficients_equal_the_lung_reference(load_cohort, data_dir):
    obs = load_cohort("lung_survival").obs
    counts = pd.crosstab(obs["sample"], obs["cell_type"])
    patients = obs.groupby("sample", observed=True).first().loc[counts.index]
    logits = np.log((counts + 0.5) / (600 - counts + 0.5))
    clinical = np.column_stack([patients["stage"].astype(float), patients["age"], pd.factorize(patients["sex"])[0]])
    reference = pd.read_csv(data_dir / "reference" / "lung_cox.csv", index_col=[1, 0])
    follow_up = patients["time_days"].to_numpy(float), patients["event"].to_numpy(bool)
    for adjustment, covariates in {"none": None, "stage+age+sex": clinical}.items():
        actual = np.array(estimate_hazard_ratios(*follow_up, covariates, None, logits.to_numpy())) / logits.std().values
        np.testing.assert_allclose(actual.T, reference.loc[adjustment].loc[logits.columns, ["log_hr", "se"]], rtol=1e-4)


@given(st.integers(0, 1000))
def test_residuals_sum_to_zero_in_each_stratum_and_give_the_cox_score(seed):
    duration, event, covariates, strata = simulate_subjects(seed, 40)
    residuals = compute_martingale_residuals(duration, event, covariates[:, :1], strata)
    np.testing.assert_allclose(np.bincount(strata, residuals), 0, atol=1e-9)
    beta = [*fit_cox(duration, event, covariates[:, :1], strata).coefficients, 0]
    expected = PHReg(duration, covariates, event, strata=strata, ties="efron").score(np.array(beta))
    np.testing.assert_allclose(residuals @ covariates, expected, atol=1e-6)


def test_residuals_without_covariates_are_logrank_scores():
    actual = compute_martingale_residuals(np.array([1.0, 2.0, 3.0]), np.array([True, False, True]))
    np.testing.assert_allclose(actual, [1 - 1 / 3, -1 / 3, 1 - 1 / 3 - 1])


@pytest.mark.parametrize("n_subjects", [6, 40, 400])
def test_monotone_likelihood_gives_finite_estimates_with_the_right_sign(n_subjects):
    duration = np.arange(1.0, n_subjects + 1)
    event = duration <= n_subjects / 2
    features = np.column_stack([-duration, ~event, duration == n_subjects, np.full(n_subjects, 0.1)])
    log_ratio, standard_error = estimate_hazard_ratios(duration, event, None, None, features)
    np.testing.assert_array_equal(np.sign(log_ratio), [1, -1, -1, np.nan])
    assert (standard_error[:3] <= 2.5).all()


def test_covariates_that_are_collinear_or_without_events_do_not_change_other_estimates():
    duration, event, covariates, strata = simulate_subjects(2)
    is_isolated = (np.arange(len(event)) < 15) & ~event
    nuisance = np.column_stack([is_isolated, is_isolated, strata])
    actual = estimate_hazard_ratios(duration, event, nuisance, strata, covariates[:, :1])[0][0]
    rows = ~is_isolated
    expected = fit_cox(duration[rows], event[rows], covariates[rows, :1], strata[rows]).coefficients[0]
    assert actual == pytest.approx(expected * covariates[:, 0].std(ddof=1), rel=1e-4)
