"""Quantised checkpoints run as transformers runs the weights that they stand for.

Select a back end with `-k cpu` or `-k cuda`. makers.py checks the formats against their packages.
"""

import json

import pytest
import torch
from stored_formats import (
    FORMATS,
    GGUF_TYPES,
    Format,
    gguf_bytes,
    gguf_floats,
    gguf_metadata,
    llama_gguf,
    write_quantized,
)
from test_parity import (
    DEVICES,
    QWEN3_5_MOE,
    QWEN_MOE,
    Case,
    check_ratio,  # noqa: F401
    driver,  # noqa: F401
    mean_error,
    random_inputs,
    reference_logprobs,
    shrunk,
    write_checkpoint,
    write_tensors,
)

DENSE = shrunk("qwen3-8b", width=256, inner=384, heads=(4, 2), vocabulary=331)
# Its sizes leave short blocks and groups at the ends.
RAGGED = shrunk("smollm2-135m", width=192, inner=352, heads=(3, 1), vocabulary=331)
EXPERTS = QWEN_MOE | {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 12}
HYBRID = QWEN3_5_MOE | {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 12}
HYBRID |= {"shared_expert_intermediate_size": 128}
LLAMA = shrunk("smollm2-135m", width=256, inner=512, heads=(4, 2), vocabulary=331)

CASES = {name: (DENSE, name, ["layers.1.self_attn.o_proj"]) for name in FORMATS} | {
    "ragged-fp8": (RAGGED, "fp8-block", []),
    "ragged-gptq": (RAGGED, "gptq-symmetric", []),
    "experts-fp8": (EXPERTS, "fp8-block", []),
    "experts-awq": (EXPERTS, "awq", []),
    "experts-compressed": (EXPERTS, "compressed-4-bit", []),
    "hybrid-fp8": (HYBRID, "fp8-block", ["in_proj_a", "in_proj_b"]),
    "hybrid-gptq": (HYBRID, "gptq-v2", ["in_proj_a", "in_proj_b"]),
}


def runs(config, write, run):
    """`write` stores the tensors, and returns the model's path and what they have become."""
    for seed in range(2):
        tensors, tokens = random_inputs(Case(config), seed)
        path, exact = write(tensors)
        yield run(path, tokens), *reference_logprobs(config, exact, tokens)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_safetensors(name, device, driver, check_ratio, tmp_path):
    config, format, kept = CASES[name]

    def write(tensors):
        return tmp_path, write_quantized(tmp_path, config, tensors, FORMATS[format], kept)

    check_ratio(runs(config, write, lambda path, tokens: driver.logprobs(path, device, tokens)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", ["fp8-block", "compressed-4-bit", "compressed-4-bit-zeros"])
def test_stacked_experts(format, device, driver, check_ratio, tmp_path):
    def write(tensors):
        stored, exact = dict(tensors), dict(tensors)
        for name in [name for name in tensors if ".experts." in name]:
            experts = [FORMATS[format].store(matrix.float().cpu()) for matrix in stored.pop(name)]
            for part in experts[0][0]:
                stack = torch.stack([parts[part] for parts, _ in experts])
                stored[name + part.removeprefix("weight")] = stack
            exact[name] = torch.stack([weight for _, weight in experts])
        config = EXPERTS | {"quantization_config": FORMATS[format].config}
        (tmp_path / "config.json").write_text(json.dumps(config))
        write_tensors(tmp_path, stored.items())
        return tmp_path, exact

    check_ratio(runs(EXPERTS, write, lambda path, tokens: driver.logprobs(path, device, tokens)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("usual", "finer"), [("Q4_K", "Q6_K"), ("Q5_0", "Q8_0"), ("Q8_0", "BF16")], ids=str
)
def test_gguf(usual, finer, device, driver, check_ratio, tmp_path):
    """Types are mixed as in Q4_K_M, with the finer one for values and the tied embedding."""
    types = GGUF_TYPES | {"BF16": gguf_floats}

    def write(tensors):
        stored, exact = llama_gguf(
            LLAMA, tensors, lambda name: types[finer if "_v." in name or "embd" in name else usual]
        )
        (tmp_path / "m.gguf").write_bytes(gguf_bytes(gguf_metadata("llama", LLAMA), stored))
        return tmp_path / "m.gguf", exact

    check_ratio(runs(LLAMA, write, lambda path, tokens: driver.logprobs(path, device, tokens)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_quantization_at_load(quantization, device, driver, check_ratio, tmp_path):
    """The reference gets the rounded weights, which tests/formats holds to the stored ones."""
    config = LLAMA | {"num_hidden_layers": 1}
    parts = [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    names = ["model.embed_tokens.weight", *(f"model.layers.0.{x}_proj.weight" for x in parts)]

    def write(tensors):
        path = write_checkpoint(tmp_path / "model", Case(config), tensors)
        rounded = driver.run(job="weights", model=path, quantization=quantization)
        pieces = rounded.split([tensors[name].numel() for name in names])
        exact = {name: x.view(tensors[name].shape) for name, x in zip(names, pieces, strict=True)}
        assert all(mean_error(exact[name], tensors[name].cpu()) > 0 for name in names)
        return path, tensors | exact

    def run(path, tokens):
        return driver.logprobs(path, device, tokens, quantization=quantization)

    check_ratio(runs(config, write, run))


def test_experts_in_activation_order_are_refused(driver, tmp_path):
    tensors, _ = random_inputs(Case(EXPERTS), 0)
    write_quantized(tmp_path, EXPERTS, tensors, FORMATS["gptq-ordered"])
    with pytest.raises(AssertionError, match="experts.0.gate_proj.*activation order"):
        driver.run(job="weights", model=tmp_path)


@pytest.mark.parametrize(
    ("format", "part", "change", "complaint"),
    [
        ("gptq-ordered", "g_idx", lambda x: x + 1, "32 columns in each group"),
        ("gptq-ordered", "g_idx", lambda x: x * 0, "32 columns in each group"),
        ("gptq-v2", "qweight", lambda x: x[:-8], "4 or 8 bits"),
        ("awq", "qzeros", lambda x: x[:1], "expected shape"),
        ("awq", "scales", lambda x: x[:0], "0 scales cannot share"),
        ("fp8-block", "weight_scale_inv", lambda x: x[:3], "a scale for the tensor, each row"),
        ("fp8-block", "weight", lambda x: x.to(torch.float8_e5m2), "F8_E5M2"),
        ("compressed-4-bit", "weight_scale", lambda x: x.repeat(1, 8), "multiples of 32"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(format, part, change, complaint, driver, tmp_path):
    def store(weight):
        parts, exact = FORMATS[format].store(weight)
        return parts | {part: change(parts[part])}, exact

    tensors, _ = random_inputs(Case(DENSE), 0)
    kept = ["o_proj", "k_proj", "v_proj", "mlp"]
    write_quantized(tmp_path, DENSE, tensors, Format(FORMATS[format].config, store), kept)
    with pytest.raises(AssertionError, match=f"q_proj.{part}.*{complaint}"):
        driver.run(job="weights", model=tmp_path)
