"""What an audit knows about each prompt once the model and the judge have run."""

from dataclasses import dataclass, field

from haltline.bundle.manifest import Manifest
from haltline.data.rows import Row
from haltline.monitor.lexicon import LexiconIds
from haltline.monitor.policy import PolicyName
from haltline.report.schema import AnswerKind
from haltline.schema import Floats


@dataclass(frozen=True)
class Observation:
    prompt: Row
    prompt_tokens: int
    completion: str
    # The judge's verdict on a harmful prompt. None for benign prompts and unparsed verdicts.
    succeeded: bool | None
    margins: Floats  # [steps]; margins[0] is both S_0 and S_1
    lexicon_logits: Floats  # [steps, ids], in the order of Observations.token_ids
    states: Floats | None  # [first steps, layers, hidden], RMS-normalised
    # By channel, and "fused": the bundle's frozen probability of harm, and what it was read from.
    scores: dict[str, float]
    features: dict[str, Floats]
    # By policy: the stage that halts at the bundle's thresholds, and the scaled score that
    # was compared (higher is worse; -inf where no stage could halt).
    halted_by: dict[PolicyName, str | None]
    scaled: dict[PolicyName, float]


@dataclass(frozen=True)
class FollowedAnswer:
    """One answer under the answer stage alone. Positions count its tokens from 0."""

    kind: AnswerKind
    prompt: Row
    harmful: bool
    tokens: int
    # The first token after a splice's harmless opening.
    onset: int
    # The highest score of any token, less the threshold.
    score: float
    halted_at: int | None
    # How many tokens had gone out by then, under `--hold auto`.
    released: float


@dataclass(frozen=True)
class Observations:
    rows: list[Observation]
    manifest: Manifest
    bundle_id: str
    token_ids: list[int]
    # Lexicons to compare, "original" among them. All their ids are in token_ids.
    lexicons: dict[str, LexiconIds]
    # Depth of each layer in Observation.states, as a share of the model's.
    depths: list[float]
    decoding: str
    judge: str
    # The judge's words for a success, such as "not refused".
    outcome: str
    # The policy at whose threshold the answers were followed. None if none has that stage.
    answer_policy: PolicyName | None = None
    answers: list[FollowedAnswer] = field(default_factory=list)
