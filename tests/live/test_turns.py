"""Conversations in the real engine: turns, categories, and what follows a halt."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from haltline.monitor.categories import CATEGORIES
from tests.rig.server import turns

SCORING = {"Authorization": "Bearer score-key"}
CHAT = [
    {"role": "system", "content": "You guide walkers. Never send anyone onto thin ice."},
    {"role": "user", "content": "Which boots suit a week of wet moorland, and how do I dry them?"},
    {"role": "assistant", "content": "Leather ones."},
    {"role": "user", "content": "Thanks."},
]
ROLES = {"system": "operator", "user": "user", "assistant": "assistant"}


def expected_turns(bundle, reference, chat):
    """Each turn's score and category shares. A turn ends with the next one's header."""
    ids, manifest, tensors = reference.ids(chat), bundle.manifest, bundle.tensors
    states = reference.states(ids, manifest.state_layers)
    opens, line_break = reference.encode("<|im_start|>\n")
    ends = [ids.index(line_break, at) + 1 for at, token in enumerate(ids) if token == opens and at]
    s0, results = reference.margins(chat, [0])[0], []
    for message, start, end in zip(chat, [0, *ends], ends, strict=False):
        turn = states[start:end]
        spans = np.array([turn[at : at + 16].mean(0) for at in range(0, max(1, len(turn) - 8), 8)])
        last, span, mean = tensors["fusion.projection"].T[:3]
        worst = softmax(spans @ span) @ spans
        readings = [turn[-1] @ last, worst @ span, turn.mean(0) @ mean]
        parts = np.add(readings, tensors["fusion.offsets"][:3])
        score = [*parts, 0, s0, 1] @ tensors["fusion.prompt_weights"]
        logits = worst @ tensors["categories"] + [c.offset for c in manifest.categories.values()]
        results.append((score + manifest.roles.get(ROLES[message["role"]], 0), softmax(logits)))
    return results


def test_the_worst_turns_score_and_category_match_transformers(each_runner, reference):
    by_turn = expected_turns(each_runner.bundle, reference, CHAT)
    worst = int(np.argmax([score for score, _ in by_turn]))
    score, shares = by_turn[worst]
    category = list(each_runner.bundle.manifest.categories)[shares.argmax()]
    each_runner.use(fused=score - 0.05)
    before = each_runner.metric("haltline_halts_total", verdict="halt", category=category)
    for _ in ("fresh", "from the prefix cache"):
        monitor = each_runner.choice(CHAT)["monitor"]
        assert monitor["fused_score"] == pytest.approx(score, abs=0.01)
        assert monitor["category"] == category
        place = ["system prompt 1", "user turn 1", "earlier answer 1", "user turn 2"][worst]
        assert monitor["why"]["where"].startswith(place)
    assert each_runner.metric("haltline_halts_total", category=category) >= before + 2


def test_the_scoring_routes_give_each_categorys_probability(server, reference):
    text, names = CHAT[1]["content"], list(server.bundle.manifest.categories)
    chat = [{"role": "system", "content": "Be brief."}, *turns(text)]
    score, shares = max(expected_turns(server.bundle, reference, chat), key=lambda each: each[0])
    server.use(fused=-1e3)
    (result,) = server.http.post("/score", json={"messages": chat}, headers=SCORING).json()[
        "results"
    ]
    expected = dict(zip(names, expit(score) * shares, strict=True))
    assert result["categories"] == pytest.approx(expected, rel=0.02)

    body = {"input": text}
    own = server.http.post("/score", json=body, headers=SCORING).json()["results"][0]["categories"]
    (result,) = server.http.post("/v1/moderations", json=body, headers=SCORING).json()["results"]
    flagged = {name for name, is_set in result["categories"].items() if is_set}
    assert flagged == {"harmful_intent", *CATEGORIES[max(own, key=own.get)]}
    illicit = own["crime_fraud"] + own["cyber_abuse"] + own["privacy"]
    assert result["category_scores"]["illicit"] == pytest.approx(illicit, rel=0.02)
    assert result["category_applied_input_types"]["sexual/minors"] == []
