"""How much one request may ask for. Each has a --max-* flag."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 8 << 20
    # Messages and their content parts, together.
    messages: int = 4096
    nesting: int = 64
    choices: int = 128
    score_batch: int = 256
