"""A Ray Serve application: one Treadle replica on each GPU, behind prefix-aware routing.

Usage, from this folder: serve run --working-dir . serve_app:build model=MODEL replicas=2 [gpus=0]
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from treadle import AsyncLLM

# Ray's public name for this class cannot be imported without vLLM or SGLang.
ROUTER = (
    "ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router"
    ".PrefixCacheAffinityRouter"
)
MAX_BODY_BYTES = 16 << 20
MAX_ROUTED_CHARACTERS = 16 << 10
REQUESTS_PER_REPLICA = 512


@dataclass
class Call:
    path: str
    body: str
    prompt: str
    """What the router matches against the prompts that each replica has had."""


class Replica:
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        self.llm = AsyncLLM(model, **options)

    async def __call__(self, call: Call) -> AsyncIterator[tuple[int, str]]:
        async with aclosing(self.llm.post(call.path, call.body)) as pieces:
            async for piece in pieces:
                yield piece

    async def check_health(self) -> None:
        await self.llm.check_health()


def refusal(status: int, message: str) -> Response:
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error"}}, status)


class Ingress:
    def __init__(self, replicas: Any) -> None:
        self.replicas = replicas.options(stream=True)

    async def __call__(self, request: Request) -> Response:
        if request.method != "POST":
            return refusal(405, "only the POST routes are served")
        data = bytearray()
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                return refusal(413, f"the body has over {MAX_BODY_BYTES} bytes")
        try:
            body = data.decode()
            fields = json.loads(body)
            prompt = [fields.get(name) for name in ("system", "messages", "prompt", "input")]
        except (ValueError, AttributeError, RecursionError):
            return refusal(400, "the body must be a JSON object")

        text = "".join(json.dumps(part) for part in prompt if part)[:MAX_ROUTED_CHARACTERS]
        pieces = self.replicas.remote(Call(request.url.path, body, text))
        try:
            status, first = await anext(pieces)
        except asyncio.CancelledError:
            pieces.cancel()
            raise
        if status != 200 or not fields.get("stream"):
            return Response(first, status, media_type="application/json")

        async def events() -> AsyncIterator[str]:
            try:
                yield first
                async for _, more in pieces:
                    yield more
            finally:
                pieces.cancel()

        return StreamingResponse(events(), media_type="text/event-stream")


def build(args: dict[str, Any]) -> Any:
    """Takes `model`, `replicas`, `gpus` for each replica, and `options`: AsyncLLM's, as JSON."""
    count = int(args.get("replicas", 1))
    replicas = serve.deployment(
        Replica,
        num_replicas=count,
        ray_actor_options={"num_gpus": float(args.get("gpus", 1))},
        max_ongoing_requests=REQUESTS_PER_REPLICA,
        request_router_config=RequestRouterConfig(
            request_router_class=ROUTER,
            request_router_kwargs={"imbalanced_threshold": 32, "do_eviction": True},
        ),
    ).bind(args["model"], json.loads(args.get("options", "{}")))
    ingress = serve.deployment(
        Ingress,
        max_ongoing_requests=count * REQUESTS_PER_REPLICA,
        ray_actor_options={"num_cpus": 0},
    )
    return ingress.bind(replicas)
