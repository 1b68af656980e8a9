"""Outcome types: the encoding, the performance metric and the subject-level resampling of each."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from scimmuno._core.inference.design import Design, assign_subject_folds, permute_labels
from scimmuno._core.survival.concordance import compute_c_index, compute_deviance_scores

from .metrics import compute_auc, compute_newcombe_interval, compute_r_squared

Indices = NDArray[np.intp]

_N_BOOTSTRAP_RESAMPLES = 1000
_N_ASSOCIATION_PERMUTATIONS = 999


@dataclass(frozen=True)
class Outcome(ABC):
    """The outcome of each sample. A new outcome type is a subclass that is listed in `OUTCOME_TYPES`.

    In every method, ``scores`` and ``outputs`` have shape (..., n_samples, n_outputs), ``values`` and ``weights``
    (..., n_samples), ``subject``, ``batch``, ``fold`` and ``is_unclassified`` (n_samples,), and ``bootstrap_weights``
    (n_resamples, n_samples).
    """

    description: ClassVar[str]
    """The adjective that messages use for the type."""
    metric_key: ClassVar[str]
    """The column of the performance metric in stored results, which also identifies the type there."""
    metric_label: ClassVar[str]
    chance_performance: ClassVar[float]
    min_performance: ClassVar[float | None] = None

    values: NDArray[np.float64]
    """One number that encodes each sample's outcome, shape (n_samples,). Permutation tests shuffle these."""
    subject: NDArray[np.intp]
    """Consecutive subject codes from 0, shape (n_samples,)."""
    batch: NDArray[np.intp]

    @classmethod
    def from_values(cls, values: NDArray, subject: NDArray[np.intp], batch: NDArray[np.intp]) -> Self:
        """Return the outcome of a complete cohort, as opposed to that of a fold."""
        return cls(np.asarray(values, np.float64), subject, batch)

    @abstractmethod
    def encode_values(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the regression target of ``values``, shape (..., n_samples, n_outputs)."""

    @abstractmethod
    def compute_performance(self, scores: NDArray, values: NDArray, weights: NDArray) -> NDArray:
        """Return the metric of ``scores`` (..., n_samples, n_outputs); higher is better. Leading axes broadcast."""

    def compute_secondary_metrics(
        self, scores: NDArray, outputs: NDArray, is_unclassified: NDArray[np.bool_], *, has_batches: bool
    ) -> dict[str, float]:
        """Return further columns of the metrics table."""
        return {}

    def compute_interval(self, scores: NDArray, bootstrap_weights: NDArray[np.float64]) -> tuple[float, float]:
        """Return the 95% percentile interval of the performance, given `draw_bootstrap_weights`."""
        low, high = np.nanquantile(self.compute_performance(scores, self.values, bootstrap_weights), [0.025, 0.975])
        return low, high

    def __len__(self) -> int:
        return len(self.values)

    @property
    def n_subjects(self) -> int:
        return int(self.subject.max()) + 1

    @cached_property
    def target(self) -> NDArray[np.float64]:
        """The encoded `values`, shape (n_samples, n_outputs)."""
        return self.encode_values(self.values)

    @cached_property
    def weights(self) -> NDArray[np.float64]:
        """Sample weights that sum to 1 within each subject, shape (n_samples,)."""
        return 1 / np.bincount(self.subject)[self.subject]

    @cached_property
    def mean(self) -> NDArray[np.float64]:
        """The weighted mean of `target`, shape (n_outputs,)."""
        return self.weights @ self.target / self.weights.sum()

    @cached_property
    def balanced_weights(self) -> NDArray[np.float64]:
        """Weights, shape (n_samples,), that sum to `n_subjects`, equally over the classes if there are classes."""
        return self.weights * self.n_subjects / self.weights.sum()

    @cached_property
    def strata(self) -> NDArray[np.intp]:
        """The stratum of each subject in folds and bootstrap resamples, shape (n_subjects,)."""
        return np.zeros(self.n_subjects, np.intp)

    def get_target_scaling(self) -> tuple[float, float]:
        """Return the center and the scale by which learners standardize `target`."""
        return float(self.mean[0]), float(self.target.std()) or 1.0

    def select_samples(self, indices: NDArray) -> Self:
        """Return the outcome of the samples ``indices`` (or a mask), with subjects renumbered."""
        subject = np.unique(self.subject[indices], return_inverse=True)[1]
        return replace(self, values=self.values[indices], subject=subject, batch=self.batch[indices])

    def draw_permutations(self, count: int, rng: np.random.Generator) -> NDArray[np.float64]:
        """Return `values` permuted by subject within batches, shape (count, n_samples)."""
        intercept = np.ones((len(self), 1))
        design = Design(self.values, self.subject, self.batch, intercept, None, isinstance(self, ClassOutcome))
        return permute_labels(design, count, rng)

    def draw_bootstrap_counts(self, count: int, rng: np.random.Generator) -> NDArray[np.float64]:
        """Resample the subjects within `strata`, and return each sample's multiplicity, shape (count, n_samples)."""
        subject_counts = np.empty((count, self.n_subjects))
        for stratum, size in enumerate(np.bincount(self.strata)):
            subject_counts[:, self.strata == stratum] = rng.multinomial(size, np.full(size, 1 / size), count)
        return np.ascontiguousarray(subject_counts[:, self.subject])

    def draw_bootstrap_weights(self, seed: int) -> NDArray[np.float64]:
        """Return `weights` in each bootstrap resample, shape (n_resamples, n_samples)."""
        return self.draw_bootstrap_counts(_N_BOOTSTRAP_RESAMPLES, np.random.default_rng(seed)) * self.weights

    def assign_folds(self, n_folds: int, rng: np.random.Generator) -> NDArray[np.intp]:
        """Return each sample's fold, shape (n_samples,), grouped by subject and stratified by `strata`."""
        is_first_sample = np.isin(np.arange(len(self)), np.unique(self.subject, return_index=True)[1])
        stratum = self.strata[self.subject] * is_first_sample
        return assign_subject_folds(self.subject, stratum, min(n_folds, self.n_subjects), rng)

    def list_balanced_training_sets(self, fold: NDArray[np.intp], rng: np.random.Generator) -> list[Indices]:
        """Return each fold's training samples, with the same class sizes in all folds if there are classes."""
        return [np.flatnonzero(fold != code) for code in range(fold.max() + 1)]


@dataclass(frozen=True)
class ContinuousOutcome(Outcome):
    """A real number for each sample."""

    description = "continuous"
    metric_key = "r2"
    metric_label = "R\N{SUPERSCRIPT TWO}"
    chance_performance = 0.0

    def encode_values(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return ``values`` with shape (..., n_samples, 1)."""
        return values[..., None]

    def compute_performance(self, scores: NDArray, values: NDArray, weights: NDArray) -> NDArray:
        return compute_r_squared(scores, values, weights)

    def compute_secondary_metrics(
        self, scores: NDArray, outputs: NDArray, is_unclassified: NDArray[np.bool_], *, has_batches: bool
    ) -> dict[str, float]:
        return {"mae": np.average(np.abs(scores[:, 0] - self.values), weights=self.weights)}


@dataclass(frozen=True)
class ClassOutcome(Outcome):
    """A class for each sample: `values` are consecutive codes from 0, and `target` is their one-hot encoding."""

    description = "categorical"
    metric_key = "auc"
    metric_label = "AUC"
    chance_performance = 0.5
    min_performance = 0.0

    priors: NDArray[np.float64]
    """The class frequencies in the complete cohort, shape (n_classes,). They are the same in every fold."""

    @classmethod
    def from_values(cls, values: NDArray, subject: NDArray[np.intp], batch: NDArray[np.intp]) -> Self:
        outcome = cls(np.asarray(values, np.float64), subject, batch, np.zeros(int(np.max(values)) + 1))
        return replace(outcome, priors=outcome.mean)

    @property
    def n_classes(self) -> int:
        return len(self.priors)

    def encode_values(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the one-hot encoding of ``values``, shape (..., n_samples, n_classes)."""
        return np.equal.outer(values, np.arange(self.n_classes)).astype(float)

    def compute_performance(self, scores: NDArray, values: NDArray, weights: NDArray) -> NDArray:
        return compute_auc(scores, values, weights)

    def compute_secondary_metrics(
        self, scores: NDArray, outputs: NDArray, is_unclassified: NDArray[np.bool_], *, has_batches: bool
    ) -> dict[str, float]:
        metrics = self.compute_call_rates(outputs, is_unclassified)
        if has_batches:
            metrics["auc_within_batch"] = float(compute_auc(scores, self.values, self.weights, self.batch))
        return metrics

    def compute_call_rates(self, outputs: NDArray, is_unclassified: NDArray[np.bool_]) -> dict[str, float]:
        """Return the class-balanced fractions of correct, wrong and unclassified samples.

        ``outputs`` has shape (n_samples, n_classes), and ``is_unclassified`` (n_samples,).
        """
        is_correct = outputs.argmax(axis=1) == self.values
        masks = {
            "correct": is_correct & ~is_unclassified,
            "wrong": ~is_correct & ~is_unclassified,
            "unclassified": is_unclassified,
        }
        return {name: float(np.average(mask, weights=self.balanced_weights)) for name, mask in masks.items()}

    def compute_interval(self, scores: NDArray, bootstrap_weights: NDArray[np.float64]) -> tuple[float, float]:
        """Return the bootstrap interval, for two classes extended to include Newcombe's interval."""
        low, high = super().compute_interval(scores, bootstrap_weights)
        if self.n_classes != 2:
            return low, high
        auc = float(compute_auc(scores, self.values, self.weights))
        newcombe_low, newcombe_high = compute_newcombe_interval(auc, *self.weights @ self.target)
        return min(low, newcombe_low), max(high, newcombe_high)

    @cached_property
    def balanced_weights(self) -> NDArray[np.float64]:
        weights = self.weights / (self.target @ self.mean)
        return weights * self.n_subjects / weights.sum()

    @cached_property
    def strata(self) -> NDArray[np.intp]:
        """A code for each subject's set of classes, shape (n_subjects,)."""
        class_bits = np.zeros(self.n_subjects, np.int64)
        np.bitwise_or.at(class_bits, self.subject, 1 << self.values.astype(np.int64))
        return np.unique(class_bits, return_inverse=True)[1]

    def get_target_scaling(self) -> tuple[float, float]:
        return 0.0, 1.0

    def list_balanced_training_sets(self, fold: NDArray[np.intp], rng: np.random.Generator) -> list[Indices]:
        """Drop random training subjects until each class has the same size in all folds.

        Holding out a subject makes its class rarer in training. A learner that uses the class frequencies then gives
        that subject a lower score, and the pooled scores perform below chance. Subjects with several classes are never
        dropped: they are either few or, in a paired design, all.
        """
        subject_fold = np.zeros(self.n_subjects, np.intp)
        subject_fold[self.subject] = fold
        training_masks = subject_fold != np.arange(fold.max() + 1)[:, None]
        subject_class = np.empty(self.n_subjects)
        subject_class[self.subject] = self.values
        has_one_class = np.bincount(self.subject, self.values != subject_class[self.subject]) == 0
        for code in range(self.n_classes):
            members = training_masks & has_one_class & (subject_class == code)
            for row, surplus in enumerate(members.sum(axis=1) - max(members.sum(axis=1).min(), 1)):
                training_masks[row, rng.permutation(np.flatnonzero(members[row]))[: max(surplus, 0)]] = False
        return [np.flatnonzero(mask[self.subject]) for mask in training_masks]


@dataclass(frozen=True)
class SurvivalOutcome(Outcome):
    """A censored time for each subject: `values` are signed ranks, and a higher score predicts an earlier event.

    Both the target and the metric compare subjects only within a batch, whose follow-up may differ from another's. The
    target of a training fold is computed from that fold alone.
    """

    description = "censored"
    metric_key = "c_index"
    metric_label = "C-index"
    chance_performance = 0.5
    min_performance = 0.0

    def encode_values(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the deviance residuals of ``values``, shape (..., n_samples, 1)."""
        return compute_deviance_scores(values, self.weights, self.batch)[..., None]

    def compute_performance(self, scores: NDArray, values: NDArray, weights: NDArray) -> NDArray:
        return compute_c_index(scores[..., 0], values, weights, self.batch)


OUTCOME_TYPES: list[type[Outcome]] = [ClassOutcome, ContinuousOutcome, SurvivalOutcome]


def compute_association(outcome: Outcome, columns: NDArray, seed: int) -> tuple[float, float]:
    """Return the R^2 of the outcome on ``columns`` (n_samples, n_columns), and its p-value across batches."""
    unbatched = replace(outcome, batch=np.zeros_like(outcome.batch))
    permutations = unbatched.draw_permutations(_N_ASSOCIATION_PERMUTATIONS, np.random.default_rng(seed))
    target = outcome.encode_values(np.vstack([outcome.values, permutations]))
    sqrt_weights = np.sqrt(outcome.weights)[:, None]
    target, columns = ((x - outcome.weights[None] @ x / outcome.n_subjects) * sqrt_weights for x in (target, columns))
    basis, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    explained = np.square(basis[:, singular_values > 1e-8].T @ target).sum(axis=(1, 2))
    r_squared = explained / np.square(target).sum(axis=(1, 2))
    return float(r_squared[0]), float(np.mean(r_squared >= r_squared[0] - 1e-9))
