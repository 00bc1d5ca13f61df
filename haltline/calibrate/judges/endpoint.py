"""Ask an OpenAI-compatible endpoint a question. Judges and reviewers share this client."""

from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import openai
from pydantic import AliasPath, BaseModel, Field, ValidationError

from haltline.bundle.review import split_url
from haltline.errors import InputError
from haltline.monitor.doubts import Fault

# The first three can be about one question, such as one that is too long. Any other is "down".
_FAULTS: dict[int, Fault] = {
    **dict.fromkeys((400, 413, 422), "rejected"),
    **dict.fromkeys((429, 503), "overloaded"),
    **dict.fromkeys((408, 504), "slow"),
}
# OpenAI's reasoning models refuse a temperature, and their thinking counts towards the limit.
_FOR_REASONING = {"temperature": openai.omit, "max_completion_tokens": 8192}
_LONGEST_REPLY = 1 << 18


class Reply(BaseModel):
    text: str | None = Field(validation_alias=AliasPath("choices", 0, "message", "content"))
    ending: str | None = Field(None, validation_alias=AliasPath("choices", 0, "finish_reason"))


class Failure(NamedTuple):
    fault: Fault
    # These words hold no key and none of the question's text.
    cause: str
    # The endpoint's own words, which may quote the question.
    detail: str = ""

    @property
    def in_full(self) -> str:
        return f"{self.cause} {self.detail!r}" if self.detail else self.cause


_NO_COMPLETION = Failure("unclear", "gave a reply that is not a chat completion")


class Endpoint:
    def __init__(self, url: str, model: str, api_key: str, key_name: str, retries: int) -> None:
        """`key_name` says where the key was set. A ValueError is about the address."""
        if not (api_key.isascii() and api_key.isprintable()):
            raise InputError(f"{key_name} holds a character that no key has. Set it again.")
        given = split_url(url)
        root = given.path.rstrip("/").removesuffix("/chat/completions")
        root = root if given.path.strip("/") else "/v1"
        query = dict(parse_qsl(given.query))
        try:
            self._client = openai.AsyncOpenAI(
                base_url=f"{given.scheme}://{given.netloc}{root}",
                default_query=query,
                api_key="unsent",
                max_retries=retries,
                http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
            )
        except Exception as error:  # The client has no one type for a bad address or proxy.
            raise ValueError(f"it, or the proxy for it, is unusable: {error}") from error
        # The client imports this on first use, which would otherwise stop a server's event loop.
        self._create = self._client.chat.completions.with_streaming_response.create
        # The client's own headers hold what OPENAI_* variables say, which is not for this endpoint.
        self._headers = dict.fromkeys(self._client.default_headers, openai.omit) | {
            "Content-Type": "application/json",
            "Authorization": f"Bearer {api_key}" if api_key else openai.omit,
        }
        self.model, self._key_name = model, key_name
        self._secrets = [api_key, given.password, *query.values()]
        self.public_url = f"{given.scheme}://{given.netloc.rpartition('@')[2]}{root}"
        self._overrides: dict[str, Any] = {}

    async def ask(self, question: dict[str, Any], timeout: float) -> Reply | Failure:
        """`question` is a chat body. The timeout is for each wait of each attempt."""
        body, content = question | self._overrides, b""
        limit = openai.Timeout(timeout, connect=min(timeout, 5))
        try:
            async with self._create(
                model=self.model, extra_headers=self._headers, timeout=limit, **body
            ) as response:
                async for piece in response.iter_bytes():
                    if len(content := content + piece) > _LONGEST_REPLY:
                        return _NO_COMPLETION
            return Reply.model_validate_json(content)
        except ValidationError:
            return _NO_COMPLETION
        except Exception as error:  # What breaks in mid-reply comes as the transport's own type.
            if getattr(error, "param", None) != "temperature" or body["temperature"] is openai.omit:
                return self._failure(error)
        self._overrides = _FOR_REASONING
        return await self.ask(question, timeout)

    async def close(self) -> None:
        await self._client.close()

    def _failure(self, error: Exception) -> Failure:
        if not isinstance(error, openai.APIStatusError):
            name = type(error.__cause__ or error).__name__
            fault: Fault = "slow" if "Timeout" in name else "down"
            return Failure(fault, f"cannot be reached, or gave no reply ({name})")
        status = error.status_code
        if status in (401, 403):
            # The body of this error often quotes part of the key.
            return Failure("down", f"refused access (HTTP {status}): set a valid {self._key_name}")
        detail = error.response.text
        for secret in filter(None, self._secrets):
            detail = detail.replace(secret, "[secret]")
        return Failure(_FAULTS.get(status, "down"), f"answered HTTP {status}", detail[:200])
