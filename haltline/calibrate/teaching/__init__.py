"""Repair a bundle with a few examples, or give it a rule."""
