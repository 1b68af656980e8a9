from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from numpy.typing import NDArray

from scimmuno._data.accessors import Data, select_labels
from scimmuno._docs import inject_docs
from scimmuno._results.storage import load_result
from scimmuno.pl._common.style import (
    MAX_TICK_LABELS,
    NEUTRAL_COLOR,
    draw_side_legend,
    escape_text,
    estimate_label_width,
    get_category_colors,
    prepare_axes,
)

from .population_results import get_axis_keys

_MAX_COLORS = 16
_MAX_BLOCKS = 12
_GAP_FRACTION = 0.03


def _arrange_samples(samples: pd.DataFrame) -> tuple[NDArray[np.intp], pd.Series]:
    """Return the order of the samples, and in that order the name of each one's block of bars."""
    keys = [key for key in ("condition", "time") if key in samples]
    ordered = samples.reset_index(drop=True).sort_values([*keys, "subject"], kind="stable")
    blocks = pd.Series("", ordered.index)
    for key in keys:
        if ordered[key].dtype == "category" or (key == "time" and ordered[key].nunique() <= _MAX_BLOCKS // 2):
            blocks = blocks + "\n" + ordered[key].astype(str)
    return ordered.index.to_numpy(), blocks.str.strip()


@inject_docs
def abundance_bars(
    adata: Data,
    *,
    groups: str | Iterable[str] | None = None,
    key: str = "differential_abundance",
    ax: Axes | None = None,
) -> Axes:
    """Plot the composition of each compared sample as a stacked bar, ordered by condition and time.

    Each cell is drawn once, so a gate's segment holds only the cells that are in none of its children.

    Parameters
    ----------
    adata
        An AnnData or MuData with a result of :func:`scimmuno.tl.differential_abundance`.
    groups
        The populations to color, from the bottom; the remaining cells are gray. Default: the 16 largest.
    {key}
    {ax}
    """
    result = load_result(adata, key, "differential_abundance")
    samples = result["samples"]
    groupby = result["params"].get("groupby")
    order, blocks = _arrange_samples(samples)
    percent = pd.DataFrame(100 * result["label_counts"] / samples[["n_cells"]].to_numpy(), columns=result["groups"])
    means = percent.mean()
    names = list(means[means > 0].nlargest(_MAX_COLORS).index)
    if groups is not None:
        names = select_labels(groups, result["groups"], groupby or "groups")
    colors = get_category_colors(adata, groupby, names)
    heights = percent[names].to_numpy()[order]
    if (remainder := 100 - heights.sum(axis=1)).max() > 1e-9:
        colors["all other cells"] = NEUTRAL_COLOR
        heights = np.column_stack([heights, remainder])
    x = np.arange(len(order)) + pd.factorize(blocks)[0] * max(0.7, _GAP_FRACTION * len(order))
    ax = prepare_axes(ax, (min(9, 2.5 + 0.2 * len(order)) + estimate_label_width(colors), 4.6))
    has_names = len(order) <= MAX_TICK_LABELS
    corner_x = x[:, None] + np.array([-1, 1, 1, -1]) * (0.45 if has_names else 0.5)
    for color, height, top in zip(colors.values(), heights.T, heights.cumsum(axis=1).T, strict=False):
        corners = np.dstack([corner_x, top[:, None] - np.outer(height, [1, 1, 0, 0])])
        ax.add_collection(PolyCollection(list(corners), facecolors=color, linewidths=0, antialiaseds=False))
    sample_names = [escape_text(name) for name in samples.index[order]]
    ax.set_xticks(x if has_names else [], sample_names if has_names else [], rotation=90, fontsize=7)
    for name, center in pd.Series(x).groupby(blocks.to_numpy()).mean().items():
        label = "\n".join(escape_text(line, 20) for line in str(name).splitlines())
        ax.text(center, 101.5, label, ha="center", va="bottom", fontsize=10)
    ordering = (
        "" if samples["condition"].dtype == "category" else f", by increasing {get_axis_keys(result)['condition_key']}"
    )
    ax.set(xlim=(-0.7, x[-1] + 0.7), ylim=(0, 100), ylabel="% of the sample's cells")
    ax.set_xlabel(escape_text(f"{len(order):,} samples{ordering}"))
    draw_side_legend(ax, dict(reversed(colors.items())), groupby or "")
    return ax
