"""A study design as arrays, with its label permutations and cross-validation folds."""

from dataclasses import dataclass, fields, replace
from math import log
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln


@dataclass(frozen=True)
class Design:
    """The design of one comparison. ``nuisance`` has shape (n_samples, n_terms), and the other arrays (n_samples,)."""

    label: NDArray[np.float64]
    """0 for the reference group and 1 for the other, or a continuous phenotype."""
    subject: NDArray[np.intp]
    """Subject codes, 0 to ``n_subjects - 1``."""
    batch: NDArray[np.intp]
    """Batch codes; labels are permuted within batches."""
    nuisance: NDArray[np.float64]
    """Columns to adjust for, with the intercept."""
    time: NDArray[np.float64] | None = None
    """If set, the tested term is the interaction of ``label`` and ``time``."""
    nominal: bool = False
    """Whether the labels are codes of any number of unordered classes."""

    @property
    def n_subjects(self) -> int:
        return int(self.subject.max()) + 1

    def get_tested_column(self, labels: NDArray[np.float64] | None = None) -> NDArray[np.float64]:
        """Return the column whose coefficient is tested, for ``labels`` or by default the observed ones.

        ``labels`` and the result have shape (..., n_samples). With ``time``, it is ``labels * (time - mean(time))``.
        """
        labels = self.label if labels is None else labels
        return labels if self.time is None else labels * (self.time - self.time.mean())

    def get_tested_columns(self) -> NDArray[np.float64]:
        """Return the observed tested columns, shape (n_samples, n_tested)."""
        return self.get_tested_column()[:, None]

    def compute_subject_range(self, values: NDArray[np.float64]) -> tuple[NDArray, NDArray]:
        """Return each subject's minimum and maximum, shape (n_subjects,), of ``values``, shape (n_samples,)."""
        low = np.full(self.n_subjects, np.inf)
        high = np.full(self.n_subjects, -np.inf)
        np.minimum.at(low, self.subject, values)
        np.maximum.at(high, self.subject, values)
        return low, high

    @property
    def is_replicated(self) -> bool:
        """Whether every group (at every one of two times) has at least two subjects."""
        factors = [self.label] if self.time is None else [self.label, self.time]
        stratum = np.zeros(len(self.label), dtype=np.intp)
        for factor in factors:
            if len(np.unique(factor)) <= 2:
                stratum = 2 * stratum + (factor > factor.min())
        return all(len(np.unique(self.subject[stratum == c])) > 1 for c in np.unique(stratum))

    def select_samples(self, rows: NDArray) -> Self:
        """Return the design of the samples ``rows``: a mask of shape (n_samples,), or indices."""
        arrays = {name: value[rows] for name, value in serialize_design(self).items() if np.ndim(value)}
        arrays["subject"] = np.unique(self.subject[rows], return_inverse=True)[1]
        return replace(self, **arrays)


@dataclass(frozen=True, kw_only=True)
class JointDesign(Design):
    """The design of a joint hypothesis: that the coefficients of all columns of ``tested`` are zero.

    ``label`` codes the groups, which may differ in variance. It does not determine the tested columns.
    """

    tested: NDArray[np.float64]
    """Shape (n_samples, n_tested)."""
    nominal: bool = True

    def get_tested_column(self, labels: NDArray[np.float64] | None = None) -> NDArray[np.float64]:
        raise TypeError("A JointDesign has several tested columns; call get_tested_columns.")

    def get_tested_columns(self) -> NDArray[np.float64]:
        return self.tested

    @property
    def is_replicated(self) -> bool:
        """Whether there are at least two subjects. `find_usable_strata` leaves out unreplicated groups."""
        return self.n_subjects > 1


def serialize_design(design: Design) -> dict[str, Any]:
    """Return the fields of ``design`` that are set, as arrays and scalars that ``uns`` can store."""
    values = {field.name: getattr(design, field.name) for field in fields(design)}
    return {name: value for name, value in values.items() if value is not None}


def deserialize_design(stored: dict[str, Any]) -> Design:
    """Invert `serialize_design`."""
    arrays: dict[str, Any] = {name: np.asarray(value) for name, value in stored.items() if name != "nominal"}
    return (JointDesign if "tested" in stored else Design)(**arrays, nominal=bool(stored["nominal"]))


def list_exchangeability_blocks(design: Design, subjects: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    """Group the ``subjects`` that were measured in the same set of batches."""
    blocks: dict[frozenset, list[int]] = {}
    for subject in subjects:
        blocks.setdefault(frozenset(design.batch[design.subject == subject]), []).append(int(subject))
    return [np.array(block) for block in blocks.values()]


def _get_exchangeability_blocks(design: Design) -> list[NDArray[np.intp]]:
    """Group the subjects whose labels are exchangeable. A subject in several groups is in no block."""
    low, high = design.compute_subject_range(design.label)
    continuous = not design.nominal and len(np.unique(design.label)) > 2
    return list_exchangeability_blocks(design, np.flatnonzero((low == high) | continuous))


def permute_labels(design: Design, n: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Draw relabelings, shape (n, n_samples), that are as likely as the observed one under the null hypothesis.

    Subjects in one group exchange labels within their exchangeability block. A subject in both groups swaps the labels
    of its own samples. With a continuous phenotype, subjects exchange their midrange and reflect their samples around
    it. A subject in several ``nominal`` classes permutes them among its samples of one batch.
    """
    level = np.mean(design.compute_subject_range(design.label), axis=0)
    permuted_levels = np.tile(level, (n, 1))
    for block in _get_exchangeability_blocks(design):
        permuted_levels[:, block] = rng.permuted(permuted_levels[:, block], axis=1)
    if design.nominal:
        labels = permuted_levels[:, design.subject]
        is_mixed = np.not_equal(*design.compute_subject_range(design.label))[design.subject]
        unit = design.subject * (design.batch.max() + 1) + design.batch
        for unit_mask in (unit == code for code in np.unique(unit[is_mixed])):
            labels[:, unit_mask] = rng.permuted(np.tile(design.label[unit_mask], (n, 1)), axis=1)
        return labels
    reflection = rng.choice([-1.0, 1.0], size=permuted_levels.shape)
    return permuted_levels[:, design.subject] + reflection[:, design.subject] * (design.label - level[design.subject])


def compute_log_permutation_count(design: Design) -> float:
    """Return the logarithm of the number of relabelings that `permute_labels` draws from."""
    low, high = design.compute_subject_range(design.label)
    total = log(2) * np.count_nonzero(high > low)
    for block in _get_exchangeability_blocks(design):
        ties = np.unique((low + high)[block], return_counts=True)[1]
        total += gammaln(len(block) + 1) - gammaln(ties + 1).sum()
    return float(total)


def assign_subject_folds(
    subject: NDArray[np.intp], amount: NDArray, n_folds: int, rng: np.random.Generator
) -> NDArray[np.intp]:
    """Return each row's fold. A subject is never split, and subjects' totals of ``amount`` are balanced over folds.

    ``subject``, ``amount`` and the result have shape (n_rows,).
    """
    total = np.bincount(subject, weights=amount)
    shuffled = rng.permutation(np.unique(subject))
    ranked = shuffled[np.argsort(-total[shuffled], kind="stable")]
    fold = np.zeros(len(total), dtype=np.intp)
    fold[ranked] = np.arange(len(ranked)) % n_folds
    return fold[subject]
