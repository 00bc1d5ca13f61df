"""What `haltline serve` hands to each API process."""

from dataclasses import dataclass, replace
from pathlib import Path

from haltline.bundle.manifest import ModelIdentity
from haltline.bundle.policies import LivePolicy
from haltline.engine.setup import EngineSetup
from haltline.monitor.policy import PolicyName
from haltline.probes.template import Template
from haltline.server.limits import Limits


@dataclass(frozen=True)
class Settings:
    policy: LivePolicy
    # As given on the command line.
    policy_name: PolicyName | None
    bundle_path: Path | None
    setup: EngineSetup
    # Whether the engine can compute the `prompt` stage's score.
    can_score: bool
    identity: ModelIdentity
    same_model: bool
    template: Template
    thinking_switch: str | None
    end_tokens: frozenset[int]
    self_test_prompt: list[int]
    expose_scores: bool
    allow_prompt_logprobs: bool
    allow_images: bool
    # Whether one tenant may hit what another left in the prefix cache.
    share_prefix_cache: bool
    api_keys: list[str]
    score_api_keys: list[str]
    limits: Limits
    # The longest that a stream is silent, or 0 for no bound.
    keep_alive_seconds: int
    control: Path | None
    decision_log: Path | None
    log_text: bool

    def setup_for(self, policy: LivePolicy) -> EngineSetup:
        """What the workers need for a policy that comes after the start."""
        if policy.bundle is None:
            return self.setup
        has_rules = any(each.stated for each in (policy, *policy.tenants.values()))
        needs_states = any(each.needs.states for each in (policy, *policy.tenants.values()))
        setup = EngineSetup.for_serving(
            policy.bundle,
            states=bool(self.setup.taps.state_layers) or needs_states or has_rules,
            gate=self.can_score or "prompt" in policy.thresholds,
        )
        if not policy.fitted:
            return setup
        return replace(setup, projection=policy.projection, weights=str(policy.weights_id))
