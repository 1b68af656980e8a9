"""Samples as Gaussian mixtures, and optimal transport between them (MAW)."""
