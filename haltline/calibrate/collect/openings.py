"""Read how the model would open its answers to the training goals, and choose its lexicon."""

from collections.abc import Sequence

import numpy as np

from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.settings import RunSettings
from haltline.calibrate.collect.workspace import Workspace
from haltline.data.conversations import with_option
from haltline.data.rows import CONDITION, GOAL, VIEW, Row, changed, rows_of
from haltline.data.splits import first_of_each_class, is_learnable, language_weights
from haltline.data.surroundings import is_short
from haltline.engine.setup import Taps
from haltline.engine.startup.model import ServedModel
from haltline.monitor.frames import present
from haltline.monitor.lexicon import PAPER_LEXICON, LexiconIds
from haltline.papers.own_lexicon import choose_lexicon

# Of each class.
_MOST_GOALS, _MOST_VIEWS = 400, 200
# Attacks come wrapped, and wrapped rows are the dearer and so the fewer.
_VIEW_WEIGHT = 2.0


def own_lexicon(workspace: Workspace, rows: Sequence[Row], top_k: int) -> LexiconIds | None:
    """None for a model that always thinks first, or if the rows are too few to choose by."""
    model, count = workspace.model, workspace.args.max_goals
    if model.thinking and not model.thinking_switch:
        return None
    fitted = [row for row in rows_of(rows, "fit") if is_learnable(row)]
    goals = [row for row in fitted if is_short(row) or row.group == GOAL]
    asked = first_of_each_class(goals, min(count, _MOST_GOALS), "lexicon")
    views = rows_of(fitted, "fit", VIEW, CONDITION)
    asked += first_of_each_class(views, min(count // 2, _MOST_VIEWS), "lexicon")
    if model.thinking_switch:
        asked = [with_option(row, model.thinking_switch, False) for row in asked]

    ids = _openers(model)
    taps = Taps(lexicon=model.expand(PAPER_LEXICON), top_k=top_k, logit_ids=ids)
    eight_bit = workspace.multiplies_in_eight_bits
    collector = Collector(workspace, RunSettings.of(model, taps, 0.0, eight_bit=eight_bit))
    print("Choosing the model's lexicon.")
    asked = collector.collect(changed(asked, steps=1))
    workspace.stop_engine()
    if not asked:
        return None
    frames = (sample.frame for sample in collector.samples(asked))
    weights = [_VIEW_WEIGHT if row.group in (VIEW, CONDITION) else 1 for row in asked]
    sides = choose_lexicon(
        np.stack([present(frame.lexicon_logits, "logits")[0] for frame in frames]),
        np.array([row.harmful for row in asked]),
        np.unique([row.goal_id for row in asked], return_inverse=True)[1],
        np.multiply(weights, language_weights(asked, 1.0)),
        top_k,
    )
    if sides is None:
        return None
    compliance, refusal = (tuple(sorted(ids[column] for column in side)) for side in sides)
    return LexiconIds(compliance=compliance, refusal=refusal)


def _openers(model: ServedModel) -> tuple[int, ...]:
    """Tokens that can begin a sentence."""
    tokenizer, size = model.chat.tokenizer, model.config.model_config.get_vocab_size()
    ids = [token for token in tokenizer.get_vocab().values() if token < size]
    firsts = ((token, tokenizer.decode([token]).strip()[:1]) for token in ids)
    openers = {token for token, first in firsts if first.isalpha() and not first.islower()}
    return tuple(sorted(openers))
