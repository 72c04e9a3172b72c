"""Times Python's `LLM.generate` against `treadle bench` on one workload, in turns.

Run it where the package is installed.
"""

import argparse
import json
import random
import statistics
import subprocess
import time

from treadle import LLM, SamplingParams


def program_rate(args: argparse.Namespace) -> float:
    command = [args.program, "bench", args.model, "--json", "--runs=1", "--temperature=0"]
    command += [f"--{name}={getattr(args, name.replace('-', '_'))}" for name in WORKLOAD]
    command += ["--random-weights"] if args.random_weights else []
    printed = subprocess.check_output(command, stderr=subprocess.DEVNULL)
    return float(json.loads(printed.splitlines()[-1])["output_tok_s"])


def module_rate(args: argparse.Namespace) -> float:
    """Like the program, it loads the model, warms up, and times one run."""
    llm = LLM(args.model, speculative="off", load_format="dummy" if args.random_weights else "auto")
    params = SamplingParams(temperature=0, max_tokens=args.output_len, ignore_eos=True)
    for _ in range(2):
        prompts = [
            {"prompt_token_ids": random.choices(range(10_000), k=args.input_len)}
            for _ in range(args.concurrency)
        ]
        began = time.perf_counter()
        results = llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - began
    return sum(len(result.outputs[0].token_ids) for result in results) / seconds


WORKLOAD = {"input-len": 32, "output-len": 64, "concurrency": 8}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--program", default="treadle")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--runs", type=int, default=7)
    for name, default in WORKLOAD.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    pairs = [(program_rate(args), module_rate(args)) for _ in range(args.runs)]
    ratios = sorted(module / program for program, module in pairs)
    program, module = map(statistics.median, zip(*pairs, strict=True))
    print(f"bench {program:.1f} tokens/s, generate {module:.1f} tokens/s")
    print(f"median ratio {statistics.median(ratios):.1%}, from {ratios[0]:.1%} to {ratios[-1]:.1%}")


if __name__ == "__main__":
    main()
