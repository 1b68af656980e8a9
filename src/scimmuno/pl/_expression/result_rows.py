"""The rows of one contrast in a result of `tl.differential_state` or `tl.differential_pathways`."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from scimmuno._data.accessors import select_labels


def list_effect_labels(result: Mapping[str, Any]) -> dict[str, Mapping[str, str]]:
    """Return what ``up`` and ``down`` mean in each contrast, by its title."""
    if "contrasts" in result:
        return result["contrasts"].to_dict("index")
    return {result["wording"]["title"]: result["wording"]}


def select_contrast_rows(table: pd.DataFrame, title: str) -> pd.DataFrame:
    """Return the rows of the contrast ``title``. A table of format 1 has no others."""
    return table[table["contrast"] == title] if "contrast" in table else table


def select_tested_groups(result: Mapping[str, Any], groups: Any) -> list[str]:
    """Return the requested groups, or by default all that were tested."""
    return select_labels(groups, result["groups"].index[result["groups"]["tested"]], "tested groups")
