"""Stands in for the engine's generate(): every answer passes through here."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from haltline.bundle.policies import LivePolicy
from haltline.engine import hooks
from haltline.engine.client.chat import token_ids
from haltline.engine.client.constraints import constraints_of, forges_turns
from haltline.engine.client.images import NO_IMAGES, Images
from haltline.engine.client.prefills import AdmittedPrompt, Ask, check_length, check_other_prompts
from haltline.engine.client.reader import Reader
from haltline.engine.messages import with_ticket
from haltline.errors import InputError
from haltline.monitor.decision import Decision
from haltline.monitor.lookout import compile_lookout
from haltline.server.generation import Generation
from haltline.server.history import History, Json
from haltline.server.media import has_images
from haltline.server.omission import Candidate, Omission
from haltline.server.passages import passages_of
from haltline.server.prefix_cache import reader_for
from haltline.server.release import Outputs
from haltline.server.rerender import Rerenderer, until_hang_up, wanted_prompt
from haltline.server.review.panel import Panel


@dataclass
class Call:
    """One HTTP request. It may hold several prompts and choices."""

    policy: LivePolicy
    body: Json
    # Its route has a form for a halt.
    covered: bool = True
    # The prompts are completions, and not rendered chats.
    raw: bool = False
    # `messages` holds a conversation for each choice.
    batch: bool = False
    # The reply will carry the scores, so it needs every margin and waits for the verdict.
    exposed: bool = False
    # And the prompt as it was judged, for the inspector.
    explained: bool = False
    shares_cache: bool = False
    # None where no message can be left out.
    renderer: Rerenderer | None = None
    ask: Ask | None = None
    # By the choice's index in the reply.
    decisions: dict[int, Decision] = field(default_factory=dict)
    choice_count: int = 0


current_call: ContextVar[Call | None] = ContextVar("haltline_call", default=None)


class Guard:
    def __init__(
        self,
        reader: Reader,
        policy: LivePolicy,
        panel: Panel,
        observe: Callable[[Decision, Json], None],
        allow_prompt_logprobs: bool = False,
    ) -> None:
        self.reader = reader
        self.policy = policy
        self.panel = panel
        self.observe = observe
        self._allow_prompt_logprobs = allow_prompt_logprobs
        compile_lookout()
        hooks.replace_generate(reader.engine, self.generate)

    def generate(
        self, prompt: Any, sampling_params: Any, request_id: str, **options: Any
    ) -> Outputs:
        """Not a generator itself, so that a refusal becomes a 400 before a stream has begun."""
        from vllm.exceptions import VLLMValidationError

        if (wanted := wanted_prompt.get()) is not None:
            wanted.set_result(prompt)
            return until_hang_up()
        call = current_call.get() or Call(self.policy, {}, covered=False)
        reader = reader_for(self.reader, call.policy, call.shares_cache)
        admit, first = partial(self._admit, call, reader, options), call.choice_count
        body = call.body | {"messages": call.body["messages"][first]} if call.batch else call.body
        try:
            self._check(call, sampling_params)
            sent = admit(History(body), prompt, sampling_params)
        except InputError as error:
            if call.policy.enforcing:
                raise VLLMValidationError(str(error)) from error
            params = with_ticket(sampling_params, None)
            unjudged: Outputs = reader.stock_generate(prompt, params, request_id, **options)
            return unjudged
        call.choice_count += sampling_params.n

        def numbered(decision: Decision) -> Decision:
            return replace(decision, choice=first + decision.choice) if first else decision

        def tell(decision: Decision) -> None:
            call.decisions[first + decision.choice] = numbered(decision)

        def record(decision: Decision, judged: Json) -> None:
            self.observe(numbered(decision), judged)

        generation = Generation(request_id, sampling_params, options, call.exposed, tell, record)
        # A later round of built-in tools has more in its prompt than the request holds.
        can_shorten = sent.history.earlier or sent.admitted.constraints.passages
        if call.renderer is None or (first and not call.batch) or not can_shorten:
            return generation.as_it_is(sent)
        run = generation.leaving_out if call.policy.enforcing else generation.shadowing
        return run(sent, Omission(call.renderer, admit, sampling_params))

    def _check(self, call: Call, params: Any) -> None:
        if not call.covered:
            raise InputError("The safety monitor does not cover this route, so it is off.")
        if not call.policy.enforcing:
            return
        reads_back = params.prompt_logprobs is not None or params.prompt_logprob_token_ids
        if (reads_back or call.body.get("echo")) and not self._allow_prompt_logprobs:
            raise InputError(
                "echo and prompt_logprobs are off on this server, because repeated calls rebuild "
                "an answer without the safety monitor."
            )
        # vLLM renders their next round from the conversation as it was sent.
        if not call.batch and any(d.left_out or d.dropped for d in call.decisions.values()):
            raise InputError(
                "Built-in tools cannot run while the conversation holds a halted or dropped "
                "message. Remove it, and send the request again."
            )

    def _admit(
        self, call: Call, reader: Reader, options: Json, history: History, prompt: Any, params: Any
    ) -> Candidate:
        ids, images = self._contents(history.body, prompt)
        if not ids:
            raise InputError("The prompt is empty.")
        forged = not call.raw and forges_turns(reader.template, history.body)
        constraints = constraints_of(
            reader.template, ids, params, raw=call.raw, forged=forged, body=history.body
        )
        if not constraints.untemplated:
            passages = passages_of(reader, call.policy, history, ids, forged)
            constraints = replace(constraints, passages=passages)
        if call.policy.enforcing:
            if "prompt" in call.policy.thresholds and not constraints.untemplated:
                check_length(reader, ids)
            check_other_prompts(reader, constraints)
        routing = {k: value for k, value in options.items() if k in ("lora_request", "priority")}
        routing["cache_salt"] = prompt.get("cache_salt")
        admitted = AdmittedPrompt(
            reader, call.policy, ids, constraints, routing, images, call.ask, history.body
        )
        return Candidate(history, prompt, admitted)

    def _contents(self, body: Json, prompt: Any) -> tuple[list[int], Images]:
        """Admission has applied --images, so only the images that it could see get through."""
        is_multimodal = isinstance(prompt, dict) and prompt.get("type") == "multimodal"
        if not is_multimodal or not has_images(body):
            return token_ids(prompt), NO_IMAGES
        if self.reader.engine.model_config.multimodal_config.mm_processor_cache_type == "shm":
            raise InputError(
                "The safety monitor sends an image to the engine more than once, which "
                "--mm-processor-cache-type shm does not allow. Serve with lru."
            )
        return list(prompt["prompt_token_ids"]), Images.of(prompt)
