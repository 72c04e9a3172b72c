"""gpt-oss's and Qwen3's tokenizer.json, rebuilt from the .tiktoken files in TREADLE_TEST_DATA.

Each function returns the path of a file cached under build/, and skips the test that calls it if
the data is missing.
"""

import base64
import json
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

from requirements import get_data_path

CACHE = Path(__file__).resolve().parents[2] / "build" / "vocabularies"

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
O200K_PATTERN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
QWEN_PATTERN = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
LLAMA3_PATTERN = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")

GPT_OSS_TOKENS = {
    199998: "<|startoftext|>",
    199999: "<|endoftext|>",
    200002: "<|return|>",
    200003: "<|constrain|>",
    200005: "<|channel|>",
    200006: "<|start|>",
    200007: "<|end|>",
    200008: "<|message|>",
    200012: "<|call|>",
    200018: "<|endofprompt|>",
}
QWEN_SPECIAL_TOKENS = (
    "<|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|> <|box_start|> "
    "<|box_end|> <|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|> "
    "<|image_pad|> <|video_pad|>"
)
QWEN_ORDINARY_TOKENS = (
    "<tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> "
    "<|repo_name|> <|file_sep|> <tool_response> </tool_response> <think> </think>"
)


def data_file(name: str) -> Path:
    return get_data_path("tokenizers") / name


def added_token(token_id: int, content: str, **flags: bool) -> dict[str, Any]:
    unset = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"id": token_id, "content": content, **unset, **flags}


def byte_level(use_regex: bool = False, add_prefix_space: bool = False) -> dict[str, Any]:
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": False,
        "use_regex": use_regex,
    }


def split_bytes(pattern: str, behavior: str = "Isolated", invert: bool = False) -> dict[str, Any]:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}
    return {"type": "Sequence", "pretokenizers": [split, byte_level()]}


def _bpe_model(tiktoken: Path, ignore_merges: bool) -> dict[str, Any]:
    """Every way to cut a token into two tokens is a merge, ranked by the token it makes."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = {byte: 0x100 + index for index, byte in enumerate(hidden)}
    vocab = {
        base64.b64decode(token).decode("latin-1").translate(letters): int(rank)
        for token, rank in map(str.split, tiktoken.read_text().splitlines())
    }
    merges = sorted(
        (rank, vocab[token[:cut]], vocab[token[cut:]], [token[:cut], token[cut:]])
        for token, rank in vocab.items()
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    )
    pairs = [merge[-1] for merge in merges]
    return {"type": "BPE", "ignore_merges": ignore_merges, "vocab": vocab, "merges": pairs}


def _convert(name: str, ignore_merges: bool, **components: Any) -> Path:
    source = data_file(f"{name}.tiktoken")
    path = CACHE / f"{name}-{zlib.crc32(Path(__file__).read_bytes()):08x}" / "tokenizer.json"
    if not path.exists():
        model = _bpe_model(source, ignore_merges)
        tokenizer = {"version": "1.0", **components, "decoder": byte_level(), "model": model}
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(json.dumps(tokenizer, ensure_ascii=False, indent=2).encode())
        os.replace(file.name, path)
    return path


def gpt_oss_tokenizer() -> Path:
    added = [
        added_token(token, GPT_OSS_TOKENS.get(token, f"<|reserved_{token}|>"), special=True)
        for token in range(min(GPT_OSS_TOKENS), max(GPT_OSS_TOKENS) + 1)
    ]
    return _convert(
        "o200k_base",
        ignore_merges=True,
        added_tokens=added,
        pre_tokenizer=split_bytes(O200K_PATTERN),
        post_processor=byte_level(),
    )


def qwen_tokenizer() -> Path:
    special = QWEN_SPECIAL_TOKENS.split()
    added = [
        added_token(token, content, special=content in special)
        for token, content in enumerate(special + QWEN_ORDINARY_TOKENS.split(), start=151643)
    ]
    return _convert(
        "qwen",
        ignore_merges=False,
        added_tokens=added,
        normalizer={"type": "NFC"},
        pre_tokenizer=split_bytes(QWEN_PATTERN),
        post_processor=byte_level(),
    )
