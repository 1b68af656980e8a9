"""Colors, panels, legends and text escaping that all plots share."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from math import ceil, cos, isnan, pi, sin
from textwrap import fill
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from matplotlib.text import Text
from matplotlib.transforms import Bbox

from scimmuno._data.accessors import Data, get_obs_column, list_obs_keys, to_labels
from scimmuno._errors import InvalidInputError

UP_COLOR = "#c8402f"
DOWN_COLOR = "#2b6cb0"
NEUTRAL_COLOR = "#d4d4d4"
NOT_SIGNIFICANT_COLOR = "#9a9a9a"
TEXT_COLOR = "#333333"

MAX_TICK_LABELS = 60
"""Beyond this many, the names of samples or clusters cannot be read."""

_MAX_LEGEND = 20

# No red, blue or gray: those mean up, down and neither.
PALETTE = [to_hex(f"tab:{name}") for name in ("orange", "green", "purple", "brown", "pink", "olive", "cyan")]
PALETTE += [to_hex(plt.get_cmap("tab20b")(i)) for shade in (0, 2, 1, 3) for i in range(shade, 20, 4)]


def escape_text(text: Any, width: int | None = None) -> str:
    """Return ``text`` escaped so that Matplotlib does not parse it as math, and wrapped to ``width``."""
    return (str(text) if width is None else fill(str(text), width)).replace("$", r"\$")


def get_stored_colors(data: Data, key: str | None) -> dict[str, str]:
    """Return the colors that Scanpy's ``uns["<key>_colors"]`` gives to a column's categories."""
    if key is None or f"{key}_colors" not in data.uns:
        return {}
    categories = get_obs_column(data, key).astype("category").cat.categories
    return dict(zip(map(str, categories), data.uns[f"{key}_colors"], strict=False))


def get_category_colors(data: Data, key: str | None, names: Sequence[str], first: int = 0) -> dict[str, str]:
    """Return a color for each of ``names``: the stored one, else the palette's from ``first`` on."""
    stored_colors = get_stored_colors(data, key)
    return {name: stored_colors.get(name, PALETTE[i % len(PALETTE)]) for i, name in enumerate(names, first)}


def get_class_colors(data: Data, key: str, classes: Sequence[str]) -> dict[str, str]:
    """Return `get_category_colors`, except that two classes without stored colors are blue (the reference) and red."""
    if len(classes) == 2 and not set(classes) <= set(get_stored_colors(data, key)):
        return dict(zip(classes, (DOWN_COLOR, UP_COLOR), strict=True))
    categories = to_labels(get_obs_column(data, key)).categories if key in list_obs_keys(data) else []
    colors = get_category_colors(data, key, list(dict.fromkeys([*categories, *classes])))  # whichever is the reference
    return {name: colors[name] for name in classes}


def prepare_axes(ax: Axes | None, size: tuple[float, float]) -> Axes:
    """Return ``ax``, or the axes of a new figure, without the top and right spines."""
    if ax is None:
        ax = plt.subplots(figsize=size, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(False)
    return ax


def create_panels(
    n: int, size: tuple[float, float], *, ax: Axes | None, empty: str, max_columns: int = 4
) -> tuple[Figure, list[Axes]]:
    """Return a figure and ``n`` panels, or ``ax`` as the only one. For none, the figure shows ``empty``."""
    if ax is not None and n > 1:
        raise InvalidInputError(f"`ax` holds one panel, and this plot has {n}.", "Choose one, or leave `ax` out.")
    if ax is not None:
        axes = [ax]
    else:
        n_rows = max(1, ceil(n / max_columns))
        n_columns = max(1, ceil(n / n_rows))
        figure = plt.figure(
            figsize=(size[0] * n_columns, size[1] * n_rows), layout=ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.1)
        )
        axes = [figure.add_subplot(n_rows, n_columns, i + 1) for i in range(max(n, 1))]
    if not n:
        draw_message(axes[0], empty)
    return axes[0].get_figure(root=True), [prepare_axes(panel, size) for panel in axes[:n]]  # type: ignore[return-value]


def estimate_label_width(labels: Iterable[Any]) -> float:
    """Return the width of the longest of the tick ``labels``, in inches."""
    return 0.07 * max([10, *(len(str(label)) for label in labels)])


def draw_message(ax: Axes, message: str) -> None:
    """Replace the content of ``ax`` with ``message``."""
    ax.text(0.5, 0.5, escape_text(message, 32), ha="center", va="center", color=TEXT_COLOR, transform=ax.transAxes)
    ax.set_axis_off()


def draw_legend(
    ax: Axes | Figure, colors: Mapping[str, str], *, max_entries: int = _MAX_LEGEND, **placement: Any
) -> None:
    """Add a legend of colored dots. Entries beyond ``max_entries`` are summarized by their number."""
    if len(colors) > max_entries:
        colors = dict(list(colors.items())[: max_entries - 1]) | {f"and {len(colors) - max_entries + 1:,} more": "none"}
    handles = [Line2D([], [], marker="o", linestyle="", color=color) for color in colors.values()]
    labels = [escape_text(name, 40).replace("\N{NO-BREAK SPACE}", " ") for name in colors]
    ax.legend(handles, labels, frameon=False, fontsize=9, handletextpad=0.1, columnspacing=0.8, **placement)


def draw_side_legend(ax: Axes, colors: Mapping[str, str], title: str, **placement: Any) -> None:
    """Add a titled `draw_legend` to the right of a panel."""
    placement = {"loc": "upper left", "bbox_to_anchor": (1, 1), **placement}
    draw_legend(ax, colors, title=escape_text(title), alignment="left", **placement)


def get_text_outline(width: float = 2) -> list[Any]:
    """Return the path effects that keep text legible over dots."""
    return [withStroke(linewidth=width, foreground="white")]


def format_pvalue(pvalue: float) -> str:
    """Return ``pvalue`` as text, or "not tested" for NaN."""
    return "not tested" if isnan(pvalue) else f"p = {pvalue:.2g}"


def label_points(ax: Axes, labels: Sequence[tuple[Any, str, Mapping[str, Any]]], *, has_layout: bool = False) -> None:
    """Draw each (coordinates, text, style) at the nearest position that overlaps no earlier label.

    ``has_layout`` says that the figure was drawn since its last change.
    """
    if not labels:
        return
    figure: Any = ax.get_figure(root=True)
    if not has_layout:
        figure.draw_without_rendering()
    occupied_boxes: list[Bbox] = []
    for coordinates, text, style in labels:
        line = {"arrowstyle": "-", "color": "#999999", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 2}
        label = ax.annotate(
            escape_text(text),
            coordinates,
            (0, 0),
            textcoords="offset points",
            fontsize=8,
            ha="center",
            va="center",
            arrowprops=line,
            zorder=5,
            path_effects=get_text_outline(),
            **style,
        )
        label.set_in_layout(False)
        label.update_positions(figure.canvas.get_renderer())
        box = Text.get_window_extent(label).padded(1)
        for radius, angle in product(range(9, 80, 6), range(8)):
            x = cos(angle * pi / 4)
            y = sin(angle * pi / 4)
            shift = x * (radius + box.width / 2), y * (radius + box.height / 2)
            candidate_box = box.translated(*shift)
            if (
                ax.bbox.contains(*candidate_box.min)
                and ax.bbox.contains(*candidate_box.max)
                and not candidate_box.count_overlaps(occupied_boxes)
            ):
                break
        label.set_position((shift[0] * 72 / figure.dpi, shift[1] * 72 / figure.dpi))
        occupied_boxes.append(candidate_box)
