from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba

from scimmuno._core.prediction.metrics import compute_log_odds, compute_roc_curve
from scimmuno._data.accessors import Data, select_labels
from scimmuno._design.contrast import format_group_name
from scimmuno._docs import inject_docs
from scimmuno._errors import InvalidInputError
from scimmuno._results.prediction import get_outcome_type, load_scores
from scimmuno._results.storage import load_result
from scimmuno.pl._common.samples import get_dot_style, prepare_sample_axes
from scimmuno.pl._common.style import (
    NEUTRAL_COLOR,
    PALETTE,
    TEXT_COLOR,
    escape_text,
    format_pvalue,
    get_class_colors,
    prepare_axes,
)

_MAX_BANDS = 2
_MAX_CURVES = 6
_MAX_INSET_LEGEND_ENTRIES = 3
_MAX_SPACED_BARS = 150
_NARROW_INCHES = 2.8


@inject_docs
def roc(
    adata: Data, *, methods: str | Iterable[str] | None = None, key: str = "outcome", ax: Axes | None = None
) -> Axes:
    """Plot ROC curves of the out-of-fold scores, with 95% bands from a bootstrap of the subjects.

    With more than two classes, it plots the one-versus-rest curves of one method.

    Parameters
    ----------
    adata
        An AnnData or MuData with a result of :func:`scimmuno.tl.predict_outcome`.
    methods
        Rows of its metrics table. Default: all if there are up to six, else the primary method and the covariates.
        With more than two curves, only the first has a band.
    {key}
    {ax}
    """
    result = load_result(adata, key, "predict_outcome")
    table = result["metrics"]
    classes = list(result["classes"])
    target = result["params"]["target"]
    if not classes:
        advice = f"Use `pl.{'kaplan_meier' if 'c_index' in table else 'outcome_scores'}`."
        raise InvalidInputError(f"{target!r} is not categorical, so it has no ROC curve.", advice)
    names = select_labels(methods, table.index, "methods")
    if methods is None:
        default_names = [name for name in names if len(names) <= _MAX_CURVES or name == "covariates"]
        names = list(dict.fromkeys([result["headline"], *default_names]))
    if len(classes) == 2:
        curves = [(name, 1, color) for name, color in zip(names, [TEXT_COLOR, *PALETTE * len(names)], strict=False)]
        title = f"{format_group_name(target, classes[1])} versus {format_group_name(target, classes[0])}"
    else:
        curves = [
            (names[0], code, color) for code, color in enumerate(get_class_colors(adata, target, classes).values())
        ]
        title = f"Each class of {target} against the rest ({names[0]})"
    ax = prepare_axes(ax, (4.8 + 2.8 * (len(curves) > _MAX_INSET_LEGEND_ENTRIES), 4.8))
    grid = np.linspace(0, 1, 201)
    ax.plot([0, 1], [0, 1], color=NEUTRAL_COLOR, linestyle="--", linewidth=1)
    for i, (name, code, color) in enumerate(curves):
        _, scores, outcome = load_scores(result, name)
        score = compute_log_odds(scores)[:, code]
        positive = outcome.values == code
        row = table.loc[name]
        label = f"{name}: {row['auc']:.2f} ({row['ci_low']:.2f}\N{EN DASH}{row['ci_high']:.2f})"
        label += "" if np.isnan(row["pvalue"]) else f", {format_pvalue(row['pvalue'])}"
        false_positive_rate, true_positive_rate = compute_roc_curve(score, positive, outcome.weights)
        if len(classes) > 2:
            label = f"{classes[code]}: {np.trapezoid(true_positive_rate, false_positive_rate):.2f}"
        ax.plot(
            false_positive_rate,
            true_positive_rate,
            color=color,
            linewidth=2 if i == 0 else 1.3,
            label=escape_text(label),
            zorder=3 - i / 100,
            clip_on=False,
        )
        if i == 0 or len(curves) <= _MAX_BANDS:
            bootstrap_curves = zip(*compute_roc_curve(score, positive, outcome.draw_bootstrap_weights(0)), strict=True)
            low, high = np.quantile([np.interp(grid, *curve) for curve in bootstrap_curves], [0.025, 0.975], axis=0)
            ax.fill_between(grid, low, high, color=color, alpha=0.12, linewidth=0)
    ax.set(xlim=(0, 1), ylim=(0, 1), xlabel="False positive rate", ylabel="True positive rate", aspect="equal")
    ax.set_title(escape_text(title, 50), fontsize=11, pad=10)
    _draw_roc_legend(ax, has_intervals=len(classes) == 2)
    return ax


def _draw_roc_legend(ax: Axes, *, has_intervals: bool) -> None:
    handles = ax.get_lines()[1:]  # the first line is the diagonal
    is_outside = len(handles) > _MAX_INSET_LEGEND_ENTRIES
    heading = "Held-out AUC (95% interval)" if has_intervals else "Held-out AUC"
    options: dict[str, Any] = {"frameon": False, "fontsize": 9, "title_fontsize": 9, "alignment": "left"}
    options |= {"loc": "lower left", "bbox_to_anchor": (1.02, 0)} if is_outside else {"loc": "lower right"}
    labels = [str(line.get_label()) for line in handles]
    if ax.bbox.width < _NARROW_INCHES * ax.figure.dpi:  # a panel of a journal figure
        labels = [label.replace(", p =", "\np =") for label in labels]
        heading = "Held-out AUC"
        options |= {"fontsize": 6.5, "title_fontsize": 6.5, "handlelength": 0.8, "borderaxespad": 0}
    ax.legend(handles, labels, title=heading, **options).set_in_layout(is_outside)


@inject_docs
def outcome_methods(adata: Data, *, key: str = "outcome", ax: Axes | None = None) -> Axes:
    """Plot each method's cross-validated AUC, R² or C-index with its 95% interval, the primary method in black.

    Parameters
    ----------
    adata
        An AnnData or MuData with a result of :func:`scimmuno.tl.predict_outcome`.
    {key}
    {ax}
    """
    result = load_result(adata, key, "predict_outcome")
    table = result["metrics"]
    outcome_type = get_outcome_type(result)
    ax = prepare_axes(ax, (5.5, 1.1 + 0.26 * len(table)))
    y = np.arange(len(table))
    colors = [TEXT_COLOR if row == result["headline"] else "#8c8c8c" for row in table.index]
    ax.axvline(outcome_type.chance_performance, color=NEUTRAL_COLOR, linestyle="--", linewidth=1)
    ax.hlines(y, table["ci_low"], table["ci_high"], colors=colors, linewidth=1.3)
    ax.scatter(table[outcome_type.metric_key], y, c=colors, s=30, zorder=3, clip_on=False)
    ax.set_yticks(y, [escape_text(row + " (headline)" * (row == result["headline"])) for row in table.index])
    ax.set(ylim=(len(table) - 0.4, -0.6), xlabel=f"Held-out {outcome_type.metric_label}, with its 95% interval")
    ax.set_xlim(outcome_type.min_performance, 1)
    return ax


def _draw_risk_scores(ax: Axes, rows: pd.DataFrame, duration_key: str) -> None:
    for label, mask, fill in (("Event", rows["event"], TEXT_COLOR), ("Censored", ~rows["event"], "none")):
        style = get_dot_style(len(rows), 30)
        style |= {"facecolors": fill, "edgecolors": TEXT_COLOR, "linewidths": 0.7}
        ax.scatter(rows["truth"][mask], rows["score"][mask], label=label, **style)
    ax.set(xlabel=escape_text(duration_key), ylabel="Held-out risk score")
    ax.legend(frameon=False, fontsize=9, handletextpad=0.1, loc="upper left", bbox_to_anchor=(1, 1))


@inject_docs
def outcome_scores(adata: Data, *, method: str | None = None, key: str = "outcome", ax: Axes | None = None) -> Axes:
    """Plot each sample's out-of-fold score, or its predicted against its true value.

    For survival, it plots the risk score against the follow-up time. Unclassified samples are translucent, and outlier
    samples have a cross.

    Parameters
    ----------
    adata
        An AnnData or MuData with a result of :func:`scimmuno.tl.predict_outcome`.
    method
        A row of its metrics table. Default: the primary method.
    {key}
    {ax}
    """
    result = load_result(adata, key, "predict_outcome")
    rows, scores, outcome = load_scores(result, method)
    target = result["params"]["target"]
    classes = list(result["classes"])
    name = rows["method"].iloc[0]
    if "event" in rows:
        ax = prepare_axes(ax, (4.8, 4.4))
        _draw_risk_scores(ax, rows, target)
        rows = rows.assign(x=rows["truth"], y=rows["score"])
    elif not classes:
        ax = prepare_axes(ax, (4.6, 4.4))
        ax.axline((outcome.mean[0],) * 2, slope=1, color=NEUTRAL_COLOR, linestyle="--", linewidth=1)
        ax.scatter(rows["truth"], rows["predicted"], color=TEXT_COLOR, **get_dot_style(len(rows), 30))
        ax.set(xlabel=escape_text(target), ylabel=escape_text(f"Predicted {target}, held out"))
        rows = rows.assign(x=rows["truth"], y=rows["predicted"])
    else:
        is_true_class = np.equal.outer(outcome.values, np.arange(len(classes)))
        log_probabilities = np.log(np.maximum(result["probabilities"][result["metrics"].index.get_loc(name)], 1e-300))
        margin = log_probabilities[is_true_class] - np.where(is_true_class, -np.inf, log_probabilities).max(
            axis=1
        )  # positive if the true class is the most probable
        rows = rows.assign(y=compute_log_odds(scores)[:, 1] if len(classes) == 2 else margin)
        rows = rows.sort_values("y" if len(classes) == 2 else ["truth", "y"]).assign(x=np.arange(len(rows)))
        colors = get_class_colors(adata, target, classes)
        ax = prepare_sample_axes(ax, rows["sample"], colors, target)
        bar_colors = [to_rgba(colors[row.truth], 0.3 if pd.isna(row.predicted) else 1) for row in rows.itertuples()]
        # Gaps narrower than a pixel would render as stripes.
        ax.bar(rows["x"], rows["y"], color=bar_colors, width=0.8 if len(rows) <= _MAX_SPACED_BARS else 1)
        positive_label = (
            format_group_name(target, classes[1]) if len(classes) == 2 else "the true class over the best other"
        )
        ax.set_ylabel(escape_text(f"Held-out score for {positive_label}", 34))
    outliers = rows[rows["unlike_training"]]
    ax.scatter(outliers["x"], outliers["y"], marker="x", color=TEXT_COLOR, s=60, linewidths=1, zorder=4)
    row = result["metrics"].loc[name]
    title = f"{name}: {outcome.metric_label} {row[outcome.metric_key]:.2f}" + (
        "" if np.isnan(row["pvalue"]) else f", {format_pvalue(row['pvalue'])}"
    )
    ax.set_title(escape_text(title), fontsize=11)
    legend_notes = {
        "\N{MULTIPLICATION SIGN} unlike all other samples": len(outliers),
        "pale: unclassified": rows["predicted"].isna().any(),
    }
    note = "\n".join(text for text, is_shown in legend_notes.items() if is_shown)
    ax.text(0.02, 0.98, note, va="top", fontsize=8, color=TEXT_COLOR, transform=ax.transAxes)
    return ax
