"""Conversion between the core's predictions and the stored result of ``tl.predict_outcome``."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import softmax

from scimmuno._core.prediction.base import Predictions
from scimmuno._core.prediction.metrics import compute_log_odds
from scimmuno._core.prediction.outcome import OUTCOME_TYPES, Outcome
from scimmuno._core.survival.concordance import encode_signed_ranks
from scimmuno._data.accessors import find_label


def create_prediction_columns(predictions: Predictions, classes: list[Any]) -> pd.DataFrame:
    """Return the columns ``predicted`` and ``score``, and for classes ``probability``.

    The last two refer to the second of two classes, or to the most probable of several.
    """
    scores, outputs, is_unclassified = predictions
    if not classes:
        return pd.DataFrame({"predicted": scores[:, 0], "score": scores[:, 0]})
    predicted_codes = outputs.argmax(axis=1)
    reported_entries = np.arange(len(scores)), predicted_codes if len(classes) > 2 else 1
    return pd.DataFrame(
        {
            "predicted": pd.Categorical.from_codes(np.where(is_unclassified, -1, predicted_codes), pd.Index(classes)),
            "score": compute_log_odds(scores)[reported_entries],
            "probability": softmax(outputs, axis=1)[reported_entries],
        }
    )


def get_outcome_type(result: Mapping[str, Any]) -> type[Outcome]:
    """Return the outcome type of a stored result, which its metric identifies."""
    return next(outcome_type for outcome_type in OUTCOME_TYPES if outcome_type.metric_key in result["metrics"])


def load_scores(result: Mapping[str, Any], method: str | None) -> tuple[pd.DataFrame, NDArray[np.float64], Outcome]:
    """Return the predictions and the scores of ``method`` (default: the primary method), and the outcome."""
    methods = result["metrics"].index
    table = result["predictions"]
    name = find_label(result["headline"] if method is None else method, methods, "methods")
    rows = table[table["method"] == name]
    values = (rows["truth"].cat.codes if len(result["classes"]) else rows["truth"]).to_numpy()
    if "event" in rows:
        values = encode_signed_ranks(values, rows["event"].to_numpy())
    subject = rows["subject"].cat.codes.to_numpy(np.intp)
    batch = rows["batch"].cat.codes.to_numpy(np.intp) if "batch" in rows else np.zeros_like(subject)
    outcome = get_outcome_type(result).from_values(values, subject, batch)
    return rows, result["scores"][methods.get_loc(name)], outcome
