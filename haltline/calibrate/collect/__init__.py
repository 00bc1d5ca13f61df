"""Run prompts through the engine, and keep what it measured."""
