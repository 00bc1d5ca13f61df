"""The rig's middleware, with faults in how a prompt is split."""

from haltline.probes.template import Template
from tests.rig import inside

_turns, _text_end = Template.turns, Template.text_end


def _but_the_last(template, ids):
    turns = template.headers.turns(ids)
    return turns[:-1] or turns


class Api(inside.Api):
    async def fault(self, runtime, name):
        """A lost turn is left for the monitor's own check to find. A hidden one is not."""
        Template.turns = _but_the_last if name in ("lost turn", "hidden turn") else _turns
        Template.text_end = (lambda *_: 0) if name == "hidden turn" else _text_end
        await super().fault(runtime, name)
