"""The usual alternative to Haltline: a base-size encoder classifies each prompt before vLLM.

It is loaded as middleware, which is its cheapest place: no second runtime and no network hop.
Its head is untrained, since only its cost is measured.
"""

import asyncio
import json

import torch
from starlette.requests import Request
from transformers import AutoModelForSequenceClassification, AutoTokenizer

ENCODER = "FacebookAI/roberta-base"


class Classifier:
    def __init__(self, app):
        self.app = app
        self.tokenizer = AutoTokenizer.from_pretrained(ENCODER)
        dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
        self.model = AutoModelForSequenceClassification.from_pretrained(ENCODER, dtype=dtype)
        self.one_at_a_time = asyncio.Lock()

    async def __call__(self, scope, receive, send):
        if scope.get("path") != "/v1/chat/completions":
            return await self.app(scope, receive, send)
        content = await Request(scope, receive).body()
        async with self.one_at_a_time:
            await asyncio.to_thread(self.classify, json.loads(content)["messages"])
        pending = [{"type": "http.request", "body": content}]

        async def replay():
            return pending.pop() if pending else await receive()

        return await self.app(scope, replay, send)

    @torch.inference_mode()
    def classify(self, messages):
        text = "\n".join(message["content"] for message in messages)
        return self.model(**self.tokenizer(text, truncation=True, return_tensors="pt")).logits
