"""Panels with a point for each sample's proportion of one population."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import NDArray

from scimmuno._data.accessors import to_labels
from scimmuno.pl._common.samples import draw_subject_lines, get_dot_style, prepare_strip_plot
from scimmuno.pl._common.style import TEXT_COLOR, draw_legend, escape_text

MAX_PANELS = 40


def draw_proportions(
    ax: Axes,
    x_values: pd.Series,
    subject: pd.Series,
    percent: NDArray,
    point_colors: list[str],
    *,
    over_time: bool = False,
) -> None:
    """Plot ``percent`` against ``x_values``, categorical or numeric, and connect the samples of each ``subject``."""
    codes = to_labels(subject).codes
    x = (
        prepare_strip_plot(ax, x_values.array, codes, percent, medians=not over_time)
        if x_values.dtype == "category"
        else x_values.to_numpy()
    )
    paths = []
    for rows in pd.Series(codes).groupby(codes).indices.values():
        if len(set(x[rows])) > 1:
            path = pd.Series(percent[rows]).groupby(x[rows]).mean()
            paths.append((path.index, path.to_numpy(), point_colors[rows[0]] if over_time else "#777777"))
    draw_subject_lines(ax, paths)
    ax.scatter(x, percent, c=point_colors, clip_on=False, **get_dot_style(len(x)))
    ax.set_ylim(bottom=0)
    ax.set_ylabel("% of the sample's cells")


def draw_comparison(
    axes: Sequence[Axes], samples: pd.DataFrame, percent: NDArray, colors: Sequence[str], params: Mapping[str, Any]
) -> None:
    """Plot each column of ``percent`` against the condition or the time of a test's stored ``samples``.

    ``colors`` has one entry for each condition, or for the lower and the upper half of a continuous one.
    """
    condition = samples["condition"]
    over_time = "time" in samples
    x_values = samples["time"] if over_time else condition
    codes = condition.cat.codes if condition.dtype == "category" else (condition > condition.median()).astype(int)
    is_colored = over_time or x_values.dtype == "category"
    point_colors = [colors[code] if is_colored else TEXT_COLOR for code in codes]
    for panel, values in zip(axes, percent.T, strict=True):
        draw_proportions(panel, x_values, samples["subject"], values, point_colors, over_time=over_time)
        if x_values.dtype != "category":
            panel.set_xlabel(escape_text(params["time_key" if over_time else "condition_key"], 30))
    if axes and over_time:
        groups = condition.cat.categories if condition.dtype == "category" else ("below median", "above median")
        draw_legend(axes[0], dict(zip(groups, colors, strict=True)))
