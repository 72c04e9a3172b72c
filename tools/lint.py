"""Check or format the sources: the files named, or else all that git knows.

Usage: lint.py lint|format [FILE...]
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
JOBS = int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or os.process_cpu_count() or 1)
NATIVE = (".cpp", ".h", ".cu", ".cuh")

# Files that match the first pattern must not contain the second.
LAYERING = [
    (r"src/backend/", r"(?i)gpt.?oss|llama|qwen|gemma|mistral", "a back end names a model family"),
    (
        r"(src/(?!backend/cuda/)|include/|apps/|python/)",
        r"#include <(cuda|cub/|cooperative_groups)",
        "a CUDA header is used outside the CUDA back end",
    ),
    (
        r"(src/(?!backend/mlx/)|include/|apps/|python/)",
        r"#include <mlx/",
        "an MLX header is used outside the MLX back end",
    ),
    (
        r"(src/(?!base/machine\.)|include/|apps/|python/)",
        r'#include <(linux/|sched\.h|sys/(eventfd|epoll|prctl|sysctl|sysinfo))|"/(proc|sys)/',
        "a call that only Linux or only macOS has is outside src/base/machine.cpp",
    ),
    (
        r"src/backend/\w+/kernels/",
        r'#include "(model|engine|schedule)/',
        "a kernel sees the model or a request",
    ),
]


def passes(*command: str) -> bool:
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def known_files() -> list[str]:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    listed = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    return [file for file in listed if (ROOT / file).is_file()]


def check_layering(files: list[str]) -> bool:
    faults = [
        f"{file}: {fault}"
        for file in files
        for place, forbidden, fault in LAYERING
        if re.match(place, file) and re.search(forbidden, (ROOT / file).read_text())
    ]
    for fault in faults:
        print(fault)
    return not faults


def check_tidy(files: list[str]) -> bool:
    builds: dict[Path, str] = {}  # On Linux, only build-mlx/ compiles the MLX back end.
    for listing in [
        *ROOT.glob("build-mlx/compile_commands.json"),
        *ROOT.glob("build/compile_commands.json"),
    ]:
        for command in json.loads(listing.read_text()):
            builds[Path(command["file"]).resolve()] = listing.parent.name
    units = [file for file in files if file.endswith(".cpp") and ROOT / file in builds]
    tidy = ["clang-tidy", "--quiet", "--extra-arg=-Wno-unknown-warning-option", "-p"]
    with ThreadPoolExecutor(JOBS) as pool:
        return all(list(pool.map(lambda unit: passes(*tidy, builds[ROOT / unit], unit), units)))


def main(action: str, named: list[str]) -> bool:
    files = [str(Path(file).resolve().relative_to(ROOT)) for file in named] or known_files()
    native = [file for file in files if file.endswith(NATIVE)]
    python = [file for file in files if file.endswith((".py", ".pyi"))]
    typed = [file for file in python if not file.startswith("tests/")]
    if action == "format":
        results = [
            not native or passes("clang-format", "-i", *native),
            not python or passes("ruff", "check", "--fix", *python),
            not python or passes("ruff", "format", *python),
        ]
    else:
        results = [
            not native or passes("clang-format", "--dry-run", "--Werror", *native),
            not python or passes("ruff", "check", *python),
            not python or passes("ruff", "format", "--check", *python),
            not typed or passes("mypy", *typed),
            check_layering(native),
            check_tidy(native),
        ]
    return all(results)


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1], sys.argv[2:]) else 1)
