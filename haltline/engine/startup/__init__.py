"""What is checked before and as the engine starts."""
