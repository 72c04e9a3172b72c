"""Measure the tokens/s that streaming clients get from `treadle serve`, over loopback.

The server is started on a folder's config.json with random weights and without speculation.
Flags that this script does not know are passed on to it.
"""

import argparse
import asyncio
import json
import random
import re
import resource
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclass
class Stream:
    sent: float
    first: float
    last: float
    tokens: int


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("--program", default=ROOT / "build/bin/treadle")
    parser.add_argument("--input-len", type=int, default=1024)
    parser.add_argument("--output-len", type=int, default=256)


@contextmanager
def serving(flags: argparse.Namespace, server_flags: list[str]) -> Iterator[int]:
    """Runs the server and gives its port."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    command = [str(flags.program), "serve", flags.model, "--random-weights", "--port", "0"]
    command += ["--speculative", "off", *server_flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            for line in server.stderr:
                sys.stderr.write(line)
                if found := re.search(r"Serving on http://.*:(\d+)", line):
                    log = server.stderr
                    threading.Thread(target=sys.stderr.writelines, args=[log], daemon=True).start()
                    yield int(found[1])
                    return
            sys.exit("the server did not start")
        finally:
            server.terminate()
            server.wait()


async def stream(port: int, input_len: int, output_len: int) -> Stream:
    request = {
        "prompt": [random.randrange(256) for _ in range(input_len)],
        "max_tokens": output_len,
        "temperature": 1,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    body = json.dumps(request)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    sent = time.perf_counter()
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    received = bytearray()
    first = last = 0.0
    while data := await reader.read(1 << 16):
        received += data
        if b"data: " in data:
            last = time.perf_counter()
            first = first or last
    writer.close()
    usage = re.search(rb'"completion_tokens":(\d+)', received)
    if not usage or int(usage[1]) != output_len:
        raise RuntimeError(f"the stream failed: {received[-500:].decode(errors='replace')}")
    return Stream(sent, first, last, output_len)


async def measure(port: int, flags: argparse.Namespace) -> dict[str, float]:
    streams = await asyncio.gather(
        *(stream(port, flags.input_len, flags.output_len) for _ in range(flags.concurrency))
    )
    elapsed = max(s.last for s in streams) - min(s.sent for s in streams)
    return {
        "client_tok_s": statistics.median((s.tokens - 1) / (s.last - s.first) for s in streams),
        "output_tok_s": sum(s.tokens for s in streams) / elapsed,
        "ttft_ms": 1e3 * statistics.median(s.first - s.sent for s in streams),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add_server_flags(parser)
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3, help="timed runs, after one to warm up")
    flags, server_flags = parser.parse_known_args()

    with serving(flags, ["--max-num-seqs", str(flags.concurrency), *server_flags]) as port:
        runs = [asyncio.run(measure(port, flags)) for _ in range(1 + flags.runs)][1:]
    workload = {name: getattr(flags, name) for name in ("input_len", "output_len", "concurrency")}
    medians = {name: round(statistics.median(run[name] for run in runs), 1) for name in runs[0]}
    print(json.dumps(workload | medians))


if __name__ == "__main__":
    main()
