"""The tables of `tl.topic_association` that relate topics to traits."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scimmuno._core.inference.model import is_testable
from scimmuno._core.topics.statistics import compute_sample_means, estimate_proportion_effects
from scimmuno._design.contrast import Comparison, require_testable
from scimmuno._design.question import Question
from scimmuno._errors import InvalidInputError
from scimmuno._results.topics import StoredTopics
from scimmuno.tl._question import compute_qvalues, run_question, tabulate_estimate, tabulate_hazards

from .traits import TraitQuestion

_TEXT_COLUMNS = ["trait", "comparison", "contrast", "group", "label"]


@dataclass(frozen=True)
class TopicTest:
    """The topics to test, and the groups of cells in which to test them."""

    model: StoredTopics
    topic_indices: NDArray[np.intp]
    group: NDArray[np.intp]
    """Each cell's code in `names`."""
    names: list[str]
    min_cells: int
    min_proportion: float
    seed: int

    def _select_samples(self, comparison: Comparison, name: str) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return the mask of the samples with `min_cells` in the group ``name``, and that of those cells."""
        cell_mask = self.group[comparison.cells] == self.names.index(name)
        sample_mask = np.bincount(comparison.sample[cell_mask], minlength=len(comparison.samples)) >= self.min_cells
        return sample_mask, cell_mask & sample_mask[comparison.sample]

    def _test_topics(self, question: Question, comparison: Comparison, name: str) -> pd.DataFrame | None:
        """Return the tests of the topics within the group ``name``, if it is testable."""
        rng = np.random.default_rng(self.seed)
        sample_mask, cell_mask = self._select_samples(comparison, name)
        if not sample_mask.any() or not is_testable(design := comparison.design.select_samples(sample_mask)):
            return None
        proportions = self.model.merge_duplicates(
            self.model.proportions[comparison.cells[cell_mask]], self.topic_indices
        )
        sample = (np.cumsum(sample_mask) - 1)[comparison.sample[cell_mask]]
        means, n_cells = compute_sample_means(design, proportions, sample, rng)
        is_tested = (means.mean(axis=0) >= self.min_proportion) & (means.std(axis=0) > 1e-6)
        if not is_tested.any():
            return None
        means = means[:, is_tested]
        estimate, pvalue = estimate_proportion_effects(design, means, n_cells, rng)
        columns = {"group": name, "topic": self.topic_indices[is_tested], "share": means.mean(axis=0)}
        columns |= tabulate_estimate(estimate) | {"pvalue": pvalue}
        table = pd.DataFrame(columns | tabulate_hazards(question, comparison, means, sample_mask))
        return table.drop(columns=["df", "df_numerator"], errors="ignore")

    def _describe_tests(self, trait_question: TraitQuestion, table: pd.DataFrame | None) -> list[dict[str, Any]]:
        """Return the rows of the table ``tests`` for one trait, whose results are ``table``."""
        topic_counts = {} if table is None else table.groupby(["contrast", "group"], observed=True).size()
        return [
            {
                "trait": trait_question.trait,
                "comparison": trait_question.format_title(comparison.effect_labels["title"]),
                "group": name,
                "n_subjects": len(set(comparison.design.subject[self._select_samples(comparison, name)[0]])),
                "n_topics": topic_counts.get((comparison.effect_labels["title"], name), 0),
                "adjusted_for": ", ".join(trait_question.list_adjustments(comparison)),
            }
            for comparison in trait_question.question.comparisons
            for name in self.names
        ]

    def create_tables(self, questions: list[TraitQuestion], n_jobs: int) -> dict[str, Any]:
        """Return the entries ``table`` and ``tests`` of the result."""
        tests = []
        tables = []
        for trait_question in questions:
            question = trait_question.question
            test = partial(self._test_topics, question)
            table = run_question(
                question, test, self.names, keys=["group", "topic"], n_jobs=n_jobs, title="Testing topics"
            )
            tests += self._describe_tests(trait_question, table)
            if table is not None:
                titles = table["contrast"].astype(str)
                tables.append(
                    table.assign(
                        trait=trait_question.trait,
                        comparison=titles.map(trait_question.format_title),
                        is_screening=titles == question.comparisons[0].effect_labels["title"],
                        max_true_nulls=question.max_true_nulls,
                    )
                )
        if not tables:
            require_testable(questions[0].question.comparisons[0].design)
            raise InvalidInputError(
                f"No group has `min_cells={self.min_cells}` cells, and topics that vary, in enough subjects for a "
                "test.",
                "Lower it, or use broader cell types.",
            )
        return {"table": _combine_traits(tables), "tests": pd.DataFrame(tests)}


def _combine_traits(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate ``tables``, under one false discovery rate."""
    table = pd.concat(tables).sort_values(["is_screening", "pvalue"], ascending=[False, True], ignore_index=True)
    feature = table.groupby(["trait", "group", "topic"]).ngroup().to_numpy()
    is_screening, max_true_nulls = (table.pop(name).to_numpy() for name in ("is_screening", "max_true_nulls"))
    # Each trait must also pass its own FDR control, so that the discoveries of one do not relax that of another.
    qvalues = compute_qvalues(table["pvalue"].to_numpy(), feature, is_screening, max_true_nulls)
    table["qvalue"] = np.maximum(table["qvalue"], qvalues)
    columns = list(dict.fromkeys([*_TEXT_COLUMNS[:-1], "topic", "label", *table]))
    return table[columns].astype(dict.fromkeys(_TEXT_COLUMNS, "category"))
