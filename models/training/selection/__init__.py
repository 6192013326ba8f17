"""Choices that held-out pairs make: the folds, the representation, and the blend with baselines."""
