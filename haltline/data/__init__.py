"""Labelled prompts: users' files, the starter set, conditions and contexts."""
