from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scimmuno._core.inference.permanova import run_distance_tests
from scimmuno._core.inference.significance import adjust_holm
from scimmuno._core.inference.thinning import compute_balanced_sizes, draw_canonical_mask
from scimmuno._core.matrices import Matrix, select_rows
from scimmuno._core.transport.distance import compute_maw_distances
from scimmuno._data.accessors import Data
from scimmuno._design.cohort import BatchKey
from scimmuno._design.contrast import Comparison, require_testable
from scimmuno._design.leakage import check_no_label_leakage
from scimmuno._design.question import resolve_question
from scimmuno._design.undeclared import resolve_undeclared
from scimmuno._docs import inject_docs
from scimmuno._results.mixtures import (
    apply_maw_options,
    fit_with_params,
    get_sample_names,
    load_fitted_cells,
    load_maw,
    resolve_mixture_cohort,
)
from scimmuno._results.storage import check_key, get_writable_data, store_result
from scimmuno._validation import check_number

_MIN_RETAINED_FRACTION = 0.95  # if every sample would keep this much, subsampling is skipped


class _MawInput(NamedTuple):
    """The stored results of ``tl.maw`` and ``tl.mixtures``, and the cells that they were computed from."""

    result: dict[str, Any]
    mixtures: dict[str, Any]
    points: Matrix
    label: NDArray[np.intp]


@inject_docs
def maw_test(
    adata: Data,
    *,
    contrast: Any = None,
    formula: str | None = None,
    time_key: str | None = None,
    times: Sequence[Any] | None = None,
    condition_key: str | None = None,
    subject_key: str | None = None,
    covariate_keys: str | Iterable[str] | None = None,
    batch_key: BatchKey = None,
    reference: Any = None,
    duration_key: str | None = None,
    event_key: str | None = None,
    n_permutations: int = 9999,
    key: str = "maw",
    random_state: int = 0,
    n_jobs: int = -1,
    key_added: str | None = None,
    copy: bool = False,
) -> "Data | None":
    """Test whether groups differ in location, and separately in dispersion, by their MAW distances.

    Location is tested by a Welch-type statistic :cite:p:`Alekseyenko2016`, which allows one group to vary more than the
    other, and dispersion by PERMDISP :cite:p:`Anderson2006`. The subject is the unit of replication.

    If one group's samples have more cells, they are subsampled for the test, so that sample size is not confounded
    with the group. Each pair of groups, or each visit against the baseline, has its own test, with Holm's adjustment
    in place of an overall test. A survival outcome is tested through its
    martingale residuals, as a continuous phenotype. See :doc:`/transport/maw`.

    Parameters
    ----------
    adata
        An AnnData or MuData with a result of :func:`maw`.
    {contrast}
    {formula}
    condition_key, subject_key, covariate_keys, batch_key, reference, duration_key, event_key
        Overrides of the design that :func:`scimmuno.pp.setup_cohort` recorded.
    n_permutations
        The number of permutations of the subjects' labels.
    key
        The ``key_added`` of :func:`maw`.
    {random_state}
    {n_jobs}
    key_added
        The name of the result. Default: ``key`` followed by ``_test``.
    {copy}

    Returns
    -------
    Sets ``uns["maw_test"]["table"]``, a row per comparison, and ``uns["maw_test"]["pvalue"]``, the
    smallest adjusted p-value of location: the test of the global null. Returns the copy if ``copy=True``.
    """
    check_number("n_permutations", n_permutations, 19, 100_000, integer=True)
    result, mixtures = load_maw(adata, key)
    key_added = f"{key}_test" if key_added is None else key_added
    check_key(adata, key_added, "maw_test")
    cohort = resolve_mixture_cohort(
        adata,
        result["params"]["mixtures_key"],
        condition_key=condition_key,
        subject_key=subject_key,
        covariate_keys=covariate_keys,
        batch_key=batch_key,
        reference=reference,
        duration_key=duration_key,
        event_key=event_key,
    )
    cohort = cohort if contrast is None and formula is None else cohort.drop_survival()
    cohort = resolve_undeclared(adata, cohort, use_rep=mixtures["params"]["use_rep"], ignored_keys=[time_key])
    check_no_label_leakage(adata, groupby=mixtures["params"].get("groupby"), use_rep=mixtures["params"]["use_rep"])
    maw_input = _MawInput(result, mixtures, *load_fitted_cells(adata, result["params"]["mixtures_key"]))
    question = resolve_question(adata, cohort, contrast=contrast, time_key=time_key, times=times, formula=formula)
    comparisons = question.contrasts or question.directions
    rng = np.random.default_rng(random_state)
    table = pd.DataFrame(
        [_test_comparison(maw_input, comparison, n_permutations, rng, n_jobs) for comparison in comparisons]
    )
    for column in ("pvalue", "dispersion_pvalue"):
        table.insert(table.columns.get_loc(column) + 1, f"{column}_adjusted", adjust_holm(table[column].to_numpy()))
    table = table.set_index("comparison")
    params = {
        **cohort.keys,
        "formula": formula,
        "time_key": time_key,
        "n_permutations": n_permutations,
        "key": key,
        "random_state": random_state,
    }
    adata = get_writable_data(adata, copy=copy)
    store_result(
        adata,
        key_added,
        "maw_test",
        {"params": params, "table": table, "pvalue": table["pvalue_adjusted"].min()},
        inputs=[key],
    )
    return adata if copy else None


def _test_comparison(
    maw_input: _MawInput, comparison: Comparison, n_permutations: int, rng: np.random.Generator, n_jobs: int
) -> dict[str, Any]:
    """Return one row of the table. If sample sizes vary with the labels, distances are recomputed on a subsample."""
    require_testable(comparison.design)
    result, mixtures, points, label = maw_input
    cells_per_sample = np.bincount(comparison.sample)
    sizes = compute_balanced_sizes(comparison.design, cells_per_sample, 1.0)
    if (sizes >= _MIN_RETAINED_FRACTION * cells_per_sample).all():
        rows = get_sample_names(mixtures).get_indexer(comparison.samples.index)
        sizes = cells_per_sample
        sample_distances = result["distances"][np.ix_(rows, rows)]
    else:
        cells = comparison.cells
        keep_mask = draw_canonical_mask(select_rows(points, cells), comparison.sample, label[cells], sizes, rng)
        cells = cells[keep_mask]
        fit = fit_with_params(
            mixtures["params"], select_rows(points, cells), comparison.sample[keep_mask], label[cells]
        )
        sample_distances = compute_maw_distances(apply_maw_options(fit.mixtures, result["params"]), n_jobs=n_jobs)
    statistics = run_distance_tests(sample_distances, comparison.design, n_permutations, rng)
    return {
        "comparison": comparison.effect_labels["title"],
        "n_subjects": comparison.design.n_subjects,
        "cells_used": sizes.sum() / cells_per_sample.sum(),
        **statistics._asdict(),
    }
