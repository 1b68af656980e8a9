"""Distances between whole samples: the results of `tl.maw` and `tl.maw_test`."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from scimmuno import get, pl
from scimmuno._data.conventions import SIGNIFICANCE_LEVEL
from scimmuno.report._context import ReportContext
from scimmuno.report._html.document import Section
from scimmuno.report._html.formatting import describe_adjustment


def fill_section(context: ReportContext, section: Section) -> None:
    """Show the distances, and describe their test if there is one."""
    data = context.data
    key = context.keys["maw"]
    params = context.results["maw"]["params"]
    distances = get.maw_distances(data, key=key)
    section.exports = {"sample_distances.csv": distances.reset_index(allow_duplicates=True)}
    column = f"{params['mixtures_key']}_component"
    weights = "square-root" if params["weights"] == "sqrt" else params["weights"]
    section.methods.append(
        f"Each sample was summarized as a Gaussian mixture over {data.obs[column].nunique()} clusters ({column}), and "
        f"samples were compared by the MAW (minimized aggregated Wasserstein) distance with {weights} weights."
    )
    test = context.results.get("maw_test")
    if test is not None:
        _describe_test(context, test, section)
    else:
        section.summary = "Their distances are shown, without a test."
        section.findings.append("The figures show which samples are alike.")
    caption = "Each dot is a sample, and similar samples lie close together. Samples with few cells scatter more."
    if context.cohort.table[context.cohort.subject_key].duplicated().any():
        caption += " Lines join the samples of one subject."
    if "daseq" in context.results and len(context.results["daseq"]["samples"]) < len(distances):
        caption += " The samples outside the comparison are shown too."
    section.add_figure("An embedding of the samples", lambda: pl.maw_samples(data, key=key), caption)
    section.add_figure("The distances between all samples", lambda: pl.maw(data, key=key), "Lighter is more alike.")


def _describe_test(context: ReportContext, result: Mapping[str, Any], section: Section) -> None:
    table = result["table"]
    test = table.loc[table["pvalue_adjusted"] == result["pvalue"]].iloc[0]
    is_significant = test["pvalue_adjusted"] <= SIGNIFICANCE_LEVEL
    pvalue = f"p = {test['pvalue_adjusted']:.2g}"
    if len(table) > 1:
        pvalue += f", adjusted for {len(table)} comparisons"
    summary = f"The samples {'differ' if is_significant else 'do not clearly differ'} as wholes ({pvalue})."
    section.summary = context.label_summary(summary, str(test.name))
    section.findings.append(
        f"Taking each sample as one distribution of cells, the comparison ({test.name}) explains {test['r2']:.0%} of "
        "the variation between samples that the rest of the design leaves. The typical sample "
        f"{'differs' if is_significant else 'does not clearly differ'} ({pvalue})."
    )
    method = "by PERMANOVA"
    if "dispersion_pvalue" in table:  # results of 0.1.0 have no test of dispersion
        _describe_dispersion(table, section)
        method = (
            "for location by a Welch-type statistic (Alekseyenko, Bioinformatics 2016) on their squares, and for "
            "dispersion by PERMDISP (Anderson, Biometrics 2006)"
        )
    subsampling = ""
    if test["cells_used"] < 1:
        subsampling = f", on {test['cells_used']:.0%} of the cells so that the groups had equal cells per sample"
    section.methods.append(
        f"The distances were tested {method}, {describe_adjustment(result['params'])}, using "
        f"{result['params']['n_permutations']:,} "
        f"permutations{subsampling}."
    )


def _describe_dispersion(table: pd.DataFrame, section: Section) -> None:
    test = table.iloc[table["dispersion_pvalue_adjusted"].argmin()]
    pvalue = f"p = {test['dispersion_pvalue_adjusted']:.2g}"
    if test["dispersion_pvalue_adjusted"] > SIGNIFICANCE_LEVEL:
        section.findings.append(f"The variability between samples does not clearly differ ({pvalue}).")
        return
    section.summary += f" Their variability differs ({pvalue})."
    section.findings.append(
        f"The variability between samples differs: their distances from the typical sample have a ratio of "
        f"{test['dispersion_ratio']:.2g} ({test.name}{', shorter over longer' * (test.name == 'survival')}; {pvalue})."
    )
