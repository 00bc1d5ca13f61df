"""Errors that Haltline itself answers, in the shape of the route's protocol."""

import json
from http import HTTPStatus
from typing import Any

from pydantic import BaseModel
from starlette.responses import JSONResponse

_ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    413: "request_too_large",
    503: "overloaded_error",
}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class ErrorBody(BaseModel):
    error: ErrorDetail


class RefusalError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    def response(self, path: str = "") -> JSONResponse:
        return JSONResponse(self._body(path), self.status)

    def event(self, path: str, sent: int) -> bytes:
        """The end of a stream in which `sent` events have gone out."""
        body = self._body(path)
        if path == "/v1/responses":
            # The schema has these fields at the top, and OpenAI's client raises only on `error`.
            body |= {"type": "error", "code": "server_error", "sequence_number": sent}
            body |= {name: body["error"][name] for name in ("message", "param")}
        data = f"data: {json.dumps(body)}\n\n"
        return (f"event: error\n{data}" if "type" in body else f"{data}data: [DONE]\n\n").encode()

    def _body(self, path: str) -> dict[str, Any]:
        kind = HTTPStatus(self.status).phrase.title().replace(" ", "") + "Error"
        param = self.param and _encodable(self.param)
        detail = ErrorDetail(
            message=_encodable(str(self)), type=kind, param=param, code=self.status
        )
        if path.startswith("/v1/messages"):
            # Anthropic's clients ignore `param` and `code`, and other programs may read them.
            detail.type = _ANTHROPIC_TYPES.get(self.status, "api_error")
            return {"type": "error", "error": detail.model_dump()}
        return ErrorBody(error=detail).model_dump()


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
