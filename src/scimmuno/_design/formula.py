"""The comparisons of a formula: a contrast matrix over the columns of its design matrix."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.linalg import null_space

from scimmuno._core.inference.design import JointDesign
from scimmuno._core.inference.strata import is_confounded
from scimmuno._data.accessors import Data, is_numeric, to_labels, to_list
from scimmuno._errors import Argument, ConfoundedDesignError, InvalidInputError, Message, format_names

from .cohort import Cohort
from .contrast import Comparison, build_comparison, create_design, format_group_name, resolve_contrast
from .model_matrix import ModelMatrix, build_model_matrix
from .overall import describe_overall


def _create_contrast_error(model: ModelMatrix, cause: str) -> InvalidInputError:
    return InvalidInputError(
        Message("{} {}.", Argument("contrast"), cause),
        f"Name terms, out of {format_names(model.term_columns)}; or give a constraint such as 'a - b', or a matrix, "
        f"over the columns {format_names(model.matrix.columns)}.",
    )


def _parse_text(model: ModelMatrix, text: str) -> NDArray[np.float64]:
    """Return the rows of the contrast matrix for the name of a term or of a column, or for linear constraints."""
    from formulaic.utils.constraints import LinearConstraints

    names = list(model.matrix.columns)
    factors = {name.strip() for name in text.split(":")}
    for term, columns in model.term_columns.items():
        if factors == set(term.split(":")):
            return np.eye(len(names))[columns]
    # Names hold users' labels, which the parser must not read as operators.
    pattern = "|".join(rf"(?<![\w.])`?{re.escape(name)}`?(?![\w.\[])" for name in sorted(names, key=len)[::-1])
    coded = re.sub(pattern, lambda match: f"x{names.index(_strip_quotes(match[0], names))}", text)
    error = _create_contrast_error(model, f"is neither a term nor a linear constraint of the formula: {text!r}")
    if not re.fullmatch(r"[-+*/=,().\d\s]*", re.sub(pattern, "", text)):
        raise error
    try:
        constraints = LinearConstraints.from_spec(coded, [f"x{index}" for index in range(len(names))])
    except Exception as cause:  # the parser raises many types
        raise error from cause
    if np.any(constraints.constraint_values):
        raise _create_contrast_error(model, f"must compare with 0, but {text!r} has a constant")
    return np.asarray(constraints.constraint_matrix, np.float64)


def _strip_quotes(text: str, names: list[str]) -> str:
    return text if text in names else text.removeprefix("`").removesuffix("`")


def _compare_levels(model: ModelMatrix, cohort: Cohort, contrast: Any) -> NDArray[np.float64]:
    """Return the row for ``(group, reference)`` of the condition."""
    key = str(cohort.condition_key)
    pair = resolve_contrast(model.variables.loc[model.matrix.index, key], contrast, cohort.reference)
    reference, other = (model.matrix.columns.isin([f"{key}[T.{name}]", f"{key}[{name}]"]) for name in pair)
    return (1.0 * other - reference)[None]


def _read_contrast(model: ModelMatrix, cohort: Cohort, contrast: Any) -> NDArray[np.float64]:
    """Return the rows that ``contrast`` describes. The default is the condition, else the last term."""
    has_condition = cohort.condition_key in model.term_columns
    if contrast is None:
        contrast = cohort.condition_key if has_condition else list(model.term_columns)[-1]
    if isinstance(contrast, Mapping | pd.Series):
        contrast = pd.DataFrame([dict(contrast)])
    if isinstance(contrast, pd.DataFrame):
        if unknown := [name for name in contrast if name not in model.matrix]:
            raise _create_contrast_error(model, f"has the unknown columns {format_names(unknown)}")
        contrast = contrast.reindex(columns=model.matrix.columns).fillna(0).to_numpy()
    items = to_list(contrast)
    if not all(isinstance(item, str) for item in items):
        try:
            return np.atleast_2d(np.array(items, np.float64))
        except (TypeError, ValueError) as cause:
            raise _create_contrast_error(model, "is neither text nor a matrix of numbers") from cause
    groups = getattr(model.variables[cohort.condition_key].array, "categories", []) if has_condition else []
    if items and set(items) <= set(groups) - set(model.term_columns):
        return _compare_levels(model, cohort, items)
    return np.vstack([np.empty((0, model.matrix.shape[1])), *(_parse_text(model, item) for item in items)])


def _resolve_contrast_matrix(model: ModelMatrix, cohort: Cohort, contrast: Any) -> NDArray[np.float64]:
    """Return the distinct rows of the contrast matrix, shape (n_contrasts, n_columns)."""
    rows = _read_contrast(model, cohort, contrast)
    column_count = model.matrix.shape[1]
    if rows.shape[1:] != (column_count,) or not len(rows) or not (np.isfinite(rows).all() and rows.any(axis=1).all()):
        raise _create_contrast_error(model, f"must have rows of {column_count} finite numbers that are not all 0")
    return rows[np.sort(np.unique(rows, axis=0, return_index=True)[1])]


def _describe_scope(model: ModelMatrix, term: str) -> str:
    """Return where the main effect ``term`` applies: at the reference of each variable that it interacts with."""
    interactions = [name.split(":") for name in model.term_columns if term in name.split(":")]
    conditions = []
    for factor in dict.fromkeys(factor for factors in interactions for factor in factors if factor != term):
        key = model.term_keys.get(factor, [factor])[0]
        values = model.variables.loc[model.matrix.index].get(key)
        is_grouped = values is not None and not is_numeric(values)
        conditions.append(f"{key} = {to_labels(values).categories[0]}" if is_grouped else f"{factor} = 0")
    return f" at {', '.join(conditions)}" if conditions else ""


def _describe_row(model: ModelMatrix, row: NDArray[np.float64]) -> dict[str, str]:
    """Return the effect labels of one row of the contrast matrix."""
    names = model.matrix.columns[row != 0]
    weights = row[row != 0]
    order = np.argsort(weights < 0, kind="stable")
    summands = (
        f"{'-' if weight < 0 else '+'} {'' if abs(weight) == 1 else f'{abs(weight):g} '}{name}"
        for name, weight in zip(names[order], weights[order], strict=True)
    )
    title = " ".join(summands).removeprefix("+ ")
    for term, columns in model.term_columns.items():
        if term not in model.variables or np.delete(row, columns).any():
            continue
        levels = model.variables.loc[model.matrix.index, term]
        scope = _describe_scope(model, term)
        if is_numeric(levels) and weights.tolist() == [1]:
            down, up = (f"more with {level} {term}{scope}" for level in ("lower", "higher"))
            return {"down": down, "up": up, "ratio": f"per unit of {term}", "title": f"trend with {term}{scope}"}
        if not is_numeric(levels):
            groups = to_labels(levels).categories
            level_weights = np.r_[[-row.sum()] * (len(groups) - len(columns)), row[columns]]
            if sorted(level_weights[level_weights != 0]) == [-1, 1]:
                down, up = (format_group_name(term, groups[level_weights == sign][0]) for sign in (-1, 1))
                labels = {"down": f"more in {down}{scope}", "up": f"more in {up}{scope}"}
                return labels | {"ratio": f"{up} / {down}", "title": f"{up} versus {down}{scope}"}
    return {"down": f"{title} < 0", "up": f"{title} > 0", "ratio": title, "title": title}


def _describe_samples(
    model: ModelMatrix, cohort: Cohort, rows: NDArray[np.float64]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the columns ``condition`` and ``time`` that plots show, from the tested terms, and their names."""
    terms = [term for term, columns in model.term_columns.items() if rows[:, columns].any()] or model.term_columns
    variables = model.variables[list(dict.fromkeys(key for term in terms for key in model.term_keys[term]))]
    subject = cohort.table[cohort.subject_key]
    repeated = [key for key in variables if variables[key].groupby(subject, observed=True).nunique().max() > 1]
    columns = {}
    keys = {}
    if repeated and variables.shape[1] > 1:
        columns["time"] = variables[repeated[-1]].array
        keys["time"] = repeated[-1]
        variables = variables.drop(columns=repeated[-1])
    grouped = variables.select_dtypes("category")
    if grouped.empty:
        return {"condition": variables.iloc[:, 0].to_numpy(), **columns}, {"condition": variables.columns[0], **keys}
    groups = grouped.loc[model.matrix.index].groupby(list(grouped), observed=True)
    names = pd.Index([", ".join(to_list(name)) for name in groups.size().index], dtype=object)
    codes = groups.ngroup().reindex(variables.index, fill_value=-1)
    return {"condition": pd.Categorical.from_codes(codes, names), **columns}, {"condition": ", ".join(grouped), **keys}


def _split_matrix(matrix: NDArray[np.float64], rows: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the nuisance columns: the intercept, and the model under the hypothesis ``rows @ coefficients = 0``."""
    scales = np.nanmax(np.abs(matrix), axis=0).clip(1e-300)
    is_tested = rows.any(axis=0)
    scaled = matrix / scales
    constrained = scaled[:, is_tested] @ null_space(rows[:, is_tested] / scales[is_tested])
    return np.column_stack([np.ones(len(matrix)), scaled[:, ~is_tested], constrained])


def compare_formula(
    data: Data, cohort: Cohort, formula: str, contrast: Any
) -> tuple[Comparison | None, list[Comparison], dict[str, str]]:
    """Return the joint test of the contrast matrix (None for one row), each row's test, and `Question.variables`.

    For the design matrix X and a row c, the tested column is ``X[:, j] / c[j]`` for the largest entry j of c, and the
    nuisance columns span ``X null(c)``. The tested coefficient is then ``c @ coefficients``.
    """
    model = build_model_matrix(data, cohort, formula)
    rows = _resolve_contrast_matrix(model, cohort, contrast)
    matrix = model.matrix.reindex(cohort.table.index).to_numpy()
    cohort = replace(cohort, covariate_keys=[key for key in cohort.covariate_keys if key not in model.variables])
    columns, variables = _describe_samples(model, cohort, rows)
    contrasts = []
    for row in rows:
        index = row.argmax() if row.max() > 0 else row.argmin()
        design = replace(create_design(matrix[:, index] / row[index]), nuisance=_split_matrix(matrix, row[None]))
        labels = _describe_row(model, row)
        if is_confounded(design.select_samples(~np.isnan(design.label))):
            raise ConfoundedDesignError(
                f"The design matrix is rank deficient: {labels['title']!r} cannot be estimated.",
                "Remove the terms that determine it, or give each combination of groups samples.",
            )
        comparison = build_comparison(cohort, design, columns, labels, repr(labels["title"]))
        contrasts.append(replace(comparison, group=labels["title"]))
    if len(rows) == 1:
        return None, contrasts, variables
    codes = getattr(columns["condition"], "codes", 0) + 0 * matrix[:, 0]
    tested = matrix @ np.linalg.pinv(rows)
    joint = JointDesign(codes, design.subject, design.batch, _split_matrix(matrix, rows), tested=tested)
    terms = ", ".join(term for term, indices in model.term_columns.items() if rows[:, indices].any())
    overall = build_comparison(cohort, joint, columns, describe_overall(f"differs with {terms}"), repr(terms))
    return overall, contrasts, variables
