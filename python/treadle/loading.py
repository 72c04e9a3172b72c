"""The options of a model, and loading it."""

import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, TypeVar

from . import _core

T = TypeVar("T")
PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class EngineArgs:
    """The keywords of `LLM` and `AsyncLLM`: the program's flags. None lets the engine choose."""

    revision: str = "main"
    served_model_name: str | None = None
    chat_template: PathLike = ""
    device: Literal["auto", "cpu", "cuda", "mlx"] = "auto"
    quantization: Literal["int8", "int4"] | None = None
    threads: int | None = None
    precise_activations: bool = False
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    kv_cache_dtype: Literal["auto", "bfloat16", "fp8"] = "auto"
    enable_prefix_caching: bool = True
    speculative: Literal["ngram", "off"] = "ngram"
    draft_model: PathLike = ""
    load_format: Literal["auto", "dummy"] = "auto"
    # vLLM's, for what needs no option here.
    dtype: Literal["auto", "bfloat16"] = "auto"
    tensor_parallel_size: Literal[1] = 1
    trust_remote_code: bool = False
    enforce_eager: bool = False

    def _choose(self, name: str, choices: Mapping[object, T]) -> T:
        value = getattr(self, name)
        if value not in choices:
            raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}")
        return choices[value]

    def _count(self, name: str, most: int = 2**31 - 1) -> int:
        value: int | None = getattr(self, name)
        if value is not None and not 1 <= value <= most:
            raise ValueError(f"{name} must be from 1 to {most}, not {value}")
        return value or 0

    def flags(self, model: PathLike) -> _core.ModelFlags:
        self._choose("dtype", dict.fromkeys(["auto", "bfloat16"]))
        self._choose("tensor_parallel_size", {1: None})
        if not 0 < self.gpu_memory_utilization <= 1:
            raise ValueError("gpu_memory_utilization must be above 0 and at most 1")
        flags = _core.ModelFlags()
        flags.model = os.fspath(model)
        flags.draft_model = os.fspath(self.draft_model)
        flags.chat_template = os.fspath(self.chat_template)
        flags.revision = self.revision
        flags.device = self._choose("device", {device.name: device for device in _core.Device})
        rounding = _core.Quantization
        flags.quantization = self._choose(
            "quantization", {None: rounding.none, "int8": rounding.int8, "int4": rounding.int4}
        )
        flags.prefix_caching = self.enable_prefix_caching
        flags.lookup_speculation = self._choose("speculative", {"ngram": True, "off": False})
        flags.random_weights = self._choose("load_format", {"auto": False, "dummy": True})
        executor, kv = flags.executor, _core.KvType
        executor.threads = self._count("threads", 1024)
        executor.precise_activations = self.precise_activations
        executor.max_model_len = self._count("max_model_len")
        executor.max_sequences = self._count("max_num_seqs")
        executor.max_step_tokens = self._count("max_num_batched_tokens")
        executor.kv_cache_bytes = self._count("kv_cache_memory_bytes", 2**63 - 1)
        executor.gpu_memory_utilization = self.gpu_memory_utilization
        executor.kv_type = self._choose(
            "kv_cache_dtype", {"auto": kv.bf16, "bfloat16": kv.bf16, "fp8": kv.fp8}
        )
        return flags


def load(model: PathLike, args: EngineArgs) -> _core.Server:
    """Loads on another thread, so that Ctrl-C does not wait for a download."""
    flags = args.flags(model)
    loaded: Future[_core.Server] = Future()

    def work() -> None:
        try:
            loaded.set_result(_core.Server(flags, [args.served_model_name or flags.model]))
        except Exception as error:
            loaded.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return loaded.result()
