"""Evidence that values are still those which a recorded transform produced.

The record in ``uns`` outlives later changes of the values, such as a batch correction, so the values of some cells are
kept with it. ``anndata.concat`` drops that record, so each cell also has a label of its transform in ``obs``.
"""

import json
import warnings
from collections.abc import Mapping
from typing import Any
from zlib import crc32

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray

from scimmuno._core.matrices import LazyMatrix, iter_row_chunks, load_matrix, to_dense

from .conventions import TRANSFORM_LABEL_KEY
from .layers import get_layer_matrix

_PROBE_KEY = "transform_probe"
_PROBE_CELL_COUNT = 2000
_TOLERANCE = 1e-3


def encode_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state of a transform as JSON-compatible values."""
    return {
        key: {"table": value.to_dict("split")} if isinstance(value, pd.DataFrame) else np.asarray(value).tolist()
        for key, value in record.items()
    }


def decode_record(encoded: Mapping[str, Any]) -> dict[str, Any]:
    """Invert `encode_record`."""
    return {key: pd.DataFrame(**value["table"]) if isinstance(value, dict) else value for key, value in encoded.items()}


def create_label(name: str, encoded: Mapping[str, Any]) -> str:
    """Return a text that is equal for transforms ``name`` whose ``encoded`` states give the same values."""
    parameters = {key: value for key, value in encoded.items() if key != "is_forced"}
    text = json.dumps(json.loads(json.dumps(parameters), parse_int=float), sort_keys=True)
    return f"{name} {crc32(text.encode()):08x}"


def record_provenance(adata: AnnData, name: str, record: Mapping[str, Any]) -> None:
    """Label the cells with the transform that ``X`` has just had, and keep the values of evenly spaced ones."""
    label = create_label(name, encode_record(record))
    labels = pd.Categorical.from_codes(np.zeros(adata.n_obs, np.int8), pd.Index([label], object))
    with warnings.catch_warnings(action="ignore", category=pd.errors.PerformanceWarning):  # of hundreds of channels
        adata.obs[TRANSFORM_LABEL_KEY] = labels
    adata.uns.pop(_PROBE_KEY, None)
    matrix = get_layer_matrix(adata, None)
    if adata.n_obs and not isinstance(matrix, LazyMatrix):  # reading those would compute the transform
        rows = np.arange(0, adata.n_obs, -(-adata.n_obs // _PROBE_CELL_COUNT))
        adata.uns[_PROBE_KEY] = {
            "cells": adata.obs_names[rows].to_numpy(object),
            "markers": adata.var_names.to_numpy(object),
            "values": to_dense(matrix[rows]).astype(np.float32),
        }


def remove_provenance(adata: AnnData) -> None:
    """Remove what `record_provenance` stored."""
    adata.uns.pop(_PROBE_KEY, None)
    if TRANSFORM_LABEL_KEY in adata.obs:
        del adata.obs[TRANSFORM_LABEL_KEY]


def list_labels(adata: AnnData) -> set[str]:
    """Return the labels of the cells' transforms; none for cells that other software transformed."""
    return set(adata.obs[TRANSFORM_LABEL_KEY].dropna().unique()) if TRANSFORM_LABEL_KEY in adata.obs else set()


def _is_any_present(adata: AnnData, columns: NDArray[np.intp], reference_rows: NDArray[np.float32]) -> bool:
    """Return whether any of ``reference_rows`` is a row of ``X[:, columns]``."""

    def hash_rows(values: NDArray) -> NDArray[np.uint64]:
        return pd.util.hash_pandas_object(pd.DataFrame(values.astype(np.float32)), index=False).to_numpy()

    hashes = hash_rows(reference_rows[reference_rows.any(axis=1)])
    chunks = iter_row_chunks(get_layer_matrix(adata, None))
    return any(np.isin(hash_rows(to_dense(chunk)[:, columns]), hashes).any() for _, chunk in chunks)


def has_changed_values(adata: AnnData, standardization: tuple[NDArray, NDArray] | None) -> bool | None:
    """Return whether ``X`` has changed since its transform; None if no cell or marker of the probe remains.

    ``standardization`` has each marker's offset and divisor, if that step is known to have followed.
    """
    probe = adata.uns.get(_PROBE_KEY)
    if probe is None or not (markers := pd.Index(probe["markers"])).is_unique:
        return None
    cells = pd.Index(probe["cells"])
    rows = np.flatnonzero(adata.obs_names.isin(cells[~cells.duplicated(keep=False)]))
    columns = np.flatnonzero(adata.var_names.isin(markers))
    if not len(rows) or not len(columns):
        return None
    probe_rows = cells.get_indexer_for(adata.obs_names[rows])
    values = np.asarray(probe["values"])[:, markers.get_indexer(adata.var_names[columns])]
    expected = values[probe_rows]
    actual = to_dense(load_matrix(get_layer_matrix(adata, None)[rows]))[:, columns]
    if standardization is not None:
        mean, std = (parameter[columns] for parameter in standardization)
        clipped = np.clip((expected - mean) / std, np.nanmin(actual), np.nanmax(actual))
        return not np.allclose(actual, clipped, _TOLERANCE, _TOLERANCE, equal_nan=True)
    is_changed = ~np.isclose(actual, expected, _TOLERANCE, _TOLERANCE, equal_nan=True).all(axis=1)
    # Cells may have been renamed, as by resetting the index.
    return bool(is_changed.any()) and not _is_any_present(
        adata, columns, np.delete(values, probe_rows[~is_changed], axis=0)
    )
