"""Fit the rules that teams state, from a few examples."""
