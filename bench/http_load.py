"""Measure `treadle serve` under load, over loopback, with SGLang's load generator.

The generator is one file of a 2 MB wheel, and needs only aiohttp, requests and transformers:

    pip download --no-deps sglang==0.4.10
    python bench/http_load.py sglang-0.4.10-py3-none-any.whl bench/models/gpt-oss-20b

The server is started on a folder's config.json with random weights, and without speculation or
prefix caching. Flags that this script does not know are passed on to it.
"""

import argparse
import contextlib
import io
import json
import os
import runpy
import shutil
import string
import sys
import tempfile
import time
import zipfile
from itertools import islice, product
from pathlib import Path

from http_stream import add_server_flags, serving
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FIGURES = [
    *["completed", "duration", "request_throughput", "output_throughput"],
    *["median_ttft_ms", "p99_ttft_ms", "median_itl_ms", "p99_itl_ms"],
]


def write_model(source: Path, folder: Path) -> None:
    """Adds a tokenizer of four-letter words, so that each prompt has the length that is meant."""
    config = json.loads(Path(shutil.copy(source / "config.json", folder)).read_text())
    words = islice(product(string.ascii_lowercase, repeat=4), config["vocab_size"])
    vocabulary = {"Ġ" + "".join(word): token for token, word in enumerate(words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def generate_load(generator: str, folder: Path, options: dict[str, object]) -> dict[str, float]:
    results = folder / "results.jsonl"
    options = options | {"model": folder, "output-file": results}
    sys.argv = [generator, "--disable-tqdm", *(f"--{key}={it}" for key, it in options.items())]
    began = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        runpy.run_path(generator, run_name="__main__")
    result = json.loads(results.read_text().splitlines()[-1])
    if result["completed"] != options["num-prompts"]:
        sys.exit(f"only {result['completed']} requests were answered")
    figures = {name: round(result[name], 2) for name in FIGURES}
    return figures | {"generator_cpu_s": round(time.process_time() - began, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("wheel", help="SGLang's wheel")
    add_server_flags(parser)
    parser.add_argument("--rates", default="inf", help="requests/s, such as 4,8,inf")
    parser.add_argument("--num-prompts", default="256", help="one number, or one for each rate")
    flags, server_flags = parser.parse_known_args()
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    rates, counts = flags.rates.split(","), flags.num_prompts.split(",")
    loads = list(zip(rates, counts * len(rates) if len(counts) == 1 else counts, strict=True))

    with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(flags.wheel) as wheel:
        folder = Path(name)
        generator = wheel.extract("sglang/bench_serving.py", folder)
        write_model(Path(flags.model), folder)
        flags.model = name
        with serving(flags, ["--no-enable-prefix-caching", *server_flags]) as port:
            for rate, count in loads:
                options = {
                    "backend": "vllm",
                    "base-url": f"http://127.0.0.1:{port}",
                    "dataset-name": "random-ids",
                    "random-input-len": flags.input_len,
                    "random-output-len": flags.output_len,
                    "random-range-ratio": 1,
                    "request-rate": rate,
                    "num-prompts": int(count),
                    "extra-request-body": '{"temperature": 1}',
                }
                figures = generate_load(generator, folder, options)
                print(json.dumps({"request_rate": rate} | figures), flush=True)


if __name__ == "__main__":
    main()
