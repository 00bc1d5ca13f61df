"""Prompt files, as people really save them."""
