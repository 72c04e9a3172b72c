"""The sampler, chain verification and paged attention, on NumPy arrays and PyTorch tensors.

Inputs are read in place, so they must be contiguous, of the stated type and on one device. Results
are of the same kind and on the same device. On CUDA the work goes on PyTorch's current stream.
NumPy has no bfloat16: there, give its bits as uint16.
"""

import numbers
import secrets
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from . import _core

__all__ = ["Sampled", "Verified", "paged_attention", "sample", "verify"]

Array = Any
"""A numpy.ndarray or a torch.Tensor. Neither library is a dependency."""


class Sampled(NamedTuple):
    ids: Array
    """int32 [batch]."""
    valid: Array
    """bool [batch]. False, with id 0, for a row with no eligible token, NaN or +infinity."""


class Verified(NamedTuple):
    ids: Array
    """int32 [batch, drafts + 1]: the kept drafts, one more token, then -1."""
    emitted: Array
    """int32 [batch]: the drafts kept."""
    accepted: Array
    """int32 [batch]: the drafts that passed their own test, even after a rejection."""
    valid: Array
    """bool [batch]. False if the last token could not be drawn."""


class _Call:
    """The arrays of one call. New ones are made like the first."""

    def __init__(self, name: str, first: Array, axes: int) -> None:
        if not hasattr(first, "__dlpack__") or first.ndim != axes:
            raise ValueError(f"{name} must be an array with {axes} axes")
        self.arrays = {name: first}
        self.batch = len(first)
        self._first = first
        self._cuda = getattr(first, "is_cuda", False)
        is_tensor = hasattr(first, "is_cuda")
        self._library = sys.modules["torch"] if is_tensor else first.__array_namespace__()

    def make(self, name: str, dtype: str | None, *shape: int) -> Array:
        kind = getattr(self._library, dtype) if dtype else self._first.dtype
        self.arrays[name] = self._library.empty(shape, dtype=kind, device=self._first.device)
        return self.arrays[name]

    def per_row(self, name: str, dtype: str, value: Array | float | None) -> None:
        if isinstance(value, numbers.Real):
            self.make(name, dtype, self.batch)[:] = value
        elif value is not None:
            self.arrays[name] = value

    def seeding(self, seed: Array | int | None, offset: Array | int) -> list[int]:
        """Takes whichever is an array, and returns the two as numbers."""
        scalars = []
        given = {"seed": secrets.randbits(64) if seed is None else seed, "offset": offset}
        for name, value in given.items():
            if not isinstance(value, numbers.Integral):
                self.arrays[name], value = value, 0
            scalars.append(int(value) % 2**64)
        return scalars

    def make_workspace(self) -> None:
        device = _core.Device.cuda if self._cuda else _core.Device.cpu
        with self._on_device():
            size = _core.workspace_bytes(device, self.batch, self._first.shape[-1])
        self.make("workspace", "uint8", size)

    def run(self, operation: Callable[..., None], *arguments: object) -> None:
        arrays = {name: _export(name, array) for name, array in self.arrays.items()}
        with self._on_device():
            stream = self._library.cuda.current_stream().cuda_stream if self._cuda else 0
            operation(stream, arrays, *arguments)

    def _on_device(self) -> Any:
        return self._library.cuda.device(self._first.device) if self._cuda else nullcontext()


def _export(name: str, array: Array) -> object:
    if not hasattr(array, "__dlpack__"):
        raise ValueError(f"{name} must be an array, not {type(array).__name__}")
    if hasattr(array, "is_cuda"):
        # Unlike __dlpack__, this makes no stream wait for another.
        return sys.modules["torch"].to_dlpack(array.detach())
    return array


def sample(
    logits: Array | None = None,
    *,
    probabilities: Array | None = None,
    temperature: Array | float | None = None,
    min_p: Array | float | None = None,
    top_k: Array | int | None = None,
    top_p: Array | float | None = None,
    joint: bool = False,
    seed: Array | int | None = None,
    offset: Array | int = 0,
) -> Sampled:
    """Draws a token from each row of [batch, vocabulary] logits or probabilities.

    Both are float32, and logits may be bfloat16. Each setting is one number or one for each row:
    int32 for `top_k`, 64-bit integers for `seed` and `offset`, and otherwise float32.
    """
    if (logits is None) == (probabilities is None):
        raise ValueError("give either logits or probabilities")
    name, scores = ("probabilities", probabilities) if logits is None else ("logits", logits)
    call = _Call(name, scores, 2)
    call.per_row("temperature", "float32", temperature)
    call.per_row("min_p", "float32", min_p)
    call.per_row("top_k", "int32", top_k)
    call.per_row("top_p", "float32", top_p)
    call.make_workspace()
    result = Sampled(call.make("ids", "int32", call.batch), call.make("valid", "bool", call.batch))
    call.run(_core.sample, joint, *call.seeding(seed, offset))
    return result


def verify(
    draft_probabilities: Array,
    draft_ids: Array,
    target_probabilities: Array,
    *,
    seed: Array | int | None = None,
    offset: Array | int = 0,
) -> Verified:
    """Chain verification of int32 [batch, drafts] ids.

    The probabilities are float32 [batch, drafts, vocabulary] and [batch, drafts + 1, vocabulary].
    """
    call = _Call("target_probabilities", target_probabilities, 3)
    call.arrays |= {"draft_probabilities": draft_probabilities, "draft_ids": draft_ids}
    call.make_workspace()
    result = Verified(
        call.make("ids", "int32", *target_probabilities.shape[:2]),
        call.make("emitted", "int32", call.batch),
        call.make("accepted", "int32", call.batch),
        call.make("valid", "bool", call.batch),
    )
    call.run(_core.verify, *call.seeding(seed, offset))
    return result


def paged_attention(
    queries: Array,
    keys: Array,
    values: Array,
    rows: Sequence[tuple[int, int, Sequence[int]]],
    *,
    scale: float | None = None,
    window: int = 0,
    sinks: Array | None = None,
) -> Array:
    """Causal attention over a cache that already holds the queries' own keys and values.

    `queries` is bfloat16 [tokens, heads, head_size], and so is the result. `keys` and `values` are
    bfloat16 [pages, page_size, kv_heads, head_size]. Each row is a sequence's first position, its
    count of queries, and its pages. `sinks` is float32 [heads].
    """
    call = _Call("queries", queries, 3)
    call.arrays |= {"keys": keys, "values": values} | ({} if sinks is None else {"sinks": sinks})
    output = call.make("output", None, *queries.shape)
    scale = queries.shape[-1] ** -0.5 if scale is None else scale
    call.run(_core.paged_attention, rows, scale, window)
    return output
