"""Time `treadle generate` from process start to its first token, and report its peak memory."""

import argparse
import os
import statistics
import subprocess
import sys
import time


def start_once(program: str, model: str) -> tuple[float, float]:
    """Seconds to the first byte of the reply, and the peak resident GB, mapped files included."""
    began = time.perf_counter()
    command = [program, "generate", model, "Hello", "--max-tokens", "8"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        first = process.stdout.read(1)
        seconds = time.perf_counter() - began
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0 or not first:
        sys.exit(f"{program} gave no reply")
    return seconds, usage.ru_maxrss * 1024e-9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("model")
    flags = parser.parse_args()
    # The first run brings the files into the page cache.
    seconds, memory = zip(
        *[start_once(flags.program, flags.model) for _ in range(4)][1:], strict=True
    )
    print(f"first token after {statistics.median(seconds):.2f} s; peak memory {max(memory):.2f} GB")


if __name__ == "__main__":
    main()
