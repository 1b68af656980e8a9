"""The held-out C-index against a ridge Cox model on proportions, with planted hazards and on the real outcomes.

python benchmarks/survival_prediction.py [RUNS]

Needs `pip install lifelines==0.30.3`. Both methods get the same 5 folds, and their scores are pooled in the same way.
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd
from cohorts import load_cohort
from lifelines import CoxPHFitter
from lifelines.utils import concordance_index
from real_samples import run_kmeans
from scipy.stats import zscore
from statsmodels.duration.hazard_regression import PHReg
from survival_cohorts import COHORTS, SURVIVAL_KEYS, add_survival, compute_clr, draw_samples, load_cells

import scimmuno as si
from scimmuno._core.survival.cox import estimate_hazard_ratios

HAZARD_RATIO = 2.5
SUBJECT_COUNT = 100
SIGNALS = ("one type", "three types", "all types", "a marker in one type")


def plant_hazard(adata, signal, rng):
    """Return a log hazard with an SD of log(HAZARD_RATIO): a function of each sample's own cells."""
    clr = compute_clr(adata)
    common_types = rng.permutation(clr.columns[adata.obs["cell_type"].value_counts(normalize=True)[clr.columns] > 0.01])
    if signal == "a marker in one type":
        values = pd.Series(adata.X[:, rng.integers(adata.n_vars)], adata.obs_names)
        means = values.where(adata.obs["cell_type"] == common_types[0]).groupby(adata.obs["sample"]).mean()
        risk = means.fillna(means.mean()).to_numpy()
    else:
        types = {"one type": common_types[:1], "three types": common_types[:3], "all types": clr.columns}[signal]
        risk = zscore(clr[types].to_numpy()) @ rng.choice([-1, 1], len(types))
    return np.log(HAZARD_RATIO) * zscore(risk)


def run_ridge_cox(adata, predictions, covariate_keys=()):
    """Return the peer's C-index, with each fold's scores standardized on its training subjects."""
    covariates = adata.obs.groupby("sample")[list(covariate_keys)].first()
    table = compute_clr(adata).join(pd.get_dummies(covariates, drop_first=True) if covariate_keys else [])
    table = table.loc[predictions["sample"]].reset_index(drop=True).astype(float)
    scores = np.empty(len(table))
    for fold in predictions["fold"].unique():
        is_test = (predictions["fold"] == fold).to_numpy()
        training = table.join(predictions[["truth", "event"]])[~is_test]
        risk = CoxPHFitter(penalizer=0.1).fit(training, "truth", "event").predict_log_partial_hazard(table).to_numpy()
        scores[is_test] = (risk[is_test] - risk[~is_test].mean()) / risk[~is_test].std()
    return concordance_index(predictions["truth"], -scores, predictions["event"])


def compare_methods(adata, seed, covariate_keys=(), n_permutations=0):
    start = time.process_time()
    arguments = {"groupby": "cell_type", "use_rep": "X", "batch_key": False, "covariate_keys": covariate_keys}
    si.tl.predict_outcome(
        adata, cv=5, n_permutations=n_permutations, random_state=seed, n_jobs=1, **arguments, **SURVIVAL_KEYS
    )
    middle = time.process_time()
    result = adata.uns["outcome"]
    peer = run_ridge_cox(adata, result["predictions"].query("method == 'auto'"), covariate_keys)
    row = {"auto": result["metrics"].loc["auto", "c_index"], "ridge Cox": peer}
    if n_permutations:
        row |= result["metrics"].loc["auto"].filter(["pvalue", "gain", "gain_low", "gain_high"]).to_dict()
    return row | {"auto, s": middle - start, "ridge Cox, s": time.process_time() - middle}


def iter_planted_runs(run_count):
    for name in COHORTS:
        for signal in SIGNALS[: 3 if name == "lung" else 4]:  # the lung cohort has no intensities
            for seed in range(run_count):
                rng = np.random.default_rng([seed, SIGNALS.index(signal)])
                adata = draw_samples(load_cells(name), SUBJECT_COUNT, rng)
                add_survival(adata, plant_hazard(adata, signal, rng), rng)
                yield {"cohort": name, "signal": signal, **compare_methods(adata, seed)}


def iter_real_runs(run_count):
    lung = load_cohort("lung_survival")
    ddpr = load_cohort("ddpr")
    for seed in range(run_count):
        ddpr.obs["cell_type"] = pd.Categorical(run_kmeans(ddpr.X, 30, seed).astype(str))
        for name, adata, covariate_keys in [
            ("lung", lung, []),
            ("lung, with covariates", lung, ["stage", "age", "sex"]),
            ("DDPR", ddpr, []),
        ]:
            yield {"cohort": name, **compare_methods(adata, seed, covariate_keys, 999)}


def time_hazard_ratios(subject_count=150, feature_count=20_000):
    """Return the seconds for a Cox model per feature with three covariates; statsmodels' are extrapolated from 20."""
    rng = np.random.default_rng(0)
    duration = rng.random(subject_count)
    event = rng.random(subject_count) < 0.6
    covariates = rng.normal(size=(subject_count, 3))
    features = rng.normal(size=(subject_count, feature_count))
    start = time.process_time()
    estimate_hazard_ratios(duration, event, covariates, None, features)
    middle = time.process_time()
    for feature in features.T[:20]:
        PHReg(duration, np.column_stack([covariates, feature]), event, ties="efron").fit()
    return {"scimmuno": middle - start, "PHReg": (time.process_time() - middle) * feature_count / 20}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_count = int(sys.argv[1]) if len(sys.argv) > 1 else 20
    planted = pd.DataFrame(iter_planted_runs(run_count))
    print(planted.groupby(["cohort", "signal"], sort=False).mean().round(3).to_string())
    differences = (planted["auto"] - planted["ridge Cox"]).groupby(planted["signal"], sort=False)
    print(differences.agg(["mean", "sem"]).round(3).to_string(), flush=True)
    real = pd.DataFrame(iter_real_runs(5))
    print(real.groupby("cohort", sort=False).agg(["mean", "min", "max"]).round(3).T.to_string())
    print("Seconds for 20,000 Cox models:", time_hazard_ratios())
