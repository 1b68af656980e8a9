"""Hypothesis tests of candidate biomarkers, in a linear model with the subject as a random effect."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scimmuno._core.inference.fold_change import estimate_fold_change
from scimmuno._core.inference.model import Estimate, SubjectModel
from scimmuno._core.inference.significance import adjust_fdr
from scimmuno._core.inference.thinning import compute_common_size, compute_thinned_log1p
from scimmuno._core.prediction.cells import LabeledArray
from scimmuno._core.prediction.features import CellsByTube, FeatureBlock
from scimmuno._core.prediction.representations.tables import Proportions, TypeMeans
from scimmuno._data.accessors import Data
from scimmuno._data.features import Features, resolve_features
from scimmuno._data.gated_populations import get_gate_membership
from scimmuno._design.contrast import Comparison, compare_conditions, require_testable
from scimmuno._design.survival import HAZARD_COLUMNS, tabulate_hazard_ratios
from scimmuno._errors import Argument, InvalidInputError, Message
from scimmuno._pipeline.feature_source import get_selected_names
from scimmuno.models._prediction.task import PredictionTask
from scimmuno.models._prediction.training_data import TrainingData, load_training_data
from scimmuno.tl._expression.feature_tests import normalize_profiles, tabulate_feature_effects

_MIN_CELLS = 10
_EFFECT_COLUMNS = ["effect", "ci_low", "ci_high"]
_COLUMNS = [*_EFFECT_COLUMNS, "pvalue"]
_MIN_ATTENUATION = 1e-6
"""At or below this, one group lacks the type, and the effect is undefined."""


def resolve_comparison(data: Data, task: PredictionTask) -> Comparison:
    """Return the design that tests the outcome, adjusted for covariates and batches."""
    classes = task.target.classes
    if len(classes) > 2:
        raise InvalidInputError(
            f"A test compares two classes, and there are {len(classes)}.",
            Message("Name two in {}.", Argument("contrast")),
        )
    comparison = compare_conditions(data, replace(task.cohort, reference=None), contrast=classes[::-1] or None)
    require_testable(comparison.design)
    return comparison


def add_hazard_ratios(
    table: pd.DataFrame, task: PredictionTask, values: NDArray, sample_mask: Any = slice(None)
) -> pd.DataFrame:
    """Return ``table``, for survival with the hazard ratios of ``values``, whose columns are its leading rows."""
    if task.target.survival is None:
        return table
    return table.join(tabulate_hazard_ratios(task.cohort, values, task.target.rows[sample_mask]))


def _create_effect_table(estimate: Estimate, **columns: object) -> pd.DataFrame:
    numbers = (estimate.effect, estimate.effect - estimate.margin, estimate.effect + estimate.margin, estimate.pvalue)
    return pd.DataFrame(columns | dict(zip(_COLUMNS, numbers, strict=True)))


def _screen_columns(comparison: Comparison, table: NDArray) -> pd.DataFrame:
    """Test each column of ``table`` (n_samples, n_features) separately; a constant column gets NaN."""
    std = table.std(axis=0)
    cells_per_sample = comparison.samples["n_cells"].to_numpy()
    variable_columns = np.flatnonzero(std > 1e-7 * np.abs(table).max(axis=0))
    if not len(variable_columns):
        return pd.DataFrame(np.nan, range(table.shape[1]), [*_COLUMNS, "qvalue"])
    # The columns have different units, so their variances are not shrunk toward each other.
    values = table[:, variable_columns] / std[variable_columns]
    estimate = SubjectModel(comparison.design, values, cells_per_sample, max_borrowing=0).estimate_effects(values)
    estimate = Estimate(
        estimate.effect * std[variable_columns], estimate.standard_error * std[variable_columns], estimate.df
    )
    return (
        _create_effect_table(estimate, qvalue=adjust_fdr(estimate.pvalue))
        .set_axis(variable_columns)
        .reindex(range(table.shape[1]))
    )


def screen_candidates(comparison: Comparison, blocks: Sequence[FeatureBlock], tubes: CellsByTube) -> pd.DataFrame:
    """Test each feature of ``blocks``.

    A pseudocount or a prior suits prediction and keeps a test valid, but it attenuates the effect of a rare type. The
    effects on those features are therefore estimated without it.
    """
    design = comparison.design
    tables = []
    for prefix, representation, _, features in blocks:
        cells = tubes[prefix].select_inputs(representation.inputs)
        table = _screen_columns(comparison, features.values)
        is_tested = table["pvalue"].notna().to_numpy()
        if isinstance(representation, Proportions):
            # The offset is the geometric mean count, so that the effects are those on centered log-ratios.
            offset = np.exp(
                np.mean(
                    np.log(
                        cells.type_counts + 0.5 * cells.cells_per_sample[:, None] / np.median(cells.cells_per_sample)
                    ),
                    1,
                )
            )
            fold_change = estimate_fold_change(design, cells.add_subtypes(cells.type_counts)[:, is_tested], offset)
            table.loc[is_tested, _EFFECT_COLUMNS] = np.log(2) * np.transpose(fold_change)
        elif isinstance(representation, TypeMeans):
            counts = cells.add_subtypes(cells.type_counts)
            retention = counts / (counts + representation.prior_cells)
            tested_column = design.get_tested_column()
            unit_effects = retention * (
                tested_column[:, None] - tested_column @ retention / np.maximum(retention.sum(axis=0), 1e-30)
            )
            attenuation = SubjectModel(design, unit_effects, cells.cells_per_sample).contrast @ unit_effects
            attenuation = np.where(attenuation > _MIN_ATTENUATION, attenuation, np.nan)
            table[_EFFECT_COLUMNS] /= np.repeat(attenuation, len(cells.expression.names))[:, None]
        tables.append(table)
    table = pd.concat(tables, ignore_index=True)
    pvalues = table["pvalue"].dropna()
    return table.assign(qvalue=pd.Series(adjust_fdr(pvalues.to_numpy()), pvalues.index))


def load_mixed_model_data(data: Data, task: PredictionTask) -> tuple[TrainingData, list[Features]]:
    """Return the cell types and the selected features, and the expression matrices, as raw counts if available."""
    if task.cell_params["tube_key"] is not None:
        raise InvalidInputError("Method 'mixed' takes one tube at a time.", "Subset the cells, or use 'univariate'.")
    training = load_training_data(data, task, [frozenset({"types"})], needs_feature_names=True)
    if not training.states[""]["features"]:
        return training, []
    return training, resolve_features(data, layer=task.cell_params["layer"], prefer_counts=True)


def _list_partitions(data: Data, groupby: str | None, training: TrainingData) -> list[LabeledArray]:
    """Return the cell types as disjoint codes, or each gate on its own with all its cells; -1 is any other cell."""
    types = training.cells[""].types
    gates = get_gate_membership(data, groupby)
    if gates is None:
        return [types]
    masks = {name: mask.to_numpy()[training.positions[""]] for name, mask in gates.items()}
    masks |= {name: types.values == code for code, name in enumerate(types.names) if name not in masks}
    return [LabeledArray(mask.astype(np.int8) - 1, [name]) for name, mask in masks.items() if mask.any()]


def fit_mixed_models(
    data: Data, task: PredictionTask, training: TrainingData, matrices: Sequence[Features], comparison: Comparison
) -> pd.DataFrame:
    """Test each type's abundance, and each feature's mean in each type. The two families each get half of the FDR."""
    cells = training.cells[""]
    design = comparison.design
    partitions = _list_partitions(data, task.cell_params["groupby"], training)
    counts = np.column_stack(
        [
            np.bincount(cells.sample[types.values == code], minlength=cells.n_samples)
            for types in partitions
            for code in range(len(types.names))
        ]
    )
    keep_fractions = compute_common_size(cells.cells_per_sample) / cells.cells_per_sample
    log_counts = [compute_thinned_log1p(row, fraction) for row, fraction in zip(counts, keep_fractions, strict=True)]
    abundance = _screen_columns(comparison, np.array(log_counts) / np.log(2)).assign(
        feature=[f"{name} abundance" for types in partitions for name in types.names],
        kind="abundance",
        unit="log2 fold change",
    )
    abundance[_EFFECT_COLUMNS] = np.transpose(estimate_fold_change(design, counts, cells.cells_per_sample))
    abundance = add_hazard_ratios(abundance, task, np.array(log_counts))
    selected_features = [name for source in training.states[""]["features"] for name in get_selected_names(source)]
    type_codes, sample_codes = np.full((2, data.n_obs), -1)
    sample_codes[training.positions[""]] = cells.sample

    def iter_pseudobulks(types: LabeledArray) -> Iterator[tuple[Any, ...]]:
        type_codes[training.positions[""]] = types.values
        shape = (len(types.names), sample_codes, cells.n_samples)
        return zip(types.names, *(matrix.iter_group_sums(type_codes, *shape) for matrix in matrices), strict=True)

    tables = []
    for name, *pseudobulks in chain.from_iterable(map(iter_pseudobulks, partitions)):
        for matrix, pseudobulk in zip(matrices, pseudobulks, strict=True):
            if (profiles := normalize_profiles(matrix, design, pseudobulk, _MIN_CELLS)) is not None:
                table = tabulate_feature_effects(matrix, profiles)
                table = add_hazard_ratios(table, task, profiles.values, profiles.sample_mask)
                table = table[table["feature"].isin(selected_features)]
                tables.append(table.assign(feature=table["feature"] + f" in {name}", kind="state"))
    families = [abundance]
    if tables:
        state = pd.concat(tables)
        families.append(state.assign(qvalue=adjust_fdr(state["pvalue"].to_numpy())))
    combined = pd.concat(families, ignore_index=True).filter(
        ["feature", "kind", "unit", *_COLUMNS, "qvalue", *HAZARD_COLUMNS]
    )
    return combined.assign(qvalue=np.minimum(combined["qvalue"] * len(families), 1))
