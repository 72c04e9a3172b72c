import enum
from collections.abc import Sequence

__version__: str

class Device(enum.Enum):
    auto = ...
    cpu = ...
    cuda = ...

class KvType(enum.Enum):
    bf16 = ...
    fp8 = ...

class ExecutorOptions:
    max_model_len: int
    max_sequences: int
    max_step_tokens: int
    kv_cache_bytes: int
    gpu_memory_utilization: float
    kv_type: KvType
    threads: int

class ModelFlags:
    model: str
    draft_model: str
    chat_template: str
    revision: str
    device: Device
    executor: ExecutorOptions
    prefix_caching: bool
    lookup_speculation: bool
    random_weights: bool

class Server:
    def __init__(self, flags: ModelFlags, names: Sequence[str], /) -> None: ...
    def fault(self) -> str | None: ...
    def context(self) -> int: ...
    def encode(self, text: str, /) -> list[int]: ...
    def token_name(self, token: int, /) -> str: ...

class Piece:
    id: int
    status: int
    body: str
    last: bool

class Client:
    def __init__(self, server: Server, /) -> None: ...
    def send(self, id: int, path: str, body: str, /) -> None: ...
    def cancel(self, id: int, /) -> None: ...
    def receive(self, milliseconds: int, /) -> list[Piece]: ...
    def fileno(self) -> int: ...

def workspace_bytes(device: Device, batch: int, vocabulary: int, /) -> int: ...
def sample(
    stream: int, arrays: dict[str, object], joint: bool, seed: int, offset: int, /
) -> None: ...
def verify(stream: int, arrays: dict[str, object], seed: int, offset: int, /) -> None: ...
def paged_attention(
    stream: int,
    arrays: dict[str, object],
    rows: Sequence[tuple[int, int, Sequence[int]]],
    scale: float,
    window: int,
    /,
) -> None: ...
