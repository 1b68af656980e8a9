"""Cell type proportions and mean expression, shape (n_samples, n_features)."""

from dataclasses import dataclass

import numpy as np

from scimmuno._core.aggregate import sum_by_group
from scimmuno._core.limits import check_memory
from scimmuno._core.prediction.base import FeatureSetPrior, Representation, SampleFeatures, State
from scimmuno._core.prediction.cells import CellData

_BYTES_PER_MEAN = 40  # with the copies that fitting makes


@dataclass(frozen=True)
class Proportions(Representation):
    """Centered log-ratios of the cell type proportions, with a pseudocount of 0.5 cells at the median sample size."""

    inputs = frozenset({"types"})

    def fit(self, cells: CellData) -> State:
        return {"pseudo_fraction": 0.5 / float(np.median(cells.cells_per_sample))}

    def transform(self, state: State, cells: CellData) -> SampleFeatures:
        # A pseudocount relative to each sample's own size would reveal that size wherever a type is absent.
        log_proportions = np.log(cells.type_counts / cells.cells_per_sample[:, None] + state["pseudo_fraction"])
        fractions = cells.add_subtypes(cells.type_counts) / cells.cells_per_sample[:, None]
        return SampleFeatures(
            np.log(fractions + state["pseudo_fraction"]) - log_proportions.mean(axis=1, keepdims=True),
            [f"{name} abundance" for name in cells.types.names],
        )


@dataclass(frozen=True)
class ProportionSets(Proportions):
    """`Proportions` as candidate feature sets, all together and singly, with a little more prior than `Populations`."""

    def transform(self, state: State, cells: CellData) -> SampleFeatures:
        values = super().transform(state, cells).values
        columns = np.arange(values.shape[1])
        families = [
            FeatureSetPrior(columns[None], ["relative abundance of all types"], 10),
            FeatureSetPrior(columns[:, None], [f"relative abundance of {name}" for name in cells.types.names], 3),
        ]
        return SampleFeatures(values, families=families)


@dataclass(frozen=True)
class Means(Representation):
    """Each feature's mean over all cells."""

    inputs = frozenset({"expression"})

    def transform(self, state: State, cells: CellData) -> SampleFeatures:
        sums = sum_by_group(cells.expression.values, cells.sample, cells.n_samples)
        return SampleFeatures(sums / cells.cells_per_sample[:, None], cells.expression.names)


@dataclass(frozen=True)
class TypeMeans(Representation):
    """Each feature's mean in each type, shrunk toward the cohort's mean with the weight of ``prior_cells`` cells."""

    inputs = frozenset({"expression", "types"})

    prior_cells: float = 5.0

    def _sum_expression(self, cells: CellData) -> np.ndarray:
        shape = (*cells.type_counts.shape, len(cells.expression.names))
        check_memory("The means by sample and type", shape, "Choose `features`.", itemsize=_BYTES_PER_MEAN)
        group = cells.sample * shape[1] + cells.types.values
        return cells.add_subtypes(sum_by_group(cells.expression.values, group, shape[0] * shape[1]).reshape(shape))

    def fit(self, cells: CellData) -> State:
        counts = cells.add_subtypes(cells.type_counts)
        weight = 1 / (counts + self.prior_cells + 1e-9)
        total = np.maximum((weight * counts).sum(axis=0), 1e-30)
        return {"prior_moments": np.einsum("st,stf->tf", weight, self._sum_expression(cells)) / total[:, None]}

    def transform(self, state: State, cells: CellData) -> SampleFeatures:
        counts = cells.add_subtypes(cells.type_counts)[..., None]
        prior_means = state["prior_moments"]
        deviations = self._sum_expression(cells) - counts * prior_means
        means = prior_means + deviations / (counts + self.prior_cells + 1e-9)
        names = [f"{feature} in {cell_type}" for cell_type in cells.types.names for feature in cells.expression.names]
        return SampleFeatures(means.reshape(cells.n_samples, -1), names)
