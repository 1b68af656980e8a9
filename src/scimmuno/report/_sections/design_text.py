"""The sentences on the design of a test that several sections share."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from scimmuno._design.overall import split_overall
from scimmuno._design.survival import HAZARD_COLUMNS

HAZARD_HEADERS = dict(zip(HAZARD_COLUMNS, ("Hazard ratio per SD", "HR: 95% from", "HR: to"), strict=True))
"""The headers of a table's hazard columns."""


def select_screening_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the overall test if there is one, and otherwise all."""
    overall = split_overall(table)[0]
    return overall if len(overall) else table


def name_statistic(table: pd.DataFrame) -> str:
    """Return the name of the statistic of a test's ``table``."""
    return "moderated t" if split_overall(table)[0].empty else "moderated F and t"


def describe_design(params: Mapping[str, Any], table: pd.DataFrame, scope: str) -> str:
    """Return the sentences on a test's formula or survival outcome, and on its q-values over ``scope``."""
    sentences = []
    if "formula" in params:
        sentences.append(f"The model was “{params['formula']}”.")
    if "duration_key" in params:
        sentences.append(
            f"Survival (“{params['duration_key']}”, with events in “{params['event_key']}”) was tested as the "
            "martingale residuals of a Cox model of the covariates, stratified by batch."
        )
    if HAZARD_COLUMNS[0] in table:
        sentences.append("Hazard ratios are from that model with the tested values added.")
    if split_overall(table)[0].empty:
        return " ".join([*sentences, f"The q-values are from Benjamini-Hochberg adjustment over {scope}."])
    sentences.append(
        "An overall test came first, by a moderated ANOVA-type statistic (Brunner, Dette and Munk, JASA 1997), with "
        f"Benjamini-Hochberg adjustment over {scope}. Contrasts count only where it passed, so that one false "
        "discovery rate covers both stages (Van den Berge et al., Genome Biology 2017)."
    )
    return " ".join(sentences)


def format_hazard_ratio(row: pd.Series) -> str:
    """Return the hazard ratio of a row with its interval and a semicolon, or nothing if it has none."""
    ratio, low, high = (row.get(name) for name in HAZARD_COLUMNS)
    return "" if pd.isna(ratio) else f"hazard ratio {ratio:.2f} per SD, 95% interval {low:.2f} to {high:.2f}; "
