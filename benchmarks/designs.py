"""The fraction of null runs in which each design reports anything, for abundance, expression and topics.

python benchmarks/designs.py [RUNS] [abundance] [expression] [topics] [real] [simulated] [PART OF A DESIGN'S NAME]

A run reports something exactly if its overall test does, so only that is computed, by the core function of each tool.
"""

import sys
import warnings
from functools import cache
from itertools import product

import anndata as ad
import mudata
import numpy as np
import pandas as pd
from cohorts import DATA_DIRECTORY
from composition_cohorts import HELD_OUT_COHORTS, count_lung_types

from scimmuno._core.composition.reference import run_composition_test
from scimmuno._core.expression.state import compute_log2_expression, estimate_by_level, is_expressed
from scimmuno._core.inference.joint import fit_model
from scimmuno._core.inference.significance import adjust_fdr
from scimmuno._core.topics.statistics import _MAX_BORROWING, estimate_proportion_effects
from scimmuno._design.cohort import resolve_cohort
from scimmuno._design.question import resolve_question
from scimmuno._errors import InvalidInputError, TooFewSubjectsWarning

FDR = 0.1
VISITS = [f"Flu Year 1 Day {day}" for day in (0, 7, 90)] + ["Flu Year 2 Day 0"]
FEATURE_COUNTS = {"abundance": 20, "expression": 400, "topics": 20}
SURVIVAL = {"duration_key": "duration", "event_key": "event"}


def make_groups(sizes, sds=None):
    arm = np.repeat(np.arange(len(sizes)), sizes)
    sd = 1.0 if sds is None else np.array(sds)[arm]
    return pd.DataFrame({"subject": np.arange(len(arm)), "condition": [f"arm {code}" for code in arm], "sd": sd})


def make_visits(rng, sizes, sds=None):
    """Return four visits of each subject, of which a random 20% are missed."""
    table = make_groups(sizes, sds).merge(pd.DataFrame({"visit": VISITS}), how="cross")
    return table[rng.random(len(table)) > 0.2]


def make_factorial(rng, sizes):
    table = make_groups(sizes)
    return table.assign(sex=np.array(["F", "M"])[table["subject"] % 2], age=rng.uniform(20, 70, len(table)))


def make_survival(rng, subject_count, censored_fraction):
    event_time, end = rng.exponential([[1 / (1 - censored_fraction)], [1 / censored_fraction]], (2, subject_count))
    return make_groups([subject_count]).assign(duration=np.minimum(event_time, end), event=event_time <= end)


def make_batch_follow_up(rng):
    """Return two batches, of which the second is followed for a fifth as long."""
    batch = np.arange(40) % 2
    event_time = rng.exponential(size=40)
    end = rng.uniform(1, 3, 40) / np.array([1, 5])[batch]
    return make_groups([40]).assign(batch=batch, duration=np.minimum(event_time, end), event=event_time <= end)


DESIGNS = {
    "three groups of 8": (lambda rng: make_groups([8] * 3), {}, {}),
    "groups of 5, 10 and 20, unequal variances": (lambda rng: make_groups([5, 10, 20], [2.5, 1, 1]), {}, {}),
    "trend": (lambda rng: make_groups([8] * 3), {}, {"contrast": ("trend", "arm 0", "arm 1", "arm 2")}),
    "any change, missed visits": (lambda rng: make_visits(rng, [12]), {}, {"time_key": "visit"}),
    "arm by visit, missed visits": (lambda rng: make_visits(rng, [8, 14], [2, 1]), {}, {"time_key": "visit"}),
    "formula, joint interaction": (
        lambda rng: make_factorial(rng, [10] * 3),
        {},
        {"formula": "~ condition * sex + age", "contrast": "condition:sex"},
    ),
    "formula, one coefficient": (
        lambda rng: make_factorial(rng, [12] * 2),
        {},
        {"formula": "~ condition * sex + age", "contrast": "condition:sex"},
    ),
    "survival, 30% censored": (lambda rng: make_survival(rng, 40, 0.3), SURVIVAL, {}),
    "survival, 70% censored": (lambda rng: make_survival(rng, 40, 0.7), SURVIVAL, {}),
    "survival, follow-up by batch": (make_batch_follow_up, SURVIVAL | {"batch_key": "batch"}, {}),
}


@cache
def load_time_course():
    """Return the counts, shape (n_subjects, n_visits, n_types), of the flu cohort's subjects with all `VISITS`."""
    counts, sheet = (
        pd.read_csv(DATA_DIRECTORY / "composition" / f"gongsharma_{name}.csv", index_col=0)
        for name in ("counts", "samples")
    )
    samples = sheet.reset_index().pivot(index="subject.subjectGuid", columns="sample.visitName", values="sample")
    return np.array([counts.loc[names].to_numpy() for names in samples[VISITS].dropna().to_numpy()])


@cache
def load_subjects(tool):
    """Return tables of counts with a row per subject: 400 genes of the COVID-19 cohort's pseudobulks, or cell types."""
    if tool != "expression":
        return [load_time_course()[:, 0], count_lung_types(), *(load() for load in HELD_OUT_COHORTS.values())]
    with warnings.catch_warnings(action="ignore"):
        mdata = mudata.read_h5mu(DATA_DIRECTORY / "multiomics" / "covid_cite.h5mu")
    donors = pd.get_dummies(mdata.obs["donor"], dtype=float).to_numpy()
    return [np.asarray(mdata["rna"].X[:, : FEATURE_COUNTS[tool]].T @ donors).T.astype(np.int64)]


def draw_real_counts(table, tool, seed, rng):
    """Return the counts of random real subjects. Without arms, each subject's visits are shuffled too."""
    subject = table["subject"].to_numpy()
    if "visit" in table:
        cohort = load_time_course()
        visit = pd.Index(VISITS).get_indexer(table["visit"])
        if table["condition"].nunique() == 1:
            visit = rng.permuted(np.tile(np.arange(len(VISITS)), (subject.max() + 1, 1)), axis=1)[subject, visit]
        counts = cohort[rng.permutation(len(cohort))[subject], visit]
    else:
        cohorts = load_subjects(tool)
        counts = rng.permutation(cohorts[seed % len(cohorts)])[subject]
    if "batch" in table:
        counts = rng.binomial(counts, rng.uniform(0.3, 1, (2, counts.shape[1]))[table["batch"]])
    return counts[:, counts.any(axis=0)]


def simulate_counts(table, tool, rng):
    """Return Poisson counts around log-normal means. Visits follow a random walk, so they are not spherical."""
    shape = (table["subject"].max() + 1, len(VISITS), FEATURE_COUNTS[tool])
    visit = pd.Index(VISITS).get_indexer(table["visit"]) if "visit" in table else 0
    noise = rng.normal(size=shape)
    noise[:, 1:] *= np.array([0.4, 0.7, 1])[:, None]
    noise = noise.cumsum(axis=1)[table["subject"], visit] * table[["sd"]].to_numpy()
    noise *= 0.25 * np.exp(0.3 * rng.normal(size=shape[2]))
    effects = rng.normal(np.log(100), 1, shape[2]) + np.log(rng.uniform(0.5, 2, (len(table), 1)))
    if "batch" in table:
        effects = effects + rng.normal(0, 0.5, (2, shape[2]))[table["batch"]]
    if "visit" in table and table["condition"].nunique() > 1:
        effects = effects + rng.normal(0, 0.3, shape[1:])[visit]
    # The null hypothesis of topics is one of means, and that of the other tools one of mean logarithms.
    factors = 1 + noise.clip(-0.95, 0.95) if tool == "topics" else np.exp(noise)
    return rng.poisson(np.exp(effects) * factors)


def compute_pvalues(tool, design, counts, rng):
    if tool == "abundance":
        return run_composition_test(design, counts, counts, ~np.eye(counts.shape[1], dtype=bool)).relative.pvalue
    if tool == "expression":
        is_tested = is_expressed(counts, design.get_tested_columns().shape[1] + 1)
        return estimate_by_level(design, *compute_log2_expression(counts, is_tested)).pvalue
    totals = counts.sum(axis=1)
    proportions = counts / totals[:, None]
    proportions = proportions[:, proportions.mean(axis=0) >= 0.01]
    # The permutations can only raise the parametric p-values, so they are skipped where those report nothing.
    scaled = proportions / proportions.std(axis=0)
    pvalues = fit_model(design, scaled, totals, max_borrowing=_MAX_BORROWING).estimate_effects(scaled).pvalue
    if adjust_fdr(pvalues).min() > FDR:
        return pvalues
    return estimate_proportion_effects(design, proportions, totals, rng)[1]


@cache
def draw_question(name, seed):
    """Return the samples of a run and its question. A draw that the tools refuse is repeated."""
    make_table, keys, arguments = DESIGNS[name]
    rng = np.random.default_rng([seed, *name.encode()])
    while True:
        table = make_table(rng).reset_index(drop=True)
        obs = table.set_axis(table.index.astype(str))
        adata = ad.AnnData(obs=obs.assign(sample=obs.index))
        try:
            with warnings.catch_warnings(action="ignore", category=TooFewSubjectsWarning):
                return table, resolve_question(adata, resolve_cohort(adata, **keys), **arguments)
        except InvalidInputError:
            continue


def has_discovery(name, tool, source, seed):
    table, question = draw_question(name, seed)
    design = question.comparisons[0].design
    rng = np.random.default_rng([seed, *(name + tool + source).encode()])
    counts = draw_real_counts(table, tool, seed, rng) if source == "real" else simulate_counts(table, tool, rng)
    return adjust_fdr(compute_pvalues(tool, design, counts, rng)).min() <= FDR


def select_names(names, arguments):
    return [name for name in names if any(argument in name for argument in arguments)] or list(names)


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
    columns = list(product(*(select_names(names, sys.argv[2:]) for names in (FEATURE_COUNTS, ("real", "simulated")))))
    print(f"{'':42}", *(f"{tool}, {source}" for tool, source in columns), sep=" | ")
    for name in select_names(DESIGNS, sys.argv[2:]):
        rates = [np.mean([has_discovery(name, *column, seed) for seed in seeds]) for column in columns]
        print(f"{name:42}", *(f"{rate:.3f}" for rate in rates), sep=" | ", flush=True)
