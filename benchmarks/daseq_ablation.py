"""The power of DA-seq's test with one constant changed at a time, on the development cohorts.

python benchmarks/daseq_ablation.py [RUNS]

The populations are found once for each cohort, before thinning, and no boundary is drawn. A figure is the fraction of the
thinned population's cells that have an adjusted p-value of at most 0.05, and the mean of their -log p.
"""

import sys
import warnings
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
from real_samples import (
    DEVELOPMENT,
    KEEP_PROBABILITY,
    MAX_FRACTION,
    MIN_FRACTION,
    draw_subjects,
    load_samples,
    run_kmeans,
    run_leiden,
)

from scimmuno._core.abundance import population_tests, populations
from scimmuno._core.abundance.evidence import compute_evidence
from scimmuno._core.neighbors.communities import build_shared_neighbors
from scimmuno._core.neighbors.space import MetricSpace
from scimmuno._design.contrast import create_design

VARIANTS = {
    "defaults": {},
    "no k-means sets": {"_VORONOI_FAMILY_COUNT": 0},
    "two hierarchies": {"_HIERARCHY_COUNT": 2},
    "sets of 50 cells or more": {"_CELLS_PER_RESOLUTION": 320},
    "no decorrelated test": {"_MIN_DECORRELATED_COUNT": np.inf},
    "ridge 1": {"_RIDGE": 1},
    "no dilution": {"_MAX_DILUTION": 0},
}


def build_node_graph(points):
    graph = build_shared_neighbors(MetricSpace(points), np.ones(len(points), np.intp), 0, min_jaccard=0, n_jobs=1)
    return populations.NodeGraph(graph.node, graph.weights, points[np.unique(graph.node, return_index=True)[1]])


def score_thinning(candidates, sample, partition, rng):
    fractions = np.bincount(partition) / len(partition)
    is_true = partition == rng.choice(np.flatnonzero((fractions >= MIN_FRACTION) & (fractions <= MAX_FRACTION)))
    label = rng.permutation(np.arange(sample.max() + 1) % 2.0)
    keep_mask = ~is_true | (label[sample] == 0) | (rng.random(len(sample)) < KEEP_PROBABILITY)
    candidates = replace(candidates, node=candidates.node[keep_mask])
    evidence = compute_evidence(candidates, create_design(label), sample[keep_mask], rng, n_permutations=199, n_jobs=1)
    pvalues = evidence.compute_adjusted_pvalues(evidence.node_evidence * (evidence.t < 0))
    pvalues = pvalues[candidates.node[is_true[keep_mask]]]
    return {"power": np.mean(pvalues <= 0.05), "-log p": -np.log(pvalues).mean()}


def iter_scores(name, run_count):
    adata = draw_subjects(*load_samples(name), *DEVELOPMENT[name][1:], np.random.default_rng(0))
    points = adata.obsm["X_pca"]
    sample = adata.obs["sample"].cat.codes.to_numpy(np.intp)
    node_graph = build_node_graph(points)
    partitions = (run_leiden(points, 0.5, 0), run_kmeans(points, 20, 0))
    for variant, constants in VARIANTS.items():
        with ExitStack() as stack:
            for constant, value in constants.items():
                module = populations if hasattr(populations, constant) else population_tests
                stack.enter_context(patch.object(module, constant, value))
            candidates = populations.find_populations(node_graph, np.random.default_rng(0), n_jobs=1)
            for seed in range(run_count):
                scores = score_thinning(candidates, sample, partitions[seed % 2], np.random.default_rng(seed))
                yield {"variant": variant, **scores}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_count = int(sys.argv[1]) if len(sys.argv) > 1 else 40
    table = pd.DataFrame([row for name in DEVELOPMENT for row in iter_scores(name, run_count)])
    print(table.groupby("variant", sort=False).mean().round(3).to_string())
