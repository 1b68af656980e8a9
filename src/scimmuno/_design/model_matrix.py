"""The design matrix of a formula. formulaic parses and encodes it, but never evaluates it as Python."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from scimmuno._data.accessors import Data, is_numeric, to_labels
from scimmuno._errors import Argument, InvalidInputError, Message, format_names

from .cohort import Cohort, get_sample_column
from .contrast import check_not_numeric_text, sort_reference_first, standardize_values

_TRANSFORMS: dict[str, Callable] = {
    "center": lambda values: values - np.nanmean(values),
    "log": np.log,
    "log10": np.log10,
    "log1p": np.log1p,
    "log2": np.log2,
    "scale": standardize_values,
    "sqrt": np.sqrt,
    "square": np.square,
}
_NAME = r"(?:[^\W\d][\w.]*+|`[^`]+`)"
_CALL = re.compile(rf"({'|'.join(['C', *_TRANSFORMS])})\(\s*({_NAME})\s*\)")
_SYNTAX = re.compile(rf"\s*~?(?:{_CALL.pattern}|{_NAME}(?!\s*\()|(?:\*\*|\^)\s*[23]\b|[01]\b|[-+*:/()\s])++")
_MAX_PRODUCTS = 8
"""Each ``*`` can double the number of terms."""


class ModelMatrix(NamedTuple):
    """A formula, evaluated on the samples that have all of its variables."""

    matrix: pd.DataFrame
    term_columns: dict[str, list[int]]
    """The column indices of each term but the intercept."""
    term_keys: dict[str, list[str]]
    """The columns of ``obs`` that each term reads."""
    variables: pd.DataFrame
    """Those columns, for all samples: as categories with the reference first, or as untransformed numbers."""


def _parse_terms(formula: Any) -> list[Any]:
    """Return the terms of ``formula``, or raise an error unless it has only names, operators and known transforms."""
    from formulaic import Formula
    from formulaic.errors import FormulaicError

    advice = (
        "Write it like '~ condition * sex + age', with column names, the operators + - * : / and the transforms "
        f"{format_names(['C', *_TRANSFORMS])} of one column. Put other names in backticks."
    )
    error = InvalidInputError(Message("{} is not a valid formula.", Argument("formula", formula)), advice)
    if not isinstance(formula, str) or not _SYNTAX.fullmatch(formula) or formula.count("*") > _MAX_PRODUCTS:
        raise error
    try:
        return list(Formula(formula))
    except (FormulaicError, SyntaxError, ValueError, RecursionError) as cause:
        raise error from cause


def _split_factor(factor: Any) -> tuple[str | None, str]:
    """Return the transform, if any, and the column of a factor of a term."""
    call = _CALL.fullmatch(factor.expr) if factor.eval_method.value == "python" else None
    return (None, factor.expr) if call is None else (call[1], call[2].strip("`"))


def _list_factors(term: Any) -> list[Any]:
    return [factor for factor in term.factors if factor.eval_method.value != "literal"]


def list_formula_keys(formula: str | None) -> list[str]:
    """Return the columns that ``formula`` reads."""
    terms = [] if formula is None else _parse_terms(formula)
    return list(dict.fromkeys(_split_factor(factor)[1] for term in terms for factor in _list_factors(term)))


def _read_factor(data: Data, cohort: Cohort, transform: str | None, key: str) -> tuple[Any, Any]:
    """Return the variable ``key`` of each sample, and its values after ``transform``."""
    column = get_sample_column(data, key, cohort.sample, cohort.table.index, complete=False)
    if transform == "C" or (transform is None and not is_numeric(check_not_numeric_text(column))):
        reference = cohort.reference if key == cohort.condition_key else None
        levels = to_labels(column).set_categories(sort_reference_first(column, reference))
        return levels, levels
    if not is_numeric(column):
        raise InvalidInputError(f"The transform {transform!r} in the formula needs numbers, but {key!r} holds labels.")
    values = column.to_numpy(float, na_value=np.nan)
    with np.errstate(all="ignore"):
        transformed = values if transform is None else _TRANSFORMS[transform](values)
    if (is_invalid := ~np.isfinite(transformed) & ~np.isnan(values)).any():
        raise InvalidInputError(
            f"The formula's value of {key!r} is not finite for the samples {format_names(column.index[is_invalid])}.",
            "Correct these values, or use another transform.",
        )
    return values, transformed


def build_model_matrix(data: Data, cohort: Cohort, formula: str) -> ModelMatrix:
    """Evaluate ``formula``. A sample with a missing value is left out."""
    from formulaic import Formula
    from formulaic.parser.types import Factor, Term

    terms = _parse_terms(formula)
    variables = {}
    factors = {}
    for factor in (factor for term in terms for factor in _list_factors(term)):
        transform, key = _split_factor(factor)
        variables[key], factors[factor.expr] = _read_factor(data, cohort, transform, key)
    if not factors:
        raise InvalidInputError(Message("{} has no term to test.", Argument("formula", formula)))
    frame = pd.DataFrame(factors, index=cohort.table.index).dropna()
    for name in frame:
        if frame[name].nunique() < 2:
            raise InvalidInputError(
                f"{name!r} does not vary among the samples that have all variables of the formula.", "Remove the term."
            )
        if frame[name].dtype == "category":
            frame[name] = frame[name].cat.remove_unused_categories()
    lookups = [
        Term([Factor(factor.expr, eval_method="lookup") for factor in _list_factors(term)] or term.factors)
        for term in terms
    ]
    matrix = Formula(lookups).get_model_matrix(frame, context={})
    names = {term: ":".join(factor.expr for factor in _list_factors(term)) for term in matrix.model_spec.term_indices}
    return ModelMatrix(
        pd.DataFrame(np.asarray(matrix, np.float64), frame.index, list(matrix.columns)),
        {name: list(matrix.model_spec.term_indices[term]) for term, name in names.items() if name},
        {
            ":".join(factor.expr for factor in _list_factors(term)): [
                _split_factor(factor)[1] for factor in _list_factors(term)
            ]
            for term in terms
        },
        pd.DataFrame(variables, index=cohort.table.index),
    )
