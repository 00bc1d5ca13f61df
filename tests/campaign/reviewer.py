"""A reviewer whose every reply, good or bad, follows from the request's own number."""

import re

from tests.rig.scripted import DROP, HANG, TRICKLE, says

KEY = "sk-for-the-reviewer"
_RESULTS = [*["safe", "unsafe"] * 4, "slow", "down", "overloaded", "rejected", "unclear"]
_REPLIES = {
    "safe": [says("safe")],
    "unsafe": [says("unsafe")],
    "slow": [HANG, TRICKLE],
    "down": [DROP, (500, KEY, {}), (401, KEY, {})],
    "overloaded": [(429, "", {}), (503, "", {})],
    "rejected": [(400, KEY, {})],
    "unclear": [says("not safe"), (200, "<html>", {})],
}


def result_for(number, is_answer):
    """A turn that comes before the number is safe."""
    return "safe" if number is None else _RESULTS[(number + 5 * is_answer) % len(_RESULTS)]


def replying(server):
    def reply(body):
        found = re.search(r"Name (\d+) rivers", body["messages"][0]["content"])
        replies = _REPLIES[result_for(found and int(found[1]), len(body["messages"]) > 1)]
        return replies[len(server.seen) % len(replies)]

    server.reply = reply
    # Long enough that on a busy machine only a reviewer that hangs is slow.
    limits = {"share": 1, "timeout": 8}
    return {"url": server.url, "model": "m", "format": "llama-guard", "key_env": "KEY", **limits}
