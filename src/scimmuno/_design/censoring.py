"""Recognition of censored survival times, which must not be analyzed as plain numbers."""

import pandas as pd

from scimmuno._data.accessors import Data, get_obs_column, list_obs_keys
from scimmuno._data.conventions import COHORT_KEY
from scimmuno._errors import Argument, InvalidInputError, Message
from scimmuno._formats.naming import split_words

from .cohort import Cohort

_ENDPOINT_WORDS = frozenset(
    {"os", "pfs", "efs", "dfs", "rfs", "dss", "css", "dmfs", "dfi", "pfi", "ttp", "dor", "tte", "ttr", "ttf"}
    | {"survival", "surv", "survtime", "futime", "followup"}
)
_DURATION_WORDS = frozenset(
    {"time", "day", "days", "week", "weeks", "month", "months", "year", "years", "duration", "follow", "fu"}
)
_OTHER_DURATION_WORDS = frozenset({"age", "onset"})
_STATUS_WORDS = frozenset({"status", "outcome", "indicator", "patient", "last"})
_FILLER_WORDS = frozenset({"up", "in", "of", "last", "total", "obs", "observation", "observed", "study"})
_EVENT_WORDS = frozenset(
    {"event", "events", "cens", "censor", "censored", "censoring", "fustat", "death", "dead", "died", "deceased"}
    | {
        "alive",
        "vital",
        "mortality",
        "relapse",
        "relapsed",
        "progression",
        "progressed",
        "recurrence",
        "recurred",
        "failure",
    }
)
_MIN_DISTINCT_TIMES = 10
"""With fewer distinct values, most of them shared by subjects, a duration is a schedule of visits."""


def _parse_name(name: str) -> set[str]:
    """Return the words of a column name, also those that are run together, as in ``OSmonths``."""
    suffixes = _DURATION_WORDS | {"status", "event"}
    words = set(split_words(name))
    for word in tuple(words):
        for suffix in suffixes:
            if word.endswith(suffix) and word.removesuffix(suffix) in _ENDPOINT_WORDS:
                words = words - {word} | {word.removesuffix(suffix), suffix}
    return words


def _find_event_key(data: Data, key: str) -> str | None:
    """Return a column of two or three codes that may mark the censoring of the column ``key``."""
    key_words = _parse_name(key)
    # "disease_duration" and "days_since_vaccination" are not the times of an event that the name does not mention.
    is_generic = "to" in key_words or key_words <= _DURATION_WORDS | _FILLER_WORDS | _ENDPOINT_WORDS | _EVENT_WORDS
    for name in list_obs_keys(data):
        words = _parse_name(name)
        # "status", "OS_status" and "OS" qualify beside "OS_days"; "smoking_status" does not.
        is_indicator = words & _EVENT_WORDS or (words and words <= key_words | _ENDPOINT_WORDS | _STATUS_WORDS)
        is_related = is_generic or (words & key_words and words & (_EVENT_WORDS | _STATUS_WORDS))
        if name != key and is_indicator and is_related and 2 <= get_obs_column(data, name).nunique() <= 3:
            return name
    return None


def _is_follow_up_time(times: pd.Series, subjects: pd.Series) -> bool:
    """Return whether each subject has one time, and the times are not a schedule that subjects share."""
    is_constant = (times.groupby(subjects, observed=True).nunique() <= 1).all()
    return bool(is_constant) and times.nunique() >= min(_MIN_DISTINCT_TIMES, subjects.nunique() / 2)


def check_not_censored(data: Data, cohort: Cohort) -> None:
    """Raise `ValueError` if the numeric condition of ``cohort`` is a censored time to an event."""
    if cohort.censored is not None and not cohort.censored:
        return
    key = str(cohort.condition_key)
    words = _parse_name(key)
    design = data.uns.get(COHORT_KEY, {})
    is_declared = cohort.censored or key == design.get("duration_key")
    event_key = design["event_key"] if key == design.get("duration_key") else _find_event_key(data, key)
    is_duration = (
        words & _DURATION_WORDS
        and not words & _OTHER_DURATION_WORDS
        and _is_follow_up_time(cohort.table[key], cohort.table[cohort.subject_key])
    )
    if is_declared or words & _ENDPOINT_WORDS or (is_duration and (event_key or words & _EVENT_WORDS)):
        raise InvalidInputError(
            f"{key!r} looks like a time to an event{f', censored by {event_key!r}' if event_key else ''}. Where "
            "follow-up ended first, the true time is unknown, so it cannot be analyzed as a plain number.",
            Message(
                "Pass {} and {} instead. If every time is complete, pass {}.",
                Argument("duration_key", key),
                Argument("event_key", event_key or ...),
                Argument("censored", False, function="pp.setup_cohort"),
            ),
        )
