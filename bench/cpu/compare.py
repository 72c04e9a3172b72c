"""Time Treadle and llama.cpp in turns on the same GGUF files, on every processor allowed."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path


def run(*command: object) -> tuple[str, float]:
    """What a command prints, and its peak resident GB."""
    words = [str(word) for word in command]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"failed: {' '.join(words)}")
    return output, usage.ru_maxrss * 1024e-9


def measure(flags: argparse.Namespace, model: Path) -> dict[str, float]:
    threads = len(os.sched_getaffinity(0))
    figures: dict[str, float] = {}

    def ours(*options: object) -> dict[str, float]:
        bench = (flags.treadle / "treadle", "bench", model, "--device=cpu", "--runs=1", "--json")
        output, memory = run(*bench, *options)
        figures["peak GB"] = max(figures.get("peak GB", 0), memory)
        return dict(json.loads(output))

    def theirs(*options: object) -> float:
        bench = (flags.llama / "llama-bench", "-m", model, "-t", threads, "-r", 1, "-o", "jsonl")
        return float(json.loads(run(*bench, *options)[0])["avg_ts"])

    if "prefill" in flags.parts:
        figures["prefill"] = ours(f"--input-len={flags.prompt}", "--output-len=1")["prefill_tok_s"]
        figures["llama.cpp prefill"] = theirs("-p", flags.prompt, "-n", 0)
    if "decode" in flags.parts:
        reads = re.findall(r"reads ([\d.]+)", run(flags.treadle / "cpu_bench", "reads")[0])
        decode = ours(f"--input-len={flags.context}", f"--output-len={flags.output_len}")
        figures["decode"] = decode["decode_tok_s"]
        figures["read GB/s"] = float(reads[0])
        figures["% of it"] = 100 * decode["decode_gb_s"] / figures["read GB/s"]
        figures["llama.cpp decode"] = theirs("-p", 0, "-d", flags.context, "-n", flags.output_len)
    if "batch" in flags.parts:
        batch = ours("--input-len=128", f"--output-len={flags.output_len}", "--concurrency=16")
        figures["16 sequences"] = batch["decode_tok_s"]
        if "decode" in figures:
            figures["times one"] = figures["16 sequences"] / figures["decode"]
        bench = (flags.llama / "llama-batched-bench", "-m", model, "-t", threads, "-c", 4096)
        output, _ = run(
            *bench, "-npp", 128, "-ntg", flags.output_len, "-npl", 16, "--output-format", "jsonl"
        )
        figures["llama.cpp 16 sequences"] = float(re.findall(r'"speed_tg": ([\d.]+)', output)[0])
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("treadle", type=Path, help="the folder of treadle and cpu_bench")
    parser.add_argument("llama", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--parts", default="prefill,decode,batch")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt", type=int, default=512, help="tokens to prefill")
    parser.add_argument("--context", type=int, default=128, help="tokens before decoding")
    parser.add_argument("--output-len", type=int, default=32)
    flags = parser.parse_args()
    for model in flags.models:
        rounds = [measure(flags, model) for _ in range(flags.rounds)]
        print(model.name)
        for name in rounds[0]:
            values = [figures[name] for figures in rounds]
            spread = f"{min(values):.4g} to {max(values):.4g}"
            print(f"  {name:24}{statistics.median(values):8.4g}  ({spread})", flush=True)


if __name__ == "__main__":
    main()
