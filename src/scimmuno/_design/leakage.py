"""Detection of label leakage: cell labels and representations that were derived from conditions or survival.

Labels are recognized by the cells that they select, so their names do not matter, and neither does ``uns``. A region
can also coincide with a well-separated cell type, so DA-seq records which label columns existed before it ran.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scimmuno._core.matrices import to_dense, to_readable
from scimmuno._data.accessors import Data, get_obs_column, list_obs_keys, split_key, to_labels
from scimmuno._data.fingerprints import fingerprint_column, has_same_partition
from scimmuno._data.records import find_source_result, get_records, has_same_cells, list_results, load_fingerprints
from scimmuno._errors import InvalidInputError

_MAX_CELLS = 50_000
_MAX_LABELS = 500
_MIN_CELLS = 10
"""An exact match of fewer cells than this, on either side of a boundary, can be chance."""
_LABELS = ("call", "region", "group", "contrast")
_STATISTICS = ("measure", "qvalue", "pvalue", "log2fc", "t")
_CLUSTERING_TOOLS = ("parc", "hmmvb", "flowpeaks", "flowgrid", "leiden_resolution", "spade", "maw_integrate")

Codes = NDArray[np.intp]
"""A partition of the cells, as codes from 0."""


def _get_codes(column: pd.Series) -> Codes:
    return pd.factorize(column, use_na_sentinel=False)[0]


def _count_pairs(first: Codes, second: Codes) -> NDArray[np.intp]:
    shape = (first.max() + 1, second.max() + 1)
    return np.bincount(first * shape[1] + second, minlength=shape[0] * shape[1]).reshape(shape)


def _is_refinement(first: Codes, second: Codes) -> bool:
    """Return whether cells with the same code in ``first`` always have the same code in ``second``."""
    return bool((np.count_nonzero(_count_pairs(first, second), axis=1) <= 1).all())


def _shares_boundary(labels: Codes, result: Codes) -> bool:
    """Return whether a set of one partition is exactly a union of sets of the other."""
    table = _count_pairs(labels, result)
    for counts in (table, table.T):
        is_pure = np.count_nonzero(counts, axis=0) == 1
        sizes = counts.sum(axis=1)
        is_union = counts[:, is_pure].sum(axis=1) == sizes
        if (is_union & (sizes >= _MIN_CELLS) & (sizes <= len(labels) - _MIN_CELLS)).any():
            return True
    return False


def _is_relabeling(labels: Codes, original: Codes, result: Codes) -> bool:
    """Return whether ``labels`` are a function of ``original`` and ``result`` together, but not of ``original``."""
    changed_count = len(labels) - _count_pairs(original, labels).max(axis=1).sum()
    pair_codes = pd.factorize(original * (result.max() + 1) + result)[0]
    return bool(changed_count >= _MIN_CELLS) and _is_refinement(pair_codes, labels)


def _is_interval(labels: Codes, statistic: NDArray[np.float64]) -> bool:
    """Return whether a label holds exactly the cells between two values of ``statistic``."""
    is_tested = ~np.isnan(statistic)
    ranges = pd.Series(statistic[is_tested]).groupby(labels[is_tested]).agg(["min", "max", "size"])
    ordered = np.sort(statistic[is_tested])
    counts = np.searchsorted(ordered, ranges["max"], "right") - np.searchsorted(ordered, ranges["min"])
    return bool(((counts == ranges["size"]) & ranges["size"].between(_MIN_CELLS, len(ordered) - _MIN_CELLS)).any())


def _list_label_columns(data: Data, rows: slice, excluded_columns: list[str]) -> list[str]:
    """Return the columns, also of the modalities, that could be cell types."""
    columns = {key: data.obs[key] for key in data.obs.columns if key not in excluded_columns}
    for name, adata in getattr(data, "mod", {}).items():
        columns |= {f"{name}:{key}": adata.obs[key] for key in adata.obs.columns}
    return [
        key
        for key, column in columns.items()
        if column.dtype.kind != "f" and 1 < column.iloc[rows].nunique() <= _MAX_LABELS
    ]


@dataclass(frozen=True)
class _LeakageAudit:
    """Checks of columns and representations against the results of DA-seq, on evenly spaced cells."""

    data: Data
    rows: slice
    keys: list[str]
    """The prefixes of DA-seq's columns."""
    label_columns: list[str]
    """The columns that could be cell types, apart from DA-seq's own."""

    @classmethod
    def from_data(cls, data: Data) -> "_LeakageAudit":
        """Find the results that compared conditions, also those that lost their ``uns``, as in ``anndata.concat``."""
        columns = set(map(str, data.obs.columns))
        prefixes = {name.rpartition("_")[0] for name in columns}
        keys = {key for key in prefixes if {f"{key}_measure", f"{key}_call"} <= columns} | {"daseq"}
        keys |= set(recorded_keys := list_results(data, "daseq"))
        keys -= {key for key in recorded_keys if "marker" in data.uns[key]["params"]}
        rows = slice(None, None, max(1, data.n_obs // _MAX_CELLS))
        daseq_columns = [f"{key}_{suffix}" for key in keys for suffix in (*_LABELS, "sample", *_STATISTICS)]
        return cls(data, rows, sorted(keys), _list_label_columns(data, rows, daseq_columns))

    def list_columns(self, *suffixes: str) -> list[str]:
        return [name for key in self.keys for suffix in suffixes if (name := f"{key}_{suffix}") in self.data.obs]

    def read_codes(self, key: str) -> Codes:
        return _get_codes(get_obs_column(self.data, key).iloc[self.rows])

    def list_records(self, name: str) -> list[tuple[str, Mapping[str, Any]]]:
        return [(key, entry) for key in self.keys for entry in load_fingerprints(self.data, key).get(name, ())]

    def is_recorded(self, column: str, name: str) -> bool:
        """Return whether DA-seq listed this partition under ``name``; after subsetting, a column with these labels."""
        entries = self.list_records(name)
        current = fingerprint_column(self.data, column) if entries else {}
        return any(
            has_same_partition(entry, current)
            if has_same_cells(self.data, key)
            else entry["key"] == column and set(current["labels"]) <= set(entry["labels"])
            for key, entry in entries
        )

    def is_independent(self, column: str) -> bool:
        """Return whether a column predates DA-seq, or was written by a clustering."""
        result = self.data.uns.get(column)
        is_scanpy_clustering = isinstance(result, Mapping) and "resolution" in result.get("params", {})
        if find_source_result(self.data, column, "gate"):
            return True
        mixtures_key = find_source_result(self.data, column, "mixtures")
        has_own_components = mixtures_key is not None and "groupby" not in self.data.uns[mixtures_key]["params"]
        is_clustering = (
            is_scanpy_clustering
            or has_own_components
            or any(find_source_result(self.data, column, tool) for tool in _CLUSTERING_TOOLS)
        )
        # A clustering numbers its labels. Other labels were edited afterward, or restricted to a group.
        is_numbered = to_labels(get_obs_column(self.data, column)).categories.str.isdigit().all()
        return (is_clustering and is_numbered) or self.is_recorded(column, "independent_labels")

    def follows_results(self, column: str) -> bool:
        """Return whether a column reproduces a boundary that DA-seq drew, in all cells or within other labels."""
        labels = self.read_codes(column)
        statistics = [self.data.obs[name].iloc[self.rows].to_numpy(float) for name in self.list_columns(*_STATISTICS)]
        if any(_is_interval(labels, statistic) for statistic in statistics):
            return True
        originals = [self.read_codes(key) for key in self.label_columns if key != column]
        return any(
            _shares_boundary(labels, result) or any(_is_relabeling(labels, original, result) for original in originals)
            for result in map(self.read_codes, self.list_columns("call", "region", "group"))
        )

    def is_selection_derived(self) -> bool:
        """Return whether only called cells were kept, other than as whole groups of a column that predates DA-seq."""
        for key in set(self.keys) & set(get_records(self.data)):
            calls = self.data.obs.get(f"{key}_call")
            if calls is None or (calls == "none").any() or has_same_cells(self.data, key):
                continue
            entries = [entry for _, entry in self.list_records("independent_labels") if entry["key"] in self.data.obs]
            if not any(
                set(fingerprint_column(self.data, entry["key"])["digests"]) <= set(entry["digests"])
                for entry in entries
            ):
                return True
        return False

    def is_derived(self, column: str) -> bool:
        """Return whether a column of labels depends on the results of DA-seq."""
        if column in self.list_columns(*_LABELS, *_STATISTICS):
            return True
        if self.is_independent(column) or to_labels(get_obs_column(self.data, column)).categories.size > _MAX_LABELS:
            return False
        if self.is_recorded(column, "derived_labels"):
            return True
        if not self.follows_results(column):
            return False
        labels = self.read_codes(column)
        return not any(
            self.is_independent(key) and _is_refinement(self.read_codes(key), labels) for key in self.label_columns
        )

    def contains_statistics(self, use_rep: str) -> bool:
        """Return whether a dimension of a representation is a linear function of a score or statistic of DA-seq."""
        adata, _, name = split_key(self.data, use_rep)
        columns = self.list_columns(*_STATISTICS)
        if adata is not self.data or name not in adata.obsm or not columns:
            return False
        rows = slice(None, min(self.data.n_obs, _MAX_CELLS // 50))
        matrices = [adata.obsm[key] for key in (name, *(f"{key}_scores" for key in self.keys)) if key in adata.obsm]
        points, *scores = (to_dense(to_readable(getattr(matrix, "values", matrix))[rows]) for matrix in matrices)
        statistics = np.hstack([self.data.obs[columns].iloc[rows].to_numpy(float), *scores])
        is_tested = ~np.isnan(statistics).all(axis=1)
        centered = [
            np.nan_to_num(x[is_tested] - x[is_tested].sum(0) / max(is_tested.sum(), 1)) for x in (points, statistics)
        ]
        first, second = (x / np.maximum(np.linalg.norm(x, axis=0), 1e-30) for x in centered)
        return bool(is_tested.sum() >= _MIN_CELLS and np.abs(first.T @ second).max() > 1 - 1e-5)


def classify_labels(data: Data) -> dict[str, Any]:
    """Return the fingerprints of the label columns that do, and do not, depend on an earlier run of DA-seq."""
    audit = _LeakageAudit.from_data(data)
    has_results = bool(audit.list_columns("call", "region"))
    entries: dict[str, list[dict[str, Any]]] = {"independent_labels": [], "derived_labels": []}
    for column in audit.label_columns:
        name = "derived_labels" if has_results and audit.is_derived(column) else "independent_labels"
        entries[name].append(fingerprint_column(data, column))
    return entries


def check_no_label_leakage(data: Data, *, groupby: str | None = None, use_rep: str | None = None) -> None:
    """Raise an error if the cells, ``groupby`` or ``use_rep`` were derived from the results of DA-seq."""
    audit = _LeakageAudit.from_data(data)
    if use_rep is None and not audit.list_columns("call", "region", *_STATISTICS) and not list_results(data, "daseq"):
        return
    if audit.is_selection_derived():
        raise InvalidInputError(
            "These cells were selected by DA-seq's calls, which saw every subject's condition or survival, so they "
            "would tell the subjects apart even if nothing differed.",
            "Use all cells, or whole cell types.",
        )
    if (
        groupby is not None
        and (groupby in list_obs_keys(data) or split_key(data, groupby)[1])
        and audit.is_derived(groupby)
    ):
        name = groupby
        advice = (
            "Use cell types or clusters that were found without the conditions. If these were, and only coincide with "
            "DA-seq's calls, use a copy of the data without DA-seq's columns and its entry in `uns`."
        )
    elif use_rep is not None and (
        use_rep in [f"{key}_scores" for key in audit.keys]
        or find_source_result(data, use_rep, "daseq_markers")
        or use_rep in [f"{key}_markers_scores" for key in audit.keys]
        or audit.contains_statistics(use_rep)
    ):
        name = use_rep
        advice = "Use the representation that DA-seq was given."
    else:
        return
    raise InvalidInputError(
        f"{name!r} comes from DA-seq, which saw every subject's condition or survival, so it would tell the subjects "
        "apart even if nothing differed.",
        advice,
    )
