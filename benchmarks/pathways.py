"""Pathway tests on real samples: a known stimulus, and the rate of findings between random halves of a cohort.

python benchmarks/pathways.py [RUNS] [gseapy]
"""

import sys
import warnings
from itertools import combinations, islice

import anndata as ad
import numpy as np
import pandas as pd
from cohorts import DATA_DIRECTORY, load_cohort

import scimmuno as si
from scimmuno._formats.gene_sets import read_gene_mapping

FDR = 0.1
GENE_SETS = read_gene_mapping(DATA_DIRECTORY / "reference" / "reactome.gmt.gz", "gene_sets")


def run_scimmuno(adata):
    si.tl.differential_pathways(adata, gene_sets=GENE_SETS, groupby="cell_type", batch_key=False, n_jobs=1)
    return adata.uns["differential_pathways"]["table"]


def run_gseapy(adata):
    """Run preranked GSEA on the subject-level t statistics, in the one cell type with the most tested genes."""
    import gseapy

    si.tl.differential_state(adata, groupby="cell_type", batch_key=False, n_jobs=1)
    table = adata.uns["differential_state"]["table"]
    ranking = table[table["group"] == table["group"].mode()[0]].astype({"feature": str}).set_index("feature")["t"]
    result = gseapy.prerank(ranking.sort_values(ascending=False), GENE_SETS, threads=1).res2d
    return pd.DataFrame({"qvalue": result["FDR q-val"].astype(float)})


def assign_groups(adata, groups):
    """Return the cells of the subjects in `groups`, which maps each to a condition."""
    adata = adata[adata.obs["subject"].isin(groups)]
    obs = adata.obs[["sample", "subject", "cell_type"]].assign(
        condition=adata.obs["subject"].astype(object).map(groups)
    )
    return ad.AnnData(adata.X.copy(), obs, adata.var[[]])


def iter_kang_splits(condition):
    """Yield all 35 ways to halve the eight donors' samples of one `condition`."""
    adata = load_cohort("kang")
    adata = adata[adata.obs["condition"] == condition]
    first, *others = subjects = list(adata.obs["subject"].unique())
    for partners in combinations(others, 3):
        yield assign_groups(adata, {name: "a" if name in (first, *partners) else "b" for name in subjects})


def iter_blood_splits(sizes, run_count):
    adata = ad.read_h5ad(DATA_DIRECTORY / "upstream" / "liu_demo.h5ad")
    adata.obs = adata.obs.rename(columns={"sample_id": "sample", "Donor": "subject", "mergedcelltype": "cell_type"})
    sample = adata.obs["sample"].astype(str)
    is_first = sample == sample.groupby(adata.obs["subject"], observed=True).transform("first")
    adata = adata[is_first, adata.var["feature_types"] == "Gene Expression"].copy()
    labels = np.repeat(list("abc")[: len(sizes)], sizes)
    for seed in range(run_count):
        subjects = np.random.default_rng(seed).permutation(np.unique(adata.obs["subject"]))
        yield assign_groups(adata, dict(zip(subjects, labels, strict=False)))


def print_null_rate(name, cohorts, test):
    counts = np.array([(test(adata)["qvalue"] <= FDR).sum() for adata in cohorts])
    print(f"{name}: {np.mean(counts > 0):.3f} of {len(counts)} runs report a set; mean {counts.mean():.1f}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_count = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    stimulated = run_scimmuno(load_cohort("kang"))
    print(stimulated.query("gene_set == 'Interferon-Signaling'")[["group", "effect", "qvalue"]].to_string())
    for condition in ("ctrl", "stim"):
        print_null_rate(f"Kang {condition}, 4 v 4", iter_kang_splits(condition), run_scimmuno)
    for sizes in ((10, 10), (6, 6, 6)) if run_count else ():
        print_null_rate(f"COVID-19 blood, {sizes}", iter_blood_splits(sizes, run_count), run_scimmuno)
    if "gseapy" in sys.argv:
        print_null_rate("Kang ctrl, 4 v 4, gseapy", islice(iter_kang_splits("ctrl"), 0, None, 3), run_gseapy)
