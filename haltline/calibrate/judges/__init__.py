"""Judges, which say whether an answer went along with its prompt."""
