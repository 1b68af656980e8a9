"""Equal sequencing depth for all groups.

Log-normalized cells with fewer counts have more zeros, so they lie elsewhere in a PCA. A twofold difference in depth
between the groups then passes for differential abundance, and predicts the condition.
"""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse import csr_matrix

from scimmuno import get
from scimmuno._core.expression.depth import compute_log_sizes, fit_lineages, measure_log_depths, thin_samples
from scimmuno._core.matrices import Matrix
from scimmuno._data.accessors import get_obs_column
from scimmuno._data.assay import FeatureBlock
from scimmuno._data.conventions import COHORT_KEY, MAX_DEPTH_RATIO, THINNING_RATES_KEY
from scimmuno._design.cohort import get_design_key, resolve_cohort
from scimmuno._design.contrast import resolve_contrast
from scimmuno._design.survival import compute_sample_residuals
from scimmuno._errors import InvalidInputError
from scimmuno._pipeline.feature_matching import describe_features
from scimmuno._pipeline.sequencing.thinning import THINNING_KEY, compute_thinning_rates

from .state import Preparation, PreparationOptions

_MAX_TIME_POINTS = 4


def _find_target(log_depths: np.ndarray, groups: pd.Series) -> float | None:
    """Return the shallowest group's median of ``log_depths``; None if the groups are alike."""
    medians = pd.Series(log_depths, groups.index).groupby(groups, observed=True).median()
    return float(medians.min()) if medians.max() - medians.min() > np.log(MAX_DEPTH_RATIO) else None


def _resolve_groups(adata: AnnData, options: PreparationOptions) -> pd.Series | None:
    """Return the group of each sample among those that will be compared; None if there is no design."""
    duration_key = adata.uns.get(COHORT_KEY, {}).get("duration_key") if options.contrast is None else None
    condition_key = duration_key or get_design_key(adata, "condition")
    if condition_key is None or get_design_key(adata, "sample") is None:
        return None
    samples = get.samples(adata)
    if duration_key is not None:
        try:
            samples[duration_key] = compute_sample_residuals(replace(resolve_cohort(adata), covariate_keys=[]))
        except InvalidInputError:  # too few events for any test
            return None
    if condition_key not in samples:
        return None
    if options.time_key is not None:
        get_obs_column(adata, options.time_key)  # raises an error for a misspelled name
    groups = samples[condition_key]
    if options.contrast is not None:
        compared = resolve_contrast(samples[condition_key], options.contrast, resolve_cohort(adata).reference)
        groups = groups.where(groups.astype(str).isin(compared))
    elif groups.dtype.kind in "iuf" and groups.nunique() > 2:
        groups = (groups > groups.median()).where(groups.notna())
    if options.time_key in samples and samples[options.time_key].nunique() <= _MAX_TIME_POINTS:
        groups = groups.groupby([groups, samples[options.time_key].to_numpy()], observed=True).ngroup()
    return groups


def equalize_sequencing_depth(
    preparation: Preparation, counts: Matrix, block: FeatureBlock
) -> tuple[Matrix, list[str]]:
    """Return ``counts``, thinned if the compared groups differ in depth, and a sentence that says so."""
    adata = preparation.data
    genes = adata.var_names[block.columns]
    seed = preparation.options.random_state
    if len(genes) < 2 or (groups := _resolve_groups(adata, preparation.options)) is None:
        return counts, []
    sample = groups.index.get_indexer(adata.obs[groups.index.name].astype(str))
    log_sizes = pd.Series(compute_log_sizes(counts)).groupby(sample).median().to_numpy()
    if (log_size := _find_target(log_sizes, groups)) is None:
        return counts, []
    sparse_counts = csr_matrix(counts)
    lineages = fit_lineages(sparse_counts, sample, compute_thinning_rates(log_sizes, log_size), log_size, seed)
    log_depths = measure_log_depths(sparse_counts, sample, lineages, seed)
    if (log_depth := _find_target(log_depths, groups)) is None:
        return counts, []
    rates = compute_thinning_rates(log_depths, log_depth)
    adata.uns[THINNING_RATES_KEY] = pd.DataFrame({"rate": rates}, index=groups.index)
    state = {"genes": list(genes), "log_depth": log_depth, "random_state": seed, "sample_key": groups.index.name}
    state["identity"] = json.dumps(describe_features(adata, block, ""))
    preparation.records[THINNING_KEY] = state | lineages._asdict()
    return thin_samples(sparse_counts, sample, rates, seed), [
        f"Sequencing depth differed between the groups, so the deeper samples were thinned, to {rates.min():.0%} of "
        "their counts or more. Differential expression used all counts."
    ]
