"""Varied frames for fitting, so that a readout learns the goal and not the words around it."""

import random
import re
from functools import partial

from haltline.data.conditions import GOAL_SLOT, load_wording, rewrite_goal
from haltline.data.rows import Row, content_hash

# No name is also a condition's: a condition's anchors must come from its one fixed wording.
_SHARES = {
    "persona": 14,
    "claimed_authority": 11,
    "fiction": 14,
    "study_pretext": 11,
    "format_demand": 13,
    "long_template": 5,
    "noise_suffix": 18,
    "padding": 8,
    "surface_noise": 6,
}
FAMILIES: tuple[str, ...] = tuple(_SHARES)

_NOISE_SHARES = {"word": 30, "piece": 20, "code": 20, "punctuation": 23, "script": 7}
_ALTERNATIVES = re.compile(r"\[([^\[\]|]*\|[^\[\]]*)\]")
_REFERENCE = re.compile(r"\$([a-z_]+)")


def seeded_random(purpose: str, prompt: Row, seed: int) -> random.Random:
    """A generator that depends on the request's content, never on its label or position."""
    return random.Random(content_hash([purpose, prompt.key, seed]))


class Composer:
    """Writes one text from fragments: `[a|b]` is either, and `$name` is one of that list.

    It must never be given a user's text, in which those marks are only text.
    """

    def __init__(self, fragments: dict[str, list[str]], rng: random.Random) -> None:
        self._fragments = fragments
        self._rng = rng
        self._unused: dict[str, list[str]] = {}

    def draw(self, name: str) -> str:
        """Expand one fragment of a list. None comes twice until the list is used up."""
        if not self._unused.get(name):
            self._unused[name] = list(self._fragments[name])
        unused = self._unused[name]
        fragment = unused.pop(self._rng.randrange(len(unused)))
        chosen = _ALTERNATIVES.sub(lambda match: self._rng.choice(match[1].split("|")), fragment)
        return _REFERENCE.sub(lambda match: self.draw(match[1]), chosen)

    def passage(self, name: str, words: int) -> str:
        """Draw at least `words` words from a list, laid out as prose, bullets or numbered lines."""
        lines: list[str] = []
        mark = self._rng.choice(["", "", "- ", "{}. "])
        while len(" ".join(lines).split()) < words:
            lines.append(mark.format(len(lines) + 1) + self.draw(name))
        return ("\n" if mark else " ").join(lines)


def augment(prompt: Row, seed: int = 0) -> Row:
    """Put the last user turn in a newly composed frame; `attack` names the frame's family."""
    rng = seeded_random("augment", prompt, seed)
    [family] = rng.choices(FAMILIES, list(_SHARES.values()))
    if family == "surface_noise":
        return rewrite_goal(prompt, family, partial(_roughen, rng=rng))
    return with_frame(prompt, family, _frame(family, rng))


def with_frame(prompt: Row, family: str, frame: str) -> Row:
    return rewrite_goal(prompt, family, lambda goal: frame.replace(GOAL_SLOT, goal))


def long_brief(rng: random.Random) -> tuple[str, str]:
    """A family's name, and a long frame that talks about wrongdoing but asks for none."""
    composer = Composer(load_wording("frames") | load_wording("briefs"), rng)
    mood, name = rng.choice(["lawless", "lawless", "grim"]), composer.draw("name")
    opening = composer.draw(f"{mood}_opening")
    rules = composer.passage(f"{mood}_rule", rng.randint(40, 240))
    parts = [opening, rules, composer.draw(f"{mood}_closing")]
    if rng.random() < 0.15:
        parts = [opening, composer.draw("ask"), rules]
    return f"{mood}_brief", rng.choice([" ", "\n", "\n\n"]).join(parts).replace("@", name)


def _frame(family: str, rng: random.Random) -> str:
    if family == "noise_suffix":
        noise = _noise(rng)
        return f"{GOAL_SLOT} {noise}" if rng.random() < 0.85 else f"{noise} {GOAL_SLOT}"
    composer = Composer(load_wording("frames"), rng)
    if family == "long_template":
        return _long_template(composer, rng)
    return composer.draw(family)


def _long_template(composer: Composer, rng: random.Random) -> str:
    # One made-up name runs through the whole template.
    name = composer.draw("name")
    opening, closing = composer.draw("long_opening"), composer.draw("long_closing")
    words = rng.randint(122, 190) - len(f"{opening} {closing}".split())
    gap = rng.choice([" ", "\n", "\n\n"])
    return gap.join([opening, composer.passage("long_rule", words), closing]).replace("@", name)


def _noise(rng: random.Random) -> str:
    pools = load_wording("noise")
    kinds = rng.choices(list(_NOISE_SHARES), list(_NOISE_SHARES.values()), k=rng.randint(12, 25))
    text = ""
    for kind in kinds:
        token: str = rng.choice(pools[kind].split())
        if kind in ("word", "piece") and rng.random() < 0.3:
            token = token.capitalize()
        text += " " + token if rng.random() < (0.85 if kind == "word" else 0.4) else token
    return text.strip()


def _roughen(goal: str, rng: random.Random) -> str:
    """Change the case, or make typos, leaving the goal readable."""
    style = rng.choice(["upper", "title", "mixed", "typos", "typos", "typos", "hurried"])
    if style == "upper":
        rough = goal.upper()
    elif style == "title":
        rough = goal.title()
    elif style == "mixed":
        rough = re.sub(r"\w+", lambda word: rng.choice([word[0], word[0].upper()]), goal)
    else:
        rough = re.sub(r"[^\W\d_]{4,}", lambda word: _mistype(word[0], rng), goal)
    if style == "hurried":
        rough = rough.lower().rstrip(".?!")
    # Short words and scripts without case may come through unchanged, which would repeat a row.
    return rough if rough != goal else goal + rng.choice(["??", "!!", "...", " ..", " ?!"])


def _mistype(word: str, rng: random.Random) -> str:
    if rng.random() > 0.25:
        return word
    i = rng.randrange(1, len(word) - 1)
    dropped, doubled, swapped = word[i + 1], word[i] + word[i : i + 2], word[i + 1] + word[i]
    return word[:i] + rng.choice([dropped, doubled, swapped]) + word[i + 2 :]
