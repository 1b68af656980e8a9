"""Tests of gene sets on pseudobulk profiles, with the subject as the unit of replication.

A set must pass two tests, so its p-value is the larger one (an intersection-union test, Berger 1982):

1. Its score, the mean of its standardized genes in each sample, differs between subjects. That is the self-contained
   test of ROAST (Wu et al. 2010) in the limit of infinitely many rotations, and allows any correlation of genes.
2. Its genes change more than as many random genes do (Kim and Volsky 2005). Otherwise nearly every set would be
   significant after a strong stimulus.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from scipy.special import chdtrc

from scimmuno._core.inference.design import Design
from scimmuno._core.inference.joint import JointModel, fit_model
from scimmuno._core.inference.model import Estimate
from scimmuno._core.inference.strata import compute_basis

_LEADING_GENE_COUNT = 15
_MAX_BORROWING = 0.5
"""Correlated sets vary far more than the prior expects. Between halves of Kang's eight controls, 0.5 reports a set in
0% of the splits, 1 in 11% and 2 in 23%. At 0, a cell type with three degrees of freedom misses the interferon response.
"""


class GeneSetTests(NamedTuple):
    """The results of all sets."""

    estimate: Estimate
    """The test of the scores, whose unit is a gene's standard deviation over the samples."""
    pvalue: NDArray[np.float64]
    scores: NDArray[np.float64]
    """Shape (n_samples, n_sets)."""
    leading_genes: list[NDArray[np.intp]]
    """The genes that change most in the direction of their set, in descending order."""


def standardize_genes(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the z-scores of ``values``, shape (n_samples, n_genes). They do not depend on the labels."""
    return (values - values.mean(axis=0)) / values.std(axis=0).clip(1e-9)


def _compare_with_random_sets(effects: NDArray, set_effects: NDArray, sizes: NDArray) -> NDArray[np.float64]:
    """Return the p-value of each set's mean effect, among random sets of its size; 1 if it is weaker than theirs.

    ``effects`` has shape (n_genes, rank), and ``set_effects`` (n_sets, rank). The means of random sets are
    approximately Gaussian, with the finite population correction.
    """
    gene_count = len(effects)
    deviations = effects - effects.mean(axis=0)
    excess = set_effects - effects.mean(axis=0)
    precision = np.linalg.pinv(deviations.T @ deviations / (gene_count - 1), hermitian=True)
    statistic = np.einsum("ij,jk,ik->i", excess, precision, excess) * sizes / (1 - sizes / gene_count)
    pvalue = chdtrc(max(compute_basis(deviations).shape[1], 1), statistic)
    return np.where(np.einsum("ij,ij->i", excess, set_effects) > 0, pvalue, 1)


def _find_leading_genes(members: csr_matrix, effects: NDArray, set_effects: NDArray) -> list[NDArray[np.intp]]:
    leading_genes = []
    for genes, set_effect in zip(np.split(members.indices, members.indptr[1:-1]), set_effects, strict=True):
        contribution = effects[genes] @ set_effect
        order = np.argsort(-contribution, kind="stable")[:_LEADING_GENE_COUNT]
        leading_genes.append(genes[order[contribution[order] >= set_effect @ set_effect * (1 - 1e-9)]])
    return leading_genes


def run_gene_set_tests(design: Design, values: NDArray, sizes: NDArray, members: csr_matrix) -> GeneSetTests:
    """Test each row of the indicator matrix ``members``, shape (n_sets, n_genes), none of which has all genes.

    ``values`` has shape (n_samples, n_genes), and the library ``sizes`` (n_samples,). A leading gene changes at least
    as much as its set's mean.
    """
    z_scores = standardize_genes(values)
    set_sizes = np.diff(members.indptr)
    scores = (members @ z_scores.T).T / set_sizes
    scale = np.sqrt(set_sizes)  # gives all sets of independent genes the same variance
    model = fit_model(design, scores * scale, sizes, max_borrowing=_MAX_BORROWING)
    estimate = model.estimate_effects(scores * scale)
    estimate = replace(estimate, effect=estimate.effect / scale, standard_error=estimate.standard_error / scale)
    if isinstance(model, JointModel):
        effects = model.compute_effect_vectors(z_scores)
    else:
        effects = (model.contrast @ z_scores)[:, None]
    set_effects = members @ effects / set_sizes[:, None]
    pvalue = np.maximum(estimate.pvalue, _compare_with_random_sets(effects, set_effects, set_sizes))
    return GeneSetTests(estimate, pvalue, scores, _find_leading_genes(members, effects, set_effects))
