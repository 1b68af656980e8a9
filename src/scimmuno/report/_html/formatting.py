"""Phrases and limits that several sections share."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from scimmuno._design.contrast import has_repeated_visits
from scimmuno._text import join_names

MAX_PANELS = 12


def format_fdr(fdr: float) -> str:
    """Return a false discovery rate as a noun phrase."""
    return f"a false discovery rate of {100 * fdr:g}%"


def describe_adjustment(params: Mapping[str, Any]) -> str:
    """Return the unit of replication and the nuisance terms in a test's ``params``, as a phrase."""
    terms = [f"“{key}”" for key in (params.get("batch_key"), *params.get("covariate_keys", ())) if key]
    adjustment = f"adjusted for {join_names(terms)}" if terms else "no adjustment"
    return f"with “{params['subject_key']}” as the unit of replication and {adjustment}"


def describe_sample_dots(samples: pd.DataFrame) -> str:
    """Return the caption of a figure that has a dot for each of a test's ``samples``."""
    caption = "Each dot is a sample, before any adjustment."
    if has_repeated_visits(samples):
        caption += " Lines follow one subject, through the mean of its samples."
    return caption
