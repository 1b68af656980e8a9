"""The pseudobulk profiles of each group of cells, for the samples of a `Question`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scimmuno._core.aggregate import count_code_pairs
from scimmuno._core.ordering import scatter_rows
from scimmuno._data.features import Features
from scimmuno._design.contrast import Comparison
from scimmuno._design.question import Question

from .feature_tests import Profiles, normalize_profiles


class Pseudobulk(NamedTuple):
    """One modality of one group of cells, summed by sample."""

    group: str
    block_index: int
    block: Features
    samples: pd.Index
    sums: NDArray[np.float64]
    """Shape (n_samples, n_features)."""
    cell_counts: NDArray[np.intp]

    def normalize_samples(self, comparison: Comparison, min_cells: int) -> Profiles | None:
        """Return `normalize_profiles` of the samples of ``comparison``."""
        rows = self.samples.get_indexer(comparison.samples.index)
        return normalize_profiles(self.block, comparison.design, (self.sums[rows], self.cell_counts[rows]), min_cells)


def _get_cell_samples(comparison: Comparison, cell_count: int) -> NDArray[np.intp]:
    return scatter_rows(comparison.sample.astype(np.intp), comparison.cells, cell_count, -1)


def iter_pseudobulks(
    question: Question, blocks: list[Features], group: NDArray[np.intp], names: list[str]
) -> Iterator[Pseudobulk]:
    """Yield each modality of each group, given each cell's code ``group`` in ``names``."""
    samples = question.comparisons[0].samples.index
    sample = _get_cell_samples(question.comparisons[0], len(group))
    for index, block in enumerate(blocks):
        for name, pooled in zip(names, block.iter_group_sums(group, len(names), sample, len(samples)), strict=True):
            yield Pseudobulk(name, index, block, samples, *pooled)


def summarize_groups(
    question: Question, table: pd.DataFrame, group: NDArray[np.intp], names: list[str], min_cells: int
) -> pd.DataFrame:
    """Return each group's samples and subjects with ``min_cells``, and whether ``table`` has a test of it."""
    comparison = question.comparisons[0]
    shape = (len(names), len(comparison.samples))
    is_included = count_code_pairs(group, _get_cell_samples(comparison, len(group)), shape) >= min_cells
    index = pd.Index(names, name="group", dtype=object)
    is_tested = index.isin(table["group"].unique())
    note = f"too few subjects of each condition have {min_cells} cells here, or no feature varies"
    columns = {
        "n_samples": is_included.sum(axis=1),
        "n_subjects": [len(set(comparison.design.subject[mask])) for mask in is_included],
        "tested": is_tested,
        "note": ["" if has_test else note for has_test in is_tested],
    }
    return pd.DataFrame(columns, index=index)
