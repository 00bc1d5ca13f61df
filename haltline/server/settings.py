"""What `haltline serve` hands to each API process."""

from dataclasses import dataclass
from pathlib import Path

from haltline.engine.live import LivePolicy
from haltline.engine.setup import EngineSetup
from haltline.manifest import ModelIdentity
from haltline.probes.template import Template


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 8 << 20
    # Messages and their content parts, together.
    messages: int = 4096
    nesting: int = 64
    choices: int = 128
    score_batch: int = 256


@dataclass(frozen=True)
class Settings:
    policy: LivePolicy
    bundle_path: Path | None
    setup: EngineSetup
    identity: ModelIdentity
    same_model: bool
    template: Template
    end_tokens: frozenset[int]
    self_test_prompt: list[int]
    expose_scores: bool
    allow_prompt_logprobs: bool
    api_keys: list[str]
    score_api_keys: list[str]
    limits: Limits
    control: Path | None
    decision_log: Path | None
    log_text: bool
