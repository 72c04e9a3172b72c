"""What a request gives, under vLLM's names."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None
    """From 1. None for a token that is not among the likeliest asked for."""
    decoded_token: str


@dataclass
class CompletionOutput:
    """One of a request's `n` replies."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    reasoning: str = ""
    """Of a chat. It is not part of `text`, and neither are the calls."""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """In OpenAI's form."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    """None for a chat, or for token ids."""
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    finished: bool = False
    num_cached_tokens: int = 0
