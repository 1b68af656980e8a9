"""Discovery of the count matrices under some paths, one for each sample."""

import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Literal

from natsort import natsorted

from scimmuno._core.limits import MAX_SAMPLES, check_size
from scimmuno._errors import InputWarning, InvalidInputError, MissingFileError, format_names

from ..paths import Paths, list_visible_entries
from ..text import get_file_format
from .hdf5 import has_count_matrix
from .source import select_genome
from .table import TABLE_FORMATS, is_count_table

CountFormat = Literal["h5", "mtx", "h5ad", "table"]

ACCESSION_PATTERN = re.compile(r"GS[ME]\d+", re.I)

_MAX_DEPTH = 8
_MAX_DIRECTORIES = 100_000
_EXCLUSIVE_DIRECTORIES = ("per_sample_outs", "outs", "Gene", "GeneFull")
"""If a directory has one of these, its other subdirectories hold intermediate files or the pool of all samples."""
_SKIPPED_DIRECTORY = re.compile(r"SC_\w+_CS|vdj_\w+|__MACOSX|.*\.zarr")
_STANDARD_WORD = (
    r"(sample_)?((un)?filtered|raw)|features?|genes?(full)?|peak|probe|bc|matrix|matrices|mtx|h5|mex|(umi)?counts?|umis?"
    r"|per_sample_outs|outs?|output|(?<![^_.])multi|solo|cellbender|dge|expression|sparse"
)
_STANDARD_SUFFIX = re.compile(rf"((^|[ _.-]+)({_STANDARD_WORD}))*[ _.-]*$", re.I)
_EXTENSION = re.compile(r"(\.(h5ad|h5|hdf5|mtx|csv|tsv|txt|tab|bed|xls[xmb]?|ods))*(\.gz)?$", re.I)
_OTHER_FORMATS = (*TABLE_FORMATS, ".tif", ".tiff", ".png")
_LIST_FORMATS = (".tsv", ".txt", ".csv", ".bed")
_ROLE_WORDS = {
    "matrix": re.compile(r"matrix|counts?", re.I),
    "barcodes": re.compile(r"barcodes?|cell[_.]?(names|ids)|cells|colnames", re.I),
    "features": re.compile(r"features?|gene[_.]?(names|ids)|genes?|peaks|rownames", re.I),
}


@dataclass(frozen=True)
class CountFile:
    """A count matrix on disk."""

    path: Path
    format: CountFormat
    lists: tuple[Path, ...] = ()
    """The barcodes and the features of a Matrix Market file."""
    name: str = ""
    """The name of the sample, unique in the cohort."""

    @property
    def genome(self) -> str | None:
        """The name of the directory, if it is one of those that Cell Ranger 2 writes for each genome."""
        is_nested = self.format == "mtx" and "gene_bc_matrices" in self.path.parent.parent.name
        return self.path.parent.name if is_nested else None

    @property
    def sample_path(self) -> Path:
        """The path without the standard names that Cell Ranger gives to every sample's directories and files."""
        path = self.path.with_name(_EXTENSION.sub("", self.path.name) or "matrix")
        while path.name and not _STANDARD_SUFFIX.sub("", path.name):
            path = path.parent.parent if self.genome and path.parent == self.path.parent else path.parent
        return path.with_name(_STANDARD_SUFFIX.sub("", path.name)) if path.name else path

    @property
    def rank(self) -> tuple[int, bool, int]:
        """The order of preference among the files of one sample: filtered before raw, and then the fastest format."""
        standard_names = self.path.as_posix()[len(self.sample_path.as_posix()) :].lower()
        is_raw = bool(re.search("raw|unfiltered", standard_names))
        stage = 2 if is_raw else int("filtered" not in standard_names)
        return stage, "cellbender" in standard_names, ["h5", "mtx", "h5ad", "table"].index(self.format)


def _remove_role(path: Path, role: str) -> str | None:
    """Return the file name without its extension and the last word that names ``role``; None if it has none."""
    stem = _EXTENSION.sub("", path.name)
    matches = list(_ROLE_WORDS[role].finditer(stem))
    if not matches and role != "matrix":
        return None
    remainder = stem[: matches[-1].start()] + stem[matches[-1].end() :] if matches else stem
    return re.sub(r"[ _.-]+", "_", remainder).strip("_").casefold()


def _index_lists(files: Sequence[Path], role: str) -> dict[str, Path]:
    """Return the lists of barcodes or features among ``files``, by the remainder of their names."""
    lists = natsorted((path for path in files if get_file_format(path) in _LIST_FORMATS), key=lambda path: path.name)
    lists.sort(key=lambda path: _LIST_FORMATS.index(get_file_format(path)), reverse=True)
    return {key: path for path in lists if (key := _remove_role(path, role)) is not None}


def _find_triplets(matrices: Sequence[Path], files: Sequence[Path]) -> Iterator[CountFile]:
    """Yield each of ``matrices`` with its lists. Several matrices may share one list of features."""
    indices = {role: _index_lists(files, role) for role in ("barcodes", "features")}
    for matrix in matrices:
        key = _remove_role(matrix, "matrix") or ""
        keys = [key, _EXTENSION.sub("", matrix.name).casefold(), _STANDARD_SUFFIX.sub("", key)]
        lists = []
        for role, index in indices.items():
            matches = [index[key] for key in keys if key in index]
            matches += [path for name, path in index.items() if _STANDARD_SUFFIX.sub("", name) == keys[-1]]
            if not matches and role == "features":
                shared = [path for name, path in index.items() if name not in indices["barcodes"]]
                matches = shared if len(shared) == 1 else []
            if not matches:
                raise InvalidInputError(
                    f"{matrix} has no list of {role} beside it.",
                    f"Add its {role}.tsv or {role}.tsv.gz, with the same prefix as the matrix.",
                )
            lists.append(matches[0])
        yield CountFile(matrix, "mtx", tuple(lists))


def _walk_directory(root: Path) -> Iterator[list[Path]]:
    """Yield the visible files of ``root`` and of each subdirectory that may have a sample, shallowest first."""
    queue = [(root, 0)]
    visited = set()
    for directory, depth in queue:
        check_size(str(root), len(queue), "subdirectories", _MAX_DIRECTORIES, "Pass the directory of the samples.")
        if depth > _MAX_DEPTH or directory.resolve() in visited:
            continue
        visited.add(directory.resolve())
        entries = list_visible_entries(directory)
        children = [entry for entry in entries if entry.is_dir() and not _SKIPPED_DIRECTORY.fullmatch(entry.name)]
        exclusive = [directory / name for name in _EXCLUSIVE_DIRECTORIES if directory / name in children]
        if directory.name == "outs" and not any(re.search("matri|count|per_sample", entry.name) for entry in entries):
            cause = f"{directory} has no count matrix, so {directory.parent.name!r} was left out."
            warnings.warn(InputWarning(cause, "Check that Cell Ranger finished."), stacklevel=2)
        queue += [(child, depth + 1) for child in exclusive[:1] or children]
        if directory / "per_sample_outs" not in children:
            yield [entry for entry in entries if entry.is_file()]


def _find_matrices(files: Sequence[Path]) -> list[CountFile]:
    """Return the HDF5 and Matrix Market matrices among the files of one directory."""
    files = [path for path in files if not re.search(r"_tf_bc_|UniqueAndMult", path.as_posix())]
    matrices = list(_find_triplets([path for path in files if get_file_format(path) == ".mtx"], files))
    matrices += [
        CountFile(path, "h5") for path in files if get_file_format(path) in (".h5", ".hdf5") and has_count_matrix(path)
    ]
    used_lists = {path.name.removesuffix(".gz") for matrix in matrices for path in matrix.lists}
    hdf5_samples = {matrix.sample_path for matrix in matrices}
    for path in files:
        if (name := path.name.removesuffix(".gz")).endswith("barcodes.tsv") and name not in used_lists:
            expected = CountFile(path.with_name(name.removesuffix("barcodes.tsv") + "matrix.mtx"), "mtx")
            if expected.sample_path not in hdf5_samples:
                raise InvalidInputError(f"{path} has no {expected.path.name} beside it.", "Add it, gzipped or not.")
    return matrices


def _find_other_files(files: Sequence[Path], excluded: Collection[Path]) -> list[CountFile]:
    """Return the .h5ad files and count tables among the files of one directory."""
    return [
        CountFile(path, "h5ad" if get_file_format(path) == ".h5ad" else "table")
        for path in files
        if path.resolve() not in excluded
        and (get_file_format(path) == ".h5ad" or (get_file_format(path) in TABLE_FORMATS and is_count_table(path)))
    ]


def _warn_of_skipped_files(paths: Sequence[Path], reason: str) -> None:
    if paths:
        cause = f"{format_names(path.name for path in paths)} was not read, since {reason}."
        warnings.warn(InputWarning(cause, "To read it, pass a list of files to `io.read_counts`."), stacklevel=2)


def _search_directory(root: Path, excluded: Collection[Path]) -> list[CountFile]:
    """Return Cell Ranger's outputs at any depth; without any, the shallowest .h5ad files or count tables."""
    directories = [files for files in _walk_directory(root) if files]
    if matrices := [matrix for files in directories for matrix in _find_matrices(files)]:
        if directories[0][0].parent == root:
            lists = {path.resolve() for matrix in matrices for path in matrix.lists}
            others = _find_other_files(directories[0], {*excluded, *lists})
            _warn_of_skipped_files([file.path for file in others], f"{root} has Cell Ranger outputs")
        samples = {matrix.sample_path for matrix in matrices}
        nested = [
            matrix
            for matrix in matrices
            if any(
                parent in samples and (root in parent.parents or parent / "outs" in matrix.path.parents)
                for parent in matrix.sample_path.parents
            )
        ]
        _warn_of_skipped_files([matrix.path for matrix in nested], "it is in the directory of another sample")
        return [matrix for matrix in matrices if matrix not in nested]
    for depth in sorted({len(files[0].parts) for files in directories}):
        files = [path for files in directories if len(files[0].parts) == depth for path in files]
        if count_files := _find_other_files(files, excluded):
            if all(file.format == "table" for file in count_files):
                used = {*excluded, *(file.path.resolve() for file in count_files)}
                tables = [path for path in files if get_file_format(path) in TABLE_FORMATS]
                _warn_of_skipped_files([p for p in tables if p.resolve() not in used], "it is not a table of counts")
            return count_files
    return []


def _describe_file(path: Path) -> CountFile:
    """Return the matrix of a file that the user named."""
    file_format = get_file_format(path)
    if file_format == ".mtx":
        return next(_find_triplets([path], [entry for entry in list_visible_entries(path.parent) if entry.is_file()]))
    if file_format in (".h5", ".hdf5", ".h5ad"):
        if path.suffix.lower() == ".gz":
            raise InvalidInputError(f"{path} is a compressed HDF5 file.", "Unpack it with `gunzip` first.")
        return CountFile(path, "h5ad" if file_format == ".h5ad" else "h5")
    if file_format not in TABLE_FORMATS:
        raise InvalidInputError(
            f"{path} is not a Matrix Market file, an .h5 or .h5ad file, or a table.",
            "Unpack an archive first; convert an R or Loom object to .h5ad.",
        )
    return CountFile(path, "table")


def _select_preferred(candidates: Sequence[CountFile], genome: str | None) -> CountFile:
    """Return the one of a sample's matrices that is read."""
    best_rank = min(file.rank for file in candidates)
    best = [file for file in candidates if file.rank == best_rank]
    if genomes := [file.genome for file in best if file.genome]:
        genome = select_genome(list(dict.fromkeys(genomes)), genome, best[0].path.parent.parent)
        best = [file for file in best if file.genome in (genome, None)]
    if len({file.path.as_posix().removesuffix(".gz") for file in best}) > 1:
        raise InvalidInputError(
            f"The sample {best[0].sample_path.name!r} has several matrices: {format_names(f.path for f in best)}.",
            "Keep one of them, or pass a list of files to `io.read_counts`.",
        )
    corrected = [file.path for file in candidates if file.rank[:2] == (best_rank[0], True) and not best_rank[1]]
    _warn_of_skipped_files(corrected, "the sample also has Cell Ranger's matrix")
    return best[0]


def _name_samples(files: Sequence[CountFile]) -> list[CountFile]:
    """Return ``files`` with names that have as many parent directories as are needed to make them unique."""
    components = [[name for name in file.sample_path.parts[1:] if _STANDARD_SUFFIX.sub("", name)] for file in files]
    if len(set(map(tuple, components))) < len(files):
        components = [list(file.path.parts[1:]) for file in files]
    for count in range(1, max(map(len, components)) + 2):
        names = ["/".join(directory_names[-count:]) or "sample" for directory_names in components]
        if len(set(names)) == len(names):
            break
    return [replace(file, name=name) for file, name in zip(files, names, strict=True)]


def has_counts(path: Path, excluded: Collection[Path] = ()) -> bool:
    """Return whether ``path`` is or has count matrices. A majority of other tables or images means that it has not."""
    if not path.is_dir():
        file_format = get_file_format(path)
        return file_format in (".mtx", ".h5", ".hdf5") or (file_format in TABLE_FORMATS and is_count_table(path))
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        files = _search_directory(path.absolute(), excluded)
    if not files or files[0].format in ("h5", "mtx"):
        return bool(files)
    others = {entry.resolve() for entry in list_visible_entries(path) if get_file_format(entry) in _OTHER_FORMATS}
    return len(others - {*excluded, *(file.path.resolve() for file in files)}) < len(files) + (
        files[0].format == "table"
    )


def find_count_files(paths: Paths, genome: str | None, excluded: Collection[Path]) -> list[CountFile]:
    """Return one matrix for each sample in ``paths``. The resolved paths in ``excluded`` are not searched."""
    files = []
    for entry in [paths] if isinstance(paths, str | PathLike) else paths:
        path = Path(entry).expanduser().absolute()
        path = path.resolve() if ".." in path.parts else path
        if path.is_file():
            files.append(_describe_file(path))
            continue
        if not path.is_dir():
            raise MissingFileError(f"There is no file or directory {path}.")
        samples = dict[Path, list[CountFile]]()
        for file in _search_directory(path, excluded):
            samples.setdefault(file.sample_path, []).append(file)
        if not samples:
            raise InvalidInputError(
                f"{path} holds no Cell Ranger output, .h5ad file or table of counts. It has "
                f"{format_names(child.name for child in list_visible_entries(path))}.",
                "Unpack any archives first.",
            )
        files += [_select_preferred(samples[key], genome) for key in natsorted(samples, key=lambda key: key.parts)]
    if not files:
        raise InvalidInputError("No count matrices were given.")
    check_size("The input", len(files), "count matrices", MAX_SAMPLES, "Pass the files of one cohort.")
    if len({file.path.resolve() for file in files}) < len(files):
        raise InvalidInputError("A file is given twice, so its cells would count twice.")
    return _name_samples(files)
