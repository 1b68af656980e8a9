from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scimmuno._core.expression.gene_sets import run_gene_set_tests
from scimmuno._data.accessors import Data
from scimmuno._data.features import resolve_features
from scimmuno._data.groups import resolve_groups
from scimmuno._design.cohort import BatchKey, resolve_cohort
from scimmuno._design.contrast import Comparison, require_testable
from scimmuno._design.model_matrix import list_formula_keys
from scimmuno._design.question import Question, resolve_question
from scimmuno._design.undeclared import resolve_undeclared
from scimmuno._docs import inject_docs
from scimmuno._formats.gene_sets import GeneMapping, read_gene_mapping
from scimmuno._results.storage import check_key, get_writable_data, store_result
from scimmuno._validation import check_number
from scimmuno.tl._question import describe_question, run_question, tabulate_estimate, tabulate_hazards

from .matched_sets import MatchedSets, match_gene_sets
from .pseudobulks import Pseudobulk, iter_pseudobulks, summarize_groups

_TEXT_COLUMNS = ["group", "gene_set", "contrast", "label", "leading_genes"]
_COLUMNS = [*_TEXT_COLUMNS[:-1], "effect", "ci_low", "ci_high", "pvalue", "qvalue", "n_genes", "leading_genes"]


@inject_docs
def differential_pathways(
    adata: Data,
    *,
    gene_sets: GeneMapping,
    groupby: str | None = None,
    min_size: int = 5,
    max_size: int = 500,
    min_cells: int = 10,
    contrast: Any = None,
    time_key: str | None = None,
    times: Sequence[Any] | None = None,
    formula: str | None = None,
    layer: str | None = None,
    modality: str | None = None,
    counts: bool | None = None,
    sample_key: str | None = None,
    condition_key: str | None = None,
    subject_key: str | None = None,
    covariate_keys: str | Iterable[str] | None = None,
    batch_key: BatchKey = None,
    reference: Any = None,
    duration_key: str | None = None,
    event_key: str | None = None,
    n_jobs: int = -1,
    key_added: str = "differential_pathways",
    copy: bool = False,
) -> "Data | None":
    """Test gene sets between conditions within each cell type, with the subject as the unit of replication.

    A set is significant if its score differs between subjects :cite:p:`Wu2010`, and if its genes change more than
    random genes do. See :doc:`/expression/pathways`.

    Parameters
    ----------
    {adata}
    gene_sets
        A GMT file, a mapping from names to genes, or a table with a column of sets and one of genes.
    groupby
        A column of ``obs``, such as cell types. Default: all cells together.
    min_size, max_size
        The limits of the number of a set's genes that a group expresses.
    min_cells
        The minimum number of cells that a sample must have in a group to be included in its test.
    {contrast}
    {formula}
    layer, modality, counts
        As in :func:`differential_state`. Of several modalities, the one with most of the genes is tested.
    {design}
    n_jobs
        The number of groups to process in parallel.
    {key_added}
    {copy}

    Returns
    -------
    Sets the following, described in :doc:`/reference/results`, and returns the copy if ``copy=True``.

    - ``uns["differential_pathways"]["table"]``: a row per group, gene set and contrast, with its leading genes
    - ``uns["differential_pathways"]["groups"]``: how many subjects each group had, and whether it was tested

    Examples
    --------
    >>> import scimmuno as si
    >>> adata = si.datasets.simulate_cohort(n_subjects=8, n_cells=400, fold_change=1, state_fold_change=2)
    >>> gene_sets = {name: list(genes) for name, genes in adata.var.groupby("program", observed=True).groups.items()}
    >>> si.tl.differential_pathways(adata, gene_sets=gene_sets, groupby="cell_type")
    >>> adata.uns["differential_pathways"]["table"].loc[0, ["group", "label"]].tolist()
    ['CD14 monocyte', 'more in disease']
    """
    check_number("min_size", min_size, 2, integer=True)
    check_number("max_size", max_size, min_size, integer=True)
    check_number("min_cells", min_cells, 1, integer=True)
    cohort = resolve_cohort(
        adata,
        sample_key=sample_key,
        condition_key=condition_key,
        subject_key=subject_key,
        covariate_keys=covariate_keys,
        batch_key=batch_key,
        reference=reference,
        duration_key=duration_key,
        event_key=event_key,
    )
    check_key(adata, key_added, "differential_pathways")
    ignored_keys = [time_key, groupby, *list_formula_keys(formula)]
    cohort = resolve_undeclared(adata, cohort, use_rep="X", ignored_keys=ignored_keys)
    question = resolve_question(adata, cohort, contrast=contrast, time_key=time_key, times=times, formula=formula)
    require_testable(question.comparisons[0].design)
    blocks = resolve_features(adata, layer=layer, modality=modality, counts=counts, prefer_counts=True)
    sets = match_gene_sets(adata, blocks, read_gene_mapping(gene_sets, "gene_sets"), min_size, max_size)
    group, names = resolve_groups(adata, groupby)
    table = _test_groups(question, sets, group, names, min_cells, n_jobs)
    params = {"groupby": groupby, "min_size": min_size, "max_size": max_size, "min_cells": min_cells}
    summary = summarize_groups(question, table, group, names, min_cells)
    summary.loc[~summary["tested"], "note"] += f", or no set has {min_size} to {max_size} expressed genes"
    uns = {
        "params": question.params | params | {"layer": layer, "modality": modality, "counts": counts},
        "wording": question.comparisons[0].effect_labels | {"title": question.title},
        "table": table,
        "groups": summary,
        **describe_question(question),
    }
    adata = get_writable_data(adata, copy=copy)
    store_result(adata, key_added, "differential_pathways", uns, inputs=[groupby], matrices=[sets.block.source])
    return adata if copy else None


def _test_groups(
    question: Question, sets: MatchedSets, group: NDArray[np.intp], names: list[str], min_cells: int, n_jobs: int
) -> pd.DataFrame:
    """Return the table of all groups, with all p-values adjusted jointly."""

    def test_sets(comparison: Comparison, pseudobulk: Pseudobulk) -> pd.DataFrame | None:
        if (profiles := pseudobulk.normalize_samples(comparison, min_cells)) is None:
            return None
        set_names, members = sets.select_testable(profiles.feature_mask)
        if not len(set_names):
            return None
        tests = run_gene_set_tests(profiles.design, profiles.values, profiles.sizes, members)
        symbols = sets.symbols[profiles.feature_mask]
        statistics = tabulate_estimate(tests.estimate)
        columns = {
            "group": pseudobulk.group,
            "gene_set": set_names,
            **{name: statistics[name] for name in ("effect", "ci_low", "ci_high")},
            "pvalue": tests.pvalue,
            "n_genes": np.diff(members.indptr),
            "leading_genes": [", ".join(symbols[genes]) for genes in tests.leading_genes],
            **tabulate_hazards(question, comparison, tests.scores, profiles.sample_mask),
        }
        return pd.DataFrame(columns)

    pseudobulks = iter_pseudobulks(question, [sets.block], group, names)
    keys = ["group", "gene_set"]
    table = run_question(question, test_sets, pseudobulks, keys=keys, n_jobs=n_jobs, title="Testing", total=len(names))
    table = pd.DataFrame(columns=_COLUMNS, dtype=float) if table is None else table
    dtypes = dict.fromkeys(_TEXT_COLUMNS, "category") | {"group": pd.CategoricalDtype(pd.Index(names, dtype=object))}
    return table[list(dict.fromkeys([*_COLUMNS, *table]))].astype(dtypes)
