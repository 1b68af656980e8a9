import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from scimmuno._data.accessors import Data
from scimmuno._data.symbols import add_symbol_column, name_by_symbol
from scimmuno._docs import inject_docs
from scimmuno._errors import InvalidInputError
from scimmuno._results.storage import load_result
from scimmuno._validation import check_number
from scimmuno.pl._common.style import (
    NEUTRAL_COLOR,
    PALETTE,
    TEXT_COLOR,
    create_panels,
    draw_legend,
    draw_message,
    draw_side_legend,
    escape_text,
    get_class_colors,
    prepare_axes,
)

_UNSELECTED_ALPHA = 0.35
_STATISTICS = {
    "coefficient": "Lasso coefficient, per SD",
    "permutation": "Permutation importance",
    "gini": "Decrease in impurity",
    "fisher": "Fisher score",
    "frequency": "Share of folds that chose it",
}


@inject_docs
def biomarkers(adata: Data, *, n_features: int = 12, key: str = "biomarkers") -> Figure:
    """Plot the top biomarkers: their importances and selection frequencies, or their effects; and their q-values.

    For survival, it shows hazard ratios. Features that were not selected are translucent.

    Parameters
    ----------
    adata
        An AnnData or MuData with a result of :func:`scimmuno.tl.biomarkers`.
    n_features
        The number of features to plot.
    {key}
    """
    check_number("n_features", n_features, 1, integer=True)
    result = load_result(adata, key, "biomarkers")
    table = name_by_symbol(add_symbol_column(adata, result["table"].head(n_features)))
    names = (*_STATISTICS, "hazard_ratio" if "hazard_ratio" in table else "effect", "qvalue")
    columns = [name for name in names if name in table and table[name].notna().any()]
    figure, axes = create_panels(
        len(columns) * (len(table) > 0), (2.3, 1.5 + 0.25 * len(table)), ax=None, empty="Nothing varies"
    )
    if not axes:
        return figure
    figure.set_figwidth(figure.get_figwidth() + 2.2)
    labels = table["label"] if "label" in table else pd.Series("", table.index, "category")
    class_colors = get_class_colors(adata, result["params"]["target"], list(result["classes"]) or ["falls", "rises"])
    entries = dict(zip(labels.cat.categories, class_colors.values(), strict=False)) if "label" in table else {}
    y = np.arange(len(table))
    colors = [entries.get(label, TEXT_COLOR) for label in labels]
    for ax, column in zip(axes, columns, strict=True):
        if column == "hazard_ratio":
            _draw_hazard_ratios(ax, table, colors)
        else:
            values = -np.log10(table[column]) if column == "qvalue" else table[column]
            for bar, is_selected in zip(ax.barh(y, values, color=colors, height=0.7), table["chosen"], strict=True):
                bar.set_alpha(1 if is_selected else _UNSELECTED_ALPHA)
            ax.axvline(0, color=TEXT_COLOR, linewidth=0.8)
            ax.set_xlabel(_STATISTICS.get(column, ""), fontsize=9)
        ax.set_yticks(
            y, [escape_text(name) for name in table["feature"]] if ax is axes[0] else [""] * len(y), fontsize=9
        )
        ax.set_ylim(len(y) - 0.4, -0.6)
        if column == "frequency":
            ax.set_xlim(0, 1)
        elif column == "effect":
            ax.hlines(y, table["ci_low"], table["ci_high"], color=TEXT_COLOR, linewidth=1)
            ax.set_xlabel("Effect in its own units,\nwith its 95% interval", fontsize=9)
        elif column == "qvalue":
            ax.axvline(-np.log10(max(result["params"]["fdr"], 1e-300)), color=TEXT_COLOR, linestyle="--", linewidth=0.8)
            ax.set_xlabel("\N{MINUS SIGN}log10 q-value on its own\n(dashed: the FDR)", fontsize=9)
    draw_legend(
        figure, entries | {"pale: not chosen": NEUTRAL_COLOR}, loc="outside upper right", ncols=min(len(entries) + 1, 4)
    )
    return figure


def _draw_hazard_ratios(ax: Axes, table: pd.DataFrame, colors: list[str]) -> None:
    y = np.arange(len(table))
    shades = to_rgba_array(colors, np.where(table["chosen"], 1, _UNSELECTED_ALPHA))
    ax.axvline(1, color=TEXT_COLOR, linewidth=0.8)
    ax.hlines(y, table["hazard_ci_low"], table["hazard_ci_high"], colors=shades.tolist(), linewidth=1.3)
    ax.scatter(table["hazard_ratio"], y, c=shades, s=24, linewidths=0, zorder=3)
    ax.set_xscale("log", base=2)
    if np.ptp(np.log2(ax.get_xlim())) < 2:  # too few powers of 2 are in range
        ax.xaxis.set_major_locator(MaxNLocator(4))
    ax.xaxis.set(major_formatter="{x:.3g}", minor_formatter=NullFormatter())
    ax.set_xlabel("Hazard ratio per SD,\nwith its 95% interval", fontsize=9)


@inject_docs
def lasso_path(adata: Data, *, n_features: int = 7, key: str = "biomarkers", ax: Axes | None = None) -> Axes:
    """Plot the lasso regularization path: each coefficient against the penalty.

    Parameters
    ----------
    adata
        An AnnData or MuData with a result of :func:`scimmuno.tl.biomarkers` with ``method="lasso"``.
    n_features
        The number of features to label, in the order in which they enter the model.
    {key}
    {ax}
    """
    check_number("n_features", n_features, 1, len(PALETTE), integer=True)
    result = load_result(adata, key, "biomarkers")
    if "path" not in result:
        raise InvalidInputError(
            f"The result {key!r} has no regularization path.", "Run `tl.biomarkers` with `method='lasso'`."
        )
    path = result["path"]
    ax = prepare_axes(ax, (7, 4))
    slopes = path["coefficients"]
    if not slopes.size:
        draw_message(ax, "No feature enters the model")
        return ax
    labeled_columns = np.lexsort((-np.abs(slopes).sum(axis=0), (slopes != 0).argmax(axis=0)))[:n_features]
    colors = dict(zip(labeled_columns, PALETTE, strict=False))
    for column, trace in enumerate(slopes.T):
        is_labeled = column in colors
        ax.plot(
            path["penalties"],
            trace,
            color=colors.get(column, NEUTRAL_COLOR),
            linewidth=0.8 + is_labeled,
            zorder=1 + is_labeled,
        )
    ax.axvline(path["chosen_penalty"], color=TEXT_COLOR, linestyle="--", linewidth=0.8)
    ax.annotate(
        "chosen by the folds",
        (path["chosen_penalty"], 1.01),
        xycoords=ax.get_xaxis_transform(),
        ha="center",
        fontsize=8,
    )
    ax.set(xscale="log", xlabel="Penalty", ylabel="Coefficient, per SD")
    ax.invert_xaxis()
    ax.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter=NullFormatter())
    entries = {path["features"][column]: color for column, color in colors.items()}
    draw_side_legend(ax, entries, "In order of entry")
    return ax
