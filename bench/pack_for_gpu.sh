#!/usr/bin/env bash
# Builds the program, its GPU tests and the benchmarks, and copies them to a folder that runs on any
# Linux host with an NVIDIA driver. There, run FOLDER/bench/run_on_gpu.sh.
#
# Usage: bench/pack_for_gpu.sh FOLDER
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
folder=${1:?Usage: bench/pack_for_gpu.sh FOLDER}
programs=(treadle parity_driver {cuda,conformance,reproducibility,sampling}_test
  {attention,engine,sampling}_bench)

TREADLE_CUDA=all "$root/run" build "${programs[@]}"
mkdir -p "$folder"/{bin,lib,tests}
for program in "${programs[@]}"; do
  strip -o "$folder/bin/$program" "$root/build/bin/$program"
done
# The libraries that came with the toolchain; the rest are the host's own.
for program in "${programs[@]}"; do ldd "$root/build/bin/$program"; done |
  awk '$3 ~ /\/\.env\// { print $1, $3 }' | sort -u | while read -r name path; do
  strip -o "$folder/lib/$name" "$path"
done
cp -r "$root/bench" "$root/pyproject.toml" "$folder"
cp -r "$root/tests/python" "$folder/tests"
