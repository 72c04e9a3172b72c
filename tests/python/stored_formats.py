"""Writes small checkpoints in the quantised formats, with nothing but torch.

A format is a function from a matrix to its stored tensors and the weights that they stand for.
makers.py holds these, and Treadle, to the packages that define the formats.
"""

import functools
import json
import struct
from dataclasses import dataclass

import torch
from safetensors.torch import save_file

FP8_MAX = 448


def spread(grid, shape, block):
    """A value for each block, as a value for each weight."""
    tiled = grid.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return tiled[: shape[0], : shape[1]]


def over_blocks(weight, block):
    """The greatest weight of each block. The last blocks may be short."""
    return torch.nn.functional.max_pool2d(weight[None], block, ceil_mode=True)[0]


def fp8(weight, block, name, dtype=torch.float32):
    """A `block` side of 0 is the whole of that side."""
    block = [side or whole for side, whole in zip(block, weight.shape, strict=True)]
    scale = (over_blocks(weight.abs(), block) / FP8_MAX).to(dtype)
    scales = spread(scale, weight.shape, block)
    values = (weight / scales).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return {"weight": values, name: scale.squeeze() if scale.numel() == 1 else scale}, (
        values.float() * scales
    )


@dataclass
class Integers:
    values: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    groups: torch.Tensor  # Of each column.

    @property
    def weight(self):
        return (self.values - self.zeros[:, self.groups]) * self.scales.float()[:, self.groups]


def round_groups(weight, bits, group, symmetric, shuffled=False, dtype=torch.float16):
    columns = weight.shape[1]
    group, top = group if group > 0 else columns, 2**bits - 1
    generator = torch.Generator().manual_seed(int(weight.abs().sum() * 1000))
    order = torch.randperm(columns, generator=generator) if shuffled else torch.arange(columns)
    groups = order.argsort() // group
    high, low = (over_blocks(sign * weight[:, order], (1, group)).clamp(min=0) for sign in (1, -1))
    if symmetric:
        high = low = torch.maximum(high, low)
    scales = ((high + low) / top).to(dtype)
    zeros = torch.full_like(low, (top + 1) // 2) if symmetric else (low / scales).round()
    zeros = zeros.clamp(0, top)
    values = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return Integers(values.long(), scales, zeros.long(), groups)


def words(values, bits, order=None):
    """Packs each row into 32-bit words, low bits first."""
    count = 32 // bits
    fields = torch.nn.functional.pad(values, (0, -values.shape[1] % count)).unflatten(
        1, (-1, count)
    )
    return (fields[..., order or slice(None)] << torch.arange(0, 32, bits)).sum(-1).int()


def awq(weight, group):
    q, order = round_groups(weight, 4, group, symmetric=False), [0, 2, 4, 6, 1, 3, 5, 7]
    stored = {"qweight": words(q.values.T, 4, order), "qzeros": words(q.zeros.T, 4, order)}
    return stored | {"scales": q.scales.T}, q.weight


def gptq(weight, bits, group, symmetric, shuffled, version):
    q = round_groups(weight, bits, group, symmetric, shuffled)
    zeros = words(q.zeros.T, bits)
    if version == 1:
        zeros -= words(torch.ones_like(q.zeros.T), bits)
    stored = {"qweight": words(q.values, bits).T, "qzeros": zeros, "scales": q.scales.T}
    return stored | {"g_idx": q.groups.int()}, q.weight


def pack_quantized(weight, bits, group, symmetric, shuffled=False):
    q = round_groups(weight, bits, group, symmetric, shuffled, torch.bfloat16)
    stored = {"weight_packed": words(q.values, bits), "weight_scale": q.scales}
    stored["weight_shape"] = torch.tensor(weight.shape)
    if not symmetric:
        stored["weight_zero_point"] = words(q.zeros.T, bits).T
    if shuffled:
        stored["weight_g_idx"] = q.groups.int()
    return stored, q.weight


def int_quantized(weight, symmetric):
    q = round_groups(weight, 8, -1, symmetric, dtype=torch.bfloat16)
    stored = {"weight": (q.values - 128).to(torch.int8), "weight_scale": q.scales}
    if not symmetric:
        stored["weight_zero_point"] = (q.zeros - 128).to(torch.int8)
    return stored, q.weight


@dataclass
class Format:
    config: dict
    store: object


def fp8_format(block, name):
    config = {"quant_method": "fp8"} | ({"weight_block_size": block} if block[0] else {})
    return Format(config, functools.partial(fp8, block=block, name=name))


def gptq_format(bits, group, symmetric, shuffled, version):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric}
    config |= {"desc_act": shuffled, "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
    return Format(config, lambda weight: gptq(weight, bits, group, symmetric, shuffled, version))


def compressed(kind, store, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    config = {"quant_method": "compressed-tensors", "format": kind}
    return Format(config | {"config_groups": {"group_0": group}}, store)


def compressed_fp8(block, **weights):
    store = functools.partial(fp8, block=block, name="weight_scale", dtype=torch.bfloat16)
    return compressed("float-quantized", store, type="float", num_bits=8, **weights)


def compressed_words(bits, group, symmetric, shuffled=False):
    weights = {"type": "int", "num_bits": bits, "symmetric": symmetric}
    weights |= {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    return compressed(
        "pack-quantized",
        lambda weight: pack_quantized(weight, bits, group, symmetric, shuffled),
        **weights,
    )


def compressed_bytes(symmetric):
    weights = {"type": "int", "num_bits": 8, "symmetric": symmetric, "strategy": "channel"}
    return compressed("int-quantized", lambda weight: int_quantized(weight, symmetric), **weights)


FORMATS = {
    "fp8-block": fp8_format([128, 128], "weight_scale_inv"),
    "fp8-tensor": fp8_format([0, 0], "weight_scale"),
    "awq": Format(
        {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"},
        functools.partial(awq, group=128),
    ),
    "gptq-symmetric": gptq_format(4, 128, True, False, 1),
    "gptq-ordered": gptq_format(4, 32, False, True, 1),
    "gptq-v2": gptq_format(4, 64, False, False, 2),
    "gptq-8-bit-rows": gptq_format(8, -1, False, False, 1),
    "compressed-fp8-tensor": compressed_fp8([0, 0], strategy="tensor"),
    "compressed-fp8-channel": compressed_fp8([1, 0], strategy="channel"),
    "compressed-fp8-block": compressed_fp8([64, 128], strategy="block", block_structure=[64, 128]),
    "compressed-4-bit": compressed_words(4, 128, True),
    "compressed-4-bit-zeros": compressed_words(4, 32, False),
    "compressed-4-bit-ordered": compressed_words(4, 64, False, shuffled=True),
    "compressed-8-bit-rows": compressed_words(8, -1, False),
    "compressed-int8": compressed_bytes(True),
    "compressed-int8-zeros": compressed_bytes(False),
}


def write_quantized(folder, config, tensors, format, kept=()):
    """Quantises the projections whose names contain nothing in `kept`, and experts one by one.

    Returns the tensors that the checkpoint stands for.
    """
    stored, exact = {}, dict(tensors)

    def store(module, weight):
        parts, weight = format.store(weight.float().cpu())
        stored.update({f"{module}.{part}": tensor for part, tensor in parts.items()})
        return weight

    for name, tensor in tensors.items():
        module, _, last = name.rpartition(".")
        if tensor.dim() == 3 and module.endswith("experts"):
            parts = last.split("_")[:-1]
            pieces = [
                store(f"{module}.{expert}.{part}_proj", rows)
                for expert, matrix in enumerate(tensor)
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True)
            ]
            exact[name] = torch.cat(pieces).view(tensor.shape)
        elif tensor.dim() == 2 and "_proj" in name and not any(part in name for part in kept):
            exact[name] = store(module, tensor)
        else:
            stored[name] = tensor
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": format.config}))
    copies = {name: tensor.cpu().contiguous().clone() for name, tensor in stored.items()}
    save_file(copies, folder / "model.safetensors")
    return exact


@dataclass
class GgufTensor:
    type: int
    shape: tuple
    data: bytes


def as_bytes(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


def joined(kind, shape, *fields):
    """A tensor of blocks, from their fields in order: F16 scales, and whole numbers of a byte."""
    columns = [as_bytes(f) if f.dtype == torch.float16 else f.to(torch.uint8) for f in fields]
    return GgufTensor(kind, shape, torch.cat(columns, 1).numpy().tobytes())


def gguf_floats(weight):
    kind = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}[weight.dtype]
    return GgufTensor(kind, weight.shape, as_bytes(weight).numpy().tobytes()), weight


def q8_0(weight):
    q = round_groups(weight.float().cpu().reshape(-1, 32), 8, 32, symmetric=True)
    return joined(8, weight.shape, q.scales, q.values ^ 128), q.weight.view(weight.shape)


def q5_0(weight):
    q = round_groups(weight.float().cpu().reshape(-1, 32), 5, 32, symmetric=True)
    fifths = ((q.values >> 4).view(-1, 4, 8) << torch.arange(8)).sum(-1)
    low = q.values[:, :16] & 15 | (q.values[:, 16:] & 15) << 4
    return joined(6, weight.shape, q.scales, fifths, low), q.weight.view(weight.shape)


def two_levels(steps, top):
    """An F16 scale for each block, and a multiplier for each of its groups."""
    scale = (steps.abs().amax(1, keepdim=True) / top).half()
    return scale, (steps / scale).round().clamp(-top, top).long()


def q4_k(weight):
    groups = weight.float().cpu().reshape(-1, 8, 32)
    low = -groups.amin(2).clamp(max=0)
    (scale, a), (offset, b) = two_levels((groups.amax(2) + low) / 15, 63), two_levels(low, 63)
    step, least = (scale.float() * a)[..., None], (offset.float() * b)[..., None]
    values = ((groups + least) / step).round().clamp(0, 15).long()
    packed = [x[:, :4] | x[:, 4:] >> 4 << 6 for x in (a, b)]
    packed.append(a[:, 4:] & 15 | (b[:, 4:] & 15) << 4)
    nibbles = (values[:, 0::2] | values[:, 1::2] << 4).flatten(1)
    exact = (step * values - least).view(weight.shape)
    return joined(12, weight.shape, scale, offset, *packed, nibbles), exact


def q6_k(weight):
    groups = weight.float().cpu().reshape(-1, 16, 16)
    scale, multipliers = two_levels(groups.abs().amax(2) * groups[..., 0].sign() / 31, 127)
    step = (scale.float() * multipliers)[..., None]
    values = (groups / step).nan_to_num().round().clamp(-32, 31).long() + 32
    quarters = values.view(-1, 2, 4, 32)
    low = (quarters[:, :, :2] & 15 | (quarters[:, :, 2:] & 15) << 4).flatten(1)
    high = (quarters >> 4 << torch.arange(0, 8, 2)[:, None]).sum(2).flatten(1)
    exact = (step * (values - 32)).view(weight.shape)
    return joined(14, weight.shape, low, high, multipliers & 255, scale), exact


GGUF_TYPES = {"Q8_0": q8_0, "Q5_0": q5_0, "Q4_K": q4_k, "Q6_K": q6_k}


def gguf_value(value):
    """Its type, and its bytes."""
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        items = [gguf_value(item) for item in value]
        return 9, struct.pack("<IQ", items[0][0], len(items)) + b"".join(item for _, item in items)
    kind, code = {bool: (7, "<?"), int: (5, "<i"), float: (6, "<f")}[type(value)]
    return kind, struct.pack(code, value)


def gguf_bytes(metadata, tensors, min_rank=0):
    """Shapes are padded to `min_rank` with outer dimensions of 1. llama.cpp pads them to 4."""
    header, data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)), bytearray()
    for key, value in metadata.items():
        kind, content = gguf_value(value)
        header += gguf_value(key)[1] + struct.pack("<I", kind) + content
    for name, tensor in tensors.items():
        dimensions = [*tensor.shape[::-1], *[1] * (min_rank - len(tensor.shape))]
        rank = len(dimensions)
        header += gguf_value(name)[1]
        header += struct.pack(f"<I{rank}QIQ", rank, *dimensions, tensor.type, len(data))
        data += tensor.data + bytes(-len(tensor.data) % 32)
    return header + bytes(-len(header) % 32) + data


def gguf_metadata(architecture, config, **more):
    """The fields that all architectures have, and a vocabulary that is none."""
    fields = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config.get("intermediate_size"),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": config.get("rope_parameters", {}).get("rope_theta"),
    } | more
    named = {f"{architecture}.{key}": value for key, value in fields.items() if value is not None}
    return {"general.architecture": architecture, "tokenizer.ggml.model": "none"} | named


def paired_heads(tensor, heads):
    """The rows of a query or key matrix in llama.cpp's order, in which RoPE turns neighbours."""
    return tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


LLAMA_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
}


def llama_gguf(config, tensors, store):
    """`store` gives the type of a matrix from its name. Returns the file's tensors, and theirs."""
    stored, exact = {}, {}
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    for name, tensor in tensors.items():
        new = functools.reduce(lambda text, pair: text.replace(*pair), LLAMA_NAMES.items(), name)
        rows = torch.arange(len(tensor))
        if (part := new.split(".")[-2]) in heads:
            rows = paired_heads(rows, heads[part])
        kind = store(new) if tensor.dim() == 2 else gguf_floats
        stored[new], weight = kind(tensor.cpu()[rows])
        exact[name] = weight[rows.argsort()]
    return stored, exact
