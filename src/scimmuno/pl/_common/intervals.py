"""Effects with confidence intervals, one in each row of a panel."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .style import DOWN_COLOR, NOT_SIGNIFICANT_COLOR, TEXT_COLOR, UP_COLOR, escape_text


def append_qvalues(names: Iterable[str], qvalues: Mapping[str, float]) -> list[str]:
    """Return ``names``, each followed by its overall q-value if it has one."""
    return [f"{name} (q = {qvalues[name]:.1g})" if name in qvalues else name for name in names]


def draw_intervals(ax: Axes, names: Iterable[str], rows: pd.DataFrame, fdr: float, *, null_value: float = 0) -> None:
    """Draw ``rows``, whose columns are the estimate, its limits and its q-value. Those above ``fdr`` are gray."""
    estimate, low, high, qvalue = rows.to_numpy(float).T
    colors = np.where(qvalue <= fdr, np.where(estimate > null_value, UP_COLOR, DOWN_COLOR), NOT_SIGNIFICANT_COLOR)
    positions = range(len(rows))
    ax.axvline(null_value, color=TEXT_COLOR, linewidth=0.8)
    ax.hlines(positions, low, high, colors=list(colors), linewidth=1.3)
    ax.scatter(estimate, positions, c=colors, s=20, zorder=3)
    ax.set_yticks(positions, [escape_text(name) for name in names], fontsize=9)
    ax.set_ylim(max(len(rows), 1) - 0.4, -0.6)
