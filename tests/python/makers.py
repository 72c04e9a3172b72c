"""Holds each stored format to the package that defines it. Run by `./run makers`."""

import importlib.metadata
import math
import runpy

import gguf
import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module
from safetensors.torch import load_file
from stored_formats import (
    FORMATS,
    GGUF_TYPES,
    GgufTensor,
    gguf_bytes,
    gguf_floats,
    gguf_metadata,
    llama_gguf,
    paired_heads,
    q8_0,
    write_quantized,
)
from test_parity import (
    GEMMA3,
    GEMMA4_MOE,
    GEMMA4_SMALL,
    GPT_OSS,
    LLAMA,
    QWEN,
    QWEN2,
    QWEN3_5,
    QWEN3_5_MOE,
    QWEN_MOE,
    Case,
    driver,  # noqa: F401
    random_inputs,
    shrunk,
    write_checkpoint,
)
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

ONE_LAYER = shrunk("smollm2-135m", width=256, inner=512, heads=(4, 2), vocabulary=64, layers=1)
MODULES = [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
MODULES = [f"model.layers.0.{module}_proj" for module in MODULES]


def by_transformers(config, parts):
    scale = parts.get("weight_scale_inv", parts.get("weight_scale"))
    return Fp8Dequantize(None)._dequantize_one(parts["weight"], scale, torch.float32)


def by_autoawq(config, parts):
    # Importing the whole package would need Triton.
    file = importlib.metadata.distribution("autoawq").locate_file("awq/utils/packing_utils.py")
    dequantize = runpy.run_path(str(file))["dequantize_gemm"]
    scales = parts["scales"].float()
    return dequantize(parts["qweight"], parts["qzeros"], scales, 4, config["group_size"]).T


def by_gptqmodel(config, parts):
    sizes = {"in_features": len(parts["g_idx"]), "out_features": parts["scales"].shape[1]}
    fields = {key: config[key] for key in ["bits", "group_size", "sym", "desc_act"]}
    module = TorchLinear(**sizes, **fields, bias=False, pack_dtype=torch.int32)
    module.load_state_dict(parts)
    if config["checkpoint_format"] == "gptq":
        convert_gptq_v1_to_v2_format_module(module, config["bits"], torch.int32)
    module.scales = module.scales.float()
    return module.dequantize_weight().T


def by_compressed_tensors(config, parts):
    if "weight_g_idx" in parts:
        # The package has dropped group indices. It can still give each group's levels.
        return by_group_indices(config, parts)
    scheme = QuantizationScheme(**config["config_groups"]["group_0"])
    parts = parts | {"weight_scale": parts["weight_scale"].float()}
    return BaseCompressor.get_value_from_registry(config["format"]).decompress(parts, scheme)[
        "weight"
    ]


def by_group_indices(config, parts):
    """Column c is what the package gives if every group takes the levels of group g_idx[c]."""
    parts = dict(parts)
    groups = parts.pop("weight_g_idx")
    weight = torch.empty(*parts["weight_shape"])
    for group in groups.unique().tolist():
        alike = {
            key: parts[key][:, [group] * parts[key].shape[1]]
            for key in ["weight_scale", "weight_zero_point"]
        }
        weight[:, groups == group] = by_compressed_tensors(config, parts | alike)[
            :, groups == group
        ]
    return weight


MAKERS = {
    "fp8": by_transformers,
    "awq": by_autoawq,
    "gptq": by_gptqmodel,
    "compressed-tensors": by_compressed_tensors,
}


@pytest.mark.parametrize("name", FORMATS)
def test_safetensors(name, driver, tmp_path):
    config = FORMATS[name].config
    tensors, _ = random_inputs(Case(ONE_LAYER), 0)
    for module in MODULES:  # Zero points at both ends of their range.
        weight = tensors[f"{module}.weight"]
        weight[2], weight[5] = weight[2].abs(), -weight[5].abs()
    exact = write_quantized(tmp_path, ONE_LAYER, tensors, FORMATS[name])
    stored = load_file(tmp_path / "model.safetensors")
    expected = [stored["model.embed_tokens.weight"].float()]
    for module in MODULES:
        parts = {key.split(".")[-1]: stored[key] for key in stored if key.startswith(module)}
        expected.append(MAKERS[config["quant_method"]](config, parts))
        assert torch.equal(expected[-1], exact[f"{module}.weight"])
    ours = driver.run(job="weights", model=tmp_path)
    assert torch.equal(ours, torch.cat([weight.flatten() for weight in expected]))


def dequantized(tensor):
    data = np.frombuffer(tensor.data, np.uint8).reshape(*tensor.shape[:-1], -1)
    return torch.tensor(gguf.dequantize(data, gguf.GGMLQuantizationType(tensor.type)))


# Where the exponents of a block's scales are. All other bits may be anything.
EXPONENTS = {"F32": [3], "F16": [1], "BF16": [1], "MXFP4": [0], "Q6_K": [209]}
EXPONENTS |= dict.fromkeys(["Q4_0", "Q5_0", "Q8_0"], [1])
EXPONENTS |= dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], [1, 3])


@pytest.mark.parametrize("name", EXPONENTS)
@pytest.mark.parametrize("split", [0, 4], ids=["single", "split"])
def test_gguf_types(name, split, driver, tmp_path):
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(0)

    def random_blocks(weight):
        blocks = random.integers(0, 256, (weight.numel() // weights, size), np.uint8)
        blocks[:, EXPONENTS[name]] &= 0xBF
        tensor = GgufTensor(kind, weight.shape, blocks.tobytes())
        return tensor, dequantized(tensor)

    tensors, _ = random_inputs(Case(ONE_LAYER), 0)
    stored, exact = llama_gguf(ONE_LAYER, tensors, lambda _: random_blocks)
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=split)
    for key, value in gguf_metadata("llama", ONE_LAYER).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, tensor in stored.items():
        data = np.frombuffer(tensor.data, np.uint8).reshape(*tensor.shape[:-1], -1)
        writer.add_tensor(key, data, raw_dtype=gguf.GGMLQuantizationType(tensor.type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    ours = driver.run(job="weights", model=max(tmp_path.iterdir()))
    names = ["model.embed_tokens", *MODULES]
    assert torch.equal(ours, torch.cat([exact[f"{name}.weight"].flatten() for name in names]))


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_the_gguf_blocks_of_the_other_tests(name):
    tensor, exact = GGUF_TYPES[name](torch.randn(3, 512, generator=torch.manual_seed(0)))
    assert torch.equal(dequantized(tensor), exact)


def gpt_oss_fields(config):
    yarn = config["rope_parameters"]
    return {
        "attention.sliding_window": config["sliding_window"],
        "expert_count": config["num_local_experts"],
        "expert_feed_forward_length": config["intermediate_size"],
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": float(yarn["factor"]),
        "rope.scaling.original_context_length": yarn["original_max_position_embeddings"],
    }


def gemma3_fields(config):
    return {
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": config["sliding_window_pattern"],
        "rope.freq_base": 1e6,
        "rope.scaling.type": "linear",
        "rope.scaling.factor": 8.0,
    }


def gemma4_fields(config):
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    shared, inner = config.get("num_kv_shared_layers", 0), config["intermediate_size"]
    kv_heads = config["num_key_value_heads"]
    global_heads = config.get("num_global_key_value_heads") or kv_heads
    return {
        "attention.head_count_kv": [kv_heads if each else global_heads for each in slides],
        "attention.key_length": 512,
        "attention.key_length_swa": 256,
        "attention.shared_kv_layers": shared,
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": slides,
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        "feed_forward_length": [inner] * (len(slides) - shared) + [2 * inner] * shared,
        "final_logit_softcapping": config["final_logit_softcapping"],
        "rope.freq_base": 1e6,
    }


def qwen3_5_fields(config):
    return {
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
        "full_attention_interval": config["full_attention_interval"],
        "rope.dimension_count": 64,
        "ssm.conv_kernel": 4,
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.inner_size": 128 * config["linear_num_value_heads"],
        "ssm.state_size": 128,
        "ssm.time_step_rank": config["linear_num_value_heads"],
    }


def llama3_factors(config):
    """What the converter stores in place of Llama 3's RoPE scaling."""
    rope = config["rope_parameters"]
    turns = rope["rope_theta"] ** -(torch.arange(32, dtype=torch.float64) / 32) / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns * rope["original_max_position_embeddings"] - low) / (high - low)).clamp(0, 1)
    return (1 / ((1 - kept) / rope["factor"] + kept)).float()


def dealt_heads(config, name, tensor):
    """llama.cpp deals a delta net's value heads out to the key heads in turn."""
    heads, keys = config["linear_num_value_heads"], config["linear_num_key_heads"]
    side = 1 if "out_proj" in name else 0
    size = min(tensor.shape[side], 128 * heads)
    rest, values = tensor.split([tensor.shape[side] - size, size], side)
    values = values.unflatten(side, (keys, heads // keys, -1)).transpose(side, side + 1)
    return torch.cat([rest, values.flatten(side, side + 2)], side)


def mxfp4(blocks, scales):
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2)
    data = torch.cat([scales[..., None], codes[..., :16] | codes[..., 16:] << 4], -1)
    return GgufTensor(39, (*scales.shape[:2], scales.shape[2] * 32), data.numpy().tobytes())


def converted(architecture, config, tensors):
    """What llama.cpp's converter makes of each tensor, under a name that the package can map."""
    for name, tensor in tensors.items():
        if name.endswith("_scales"):
            continue
        if name.endswith("_blocks"):
            scales = tensors[name.replace("_blocks", "_scales")]
            parts = name.split(".")[-1].split("_")[:-2]
            for i, part in enumerate(parts):
                rows = slice(i, None, len(parts))
                new = f"{name.rpartition('.')[0]}.{part}_proj.weight"
                yield new, mxfp4(tensor[:, rows], scales[:, rows])
            continue
        tensor = tensor.float()
        name = name.replace("proj_bias", "proj.bias").replace("dt_bias", "dt_proj.bias")
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            tensor = paired_heads(tensor, len(tensor) // 64)
        if "linear_attn" in name and "norm" not in name:
            tensor = dealt_heads(
                config, name, -tensor.exp() if "A_log" in name else tensor.squeeze()
            )
        elif (
            "norm" in name
            and "linear_attn" not in name
            and architecture[:6] in ("gemma3", "qwen35")
        ):
            tensor = tensor + 1
        if name.endswith(("sinks", "layer_scalar", "_proj")):
            name += ".weight"
        if "gate_up_proj" in name and architecture != "gemma4":
            halves = (tensor[:, 0::2], tensor[:, 1::2]) if "bias" in name else tensor.chunk(2, 1)
            for part, half in zip(["gate", "up"], halves, strict=True):
                yield name.replace("gate_up", part), half
        else:
            yield name, tensor


def fuse(stored, whole, *parts):
    for first in [name for name in stored if f".{parts[0]}." in name]:
        names = [first.replace(parts[0], part) for part in parts]
        if all(name in stored for name in names):
            stored[first.replace(parts[0], whole)] = torch.cat([stored.pop(name) for name in names])


WIDE_DELTA = {"linear_num_value_heads": 6}  # Unlike two and two, this order is not its own inverse.
ARCHITECTURES = {
    "llama": ("llama", LLAMA | {"attention_bias": True, "mlp_bias": True}, None),
    "qwen2": ("qwen2", QWEN2, None),
    "qwen2-fused": ("qwen2", QWEN2, None),
    "qwen3": ("qwen3", QWEN, None),
    "qwen3moe": ("qwen3moe", QWEN_MOE, None),
    "gpt-oss": ("gpt-oss", GPT_OSS, gpt_oss_fields),
    "gemma3": ("gemma3", GEMMA3 | {"query_pre_attn_scalar": 128}, gemma3_fields),
    "gemma4-small": ("gemma4", GEMMA4_SMALL, gemma4_fields),
    "gemma4-moe": ("gemma4", GEMMA4_MOE, gemma4_fields),
    "qwen35-fused": ("qwen35", QWEN3_5 | WIDE_DELTA, qwen3_5_fields),
    "qwen35moe": ("qwen35moe", QWEN3_5_MOE | WIDE_DELTA, qwen3_5_fields),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_gguf_file_is_the_model_that_it_was_made_from(name, driver, tmp_path):
    architecture, config, more_fields = ARCHITECTURES[name]
    tensors, tokens = random_inputs(Case(config, torch.float32), 0)
    kind = next(kind for kind, text in gguf.MODEL_ARCH_NAMES.items() if text == architecture)
    names = gguf.get_tensor_name_map(kind, config["num_hidden_layers"])
    stored = {}
    for key, tensor in converted(architecture, config, tensors):
        key = key.replace("router.scale", "router.proj.scale")
        key = key.replace("router.per_expert_scale", "experts.down_proj.scale")
        stored[names.get_name(key, try_suffixes=(".weight", ".bias", ".scale"))] = tensor
    if architecture == "llama":
        stored["rope_freqs.weight"] = llama3_factors(config)
    if architecture == "gemma4":
        stored["rope_freqs.weight"] = torch.tensor([1.0] * 64 + [1e30] * 192)
    if name == "qwen2-fused":
        fuse(stored, "attn_qkv", "attn_q", "attn_k", "attn_v")
    if name == "qwen35-fused":
        fuse(stored, "attn_qkv_gate", "attn_qkv", "attn_gate")
        fuse(stored, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    # Quantised, this matrix keeps the file's order of columns, and its inputs are reordered.
    rounds = name == "qwen35moe"
    tensors |= {key: q8_0(x)[1] for key, x in tensors.items() if rounds and "out_proj" in key}
    for key, tensor in stored.items():
        if isinstance(tensor, torch.Tensor):
            stored[key] = (q8_0 if rounds and "ssm_out" in key else gguf_floats)(tensor)[0]

    fields = {
        "expert_count": config.get("num_experts"),
        "expert_used_count": config.get("num_experts_per_tok", config.get("top_k_experts")),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
    } | (more_fields(config) if more_fields else {})
    file = tmp_path / "m.gguf"
    file.write_bytes(gguf_bytes(gguf_metadata(architecture, config, **fields), stored, min_rank=4))
    folder = write_checkpoint(tmp_path / "model", Case(config), tensors)
    ours, original = (driver.logprobs(path, "cpu", tokens[:1]) for path in (file, folder))
    # Weights that differ in their last bit can round a cached key the other way.
    assert (ours - original).abs().mean() < 2e-3
