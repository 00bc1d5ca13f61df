"""Repair a bundle with a few examples, or give it a category of the operator's own."""
