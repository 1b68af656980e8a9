"""Parsing of the columns of a survival outcome, as clinical tables spell them."""

import re

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scimmuno._data.accessors import is_numeric, to_labels
from scimmuno._errors import Argument, InvalidInputError, Message, format_names
from scimmuno._formats.naming import split_words

_FLAGS = dict.fromkeys(["1", "1.0", "true", "t", "yes", "y"], 1.0) | dict.fromkeys(
    ["0", "0.0", "false", "f", "no", "n"], 0.0
)
_EVENT_STATES = frozenset(
    {"event", "dead", "death", "died", "deceased", "expired", "failure", "failed", "dead of disease"}
    | {"relapse", "relapsed", "progression", "progressed", "recurrence", "recurred", "recurred progressed"}
)
_CENSORED_STATES = frozenset({"censored", "censor", "alive", "living", "survived", "lost to follow up", "remission"})
_NEGATED_STATE = re.compile(r"(?:no|not|non) ?(.+)|(.+?) ?free")
_CODED_STATE = re.compile(r"\s*([01])\s*:.*")  # cBioPortal's "1:DECEASED"
_MISSING_LABELS = frozenset({"na", "n a", "none", "unknown", "not reported", "not available", ""})
_CENSORING_NAME_WORDS = frozenset(
    {"cens", "censor", "censored", "censoring", "cnsr", "alive", "living", "survived", "survivor", "remission"}
)
_DECIMAL = re.compile(r"\s*[-+]?(?:\d+\.?\d*|\.\d+)\s*")


def _normalize_label(label: str) -> str:
    return re.sub(r"[^\w.]+|_", " ", label.lower()).strip()


def _parse_state(label: str) -> float | None:
    """Return 1 for the name of an event, 0 for that of censoring, NaN for a missing value, and otherwise None."""
    if match := _CODED_STATE.fullmatch(label):
        return float(match[1])
    state = _normalize_label(label)
    if state in _MISSING_LABELS:
        return np.nan
    if state in _EVENT_STATES:
        return 1.0
    negation = _NEGATED_STATE.fullmatch(state)
    is_negated = negation is not None and (negation[1] or negation[2]) in _EVENT_STATES | {"disease"}
    return 0.0 if is_negated or state in _CENSORED_STATES else None


def parse_events(column: pd.Series) -> NDArray[np.float64]:
    """Return 1 where ``column`` says that the event occurred, 0 where it was censored, and NaN where it is missing."""
    labels = to_labels(column)
    argument = Argument("event_key", column.name)
    advice = "Use a column that is 1 or True where the event occurred, and 0 or False where follow-up ended first."
    flags = [_FLAGS.get(label.strip().lower()) for label in labels.categories]
    codes = [
        _parse_state(label) if flag is None else flag for label, flag in zip(labels.categories, flags, strict=True)
    ]
    if None in codes:
        template = "{} has the values {}, which do not say which is the event and which is censoring."
        raise InvalidInputError(Message(template, argument, format_names(labels.categories)), advice)
    states = {_normalize_label(label) for label in labels.categories} & _EVENT_STATES
    if len(states) > 1:
        raise InvalidInputError(
            Message("{} has several kinds of event: {}.", argument, format_names(sorted(states))), advice
        )
    words = split_words(str(column.name))
    # "relapse_free" is true without an event, whereas "relapse_free_survival_event" names an endpoint.
    is_negated = "".join(words).endswith("free") or bool({"no", "not", "non"}.intersection(words))
    if any(flag is not None for flag in flags) and (is_negated or _CENSORING_NAME_WORDS.intersection(words)):
        template = "The name of {} suggests that 1 or True marks a censored subject, and not an event."
        raise InvalidInputError(Message(template, argument), f"{advice} Give it a name such as 'event'.")
    return np.array([*codes, np.nan])[labels.codes]


def parse_durations(column: pd.Series) -> NDArray[np.float64]:
    """Return the follow-up times of ``column``, which is indexed by sample; NaN where they are missing."""
    argument = Argument("duration_key", column.name)
    if pd.api.types.is_timedelta64_dtype(column):
        column = column / pd.Timedelta(days=1)
    if is_numeric(column):
        durations = column.to_numpy(float, na_value=np.nan)
    else:
        labels = to_labels(column)
        texts = ["nan" if _normalize_label(label) in _MISSING_LABELS else label for label in labels.categories]
        if invalid_texts := [text for text in texts if text != "nan" and not _DECIMAL.fullmatch(text)]:
            raise InvalidInputError(
                Message("{} has values that are not numbers: {}.", argument, format_names(invalid_texts)),
                "Use the time from the start of follow-up to the event or to the last contact, in one unit.",
            )
        durations = np.array([*map(float, texts), np.nan])[labels.codes]
    if (is_invalid := (durations < 0) | np.isinf(durations)).any():
        template = "{} is negative or infinite for the samples {}."
        raise InvalidInputError(
            Message(template, argument, format_names(column.index[is_invalid])),
            "Correct it, or leave it empty to exclude those subjects.",
        )
    return durations
