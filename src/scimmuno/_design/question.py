"""What a test is asked: its single contrasts, and the joint hypothesis that spans them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scimmuno._core.inference.design import Design, JointDesign
from scimmuno._core.inference.model import is_testable
from scimmuno._data.accessors import Data, to_list
from scimmuno._errors import Argument, InvalidInputError, Message, TooFewSubjectsWarning, format_names

from .cohort import Cohort
from .contrast import (
    Comparison,
    Period,
    Phenotype,
    build_comparison,
    compare_phenotype,
    describe_effects,
    get_time_column,
)
from .factors import Arms, Visits, resolve_arms, resolve_visits, use_time_as_condition
from .formula import compare_formula
from .model_matrix import list_formula_keys
from .overall import describe_any_effect, describe_overall


@dataclass(frozen=True)
class Question:
    """The hypotheses of one call of a test."""

    cohort: Cohort
    """The cohort as it is tested: visits without arms are its condition, and it has survival only if that is tested."""
    contrasts: list[Comparison]
    """Comparisons of one column each. A pair of groups or visits has only its own samples."""
    overall: Comparison | None
    """The joint hypothesis on all compared samples, with a `JointDesign`; None if there is one contrast."""
    directions: list[Comparison]
    """Comparisons of one column each, on the samples of `overall`, that span it; without it, `contrasts`."""
    variables: dict[str, str]
    """The names of the columns ``condition`` and ``time`` of `Comparison.samples`, for the axes of plots."""
    max_true_nulls: int = 1
    """The most `contrasts` whose null hypotheses can be true if that of `overall` is false (Shaffer 1986)."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """The arguments of `resolve_question`, in a form that ``uns`` can store."""

    @property
    def is_survival(self) -> bool:
        """Whether the label is the martingale residual of the cohort's survival outcome."""
        return self.cohort.duration_key is not None

    @property
    def comparisons(self) -> list[Comparison]:
        """`overall`, if there is one, and then the `contrasts`. The first has all compared samples."""
        return self.contrasts if self.overall is None else [self.overall, *self.contrasts]

    @property
    def title(self) -> str:
        """What the whole question compares, such as "severe versus mild" or "any effect of arm by visit"."""
        if self.overall is None:
            return self.contrasts[0].effect_labels["title"]
        return describe_any_effect(self.variables)

    @property
    def params(self) -> dict[str, Any]:
        """The design and the arguments that a result records."""
        return self.cohort.keys | self.arguments

    def get_rows(self, comparison: Comparison) -> NDArray[np.intp]:
        """Return the row in `cohort` of each sample of ``comparison``."""
        return self.cohort.table.index.get_indexer(comparison.samples.index)


def resolve_question(
    data: Data,
    cohort: Cohort,
    *,
    contrast: Any = None,
    time_key: str | None = None,
    times: Sequence[Any] | None = None,
    formula: str | None = None,
) -> Question:
    """Return the hypotheses that the arguments of a test describe; ``docs/cohort/designs.md`` lists the cases.

    A ``contrast`` or a ``formula`` replaces a recorded survival outcome.
    """
    if contrast is not None or formula is not None:
        _check_survival_is_recorded(cohort, Argument("contrast" if formula is None else "formula"))
        cohort = cohort.drop_survival()
    time = get_time_column(data, cohort, time_key, times)
    if formula is not None and time is not None:
        raise InvalidInputError(
            Message("{} cannot be combined with {}.", Argument("formula"), Argument("time_key")),
            "Write the time as a term of the formula, as in '~ arm * visit'.",
        )
    if formula is not None:
        overall, contrasts, variables = compare_formula(data, cohort, formula, contrast)
        question = Question(cohort, contrasts, overall, contrasts, variables, max(len(contrasts) - 1, 1))
        contrast = [comparison.effect_labels["title"] for comparison in contrasts]
    elif time is not None and not _has_arms(cohort, str(time_key)):
        question = _cross_factors(*use_time_as_condition(data, cohort, time, times, contrast), None)
    else:
        arms = resolve_arms(data, cohort, contrast)
        question = _cross_factors(cohort, arms, None if time is None else resolve_visits(time, times, arms))
    names = None if contrast is None else [str(name) for name in to_list(contrast)]
    formula_arguments = {"formula": formula, "formula_keys": list_formula_keys(formula) or None}
    return replace(question, arguments={"contrast": names, "time_key": time_key, **formula_arguments})


def _check_survival_is_recorded(cohort: Cohort, argument: Argument) -> None:
    """Raise an error if a survival outcome was passed as an argument, and ``argument`` would replace it."""
    if cohort.duration_key is not None and cohort.is_survival_requested:
        raise InvalidInputError(
            Message("{} and {} ask different questions.", Argument("duration_key"), argument),
            Message("Pass one of them. To adjust survival for a column, name it in {}.", Argument("covariate_keys")),
        )


def _has_arms(cohort: Cohort, time_key: str) -> bool:
    """Return whether ``cohort`` has a survival outcome, or a condition that varies and is not the time."""
    key = cohort.condition_key
    return cohort.duration_key is not None or (key not in (None, time_key) and cohort.table[key].nunique() > 1)


def _cross_factors(cohort: Cohort, arms: Arms, visits: Visits | None) -> Question:
    """Return the question of the effect of ``arms``, or of their interaction with ``visits``."""
    periods: Sequence[Period | None] = [None] if visits is None else visits.contrasts
    pairs = list(product(arms.contrasts, periods))
    variables = {
        "condition": f"excess risk (martingale residual of {cohort.duration_key})"
        if cohort.duration_key
        else str(cohort.condition_key)
    }
    variables |= {} if visits is None else {"time": visits.key}
    if len(pairs) == 1:
        contrasts = [compare_phenotype(cohort, *pairs[0])]
        return Question(cohort, contrasts, None, contrasts, variables)
    overall = _compare_overall(cohort, arms, visits)
    contrasts = [compare_phenotype(cohort, *pair) for pair in pairs if _has_all_groups(*pair)]
    contrasts = [comparison for comparison in contrasts if is_testable(comparison.design)]
    titles = {comparison.effect_labels["title"] for comparison in contrasts}
    omitted = [title for pair in pairs if (title := describe_effects(*pair)["title"]) not in titles]
    if omitted and contrasts:
        warnings.warn(TooFewSubjectsWarning(f"Too few subjects to test {format_names(omitted)}."), stacklevel=4)
    rows = cohort.table.index.get_indexer(overall.samples.index)
    directions = [
        _compare_direction(overall, rows, phenotype, period, group)
        for (group, phenotype), period in product(
            arms.directions.items(), [None] if visits is None else visits.directions
        )
    ]
    directions = [comparison for comparison in directions if is_testable(comparison.design)] or directions
    return Question(cohort, contrasts, overall, directions, variables, len(pairs) - arms.min_false_count)


def _has_all_groups(phenotype: Phenotype, period: Period | None) -> bool:
    """Return whether ``phenotype`` varies at two times or more, or at all without a ``period``."""
    time = np.zeros(len(phenotype.label)) if period is None else period.time
    label = pd.Series(phenotype.label)
    if len(np.unique(time[~np.isnan(time)])) > 2:
        return bool((pd.Series(time).groupby(label).nunique() > 1).sum() > 1)
    return bool((label.groupby(time).nunique() > 1).all())


def _compare_overall(cohort: Cohort, arms: Arms, visits: Visits | None) -> Comparison:
    """Return the joint test of the columns of ``arms``, or of their products with those of ``visits``."""
    sample_count = len(cohort.table)
    label = arms.codes
    tested = arms.columns
    nuisance = np.ones((sample_count, 1))
    columns = {"condition": arms.values}
    tested_term = repr(cohort.duration_key or cohort.condition_key)
    effect = arms.overall_effect
    if visits is not None:
        label = np.where(np.isnan(visits.columns[:, 0]), np.nan, label)
        centered = visits.columns - visits.columns[~np.isnan(label)].mean(axis=0)
        tested = (arms.columns[:, :, None] * centered[:, None, :]).reshape(sample_count, -1)
        nuisance = np.hstack([nuisance, arms.columns, visits.columns])
        columns["time"] = visits.values
        tested_term += f" by {visits.key!r}"
        effect = f"change over {visits.key} {effect}"
    design = JointDesign(label, np.arange(sample_count), np.zeros(sample_count, np.intp), nuisance, tested=tested)
    return build_comparison(cohort, design, columns, describe_overall(effect), tested_term)


def _compare_direction(
    overall: Comparison, rows: NDArray[np.intp], phenotype: Phenotype, period: Period | None, group: str
) -> Comparison:
    """Return the test of one column on the samples of ``overall``, which are the cohort's ``rows``."""
    joint = overall.design
    time = None if period is None else period.time[rows]
    design = Design(phenotype.label[rows], joint.subject, joint.batch, joint.nuisance, time)
    return replace(overall, design=design, effect_labels=describe_effects(phenotype, period), group=group)
