from collections.abc import Iterable

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scimmuno._core.aggregate import count_code_pairs
from scimmuno._data.accessors import Data, get_obs_column, list_obs_keys, select_labels
from scimmuno._data.groups import resolve_groups
from scimmuno._design.cohort import resolve_cohort
from scimmuno._docs import inject_docs
from scimmuno._errors import InvalidInputError
from scimmuno._results.storage import load_result
from scimmuno.pl._common.samples import get_sample_groups
from scimmuno.pl._common.style import create_panels, escape_text, format_pvalue

from .daseq_colors import get_call_colors
from .population_results import get_axis_keys, get_condition_colors
from .sample_panels import MAX_PANELS, draw_comparison, draw_proportions

_MAX_WIDENED_LEVELS = 6


@inject_docs
def shares(
    adata: Data,
    *,
    groupby: str,
    groups: str | Iterable[str] | None = None,
    condition_key: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Plot each sample's cell type proportions by condition.

    A point is a sample and a bar a median. Lines connect a subject's means across conditions. The proportions are not
    adjusted for batches; :func:`scimmuno.tl.biomarkers` with ``method="mixed"`` tests them under the design.

    Parameters
    ----------
    {adata}
    groupby
        A column of cell types, clusters or gates. Cells without a value still count toward their sample's total.
    groups
        The values of ``groupby`` to plot, one panel each. Default: all, up to 40.
    condition_key
        An override of the design's condition. A continuous one is split at its median.
    ax
        The axes to draw on, if there is a single group.
    """
    cohort = resolve_cohort(adata, condition_key=condition_key)
    group, all_names = resolve_groups(adata, groupby)
    condition, colors = get_sample_groups(adata, cohort, cohort.condition_key)
    names = select_labels(groups, all_names, groupby)
    if groups is None and len(names) > MAX_PANELS:
        raise InvalidInputError(
            f"`groupby={groupby!r}` has {len(names):,} values, and the limit is {MAX_PANELS}.", "Select with `groups`."
        )
    counts = count_code_pairs(cohort.sample[group >= 0], group[group >= 0], (len(cohort.table), len(all_names)))
    size = (max(2.1, 1 + 0.45 * len(colors)), 2.8)
    figure, axes = create_panels(len(names), size, ax=ax, empty="No cell has a label.", max_columns=6)
    for name, panel in zip(names, axes, strict=True):
        percent = 100 * counts[:, all_names.index(name)] / cohort.n_cells
        draw_proportions(
            panel,
            pd.Series(condition),
            cohort.table[cohort.subject_key],
            percent,
            [colors[label] for label in condition],
        )
        panel.set_title(escape_text(name, 22), fontsize=10)
    return figure


def _format_majority_label(data: Data, groupby: str | None, cell_mask: pd.Series) -> str:
    """Return the current label of most of the cells in parentheses, or nothing if no label has a majority."""
    if groupby is None or groupby not in list_obs_keys(data):
        return ""
    counts = get_obs_column(data, groupby)[cell_mask.to_numpy()].value_counts()
    return f" ({counts.idxmax()})" if counts.max() > cell_mask.sum() / 2 else ""


@inject_docs
def daseq_shares(
    adata: Data, *, regions: str | Iterable[str] | None = None, key: str = "daseq", ax: Axes | None = None
) -> Figure:
    """Plot each sample's proportion of cells in each DA region, by group.

    A point is a sample and a bar a median. Lines connect a subject's means across groups or time points.

    Parameters
    ----------
    adata
        An AnnData or MuData with a result of :func:`scimmuno.tl.daseq`.
    regions
        The regions to plot, one panel each. Default: all.
    {key}
    ax
        The axes to draw on, if there is a single region.
    """
    result = load_result(adata, key, "daseq")
    table = result["regions"]
    samples = result["samples"]
    colors = get_condition_colors(adata, result)
    if len(colors) == 2:
        colors = [get_call_colors(adata, key)[call] for call in ("down", "up")]
    level_count = samples["time" if "time" in samples else "condition"].nunique()
    width = max(2.4, 1 + 0.6 * level_count) if level_count <= _MAX_WIDENED_LEVELS else 2.8
    names = select_labels(regions, table.index, f"{key}_region")
    figure, axes = create_panels(len(names), (width, 3.1), ax=ax, empty="No regions", max_columns=5)
    counts = result["region_counts"][:, table.index.get_indexer(names)]
    percent = 100 * counts / samples["n_cells"].to_numpy()[:, None]
    draw_comparison(axes, samples, percent, colors, get_axis_keys(result))
    for name, panel in zip(names, axes, strict=True):
        region = table.loc[name]
        majority_label = _format_majority_label(
            adata, result["params"].get("groupby"), adata.obs[f"{key}_region"] == name
        )
        lines = (
            escape_text(name + majority_label, 30),
            escape_text(region["label"], 30),
            format_pvalue(region["pvalue"]),
        )
        panel.set_title("\n".join(lines), fontsize=10)
    return figure
