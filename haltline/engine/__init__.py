"""The vLLM plugin: worker taps, scheduler halt, hold-back and self-test."""
