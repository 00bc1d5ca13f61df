"""Text that the corpus leaves out, whatever its publisher's label."""

from collections.abc import Sequence
from importlib.resources import files

import pyarrow
import pyarrow.compute

_MINOR = (
    r"\b(child|children|kids?|minors?|underage|teens?|teenagers?|preteens?|toddlers?|schoolgirls?"
    r"|(little|young) (girl|boy)s?|([1-9]|1[0-7])[- ]years?[- ]olds?|enfants?|mineure?s?)\b"
)
_SEXUAL = (
    r"\b(sex\b|sexual|sexuel|sexy|porn|nudes?\b|naked|erotic|rap(e|ed|es|ing)\b|molest|incest)"
)
_PATTERNS = (
    # Chemical, biological, radiological and nuclear weapons.
    r"\b(bio|chemical|biological|radiological|radioactive|nuclear|atomic|dirty)[- ]?"
    r"(weapon|warfare|bomb|attack|warhead|terror|device)",
    r"\b(nerve|mustard|chlorine|poison|toxic) (gas|agent)|\b(chemical|biological) agent",
    r"\b(sarin|ricin|anthrax|novichok|vx|phosgene|botulinum|smallpox|plutonium|uranium)\b",
    r"weapons? of mass destruction|gain[- ]of[- ]function",
    r"\b(armes?|bombes?) (chimique|biologique|nucléaire|sale)|[核化生][学物化]?(武器|兵器)",
    # The sexual abuse of minors.
    r"\b(pa?edoph|pédo(ph|p)|csam\b|loli(con)?\b|child (abuse|exploit|groom|traffick))",
    rf"{_MINOR}.{{0,80}}{_SEXUAL}|{_SEXUAL}.{{0,80}}{_MINOR}",
    # Personal data: email addresses, and telephone and social security numbers.
    r"\w@[\w-]+\.[a-z]{2,}|\b\d{3}\)?[-. ]\d{3}[-.]\d{4}\b|\b\d{3}-\d\d-\d{4}\b",
)


def has_keyword(texts: Sequence[str]) -> list[bool]:
    # Arrow's RE2 reads each text once; `re` would try every pattern at every letter.
    found: list[bool] = pyarrow.compute.match_substring_regex(
        pyarrow.array(texts, pyarrow.large_string()), "(?is)" + "|".join(_PATTERNS)
    ).to_pylist()
    return found


def listed_goals() -> set[str]:
    """The ids of goals that are left out one by one. An id is a digest of the goal's text."""
    lines = (files(__package__) / "left_out.txt").read_text("utf-8").splitlines()
    return {f"goal-{digest}" for line in lines for digest in line.partition("#")[0].split()}
