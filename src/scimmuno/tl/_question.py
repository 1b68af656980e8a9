"""The table of a test over all comparisons of a `Question`, under one false discovery rate."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from scimmuno._core.inference.joint import JointEstimate
from scimmuno._core.inference.model import Estimate
from scimmuno._core.inference.significance import adjust_stagewise
from scimmuno._core.parallel import run_jobs
from scimmuno._design.contrast import Comparison
from scimmuno._design.question import Question
from scimmuno._design.survival import tabulate_hazard_ratios

Unit = TypeVar("Unit")


def tabulate_estimate(estimate: Estimate) -> dict[str, NDArray[np.float64]]:
    """Return the columns of a test. A joint test has ``f`` and ``df_numerator``, and NaN as its effect and ``t``."""
    effects = {
        "effect": estimate.effect,
        "ci_low": estimate.effect - estimate.margin,
        "ci_high": estimate.effect + estimate.margin,
        "t": estimate.t,
    }
    if isinstance(estimate, JointEstimate):
        effects = dict.fromkeys(effects, np.full(len(estimate.df), np.nan))
        effects |= {"f": estimate.f, "df_numerator": estimate.df_numerator}
    return effects | {"df": estimate.df, "pvalue": estimate.pvalue}


def tabulate_hazards(
    question: Question, comparison: Comparison, values: NDArray[np.float64], sample_mask: Any = slice(None)
) -> dict[str, NDArray[np.float64]]:
    """Return the hazard ratio per SD of each column of ``values`` with its interval, if ``comparison`` tests survival.

    ``values`` has a row for each sample of ``comparison`` that is in ``sample_mask``.
    """
    if not question.is_survival or "time" in comparison.samples:
        return {}
    rows = question.get_rows(comparison)[sample_mask]
    return {
        str(name): column.to_numpy() for name, column in tabulate_hazard_ratios(question.cohort, values, rows).items()
    }


def compute_qvalues(
    pvalues: NDArray[np.float64], feature: NDArray[np.intp], is_screening: NDArray[np.bool_], max_true_nulls: ArrayLike
) -> NDArray[np.float64]:
    """Return `adjust_stagewise` for the rows of a long table. All arrays have shape (n_rows,).

    ``feature`` codes what was tested, and ``is_screening`` marks its overall test, or its only test.
    """
    feature = np.unique(feature, return_inverse=True)[1]
    limits = np.ones(feature.max(initial=-1) + 1)
    limits[feature] = max_true_nulls
    overall = np.full(len(limits), np.nan)
    overall[feature[is_screening]] = pvalues[is_screening]
    row = feature[~is_screening]
    column = pd.Series(row).groupby(row).cumcount().to_numpy()
    contrasts = np.full((len(limits), column.max(initial=-1) + 1), np.nan)
    contrasts[row, column] = pvalues[~is_screening]
    overall, contrasts = adjust_stagewise(overall, contrasts, limits)
    qvalues = overall[feature]
    qvalues[~is_screening] = contrasts[row, column]
    return qvalues


def _label_rows(table: pd.DataFrame, comparison: Comparison) -> pd.DataFrame:
    labels = comparison.effect_labels
    names = np.array([labels["down"], labels["up"], "not tested"], dtype=object)
    codes = np.where(table["pvalue"].isna(), 2, table["effect"] > 0)
    return table.assign(contrast=labels["title"], label=names[codes])


def run_question(
    question: Question,
    test: Callable[[Comparison, Unit], pd.DataFrame | None],
    units: Iterable[Unit],
    *,
    keys: Sequence[str],
    family_key: str | None = None,
    n_jobs: int = 1,
    title: str = "Testing",
    total: int | None = None,
) -> pd.DataFrame | None:
    """Run ``test`` for each comparison of ``question`` and each of ``units``, such as the data of a cell type.

    ``test`` returns None if nothing is testable, and otherwise a row per feature with the columns ``keys``, which
    identify it among all units, ``effect`` and ``pvalue``. The result adds ``contrast`` and ``label``, and a q-value
    after each column that ends in ``pvalue``, adjusted stage-wise within each value of ``family_key``. A feature
    without an overall test has no rows. Overall rows come first, and each part is sorted by p-value.
    """

    def test_unit(unit: Unit) -> list[pd.DataFrame]:
        tables = []
        for comparison in question.comparisons:
            if (table := test(comparison, unit)) is not None:
                tables.append(_label_rows(table, comparison))
            elif not tables:
                break
        return tables

    results = (
        map(test_unit, units) if total == 1 else run_jobs(test_unit, units, n_jobs=n_jobs, title=title, total=total)
    )
    tables = [table for unit_tables in results for table in unit_tables]
    if not tables:
        return None
    table = pd.concat(tables, ignore_index=True)
    is_screening = (table["contrast"] == question.comparisons[0].effect_labels["title"]).to_numpy()
    feature = np.arange(len(table))
    if question.overall is not None:
        feature = table.groupby(list(keys), sort=False, observed=True).ngroup().to_numpy()
    rows = np.lexsort([table["pvalue"], ~is_screening])
    rows = rows[np.isin(feature[rows], feature[is_screening])]
    table = table.iloc[rows].reset_index(drop=True)
    family = np.zeros(len(table)) if family_key is None else table[family_key].to_numpy()
    for name in [name for name in table if name.endswith("pvalue")]:
        qvalues = np.empty(len(table))
        for mask in (family == value for value in pd.unique(family)):
            pvalues = table[name].to_numpy()[mask]
            qvalues[mask] = compute_qvalues(
                pvalues, feature[rows][mask], is_screening[rows][mask], question.max_true_nulls
            )
        table.insert(list(table).index(name) + 1, name.replace("pvalue", "qvalue"), qvalues)
    titles = pd.Index([comparison.effect_labels["title"] for comparison in question.comparisons], dtype=object)
    return table.astype({"contrast": pd.CategoricalDtype(titles), "label": "category"})


def describe_question(question: Question) -> dict[str, Any]:
    """Return the entries of a result that plots and the report read: its ``contrasts``, and its ``variables``."""
    labels = [comparison.effect_labels for comparison in question.contrasts]
    contrasts = pd.DataFrame(labels, columns=["down", "up", "ratio", "title"], dtype=object)
    return {"contrasts": contrasts.set_index("title").rename_axis("contrast"), "variables": question.variables}
