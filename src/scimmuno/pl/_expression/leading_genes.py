from collections.abc import Iterable, Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure

from scimmuno._core.expression.gene_sets import standardize_genes
from scimmuno._core.expression.state import compute_log2_expression
from scimmuno._data.accessors import Data, select_labels, to_list
from scimmuno._data.features import resolve_features
from scimmuno._data.groups import resolve_groups
from scimmuno._data.symbols import name_by_symbol, replace_gene_ids
from scimmuno._design.cohort import Cohort, get_sample_column, resolve_cohort
from scimmuno._design.contrast import sort_reference_first
from scimmuno._docs import inject_docs
from scimmuno._errors import InvalidInputError
from scimmuno._results.storage import load_result
from scimmuno._validation import check_number
from scimmuno.pl._common.heatmap import draw_colorbar, draw_heatmap, label_grid
from scimmuno.pl._common.samples import get_sample_colors
from scimmuno.pl._common.style import MAX_TICK_LABELS, draw_legend, escape_text, estimate_label_width

from .result_rows import select_tested_groups

_MAX_Z_SCORE = 2.5


@inject_docs
def leading_genes(
    adata: Data,
    *,
    group: str | None = None,
    gene_set: str | None = None,
    features: str | Iterable[str] | None = None,
    n_features: int = 25,
    key: str | None = None,
) -> Figure:
    """Draw a heatmap of the leading genes in one cell type, with a column for each patient's sample.

    The values are z-scores of the pseudobulk profiles, without any adjustment. Samples are sorted by the design.

    Parameters
    ----------
    adata
        An AnnData or MuData with a result of :func:`scimmuno.tl.differential_state`, or with ``gene_set`` of
        :func:`scimmuno.tl.differential_pathways`.
    group
        The cell type. Default: the one with the most significant result.
    gene_set
        A tested gene set, whose leading genes are plotted.
    features, n_features
        Without ``gene_set``, the features to plot. Default: the ``n_features`` most significant.
    key
        The ``key_added`` of that tool.
    """
    check_number("n_features", n_features, 1, integer=True)
    tool = "differential_state" if gene_set is None else "differential_pathways"
    result = load_result(adata, key or tool, tool)
    table = result["table"]
    if gene_set is not None:
        table = table[table["gene_set"].isin(select_labels(gene_set, table["gene_set"].unique(), "tested gene sets"))]
    table = table[table["group"].isin(select_tested_groups(result, group))]
    if table.empty:
        raise InvalidInputError(
            f"The result has no test of this {'group' if gene_set is None else 'gene set'} to plot."
        )
    group = str(table["group"].iloc[0])
    table = table[table["group"] == group]
    if gene_set is not None:
        features = table["leading_genes"].iloc[0].split(", ")
    elif features is None:
        ranked = name_by_symbol(table).drop_duplicates("feature").head(n_features)
        features = list(ranked.sort_values("effect", ascending=False, kind="stable")["feature"])
    params = result["params"]
    cohort = resolve_cohort(adata, sample_key=params["sample_key"], condition_key=params.get("condition_key"))
    profiles = _compute_profiles(adata, cohort, params, group, to_list(features))
    keys = [*params.get("formula_keys", [params.get("event_key") or params.get("condition_key")])]
    keys = [name for name in dict.fromkeys([*keys, params.get("time_key"), params.get("duration_key")]) if name]
    profiles = profiles.loc[_sort_samples(adata, cohort, keys).intersection(profiles.index, sort=False)]
    return _draw_profiles(adata, cohort, profiles, keys, ", ".join(filter(None, [gene_set, group])))


def _compute_profiles(
    data: Data, cohort: Cohort, params: Mapping[str, Any], group: str, features: list[str]
) -> pd.DataFrame:
    """Return the normalized ``features``, named or by symbol, of the samples with enough cells in ``group``."""
    codes, names = resolve_groups(data, params.get("groupby"))
    sample = np.where(codes == names.index(group), cohort.sample, -1)
    options = {name: params.get(name) for name in ("layer", "modality", "counts")}
    profiles: dict[str, pd.Series] = {}
    for block in resolve_features(data, **options, prefer_counts=True):
        sums, cell_counts = block.compute_sums(sample, len(cohort.table))
        rows = np.flatnonzero(cell_counts >= params["min_cells"])
        for labels in (block.names, block.var.index.astype(str)):
            symbols = pd.Index(replace_gene_ids(data, labels))
            is_selected = (labels.isin(features) | symbols.isin(features)) & ~symbols.isin(profiles)
            if len(rows) and is_selected.any():
                values = sums[rows][:, is_selected] / cell_counts[rows, None]
                if block.is_counts:
                    values = compute_log2_expression(np.rint(sums[rows] / block.count_unit), is_selected)[0]
                for label, symbol, column in zip(labels[is_selected], symbols[is_selected], values.T, strict=True):
                    series = pd.Series(standardize_genes(column), cohort.table.index[rows], name=symbol)
                    profiles.setdefault(label if label in features else symbol, series)
    return pd.concat([profiles[name] for name in select_labels(features, list(profiles), "features")], axis=1)


def _sort_samples(data: Data, cohort: Cohort, keys: list[str]) -> pd.Index:
    columns = []
    for key in [*keys, cohort.subject_key]:
        column = get_sample_column(data, key, cohort.sample, cohort.table.index, complete=False)
        if column.dtype.kind not in "iuf":
            order = sort_reference_first(column, cohort.reference if key == cohort.condition_key else None)
            column = column.astype(str).map({name: rank for rank, name in enumerate(order)})
        columns.append(column.to_numpy(float, na_value=np.nan))
    return cohort.table.index[np.lexsort(columns[::-1])]


def _draw_profiles(data: Data, cohort: Cohort, profiles: pd.DataFrame, keys: list[str], title: str) -> Figure:
    sample_labels = list(profiles.index) if len(profiles) <= MAX_TICK_LABELS else []
    heights = [0.2 * len(keys), 0.17 * max(profiles.shape[1], 8)]
    width = min(0.17 * len(profiles), 9) + 2.5 + estimate_label_width([*profiles.columns, *keys])
    size = (width, sum(heights) + 1.1 + estimate_label_width(sample_labels))
    figure, (top, main) = plt.subplots(2, figsize=size, height_ratios=heights, layout="constrained")
    image = draw_heatmap(main, profiles.T, profiles.columns, sample_labels, limit=_MAX_Z_SCORE, signed=True)
    draw_colorbar(image, [top, main], "z-score")
    _draw_design(top, data, cohort, profiles.index, keys)
    figure.suptitle(escape_text(title, 60), fontsize=11)
    return figure


def _draw_design(ax: Axes, data: Data, cohort: Cohort, samples: pd.Index, keys: list[str]) -> None:
    rows = []
    entries: dict[str, str] = {}
    for key in keys:
        colors, key_entries = get_sample_colors(data, cohort, key, len(entries))
        rows.append(to_rgba_array(list(colors[samples])))
        entries |= {f"{key}: {name}" if len(keys) > 1 else name: color for name, color in key_entries.items()}
    ax.imshow(np.array(rows), aspect="auto", interpolation="nearest")
    label_grid(ax, keys, [])
    draw_legend(ax, entries, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderpad=0)
