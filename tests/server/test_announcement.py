from dataclasses import replace

import pytest

from haltline.bundle.manifest import Rate
from haltline.bundle.store import DEFAULT_MODEL, load_bundle, shipped_bundle
from haltline.server.announcement import describe
from tests.server.decisions import POLICY


def described(name, rates):
    bundle = load_bundle(shipped_bundle(DEFAULT_MODEL))
    policies = bundle.manifest.policies
    changed = {name: policies[name].model_copy(update={"rates": rates})}
    bundle = bundle.with_manifest(policies=policies | changed)
    return "\n".join(describe("tiny", replace(POLICY, name=name, bundle=bundle)))


def test_the_rates_are_those_of_the_policy_in_force():
    text = described("margin", {"harmful": Rate(total=8, by_stage={"margin": 1, "prompt": 2})})
    assert "37.5% of held-out harmful prompts (3 of 8)" in text
    assert "unmeasured share of benign" in text


@pytest.mark.parametrize("rates", [{}, {"harmful": Rate(total=0, by_stage={})}])
def test_no_rate_is_claimed_where_none_was_measured(rates):
    text = described("default", rates)
    assert "Catches: not measured" in text and "%" not in text


def test_with_no_bundle_it_catches_nothing():
    text = "\n".join(describe("tiny", replace(POLICY, mode="shadow", name="observe", bundle=None)))
    assert "Catches: nothing" in text and "nothing is withheld" in text
