"""Cross-validated prediction of the outcome: the result of `tl.predict_outcome`."""

from collections.abc import Mapping
from typing import Any

from scimmuno import pl
from scimmuno._data.conventions import SIGNIFICANCE_LEVEL
from scimmuno._results.prediction import get_outcome_type
from scimmuno._text import join_names
from scimmuno.report._context import ReportContext
from scimmuno.report._html.document import Section

_MIN_EVIDENCE_WEIGHT = 0.02


def fill_section(context: ReportContext, section: Section) -> None:
    """Describe the held-out performance of the primary method."""
    data = context.data
    key = context.keys["predict_outcome"]
    result = context.results["predict_outcome"]
    metrics = result["metrics"].loc[result["headline"]]
    section.exports = {
        "predictions.csv": result["predictions"],
        "prediction_metrics.csv": result["metrics"].reset_index(),
    }
    outcome_type = get_outcome_type(result)
    performance = metrics[outcome_type.metric_key]
    score = f"{outcome_type.metric_label} {performance:.2f}"
    is_significant = metrics["pvalue"] <= SIGNIFICANCE_LEVEL and performance > outcome_type.chance_performance
    target = f"“{result['params']['target']}”"
    is_survival = "duration_key" in result["params"]
    if is_survival:
        target = f"survival ({target})"
    if len(result["classes"]):
        target += f" ({join_names(result['classes'])})"
    if is_survival and metrics["pvalue"] > SIGNIFICANCE_LEVEL:
        section.summary = f"There is no evidence that {target} can be predicted in held-out subjects ({score})."
    elif result["params"]["n_permutations"]:
        qualifier = "" if is_significant else "not clearly "
        section.summary = f"In held-out subjects, {target} is {qualifier}predicted better than chance ({score})."
    else:
        section.summary = (
            f"In held-out subjects, {target} is predicted with {score}, which was not tested against chance."
        )
    is_gain_unclear = is_survival and is_significant and metrics.get("gain_low", 1) <= 0
    if is_gain_unclear:
        section.summary += " There is no evidence that the cells add to the covariates."
    section.findings.append(result["verdict"])
    section.warnings += dict.fromkeys(result["notes"])
    if is_significant:
        section.warnings.append(
            "Only samples taken before the outcome was known can show that it is predictable. An independent cohort "
            "should confirm any predictor."
        )
    if "auc" in metrics:
        caption = "The band is a 95% interval, and the diagonal is chance. The area under the curve is the AUC."
        section.add_figure("How well held-out scores tell the groups apart", lambda: pl.roc(data, key=key), caption)
    if is_survival:
        caption = (
            f"Subjects are split at the median score{' of their batch' * ('batch_key' in result['params'])}. Ticks "
            "mark censored subjects, and the bands are 95% intervals. The C-index is the fraction of pairs in which "
            "the subject with the earlier event has the higher score; 0.5 is chance."
        )
        section.add_figure("Survival by held-out risk score", lambda: pl.kaplan_meier(data, key=key), caption)
    caption = "Each comes from a model that had seen no sample of that subject."
    section.add_figure("The samples' scores", lambda: pl.outcome_scores(data, key=key), caption)
    if is_significant and not is_gain_unclear and "evidence" in result:
        _add_evidence_table(result, key, section)
    section.methods.append(_describe_method(result, key))


def _add_evidence_table(result: Mapping[str, Any], key: str, section: Section) -> None:
    evidence = result["evidence"][result["evidence"]["weight"] >= _MIN_EVIDENCE_WEIGHT]
    caption = "What the predictor relies on when fitted to all subjects. Explanations that overlap share their weight."
    if "groupby" not in result["params"]:
        caption += f" Its clusters ({key}_cluster) are its own, and not those of the embedding."
    if len(evidence):
        section.add_table(evidence.rename(columns=str.capitalize), caption, {"Weight": ".0%"})


def _describe_method(result: Mapping[str, Any], key: str) -> str:
    params = result["params"]
    method = f"the “{result['headline']}” method of tl.predict_outcome"
    if result["headline"] == "auto":
        populations = "the cell types" if "groupby" in params else f"Leiden clusters ({key}_cluster)"
        method = (
            f"Bayesian averaging of ridge regressions on the abundance, mean and covariance of {populations} and "
            "their unions"
        )
    text = f"The outcome was predicted by {method}, with cross-validation in {params['n_folds']} folds of subjects. "
    if "duration_key" in params:
        text += (
            "The target of each training fold was its deviance residuals, and Harrell's C-index was computed on the "
            f"pooled held-out scores{', for pairs within a batch' * ('batch_key' in params)}. "
        )
    if params["n_permutations"]:
        text += (
            f"The p-value comes from {params['n_permutations']:,} repeats of the cross-validation with subjects' "
            f"outcomes permuted{' within batches' * ('batch_key' in params)}. "
        )
    return text + "The representation and any clusters, which do not use the outcome, were computed once on all cells."
