"""The chronological order of visits, from their names."""

import re
from collections.abc import Sequence

import pandas as pd

from scimmuno._data.accessors import to_labels
from scimmuno._errors import Argument, InvalidInputError, Message, format_names

_BASELINE_NAME = re.compile(r"baseline|bl|pre([ _-]?(treatment|therapy|vacc\w*|dose|tx))?|before|screening", re.I)
_NUMBER = re.compile(r"([-\N{MINUS SIGN}]?\d+(?:\.\d+)?)")
_DAYS_PER_UNIT = {
    name: days
    for names, days in {
        "h hr hour": 1 / 24,
        "d day": 1,
        "w wk week": 7,
        "m mo month": 30.4,
        "y yr year": 365.25,
    }.items()
    for name in names.split()
}


def _parse_times(names: Sequence[str]) -> list[list[float]] | None:
    """Return sort keys if the names differ only in their numbers, or each is a number with a unit of time."""
    if all(re.search(r"\w-\d", name) for name in names):  # a separator, as in "visit-2" or a date
        names = [re.sub(r"(?<=\w)-(?=\d)", " ", name) for name in names]
    splits = [_NUMBER.split(name.lower()) for name in names]
    numbers = [[float(text.replace("\N{MINUS SIGN}", "-")) for text in split[1::2]] for split in splits]
    units = [re.sub(r"[\W_]+|s\b", "", " ".join(split[::2])) for split in splits]
    if len(set(units)) == 1 and (
        units[0] or max(map(len, numbers)) == 1 or all(row[0] > 1900 for row in numbers if row)
    ):
        return numbers
    if all(len(row) == 1 and unit in _DAYS_PER_UNIT for row, unit in zip(numbers, units, strict=True)):
        return [[row[0] * _DAYS_PER_UNIT[unit]] for row, unit in zip(numbers, units, strict=True)]
    return None


def sort_visits(time: pd.Series) -> list[str]:
    """Return the values of ``time`` with the baseline first, or raise an error if their names do not show it."""
    labels = to_labels(time)
    names = list(labels.categories)
    if labels.ordered:
        return names
    baselines = [name for name in names if _BASELINE_NAME.fullmatch(name)]
    others = [name for name in names if name not in baselines]
    keys = _parse_times(others) if others else None
    if keys is not None:
        others = sorted(others, key=dict(zip(others, keys, strict=True)).__getitem__)
    if len(baselines) == 1 or (not baselines and keys is not None and keys.count(min(keys)) == 1):
        return baselines + others
    raise InvalidInputError(
        f"The order of the time points in {time.name!r} is not defined.",
        Message("List them from the baseline on in {}, out of {}.", Argument("times"), format_names(names)),
    )
