"""Ask an OpenAI-compatible endpoint many questions, a few at a time, with retries."""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from threading import Event
from typing import Any

import httpx
from pydantic import BaseModel, Field, ValidationError

from haltline.errors import InputError, JudgeError

API_KEY_VARIABLE = "HALTLINE_JUDGE_API_KEY"
DEFAULT_TIMEOUT = 60.0

_CONNECT_TIMEOUT = 5.0
_LONGEST_WAIT = 60.0
_FAILURES_IN_A_ROW = 8
# Statuses that can be about one question, such as one that is too long for the judge.
_REJECTED = (400, 413, 422)
_TRANSIENT = (408, 409, 429)

logger = logging.getLogger(__name__)


class _Message(BaseModel):
    content: str | None = None


class Reply(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Completion(BaseModel):
    choices: list[Reply] = Field(min_length=1)


@dataclass(frozen=True)
class _Failure:
    cause: str
    retry: bool = True
    retry_after: float | None = None


@dataclass(repr=False)
class Endpoint:
    base_url: str
    model: str
    api_key: str = ""
    timeout: float = DEFAULT_TIMEOUT
    concurrency: int = 8
    attempts: int = 4
    backoff: float = 1.0

    def __post_init__(self) -> None:
        if not (self.api_key.isascii() and self.api_key.isprintable()):
            raise InputError(f"{API_KEY_VARIABLE} holds a character that no key has. Set it again.")
        self.url = _chat_url(self.base_url)
        # Passwords and query strings stay out of reports, cache keys and errors.
        self.public_url = str(self.url.copy_with(userinfo=b"", query=None))
        self._has_answered = False

    def ask(self, questions: Sequence[dict[str, Any]]) -> Iterator[tuple[int, Reply | None]]:
        """Yield each chat body's index and reply as it arrives; None if that one failed."""
        client = httpx.Client(
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else {},
            timeout=httpx.Timeout(self.timeout, connect=min(self.timeout, _CONNECT_TIMEOUT)),
        )
        stopped = Event()
        pool = ThreadPoolExecutor(self.concurrency, thread_name_prefix="judge")
        failures = 0
        try:
            futures = {
                pool.submit(self._ask, client, q, stopped): n for n, q in enumerate(questions)
            }
            for future in as_completed(futures):
                result = future.result()
                if isinstance(result, Reply):
                    failures = 0
                    yield futures[future], result
                    continue
                failures += result.retry or not self._has_answered
                if failures >= _FAILURES_IN_A_ROW:
                    raise self._error(
                        f"failed {failures} times in a row, last with {result.cause}",
                        "Check the server, --judge-model and --judge-timeout",
                    )
                logger.warning("One verdict is unknown: the judge failed with %s", result.cause)
                yield futures[future], None
        finally:
            stopped.set()
            pool.shutdown(wait=False, cancel_futures=True)
            client.close()

    def _ask(self, client: httpx.Client, body: dict[str, Any], stopped: Event) -> Reply | _Failure:
        result = self._post(client, body)
        for retry in range(self.attempts - 1):
            if isinstance(result, Reply) or not result.retry:
                break
            wait = max(result.retry_after or 0, self.backoff * 2**retry)
            if stopped.wait(min(wait, _LONGEST_WAIT)):
                break
            result = self._post(client, body)
        return result

    def _post(self, client: httpx.Client, body: dict[str, Any]) -> Reply | _Failure:
        try:
            response = client.post(self.url, json={"model": self.model, **body})
        except httpx.RequestError as error:
            cause = f"{type(error).__name__} ({error})"
            no_connection = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
            if isinstance(error, no_connection) and not self._has_answered:
                raise self._error(
                    f"cannot be reached: {cause}", "Start it, or correct --judge-url"
                ) from error
            return _Failure(cause)
        if not response.is_success:
            return self._failure(response)
        try:
            reply = _Completion.model_validate_json(response.content).choices[0]
        except ValidationError:
            return _Failure("a reply that is not a chat completion")
        self._has_answered = True
        return reply

    def _failure(self, response: httpx.Response) -> _Failure:
        status, key = response.status_code, self.api_key
        if status in (401, 403):
            # The body of this error often quotes part of the key.
            raise self._error(
                f"refused access (HTTP {status})", f"Set {API_KEY_VARIABLE} to a valid key"
            )
        detail = response.text.replace(key, "[key]") if key else response.text
        cause = f"HTTP {status} {detail[:200]!r}"
        if status in _REJECTED:
            return _Failure(cause, retry=False)
        if status in _TRANSIENT or response.is_server_error:
            return _Failure(cause, retry_after=retry_after(response.headers.get("Retry-After", "")))
        raise self._error(
            f"answered {cause}", "Check --judge-model, and --judge-url, which usually ends in /v1"
        )

    def _error(self, cause: str, remedy: str) -> JudgeError:
        return JudgeError(f"The judge at {self.public_url} {cause}. {remedy}.")


def retry_after(header: str) -> float | None:
    """The seconds that a Retry-After header asks for, given as a number or as a date."""
    if header.replace(".", "", 1).isdecimal():
        return float(header)
    date = parsedate_tz(header)
    if date is None or not 1970 <= date[0] <= 9999:
        return None
    return max(0.0, mktime_tz(date) - time.time())


def _chat_url(base: str) -> httpx.URL:
    advice = "--judge-url must be an http or https URL, such as http://127.0.0.1:8001/v1."
    try:
        url = httpx.URL(base)
    except httpx.InvalidURL as error:
        raise InputError(advice) from error
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise InputError(advice)
    root = url.path.rstrip("/").removesuffix("/chat/completions") if url.path != "/" else "/v1"
    return url.copy_with(path=f"{root}/chat/completions")
