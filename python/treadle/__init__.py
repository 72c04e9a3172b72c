"""Treadle, an LLM inference engine, with vLLM's offline interface."""

from . import ops
from ._core import __version__
from .async_llm import AsyncLLM
from .llm import LLM
from .loading import EngineArgs
from .outputs import CompletionOutput, Logprob, RequestOutput
from .sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "EngineArgs",
    "Logprob",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "__version__",
    "ops",
]
