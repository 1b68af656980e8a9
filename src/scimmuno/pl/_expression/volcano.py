from collections.abc import Iterable
from itertools import product

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scimmuno._core.limits import check_size
from scimmuno._data.accessors import Data, select_labels
from scimmuno._data.symbols import name_by_symbol
from scimmuno._docs import inject_docs
from scimmuno._results.storage import load_result
from scimmuno._validation import check_number
from scimmuno.pl._common.style import (
    DOWN_COLOR,
    NEUTRAL_COLOR,
    UP_COLOR,
    create_panels,
    draw_message,
    escape_text,
    label_points,
)

from .result_rows import list_effect_labels, select_contrast_rows, select_tested_groups

_MAX_PANELS = 40


@inject_docs
def volcano(
    adata: Data,
    *,
    groups: str | Iterable[str] | None = None,
    contrasts: str | Iterable[str] | None = None,
    n_labels: int = 8,
    fdr: float = 0.1,
    key: str = "differential_state",
    ax: Axes | None = None,
) -> Figure:
    """Plot each feature's p-value against its effect, with a panel for each cell type and contrast.

    Parameters
    ----------
    adata
        An AnnData or MuData with a result of :func:`scimmuno.tl.differential_state`.
    groups, contrasts
        The values of these columns of its table to plot. Default: all that were tested.
    n_labels
        The number of most significant features to name in each panel.
    fdr
        The largest q-value at which a feature is colored.
    {key}
    ax
        The axes to draw on, if there is a single panel.
    """
    check_number("n_labels", n_labels, 0, integer=True)
    result = load_result(adata, key, "differential_state")
    effect_labels = list_effect_labels(result)
    titles = select_labels(contrasts, list(effect_labels), "contrast")
    panels = list(product(select_tested_groups(result, groups), titles))
    check_size("The plot", len(panels), "panels", _MAX_PANELS, "Select with `groups` or `contrasts`.")
    column_count = len(titles) if 1 < len(titles) <= 6 else 4
    figure, axes = create_panels(
        len(panels), (3.6, 3.4), ax=ax, empty="No group had enough subjects", max_columns=column_count
    )
    point_labels: list[list] = []
    for (group, title), panel in zip(panels, axes, strict=True):
        rows = select_contrast_rows(result["table"][result["table"]["group"] == group], title).dropna(subset="pvalue")
        rows = name_by_symbol(rows).assign(height=-np.log10(rows["pvalue"].clip(lower=1e-300)))
        is_significant = rows["qvalue"] <= fdr
        lines = [
            group,
            *[title] * (len(effect_labels) > 1),
            f"{is_significant.sum():,} of {len(rows):,} at FDR {fdr:g}",
        ]
        panel.set_title("\n".join(escape_text(line, 36) for line in lines), fontsize=10)
        _draw_features(panel, rows, fdr, effect_labels[title]["up"])
        top_rows = rows[is_significant].nlargest(n_labels, "height")
        point_labels.append([((row.effect, row.height), str(row.feature), {}) for row in top_rows.itertuples()])
    figure.draw_without_rendering()
    for panel, labels in zip(axes, point_labels, strict=True):
        label_points(panel, labels, has_layout=True)
    return figure


def _draw_features(ax: Axes, rows: pd.DataFrame, fdr: float, direction: str) -> None:
    if rows.empty:
        draw_message(ax, "Too few subjects")
        return
    rows = rows.sort_values("height")
    colors = np.where(rows["qvalue"] <= fdr, np.where(rows["effect"] > 0, UP_COLOR, DOWN_COLOR), NEUTRAL_COLOR)
    ax.scatter(rows["effect"], rows["height"], c=colors, s=6 if len(rows) > 200 else 18, linewidths=0, rasterized=True)
    limit = 1.2 * rows["effect"].abs().max() or 1
    ax.set(xlim=(-limit, limit), ylim=(0, 1.15 * max(rows["height"].max(), 2)), ylabel=r"$-\log_{10}$ p")
    ax.set_xlabel(escape_text(f"{' or '.join(rows['unit'].unique())} (positive: {direction})", 40), fontsize=9)
