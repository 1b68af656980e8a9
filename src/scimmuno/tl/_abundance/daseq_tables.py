"""The tables of a DA-seq result: a row for each region, and for each region and contrast."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scimmuno._core.abundance.measure import compute_group_weights
from scimmuno._core.aggregate import list_group_members
from scimmuno._core.composition.concentration import measure_concentration
from scimmuno._core.composition.log_abundance import compute_log_abundance, estimate_abundance_effects
from scimmuno._core.inference.fold_change import estimate_fold_change
from scimmuno._core.inference.significance import SetTest, adjust_holm
from scimmuno._data.accessors import Data
from scimmuno._design.cohort import resolve_cohort
from scimmuno._design.overall import OVERALL
from scimmuno._design.survival import tabulate_hazard_ratios

from .daseq_designs import StoredDesign, iter_stored_designs

CALLS = pd.Index(["up", "down", "none"])

_COHORT_KEYS = ("sample_key", "subject_key", "covariate_keys", "duration_key", "event_key")


def get_design_indices(obs: Mapping[str, Any]) -> NDArray[np.intp]:
    """Return the index of the design in which each cell differs most."""
    return obs["contrast"].codes.astype(np.intp) if "contrast" in obs else np.zeros(len(obs["call"]), np.intp)


def _compute_mean_proportions(samples: pd.DataFrame, proportions: NDArray) -> dict[str, NDArray]:
    """Return the regions' mean ``proportions`` in each of two groups, with equal weight for every subject."""
    if samples["condition"].dtype != "category" or samples["condition"].nunique() != 2 or "time" in samples:
        return {}
    codes = [samples[name].cat.codes.to_numpy() for name in ("condition", "subject")]
    means = pd.DataFrame(proportions).groupby(codes).mean().groupby(level=0).mean().to_numpy()
    return {"share_reference": means[0], "share_other": means[1]}


def _compute_region_pvalues(uns: Mapping[str, Any], obs: Mapping[str, Any], members: list[NDArray]) -> list[float]:
    if "pvalue" in obs:
        return [np.median(np.asarray(obs["pvalue"])[cells]) for cells in members]
    if "null" not in uns:
        return [np.nan] * len(members)
    test = SetTest(*(uns["null"][name] for name in ("null_simes", "df", "n_probes")))  # a result of format 1
    cell_count = uns["samples"]["n_cells"].sum()
    return [
        max(test.compute_pvalue(np.asarray(obs["t"])[cells], cell_count), uns["global_pvalue"]) for cells in members
    ]


def tabulate_regions(
    uns: Mapping[str, Any], obs: Mapping[str, Any], directions: list[StoredDesign], region: NDArray, counts: NDArray
) -> pd.DataFrame:
    """Return a row for each region, given each cell's ``region`` or -1, and ``counts`` (n_samples, n_regions)."""
    samples = uns["samples"]
    cells_per_sample = samples["n_cells"].to_numpy()
    members = list_group_members(region + 1)[1:]
    first_cells = np.array([cells[0] for cells in members], np.intp)
    calls = np.asarray(obs["call"][first_cells])
    design_index = get_design_indices(obs)[first_cells]
    da_score, log2fc = np.empty((2, len(members)))
    for index in np.unique(design_index):
        design = directions[index].design
        selected = counts[:, design_index == index]
        weight = np.diff(compute_group_weights(design, cells_per_sample), axis=0)[0]
        da_score[design_index == index] = weight @ selected / (np.abs(weight) @ selected)
        log2fc[design_index == index] = estimate_fold_change(design, selected, cells_per_sample).effect
    by_subject = pd.DataFrame(counts).groupby(samples["subject"].cat.codes.to_numpy()).sum().to_numpy()
    labels = [directions[index].effect_labels[call] for index, call in zip(design_index, calls, strict=True)]
    columns = {
        "n_cells": counts.sum(axis=0),
        "direction": pd.Categorical(calls, CALLS[:2]),
        "label": pd.Categorical(labels),
        **{
            name: pd.Categorical([pd.Series(obs[name][cells]).mode()[0] for cells in members], obs[name].categories)
            for name in ("contrast", "group")
            if name in obs
        },
        "da_score": da_score,
        "log2fc": log2fc,
        **({} if len(directions) > 1 else _compute_mean_proportions(samples, counts / cells_per_sample[:, None])),
        "n_subjects": np.count_nonzero(by_subject, axis=0),
        "top_subject_share": by_subject.max(axis=0) / counts.sum(axis=0),
        "patient_specific": measure_concentration(directions[0].design, counts, cells_per_sample).patient_specific,
        "pvalue": np.array(_compute_region_pvalues(uns, obs, members), np.float64),
    }
    return pd.DataFrame(columns, pd.Index([f"DA{code + 1}" for code in range(len(members))], object, name="region"))


def tabulate_region_hazards(
    data: Data, uns: Mapping[str, Any], stored: StoredDesign, counts: NDArray
) -> dict[str, NDArray[np.float64]]:
    """Return the hazard ratio per SD of each region's log abundance with its interval, if survival was tested."""
    params = uns["params"]
    samples = uns["samples"]
    if not params.get("duration_key") or "time" in samples or not counts.shape[1]:
        return {}
    keys = {name: params[name] for name in _COHORT_KEYS}
    cohort = resolve_cohort(data, **keys, batch_key=params.get("batch_key") or False, recorded=False)
    values = compute_log_abundance(stored.design, counts, samples["n_cells"].to_numpy()).values
    table = tabulate_hazard_ratios(cohort, values, cohort.table.index.get_indexer(samples.index))
    return {str(name): column.to_numpy() for name, column in table.items()}


def _test_contrast(stored: StoredDesign, counts: NDArray, cells_per_sample: NDArray) -> pd.DataFrame:
    """Return a row for each region, which is NaN if the samples of ``stored`` have none of its cells."""
    counts = counts[stored.rows]
    sizes = cells_per_sample[stored.rows]
    is_tested = counts.any(axis=0)
    table = pd.DataFrame(np.nan, range(counts.shape[1]), ["effect", "ci_low", "ci_high", "pvalue"])
    if is_tested.any():
        pvalue = estimate_abundance_effects(stored.design, counts[:, is_tested], sizes, sizes).pvalue
        fold_change = estimate_fold_change(stored.design, counts[:, is_tested], sizes)
        table.loc[is_tested] = np.column_stack([*fold_change, pvalue])
    labels = stored.effect_labels
    label = np.select([~is_tested, table["effect"] > 0], ["not tested", labels["up"]], labels["down"])
    return table.assign(contrast=labels["title"], label=label)


def tabulate_contrasts(
    uns: Mapping[str, Any], obs: Mapping[str, Any], regions: pd.DataFrame, region: NDArray, counts: NDArray
) -> pd.DataFrame:
    """Return each region's overall test, and then its contrasts.

    The contrasts of a region are tested by Holm's method at the FDR times the fraction of the cells that are called,
    as in stage-wise testing with weights by size (Benjamini and Bogomolov 2014).
    """
    cells_per_sample = uns["samples"]["n_cells"].to_numpy()
    qvalue = np.array([np.median(np.asarray(obs["qvalue"])[cells]) for cells in list_group_members(region + 1)[1:]])
    overall = regions[["label", "pvalue"]].reset_index(drop=True).assign(contrast=OVERALL, qvalue=qvalue)
    tables = [_test_contrast(stored, counts, cells_per_sample) for stored in iter_stored_designs(uns, "contrasts")]
    if tables:
        called_fraction = max(np.count_nonzero(obs["call"] != "none"), 1) / cells_per_sample.sum()
        adjusted = adjust_holm(np.column_stack([table["pvalue"] for table in tables]), uns["designs"]["max_true_nulls"])
        for table, pvalues in zip(tables, adjusted.T, strict=True):
            table["qvalue"] = np.maximum(np.minimum(pvalues / called_fraction, 1), qvalue)
    table = pd.concat([rows.assign(region=regions.index) for rows in (overall, *tables)], ignore_index=True)
    table = table.reindex(columns=["region", "contrast", "label", "effect", "ci_low", "ci_high", "pvalue", "qvalue"])
    return table.astype({name: pd.CategoricalDtype(table[name].unique()) for name in ("region", "contrast", "label")})
