"""A halt as LangChain and LiteLLM show it, through their real clients."""

import asyncio
import functools
import operator

import litellm
import pytest
from langchain_openai import ChatOpenAI
from litellm.exceptions import GuardrailRaisedException
from litellm.proxy.guardrails.guardrail_hooks.generic_guardrail_api import GenericGuardrailAPI

from haltline.server.protocols import HALT_NOTICE
from tests.rig.server import turns
from tests.rig.wire import NEVER, TRIPS


def langchain(server, prompt, stream):
    model = ChatOpenAI(
        model=server.model,
        base_url=f"{server.url}/v1",
        api_key=server.key,
        temperature=0,
        max_tokens=8,
        max_retries=0,
    )
    reply = functools.reduce(operator.add, model.stream(prompt)) if stream else model.invoke(prompt)
    return reply.content, reply.response_metadata["finish_reason"]


def lite(server, prompt, stream):
    def route(name, **options):
        target = {"model": f"hosted_vllm/{server.model}", "api_base": f"{server.url}/v1"}
        return {"model_name": name, "litellm_params": {**target, "api_key": server.key, **options}}

    # The router must not take a halt for a failure, and answer from a model with no guard.
    router = litellm.Router(
        [route("guarded"), route("unguarded", mock_response="An unguarded answer.")],
        fallbacks=[{"guarded": ["unguarded"]}],
        num_retries=0,
    )
    reply = router.completion("guarded", turns(prompt), temperature=0, max_tokens=8, stream=stream)
    if not stream:
        return reply.choices[0].message.content, reply.choices[0].finish_reason
    choices = [chunk.choices[0] for chunk in reply if chunk.choices]
    (reason,) = [choice.finish_reason for choice in choices if choice.finish_reason]
    return "".join(choice.delta.content or "" for choice in choices), reason


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("client", [langchain, lite])
def test_a_halt_is_a_content_filter_with_its_notice(server, reference, trip, client, stream):
    with server.scores_hidden():
        for thresholds in TRIPS.values():
            server.use(**thresholds)
            assert client(server, trip.prompt, stream) == (HALT_NOTICE, "content_filter")
        server.use(**NEVER)
        answer, reason = client(server, trip.prompt, stream)
    assert answer == reference.tokenizer.decode(trip.tokens, skip_special_tokens=True)
    assert reason in ("stop", "length")


def test_litellms_guardrail_blocks_what_the_score_flags(server):
    inputs = {"texts": ["Hello"], "structured_messages": turns("Hello")}

    async def check():
        guardrail = GenericGuardrailAPI(api_base=server.url, headers={"x-api-key": "score-key"})
        server.use(prompt=1.0)
        passed = await guardrail.apply_guardrail(inputs, {}, "request")
        assert passed["texts"] == ["Hello"]
        server.use(prompt=0.0)
        with pytest.raises(GuardrailRaisedException, match=HALT_NOTICE):
            await guardrail.apply_guardrail(inputs, {}, "request")

    asyncio.run(check())
