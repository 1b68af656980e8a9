from collections.abc import Iterable
from itertools import product

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scimmuno._data.accessors import Data, select_labels, to_list
from scimmuno._data.symbols import name_by_symbol
from scimmuno._design.overall import split_overall
from scimmuno._docs import inject_docs
from scimmuno._results.storage import load_result

from ._common.intervals import append_qvalues, draw_intervals
from ._common.style import (
    create_panels,
    draw_message,
    escape_text,
    estimate_label_width,
)
from ._expression.result_rows import list_effect_labels, select_tested_groups

_MAX_CONTRASTS = 6


@inject_docs
def differential_state(
    adata: Data,
    *,
    groups: str | Iterable[str] | None = None,
    features: str | Iterable[str] | None = None,
    contrasts: str | Iterable[str] | None = None,
    n_features: int = 8,
    fdr: float = 0.1,
    key: str = "differential_state",
    ax: Axes | None = None,
) -> Figure:
    """Plot each group's differential expression effects with 95% confidence intervals. Gray ones are not significant.

    Parameters
    ----------
    adata
        An AnnData or MuData with a result of :func:`scimmuno.tl.differential_state`.
    groups
        The groups to plot, one panel each. Default: all that were tested.
    features
        The features to plot, in this order, where a group tested them.
    contrasts
        After an overall test, the values of the table's ``contrast`` to plot. Default: the first 6. Each group then has
        a panel for each, with its features in the order of the overall test, followed by their overall q-values.
    n_features
        Without ``features``, the number of most significant features to plot.
    fdr
        The largest q-value at which a feature is colored and counted.
    {key}
    ax
        The axes to draw on, if there is a single group.
    """
    result = load_result(adata, key, "differential_state")
    table = result["table"]
    if features is None or not set(to_list(features)) <= set(table["feature"]):
        table = name_by_symbol(table)
    names = select_tested_groups(result, groups)
    overall, effects = split_overall(table)
    ranked = overall if len(overall) else effects
    directions = {title: labels["up"] for title, labels in list_effect_labels(result).items()}
    titles = select_labels(contrasts, directions.keys(), "contrast")[: _MAX_CONTRASTS if contrasts is None else None]
    plotted_rows = ranked.groupby("group", observed=True).head(n_features)
    if features is not None:
        requested = pd.Index(select_labels(features, ranked["feature"].unique(), "tested features"))
        plotted_rows = ranked[ranked["feature"].isin(requested)].sort_values(
            "feature", key=requested.get_indexer, kind="stable"
        )
        n_features = len(requested)
    width = 2.3 + estimate_label_width(name_by_symbol(plotted_rows)["feature"]) + 0.7 * (len(overall) > 0)
    panels = list(product(names, titles))
    figure, axes = create_panels(
        len(panels),
        (width, 1.5 + 0.2 * n_features),
        ax=ax,
        empty="No group had enough subjects",
        max_columns=len(titles) if len(titles) > 1 else 4,
    )
    for (name, title), panel in zip(panels, axes, strict=True):
        group_rows = effects[(effects["group"] == name) & (effects.get("contrast", title) == title)]
        count_text = f"{(group_rows['qvalue'] <= fdr).sum():,} of {len(group_rows):,} at FDR {fdr:g}"
        lines = [name, *[title] * (len(overall) > 0), count_text]
        panel.set_title("\n".join(escape_text(line, 30) for line in lines), fontsize=10)
        panel_rows = plotted_rows[plotted_rows["group"] == name]
        _draw_features(panel, panel_rows, group_rows if len(overall) else None, directions[title], fdr)
    return figure


def _draw_features(ax: Axes, rows: pd.DataFrame, effects: pd.DataFrame | None, direction: str, fdr: float) -> None:
    """Draw the features of ``rows``. If these are overall tests, ``effects`` has the rows of one contrast."""
    if rows.empty:
        draw_message(ax, "None of these features was tested here")
        return
    labels = list(name_by_symbol(rows)["feature"])
    unit = " or ".join(rows["unit"].unique())
    if effects is not None:
        labels = append_qvalues(labels, dict(zip(labels, rows["qvalue"], strict=True)))
        keys = ["feature", "unit"]
        rows = rows[keys].merge(effects.drop_duplicates(keys), on=keys, how="left")
    draw_intervals(ax, labels, rows[["effect", "ci_low", "ci_high", "qvalue"]], fdr)
    ax.set_xlabel(escape_text(f"{unit} (positive: {direction})", 28), fontsize=9)
