"""Storage of results in a form that can be saved, and their retrieval while they are current."""

import json
from collections.abc import Iterable, Mapping
from typing import Any
from zlib import crc32

import numpy as np

from scimmuno._data.accessors import (
    Data,
    get_modalities,
    get_obs_column,
    list_obs_keys,
    load_tables,
    replace_contents,
    to_labels,
    to_list,
)
from scimmuno._data.fingerprints import (
    find_changed_input,
    fingerprint_column,
    fingerprint_expression,
    fingerprint_graph,
    fingerprint_representation,
)
from scimmuno._data.overwrite_guard import guard_sources
from scimmuno._data.records import (
    RECORD_KEY,
    fingerprint_cells,
    get_records,
    has_same_cells,
    list_results,
    load_fingerprints,
)
from scimmuno._errors import InvalidInputError, MissingKeyError, format_names

FORMAT_VERSION = 1

_DESIGN_KEYS = ("sample_key", "subject_key", "condition_key", "target", "batch_key", "time_key")
_SURVIVAL_KEYS = ("duration_key", "event_key")
_COLUMN_PARAMS = (
    "sample_key",
    "groupby",
    "tube_key",
    "subject_key",
    "batch_key",
    "traits",
    "total_key",
    "formula_keys",
)
_UPSTREAM_TOOLS = ("daseq", "mixtures", "maw")
"""A result that was computed from a stale result of these tools is stale too."""


def _fingerprint_inputs(
    data: Data, params: Mapping[str, Any], matrices: Iterable[tuple[str, str | None]], graph_key: str | None
) -> dict[str, Any]:
    """Return the fingerprints of the columns and the representation that ``params`` names, and of the other inputs."""
    keys = [key for name in _COLUMN_PARAMS if params.get(name) is not None for key in to_list(params[name])]
    use_rep = params.get("use_rep")
    entries: dict[str, list[Any]] = {
        "column": [fingerprint_column(data, key) for key in dict.fromkeys(keys)],
        "representation": [
            use_rep and fingerprint_representation(data, use_rep, params.get("n_pcs"), params.get("features"))
        ],
        "graph": [graph_key and fingerprint_graph(data, graph_key)],
        "matrix": [fingerprint_expression(data, key, layer) for key, layer in dict.fromkeys(matrices)],
    }
    return {kind: list(filter(None, values)) for kind, values in entries.items()}


def _compute_label_digests(data: Data, params: Mapping[str, Any]) -> list[str]:
    """Return ``"<digest> <column>"`` for each column of a comparison's design, from each sample's value.

    Unlike `fingerprint_column`, this changes when a label is renamed, which invalidates the stored effect labels.
    Format 1 defines these digests.
    """
    available_keys = list_obs_keys(data)
    outcome_keys = list(filter(None, [*map(params.get, _SURVIVAL_KEYS), *params.get("formula_keys", ())]))
    has_outcome = params.get("condition_key") or params.get("target") or outcome_keys
    if params.get("sample_key") not in available_keys or not has_outcome:
        return []

    def hash_labels(key: str) -> np.ndarray:
        labels = to_labels(get_obs_column(data, key))
        return np.array([*(crc32(name.encode()) for name in labels.categories), 0], np.uint64)[labels.codes]

    keys = dict.fromkeys([*map(params.get, _DESIGN_KEYS), *params.get("covariate_keys", ()), *outcome_keys])
    sample = hash_labels(params["sample_key"])
    return [f"{sample @ hash_labels(key):x} {key}" for key in keys if key in available_keys]


def to_storable(value: Any) -> Any:
    """Return a value in the form that it has after being saved and read back."""
    if isinstance(value, Mapping):
        return {key: to_storable(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple | range):
        numeric = len(value) and all(isinstance(item, int | float) and not isinstance(item, bool) for item in value)
        return np.array(value) if numeric else np.array([str(item) for item in value], dtype=object)
    return value


def check_writable(data: Data, *, copy: bool) -> None:
    """Raise an error if ``data`` is backed by a file in a way that cannot store a result."""
    load_tables(data)
    if data.isbacked and not hasattr(data, "to_memory") and (copy or data.is_view):
        raise InvalidInputError(
            "Results cannot be stored in a copy or a view of a backed MuData.",
            "Read it without `backed`, or use all of it.",
        )
    if data.isbacked and data.is_view and not copy:
        raise InvalidInputError(
            "Results cannot be stored in a view of a file.", "Pass `copy=True`, or call `.to_memory()`."
        )


def get_writable_data(data: Data, *, copy: bool) -> Data:
    """Return the object to write to: a copy, or ``data`` itself, detached if it is a view."""
    check_writable(data, copy=copy)
    for adata in get_modalities(data).values() or [data]:
        guard_sources(adata)
    if copy:
        return data.to_memory(copy=True) if data.isbacked else data.copy()
    if data.is_view:
        replace_contents(data, data.copy())
    return data


def _remove_result(data: Data, key: str) -> None:
    """Remove the result under ``key``, and every result that was computed from it."""
    record = get_records(data).get(key)
    if record is None:
        return
    del data.uns[key]
    for column in record["obs"]:
        data.uns.pop(f"{column}_colors", None)
        if column in data.obs.columns:
            del data.obs[column]
    for name in record["obsm"]:
        data.obsm.pop(name, None)
    for other_key, other_record in get_records(data).items():
        if {key, *record["obs"], *record["obsm"]} & set(other_record["inputs"]):
            _remove_result(data, other_key)


def store_result(
    data: Data,
    key: str,
    tool: str,
    uns: Mapping[str, Any],
    *,
    obs: Mapping[str, Any] | None = None,
    obsm: Mapping[str, Any] | None = None,
    inputs: Iterable[str | None] = (),
    matrices: Iterable[tuple[str, str | None]] = (),
    graph_key: str | None = None,
    used_params: Mapping[str, Any] | None = None,
    extra_fingerprints: Mapping[str, Any] | None = None,
) -> None:
    """Replace the result under ``key``.

    Parameters
    ----------
    data, key, tool
        Where to write, and the name of the function that computed the result.
    uns, obs, obsm
        What to write. The columns and the representation that ``uns["params"]`` names are fingerprinted.
    inputs
        The results, columns and representations whose replacement by a tool removes this result.
    matrices, graph_key
        The `Features.source` of each expression matrix that was read, and the key in ``obsp`` of a graph.
    used_params
        Overrides of ``uns["params"]`` for the fingerprints; None leaves an input unchecked.
    extra_fingerprints
        Further lists of fingerprints to record, which `load_fingerprints` returns.
    """
    obs = obs or {}
    obsm = obsm or {}
    fingerprints = _fingerprint_inputs(data, {**uns.get("params", {}), **(used_params or {})}, matrices, graph_key)
    _remove_result(data, key)
    for column, values in obs.items():
        data.obs[column] = values
    for name, values in obsm.items():
        data.obsm[name] = values
    record = {
        "tool": tool,
        "format": FORMAT_VERSION,
        "cells": fingerprint_cells(data),
        "labels": _compute_label_digests(data, to_storable(uns.get("params", {}))) or None,
        # As nested groups, these would be hundreds of small files in Zarr.
        "fingerprints": json.dumps(fingerprints | dict(extra_fingerprints or {}), default=np.ndarray.tolist),
        "obs": list(obs),
        "obsm": list(obsm),
        "inputs": [name for name in inputs if name is not None],
    }
    data.uns[key] = to_storable({**uns, RECORD_KEY: record})


def check_key(data: Data, key: str, tool: str) -> None:
    """Raise an error if ``key`` cannot be saved, or if ``uns[key]`` is not a result of ``tool``."""
    if not isinstance(key, str) or not key or "/" in key:
        raise InvalidInputError(f"`key_added` must be a name without '/', not {key!r}.")
    if key in data.uns and get_records(data).get(key, {}).get("tool") != tool:
        raise InvalidInputError(
            f"`uns[{key!r}]` holds something other than a result of `tl.{tool}`.", "Choose another `key_added`."
        )


def check_slots(data: Data, key: str, *, obs: Iterable[str] = (), obsm: Iterable[str] = ()) -> None:
    """Raise an error if a column or an array exists that the earlier result under ``key`` did not write."""
    record = get_records(data).get(key, {})
    for slot, names in (("obs", obs), ("obsm", obsm)):
        if existing_names := [
            name for name in names if name in getattr(data, slot) and name not in list(record.get(slot, ()))
        ]:
            raise InvalidInputError(
                f"`{slot}` already has {existing_names[0]!r}, which this would replace.",
                "Rename it, or choose another name.",
            )


def _find_stale_reason(data: Data, key: str) -> str | None:
    """Return what has changed since the result under ``key`` was computed, or None."""
    records = get_records(data)
    record = records[key]
    if not has_same_cells(data, key):
        return "cells were removed, added or renamed"
    recorded = {column: digest for digest, _, column in (entry.partition(" ") for entry in record.get("labels", ()))}
    for digest, _, column in (
        entry.partition(" ") for entry in _compute_label_digests(data, data.uns[key].get("params", {}))
    ):
        if recorded.get(column, digest) != digest:
            return f"column {column!r} changed"
    if changed_input := find_changed_input(data, load_fingerprints(data, key)):
        return f"{changed_input} changed"
    upstream_keys = [name for name in record["inputs"] if records.get(name, {}).get("tool") in _UPSTREAM_TOOLS]
    return next(filter(None, (_find_stale_reason(data, name) for name in upstream_keys if name != key)), None)


def is_current(data: Data, key: str) -> bool:
    """Return whether the result under ``key`` was computed on the present cells and values."""
    return _find_stale_reason(data, key) is None


def load_model_result(data: Data, key: str, tool: str) -> dict[str, Any]:
    """Return a result that is valid for any set of cells, such as trained weights."""
    record = get_records(data).get(key)
    if record is None or record["tool"] != tool:
        other_keys = list_results(data, tool)
        advice = f"There is one under {format_names(other_keys)}." if other_keys else f"Run `scimmuno.tl.{tool}` first."
        raise MissingKeyError(f"There is no result of `tl.{tool}` under {key!r}.", advice)
    if record["format"] > FORMAT_VERSION:
        raise InvalidInputError(f"The result {key!r} was written by a newer scimmuno.", "Upgrade to read it.")
    return data.uns[key]


def load_result(data: Data, key: str, tool: str) -> dict[str, Any]:
    """Return a result, or raise an error if it is absent or was computed on other cells, labels or values."""
    record = load_model_result(data, key, tool)[RECORD_KEY]
    if reason := _find_stale_reason(data, key):
        raise InvalidInputError(
            f"The result {key!r} is stale: {reason} after it was computed.", f"Run `scimmuno.tl.{tool}` again."
        )
    if missing := [name for slot in ("obs", "obsm") for name in record[slot] if name not in getattr(data, slot)]:
        raise InvalidInputError(f"The result {key!r} has lost {missing[0]!r}.", f"Run `scimmuno.tl.{tool}` again.")
    return data.uns[key]


def get_representation_arguments(result: Mapping[str, Any]) -> dict[str, Any]:
    """Return the ``use_rep`` and ``n_pcs`` that ``result`` was computed with; empty if it used only a graph."""
    return {name: result["params"][name] for name in ("use_rep", "n_pcs") if name in result["params"]}
