"""The subject-level test of every feature in one group of cells."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scimmuno._core.expression.state import (
    compute_log2_expression,
    estimate_by_level,
    estimate_fold_change_by_level,
    is_expressed,
    remove_depth_trend,
)
from scimmuno._core.inference.design import Design, JointDesign
from scimmuno._core.inference.model import is_testable
from scimmuno._data.conventions import FEATURE_SD_KEY
from scimmuno._data.features import Features
from scimmuno.tl._question import tabulate_estimate

STATISTIC_COLUMNS = ["effect", "ci_low", "ci_high", "mean", "t", "df", "pvalue"]


class Profiles(NamedTuple):
    """The normalized pseudobulk profiles of one modality in one group of cells."""

    design: Design
    """The design of the samples in `sample_mask`."""
    sample_mask: NDArray[np.bool_]
    """Which samples of the comparison have enough cells."""
    feature_mask: NDArray[np.bool_]
    """Which features are expressed, or vary."""
    values: NDArray[np.float64]
    """Log2 counts at a common depth, or means; shape (n_selected_samples, n_selected_features)."""
    sizes: NDArray[np.float64]
    """Each selected sample's library size or cell count."""
    counts: NDArray[np.float64] | None
    """The raw sums in the shape of `values`, if the modality has counts."""


def normalize_profiles(
    block: Features, design: Design, pooled: tuple[NDArray, NDArray], min_cells: int
) -> Profiles | None:
    """Filter and normalize one modality, given each sample's sums and cell count in ``pooled``; None if untestable."""
    sums, n_cells = pooled
    sums = np.rint(sums / block.count_unit) if block.is_counts else sums
    keep_mask = (n_cells >= min_cells) & (sums.any(axis=1) | (not block.is_counts))
    if not keep_mask.any() or not is_testable(design := design.select_samples(keep_mask)):
        return None
    sums = sums[keep_mask]
    if block.is_counts:
        is_tested = is_expressed(sums, design.get_tested_columns().shape[1] + 1)
        values, sizes = compute_log2_expression(sums, is_tested)
    else:
        means = sums / n_cells[keep_mask, None]
        sizes = n_cells[keep_mask].astype(np.float64)
        is_tested = np.ptp(means, axis=0) > 1e-9 * np.abs(means).max(axis=0)
        values = means[:, is_tested] if FEATURE_SD_KEY in block.var else remove_depth_trend(means[:, is_tested])
    counts = sums[:, is_tested] if block.is_counts else None
    return Profiles(design, keep_mask, is_tested, values, sizes, counts) if is_tested.any() else None


def tabulate_feature_effects(block: Features, profiles: Profiles) -> pd.DataFrame:
    """Test the features of ``profiles``, and return a row for each."""
    design, _, feature_mask, values, sizes, counts = profiles
    # Features can share a variance prior only on a common scale.
    sd = block.var[FEATURE_SD_KEY].to_numpy(float)[feature_mask] if FEATURE_SD_KEY in block.var else 1.0
    estimate = estimate_by_level(design, values / sd, sizes)
    estimate = replace(estimate, effect=estimate.effect * sd, standard_error=estimate.standard_error * sd)
    statistics = tabulate_estimate(estimate) | {"mean": values.mean(axis=0)}
    columns = {name: statistics[name] for name in STATISTIC_COLUMNS} | statistics
    if counts is not None and not isinstance(design, JointDesign):
        columns |= estimate_fold_change_by_level(design, counts, sizes)._asdict()
    unit = "log2 fold change" if block.is_counts else "difference in mean"
    return pd.DataFrame({"feature": block.names[feature_mask], "unit": unit, **columns})
