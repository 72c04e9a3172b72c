"""Write a checkpoint with a config's shapes and seeded random weights, as safetensors shards.

Usage: make_checkpoint.py CONFIG_FOLDER OUTPUT_FOLDER

The other files in CONFIG_FOLDER, such as a tokenizer, are copied. A GPU is used if there is one.
"""

import argparse
import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Gives the root mean square of a tensor's values, from its name and shape.
Scale = Callable[[str, tuple[int, ...]], float]


def benchmark_scale(name: str, shape: tuple[int, ...]) -> float:
    """Embeddings dominate, so that routing depends on the token and spreads over the experts."""
    if name.endswith("bias"):
        return 0.001
    if "embed_tokens" in name or len(shape) == 1:
        return 1.0
    return 0.02 if any(part in name for part in ["lm_head", "router", "mlp.gate."]) else 0.002


def unquantized_config(fields: dict[str, Any]) -> Any:
    copy = json.loads(json.dumps(fields))  # transformers changes what it is given.
    copy.pop("quantization_config", None)
    return AutoConfig.for_model(**copy)


def random_mxfp4(
    shape: tuple[int, ...], rms: float, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Blocks and scales that stand for a dense stack of shape [experts, inputs, outputs]."""
    experts, inputs, outputs = shape
    groups = (experts, outputs, inputs // 32)
    blocks = torch.empty((*groups, 2), dtype=torch.int64, device=DEVICE)
    blocks.random_(-(2**63), None, generator=generator)
    # Random E2M1 values times 1, 2, 4 or 8 have a root mean square of 13.5.
    least = 127 + round(math.log2(rms / 13.5))
    scales = torch.empty(groups, dtype=torch.uint8, device=DEVICE)
    return blocks.view(torch.uint8), scales.random_(least, least + 4, generator=generator)


def random_tensors(
    fields: dict[str, Any], scale: Scale, dtype: torch.dtype = torch.bfloat16, seed: int = 0
) -> Iterator[tuple[str, torch.Tensor]]:
    """A config's tensors, named and shaped by transformers. A tied head is omitted."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(unquantized_config(fields))
    generator = torch.Generator(DEVICE).manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        shape = tuple(tensor.shape)
        tied = "embed_tokens" in name and model.config.tie_word_embeddings
        rms = scale("lm_head.weight" if tied else name, shape)
        if len(shape) == 3 and "quantization_config" in fields:
            blocks, scales = random_mxfp4(shape, rms, generator)
            yield f"{name}_blocks", blocks
            yield f"{name}_scales", scales
        else:
            yield name, torch.randn(shape, generator=generator, device=DEVICE).mul_(rms).to(dtype)


def write_tensors(
    folder: Path, tensors: Iterable[tuple[str, torch.Tensor]], shard_bytes: int = 4 << 30
) -> None:
    """Holds one shard in memory at a time. A lone shard gets no index."""
    places: dict[str, str] = {}
    shard: dict[str, torch.Tensor] = {}

    def flush(file: str) -> None:
        save_file(shard, folder / file, metadata={"format": "pt"})
        places.update(dict.fromkeys(shard, file))
        shard.clear()

    def next_file() -> str:
        return f"model-{len(set(places.values())) + 1:05}.safetensors"

    for name, tensor in tensors:
        if shard and sum(each.nbytes for each in shard.values()) + tensor.nbytes > shard_bytes:
            flush(next_file())
        shard[name] = tensor.to("cpu", copy=True)
    if not places:
        flush("model.safetensors")
        return
    flush(next_file())
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config_folder", type=Path)
    parser.add_argument("output_folder", type=Path, help="must not exist")
    arguments = parser.parse_args()
    try:
        fields = json.loads((arguments.config_folder / "config.json").read_bytes())
        weights = shutil.ignore_patterns("*.safetensors*")
        shutil.copytree(arguments.config_folder, arguments.output_folder, ignore=weights)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    write_tensors(arguments.output_folder, random_tensors(fields, benchmark_scale))


if __name__ == "__main__":
    main()
