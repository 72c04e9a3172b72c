"""Time cuDNN's unpaged causal attention, on attention_bench's prefill shapes and by its method."""

import statistics

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

KV_HEADS = 8
QUERY_WIDTH = 4096
CALLS = 5


def seconds_per_call(head_size: int, sequences: int, length: int) -> float:
    arrays = [
        torch.randn(sequences, heads, length, head_size, device="cuda", dtype=torch.bfloat16)
        for heads in (QUERY_WIDTH // head_size, KV_HEADS, KV_HEADS)
    ]
    queries, keys, values = arrays
    begin, end = torch.Event(enable_timing=True), torch.Event(enable_timing=True)
    milliseconds = []
    for _ in range(5):
        for call in range(-2, CALLS):
            if call == 0:
                begin.record()
            scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        end.record()
        end.synchronize()
        milliseconds.append(begin.elapsed_time(end))
    return float(statistics.median(milliseconds)) * 1e-3 / CALLS


def main() -> None:
    for head_size in (64, 128, 256):
        for sequences, length in ((8, 1024), (1, 8192)):
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                seconds = seconds_per_call(head_size, sequences, length)
            rate = 2 * sequences * length**2 * QUERY_WIDTH / seconds * 1e-12
            shape = f"head size {head_size}, {sequences} x {length} tokens"
            print(f"cuDNN, {shape}: {seconds * 1e6:.0f} us, {rate:.0f} TFLOP/s")


if __name__ == "__main__":
    main()
