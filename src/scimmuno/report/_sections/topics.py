"""The topics of `tl.moetm`, their association with the condition, and their gene sets."""

import pandas as pd

from scimmuno import get, pl
from scimmuno._data.symbols import name_by_symbol
from scimmuno._design.overall import OVERALL, split_overall
from scimmuno._results.topics import find_topic_key
from scimmuno._text import format_count, join_names
from scimmuno.report._context import ReportContext, get_population_noun
from scimmuno.report._html.document import Section
from scimmuno.report._html.formatting import describe_adjustment, format_fdr

from .design_text import describe_design, format_hazard_ratio

_MAX_NAMED_DIFFERENCES = 5
_FEATURES_PER_MODALITY = 3


def fill_section(context: ReportContext, section: Section) -> None:
    """Describe the topics, and each result that was computed from them."""
    data = context.data
    groupby = context.groupby
    key = find_topic_key(data)
    if key is None:
        return
    topics = get.topics(data, groupby=groupby, key=key)
    features = get.topic_features(data, key=key)
    used_count = (topics["status"] == "used").sum()
    section.exports = {"topics.csv": topics.reset_index(), "topic_features.csv": features}
    section.summary = f"The cells use {format_count(used_count, 'distinct topic')}."
    section.findings.append(
        f"The cells use {used_count} distinct topics, out of {len(topics)} fitted. A topic is a set of features that "
        "rise together, and each cell is a mixture of topics."
    )
    caption = "Each column is a cell, and each row a topic."
    section.add_figure("The topics of the cells", lambda: pl.topics(data, groupby=groupby, key=key), caption)
    title = f"The top features of each {context.population_noun}'s largest topic"
    section.add_figure(title, lambda: pl.topic_features(data, groupby=groupby, n_features=4, key=key))
    if context.results.get("topic_association", {}).get("params", {}).get("key") == key:
        _add_association(context, name_by_symbol(features), section)
    if context.results.get("topic_enrichment", {}).get("params", {}).get("key") == key:
        _add_enrichment(context, section)
    caption = "The curves show how much better than their batch's mean the topics predict cells."
    section.add_figure("Training", lambda: pl.moetm_training(data, key=key), caption)


def _add_association(context: ReportContext, features: pd.DataFrame, section: Section) -> None:
    result = context.results["topic_association"]
    table = result["table"]
    if table.empty:
        return
    groupby = result["params"].get("groupby")
    noun = "population" if groupby is None else get_population_noun(context.data, groupby)
    section.exports["topic_association.csv"] = table
    significant = table[table["qvalue"] <= context.fdr]
    topic_count = significant["topic"].nunique()
    conclusion = f"{topic_count or 'none'} of them {'differs' if topic_count < 2 else 'differ'} within {noun}s"
    has_overall = table["trait"].isin(split_overall(table)[0]["trait"])
    titles = table["comparison"].astype(str).mask(has_overall, "any effect of " + table["trait"].astype(str))
    comparisons = join_names(titles.unique())
    section.summary = context.label_summary(f"{section.summary.removesuffix('.')}, and {conclusion}.", comparisons)
    ending = ":" if topic_count else "."
    if len(significant) > _MAX_NAMED_DIFFERENCES:
        ending = f"; these {_MAX_NAMED_DIFFERENCES} differences are the clearest:"
    section.findings.append(f"At {format_fdr(context.fdr)}, {conclusion}{ending}")
    for _, row in significant.head(_MAX_NAMED_DIFFERENCES).iterrows():
        top_features = features[(features["topic"] == row["topic"]) & (features["rank"] <= _FEATURES_PER_MODALITY)]
        by_modality = top_features.groupby("modality", sort=False)
        names = "; ".join(f"{modality}: {', '.join(rows['feature'])}" for modality, rows in by_modality)
        conclusion = f": {row['label']}" if row.get("contrast") == OVERALL else f" is {row['label']}"
        is_pair = has_overall[row.name] and row["contrast"] != OVERALL
        test = f"{row['comparison']}; " * int(is_pair) + f"{format_hazard_ratio(row)}q = {row['qvalue']:.2g}"
        section.details.append(f"{row['group']}: topic {row['topic']} ({names}){conclusion} ({test}).")
    section.add_figure(
        "Where the topics are, and how they differ",
        lambda: pl.topic_association(context.data, fdr=context.fdr, key=context.keys["topic_association"]),
    )
    grouping = "" if groupby is None else f" and “{groupby}”"
    section.methods.append(
        f"Topic proportions were averaged by sample{grouping}, and tested for {comparisons}, "
        f"{describe_adjustment(result['params'])}. "
        f"{describe_design(result['params'], table, f'all {noun}s and topics')}"
    )


def _add_enrichment(context: ReportContext, section: Section) -> None:
    key = context.keys["topic_enrichment"]
    section.exports["topic_enrichment.csv"] = context.results["topic_enrichment"]["table"]
    section.add_figure(
        f"Gene sets in each {context.population_noun}'s largest topic",
        lambda: pl.topic_enrichment(context.data, groupby=context.groupby, fdr=context.fdr, key=key),
        "These describe the topics, and do not test subjects.",
    )
    section.methods.append("Gene sets were tested by preranked GSEA, with genes weighted by the rank of their loading.")
