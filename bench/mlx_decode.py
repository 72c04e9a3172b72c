"""Compare decoding on MLX's CPU build with mlx-lm, in turns on one core and by CPU time.

A turn times a reply of 1 + TOKENS tokens and takes off the time of a reply of one, so that both
sides count the same steps. Linux only.
"""

import argparse
import json
import os
import re
import subprocess
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
from mlx_lm.generate import generate_step, generation_stream
from mlx_lm.utils import load_model

PROMPT = [11, 12, 13, 14]
TOKENS = 16
PAIRS = 5


def treadle_seconds(server: subprocess.Popen[str], url: str, tokens: int) -> float:
    def clock() -> float:
        threads = Path(f"/proc/{server.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) * 1e-9

    body = {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    request = urllib.request.Request(
        f"{url}/v1/completions",
        json.dumps({"model": "m", **body}).encode(),
        {"Content-Type": "application/json"},
    )
    began = clock()
    with urllib.request.urlopen(request) as response:
        assert json.load(response)["usage"]["completion_tokens"] == tokens
    return clock() - began


def mlx_lm_seconds(model: object, tokens: int) -> float:
    began = time.process_time()
    assert len(list(generate_step(mx.array(PROMPT), model, max_tokens=tokens))) == tokens
    mx.synchronize(generation_stream)  # It runs a step ahead.
    return time.process_time() - began


def compare(sides: dict[str, Callable[[int], float]]) -> None:
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for seconds in sides.values():
        seconds(2)
    for pair in range(PAIRS):
        for name in sorted(sides, reverse=pair % 2 == 1):
            rates[name].append(TOKENS / (sides[name](1 + TOKENS) - sides[name](1)))
        print(*(f"{name} {values[-1]:.2f}" for name, values in rates.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("model", type=Path, help="a checkpoint's folder")
    flags = parser.parse_args()
    core = {max(os.sched_getaffinity(0))}
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), core)
    model, _ = load_model(flags.model)
    command = [flags.program, "serve", flags.model, "--device", "mlx", "--speculative", "off"]
    command += ["--host", "127.0.0.1", "--port", "0", "--served-model-name", "m"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr is not None
            url = next(m[0] for line in server.stderr if (m := re.search(r"http://[\d.:]+", line)))
            compare(
                {
                    "treadle": lambda tokens: treadle_seconds(server, url, tokens),
                    "mlx-lm": lambda tokens: mlx_lm_seconds(model, tokens),
                }
            )
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
