"""The type I error rates of prediction, biomarkers and the MAW test, when survival is unrelated to real cells.

python benchmarks/survival_calibration.py [RUNS]
"""

import sys
import warnings

import numpy as np
import pandas as pd
from cohorts import load_cohort
from survival_cohorts import SURVIVAL_KEYS, add_survival, draw_samples, load_cells

import scimmuno as si

SUBJECT_COUNT = 40
CELLS_PER_SAMPLE = 150


def shuffle_outcomes(adata, rng):
    """Give each sample the real outcome of a random patient of the lung cohort."""
    outcomes = LUNG_OUTCOMES.iloc[rng.permutation(len(LUNG_OUTCOMES))].iloc[adata.obs["sample"].cat.codes]
    adata.obs[list(outcomes)] = outcomes.set_axis(adata.obs_names)
    return {"batch_key": False}


def vary_follow_up(adata, rng):
    """Split the samples into two batches by their most abundant type, and follow one a tenth as long."""
    counts = pd.crosstab(adata.obs["sample"], adata.obs["cell_type"])
    abundance = counts[counts.sum().idxmax()] + rng.random(len(counts))
    is_late = (abundance > abundance.median()).to_numpy()
    add_survival(adata, np.zeros(len(counts)), rng, censored_fraction=0.5, follow_up=np.where(is_late, 0.1, 1))
    adata.obs["site"] = is_late[adata.obs["sample"].cat.codes]
    return {"batch_key": "site"}


def censor_most(adata, rng):
    add_survival(adata, np.zeros(SUBJECT_COUNT), rng, censored_fraction=0.7)
    return {"batch_key": False}


LUNG_OUTCOMES = load_cohort("lung_survival").obs.groupby("sample", observed=True)[list(SURVIVAL_KEYS.values())].first()
DESIGNS = {
    "shuffled subjects": shuffle_outcomes,
    "follow-up by batch": vary_follow_up,
    "follow-up by an ignored batch": lambda adata, rng: vary_follow_up(adata, rng) | {"batch_key": False},
    "70% censoring": censor_most,
}


def evaluate_null_runs(seed):
    """Yield a row per design, on one draw of subjects from the lung cohort or FlowCAP-II."""
    rng = np.random.default_rng([7, seed])
    adata = draw_samples(load_cells(("lung", "FlowCAP-II")[seed % 2], CELLS_PER_SAMPLE), SUBJECT_COUNT, rng)
    si.tl.mixtures(adata, groupby="cell_type", use_rep="X", n_jobs=1)
    si.tl.maw(adata, n_jobs=1)
    for name, add_outcome in DESIGNS.items():
        design = SURVIVAL_KEYS | add_outcome(adata, rng) | {"random_state": seed, "n_jobs": 1}
        si.tl.predict_outcome(adata, groupby="cell_type", use_rep="X", cv=5, n_permutations=99, **design)
        si.tl.biomarkers(adata, method="univariate", groupby="cell_type", **design)
        si.tl.maw_test(adata, n_permutations=199, **design)
        metrics = adata.uns["outcome"]["metrics"].loc["auto"]
        biomarkers = adata.uns["biomarkers"]["table"]
        yield {
            "design": name,
            "C-index": metrics["c_index"],
            "prediction, p <= 0.05": metrics["pvalue"] <= 0.05,
            "any biomarker, FDR 0.1": biomarkers["chosen"].any(),
            "hazard intervals without 1": biomarkers.eval("hazard_ci_low > 1 or hazard_ci_high < 1").mean(),
            "MAW, p <= 0.05": adata.uns["maw_test"]["pvalue"] <= 0.05,
            "MAW dispersion, p <= 0.05": adata.uns["maw_test"]["table"]["dispersion_pvalue"].iloc[0] <= 0.05,
        }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_count = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    runs = pd.DataFrame(row for seed in range(run_count) for row in evaluate_null_runs(seed))
    print(runs.groupby("design", sort=False).mean().round(3).to_string())
