"""Prediction for query samples from a fitted `ModelState`."""

from typing import cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scimmuno._core.prediction.features import transform_features
from scimmuno._core.prediction.methods import parse_method
from scimmuno._core.prediction.novelty import compute_novelty
from scimmuno._data.accessors import Data, get_label_codes, list_obs_keys
from scimmuno._design.cohort import get_sample_column, resolve_cohort
from scimmuno._design.covariates import encode_covariates
from scimmuno._errors import InvalidInputError, format_names
from scimmuno._pipeline.replay import replay_steps
from scimmuno._pipeline.step import FittedStep
from scimmuno._results.prediction import create_prediction_columns

from .cells import QueryOptions, transform_tube
from .schema import CellParams, ModelState
from .task import resolve_distances
from .topic_embedding import embed_new_cells
from .training_data import list_novelty_requests
from .tubes import TUBE_SEPARATOR, split_tubes


def _preprocess_query(query: Data, steps: list[FittedStep], sample_key: str | None) -> Data:
    """Return ``query`` after ``steps``, or raise an error if they remove every cell of a sample."""
    if not steps:
        return query
    cohort = resolve_cohort(query, sample_key=sample_key, samples_only=True)
    prepared = replay_steps(query, steps, cohort.sample_key)
    if prepared.n_obs < query.n_obs:
        remaining_names = get_label_codes(prepared, cohort.sample_key)[1]
        if len(empty_names := cohort.table.index.difference(remaining_names, sort=False)):
            raise InvalidInputError(
                f"No cell of {format_names(empty_names)} passes the model's gates and cell filters.",
                "Check that they were measured like the training samples, or leave them out.",
            )
    return prepared


def predict_query(
    state: ModelState,
    query: Data,
    *,
    n_jobs: int,
    sample_key: str | None = None,
    same_space: bool = False,
    same_labels: bool = False,
    distances: pd.DataFrame | None = None,
) -> tuple[pd.DataFrame, NDArray[np.float64]]:
    """Return the table of :meth:`scimmuno.models.OutcomeModel.predict_table`, and the learner's outputs."""
    params = cast(CellParams, state["params"])
    has_distances = state["distance_samples"] is not None
    method = parse_method(state["method"], has_distances=has_distances, is_survival="duration_key" in params)
    method = method.with_options(state["options"])
    if sample_key is None and state["params"]["sample_key"] in list_obs_keys(query) and "cohort" not in query.uns:
        sample_key = state["params"]["sample_key"]
    query = _preprocess_query(query, state["steps"], sample_key)
    cohort = resolve_cohort(query, sample_key=sample_key, samples_only=True)
    names = cohort.table.index
    if has_distances != (distances is not None):
        preposition = "with" if has_distances else "without"
        raise InvalidInputError(f"The model was fitted {preposition} `distances`.", f"Predict {preposition} them.")
    distance_matrix = resolve_distances(distances, names, pd.Index(state["distance_samples"] or []))
    tubes = split_tubes(query, params["tube_key"], cohort.sample, names)
    if missing := [prefix.removesuffix(TUBE_SEPARATOR) for prefix in state["tubes"] if prefix not in tubes]:
        raise InvalidInputError(f"These samples lack the tubes {format_names(missing)}.")
    topic_embedding = None
    if state["topic_model"] is not None and not same_space:
        topic_embedding = embed_new_cells(state["topic_model"], query, cohort.sample)
    columns = {
        entry["key"]: get_sample_column(query, entry["key"], cohort.sample, names) for entry in state["covariates"]
    }
    covariates = encode_covariates(state["covariates"], pd.DataFrame(columns, index=names))
    requests = method.requests + list_novelty_requests(method, has_distances=has_distances)
    options = QueryOptions(same_space, same_labels, topic_embedding)
    cells = {
        prefix: transform_tube(
            tubes[prefix], requests, params, tube_state, options, distances=distance_matrix, n_jobs=n_jobs
        )
        for prefix, tube_state in state["tubes"].items()
    }

    features = transform_features(method, state["representations"], cells, covariates)
    predictions = method.learner.predict(state["learner"], features.values)
    novelty = compute_novelty(state["novelty"], cells.values(), method.novelty_input, distance_matrix)
    table = create_prediction_columns(predictions, state["classes"]).set_axis(names.rename("sample"))
    is_novel = novelty > state["novelty"]["threshold"]
    return table.assign(novelty=novelty, unlike_training=is_novel, n_cells=cohort.n_cells), predictions.outputs
