"""Streaming replies to asyncio tasks."""

import asyncio
import itertools
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from typing_extensions import Unpack

from . import _core
from ._request import Conversation, Prompt, Request, parse
from .llm import ChatOptions, chat_fields
from .loading import EngineArgs, PathLike, load
from .outputs import RequestOutput
from .sampling_params import RequestOutputKind, SamplingParams


class AsyncLLM:
    """As `LLM`, for the tasks of one event loop at a time.

    Closing a stream, or cancelling the task that waits on it, cancels its request.
    """

    def __init__(self, model: PathLike, **options: Any) -> None:
        self._server = load(model, EngineArgs(**options))
        self._client = _core.Client(self._server)
        self._ids = itertools.count()
        self._queues: dict[int, asyncio.Queue[_core.Piece]] = {}

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        request = Request.completion(self._server, prompt, sampling_params)
        return self._stream(request, sampling_params, request_id)

    def chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[RequestOutput, None]:
        request = Request.chat(self._server, messages, sampling_params, chat_fields(options))
        return self._stream(request, sampling_params, request_id)

    async def check_health(self) -> None:
        """Raises if the device has failed, or a step does not end."""
        if fault := self._server.fault():
            raise RuntimeError(fault)

    async def post(self, path: str, body: str) -> AsyncGenerator[tuple[int, str], None]:
        """Calls one of the server's routes: yields its status, with its body or with events."""
        loop = asyncio.get_running_loop()
        key = next(self._ids)
        # Encoding a long prompt or compiling a grammar must not stall the other streams.
        sent = loop.run_in_executor(None, self._client.send, key, path, body)
        if not self._queues:
            loop.add_reader(self._client, self._dispatch)
        queue = self._queues[key] = asyncio.Queue()
        try:
            await asyncio.shield(sent)
            while True:
                piece = await queue.get()
                yield piece.status, piece.body
                if piece.last:
                    return
        finally:
            self._client.cancel(key)
            if not sent.done():
                sent.add_done_callback(lambda _: self._client.cancel(key))
            del self._queues[key]
            if not self._queues:
                loop.remove_reader(self._client)

    def _dispatch(self) -> None:
        for piece in self._client.receive(0):
            if queue := self._queues.get(piece.id):
                queue.put_nowait(piece)

    async def _stream(
        self, request: Request, params: SamplingParams | None, request_id: str | None
    ) -> AsyncGenerator[RequestOutput, None]:
        kind = params.output_kind if params else RequestOutputKind.CUMULATIVE
        name = request_id or uuid.uuid4().hex
        body = request.body(stream=kind != RequestOutputKind.FINAL_ONLY)
        async with aclosing(self.post(request.path, body)) as pieces:
            async for status, text in pieces:
                for event in text.split("\n\n"):
                    if (data := event.removeprefix("data: ")) not in ("", "[DONE]"):
                        reply = parse(data, status)
                        yield request.read(reply, name, delta=kind == RequestOutputKind.DELTA)
