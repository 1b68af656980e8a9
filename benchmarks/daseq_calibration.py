"""The type I error of DA-seq under the null hypothesis, by study design.

python benchmarks/daseq_calibration.py [RUNS [DESIGN ...]]
"""

import sys

import numpy as np
import pandas as pd
from cohorts import load_cohort, make_cohort, make_two_groups, permute_conditions, simulate_mixture
from joblib import Parallel, delayed
from real_samples import draw_subjects, load_samples

import scimmuno as si


def permute_krieg_patients(rng):
    adata = load_cohort("krieg")
    return permute_conditions(adata[adata.obs["condition"] != "HD"], rng), {}


def build_paired_samples(n_pairs, n_single=(0, 0)):
    samples = make_two_groups(n_pairs + n_single[0], n_pairs + n_single[1])
    samples.loc[n_pairs + n_single[0] + np.arange(n_pairs), "subject"] = samples["subject"].to_numpy()[:n_pairs]
    return samples


def simulate_repeated_samples(rng):
    samples = make_two_groups(4, 4)
    return simulate_mixture(samples.loc[samples.index.repeat([1, 2, 4, 1, 3, 1, 1, 4])], 300, rng), {}


def simulate_imbalanced_batches(rng):
    samples = make_two_groups(10, 10, batch=np.repeat(["x", "y", "x", "y"], [8, 2, 2, 8]))
    return simulate_mixture(samples, 300, rng), {"batch_key": "batch"}


def simulate_continuous_phenotype(rng):
    samples = make_two_groups(8, 8, score=rng.lognormal(size=16))
    return simulate_mixture(samples, 300, rng), {"condition_key": "score"}


def simulate_time_course(rng):
    samples = make_two_groups(6, 6)
    # The day is also the batch, so both groups change by the same amount.
    samples = pd.concat([samples.assign(day=0.0, batch="early"), samples.assign(day=7.0, batch="late")])
    return simulate_mixture(samples, 300, rng), {"time_key": "day"}


def simulate_proportions(rng, sizes, log_sds, *, fold=1.0, n_dims=10, n_types=8, n_cells=300):
    """Draw types whose log proportions have each group's SD. The third type is `fold` times as abundant in group b."""
    samples = make_two_groups(*sizes)
    weights = 0.75 ** np.arange(n_types) * np.exp(
        np.repeat(log_sds, sizes)[:, None] * rng.normal(size=(len(samples), n_types))
    )
    weights[sizes[0] :, 2] *= fold
    cell_type = np.concatenate([rng.choice(n_types, n_cells, p=row / row.sum()) for row in weights])
    points = 4 * rng.normal(size=(n_types, n_dims))[cell_type] + rng.normal(size=(len(cell_type), n_dims))
    points /= np.sqrt(np.arange(1, n_dims + 1))
    return make_cohort(points, np.repeat(samples.index, n_cells), samples, (cell_type == 2) * (fold != 1)), {}


def split_healthy_subjects(group_size):
    return lambda rng: (draw_subjects(*load_samples("FlowCAP-II"), group_size, group_size, rng), {})


DESIGNS = {
    "melanoma, subjects shuffled": lambda rng: (permute_conditions(load_cohort("melanoma"), rng), {}),
    "Krieg (R v NR), subjects shuffled": permute_krieg_patients,
    "2 v 2": lambda rng: (simulate_mixture(make_two_groups(2, 2), 800, rng), {}),
    "3 v 3": lambda rng: (simulate_mixture(make_two_groups(3, 3), 800, rng), {}),
    "10 v 10": lambda rng: (simulate_mixture(make_two_groups(10, 10), 300, rng), {}),
    "4 pairs": lambda rng: (simulate_mixture(build_paired_samples(4), 500, rng), {}),
    "8 pairs": lambda rng: (simulate_mixture(build_paired_samples(8), 300, rng), {}),
    "8 controls, 2 with a treated sample": lambda rng: (
        simulate_mixture(build_paired_samples(2, (6, 0)), 500, rng),
        {},
    ),
    "4 v 4, up to 4 samples a subject": simulate_repeated_samples,
    "10 v 10, depth 100 v 1,000": lambda rng: (
        simulate_mixture(make_two_groups(10, 10), np.repeat([100, 1000], 10), rng),
        {},
    ),
    "12 v 4, depth 600 v 100": lambda rng: (
        simulate_mixture(make_two_groups(12, 4), np.repeat([600, 100], [12, 4]), rng),
        {},
    ),
    "3 v 3, depth 300 v 1,500": lambda rng: (
        simulate_mixture(make_two_groups(3, 3), np.repeat([300, 1500], 3), rng),
        {},
    ),
    "6 v 6, depth 150 v 1,500, identical subjects": lambda rng: (
        simulate_mixture(make_two_groups(6, 6), np.repeat([150, 1500], 6), rng, variation=0),
        {},
    ),
    "10 v 10, batch leaning 8:2": simulate_imbalanced_batches,
    "skewed continuous phenotype": simulate_continuous_phenotype,
    "6 v 6, same change over time": simulate_time_course,
    "20 v 5, SD 0.2 v 0.7": lambda rng: simulate_proportions(rng, (20, 5), (0.2, 0.7)),
    **{f"FlowCAP-II healthy, {size} v {size}": split_healthy_subjects(size) for size in (3, 5, 10, 30, 100)},
}


def run_replicate(design, seed):
    adata, arguments = DESIGNS[design](np.random.default_rng([0, seed]))
    si.tl.daseq(adata, random_state=seed, n_jobs=1, **arguments)
    result = adata.uns["daseq"]
    return {
        "any call": (adata.obs["daseq_call"] != "none").any(),
        "global p <= 0.05": result["global_pvalue"] <= 0.05,
        "any region p <= 0.05": (result["regions"]["pvalue"] <= 0.05).any(),
    }


if __name__ == "__main__":
    n_runs = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    print(f"Fraction of {n_runs} runs, at FDR 0.1")
    for design in sys.argv[2:] or DESIGNS:
        runs = Parallel(-1)(delayed(run_replicate)(design, seed) for seed in range(n_runs))
        print(design, pd.DataFrame(runs).mean().round(3).to_dict(), flush=True)
