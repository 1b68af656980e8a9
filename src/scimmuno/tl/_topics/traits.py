"""The traits of `tl.topic_association`, and the question that each one asks."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from scimmuno._data.accessors import Data, find_label, to_labels, to_list
from scimmuno._design.cohort import Cohort, get_sample_column
from scimmuno._design.contrast import Comparison, add_covariate, check_not_numeric_text
from scimmuno._design.question import Question, resolve_question
from scimmuno._errors import Argument, ConfoundedDesignError, ConfoundingWarning, InvalidInputError, Message


class TraitQuestion(NamedTuple):
    """The question of one trait."""

    trait: str
    question: Question
    condition_key: str | None = None
    """The condition, if it is a further covariate."""
    confounded_titles: frozenset[str] = frozenset()
    """The comparisons that cannot be adjusted for it."""

    def format_title(self, title: str) -> str:
        """Return the ``title`` of a comparison, with the condition that it is confounded with."""
        return f"{title}, confounded with {self.condition_key}" if title in self.confounded_titles else title

    def list_adjustments(self, comparison: Comparison) -> list[str]:
        """Return the batch, and the covariates that vary among the samples of ``comparison``."""
        cohort = self.question.cohort
        keys = list(cohort.covariate_keys)
        if self.condition_key is not None and comparison.effect_labels["title"] not in self.confounded_titles:
            keys.append(self.condition_key)
        varying_keys = [key for key in keys if cohort.table[key][comparison.samples.index].nunique() > 1]
        return [*filter(None, [cohort.batch_key]), *varying_keys]


def _get_default_trait(cohort: Cohort | None, groupby: str | None, arguments: dict[str, Any]) -> str | None:
    """Return the formula, survival, a condition that varies, or the time. Without cell types, also a constant one."""
    if cohort is None or arguments["formula"] is not None:
        return arguments["formula"]
    key = cohort.condition_key
    if cohort.duration_key is not None and (arguments["contrast"] is None or key is None):
        return cohort.duration_key
    if key is not None and cohort.table[key].nunique() > 1:
        return key
    return arguments["time_key"] or (key if groupby is None else None)


def resolve_traits(
    cohort: Cohort | None, traits: Any, groupby: str | None, arguments: dict[str, Any], reference: Any
) -> list[str]:
    """Return ``traits`` as a list, given the ``arguments`` of `resolve_question`. A formula counts as one trait."""
    if traits is not None and arguments["formula"] is not None:
        raise InvalidInputError(Message("{} replaces `traits`. Pass one of them.", Argument("formula")))
    if traits is None:
        traits = list(filter(None, [_get_default_trait(cohort, groupby, arguments)]))
    traits = list(dict.fromkeys(to_list(traits)))
    if not traits and groupby is None:
        raise InvalidInputError(
            "There is nothing to relate the topics to.",
            Message("Name `traits` of the subjects, or cell types in {}.", Argument("groupby")),
        )
    if (arguments["contrast"] is not None or reference is not None) and len(traits) != 1:
        raise InvalidInputError(
            Message(
                "{} and {} name groups of one trait. Test each trait in a call of its own.",
                Argument("contrast"),
                Argument("reference"),
            )
        )
    return traits


def _resolve_reference(trait: pd.Series, requested: Any, cohort: Cohort) -> str | None:
    if requested is not None:
        return find_label(requested, to_labels(trait).categories, str(trait.name))
    return cohort.reference if trait.name == cohort.condition_key else None


def _adjust_for_condition(trait: str, question: Question, condition_key: str) -> TraitQuestion:
    """Add the condition to each comparison that is not confounded with it, as severity may be with disease."""
    contrasts = []
    confounded_titles = []
    for comparison in question.contrasts:
        try:
            contrasts.append(add_covariate(comparison, question.cohort, condition_key))
        except ConfoundedDesignError:
            contrasts.append(comparison)
            confounded_titles.append(title := comparison.effect_labels["title"])
            message = f"{trait!r}: {title}, confounded with {condition_key}. Any difference may be due to either."
            warnings.warn(ConfoundingWarning(message), stacklevel=4)
    question = replace(question, contrasts=contrasts)
    if question.overall is not None and confounded_titles:
        # The contrasts then have different models, so the overall test does not imply that one of them has an effect.
        confounded_titles.append(question.overall.effect_labels["title"])
        question = replace(question, max_true_nulls=len(contrasts))
    elif question.overall is not None:
        question = replace(question, overall=add_covariate(question.overall, question.cohort, condition_key))
    return TraitQuestion(trait, question, condition_key, frozenset(confounded_titles))


def resolve_trait_question(
    data: Data, cohort: Cohort, trait: str, arguments: dict[str, Any], reference: Any, add_condition: bool
) -> TraitQuestion:
    """Return the question of ``trait``, given the ``arguments`` of `resolve_question`."""
    if trait in (arguments["formula"], cohort.duration_key):
        if reference is not None and cohort.condition_key is not None:
            cohort = replace(
                cohort, reference=_resolve_reference(cohort.table[cohort.condition_key], reference, cohort)
            )
        return TraitQuestion(trait, resolve_question(data, cohort, **arguments))
    column = check_not_numeric_text(get_sample_column(data, trait, cohort.sample, cohort.table.index, complete=False))
    trait_cohort = replace(
        cohort.drop_survival(),
        condition_key=trait,
        covariate_keys=[name for name in cohort.covariate_keys if name != trait],
        reference=_resolve_reference(column, reference, cohort),
        table=cohort.table.assign(**{trait: column}),
    )
    question = resolve_question(data, trait_cohort, **arguments)
    if not add_condition or cohort.condition_key in (None, trait, *question.cohort.covariate_keys):
        return TraitQuestion(trait, question)
    return _adjust_for_condition(trait, question, str(cohort.condition_key))
