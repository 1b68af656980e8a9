"""Gene sets, matched to the features of the data."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

from scimmuno._data.accessors import Data
from scimmuno._data.features import Features
from scimmuno._data.gene_names import format_mismatch, normalize_gene_name, select_gene_names
from scimmuno._data.symbols import replace_gene_ids
from scimmuno._errors import InvalidInputError


@dataclass(frozen=True)
class MatchedSets:
    """The sets over the features of one modality."""

    block: Features
    symbols: NDArray[np.object_]
    """The name of each feature for display."""
    names: NDArray[np.object_]
    members: csr_matrix
    """Indicators of shape (n_sets, n_features)."""
    min_size: int
    max_size: int

    def select_testable(self, feature_mask: NDArray[np.bool_]) -> tuple[NDArray[np.object_], csr_matrix]:
        """Return the names and the indicators of the sets that have a testable size among ``feature_mask``."""
        members = self.members[:, feature_mask]
        sizes = np.diff(members.indptr)
        is_testable = (sizes >= self.min_size) & (sizes <= min(self.max_size, members.shape[1] - 1))
        return self.names[is_testable], members[is_testable]


def match_gene_sets(
    data: Data, blocks: list[Features], gene_sets: Mapping[str, list[str]], min_size: int, max_size: int
) -> MatchedSets:
    """Match ``gene_sets`` to the one of ``blocks`` that has most of their genes, ignoring case."""
    member_codes, spellings = pd.factorize(np.array([gene for genes in gene_sets.values() for gene in genes], object))
    gene_codes, genes = pd.factorize(pd.Index([normalize_gene_name(name) for name in spellings], dtype=object))
    requested_genes = set(genes)
    candidates = [(block, genes.get_indexer(select_gene_names(block.var, requested_genes))) for block in blocks]
    block, feature_gene = max(candidates, key=lambda candidate: np.count_nonzero(candidate[1] >= 0))
    features = np.flatnonzero(feature_gene >= 0)
    if len(features) < 2:
        mismatch = format_mismatch("`gene_sets`", list(block.var.index), list(spellings))
        raise InvalidInputError(f"The gene sets do not match the features. {mismatch}")
    set_codes = np.repeat(np.arange(len(gene_sets)), [len(members) for members in gene_sets.values()])
    set_genes = csr_matrix(
        (np.ones(len(set_codes)), (set_codes, gene_codes[member_codes])), (len(gene_sets), len(genes))
    )
    gene_features = csr_matrix(
        (np.ones(len(features)), (feature_gene[features], features)), (len(genes), len(block.var))
    )
    members = (set_genes @ gene_features).sign().sorted_indices()
    if (largest_size := np.diff(members.indptr).max()) < min_size:
        raise InvalidInputError(
            f"No gene set has `min_size={min_size}` of the {len(block.var):,} features; the most is {largest_size}.",
            "Lower `min_size`, or use data with all genes rather than the highly variable ones.",
        )
    symbols = np.array(replace_gene_ids(data, block.var.index.astype(str)), object)
    return MatchedSets(block, symbols, np.array(list(gene_sets), object), members, min_size, max_size)
