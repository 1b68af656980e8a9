"""Gene sets within cell types: the result of `tl.differential_pathways`."""

import pandas as pd

from scimmuno import pl
from scimmuno._text import format_count, join_names
from scimmuno.report._context import ReportContext, get_population_noun
from scimmuno.report._html.document import Section
from scimmuno.report._html.formatting import describe_adjustment, format_fdr

from .design_text import describe_design, format_hazard_ratio, select_screening_rows

_MAX_NAMED_GENES = 5
_MAX_NAMED_POPULATIONS = 8
_MAX_TABLE_ROWS = 40
_HEADERS = {
    "gene_set": "Gene set",
    "contrast": "Contrast",
    "label": "Direction",
    "effect": "Effect in SD",
    "qvalue": "q",
    "leading_genes": "Leading genes",
}


def fill_section(context: ReportContext, section: Section) -> None:
    """Name the leading gene set of each population, and the genes that drive it."""
    key = context.keys["differential_pathways"]
    result = context.results["differential_pathways"]
    params = result["params"]
    table = result["table"]
    noun = get_population_noun(context.data, params["groupby"]) if "groupby" in params else "population"
    if table.empty:
        return section.skip(f"No {noun} had enough subjects, and enough genes of a set, for a test.")
    section.exports = {"differential_pathways.csv": table}
    significant = select_screening_rows(table).loc[lambda rows: rows["qvalue"] <= context.fdr]
    scope = f"of the {table['gene_set'].nunique():,} gene sets that could be tested"
    if significant.empty:
        section.summary = "No gene set was found to differ."
        section.findings.append(f"At {format_fdr(context.fdr)}, none {scope} differs within any {noun}.")
    else:
        top = significant.iloc[0]
        set_count = significant["gene_set"].nunique()
        section.summary = (
            f"{format_count(set_count, 'gene set')} differ{'s' * (set_count == 1)}, most clearly {top['gene_set']} in "
            f"{top['group']} ({top['label']})."
        )
        section.findings.append(
            f"At {format_fdr(context.fdr)}, {set_count:,} {scope} differ{'s' * (set_count == 1)}. The clearest of each "
            f"{noun}:"
        )
        leading_rows = significant.drop_duplicates("group").head(_MAX_NAMED_POPULATIONS)
        section.details += [_describe_set(row) for _, row in leading_rows.iterrows()]
        section.warnings.append("Sets that share genes are one finding, whatever their names. Read the leading genes.")
    section.summary = context.label_summary(section.summary, result["wording"]["title"])
    section.add_figure(
        f"The leading gene sets of each {noun}",
        lambda: pl.differential_pathways(context.data, fdr=context.fdr, key=key),
        "Outlined dots are significant.",
    )
    if len(significant):
        section.add_figure(
            "The genes that drive the clearest result",
            lambda: pl.leading_genes(context.data, group=top["group"], gene_set=top["gene_set"], key=key),
            "Each column is a sample, before any adjustment.",
        )
    headers = {"group": noun.capitalize()} | _HEADERS
    section.add_table(
        table.sort_values("qvalue", kind="stable").head(_MAX_TABLE_ROWS)[list(headers)].rename(columns=headers),
        "The most significant gene sets.",
        {"Effect in SD": "+.2f", "q": ".2g"},
        is_collapsed=True,
    )
    section.methods.append(
        f"Each set with {params['min_size']} to {params['max_size']} expressed genes was scored as the mean of its "
        f"standardized pseudobulk values, and the score was tested {describe_adjustment(params)} (Wu et al., "
        "Bioinformatics 2010). A set's p-value is the larger of that and of its comparison with random sets of genes. "
        + describe_design(params, table, f"all {noun}s and sets")
    )


def _describe_set(row: pd.Series) -> str:
    genes = join_names(row["leading_genes"].split(", ")[:_MAX_NAMED_GENES])
    evidence = f"{format_hazard_ratio(row)}q = {row['qvalue']:.2g}"
    return f"{row['group']}: {row['gene_set']}, {row['label']} ({evidence}), led by {genes}."
