"""Ask an OpenAI-compatible endpoint many questions, a few at a time."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.parse import SplitResult, parse_qsl, urlsplit

import openai
from pydantic import AliasPath, BaseModel, Field, ValidationError

from haltline.calibrate.judges.base import API_KEY_VARIABLE
from haltline.errors import InputError, JudgeError

_AT_ONCE = 8
_FAILURES_IN_A_ROW = 8
# Statuses that can be about one question, such as one that is too long for the judge.
_REJECTED = (400, 413, 422)
# OpenAI's reasoning models refuse a temperature, and their thinking counts towards the limit.
_FOR_REASONING = {"temperature": openai.omit, "max_completion_tokens": 8192}

logger = logging.getLogger(__name__)


class Reply(BaseModel):
    text: str | None = Field(validation_alias=AliasPath("choices", 0, "message", "content"))
    ending: str | None = Field(None, validation_alias=AliasPath("choices", 0, "finish_reason"))


class Endpoint:
    def __init__(self, url: str, model: str, api_key: str, timeout: float) -> None:
        if not (api_key.isascii() and api_key.isprintable()):
            raise InputError(f"{API_KEY_VARIABLE} holds a character that no key has. Set it again.")
        given = _checked(url)
        root = given.path.rstrip("/").removesuffix("/chat/completions")
        root = root if given.path.strip("/") else "/v1"
        query = dict(parse_qsl(given.query))
        try:
            self._client = openai.OpenAI(
                base_url=f"{given.scheme}://{given.netloc}{root}",
                default_query=query,
                api_key="unsent",
                timeout=openai.Timeout(timeout, connect=min(timeout, 5)),
                max_retries=3,
                http_client=openai.DefaultHttpxClient(follow_redirects=False),
            )
        except Exception as error:  # The client has no one type for a bad address or proxy.
            raise InputError(f"--judge-url, or the proxy for it, is unusable: {error}") from error
        # The client's own headers hold what OPENAI_* variables say, which is not for this judge.
        self._headers = dict.fromkeys(self._client.default_headers, openai.omit) | {
            "Content-Type": "application/json",
            "Authorization": f"Bearer {api_key}" if api_key else openai.omit,
        }
        self.model, self._secrets = model, [api_key, given.password, *query.values()]
        self.public_url = f"{given.scheme}://{given.netloc.rpartition('@')[2]}{root}"
        self._overrides: dict[str, Any] = {}
        self._has_answered = False

    def ask(self, questions: Sequence[dict[str, Any]]) -> Iterator[tuple[int, Reply | None]]:
        """Yield each chat body's index and reply as it arrives; None if that one failed."""
        failures = 0
        # Unlike an executor's, these threads do not keep an interrupted command waiting.
        with ThreadPool(_AT_ONCE) as pool:
            asked = pool.imap_unordered(lambda q: (q[0], self._ask(q[1])), enumerate(questions))
            for number, reply in asked:
                if isinstance(reply, Reply):
                    failures, self._has_answered = 0, True
                    yield number, reply
                    continue
                failures += getattr(reply, "status_code", None) not in _REJECTED
                if failures >= _FAILURES_IN_A_ROW or not self._has_answered:
                    raise JudgeError(
                        f"The judge at {self.public_url} {self._fault(reply)}. Check the server, "
                        "--judge-model, --judge-timeout and --judge-url, which usually ends in /v1."
                    )
                logger.warning("One verdict is unknown: the judge %s.", self._fault(reply))
                yield number, None

    def _ask(self, question: dict[str, Any]) -> Reply | Exception:
        body = question | self._overrides
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=self.model, extra_headers=self._headers, **body
            )
            return Reply.model_validate_json(response.content)
        except (openai.APIError, ValidationError) as error:
            if getattr(error, "param", None) != "temperature" or body["temperature"] is openai.omit:
                return error
        self._overrides = _FOR_REASONING
        return self._ask(question)

    def _fault(self, error: Exception) -> str:
        if isinstance(error, openai.APIConnectionError):
            return f"cannot be reached, or gave no reply ({type(error.__cause__).__name__})"
        if not isinstance(error, openai.APIStatusError):
            return "gave a reply that is not a chat completion"
        if error.status_code in (401, 403):
            # The body of this error often quotes part of the key.
            return f"refused access (HTTP {error.status_code}): set a valid {API_KEY_VARIABLE}"
        detail = error.response.text
        for secret in filter(None, self._secrets):
            detail = detail.replace(secret, "[secret]")
        return f"answered HTTP {error.status_code} {detail[:200]!r}"


def _checked(url: str) -> SplitResult:
    with suppress(ValueError):
        given = urlsplit(url)
        if given.scheme in ("http", "https") and given.hostname and given.port != 0:
            return given
    raise InputError("--judge-url must be an http or https URL, such as http://127.0.0.1:8001/v1.")
