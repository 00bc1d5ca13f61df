"""The audit: from observations of a model to one report."""
