"""The type I error and the power of the MAW group test, by study design.

python benchmarks/maw_calibration.py [RUNS]
"""

import sys

import numpy as np
import pandas as pd
from cohorts import load_cohort, make_two_groups, simulate_mixture
from daseq_calibration import (
    build_paired_samples,
    simulate_continuous_phenotype,
    simulate_imbalanced_batches,
    simulate_proportions,
    simulate_repeated_samples,
    simulate_time_course,
)
from joblib import Parallel, delayed

import scimmuno as si
from scimmuno._core.inference.design import Design
from scimmuno._core.inference.permanova import run_distance_tests

COLUMNS = {"pvalue": "location", "dispersion_pvalue": "dispersion", "permanova_pvalue": "PERMANOVA"}


def build_unequal_size_design(sizes, depths, variation):
    return lambda rng: (
        simulate_mixture(make_two_groups(*sizes), np.repeat(depths, sizes), rng, variation=variation),
        {},
    )


def build_factorial_design(**arguments):
    """Return a design in which the condition has an effect, and neither the sex nor the stage."""
    samples = make_two_groups(9, 9, sex=list("FM") * 9, stage=["I", "II", "III"] * 6)
    return lambda rng: (simulate_mixture(samples, 200, rng, fold=4), arguments)


NULL_DESIGNS = {
    "6 v 6": build_unequal_size_design((6, 6), (200, 200), 1),
    "one distribution, 8 v 8, depth 60 v 600": build_unequal_size_design((8, 8), (60, 600), 0),
    "one distribution, 12 v 4, depth 600 v 60": build_unequal_size_design((12, 4), (600, 60), 0),
    "8 pairs": lambda rng: (simulate_mixture(build_paired_samples(8), 200, rng), {}),
    "4 v 4, up to 4 samples a subject": simulate_repeated_samples,
    "10 v 10, batch leaning 8:2": simulate_imbalanced_batches,
    "skewed continuous phenotype": simulate_continuous_phenotype,
    "6 v 6, same change over time": simulate_time_course,
    "interaction in a formula": build_factorial_design(formula="~ condition * sex", contrast="condition:sex"),
    "trend over three groups": build_factorial_design(
        condition_key="stage", contrast=("trend", "I", "II", "III"), covariate_keys="condition"
    ),
    "20 v 5, SD 0.2 v 0.7": lambda rng: simulate_proportions(rng, (20, 5), (0.2, 0.7)),
    "20 v 5, SD 0.2 v 0.7, two dimensions": lambda rng: simulate_proportions(rng, (20, 5), (0.2, 0.7), n_dims=2),
    "10 v 10, SD 0.2 v 0.7": lambda rng: simulate_proportions(rng, (10, 10), (0.2, 0.7)),
    "5 v 20, SD 0.2 v 0.7": lambda rng: simulate_proportions(rng, (5, 20), (0.2, 0.7)),
}
POWER_DESIGNS = {
    "10 v 10, one type twofold": lambda rng: simulate_proportions(rng, (10, 10), (0.3, 0.3), fold=2),
    "20 v 5, one type twofold": lambda rng: simulate_proportions(rng, (20, 5), (0.3, 0.3), fold=2),
    "20 v 5, SD 0.2 v 0.7, one type fourfold": lambda rng: simulate_proportions(rng, (20, 5), (0.2, 0.7), fold=4),
    "6 v 6, two states fourfold": lambda rng: (simulate_mixture(make_two_groups(6, 6), 300, rng, fold=4), {}),
    "8 pairs, two states fourfold": lambda rng: (simulate_mixture(build_paired_samples(8), 300, rng, fold=4), {}),
}
DESIGNS = NULL_DESIGNS | POWER_DESIGNS


def find_rejections(adata, seed, **arguments):
    si.tl.maw_test(adata, n_permutations=999, random_state=seed, n_jobs=1, **arguments)
    return (adata.uns["maw_test"]["table"].iloc[0][list(COLUMNS)] <= 0.05).rename(COLUMNS).to_dict()


def run_replicate(design, seed):
    adata, arguments = DESIGNS[design](np.random.default_rng([2, seed]))
    si.tl.maw(adata, n_jobs=1)
    return {"design": design, **find_rejections(adata, seed, **arguments)}


def split_healthy_subjects(n_runs):
    """Yield the rejections for random groups of 200 of FlowCAP-II's healthy subjects."""
    adata = load_cohort("flowcap2_aml")
    adata = adata[(adata.obs["condition"] == "normal") & (adata.obs["tube"].astype(int) == 4)]
    adata = adata[adata.obs["subject"].isin(adata.obs["subject"].unique()[:200])].copy()
    si.tl.maw(adata, use_rep="X")
    distances = si.get.maw_distances(adata).to_numpy()
    rng = np.random.default_rng(3)
    for size in (3, 5, 10, 30, 100):
        # All samples have 250 cells, so `tl.maw_test` would make this call, after checks that take far longer.
        design = Design(np.repeat([0.0, 1], size), np.arange(2 * size), np.zeros(2 * size, int), np.ones((2 * size, 1)))
        for _ in range(n_runs):
            rows = rng.choice(len(distances), 2 * size, replace=False)
            result = run_distance_tests(distances[np.ix_(rows, rows)], design, 199, rng)
            rejections = {name: getattr(result, column) <= 0.05 for column, name in COLUMNS.items()}
            yield {"design": f"FlowCAP-II healthy, {size} v {size}", **rejections}


def print_rates(runs):
    print(pd.DataFrame(runs).groupby("design", sort=False).mean().round(3).to_string(), flush=True)


if __name__ == "__main__":
    n_runs = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    for title, designs, count in (
        ("no difference in location", NULL_DESIGNS, n_runs),
        ("power", POWER_DESIGNS, n_runs // 2),
    ):
        print(f"Fraction of {count} runs with p <= 0.05: {title}")
        print_rates(Parallel(-1)(delayed(run_replicate)(design, seed) for design in designs for seed in range(count)))
    print(f"Fraction of {n_runs} runs with p <= 0.05: real subjects")
    print_rates(split_healthy_subjects(n_runs))
