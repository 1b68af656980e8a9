"""Real cells with simulated survival, shared by the survival benchmarks."""

from functools import cache

import anndata as ad
import numpy as np
import pandas as pd
from cohorts import load_cohort
from real_samples import load_samples, run_kmeans

SURVIVAL_KEYS = {"duration_key": "time_days", "event_key": "event"}
COHORTS = ("lung", "B-ALL", "FlowCAP-II")
CELLS_PER_SAMPLE = 400


@cache
def load_cells(name, max_cells=CELLS_PER_SAMPLE):
    """Return one sample of each subject, with the authors' cell types or 12 k-means clusters, and no outcome."""
    if name == "lung":
        adata = load_cohort("lung_survival")
        points, obs = np.asarray(adata.X, np.float32), adata.obs
    else:
        points, obs = load_samples(name)
        obs = obs.assign(cell_type=run_kmeans(points, 12, 0).astype(str))
    rank = pd.Series(np.random.default_rng(0).random(len(obs))).groupby(obs["sample"].to_numpy()).rank()
    keep_mask = (rank <= max_cells).to_numpy()
    return ad.AnnData(points[keep_mask], obs=obs.loc[keep_mask, ["sample", "cell_type"]].astype(str).astype("category"))


def draw_samples(adata, count, rng):
    names = rng.permutation(adata.obs["sample"].cat.categories)[:count]
    return adata[adata.obs["sample"].isin(names)].copy()


def compute_clr(adata, groupby="cell_type"):
    """Return the centered log-ratios of each sample's counts, with a pseudocount of 0.5."""
    log_counts = np.log(pd.crosstab(adata.obs["sample"], adata.obs[groupby]) + 0.5)
    return log_counts.sub(log_counts.mean(axis=1), axis=0)


def add_survival(adata, log_hazard, rng, *, censored_fraction=0.35, follow_up=1.0):
    """Add exponential times with each sample's `log_hazard`, under uniform censoring that scales with `follow_up`."""
    time = rng.exponential(np.exp(-log_hazard))
    end = rng.uniform(size=len(time)) * follow_up
    end *= np.quantile(time / end, 1 - censored_fraction)
    codes = adata.obs["sample"].cat.codes
    adata.obs["time_days"] = np.minimum(time, end)[codes]
    adata.obs["event"] = (time <= end)[codes]
    return adata
