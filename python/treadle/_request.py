"""Translates vLLM's offline types to and from the JSON of the server's routes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from . import _core
from .outputs import CompletionOutput, Logprob, RequestOutput
from .sampling_params import SamplingParams

Json = dict[str, Any]
Prompt = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]


def parse(text: str, status: int) -> Json:
    """A response or an event, unless it is an error."""
    reply: Json = json.loads(text)
    if "error" in reply:
        raise (ValueError if 400 <= status < 500 else RuntimeError)(reply["error"]["message"])
    return reply


def _plain(value: Any) -> Any:
    """NumPy's and PyTorch's numbers and arrays, as JSON has them."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a request cannot hold a {type(value).__name__}")
    return value.tolist()


def _sampling_fields(params: SamplingParams | None) -> Json:
    """With no parameters the checkpoint's own apply, as in vLLM."""
    fields = asdict(params) if params else {"max_tokens": SamplingParams.max_tokens}
    return fields | {"return_token_ids": True, "return_tokens_as_token_ids": True}


class Request:
    """One prompt or conversation, and its output so far."""

    def __init__(self, server: _core.Server, path: str, fields: Json, prompt: str | None) -> None:
        self.path = path
        self._server = server
        self._fields = fields
        self._top = fields.get("top_logprobs", fields.get("logprobs")) or 0
        self._output = RequestOutput("", prompt, [], [])
        self._choices: dict[int, CompletionOutput] = {}

    @classmethod
    def completion(
        cls, server: _core.Server, prompt: Prompt, params: SamplingParams | None
    ) -> "Request":
        given = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(given, Mapping) or not given.keys() & {"prompt", "prompt_token_ids"}:
            raise TypeError('a prompt is a string, or {"prompt_token_ids": [...]}')
        text, ids = given.get("prompt"), given.get("prompt_token_ids")
        fields = _sampling_fields(params) | {"cache_salt": given.get("cache_salt")}
        if fields["max_tokens"] is None:
            ids = server.encode(given["prompt"]) if ids is None else ids
            fields["max_tokens"] = max(1, server.context() - len(ids))
        fields["prompt"] = [text if ids is None else ids]
        return cls(server, "/v1/completions", fields, text)

    @classmethod
    def chat(
        cls, server: _core.Server, messages: Conversation, params: SamplingParams | None, more: Json
    ) -> "Request":
        fields = _sampling_fields(params) | more
        top = fields.get("logprobs")
        fields |= {"messages": messages, "logprobs": top is not None, "top_logprobs": top}
        return cls(server, "/v1/chat/completions", fields, None)

    def body(self, stream: bool) -> str:
        streaming = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
        fields = self._fields | (streaming if stream else {})
        fields.pop("output_kind", None)
        return json.dumps(fields, default=_plain, allow_nan=False)

    def read(self, reply: Json, request_id: str, *, delta: bool = False) -> RequestOutput:
        """Adds a response or an event. Later ones do not change the output that it returns."""
        output = self._output
        for part in (reply, *reply["choices"]):
            output.prompt_token_ids = part.get("prompt_token_ids", output.prompt_token_ids)
            if scores := part.get("prompt_logprobs"):
                output.prompt_logprobs = [row and self._prompt_logprobs(row) for row in scores]
        news = [self._read_choice(choice, delta) for choice in reply["choices"]]
        choices = [self._choices[index] for index in sorted(self._choices)]
        return replace(
            output,
            request_id=request_id,
            outputs=news if delta else choices,
            finished=sum(choice.finished() for choice in choices) == self._fields.get("n", 1),
            num_cached_tokens=reply["usage"]["prompt_tokens_details"]["cached_tokens"],
        )

    def _read_choice(self, choice: Json, delta: bool) -> CompletionOutput:
        index, tokens = choice["index"], choice["token_ids"]
        before = self._choices.get(index, CompletionOutput(index))
        kept = CompletionOutput(index) if delta else before
        message = choice.get("message") or choice.get("delta") or {}
        after = CompletionOutput(
            index,
            text=kept.text + (choice.get("text") or message.get("content") or ""),
            token_ids=kept.token_ids + tokens,
            finish_reason=choice["finish_reason"],
            stop_reason=choice.get("stop_reason"),
            reasoning=kept.reasoning + message.get("reasoning", ""),
            tool_calls=_join_calls(kept.tool_calls, message.get("tool_calls", [])),
        )
        if choice["logprobs"] is not None:
            rows = self._logprobs(choice["logprobs"])
            after.logprobs = (kept.logprobs or []) + rows
            after.cumulative_logprob = (before.cumulative_logprob or 0.0) + sum(
                row[token].logprob for row, token in zip(rows, tokens, strict=True)
            )
        self._choices[index] = after
        return after

    def _logprobs(self, scores: Json) -> list[dict[int, Logprob]]:
        """In both routes' rows the likeliest come first, and then the token drawn."""
        rows = scores.get("top_logprobs") or [
            {entry["token"]: entry["logprob"] for entry in (*drawn["top_logprobs"], drawn)}
            for drawn in scores.get("content", [])
        ]
        return [
            dict(
                self._entry(name, logprob, rank if rank <= self._top else None)
                for rank, (name, logprob) in enumerate(row.items(), start=1)
            )
            for row in rows
        ]

    def _prompt_logprobs(self, row: Json) -> dict[int, Logprob]:
        return dict(self._entry(name, it["logprob"], it["rank"]) for name, it in row.items())

    def _entry(self, name: str, logprob: float, rank: int | None) -> tuple[int, Logprob]:
        token = int(name.removeprefix("token_id:"))
        return token, Logprob(logprob, rank, self._server.token_name(token))


def _join_calls(calls: list[Json], pieces: list[Json]) -> list[Json]:
    """A piece with no id has more of the last call's arguments."""
    joined = list(calls)
    for piece in pieces:
        if "id" in piece or not joined:
            joined.append(piece)
        else:
            function = joined[-1]["function"]
            arguments = function["arguments"] + piece["function"]["arguments"]
            joined[-1] = joined[-1] | {"function": function | {"arguments": arguments}}
    return joined
