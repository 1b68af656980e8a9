from typing import Any, Literal

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba_array
from matplotlib.figure import Figure

from scimmuno._data.accessors import Data
from scimmuno._data.records import RECORD_KEY
from scimmuno._docs import inject_docs
from scimmuno._errors import InvalidInputError, format_suggestions
from scimmuno._results.storage import load_result
from scimmuno.pl._common.embedding import find_basis, label_groups, prepare_embedding_axes
from scimmuno.pl._common.style import (
    NEUTRAL_COLOR,
    draw_legend,
    escape_text,
    format_pvalue,
    get_category_colors,
    get_class_colors,
)

from .daseq_colors import get_call_colors

_PANELS = ("measure", "call", "region")
_MAX_LEGEND_REGIONS = 8
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
_LEGEND_BELOW_AXES: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.05)}


@inject_docs
def daseq(adata: Data, *, basis: str | None = None, key: str = "daseq") -> Figure:
    """Plot the DA measure, the calls and the regions side by side on an embedding.

    Parameters
    ----------
    adata
        An AnnData or MuData with a result of :func:`scimmuno.tl.daseq`.
    basis
        A key of ``obsm``, with or without ``X_``. Default: UMAP, else t-SNE, else the PCA.
    {key}
    """
    load_result(adata, key, "daseq")
    basis = find_basis(adata, basis, adata.uns[key]["params"].get("use_rep"))
    figure, axes = plt.subplots(1, len(_PANELS), figsize=(12, 5.4), layout="constrained")
    for color, ax in zip(_PANELS, axes, strict=True):
        daseq_embedding(adata, color=color, basis=basis, key=key, ax=ax)  # type: ignore[arg-type]
    return figure


@inject_docs
def daseq_embedding(
    adata: Data,
    *,
    color: Literal["measure", "call", "region"] = "measure",
    basis: str | None = None,
    key: str = "daseq",
    ax: Axes | None = None,
) -> Axes:
    """Plot one panel of :func:`daseq`. Data of more than 100,000 cells are randomly subsampled to that number.

    Parameters
    ----------
    adata, basis, key
        As in :func:`daseq`.
    color
        The result to color the cells by.
    {ax}
    """
    result = load_result(adata, key, "daseq")
    if color not in _PANELS:
        raise InvalidInputError(f"`color={color!r}` is not a DA-seq result.", format_suggestions(color, _PANELS))
    basis = find_basis(adata, basis, adata.uns[key]["params"].get("use_rep"))
    compared_rows = np.flatnonzero(adata.obs[f"{key}_sample"].notna())
    ax, cells, xy, scatter_options = prepare_embedding_axes(adata, basis, ax, (4.6, 5.4), compared_rows)
    values = adata.obs[f"{key}_{color}"].iloc[cells]
    effect_labels = result["wording"]
    colors = get_call_colors(adata, key)

    if color == "measure":
        colormap = LinearSegmentedColormap.from_list("daseq", [colors["down"], "#ececec", colors["up"]])
        collection = ax.scatter(xy[:, 0], xy[:, 1], c=values, cmap=colormap, vmin=-1, vmax=1, **scatter_options)
        colorbar = ax.figure.colorbar(collection, cax=ax.inset_axes((0.2, -0.11, 0.6, 0.03)), orientation="horizontal")
        tick_labels = [
            f"-1\n{escape_text(effect_labels['down'], 20)}",
            "0",
            f"1\n{escape_text(effect_labels['up'], 20)}",
        ]
        colorbar.set_ticks([-1, 0, 1], labels=tick_labels, fontsize=9)
        ax.set_title("DA measure")
    elif color == "call":
        column, entries = _describe_calls(adata, key)
        palette = to_rgba_array([*(entry[1] for entry in entries), colors["none"]])
        ax.scatter(xy[:, 0], xy[:, 1], c=palette[column.cat.codes.to_numpy()[cells]], **scatter_options)
        counts = column.value_counts(sort=False)
        legend = {
            f"{label} ({count:,}{_NO_BREAK_SPACE}cells)": entry_color
            for (label, entry_color), count in zip(entries, counts, strict=False)
        }
        draw_legend(ax, legend, **_LEGEND_BELOW_AXES)
        ax.set_title("Calls, untested" if result["test"] == "none" else f"Calls at FDR {result['params']['fdr']:g}")
    else:
        names = list(values.cat.categories)
        # The groups have the first colors, in the panel of the calls.
        group_count = len(_describe_calls(adata, key)[1]) if "table" in result else 0
        colors = get_category_colors(adata, f"{key}_region", names, group_count)
        codes = values.cat.codes.to_numpy()
        ax.scatter(xy[:, 0], xy[:, 1], c=to_rgba_array([*colors.values(), NEUTRAL_COLOR])[codes], **scatter_options)
        label_groups(ax, xy, codes, names, weight="bold")
        labels = {
            f"{row.Index}: {row.label}, {format_pvalue(row.pvalue).replace(' ', _NO_BREAK_SPACE)}": colors[row.Index]
            for row in result["regions"].itertuples()
            if row.Index in colors
        }
        if labels:
            draw_legend(ax, labels, max_entries=_MAX_LEGEND_REGIONS, **_LEGEND_BELOW_AXES)
        ax.set_title("Regions" if names else "No regions")
    return ax


def _describe_calls(data: Data, key: str) -> tuple[pd.Series, list[tuple[str, str]]]:
    """Return the enriched group of each cell, or else its call, and the label and the color of each category."""
    result = data.uns[key]
    if f"{key}_group" not in result[RECORD_KEY]["obs"]:
        colors = get_call_colors(data, key)
        entries = [(result["wording"][call], colors[call]) for call in ("up", "down")]
        return data.obs[f"{key}_call"].cat.set_categories(["up", "down"]), entries
    column = data.obs[f"{key}_group"]
    colors = get_class_colors(data, result["variables"]["condition"], column.cat.categories)
    return column, [(f"most in {name}", color) for name, color in colors.items()]
