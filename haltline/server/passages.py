"""A request's tool results and documents, for the rules that read them or must not."""

from haltline.bundle.policies import LivePolicy
from haltline.engine.client.reader import Reader
from haltline.monitor.frames import Passage
from haltline.probes.passages import find_passages
from haltline.server.history import History


def passages_of(
    reader: Reader, policy: LivePolicy, history: History, ids: list[int], forged: bool
) -> list[Passage]:
    """Also where the bundle's rule is off, so that its log can say what it did not judge."""
    if policy.bundle is None or not (policy.stated or policy.bundle.manifest.rules):
        return []
    tokenizer, template = reader.engine.get_tokenizer(), reader.template
    texts = [
        text._replace(parts=())
        if text.is_document and "documents" not in template.variables
        else text
        for text in history.texts.values()
    ]
    return find_passages(
        ids,
        template.turns(ids),
        texts,
        lambda tokens: tokenizer.decode(tokens, skip_special_tokens=False),
        forged,
    )
