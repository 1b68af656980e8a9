import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scimmuno._data.accessors import Data, to_list
from scimmuno._design.overall import OVERALL
from scimmuno._docs import inject_docs
from scimmuno._results.storage import load_result
from scimmuno._results.topics import TopicSelection, select_topic_rows
from scimmuno._validation import check_number
from scimmuno.pl._common.heatmap import draw_colorbar, draw_heatmap
from scimmuno.pl._common.style import TEXT_COLOR, escape_text

_MIN_BLOCK_ROWS = 5
"""A lower block has no room for the label of its color bar."""


@inject_docs
def topic_association(
    mdata: Data, *, topics: TopicSelection = None, n_topics: int = 40, fdr: float = 0.1, key: str = "topic_association"
) -> Figure:
    """Plot heatmaps of topics by cell type and by trait. A dot marks a q-value up to ``fdr``; gray is untested.

    An overall test comes before its contrasts, and shows the F statistic.

    Parameters
    ----------
    mdata
        An AnnData or MuData with a result of :func:`scimmuno.tl.topic_association`.
    topics
        The topic indices. Default: the ``n_topics`` most associated with a trait, or without traits with a cell type.
    n_topics
        The number of topics to plot by default.
    fdr
        The false discovery rate.
    {key}
    """
    check_number("n_topics", n_topics, 1, integer=True)
    result = load_result(mdata, key, "topic_association")
    traits = result.get("table")
    types = result.get("cell_types")
    ranked = result["cell_types"].sort_values("effect", ascending=False) if traits is None else traits
    select_topic_rows(traits if types is None else types, topics)
    plotted_topics = list(ranked["topic"].unique()[:n_topics]) if topics is None else to_list(topics)
    blocks = []
    groups = [] if types is None else list(types["group"].cat.categories)
    if types is not None:
        if topics is None:
            top_group = types.sort_values("share").drop_duplicates("topic", keep="last").set_index("topic")["group"]
            plotted_topics.sort(key=lambda topic: groups.index(top_group[topic]))
        blocks.append((f"Share in each {result['params']['groupby']}", types, "group", groups))
    if traits is not None:
        title = [
            comparison if trait in comparison else f"{trait}: {comparison}"
            for trait, comparison in zip(traits["trait"], traits["comparison"], strict=True)
        ]
        is_contrast = traits.get("contrast", traits["comparison"]) != OVERALL
        traits = traits.assign(title=title, is_contrast=is_contrast).sort_values(["trait", "is_contrast", "comparison"])
        for _, rows in traits.groupby("is_contrast") if types is None else ():
            blocks.append(("All cells", rows, "title", list(rows["title"].unique())))
        for name, rows in traits.groupby("title", sort=False) if types is not None else ():
            blocks.append((name, rows, "group", [group for group in groups if group in set(rows["group"])]))

    heights = [0.75 + 0.19 * max(len(rows), _MIN_BLOCK_ROWS) for *_, rows in blocks]
    size = (4 + 0.21 * len(plotted_topics), sum(heights) + 0.4)
    figure, axes = plt.subplots(len(blocks), figsize=size, height_ratios=heights, layout="constrained", squeeze=False)
    for ax, (name, table, column, rows) in zip(axes[:, 0], blocks, strict=True):
        _draw_block(ax, table, column, rows, plotted_topics, fdr, is_trait=table is not types)
        ax.set_title(escape_text(name), fontsize=10, loc="left")
    axes[-1, 0].set_xlabel(f"Topic (\N{BULLET} q \N{LESS-THAN OR EQUAL TO} {fdr:g} among subjects)")
    return figure


def _draw_block(
    ax: Axes, table: pd.DataFrame, column: str, rows: list[str], topics: list[int], fdr: float, *, is_trait: bool
) -> None:
    entries = (
        table.astype({column: str}).set_index([column, "topic"]).reindex(pd.MultiIndex.from_product([rows, topics]))
    )
    is_overall = is_trait and not table["is_contrast"].any()
    name, label = ("f", "F statistic") if is_overall else ("share", "Mean share, %")
    if is_trait and not is_overall:
        positive_labels = table["label"][table["effect"] > 0].unique()
        name = "effect"
        label = f"Change, % points; red is {positive_labels[0] if len(positive_labels) == 1 else 'more in the first'}"
    values, qvalues = (entries[key].to_numpy(float).reshape(len(rows), -1) for key in (name, "qvalue"))
    values = values if is_overall else 100 * values
    limit = np.abs(np.nan_to_num(values)).max() or 1
    draw_colorbar(draw_heatmap(ax, values, rows, topics, limit=limit, signed=name == "effect"), ax, label)
    y, x = np.nonzero(qvalues <= fdr)
    ax.scatter(x, y, s=14, color=TEXT_COLOR, edgecolors="white", linewidths=0.5)
