"""Draw docs/_static/overview.png from a simulated cohort."""

from pathlib import Path

import matplotlib.pyplot as plt
import scanpy as sc

import scimmuno as si

adata = si.datasets.simulate_cohort(n_subjects=16, n_cells=400, fold_change=2.2)
sc.pp.normalize_total(adata)
sc.pp.log1p(adata)
sc.pp.pca(adata, n_comps=15)
sc.pp.neighbors(adata)
sc.tl.umap(adata, min_dist=1.5, spread=2)
si.tl.daseq(adata)
si.tl.maw(adata, groupby="cell_type")
si.tl.predict_outcome(adata, groupby="cell_type")

figure, (cells, patients, outcome) = plt.subplots(1, 3, figsize=(12.5, 4.4), layout="constrained")
si.pl.daseq_embedding(adata, color="call", ax=cells)
si.pl.maw_samples(adata, ax=patients)
si.pl.roc(adata, ax=outcome)
questions = ("Which cells differ?", "Which patients are alike?", "Can the outcome be predicted?")
for ax, question in zip((cells, patients, outcome), questions, strict=True):
    ax.set_title(question, fontsize=13, weight="bold", pad=10)
    ax.set(box_aspect=1, anchor="N")
figure.text(0.995, 0.01, "Simulated cohort of 32 subjects", ha="right", color="#555555", style="italic")
figure.savefig(Path(__file__).parents[1] / "docs" / "_static" / "overview.png", dpi=110)
