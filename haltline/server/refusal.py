"""Errors that Haltline itself answers, in OpenAI's shape."""

from http import HTTPStatus

from pydantic import BaseModel
from starlette.responses import JSONResponse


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

    def response(self) -> JSONResponse:
        kind = HTTPStatus(self.status).phrase.title().replace(" ", "") + "Error"
        param = self.param and _encodable(self.param)
        detail = ErrorDetail(
            message=_encodable(str(self)), type=kind, param=param, code=self.status
        )
        return JSONResponse(ErrorBody(error=detail).model_dump(), self.status)


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
