from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from scimmuno._core.prediction.outcome import SurvivalOutcome
from scimmuno._core.survival.kaplan_meier import estimate_survival_curve
from scimmuno._data.accessors import Data
from scimmuno._docs import inject_docs
from scimmuno._errors import Argument, InvalidInputError, Message
from scimmuno._results.prediction import get_outcome_type, load_scores
from scimmuno._results.storage import load_result
from scimmuno._validation import check_number
from scimmuno.pl._common.style import DOWN_COLOR, PALETTE, UP_COLOR, escape_text, format_pvalue, prepare_axes

_GROUP_COLORS = {"Low": DOWN_COLOR, "Middle": PALETTE[0], "High": UP_COLOR}
_TABLE_OFFSET = 44
"""The distance in points from the axis to the heading of the numbers at risk."""
_ROW_HEIGHT = 13


@inject_docs
def kaplan_meier(
    adata: Data, *, method: str | None = None, n_groups: int = 2, key: str = "outcome", ax: Axes | None = None
) -> Axes:
    """Plot Kaplan-Meier curves of the subjects with low and high held-out risk scores, with the numbers at risk.

    The groups are quantiles of the scores within each batch, so no cut is chosen with the outcome. Ticks mark censored
    subjects, and the bands are pointwise 95% intervals. The title gives the C-index and its permutation test; a
    log-rank test of these groups would not be valid, since the folds share training subjects.

    Parameters
    ----------
    adata
        An AnnData or MuData with a result of :func:`scimmuno.tl.predict_outcome` for a survival outcome.
    method
        A row of its metrics table. Default: the primary method.
    n_groups
        2 to split at the median, or 3 for tertiles.
    {key}
    {ax}
    """
    check_number("n_groups", n_groups, 2, 3, integer=True)
    result = load_result(adata, key, "predict_outcome")
    if get_outcome_type(result) is not SurvivalOutcome:
        raise InvalidInputError(
            f"{result['params']['target']!r} is not a survival outcome, so it has no Kaplan-Meier curve.",
            Message("Run `tl.predict_outcome` with {} and {}.", Argument("duration_key"), Argument("event_key")),
        )
    rows = load_scores(result, method)[0]
    groups = _split_subjects(rows, n_groups)
    ax = prepare_axes(ax, (5.6, 4.9))
    for name, subjects in groups.items():
        _draw_curve(ax, subjects, name)
    end = rows["truth"].max() or 1
    ax.set_xticks([tick for tick in MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(0, end) if 0 <= tick <= end])
    ax.set(xlim=(-0.04 * end, 1.02 * end), ylim=(0, 1.03), xlabel=escape_text(result["params"]["duration_key"]))
    ax.set_ylabel("Subjects without the event")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set_title(_format_title(result, rows["method"].iloc[0]), fontsize=10)
    ax.legend(title="Held-out risk score", frameon=False, fontsize=9, title_fontsize=9, alignment="left")
    _draw_risk_table(ax, groups)
    return ax


def _split_subjects(rows: pd.DataFrame, n_groups: int) -> dict[str, pd.DataFrame]:
    """Return the ``truth`` and the ``event`` of each group's subjects. Equal scores are in one group."""
    batch = rows.get("batch", pd.Series(0, rows.index))
    scores = rows["score"].round(9).groupby(batch, observed=True)
    quantile = (scores.rank() - 0.5) / scores.transform("size")
    subjects = rows[["truth", "event"]].assign(quantile=quantile).groupby(rows["subject"], observed=True)
    table = subjects.agg({"truth": "first", "event": "first", "quantile": "mean"})
    names = list(_GROUP_COLORS)[:: 4 - n_groups]
    return {names[code]: group for code, group in table.groupby(np.ceil(table["quantile"] * n_groups).astype(int) - 1)}


def _draw_curve(ax: Axes, subjects: pd.DataFrame, name: str) -> None:
    color = _GROUP_COLORS[name]
    duration = subjects["truth"].to_numpy()
    event = subjects["event"].to_numpy(bool)
    curve = estimate_survival_curve(duration, event)
    label = f"{name}: {event.sum()} of {len(event)} with the event"
    ax.step(curve.time, curve.survival, where="post", color=color, linewidth=1.6, label=label)
    ax.fill_between(curve.time, curve.low, curve.high, step="post", color=color, alpha=0.12, linewidth=0)
    heights = curve.survival[np.searchsorted(curve.time, duration[~event], "right") - 1]
    ax.scatter(duration[~event], heights, marker="|", s=36, linewidths=1, color=color, zorder=3)


def _draw_risk_table(ax: Axes, groups: Mapping[str, pd.DataFrame]) -> None:
    def draw_text(text: str, x: float, row: int, coordinates: Any, **style: Any) -> None:
        offset = (-12 * (style["ha"] == "right"), -_TABLE_OFFSET - _ROW_HEIGHT * row)
        ax.annotate(text, (x, 0), offset, xycoords=coordinates, textcoords="offset points", fontsize=9, **style)

    draw_text("Number at risk", 0, 0, "axes fraction", ha="left", fontweight="bold")
    for row, (name, subjects) in enumerate(groups.items(), 1):
        draw_text(name, 0, row, "axes fraction", ha="right", color=_GROUP_COLORS[name])
        for tick in ax.get_xticks():
            count = str((subjects["truth"] >= tick).sum())
            draw_text(count, tick, row, ax.get_xaxis_transform(), ha="center", color=_GROUP_COLORS[name])


def _format_title(result: Mapping[str, Any], method: str) -> str:
    metrics = result["metrics"]
    row = metrics.loc[method]
    interval = f"{row['ci_low']:.2f}\N{EN DASH}{row['ci_high']:.2f}"
    title = escape_text(f"{method}: C-index {row['c_index']:.2f} ({interval}), {format_pvalue(row['pvalue'])}")
    if np.isnan(row.get("gain", np.nan)):
        return title
    return f"{title}\nIncludes the covariates, which alone give {metrics.loc['covariates', 'c_index']:.2f}"
