from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike, NDArray

from scimmuno._data.accessors import Data, select_labels
from scimmuno._design.overall import split_overall
from scimmuno._docs import inject_docs
from scimmuno._results.storage import load_result
from scimmuno._validation import check_number
from scimmuno.pl._common.heatmap import DIVERGING_COLORMAP, label_grid
from scimmuno.pl._common.style import TEXT_COLOR, draw_message, escape_text, estimate_label_width, prepare_axes

from .result_rows import list_effect_labels, select_contrast_rows, select_tested_groups

_MAX_NAME_LENGTH = 60
_LEGEND_QVALUES = (0.1, 0.01, 0.0001)


def _compute_areas(qvalues: ArrayLike) -> NDArray[np.float64]:
    return 10 + 35 * -np.log10(np.clip(qvalues, _LEGEND_QVALUES[-1], 1))


def _shorten_name(name: str) -> str:
    return name if len(name) <= _MAX_NAME_LENGTH else name[: _MAX_NAME_LENGTH - 1] + "\N{HORIZONTAL ELLIPSIS}"


@inject_docs
def differential_pathways(
    adata: Data,
    *,
    groups: str | Iterable[str] | None = None,
    gene_sets: str | Iterable[str] | None = None,
    contrast: str | None = None,
    n_sets: int = 15,
    fdr: float = 0.1,
    key: str = "differential_pathways",
    ax: Axes | None = None,
) -> Axes:
    """Draw a dot plot of gene sets by cell type. The color is the effect, and the area grows with its significance.

    Significant dots are outlined. A set that a cell type does not express has no dot.

    Parameters
    ----------
    adata
        An AnnData or MuData with a result of :func:`scimmuno.tl.differential_pathways`.
    groups
        The cell types to plot. Default: all that were tested.
    gene_sets, n_sets
        The sets to plot. Default: the ``n_sets`` most significant, taking the cell types in turn.
    contrast
        A value of the table's ``contrast``. Default: the one with the most significant result.
    fdr
        The largest q-value at which a dot is outlined.
    {key}
    {ax}
    """
    check_number("n_sets", n_sets, 1, integer=True)
    result = load_result(adata, key, "differential_pathways")
    names = select_tested_groups(result, groups)
    table = split_overall(result["table"][result["table"]["group"].isin(names)])[1]
    if table.empty:
        draw_message(ax := prepare_axes(ax, (4, 2)), "No gene set could be tested")
        return ax
    effect_labels = list_effect_labels(result)
    title = select_labels(contrast or str(table["contrast"].iloc[0]), list(effect_labels), "contrast")[0]
    table = select_contrast_rows(table, title)
    if gene_sets is None:
        ranked = table.assign(is_null=table["qvalue"] > fdr, rank=table.groupby("group", observed=True).cumcount())
        gene_sets = list(ranked.sort_values(["is_null", "rank"], kind="stable")["gene_set"].unique()[:n_sets])
    sets = pd.Index(select_labels(gene_sets, result["table"]["gene_set"].unique(), "tested gene sets"))
    table = table[table["gene_set"].isin(sets)]
    row_labels = [_shorten_name(name) for name in sets]
    width = 2 + estimate_label_width(row_labels) + 0.32 * len(names)
    ax = prepare_axes(ax, (width, max(0.24 * len(sets), 2.8) + 0.6 + estimate_label_width(names)))
    limit = table["effect"].abs().max()
    dots = ax.scatter(
        pd.Index(names).get_indexer(table["group"]),
        sets.get_indexer(table["gene_set"]),
        s=_compute_areas(table["qvalue"]),
        c=table["effect"],
        cmap=DIVERGING_COLORMAP,
        norm=Normalize(-limit, limit),
        edgecolors=[TEXT_COLOR if qvalue <= fdr else "none" for qvalue in table["qvalue"]],
        linewidths=0.8,
    )
    label_grid(ax, row_labels, names)
    ax.set(xlim=(-0.6, len(names) - 0.4), ylim=(len(sets) - 0.4, -0.6))
    ax.set_title(escape_text(title, 40), fontsize=10)
    _draw_legends(ax, dots, f"Effect in SD (positive: {effect_labels[title]['up']})", fdr)
    return ax


def _draw_legends(ax: Axes, dots: ScalarMappable, effect_label: str, fdr: float) -> None:
    bar = ax.figure.colorbar(dots, ax=ax, shrink=0.4, aspect=10, anchor=(0, 1), pad=0.04)
    bar.set_label(escape_text(effect_label, 22), fontsize=8)
    bar.ax.tick_params(labelsize=8)
    style: dict = {"marker": "o", "linestyle": "", "markerfacecolor": "#cccccc", "markeredgecolor": TEXT_COLOR}
    handles = [
        Line2D(
            [], [], markersize=float(np.sqrt(_compute_areas(qvalue))), markeredgewidth=0.8 * (qvalue <= fdr), **style
        )
        for qvalue in (0.5, *_LEGEND_QVALUES)
    ]
    labels = [f"q = {qvalue:g}" for qvalue in (0.5, *_LEGEND_QVALUES[:-1])] + [f"q ≤ {_LEGEND_QVALUES[-1]:g}"]
    bar.ax.legend(
        handles, labels, frameon=False, fontsize=8, labelspacing=1, loc="upper left", bbox_to_anchor=(-1, -0.15)
    )
