import anndata as ad
import numpy as np
import pandas as pd
import pytest
from statsmodels.duration.hazard_regression import PHReg
from synthetic.survival import make_survival_blobs

import scimmuno as si
from scimmuno._design.cohort import resolve_cohort
from scimmuno._design.survival import compute_sample_residuals, resolve_survival, tabulate_hazard_ratios
from scimmuno._design.undeclared import resolve_undeclared

KEYS = {"sample_key": "sample", "duration_key": "days", "event_key": "status"}
EVENTS = np.array([1, 0, 1, 1, 0, 1, 1, 0])


def make_cohort(**columns):
    """Return one cell for each of eight samples."""
    defaults = {"sample": list("abcdefgh"), "days": [5.0, 9, 2, 7, 3, 8, 1, 6], "status": EVENTS}
    return ad.AnnData(obs=pd.DataFrame(defaults | columns).rename(index=str))


@pytest.mark.parametrize(
    "codes",
    [
        (0, 1),
        (0.0, 1.0),
        (False, True),
        ("No", "YES"),
        ("Alive", "Dead"),
        ("0:LIVING", "1:DECEASED"),
        ("censored", "event"),
        ("no relapse", "Relapse"),
        ("DiseaseFree", "Recurred/Progressed"),
    ],
)
def test_events_are_read_as_people_type_them(codes):
    survival = resolve_survival(resolve_cohort(make_cohort(status=np.array(codes)[EVENTS]), **KEYS))
    np.testing.assert_array_equal(survival.event, EVENTS)


@pytest.mark.parametrize(
    ("columns", "keys", "message"),
    [
        ({"status": EVENTS + 1}, {}, "'1', '2', which do not say"),
        ({"status": [0, 1, 2, 1, 0, 1, 1, 0]}, {}, "which do not say"),
        ({"status": ["alive", "dead", "relapsed", "dead"] * 2}, {}, "several kinds of event"),
        ({"CNSR": EVENTS}, {"event_key": "CNSR"}, "marks a censored subject"),
        ({"days": [-1, 2, 3, 4, 5, 6, 7, 8]}, {}, "negative or infinite for the samples 'a'"),
        ({"days": [*"1234567", ">60"]}, {}, "not numbers: '>60'"),
        ({"subject": list("aabcdefg")}, {}, "differs between the samples of the subjects 'a'"),
        ({}, {"event_key": None}, "needs two columns"),
    ],
)
def test_invalid_survival_columns_are_refused(columns, keys, message):
    adata = make_cohort(**columns)
    with pytest.raises(ValueError, match=message):
        si.pp.setup_cohort(adata, **KEYS | keys)
    assert not adata.uns


def test_too_few_events_are_refused():
    with pytest.raises(ValueError, match="marks 2 among the 8 subjects"):
        resolve_survival(resolve_cohort(make_cohort(status=[1, 1, 0, 0, 0, 0, 0, 0]), **KEYS))


def test_recorded_survival_is_the_question_unless_a_condition_is_passed():
    adata = make_cohort(arm=list("xyxyxyxy"), other_days=np.arange(8))
    si.pp.setup_cohort(adata, condition_key="arm", **KEYS)
    cohort = resolve_cohort(adata)
    assert (cohort.condition_key, cohort.duration_key, cohort.event_key) == ("arm", "days", "status")
    assert resolve_cohort(adata, **cohort.keys).keys == cohort.keys
    assert resolve_cohort(adata, condition_key="arm").duration_key is None
    with pytest.raises(ValueError, match="needs two columns"):
        resolve_cohort(adata, duration_key="other_days")


def test_subjects_without_follow_up_are_named_and_excluded(caplog):
    adata = make_cohort(days=["5", "NA", "2", "7", "3", "8", "1", None])
    si.pp.setup_cohort(adata, **KEYS)
    assert "'b', 'h'" in caplog.text
    residuals = compute_sample_residuals(resolve_cohort(adata))
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(residuals)), [1, 7])
    assert np.nansum(residuals) == pytest.approx(0)


def test_an_undeclared_column_that_determines_the_follow_up_may_be_the_subject():
    adata = make_cohort(days=np.repeat([5.0, 9, 2, 7], 2), status=1, code=list("wwxxyyzz"))
    with pytest.raises(ValueError, match=r"same value of 'code'.*subject_key='code'"):
        resolve_undeclared(adata, resolve_cohort(adata, **KEYS))


def test_a_named_batch_that_goes_with_survival_is_adjusted_for():
    adata = make_survival_blobs(log_hazard_ratio=0, cells_per_sample=20)
    adata.obs.loc[adata.obs["batch"] == "y", "days"] /= 20
    si.pp.setup_cohort(adata, sample_key="sample", duration_key="days", event_key="event")
    assert resolve_undeclared(adata, resolve_cohort(adata)).batch_key == "batch"


def test_hazard_ratios_average_the_samples_of_a_subject():
    rng = np.random.default_rng(0)
    subjects = pd.DataFrame({"subject": np.arange(30), "days": rng.exponential(size=30), "age": rng.normal(size=30)})
    subjects = subjects.assign(status=rng.random(30) < 0.7, run=np.arange(30) % 2, sex=rng.choice(["F", "M"], 30))
    samples = subjects.iloc[np.repeat(np.arange(30), 2)].reset_index(drop=True).assign(sample=np.arange(60))
    adata = ad.AnnData(obs=samples.rename(index=str))
    values = rng.normal(size=(60, 1))
    cohort = resolve_cohort(adata, covariate_keys=["age", "sex"], batch_key="run", **KEYS)
    means = values.reshape(30, 2).mean(axis=1)
    design = np.column_stack([subjects["age"], subjects["sex"] == "M", means / means.std(ddof=1)])
    expected = PHReg(subjects["days"], design, subjects["status"], strata=subjects["run"].to_numpy()).fit()
    actual = tabulate_hazard_ratios(cohort, values).iloc[0]
    np.testing.assert_allclose(actual, np.exp([expected.params[-1], *expected.conf_int()[-1]]), rtol=1e-4)
