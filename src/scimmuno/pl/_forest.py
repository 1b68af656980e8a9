from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from scimmuno._data.accessors import Data, select_labels
from scimmuno._data.records import get_records
from scimmuno._data.symbols import name_by_symbol
from scimmuno._design.overall import split_overall
from scimmuno._design.survival import HAZARD_COLUMNS
from scimmuno._docs import inject_docs
from scimmuno._errors import InvalidInputError
from scimmuno._results.storage import load_result
from scimmuno._validation import check_number

from ._common.intervals import draw_intervals
from ._common.style import create_panels, escape_text, estimate_label_width

_MAX_CONTRASTS = 6
_MAX_NAME_LENGTH = 60
_TOOLS = {
    "differential_abundance": ("group", "log2 fold change"),
    "differential_state": ("feature", "effect"),
    "differential_pathways": ("gene_set", "difference in score"),
    "topic_association": ("topic", "difference in proportion"),
}
"""For each tool, the column that names what a row tests, and the unit of its effect if there is no column ``unit``."""


def _load_table(data: Data, key: str) -> tuple[pd.DataFrame, Mapping[str, Any]]:
    """Return the tested rows of a result, with the text columns ``item``, ``unit`` and ``contrast``, and the result."""
    tool = get_records(data).get(key, {}).get("tool", key)
    result = load_result(data, key, tool if tool in _TOOLS else "differential_abundance")
    if "table" not in result:
        raise InvalidInputError(f"The result {key!r} tests no trait.", "Pass `traits` to `tl.topic_association`.")
    column, unit = _TOOLS[tool]
    table = name_by_symbol(result["table"]).dropna(subset="pvalue")
    table = table.assign(
        item=table[column].astype(str),
        unit=table.get("unit", unit),
        contrast=table.get("contrast", table.get("comparison", result.get("wording", {}).get("title"))),
    )
    return table, result


def _name_rows(table: pd.DataFrame, result: Mapping[str, Any]) -> pd.Series:
    """Return each row's name: what it tests, and in which group of cells."""
    names = table["item"].where(table["item"].str.len() <= _MAX_NAME_LENGTH, table["item"].str[:_MAX_NAME_LENGTH] + "…")
    names = "topic " + names if "topic" in table else names
    has_groups = "groupby" in result["params"] and "counts" not in result
    return names + " in " + table["group"].astype(str) if has_groups else names


def _describe_axis(rows: pd.DataFrame, result: Mapping[str, Any], title: str) -> str:
    if HAZARD_COLUMNS[0] in rows and rows[HAZARD_COLUMNS[0]].notna().any():
        return "hazard ratio per SD (above 1: more with shorter survival)"
    unit = " or ".join(rows["unit"].dropna().unique())
    contrasts = result.get("contrasts", pd.DataFrame())
    return f"{unit}, {contrasts.loc[title, 'ratio']}" if title in contrasts.index else unit


def _draw_panel(ax: Axes, rows: pd.DataFrame, names: list[str], fdr: float) -> None:
    """Draw the hazard ratios of ``rows`` if they have any, else their effects, and print the numbers beside them."""
    has_hazards = HAZARD_COLUMNS[0] in rows and rows[HAZARD_COLUMNS[0]].notna().any()
    values = rows[[*(HAZARD_COLUMNS if has_hazards else ("effect", "ci_low", "ci_high")), "qvalue"]]
    if has_hazards:
        ax.set_xscale("log")
    draw_intervals(ax, names, values, fdr, null_value=float(has_hazards))
    if has_hazards:
        decades = np.ptp(np.log10(ax.get_xlim()))
        steps = (1, 1.2, 1.5, 2, 3, 5, 7, 8.5) if decades < 0.6 else (1, 2, 5) if decades < 2.5 else (1,)
        ax.xaxis.set(major_locator=LogLocator(subs=steps), minor_locator=NullLocator())
        ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    number_format = ".2f" if np.nan_to_num(values.iloc[:, 0].abs().max()) >= 0.2 else ".3f"
    texts = [
        "not tested"
        if np.isnan(estimate)
        else f"{estimate:{number_format}} ({low:{number_format}} to {high:{number_format}}), q = {qvalue:.2g}"
        for estimate, low, high, qvalue in values.to_numpy(float)
    ]
    numbers = ax.secondary_yaxis("right")
    numbers.set_yticks(range(len(texts)), [text.replace("-", "\N{MINUS SIGN}") for text in texts], fontsize=8)
    numbers.tick_params(length=0)
    numbers.spines[:].set_visible(False)


@inject_docs
def forest(
    adata: Data,
    *,
    key: str = "differential_abundance",
    groups: str | Iterable[str] | None = None,
    features: Any = None,
    contrasts: str | Iterable[str] | None = None,
    n_rows: int = 20,
    fdr: float = 0.1,
    ax: Axes | None = None,
) -> Figure:
    """Plot effects, or for survival hazard ratios, with 95% confidence intervals. Gray ones are not significant.

    Parameters
    ----------
    adata
        An AnnData or MuData with the result of a test.
    key
        The key in ``uns`` of a result of :func:`scimmuno.tl.differential_abundance`,
        :func:`scimmuno.tl.differential_state`, :func:`scimmuno.tl.differential_pathways` or
        :func:`scimmuno.tl.topic_association`.
    groups
        The cell types or other populations to plot. Default: all.
    features
        The features, gene sets or topics to plot. Default: all.
    contrasts
        The values of the table's ``contrast`` to plot, one panel each. Default: the first 6.
    n_rows
        The number of rows, most significant first, by the overall test if there is one.
    fdr
        The q-value up to which a row is colored.
    ax
        The axes to draw on, if there is a single contrast.
    """
    check_number("fdr", fdr, 0, 1)
    check_number("n_rows", n_rows, 1, integer=True)
    table, result = _load_table(adata, key)
    for column, requested in (("group", groups), ("item", features)):
        if requested is not None:
            description = "tested groups" if column == "group" else "tested features"
            table = table[table[column].isin(select_labels(requested, table[column].unique(), description))]
    keys = ["group", "item", "unit"]
    plotted_rows = table.drop_duplicates(keys).head(n_rows)
    names = list(_name_rows(plotted_rows, result))
    effects = split_overall(table)[1]
    panel_keys = ["trait", "contrast"] if "trait" in effects else ["contrast"]
    titles = select_labels(contrasts, effects["contrast"].sort_values().unique(), "contrast")
    panels = list(effects[effects["contrast"].isin(titles)].groupby(panel_keys, observed=True))
    panels = panels[:_MAX_CONTRASTS] if contrasts is None else panels
    size = (5.2 + estimate_label_width(names), 1.4 + 0.22 * len(names))
    figure, axes = create_panels(len(panels), size, ax=ax, empty="Nothing was tested", max_columns=2)
    for (_, contrast_rows), panel in zip(panels, axes, strict=True):
        rows = plotted_rows[keys].merge(contrast_rows.drop_duplicates(keys), on=keys, how="left")
        _draw_panel(panel, rows, names, fdr)
        panel.set_title(
            escape_text(contrast_rows.get("comparison", contrast_rows["contrast"]).iloc[0], 44), fontsize=10
        )
        panel.set_xlabel(escape_text(_describe_axis(rows, result, contrast_rows["contrast"].iloc[0]), 40))
    return figure
