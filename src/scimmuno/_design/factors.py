"""The two factors of a study, its arms and its visits, as columns and as single contrasts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scimmuno._data.accessors import Data, find_label, is_numeric, to_labels, to_list
from scimmuno._errors import Argument, InvalidInputError, Message, format_names

from .cohort import Cohort
from .contrast import (
    MAX_PAIRED_GROUPS,
    Period,
    Phenotype,
    check_not_numeric_text,
    describe_trend,
    format_group_name,
    is_continuous,
    resolve_period,
    resolve_phenotype,
    sort_reference_first,
)
from .visit_order import sort_visits

TREND = "trend"

_MAX_VISITS = 24


class Arms(NamedTuple):
    """The groups or the phenotype of a study. Arrays have a row for each sample, with NaN if it is not compared."""

    contrasts: list[Phenotype]
    directions: dict[str, Phenotype]
    """Each group against the rest, by its name."""
    columns: NDArray[np.float64]
    """The columns of the design matrix, without the intercept."""
    codes: NDArray[np.float64]
    """The groups that may differ in variance."""
    values: Any
    """The column ``condition`` of `Comparison.samples`."""
    overall_effect: str
    min_false_count: int = 1
    """The fewest `contrasts` that have an effect if any has."""


class Visits(NamedTuple):
    """The time points of a study, with the fields of `Arms`."""

    key: str
    contrasts: list[Period]
    directions: list[Period]
    columns: NDArray[np.float64]
    values: Any


def _encode_levels(levels: pd.Categorical) -> NDArray[np.float64]:
    """Return the indicator of each level, shape (n_samples, n_levels), with NaN for a sample without one."""
    return np.where(levels.codes[:, None] < 0, np.nan, np.equal.outer(levels.codes, np.arange(len(levels.categories))))


def _select_levels(column: pd.Series, requested: Iterable[Any], argument: str) -> pd.Categorical:
    """Return ``column`` with the ``requested`` levels as ordered categories."""
    labels = to_labels(column)
    names = [find_label(name, labels.categories, str(column.name)) for name in requested]
    if len(names) < 2 or len(set(names)) < len(names):
        raise InvalidInputError(
            Message(
                "{} must name two or more values of {}, each once, out of {}.",
                Argument(argument),
                repr(column.name),
                format_names(labels.categories),
            )
        )
    return labels.set_categories(names, ordered=True)


def _wrap_phenotype(phenotype: Phenotype, key: str) -> Arms:
    """Return the arms that have ``phenotype`` as their only contrast."""
    label = phenotype.label
    is_grouped = isinstance(phenotype.values, pd.Categorical)
    name = str(phenotype.values.categories[-1]) if is_grouped else key
    return Arms(
        contrasts=[phenotype],
        directions={name: phenotype},
        columns=label[:, None],
        codes=label if is_grouped else 0 * label,
        values=phenotype.values,
        overall_effect=f"differs with {key}",
    )


def _compare_groups(data: Data, cohort: Cohort, groups: list[str], pairs: list[tuple[str, str]]) -> Arms:
    """Return the arms ``groups``, with a contrast for each of the ``(reference, other)`` in ``pairs``."""
    key = str(cohort.condition_key)
    levels = to_labels(cohort.table[key]).set_categories(groups)
    indicators = _encode_levels(levels)
    directions = {}
    for group, label in zip(groups, indicators.T, strict=True):
        name = format_group_name(key, group)
        phrases = (f"outside {name}", f"in {name}", f"{name} / the rest", f"{name} versus the rest")
        directions[group] = Phenotype(label, levels, *phrases)
    return Arms(
        contrasts=[resolve_phenotype(data, cohort, pair[::-1]) for pair in pairs],
        directions=directions,
        columns=indicators[:, 1:],
        codes=indicators @ np.arange(len(groups)),
        values=levels,
        overall_effect=f"differs with {key}",
        min_false_count=min(sum(group in pair for pair in pairs) for group in groups),
    )


def _is_trend(condition: pd.Series, contrast: Any) -> bool:
    """Return whether ``contrast`` asks for a trend. A group that is named "trend" takes precedence."""
    first = [] if contrast is None else to_list(contrast)[:1]
    return list(map(str, first)) == [TREND] and TREND not in to_labels(condition).categories


def _resolve_trend(condition: pd.Series, order: list[Any]) -> Phenotype:
    """Return the trend over the groups in ``order``, or by default over the ordered categories or the numbers."""
    key = str(condition.name)
    if not order and is_numeric(condition) and condition.nunique() > 1:
        return describe_trend(key, condition.to_numpy(float, na_value=np.nan))
    labels = to_labels(condition)
    if not order and not labels.ordered and len(labels.categories) > 1:
        raise InvalidInputError(
            f"A trend needs the order of the groups of {key!r}, which is not defined.",
            Message(
                "List them from lowest to highest, as in {}, or make the column an ordered Categorical.",
                Argument("contrast", (TREND, *labels.categories[:MAX_PAIRED_GROUPS])),
            ),
        )
    levels = _select_levels(condition, order or labels.categories, "contrast")
    low, high = (format_group_name(key, name) for name in levels.categories[[0, -1]])
    label = np.where(levels.codes < 0, np.nan, levels.codes)
    return Phenotype(label, levels, f"toward {low}", f"toward {high}", f"per step of {key}", f"trend with {key}")


def resolve_arms(data: Data, cohort: Cohort, contrast: Any) -> Arms:
    """Return the groups, the trend or the phenotype that ``contrast`` selects; by default every pair of groups."""
    key = str(cohort.duration_key or cohort.condition_key)
    if cohort.duration_key is None and cohort.condition_key is not None:
        condition = cohort.table[key]
        if _is_trend(condition, contrast):
            return _wrap_phenotype(_resolve_trend(condition, to_list(contrast)[1:]), key)
        if contrast is None and condition.nunique() > 2 and not (cohort.reference is None and is_continuous(condition)):
            groups = sort_reference_first(check_not_numeric_text(condition), cohort.reference)
            if len(groups) > MAX_PAIRED_GROUPS:
                raise InvalidInputError(
                    f"{key!r} has {len(groups)} groups, too many to compare them all.",
                    Message("Name a {}.", Argument("contrast")),
                )
            if len(groups) > 2:
                return _compare_groups(data, cohort, groups, list(combinations(groups, 2)))
    return _wrap_phenotype(resolve_phenotype(data, cohort, contrast), key)


def _order_visits(time: pd.Series, times: Sequence[Any] | None) -> pd.Categorical:
    """Return the visits with the baseline first: as in ``times``, or the ordered categories, or by name."""
    times = sort_visits(check_not_numeric_text(time)) if times is None else times
    levels = _select_levels(time, to_list(times), "times")
    if len(levels.categories) > _MAX_VISITS:
        raise InvalidInputError(
            f"{time.name!r} has {len(levels.categories)} visits, too many to compare them all.",
            Message("Name at most {} in {}, or make the column numeric.", _MAX_VISITS, Argument("times")),
        )
    return levels


def resolve_visits(time: pd.Series, times: Sequence[Any] | None, arms: Arms) -> Visits:
    """Return each later visit against the baseline, or the one period of two visits or of a numeric ``time``."""
    key = str(time.name)
    if len(to_list(times)) <= 2 if times is not None else is_numeric(time) or time.nunique() <= 2:
        period = resolve_period(time, times)
        return Visits(key, [period], [period], period.time[:, None], period.values)
    levels = _order_visits(time, times)
    present = [name for name in levels.categories if name in set(levels[~np.isnan(arms.codes)])]
    levels = levels.set_categories(present if len(present) > 1 else levels.categories)
    baseline, *later = levels.categories
    indicators = _encode_levels(levels)
    directions = [
        Period(key, column, levels, f"at {format_group_name(key, name)}")
        for name, column in zip(levels.categories, indicators.T, strict=True)
    ]
    periods = [resolve_period(time, (baseline, name)) for name in later]
    return Visits(key, periods, directions, indicators[:, 1:], levels)


def use_time_as_condition(
    data: Data, cohort: Cohort, time: pd.Series, times: Sequence[Any] | None, contrast: Any
) -> tuple[Cohort, Arms]:
    """Return the cohort whose condition is ``time``, and its visits as arms, each against the baseline."""
    key = str(time.name)
    if time.nunique() < 2:
        raise InvalidInputError(f"All samples have the same {key!r}, so there is no change over time to compare.")
    is_slope = times is None and is_numeric(time) and (contrast is None or _is_trend(time, contrast))
    is_trend = _is_trend(time, contrast) and not is_slope
    column = time if is_slope or (is_trend and times is None) else _order_visits(time, times)
    covariate_keys = [name for name in cohort.covariate_keys if name != key]
    table = cohort.table.assign(**{key: column})
    cohort = replace(cohort, condition_key=key, covariate_keys=covariate_keys, reference=None, table=table)
    if is_slope:
        return cohort, _wrap_phenotype(describe_trend(key, time.to_numpy(float)), key)
    visits = list(to_labels(table[key]).categories)
    if contrast is not None or len(visits) == 2:
        return cohort, resolve_arms(data, cohort, contrast)
    return cohort, _compare_groups(data, cohort, visits, [(visits[0], visit) for visit in visits[1:]])
