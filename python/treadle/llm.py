"""Generating for many prompts at once."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar, cast

from tqdm.auto import tqdm
from typing_extensions import Unpack

from . import _core
from ._request import Conversation, Prompt, Request, parse
from .loading import EngineArgs, PathLike, load
from .outputs import RequestOutput
from .sampling_params import SamplingParams

T = TypeVar("T")
Params = SamplingParams | Sequence[SamplingParams] | None


class ChatOptions(TypedDict, total=False):
    """Further fields of a chat request, as the server takes them."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool
    continue_final_message: bool


def chat_fields(options: ChatOptions) -> dict[str, Any]:
    if unknown := options.keys() - ChatOptions.__annotations__.keys():
        raise TypeError(f"chat() got unexpected keyword arguments {sorted(unknown)}")
    return dict(options)


class LLM:
    """A model from a folder or the hub; `options` are those of `EngineArgs`.

    Threads may share it, and their requests then run together.
    """

    def __init__(self, model: PathLike, **options: Any) -> None:
        self._server = load(model, EngineArgs(**options))
        self._ids = itertools.count()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continues each prompt. The outputs are in the prompts' order."""
        return self._run(
            [prompts] if isinstance(prompts, str | Mapping) else prompts,
            sampling_params,
            lambda prompt, params: Request.completion(self._server, prompt, params),
            use_tqdm,
        )

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of several."""
        fields = chat_fields(options)
        single = len(messages) > 0 and isinstance(messages[0], str | Mapping)
        return self._run(
            cast(Sequence[Conversation], [messages] if single else messages),
            sampling_params,
            lambda conversation, params: Request.chat(self._server, conversation, params, fields),
            use_tqdm,
        )

    def _run(
        self,
        inputs: Sequence[T],
        params: Params,
        make_request: Callable[[T, SamplingParams | None], Request],
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        each = params if isinstance(params, Sequence) else [params] * len(inputs)
        if len(each) != len(inputs):
            raise ValueError(f"there are {len(inputs)} prompts but {len(each)} SamplingParams")
        client = _core.Client(self._server)
        running: dict[int, Request] = {}
        outputs: dict[int, RequestOutput] = {}

        def collect(milliseconds: int) -> None:
            for piece in client.receive(milliseconds):
                reply = parse(piece.body, piece.status)
                outputs[piece.id] = running.pop(piece.id).read(reply, str(piece.id))
                bar.update()

        with tqdm(total=len(inputs), desc="Processed prompts", disable=not use_tqdm) as bar:
            try:
                for given, its_params in zip(inputs, each, strict=True):
                    key = next(self._ids)
                    request = running[key] = make_request(given, its_params)
                    client.send(key, request.path, request.body(stream=False))
                    collect(0)
                while running:
                    collect(100)  # Python sees Ctrl-C between two waits.
            finally:
                for key in running:
                    client.cancel(key)
        return [outputs[key] for key in sorted(outputs)]
