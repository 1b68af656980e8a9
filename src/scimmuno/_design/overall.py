"""The title and the effect labels of a joint hypothesis, and its rows in a table."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

OVERALL = "overall"
"""The value of the column ``contrast`` in the rows of the joint test."""


def describe_overall(effect: str) -> dict[str, str]:
    """Return the `Comparison.effect_labels` of a joint test, whose ``effect`` has no direction."""
    return {"down": effect, "up": effect, "ratio": "", "title": OVERALL}


def split_overall(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows of the overall test, of which there may be none, and those of the contrasts."""
    is_overall = table["contrast"] == OVERALL if "contrast" in table else np.zeros(len(table), bool)
    return table[is_overall], table[~is_overall]


def describe_any_effect(variables: Mapping[str, str]) -> str:
    """Return the title of a joint test of the ``condition`` in ``variables``, by its ``time`` if there is one."""
    return f"any effect of {' by '.join(variables[role] for role in ('condition', 'time') if role in variables)}"
