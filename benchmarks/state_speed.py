"""CPU seconds of differential state and of pathways on 100,000 cells, 20,000 genes and 20 types, against PyDESeq2.

python benchmarks/state_speed.py [TYPES]

PyDESeq2 gets the pseudobulks, and only the genes that scimmuno tests. It is timed on TYPES of the types (default: all),
and its time is scaled to 20. It needs the environment that `peers.py` describes.
"""

import sys
import time
import warnings

import anndata as ad
import numpy as np
import pandas as pd
from pathways import GENE_SETS
from scipy.sparse import csr_matrix, vstack

import scimmuno as si

GENE_COUNT = 20_000
TYPE_COUNT = 20
SAMPLE_COUNT = 20
CELLS_PER_PSEUDOBULK = 250
UMIS_PER_CELL = 3000


def simulate_counts(rng):
    """Draw counts whose log rates vary by gene, type and pseudobulk. The genes include all of Reactome's."""
    genes = list(dict.fromkeys(gene for members in GENE_SETS.values() for gene in members))
    genes = rng.permutation([*genes, *(f"gene{index}" for index in range(GENE_COUNT - len(genes)))])
    log_rates = rng.normal(0, 2, GENE_COUNT) + rng.normal(0, 0.7, (TYPE_COUNT, GENE_COUNT))
    blocks = []
    for type_rates in np.tile(log_rates, (SAMPLE_COUNT, 1)):
        rates = np.exp(type_rates + rng.normal(0, 0.3, GENE_COUNT))
        columns = np.repeat(
            np.arange(GENE_COUNT), rng.poisson(rates / rates.sum() * UMIS_PER_CELL * CELLS_PER_PSEUDOBULK)
        )
        rows = rng.integers(CELLS_PER_PSEUDOBULK, size=len(columns))
        blocks.append(csr_matrix((np.ones(len(rows), np.float32), (rows, columns)), (CELLS_PER_PSEUDOBULK, GENE_COUNT)))
    sample, cell_type = np.divmod(np.repeat(np.arange(len(blocks)), CELLS_PER_PSEUDOBULK), TYPE_COUNT)
    obs = pd.DataFrame({"sample": sample, "cell_type": cell_type, "condition": np.where(sample % 2, "b", "a")})
    return ad.AnnData(vstack(blocks), obs.astype(str).astype("category").rename(index=str), pd.DataFrame(index=genes))


def measure_seconds(function, *arguments, **options):
    start = time.process_time()
    function(*arguments, **options)
    return time.process_time() - start


def run_pydeseq2(pseudobulk):
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    counts = pseudobulk.to_df().astype(int)
    model = DeseqDataSet(counts=counts, metadata=pseudobulk.obs, design="~condition", n_cpus=1, quiet=True)
    model.deseq2()
    DeseqStats(model, contrast=["condition", "b", "a"], n_cpus=1, quiet=True).summary()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    timed_count = int(sys.argv[1]) if len(sys.argv) > 1 else TYPE_COUNT
    adata = simulate_counts(np.random.default_rng(0))
    options = {"groupby": "cell_type", "n_jobs": 1}
    for call in ("first", "second"):
        state = measure_seconds(si.tl.differential_state, adata, **options)
        pathways = measure_seconds(si.tl.differential_pathways, adata, gene_sets=GENE_SETS, **options)
        print(f"{call} call: differential_state {state:.1f}, differential_pathways {pathways:.1f}", flush=True)
    pseudobulk = si.get.pseudobulk(adata, groupby="cell_type")
    tested_genes = (
        adata.uns["differential_state"]["table"]
        .astype({"feature": str})
        .groupby("group", observed=True)["feature"]
        .agg(list)
    )
    seconds = [
        measure_seconds(run_pydeseq2, pseudobulk[pseudobulk.obs["cell_type"] == name, genes].copy())
        for name, genes in tested_genes.head(timed_count).items()
    ]
    peer = TYPE_COUNT * np.mean(seconds)
    print(f"PyDESeq2 {peer:.0f}, {peer / state:.0f} times that of differential_state")
