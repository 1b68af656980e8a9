import numpy as np
import pandas as pd
import scanpy as sc

import scimmuno as si

INTERFERON_GENES = {
    "ISG15",
    "ISG20",
    "IFI6",
    "IFIT1",
    "IFIT2",
    "IFIT3",
    "IFITM3",
    "MX1",
    "MT2A",
    "RSAD2",
    "CXCL10",
    "APOBEC3A",
    "LY6E",
}


def test_melanoma_measure_and_regions_match_the_r_package(load_cohort, data_dir):
    adata = load_cohort("melanoma")
    published = pd.read_csv(data_dir / "reference" / "melanoma_daseq.csv.gz")
    si.tl.daseq(adata, k=range(50, 501, 50), reference="R", threshold=0.8, resolution=0.01)
    assert np.corrcoef(adata.obs["daseq_measure"], published["da_measure"])[0, 1] > 0.999
    overlap = pd.crosstab(adata.obs["daseq_region"].to_numpy(), published["region"])
    assert sorted(overlap.idxmax(axis=1)) == [1, 2, 3, 4, 5]
    assert (overlap.max(axis=1) / overlap.sum(axis=1) > 0.95).all()
    assert (overlap.max() / published["region"].value_counts()).drop(0).min() > 0.5


def test_melanoma_has_many_calls_in_few_regions(load_cohort):
    adata = load_cohort("melanoma")
    si.tl.daseq(adata)
    assert (adata.obs["daseq_call"] != "none").mean() >= 0.35
    assert 3 <= len(adata.uns["daseq"]["regions"]) <= 8


def test_melanoma_with_permuted_labels_rarely_gives_calls(load_cohort):
    adata = load_cohort("melanoma")[::2].copy()
    rng = np.random.default_rng(0)
    false_positive_runs = 0
    for _ in range(20):
        adata.obs["condition"] = rng.permutation(np.arange(32) < 11)[adata.obs["subject"].cat.codes]
        si.tl.daseq(adata)
        false_positive_runs += (adata.obs["daseq_call"] != "none").any()
    assert false_positive_runs <= 5


def test_bcr_stimulation_is_found_in_paired_cytometry(load_cohort):
    adata = load_cohort("bcrxl")
    adata.X = np.arcsinh(adata.X / 5)
    si.tl.daseq(adata, reference="Ref")
    assert adata.uns["daseq"]["global_pvalue"] < 0.02
    stimulated = adata.uns["daseq"]["regions"].query("direction == 'up'").index
    si.tl.daseq_markers(adata, regions=stimulated)
    upregulated = (
        adata.uns["daseq_markers"]["table"].query("effect_size > 1").groupby("region", observed=True)["feature"]
    )
    assert any({"pS6", "CD20"} <= set(features) for _, features in upregulated)


def test_interferon_response_is_detected_with_its_marker_genes(load_cohort):
    adata = load_cohort("kang")
    log_counts = sc.pp.log1p(sc.pp.normalize_total(adata, inplace=False)["X"])
    adata.obsm["X_pca"] = sc.pp.pca(log_counts, n_comps=20)
    si.tl.daseq(adata)
    regions = adata.uns["daseq"]["regions"].query("label == 'more in stim'")
    assert regions["n_cells"].sum() > 0.8 * (adata.obs["condition"] == "stim").sum()
    assert (regions["pvalue"] < 0.05).all()
    assert (adata.obs.query("condition == 'stim' and cell_type == 'B cells'")["daseq_call"] == "up").mean() > 0.9
    si.tl.daseq_markers(adata, regions=regions.index)
    assert set(adata.uns["daseq_markers"]["table"]["region"]) == set(regions.index)
    for _, markers in adata.uns["daseq_markers"]["table"].groupby("region", observed=True):
        assert INTERFERON_GENES & set(markers.query("weight > 0")["feature"])
    assert (adata.uns["daseq_markers"]["regions"]["accuracy"] > 0.9).all()
    si.tl.differential_state(adata, groupby="cell_type")
    significant = adata.uns["differential_state"]["table"].query(
        "group == 'CD4 T cells' and qvalue < 0.001 and effect > 2"
    )
    assert {"ISG15", "IFI6", "MX1"} <= set(significant["feature"])
