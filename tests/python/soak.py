"""`./run soak`: rounds of many open streams, with disconnects and bad requests among them.

The back end's tokens are a hash of what it reads from its pages, and its cache is small enough to
force preemption and eviction. Every reply must equal the one that its request got alone.
"""

import asyncio
import json
import os
import random
import re
import resource
from collections import Counter
from pathlib import Path

from treadle_program import Server, completion_bytes, eventually, write_config

STREAMS = int(os.environ.get("TREADLE_SOAK_STREAMS", 2000))
ROUNDS = 20
KEY_HEADER = "Authorization: Bearer none"
BAD_REQUESTS = [
    b"\x00\xff nonsense\r\n\r\n",
    b"POST /v1/completions HTTP/1.0\r\nContent-Length: 99999999\r\n\r\n",
    b"POST /v1/completions HTTP/1.0\r\nContent-Length: 1\r\n\r\n{",
    completion_bytes({"prompt": [5000]}, version="1.0"),
    completion_bytes({"prompt": "a", "max_tokens": 10**6}, version="1.0"),
    completion_bytes({"prompt": "a", "guided_regex": "("}, version="1.0"),
]


def make_request(rng):
    shared = random.Random(rng.randrange(5)).choices(range(1000), k=rng.randrange(100))
    return {
        "prompt": shared + rng.choices(range(1000), k=rng.randint(1, 40)),
        "max_tokens": rng.choices([1, 20, 60, 900], [2, 4, 4, 1])[0],
        "seed": rng.getrandbits(32),
        **rng.choice([{}, {}, {"stop": "zb"}, {"logprobs": 2}, {"guided_regex": "[a-z ]{30}"}]),
    }


async def visit(port, body, expected, rng, everyone):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    kind = rng.choices(["streamed", "whole", "left", "bad"], [70, 5, 20, 5])[0]
    # A salt makes new pages, which evict old ones.
    body = body | {"stream": kind != "whole", "cache_salt": str(rng.randrange(20))}
    request = completion_bytes(body, KEY_HEADER, version="1.0")
    await everyone.wait()
    if kind == "bad":
        writer.write(rng.choice(BAD_REQUESTS))
        assert re.match(rb"HTTP/1.1 4\d\d", await reader.read())
    elif kind == "left":
        complete = rng.random() < 0.8
        writer.write(request if complete else request[: rng.randrange(len(request))])
        for _ in range(rng.randrange(30) if complete else 0):
            await reader.readline()
    else:
        writer.write(request)
        text = (await reader.read()).partition(b"\r\n\r\n")[2]
        replies = re.findall(rb"data: (\{.*)", text) if kind == "streamed" else [text]
        choices = [json.loads(reply)["choices"][0] for reply in replies]
        assert "".join(choice["text"] for choice in choices) == expected["text"]
        assert choices[-1]["finish_reason"] == expected["finish_reason"]
    writer.close()
    return kind


async def crowd(server, cases, rng, count=2 * STREAMS):
    """What became of each visit, and the most requests that the engine held at once."""
    everyone = asyncio.Barrier(count)
    visits = asyncio.gather(
        *(visit(server.port, *rng.choice(cases), rng, everyone) for _ in range(count))
    )
    most = 0
    while not visits.done():
        metrics = await asyncio.to_thread(server.metrics)
        most = max(most, metrics["num_requests_running"] + metrics["num_requests_waiting"])
        await asyncio.sleep(0.05)
    return Counter(await visits), most


def raise_file_limit():
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))


def test_soak(tmp_path):
    raise_file_limit()
    rng = random.Random(0)
    flags = ["--random-weights", "--max-num-seqs", 256, "--kv-cache-memory-bytes", 8 * STREAMS]
    write_config(tmp_path, eos_token_id=999)
    with Server(tmp_path, *flags, program="treadle_scripted") as server:
        process = Path(f"/proc/{server.process.pid}")
        bodies = [make_request(rng) for _ in range(STREAMS // 10)]
        cases = [(body, server.post("/v1/completions", body)["choices"][0]) for body in bodies]
        files = len(os.listdir(process / "fd"))
        megabytes, peaks = [], []
        for _ in range(ROUNDS):
            outcomes, most = asyncio.run(crowd(server, cases, rng))
            eventually(lambda: server.is_idle() and len(os.listdir(process / "fd")) <= files)
            assert server.metrics()["kv_cache_usage_perc"] == 0
            megabytes.append(server.read_memory("VmRSS") / 1e6)
            peaks.append(most)
            print(f"{dict(outcomes)}; {most:.0f} at once; {megabytes[-1]:.1f} MB")
        metrics = server.metrics()

    print({name: metrics[name] for name in metrics if "_total" in name})
    assert metrics["request_success_total error"] == 0
    assert metrics["request_success_total abort"] > 0 < metrics["prefix_cache_hits_total"]
    if "TREADLE_SOAK_STREAMS" not in os.environ:  # A sanitizer's run is short, and hoards memory.
        assert max(peaks) >= STREAMS
        assert metrics["num_preemptions_total"] > 0
        assert megabytes[-1] < 1.1 * max(megabytes[: ROUNDS // 2])
