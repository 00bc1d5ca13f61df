"""Render a chat request exactly as vLLM's own route does."""

import asyncio
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from starlette.datastructures import State

from haltline.errors import InputError
from haltline.schema import first_problem


@dataclass(frozen=True)
class Rendered:
    ids: list[int]
    request: Any

    def sampling_params(self) -> Any:
        """They show what would steer the answer, a forced tool's grammar included."""
        from vllm.exceptions import VLLMClientError

        try:
            return self.request.to_sampling_params(1, {})
        except (VLLMClientError, ValueError, TypeError) as error:
            raise InputError(str(error)) from error


class ChatRenderer:
    def __init__(self, online_renderer: Any) -> None:
        self._renderer = online_renderer

    @classmethod
    async def without_engine(cls, args: Any, config: Any) -> "ChatRenderer":
        """As `vllm launch render` sets it up, which is as the server does."""
        from vllm.entrypoints.launchers.render.app_state import init_render_app_state

        state, quiet = State(), {"tool_server": None, "enable_log_requests": False}
        await init_render_app_state(config, state, Namespace(**vars(args) | quiet))
        return cls(state.online_renderer)

    def close(self) -> None:
        """Its threads would keep its copies of the tokenizer alive."""
        self._renderer.renderer.shutdown()

    @property
    def tokenizer(self) -> Any:
        return self._renderer.renderer.tokenizer

    @property
    def template_source(self) -> object:
        settings = getattr(self._renderer, "chat_template_config", self._renderer)
        return settings.chat_template or getattr(self.tokenizer, "chat_template", None)

    async def render(self, body: dict[str, Any]) -> Rendered:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        if body.get("tools") and not self._renderer.enable_auto_tools:
            # The tools are rendered all the same; only parsing the calls needs a parser.
            choice = body.get("tool_choice", "auto")
            body = {**body, "tool_choice": "none" if choice == "auto" else choice}
        try:
            request = await asyncio.to_thread(ChatCompletionRequest.model_validate, body)
            result = await self._renderer.render_chat(request)
        except ValidationError as error:
            raise InputError(first_problem(error)) from error
        except Exception as error:  # Templates and tokenizers each refuse in their own ways.
            raise InputError(str(error)) from error
        if not isinstance(result, tuple):
            raise InputError(result.error.message)
        (prompt,) = result[1]
        return Rendered(token_ids(prompt), request)


def token_ids(prompt: Any) -> list[int]:
    """A rendered prompt's ids, if they are all that the model will see."""
    if not isinstance(prompt, dict) or prompt.get("type") != "token":
        raise InputError("The safety monitor reads text only, and this prompt holds other input.")
    return list(prompt["prompt_token_ids"])
