"""The names, samples and annotations of the cells."""

import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

import numpy as np
import pandas as pd
from anndata.utils import make_index_unique

from scimmuno._errors import InvalidInputError, format_names
from scimmuno._formats.counts.discovery import ACCESSION_PATTERN, CountFile
from scimmuno._formats.counts.table import BARCODE_PATTERN
from scimmuno._formats.paths import get_file_labels
from scimmuno._formats.sample_sheet import match_rows_to_files, match_rows_to_samples, to_natural_categories
from scimmuno._formats.tables import find_column, read_sheet
from scimmuno.io._samples.samples import broadcast_to_cells

_MIN_CELLS_PER_LIBRARY = 10


def _list_aliases(file: CountFile) -> set[str]:
    """Return the names and trailing parts of paths by which a sheet may refer to ``file``, in lower case."""
    sample_path = file.sample_path
    depth = len(sample_path.parts)
    paths = [sample_path, file.path, *file.lists, *(path for path in file.path.parents if len(path.parts) >= depth)]
    paths += [file.path.with_suffix(""), file.path.with_suffix("").with_suffix("")]
    aliases = {"/".join(path.parts[start:]) for path in paths for start in range(1, min(depth, len(path.parts)))}
    aliases.add(file.name)
    if accession := ACCESSION_PATTERN.match(sample_path.name):
        aliases |= {accession[0], sample_path.name[accession.end() + 1 :]}
    return {alias.casefold() for alias in aliases if alias}


def _create_file_finder(files: Sequence[CountFile]) -> Callable[[str], int]:
    """Return a function from a cell of a sheet to the index of the one file that it names, or -1."""
    indices = dict[str, int]()
    for index, file in enumerate(files):
        for alias in _list_aliases(file):
            indices[alias] = -1 if alias in indices else index
    indices |= {file.name.casefold(): index for index, file in enumerate(files)}
    exact_indices = {file.name: index for index, file in enumerate(files)}

    def find_file_index(value: str) -> int:
        components = PurePosixPath(value.replace("\\", "/").casefold()).parts
        suffixes = ("/".join(components[start:]) for start in range(len(components)))
        return exact_indices.get(value, next((indices[suffix] for suffix in suffixes if suffix in indices), -1))

    return find_file_index


def match_sheet_to_files(sheet: pd.DataFrame | None, files: Sequence[CountFile]) -> pd.DataFrame | None:
    """Return the sheet's row for each file; None if its rows may be samples or cells within the files."""
    if sheet is None:
        return None
    find_file_index = _create_file_finder(files)
    if len(files) == 1 and len(sheet) > 1:
        return None
    has_own_annotations = any(file.format in ("h5ad", "table") for file in files)
    if has_own_annotations and not any(
        len(set(map(find_file_index, column)) - {-1}) == len(files) == len(sheet) for _, column in sheet.items()
    ):
        return None
    return _match_rows(sheet, files)


def _match_rows(sheet: pd.DataFrame, files: Sequence[CountFile]) -> pd.DataFrame:
    labels = [file.name for file in files]
    return match_rows_to_files(sheet, [file.path for file in files], labels, _create_file_finder(files))


def _find_libraries(file: CountFile, barcodes: pd.Index) -> pd.Series | None:
    """Return each cell's library in a merged matrix, from the prefix or suffix of its barcode; None for one library."""
    if not all(map(BARCODE_PATTERN.search, barcodes)):
        return None
    affixes = pd.Series([re.sub(r"^[\W_]+|[\W_]+$", "", BARCODE_PATTERN.sub("", name)) for name in barcodes])
    if not 1 < affixes.nunique() <= len(affixes) / _MIN_CELLS_PER_LIBRARY or (affixes == "").any():
        return None
    if not affixes.str.isdecimal().all():
        shortened = affixes.str.replace(r"^1[\W_]+|[\W_]+1$", "", regex=True)  # the suffix of every barcode
        is_common = all(re.search(r"^1[\W_]|[\W_]1$", affix) for affix in affixes.unique())
        return shortened if is_common and shortened.nunique() == affixes.nunique() else affixes
    for directory in file.path.parents[:3]:
        if (path := directory / "aggregation.csv").is_file():
            table = read_sheet(path)
            column = find_column(table, ["sample id", "library id"])
            if column is not None and affixes.astype(int).between(1, len(table)).all():
                return pd.Series(table[column].to_numpy()[affixes.astype(int) - 1])
    return affixes


def _concatenate_tables(files: Sequence[CountFile], tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return the files' own annotations, under unique cell names, with dtypes that can be saved."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about the dtype of an empty column
        obs = pd.concat(tables)
    for name, column in obs.items():
        if column.dtype == object:
            is_boolean = pd.api.types.infer_dtype(column) == "boolean"
            text = column.where(column.notna(), "").astype(str)
            obs[name] = (column.astype("boolean") if is_boolean else to_natural_categories(text)).array
    if len(files) > 1 and (any(file.format in ("h5", "mtx") for file in files) or not obs.index.is_unique):
        obs.index = [f"{name}_{file.name}" for file, table in zip(files, tables, strict=True) for name in table.index]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about a suffix that is already in use
        obs.index = make_index_unique(obs.index.astype(str)).rename(None)
    return obs


def _add_columns(obs: pd.DataFrame, table: pd.DataFrame, rows: np.ndarray) -> None:
    """Add the sheet's columns. One that the files already have must agree with it, except for ``sample``."""
    for name, values in broadcast_to_cells(table, rows).items():
        if name in obs and name != "sample":
            old, new = (pd.Series(column).astype(object).to_numpy() for column in (obs[name].array, values))
            is_known = pd.notna(old) & pd.notna(new)
            if ((old[is_known] != new[is_known]) & (old[is_known].astype(str) != new[is_known].astype(str))).any():
                raise InvalidInputError(
                    f"The files and the sample sheet have different values of {name!r}.", "Rename it in the sheet."
                )
        obs[name] = values


def _attach_inner_sheet(obs: pd.DataFrame, sheet: pd.DataFrame, files: Sequence[CountFile]) -> None:
    """Add a sheet that has a row for each cell, or for each value of ``sample``."""
    if len(sheet) >= len(obs) and any(obs.index.isin(column).all() for _, column in sheet.items()):
        _add_columns(obs, match_rows_to_samples(sheet, list(obs.index), None, extra_rows=True), np.arange(len(obs)))
        return
    samples = obs["sample"].cat.categories
    if set(samples) <= {file.name for file in files}:
        _match_rows(sheet, files)  # raises the error that lists what does not match
    table = match_rows_to_samples(sheet, list(samples), None, extra_rows=False)
    _add_columns(obs, table, obs["sample"].cat.codes.to_numpy())


def create_obs(
    files: Sequence[CountFile],
    tables: Sequence[pd.DataFrame],
    sheet: pd.DataFrame | None,
    file_table: pd.DataFrame | None,
) -> pd.DataFrame:
    """Return ``obs`` from each file's table of cells. ``file_table`` is the result of `match_sheet_to_files`."""
    obs = _concatenate_tables(files, tables)
    if not len(obs):
        raise InvalidInputError(f"There is no cell in {format_names(file.name for file in files)}.")
    rows = np.repeat(np.arange(len(files)), list(map(len, tables)))
    labels = {"sample": [file.name for file in files], "file": get_file_labels([file.path for file in files])}
    defaults = broadcast_to_cells(
        pd.DataFrame({k: to_natural_categories(pd.Series(v)) for k, v in labels.items()}), rows
    )
    samples = None
    if "sample" in obs and obs["sample"].notna().all() and (len(files) == 1 or obs["sample"].nunique() > 1):
        samples = obs["sample"].astype(str)
    elif len(files) == 1 and file_table is None:
        samples = _find_libraries(files[0], tables[0].index)
    obs["sample"] = defaults["sample"] if samples is None else to_natural_categories(samples).array
    obs["file"] = defaults["file"]
    if file_table is not None:
        is_pooled = samples is not None and obs.groupby(rows)["sample"].nunique().max() > 1
        _add_columns(obs, file_table.drop(columns=["file", *["sample"] * is_pooled], errors="ignore"), rows)
    elif sheet is not None:
        _attach_inner_sheet(obs, sheet, files)
    obs["sample"] = obs["sample"].cat.remove_unused_categories()
    return obs[["sample", *obs.columns.drop("sample")]]
