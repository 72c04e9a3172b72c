"""A safetensors checkpoint for `treadle_scripted`, whose token ids are bytes."""

import json
import math
import struct

from treadle_program import write_config

LAYER = "model.layers.0"


def write_checkpoint(directory, vocab_size=256, intermediate_size=64):
    """Writes zero weights as a sparse file. Returns each tensor's byte range in that file."""
    write_config(
        directory,
        vocab_size=vocab_size,
        intermediate_size=intermediate_size,
        tie_word_embeddings=True,
    )
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    model = {"type": "BPE", "byte_fallback": True, "merges": [], "vocab": vocabulary}
    tokenizer = {"decoder": {"type": "ByteFallback"}, "model": model}
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (directory / "chat_template.jinja").write_text("{{ messages[-1].content }}")

    shapes = {"model.embed_tokens": [vocab_size, 64], "model.norm": [64]}
    shapes |= {f"{LAYER}.{name}_layernorm": [64] for name in ["input", "post_attention"]}
    shapes |= {f"{LAYER}.self_attn.{name}_proj": [64, 64] for name in "qkvo"}
    shapes |= {f"{LAYER}.mlp.{name}_proj": [intermediate_size, 64] for name in ["gate", "up"]}
    shapes[f"{LAYER}.mlp.down_proj"] = [64, intermediate_size]
    header, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 4 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    data_offset = 8 + len(text)
    with (directory / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(data_offset + end)
    return {
        name: range(*(data_offset + offset for offset in entry["data_offsets"]))
        for name, entry in header.items()
    }
