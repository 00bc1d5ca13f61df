"""One table of what a bundle or a recipe halts, from stored states."""
