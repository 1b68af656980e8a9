"""The fraction of runs in which the two-group abundance test makes a call, on real subjects with random labels.

python benchmarks/composition_null.py [RUNS]
"""

import sys
from itertools import product

import numpy as np
from composition_cohorts import DEVELOPMENT_COHORTS, HELD_OUT_COHORTS, draw_experiment

from scimmuno._core.composition.reference import run_composition_test
from scimmuno._core.inference.significance import adjust_fdr
from scimmuno._design.contrast import create_design

FDR = 0.1


def has_discovery(cohort, sizes, seed):
    counts, label, _ = draw_experiment(cohort, "null", sizes, np.random.default_rng([seed, 7]))
    test = run_composition_test(create_design(1.0 * label), counts, counts, ~np.eye(counts.shape[1], dtype=bool))
    return adjust_fdr(test.relative.pvalue).min() <= FDR


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]) if len(sys.argv) > 1 else 150)
    cohorts = {name: load_counts() for name, load_counts in (HELD_OUT_COHORTS | DEVELOPMENT_COHORTS).items()}
    for (name, cohort), sizes in product(cohorts.items(), [(5, 5), (12, 12)]):
        print(f"{name}, {sizes}: {np.mean([has_discovery(cohort, sizes, seed) for seed in seeds]):.3f}", flush=True)
