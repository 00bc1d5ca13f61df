"""The routes that generate, and the form that a halt takes on each."""

from haltline.server.protocols.chat import ChatForm
from haltline.server.protocols.form import ERROR_NOTICE, HALT_NOTICE, Form, Json
from haltline.server.protocols.messages import Messages
from haltline.server.protocols.responses import Responses
from haltline.server.protocols.rewriter import Rewriter

__all__ = [
    "ERROR_NOTICE",
    "HALT_NOTICE",
    "MONITORED",
    "SWITCHED_OFF",
    "Json",
    "Rewriter",
]

MONITORED: dict[str, type[Form]] = {
    "/v1/chat/completions": ChatForm,
    "/v1/chat/completions/batch": ChatForm,
    "/v1/completions": ChatForm,
    "/invocations": ChatForm,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}

# These generate, or fetch a stored answer, and have no halt form. The guard also refuses any
# route that is on neither list.
SWITCHED_OFF = (
    "/cohere/",
    "/generative_scoring",
    "/inference/",
    "/v1/audio/",
    "/v1/decisions",
    "/v1/realtime",
    "/v1/responses/resp_",
    "/v1/systemone",
)
