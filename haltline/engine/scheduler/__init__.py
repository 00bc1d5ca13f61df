"""Runs in vLLM's scheduler. It holds no policy."""
