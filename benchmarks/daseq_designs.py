"""DA-seq in the general designs: the fraction of null runs that could make a call, and the recall with three groups.

python benchmarks/daseq_designs.py [RUNS] [recall]

A call needs a global p-value of at most half the FDR. Populations do not depend on the labels, so the null runs share
those of one cohort of FlowCAP-II's healthy subjects. In "real" runs, these subjects are shuffled, unless the design
has visits or batches. Otherwise the cells of 20 k-means clusters are drawn in the proportions that `designs.py` gives.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from cohorts import make_cohort, score_calls
from daseq_calibration import simulate_proportions
from designs import DESIGNS, FDR, draw_question, draw_real_counts, simulate_counts
from real_samples import draw_population, draw_subjects, load_samples, run_kmeans

import scimmuno as si
from scimmuno._core.abundance.evidence import compute_evidence
from scimmuno._core.abundance.populations import NodeGraph, Populations, find_populations
from scimmuno._core.neighbors.communities import build_shared_neighbors
from scimmuno._core.neighbors.space import MetricSpace

SUBJECT_COUNT = 40
CELLS_PER_SAMPLE = 80


def build_cohort(rng):
    """Return the populations of the shared cohort, and its cells by subject and by cluster."""
    adata = draw_subjects(*load_samples("FlowCAP-II"), SUBJECT_COUNT, 0, rng)
    adata = adata[adata.obs.groupby("sample", observed=True).cumcount() < CELLS_PER_SAMPLE]
    points = np.array(adata.obsm["X_pca"])
    graph = build_shared_neighbors(MetricSpace(points), np.ones(len(points), np.intp), 0, min_jaccard=0, n_jobs=1)
    node_points = points[np.unique(graph.node, return_index=True)[1]]
    populations = find_populations(NodeGraph(graph.node, graph.weights, node_points), rng, n_jobs=1)
    groupings = (adata.obs["sample"].cat.codes.to_numpy(), run_kmeans(points, 20, 0))
    return populations, *([np.flatnonzero(codes == code) for code in np.unique(codes)] for codes in groupings)


def draw_cells(table, source, seed, subject_cells, cluster_cells, rng):
    """Return the cells of each sample of `table`."""
    if source == "real" and not {"visit", "batch"} & set(table):
        return [subject_cells[index] for index in rng.permutation(SUBJECT_COUNT)[table["subject"]]]
    counts = (
        draw_real_counts(table, "abundance", seed, rng)
        if source == "real"
        else simulate_counts(table, "abundance", rng)
    )
    counts = counts[:, np.argsort(-counts.sum(axis=0))[: len(cluster_cells)]]
    counts = rng.multinomial(CELLS_PER_SAMPLE, counts / counts.sum(axis=1, keepdims=True))
    return [np.concatenate([rng.choice(*pair) for pair in zip(cluster_cells, row, strict=False)]) for row in counts]


def has_call(name, source, seed, populations, *cell_groups):
    table, question = draw_question(name, seed)
    rng = np.random.default_rng([seed, *(name + source).encode()])
    cells = draw_cells(table, source, seed, *cell_groups, rng)
    cells = [cells[int(row)] for row in question.directions[0].samples.index]
    sample = np.repeat(np.arange(len(cells)), list(map(len, cells)))
    populations = Populations(**vars(populations) | {"node": populations.node[np.concatenate(cells)]})
    pvalues = [
        compute_evidence(populations, direction.design, sample, rng, n_permutations=239, n_jobs=1).global_pvalue
        for direction in question.directions
    ]
    return min(pvalues) * len(pvalues) <= FDR / 2


def score_third_group(adata, truth):
    """Score the calls. One is true only if it names the third group."""
    si.tl.daseq(adata, n_jobs=1)
    group = adata.obs["daseq_group"]
    return score_calls(np.where(group == "c", 1, -1) * group.notna().to_numpy(), np.asarray(truth))


def measure_recall(seed):
    """Score three groups of eight real subjects, of which two keep a sixth of one Leiden cluster."""
    rng = np.random.default_rng(seed)
    adata = draw_subjects(*load_samples("FlowCAP-II"), 24, 0, rng)
    partition, label = draw_population(adata, "Leiden", rng)
    sample = adata.obs["sample"].cat.codes.to_numpy()
    keep_mask = (partition != label) | (sample >= 16) | (rng.random(len(sample)) < 1 / 6)
    samples = pd.DataFrame({"condition": np.repeat(list("abc"), 8)})
    adata = make_cohort(adata.obsm["X_pca"][keep_mask], sample[keep_mask], samples)
    return score_third_group(adata, partition[keep_mask] == label)


def measure_simulated_recall(seed):
    """Score three groups of eight simulated subjects, in which the third of eight types is sixfold in one."""
    adata, _ = simulate_proportions(np.random.default_rng(seed), (16, 8), (0.4, 0.4), fold=6)
    adata.obs["condition"] = np.array(list("abc"))[adata.obs["sample"].str[1:].astype(int) // 8]
    return score_third_group(adata, adata.obs["truth"])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    seeds = range(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
    if "recall" in sys.argv:
        for measure in (measure_recall, measure_simulated_recall):
            print(measure.__name__, pd.DataFrame(map(measure, seeds)).mean().round(2).to_dict(), flush=True)
    else:
        cohort = build_cohort(np.random.default_rng(0))
        for name in DESIGNS:
            rates = [
                np.mean([has_call(name, source, seed, *cohort) for seed in seeds]) for source in ("real", "simulated")
            ]
            print(f"{name:42}", *(f"{rate:.3f}" for rate in rates), sep=" | ", flush=True)
