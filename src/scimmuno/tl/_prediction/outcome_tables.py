"""The tables and the summary text that `predict_outcome` stores."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scimmuno._core.prediction.base import SampleFeatures
from scimmuno._core.prediction.learners.averaging import BayesianRidgeEnsemble
from scimmuno._core.prediction.methods import Method
from scimmuno._core.prediction.validation import ValidationResult
from scimmuno._data.conventions import SIGNIFICANCE_LEVEL
from scimmuno._results.prediction import create_prediction_columns
from scimmuno.models._prediction.diagnostics import quote_names
from scimmuno.models._prediction.task import PredictionTask

_N_EXPLANATIONS = 10


def _compute_metrics(
    task: PredictionTask, result: ValidationResult, bootstrap_weights: NDArray, baseline: ValidationResult | None
) -> dict[str, float]:
    outcome = task.outcome
    scores = result.predictions.scores
    ci_low, ci_high = outcome.compute_interval(scores, bootstrap_weights)
    row = {
        outcome.metric_key: float(outcome.compute_performance(scores, outcome.values, outcome.weights)),
        "ci_low": ci_low,
        "ci_high": ci_high,
        "pvalue": result.pvalue,
        "chance": float(result.null_performance.mean()) if len(result.null_performance) else np.nan,
        **outcome.compute_secondary_metrics(*result.predictions, has_batches=task.cohort.batch_key is not None),
    }
    if baseline is not None and baseline is not result:
        weights = np.vstack([outcome.weights, bootstrap_weights])
        baseline_performance = outcome.compute_performance(baseline.predictions.scores, outcome.values, weights)
        gain = outcome.compute_performance(scores, outcome.values, weights) - baseline_performance
        row["gain"] = gain[0]
        row["gain_low"], row["gain_high"] = np.nanquantile(gain[1:], [0.025, 0.975])
    return row


def create_metrics_table(
    task: PredictionTask, methods: Mapping[str, Method], results: Mapping[str, ValidationResult]
) -> pd.DataFrame:
    """Return a row per method. The gain over the covariates alone is defined only for methods that use them."""
    bootstrap_weights = task.outcome.draw_bootstrap_weights(task.seed)
    baseline = results.get("covariates")
    rows = [
        _compute_metrics(task, result, bootstrap_weights, baseline if methods[name].uses_covariates else None)
        for name, result in results.items()
    ]
    return pd.DataFrame(rows, index=pd.Index(list(results), name="method", dtype=object))


def create_predictions_table(
    task: PredictionTask, results: Mapping[str, ValidationResult], fold: NDArray[np.intp], novelty: pd.DataFrame
) -> pd.DataFrame:
    """Return a row per method and sample. ``fold`` and ``novelty`` are those of the primary method."""
    samples = task.labels
    samples.insert(1, "fold", fold)
    tables = [
        pd.concat(
            [samples.reset_index(), create_prediction_columns(result.predictions, task.target.classes), novelty], axis=1
        )
        for result in results.values()
    ]
    table = pd.concat(tables, ignore_index=True).astype({"sample": "category"})
    table.insert(0, "method", pd.Categorical(np.repeat(list(results), len(samples)), list(results)))
    return table


def create_evidence_table(task: PredictionTask, method: Method, features: SampleFeatures) -> pd.DataFrame | None:
    """Return the feature sets with the highest posterior probability on all samples; None for other learners."""
    if not isinstance(method.learner, BayesianRidgeEnsemble) or not features.families:
        return None
    state = method.learner.fit(features, np.arange(len(task.outcome)), task.outcome, task.seed)
    names = [name for family in features.families for name in family.names]
    table = pd.DataFrame({"explanation": names, "weight": state["probabilities"]})
    return table.nlargest(_N_EXPLANATIONS, "weight").reset_index(drop=True)


def format_summary(task: PredictionTask, metrics: pd.DataFrame, primary_method: str) -> str:
    """Return the result of ``primary_method`` as plain prose, which the HTML report shows verbatim."""
    row = metrics.loc[primary_method]
    metric_key = task.outcome.metric_key
    target = quote_names(task.target.key)
    if task.target.survival is not None:
        target = f"survival ({target}, {task.target.survival.n_events} events in {task.outcome.n_subjects} subjects)"
    interval = f"95% interval {row['ci_low']:.2f} to {row['ci_high']:.2f}"
    estimate = f"{task.outcome.metric_label} {row[metric_key]:.2f} ({interval})"
    if np.isnan(row["pvalue"]):
        text = f"On held-out subjects, {target} is predicted with {estimate}. This was not tested against chance."
    elif row["pvalue"] <= SIGNIFICANCE_LEVEL:
        text = f"On held-out subjects, {target} is predicted better than chance: {estimate}, p = {row['pvalue']:.2g}."
    else:
        text = (
            f"There is no clear evidence that {target} can be predicted: held-out subjects give {estimate}, which is "
            f"not significant in a permutation test (p = {row['pvalue']:.2g})."
        )
    if "covariates" not in metrics.index or primary_method == "covariates":
        return text
    text += f" The covariates alone give {metrics.loc['covariates', metric_key]:.2f}"
    if np.isnan(row.get("gain", np.nan)):
        return f"{text}; this method does not use them."
    conclusion = "add to them" if row["gain_low"] > 0 else "are not shown to add to them"
    return f"{text}, so the cells {conclusion} (a change of {row['gain_low']:+.2f} to {row['gain_high']:+.2f})."
