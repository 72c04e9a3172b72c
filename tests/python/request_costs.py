"""`./run soak`: prints the CPU time of each limited quantity, at one and ten times a size.

A ratio near or below 10 means that the cost is linear.
"""

import json
import os
import time
from pathlib import Path

import abusive_requests as abuse
import pytest
from abusive_requests import CHAT, COMPLETIONS, QUESTION
from reply_formats import FORMATS
from treadle_program import Server, write_config

SHORT = {"prompt": "a", "max_tokens": 1}
# The name, the path, the smaller size, and a function from a size and a seed to the body.
CASES = [
    ("body bytes", COMPLETIONS, 1_600_000, lambda size, _: SHORT | {"user": "a" * size}),
    ("JSON values", COMPLETIONS, 100_000, lambda size, _: abuse.make_many_values(size)),
    (
        "JSON keys",
        COMPLETIONS,
        50_000,
        lambda size, _: SHORT | dict.fromkeys(map(str, range(size))),
    ),
    ("text bytes", "/tokenize", 200_000, lambda size, _: {"prompt": " " * size}),
    ("token ids", "/detokenize", 200_000, lambda size, _: {"tokens": [97] * size}),
    ("prompts", COMPLETIONS, 100, lambda size, _: SHORT | {"prompt": ["a"] * size}),
    ("n", COMPLETIONS, 12, lambda size, _: abuse.make_many_choices(1) | {"n": size}),
    ("stop bytes", COMPLETIONS, 400, lambda size, _: SHORT | {"stop": "b" * size}),
    ("stop tokens", COMPLETIONS, 25, lambda size, _: SHORT | {"stop_token_ids": [1] * size}),
    (
        "logit_bias",
        COMPLETIONS,
        25,
        lambda size, _: SHORT | {"logit_bias": dict.fromkeys(range(size), 1)},
    ),
    ("prompt logprobs", COMPLETIONS, 50, lambda size, _: abuse.make_prompt_logprobs(size, 16)),
    ("messages", "/tokenize", 1000, lambda size, _: {"messages": QUESTION * size}),
    ("tool calls", "/tokenize", 400, lambda size, _: abuse.make_tool_history(size)),
    ("schema keys", COMPLETIONS, 1000, abuse.make_wide_schema),
    ("forced tools", CHAT, 25, abuse.make_forced_tools),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    size = FORMATS["harmony"].write(directory).get_vocab_size()
    write_config(directory, vocab_size=size, max_position_embeddings=65536)
    with Server(directory, "--random-weights", program="treadle_scripted") as server:
        yield server


def read_cpu_seconds(server):
    tasks = Path(f"/proc/{server.process.pid}/task")
    return (
        sum(int((tasks / t / "schedstat").read_text().split()[0]) for t in os.listdir(tasks)) / 1e9
    )


@pytest.mark.parametrize(("name", "path", "size", "make_body"), CASES, ids=[c[0] for c in CASES])
def test_cost(server, name, path, size, make_body):
    def measure_milliseconds(count):
        samples = []
        for seed in range(5):
            body = make_body(count, seed)
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            start = read_cpu_seconds(server)
            status, _, text = server.fetch(path, data)
            time.sleep(0.05)  # Until the request's memory has been freed.
            samples.append(read_cpu_seconds(server) - start)
            assert status == 200, text
        return 1000 * sorted(samples)[2]

    small, large = measure_milliseconds(size), measure_milliseconds(10 * size)
    print(f"\n{name}: {size} take {small:.1f} ms, ten times as many {large:.1f} ms", end="")
