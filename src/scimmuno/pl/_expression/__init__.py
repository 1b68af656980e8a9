"""Plots of differential expression and of gene sets."""
