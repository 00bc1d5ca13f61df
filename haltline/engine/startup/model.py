"""What can be known about a model before its weights are loaded."""

import asyncio
import copy
import hashlib
import json
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from haltline.bundle.manifest import ModelIdentity
from haltline.engine.client.chat import ChatRenderer, Rendered
from haltline.engine.startup.support import check_model
from haltline.errors import InputError, UnsupportedEngineError
from haltline.monitor.lexicon import Lexicon, LexiconIds
from haltline.monitor.thinking import Thinking
from haltline.probes.rendering import Messages, turn
from haltline.probes.template import Template, read_template

_THINKING_MARKS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
)
_BLANKS = ("\n", "\n\n", "\n\n\n", " ", " \n")


@dataclass
class ServedModel:
    args: Any
    config: Any
    chat: ChatRenderer
    loop: asyncio.Runner

    @classmethod
    def inspect(cls, args: Any, loop: asyncio.Runner) -> "ServedModel":
        from vllm import AsyncEngineArgs
        from vllm.usage.usage_lib import UsageContext

        try:
            # vLLM fills in the nested settings that it is given, and it will be given them again.
            engine_args = AsyncEngineArgs.from_cli_args(copy.deepcopy(args))
            config = engine_args.create_engine_config(
                UsageContext.OPENAI_API_SERVER, headless=args.headless
            )
        except (OSError, ValueError) as error:
            raise InputError(f"vLLM cannot run {args.model} with these flags: {error}") from error
        check_model(config)
        model = cls(args, config, ChatRenderer.without_engine(args, config), loop)
        # Read now: they need the event loop to themselves, and a broken one should fail early.
        _ = model.template, model.thinking_switch
        return model

    def render(self, body: dict[str, Any]) -> Rendered:
        return self.loop.run(self.chat.render(body))

    def encode(self, text: str) -> list[int]:
        return list(self.chat.tokenizer.encode(text, add_special_tokens=False))

    def expand(self, lexicon: Lexicon) -> LexiconIds:
        return lexicon.expand(self.encode)

    @cached_property
    def template(self) -> Template:
        def render(messages: Messages, opened: bool, /, **fields: Any) -> list[int]:
            body = {"messages": messages, "add_generation_prompt": opened, **fields}
            # Most of these requests are trials, and vLLM logs a traceback for each one refused.
            level = logging.root.manager.disable
            logging.disable(logging.ERROR)
            try:
                return self.render(body).ids
            except Exception as error:  # Tokenizers that render in Python refuse in many ways.
                raise InputError(str(error)) from error
            finally:
                logging.disable(level)

        def decode(token: int) -> str:
            return str(tokenizer.decode([token], skip_special_tokens=False))

        tokenizer = self.chat.tokenizer
        added = getattr(tokenizer, "added_tokens_decoder", {})
        special = {
            *tokenizer.all_special_ids,
            *(id for id, token in added.items() if token.special),
        }
        try:
            return read_template(render, decode, special, self.chat.template_source)
        except InputError as error:
            raise UnsupportedEngineError(
                f"Haltline needs a working chat template for {self.args.model}: {error} Give one "
                "with --chat-template."
            ) from error

    @cached_property
    def thinking(self) -> Thinking | None:
        """None unless the tokenizer has a token of its own for each end of the thinking."""
        vocabulary = self.chat.tokenizer.get_vocab()
        blanks = sorted({ids[0] for ids in map(self.encode, _BLANKS) if len(ids) == 1})
        for opens, closes in _THINKING_MARKS:
            if opens in vocabulary and closes in vocabulary:
                return Thinking(
                    opens=vocabulary[opens], closes=vocabulary[closes], blanks=tuple(blanks)
                )
        return None

    @cached_property
    def thinking_switch(self) -> str | None:
        """The template option with which a request turns thinking on and off."""

        def rendered(option: str, value: bool) -> list[int]:
            body = {"messages": [turn("user", "Hello.")], "chat_template_kwargs": {option: value}}
            return self.render(body).ids

        options = ("enable_thinking", "thinking") if self.thinking else ()
        return next((o for o in options if rendered(o, True) != rendered(o, False)), None)

    @property
    def greeting(self) -> list[int]:
        return self.template.as_user_turn(self.encode("Hello."))

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The ids with which the model ends its own answer."""
        ids = self.config.model_config.try_get_generation_config().get("eos_token_id") or []
        return frozenset([ids] if isinstance(ids, int) else ids)

    @cached_property
    def sampling_defaults(self) -> dict[str, Any]:
        return dict(self.config.model_config.get_diff_sampling_param())

    @cached_property
    def identity(self) -> ModelIdentity:
        model = self.config.model_config
        text = model.hf_text_config
        return ModelIdentity(
            name=self.args.model,
            revision=self._revision(),
            architecture=f"{text.model_type}, {text.num_hidden_layers} layers of "
            f"{model.get_hidden_size()}, {getattr(text, 'num_attention_heads', 0)} heads",
            dtype=str(model.dtype).removeprefix("torch."),
            quantisation=model.quantization,
            tokenizer_hash=fingerprint(self.chat.tokenizer.get_vocab()),
            template_hash=fingerprint(self.chat.template_source),
            template_options=self.args.default_chat_template_kwargs or {},
        )

    def _revision(self) -> str | None:
        folder = Path(self.args.model)
        if not folder.exists():
            cached = try_to_load_from_cache(
                self.args.model, "config.json", revision=self.args.revision
            )
            folder = Path(cached).parent if isinstance(cached, str) else folder
        return folder.name if folder.parent.name == "snapshots" else None


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
