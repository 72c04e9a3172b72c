"""Time chat templates on conversations of one size and of ten times that size, in CPU seconds.

Usage: ./run build chat_driver && ./run exec python bench/chat_template.py TEMPLATE.jinja...

Each cell has both times in milliseconds. A `!` marks a conversation that was rejected.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

DRIVER = Path(__file__).resolve().parents[1] / "build/bin/chat_driver"
Json = dict[str, Any]
SYSTEM = {"role": "system", "content": "a" * 100}
USER = {"role": "user", "content": "Hello"}
ANSWER = {"role": "assistant", "content": "Hi"}


def make_tool_step(call_ids: range, arguments: str = '{"path": "a"}') -> list[Json]:
    function = {"name": "f", "arguments": arguments}
    calls = [{"id": f"id{i}", "type": "function", "function": function} for i in call_ids]
    results = [{"role": "tool", "tool_call_id": f"id{i}", "content": "ok"} for i in call_ids]
    return [{"role": "assistant", "tool_calls": calls}, *results]


def make_tool(name: str, property_count: int) -> Json:
    properties = {f"p{i}": {"type": "string"} for i in range(property_count)}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def make_tool_loop(count: int, after_each: list[Json]) -> Json:
    steps = [[*make_tool_step(range(i, i + 1)), *after_each] for i in range(count)]
    return {"messages": [USER, *(message for step in steps for message in step)]}


def make_tool_list(count: int) -> Json:
    return {"messages": [USER], "tools": [make_tool(f"f{i}", 3) for i in range(count)]}


def make_wide_call(key_count: int) -> Json:
    arguments = json.dumps({f"k{i}": i for i in range(key_count)})
    return {"messages": [USER, *make_tool_step(range(1), arguments)]}


# Each workload's base size, and the request of a given size.
WORKLOADS: dict[str, tuple[int, Callable[[int], Json]]] = {
    "turns": (1000, lambda n: {"messages": [USER, ANSWER] * n + [USER]}),
    "system": (
        1000,
        lambda n: {"messages": [SYSTEM] * n + [USER]},
    ),
    "calls": (1000, lambda n: make_tool_loop(n, [])),
    "calls+answers": (500, lambda n: make_tool_loop(n, [ANSWER, USER])),
    "parallel calls": (50, lambda n: {"messages": [USER, *make_tool_step(range(n))]}),
    "tools": (
        1000,
        make_tool_list,
    ),
    "schema keys": (2000, lambda n: {"messages": [USER], "tools": [make_tool("f", n)]}),
    "argument keys": (10_000, make_wide_call),
    "text bytes": (1_500_000, lambda n: {"messages": [{**USER, "content": "ab " * (n // 3)}]}),
}


def time_rendering(directory: str, request: Json) -> str:
    line = json.dumps({"folder": directory, **request})
    result = json.loads(subprocess.check_output([DRIVER], input=line, text=True))
    return "!" if "error" in result else f"{result['seconds'] * 1e3:.1f}"


def print_row(cells: list[str]) -> None:
    print("".join(f"{cell:16}" for cell in cells), flush=True)


print_row(["", *WORKLOADS])
print_row(["base size", *(str(size) for size, _ in WORKLOADS.values())])
for path in map(Path, sys.argv[1:]):
    with tempfile.TemporaryDirectory() as directory:
        shutil.copyfile(path, Path(directory) / "chat_template.jinja")
        config = {"bos_token": "<s>", "eos_token": "</s>"}
        (Path(directory) / "tokenizer_config.json").write_text(json.dumps(config))
        cells = [
            " / ".join(time_rendering(directory, make(size * scale)) for scale in (1, 10))
            for size, make in WORKLOADS.values()
        ]
    print_row([path.stem, *cells])
