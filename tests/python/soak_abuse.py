"""`./run soak`: the soak's streams from one key, among abusive requests from another.

The server has a memory cap. A third key must get a one-token reply within a second throughout.
"""

import asyncio
import contextlib
import multiprocessing
import os
import random
import resource
import time
from collections import Counter

import abusive_requests as abuse
from abusive_requests import CHAT, COMPLETIONS, MESSAGES, format_request
from reply_formats import FORMATS
from soak import STREAMS, crowd, make_request, raise_file_limit
from treadle_program import Server, eventually, read_until, write_config

SANITIZED = "TREADLE_SOAK_STREAMS" in os.environ
MEMORY_CAP = 2 << 30
ROUND_COUNT = 2 if SANITIZED else 6
ATTACK_SECONDS = 15
VOCABULARY_SIZE = 1000


def make_attacks(seed):
    """For each kind: the number of connections, what each sends, and the statuses it may get."""

    def repeat(count, path, make_body, *statuses):
        requests = [format_request(path, make_body(i), "abuse") for i in range(count)]
        return requests, {*statuses, 429}

    nested = {"prompt": "a", "max_tokens": 6000, "guided_grammar": abuse.NESTED_GRAMMAR, "n": 8}
    marker = abuse.make_continued_tool_use("TREADLE_CONTINUES_HERE ")
    upload = format_request(COMPLETIONS, b" " * (15 << 20), "abuse", content_length=16 << 20)
    gzip = b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: gzip\r\n\r\nGET / HTTP/1.1\r\n\r\n"
    return {
        "marker": repeat(2, MESSAGES, lambda _: marker, 200, 400),
        "nested grammar": repeat(4, COMPLETIONS, lambda _: nested, 200, 400),
        "prompt logprobs": repeat(2, COMPLETIONS, lambda _: abuse.make_prompt_logprobs(1000), 200),
        "wide schema": repeat(
            4, COMPLETIONS, lambda i: abuse.make_wide_schema(12_000, f"{seed}{i}"), 200, 400
        ),
        "forced tools": repeat(
            4, CHAT, lambda i: abuse.make_forced_tools(100, f"{seed}{i}"), 200, 400
        ),
        "tool history": repeat(4, CHAT, lambda _: abuse.make_tool_history(4000), 400),
        "many values": repeat(2, COMPLETIONS, lambda _: abuse.make_many_values(1_000_000), 200),
        "too many values": repeat(2, COMPLETIONS, lambda _: abuse.make_many_values(5_000_000), 400),
        "choices": repeat(16, COMPLETIONS, lambda _: abuse.make_many_choices(2000), 200),
        "upload": ([upload] * 64, {429}),
        "idle": ([b"POST /v1/comp"] * 500, set()),
        "gzip": ([gzip] * 4, {400}),
    }


async def send_attack(port, name, request, statuses, outcomes):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        with contextlib.suppress(ConnectionError):
            for start in range(0, len(request), 1 << 20):
                writer.write(request[start : start + (1 << 20)])
                await writer.drain()
            if line := await reader.readline():
                outcomes[name, int(line.split()[1])] += 1
                assert int(line.split()[1]) in statuses, (name, line, await reader.read(1000))
            while await reader.read(1 << 20):
                pass
    finally:
        writer.transport.abort()


async def run_round(server, cases, rng):
    """Attacks that are unfinished after ATTACK_SECONDS are disconnected."""
    outcomes = Counter()
    async with asyncio.TaskGroup() as group:
        tasks = []
        for name, (requests, statuses) in make_attacks(rng.getrandbits(16)).items():
            for request in requests:
                attack = send_attack(server.port, name, request, statuses, outcomes)
                task = group.create_task(attack)
                if SANITIZED or name != "nested grammar":  # It is slow only near its end.
                    tasks.append(task)
            await asyncio.sleep(0.3)
        group.create_task(crowd(server, cases, rng, count=STREAMS))
        await asyncio.sleep(ATTACK_SECONDS)
        for task in tasks:
            task.cancel()
    return outcomes


def probe_latency(server, stop, results):
    """Runs in a process of its own, so that the load generator does not delay it."""
    request = format_request(COMPLETIONS, {"prompt": "a", "max_tokens": 1}, "probe")
    latencies = []
    try:
        while not stop.wait(0.05):
            start = time.monotonic()
            with server.connect(request) as connection:
                assert read_until(connection).startswith(b"HTTP/1.1 200")
            latencies.append(time.monotonic() - start)
    except Exception as error:
        results.put(repr(error))
    else:
        results.put(sorted(latencies))


def cap_memory():
    if not SANITIZED:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


def test_soak_among_abusive_requests(tmp_path):
    raise_file_limit()
    rng = random.Random(1)
    tokenizer = FORMATS["harmony"].write(write_config(tmp_path, eos_token_id=999))
    tokenizer.add_tokens([f" w{i}" for i in range(tokenizer.get_vocab_size(), VOCABULARY_SIZE)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    flags = ["--random-weights", "--max-num-seqs", 256, "--api-key", "none", "abuse", "probe"]
    with Server(tmp_path, *flags, program="treadle_scripted", preexec_fn=cap_memory) as server:
        bodies = [make_request(rng) for _ in range(STREAMS // 10)]
        cases = [(body, server.post(COMPLETIONS, body)["choices"][0]) for body in bodies]
        context = multiprocessing.get_context("fork")
        stop, results = context.Event(), context.Queue()
        probe = context.Process(target=probe_latency, args=(server, stop, results), daemon=True)
        probe.start()
        for _ in range(ROUND_COUNT):
            outcomes = asyncio.run(run_round(server, cases, rng))
            print(dict(outcomes), f"{server.read_memory('VmRSS') / 1e6:.0f} MB")
            assert SANITIZED or outcomes["nested grammar", 400] > 0
        stop.set()
        latencies = results.get()
        eventually(server.is_idle)
        peak_bytes = server.read_memory("VmHWM")
        assert server.metrics()["kv_cache_usage_perc"] == 0
        assert " error " not in server.log()

    assert isinstance(latencies, list), latencies
    print(
        f"{len(latencies)} probes: median {latencies[len(latencies) // 2]:.3f} s, "
        f"maximum {latencies[-1]:.3f} s; peak memory {peak_bytes / 1e6:.0f} MB"
    )
    assert SANITIZED or latencies[-1] < 1
