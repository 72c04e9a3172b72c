#!/usr/bin/env bash
# Runs the GPU tests and benchmarks, in a folder that bench/pack_for_gpu.sh made. With no PART it
# runs them all, in about ten minutes on an H100. A command that fails does not stop the others.
#
# Usage: bench/run_on_gpu.sh [PART...]
#
# parity, startup and attention need Python with torch and transformers, and parity needs pytest.
# TOKENIZER names gpt-oss's tokenizer.json, for startup and overheads. SGLANG_WHEEL names the load
# generator, for load (see http_load.py). A part is skipped if its file is not named.
set -uo pipefail

parts=(tests parity memcheck racecheck decode prefill families profile sweep crowds throughput
  http load startup cache speculation overheads sampling attention)
cd "$(dirname "$0")/.." || exit
PATH=$PWD/bin:$PATH
export TREADLE_REQUIRE=cuda
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
models=bench/models
status=0

run() {
  echo "\$ $*"
  "$@" 2>&1 || {
    echo "FAILED with status $?"
    status=1
  }
}

# bench MODEL INPUT_LEN OUTPUT_LEN CONCURRENCY [FLAG...]
bench() {
  run treadle bench "$models/$1" --random-weights --device cuda \
    --input-len "$2" --output-len "$3" --concurrency "$4" "${@:5}"
}

gpu_tests=(cuda_test conformance_test reproducibility_test sampling_test)
on_cuda=(--gtest_brief=1 '--gtest_filter=*cuda*:Cuda*')

part_tests() {
  for test in "${gpu_tests[@]}"; do
    run "$test" "${on_cuda[@]}"
    run env TREADLE_CUDA_PORTABLE=1 "$test" "${on_cuda[@]}"
  done
}

part_parity() {
  run env TREADLE_BIN="$PWD/bin" python3 -m pytest tests/python/test_{parity,formats}.py -q --tb=short \
    -k 'cuda and not real' -p no:cacheprovider --basetemp="$scratch/parity"
}

sanitize() {
  run compute-sanitizer --tool "$1" --error-exitcode 1 --print-limit 30 "$2" --gtest_brief=1 \
    "--gtest_filter=$3"
}

part_memcheck() {
  sanitize memcheck conformance_test 'Cuda*:*Batches*cuda*fp8*:*MatchesDouble*cuda*'
  sanitize memcheck cuda_test 'CudaDeltaNet.*:CudaSmallKernels.*:*Order'
  sanitize memcheck sampling_test '*Outputs*cuda:*Flags*cuda:*Extreme*cuda:*Verify.Draws*cuda-*ChainSampling*'
}

part_racecheck() {
  sanitize racecheck conformance_test 'CudaInBrief.*'
  sanitize racecheck cuda_test 'CudaDeltaNet.ChunksCanFollow*'
  sanitize racecheck sampling_test '*Extreme*cuda:*Captured*cuda:*FailsOnly*cuda'
}

part_decode() {
  bench gpt-oss-20b 1024,1024,1024,1024,32000 256,128,64,64,128 1,8,64,256,1
  bench gpt-oss-20b 1024 256 1 --top-p 0.9
  bench gpt-oss-20b 1024 256 1 --temperature 0
  for model in gpt-oss-120b qwen3-8b llama-3.2-1b qwen3-0.6b; do bench "$model" 1024 128 1; done
}

part_prefill() {
  for model in gpt-oss-20b qwen3-8b gpt-oss-120b; do bench "$model" 8192 1 1; done
}

part_families() {
  for model in qwen3-30b-a3b qwen3.5-35b-a3b gemma-3-27b gemma-4-26b-a4b qwen3-8b-{fp8,awq}; do
    bench "$model" 1024,8192 128,1 1
  done
}

part_profile() {
  bench gpt-oss-20b 1024,1024,8192 32,32,1 1,64,1 --profile --runs 0
}

part_sweep() {
  bench gpt-oss-20b 1024 40 2,3,4,5,7,9,13,16,17,24,32 --runs 1
  bench gpt-oss-20b 16,128,333,2049,16001,64000,131008 64 1 --runs 1
}

part_crowds() {
  bench gpt-oss-20b 128 32 49,100,257,511,1024 --runs 1
  bench gpt-oss-20b 1024,32000 40 64,1 --kv-cache-dtype fp8 --runs 1
  bench gpt-oss-120b 1024 40 8,64 --runs 1
}

part_throughput() { bench gpt-oss-20b 1024 1024 256,512 --runs 1; }

part_http() {
  run python3 bench/http_stream.py $models/gpt-oss-20b --program bin/treadle \
    --input-len 1024 --output-len 256
}

part_load() {
  [[ -n ${SGLANG_WHEEL:-} ]] || return
  run python3 bench/http_load.py "$SGLANG_WHEEL" $models/gpt-oss-20b --program bin/treadle \
    --input-len 1024 --output-len 1024 --max-num-seqs 256 --rates inf,2,8,14 --num-prompts 256,10,48,98
}

part_startup() {
  [[ -n ${TOKENIZER:-} ]] || return
  local checkpoint=${CHECKPOINT:-$scratch/gpt-oss-20b}
  [[ -d $checkpoint ]] || run python3 bench/make_checkpoint.py $models/gpt-oss-20b "$checkpoint"
  cp "$TOKENIZER" "$checkpoint/tokenizer.json"
  run python3 bench/startup.py bin/treadle "$checkpoint"
}

part_cache() { run engine_bench next-turn $models/gpt-oss-20b; }

part_speculation() {
  for model in qwen3-8b gpt-oss-20b; do run engine_bench verify "$models/$model"; done
}

part_overheads() {
  [[ -n ${TOKENIZER:-} ]] || return
  run engine_bench overheads $models/gpt-oss-20b "$TOKENIZER" --tokens 96
}

part_sampling() { run sampling_bench; }

part_attention() {
  run attention_bench
  run python3 bench/attention/cudnn.py
}

for part in "$@"; do
  [[ " ${parts[*]} " == *" $part "* ]] || {
    echo "There is no part '$part'. The parts are: ${parts[*]}" >&2
    exit 2
  }
done
nvidia-smi --query-gpu=name,driver_version --format=csv,noheader || exit
for part in ${*:-${parts[*]}}; do
  echo "== $part, after $SECONDS s"
  "part_$part"
done
exit $status
