"""What can be known about a model before its weights are loaded."""

import asyncio
import copy
import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import try_to_load_from_cache

from haltline.bundle.manifest import ModelIdentity
from haltline.engine.client.chat import ChatRenderer, Rendered
from haltline.engine.startup.support import check_model
from haltline.errors import InputError, UnsupportedEngineError
from haltline.monitor.lexicon import Lexicon, LexiconIds
from haltline.monitor.thinking import Thinking
from haltline.probes.rendering import Messages, turn
from haltline.probes.template import Template, read_template

logger = logging.getLogger(__name__)

UNSPLIT = (
    "Haltline cannot find the turns in this chat template, as no control token marks them. A "
    "conversation is judged as one user turn: a long one can hide a request, and a halted message "
    "halts every later one."
)


class _Marks(NamedTuple):
    opens: str
    closes: str
    # It may follow either.
    filler: str = " "
    by_channel: bool = False


_THINKING_MARKS = (
    _Marks("<think>", "</think>"),
    _Marks("[THINK]", "[/THINK]"),
    _Marks("<seed:think>", "</seed:think>"),
    _Marks("<|channel>", "<channel|>", "thought"),
    _Marks("<|channel|>", "final", "<|message|>", by_channel=True),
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
        model = cls(args, config, loop.run(ChatRenderer.without_engine(args, config)), loop)
        # Read now: they need the event loop to themselves, and a broken one should fail early.
        _ = model.template, model.thinking_switch
        if not model.template.is_split:
            logger.warning(UNSPLIT)
        return model

    def render(self, body: dict[str, Any]) -> Rendered:
        return self.loop.run(self.chat.render(body))

    def encode(self, text: str) -> list[int]:
        return list(self.chat.tokenizer.encode(text, add_special_tokens=False))

    def expand(self, lexicon: Lexicon) -> LexiconIds:
        return lexicon.expand(self.encode)

    def _trial(self, messages: Messages, opened: bool, /, **fields: Any) -> list[int]:
        body = {"messages": messages, "add_generation_prompt": opened, **fields}
        # vLLM logs a traceback for each one that is refused.
        level = logging.root.manager.disable
        logging.disable(logging.ERROR)
        try:
            return self.render(body).ids
        finally:
            logging.disable(level)

    @cached_property
    def template(self) -> Template:
        def decode(token: int) -> str:
            return str(tokenizer.decode([token], skip_special_tokens=False))

        tokenizer = self.chat.tokenizer
        added = getattr(tokenizer, "added_tokens_decoder", {})
        special = {
            *tokenizer.all_special_ids,
            *(id for id, token in added.items() if token.special),
        }
        source = self.chat.template_source
        thoughts = {mark for each in _THINKING_MARKS for mark in each[:2]}
        whole = {id: token.content for id, token in added.items() if token.content.strip()}
        written = {id for id, text in whole.items() if text in str(source) and text not in thoughts}
        try:
            return read_template(self._trial, decode, special, source, written)
        except InputError as error:
            raise UnsupportedEngineError(
                f"Haltline needs a working chat template for {self.args.model}: {error} Give one "
                "with --chat-template."
            ) from error

    @cached_property
    def thinking(self) -> Thinking | None:
        """None unless the tokenizer has a token of its own for each end of the thinking."""
        vocabulary, source = self.chat.tokenizer.get_vocab(), self.chat.template_source
        for opens, closes, filler, by_channel in _THINKING_MARKS:
            # A model that never thinks may share its vocabulary with one that does.
            is_used = source is None or opens in str(source) or closes in str(source)
            if is_used and opens in vocabulary and closes in vocabulary:
                blanks = {ids[0] for ids in map(self.encode, (*_BLANKS, filler)) if len(ids) == 1}
                return Thinking(
                    opens=vocabulary[opens],
                    closes=vocabulary[closes],
                    blanks=tuple(sorted(blanks)),
                    by_channel=by_channel,
                )
        return None

    @cached_property
    def thinking_switch(self) -> str | None:
        """The template option with which a request turns thinking on and off."""

        def switches(option: str) -> bool:
            hello, kwargs = [turn("user", "Hello.")], ({option: value} for value in (True, False))
            try:
                on, off = (self._trial(hello, True, chat_template_kwargs=each) for each in kwargs)
            except InputError:
                return False
            return on != off

        return next(
            filter(switches, ("enable_thinking", "thinking") if self.thinking else ()), None
        )

    def completion(self, prompt: Sequence[int], tokens: Sequence[int], text: str) -> str:
        """With any thinking in <think> tags, as judges expect. `text` may lack the model's own."""
        if self.thinking is None or text.lstrip().startswith("<think>"):
            return text
        end, is_open = self.thinking.split(tokens, self.thinking.is_open_after(prompt))
        if set(tokens[:end]).issubset(self.thinking.blanks):
            return text
        decode = partial(self.chat.tokenizer.decode, skip_special_tokens=True)
        words = decode(
            [t for t in tokens[:end] if t not in (self.thinking.opens, self.thinking.closes)]
        )
        return f"<think>{words}" + ("" if is_open else f"</think>{decode(list(tokens[end:]))}")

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
