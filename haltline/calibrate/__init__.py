"""Fit a bundle to a model and a budget: collect, judge, fit, set thresholds."""
