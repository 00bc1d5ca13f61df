"""What is read from the model: states, attention and the probe. No I/O and no vLLM."""
