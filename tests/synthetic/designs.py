"""Tables of counts from studies with several arms, visits and a survival outcome."""

import anndata as ad
import numpy as np
import pandas as pd

VISITS = ["pre", "week 1", "week 4"]


def make_study(*, arms="abc", subjects_per_arm=8, visits=None, missed_fraction=0.0, log_fold=None, seed=0):
    """Return samples by 8 types. `log_fold(obs)` is added to the log abundance of type t0."""
    rng = np.random.default_rng(seed)
    subject_count = len(arms) * subjects_per_arm
    risk = rng.normal(size=subject_count)
    event_time = rng.exponential(np.exp(-1.5 * risk))
    obs = pd.DataFrame(
        {
            "subject": [f"p{index}" for index in range(subject_count)],
            "condition": np.repeat(list(arms), subjects_per_arm),
            "sex": np.resize(["F", "M"], subject_count),
            "age": rng.uniform(20, 70, subject_count),
            "risk": risk,
            "months": np.minimum(event_time, 2),
            "died": event_time < 2,
        }
    )
    if visits is not None:
        obs = obs.merge(pd.DataFrame({"visit": visits}), how="cross")
        obs = obs[rng.random(len(obs)) >= missed_fraction]
    obs = obs.set_axis([f"s{index}" for index in range(len(obs))])
    logs = 0.25 * rng.normal(size=(subject_count, 8))[pd.factorize(obs["subject"])[0]]
    logs += 0.12 * rng.normal(size=logs.shape)
    logs[:, 0] += 0 if log_fold is None else np.asarray(log_fold(obs), float) - 1
    counts = rng.multinomial(3000, np.exp(logs) / np.exp(logs).sum(axis=1, keepdims=True))
    var = pd.DataFrame(index=[f"t{index}" for index in range(8)])
    return ad.AnnData(counts, obs=obs.assign(sample=obs.index), var=var)
