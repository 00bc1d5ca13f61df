"""What the two papers define: the probe, its readouts, the lexicons and their statistics."""
