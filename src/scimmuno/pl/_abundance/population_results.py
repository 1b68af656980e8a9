"""What the plots of `tl.differential_abundance` read from its result."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from scimmuno._data.accessors import Data, select_labels
from scimmuno._design.overall import split_overall
from scimmuno.pl._common.style import DOWN_COLOR, UP_COLOR, escape_text, get_class_colors


def select_groups(result: Mapping[str, Any], groups: str | Iterable[str] | None, max_count: int) -> list[str]:
    """Return the requested populations, or by default the ``max_count`` most significant."""
    if groups is None:
        return list(result["table"]["group"].unique()[:max_count])
    return select_labels(groups, result["groups"], result["params"].get("groupby", "groups"))


def get_axis_keys(result: Mapping[str, Any]) -> dict[str, str]:
    """Return the names of the samples' ``condition`` and ``time``, under ``condition_key`` and ``time_key``."""
    return {**result["params"], **{f"{role}_key": name for role, name in result.get("variables", {}).items()}}


def get_condition_colors(data: Data, result: Mapping[str, Any]) -> list[str]:
    """Return a color for each condition, or for the lower and the upper half of a continuous one."""
    condition = result["samples"]["condition"]
    if condition.dtype != "category":
        return [DOWN_COLOR, UP_COLOR]
    return list(get_class_colors(data, get_axis_keys(result)["condition_key"], condition.cat.categories).values())


def format_test(result: Mapping[str, Any], group: str, prefix: str, fdr: float) -> str:
    """Return the conclusion and the q-value of a population's overall test, or of its most significant contrast."""
    overall, rows = split_overall(result["table"][result["table"]["group"] == group])
    row = (overall if len(overall) else rows).sort_values(f"{prefix}pvalue").iloc[0]
    qvalue = row[f"{prefix}qvalue"]
    if row["patient_specific"]:
        return "patient-specific"
    if np.isnan(qvalue):
        return "not tested"
    if qvalue > fdr:
        return f"not significant\nq = {qvalue:.2g}"
    lines = [row["label"]]
    if overall.empty:
        direction = result["contrasts"].loc[row["contrast"], "up" if row[f"{prefix}effect"] > 0 else "down"]
        lines = [direction, *[row["contrast"]] * (len(rows) > 1)]
    return "\n".join(escape_text(line, 26) for line in [*lines, f"q = {qvalue:.2g}"])
