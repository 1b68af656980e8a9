"""Blobs whose subjects have a censored survival time."""

import numpy as np
import pandas as pd

import scimmuno as si

from .cohorts import make_typed_blobs


def make_survival_blobs(n_subjects=40, *, log_hazard_ratio=1.5, seed=0, cells_per_sample=100, **design):
    """The hazard follows the log abundance of "type 0". Batch y is followed a third as long as batch x."""
    rng = np.random.default_rng(seed)
    log_fold = rng.normal(size=n_subjects)
    batch = np.resize(["x", "y"], n_subjects)
    time = rng.exponential(100 * np.exp(-log_hazard_ratio * log_fold))
    end = rng.uniform(0, np.where(batch == "x", 600, 200))
    columns = {
        "days": np.minimum(time, end),
        "event": time <= end,
        "batch": batch,
        "age": rng.normal(60, 8, n_subjects),
    }
    table = pd.DataFrame({"subject": [f"p{i}" for i in range(n_subjects)], **columns})
    adata = make_typed_blobs(
        table, log_fold=log_fold, cells_per_sample=cells_per_sample, seed=seed, n_blobs=4, n_dims=3
    )
    si.pp.setup_cohort(adata, sample_key="sample", duration_key="days", event_key="event", batch_key="batch", **design)
    return adata
