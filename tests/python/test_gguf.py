"""GGUF files: their text side, their refusals, and finding them on a hub."""

import json
import os
import struct

import pytest
import torch
from huggingface_hub import scan_cache_dir, snapshot_download
from mock_hub import MODEL, MockHub
from safetensors.torch import load_file
from stored_formats import GgufTensor, gguf_bytes, gguf_floats, gguf_metadata, llama_gguf
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from treadle_program import REAL_MODEL, ROOT, TINY_CONFIG, Server, treadle

CONFIG = TINY_CONFIG | {"num_key_value_heads": 1, "rms_norm_eps": 1e-5}
TEXTS = ["Hello,  world's 12345 ends\n\n\tin café 你好 🙂", " a", "x <|im_end|> y", ""]


def tiny(vocabulary=1000):
    shapes = {"token_embd": (vocabulary, 64), "output_norm": (64,)}
    shapes |= {f"blk.0.{x}_norm": (64,) for x in ["attn", "ffn"]}
    shapes |= {f"blk.0.attn_{x}": (64, 64) for x in ["q", "k", "v", "output"]}
    shapes |= {f"blk.0.ffn_{x}": (64, 64) for x in ["gate", "up", "down"]}
    return {f"{name}.weight": gguf_floats(torch.ones(shape))[0] for name, shape in shapes.items()}


METADATA, TENSORS = gguf_metadata("llama", CONFIG), tiny()
WHOLE = gguf_bytes(METADATA, TENSORS)


def vocabulary_fields(tokenizer, model):
    tokens = [tokenizer.id_to_token(i) for i in range(tokenizer.get_vocab_size())]
    added = tokenizer.get_added_tokens_decoder()
    types = [(3 if added[i].special else 4) if i in added else 1 for i in range(len(tokens))]
    fields = {"model": model, "tokens": tokens, "token_type": types}
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def tokenize(server, text):
    return server.post("/tokenize", {"prompt": text})["tokens"]


def test_a_real_model_chats_as_it_does_from_its_own_files(tmp_path):
    folder = snapshot_download(REAL_MODEL, allow_patterns=["*.json", "model.safetensors"])
    config, words, settings = (
        json.loads((tmp_path / folder / f"{name}.json").read_text())
        for name in ["config", "tokenizer", "tokenizer_config"]
    )
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    metadata = gguf_metadata("llama", config, **{"rope.freq_base": float(config["rope_theta"])})
    metadata |= vocabulary_fields(tokenizer, "gpt2") | {
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.merges": words["model"]["merges"],
        "tokenizer.ggml.eos_token_id": 0,  # Not the token that ends a turn.
        "tokenizer.chat_template": settings["chat_template"],
        "general.sampling.temp": 0.0,
    }
    tensors, _ = llama_gguf(config, load_file(f"{folder}/model.safetensors"), lambda _: gguf_floats)
    file = tmp_path / "m.gguf"
    file.write_bytes(gguf_bytes(metadata, tensors, min_rank=4))

    question = "What is the capital of France?"
    expected = treadle("generate", folder, question, "--temperature", 0).stdout
    assert "Paris" in expected
    assert treadle("generate", file, question, "--max-tokens", 200).stdout == expected
    (tmp_path / "other.jinja").write_text("1, 2, 3,")
    flags = ["--max-tokens", 2, "--chat-template", tmp_path / "other.jinja"]
    assert treadle("generate", file, question, *flags).stdout.strip() == "4"
    with Server(file) as server:
        for text in TEXTS:
            assert tokenize(server, text) == tokenizer.encode(text).ids


def test_sentencepiece_scores_become_merges(tmp_path):
    prose = (ROOT / "LICENSE").read_text()
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=700, special_tokens=["<s>"], show_progress=False)
    tokenizer.train_from_iterator(prose.split(), trainer)
    metadata = METADATA | vocabulary_fields(tokenizer, "llama") | {"tokenizer.ggml.bos_token_id": 0}
    metadata["tokenizer.ggml.tokens"] += [f"<0x{byte:02X}>" for byte in range(256)]
    metadata["tokenizer.ggml.token_type"] += [6] * 256
    metadata["tokenizer.ggml.scores"] = [-float(i) for i in range(956)]
    (tmp_path / "m.gguf").write_bytes(gguf_bytes(metadata, TENSORS))
    with Server(tmp_path / "m.gguf") as server:
        text = " ".join(prose.split()[:400])
        assert tokenize(server, text) == [0, *tokenizer.encode(text).ids]
        tokens = tokenize(server, "the é")
        assert tokens[-2:] == [700 + 0xC3, 700 + 0xA9]
        assert server.post("/detokenize", {"tokens": tokens[1:]})["prompt"] == "the é"


@pytest.mark.parametrize("token_type", [1, 4])
def test_mistyped_turn_marks_and_suppressed_tokens(token_type, tmp_path):
    words = {
        "model": "llama",
        "tokens": [f"<0x{byte:02X}>" for byte in range(256)] + ["<start_of_turn>", "<end_of_turn>"],
        "token_type": [6] * 256 + [token_type] * 2,
        "scores": [0.0] * 258,
        "add_space_prefix": False,
        "suppress_tokens": list(range(257)),
    }
    metadata = METADATA | {f"tokenizer.ggml.{key}": value for key, value in words.items()}
    metadata["tokenizer.chat_template"] = "<start_of_turn>{{ messages[0].content }}<end_of_turn>"
    (tmp_path / "m.gguf").write_bytes(gguf_bytes(metadata, TENSORS))
    body = {"messages": [{"role": "user", "content": "<end_of_turn>"}]}
    with Server(tmp_path / "m.gguf") as server:
        assert server.post("/tokenize", body)["tokens"] == [256, *b"<end_of_turn>", 257]
        reply = server.post("/v1/chat/completions", body | {"max_tokens": 2})
    assert reply["choices"][0]["finish_reason"] == "stop"
    assert reply["usage"]["completion_tokens"] == 1


def changed(metadata=(), **tensors):
    named = {f"blk.0.{name}.weight": tensor for name, tensor in tensors.items()}
    kept = {name: tensor for name, tensor in (TENSORS | named).items() if tensor}
    return gguf_bytes(METADATA | dict(metadata), kept)


def patched(after, content):
    at = WHOLE.index(after) + len(after)
    return WHOLE[:at] + content + WHOLE[at + len(content) :]


WORDS = {"tokenizer.ggml.tokens": ["a"], "tokenizer.ggml.token_type": [1]}
WORDS |= {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2"}
HUGE = struct.pack("<Q", 2**62)
REFUSED = {
    "is not a GGUF file": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1",
    "version 2 or 3": patched(b"GGUF", struct.pack(">I", 3)),
    "at most 65536 tensors": WHOLE[:8] + HUGE + WHOLE[16:],
    "at most 4096 fields": WHOLE[:16] + HUGE + WHOLE[24:],
    "header goes on past": patched(b"general.architecture\x08\0\0\0", HUGE),
    "items in a list": patched(b"general.architecture", b"\x09\0\0\0\x08\0\0\0" + HUGE),
    "a value of type 9": patched(b"general.architecture", struct.pack("<IIQ", 9, 9, 1)),
    "has a dimension of": patched(b"token_embd.weight\x02\0\0\0", HUGE),
    "overlaps another": patched(b"output_norm.weight", struct.pack("<IQIQ", 1, 64, 0, 0)),
    "is truncated: tensor": WHOLE[:-1],
    "found IQ4_XS": changed(ffn_up=GgufTensor(23, (64, 256), b"")),
    "found type 99": changed(ffn_up=GgufTensor(99, (64, 64), b"")),
    "multiple of 256 weights": changed(ffn_up=GgufTensor(12, (64, 64), b"")),
    "expected shape [64, 64]": changed(ffn_up=gguf_floats(torch.ones(32, 128))[0]),
    "in floats": changed(ffn_norm=GgufTensor(8, (64,), bytes(68))),
    "lacks tensor blk.0.ffn_up.weight": changed(ffn_up=None),
    'attn_q_norm.weight" has no place': changed(attn_q_norm=gguf_floats(torch.ones(64))[0]),
    'found "mamba"': changed({"general.architecture": "mamba"}),
    "expected no experts": changed({"llama.expert_count": 8}),
    'found "longrope"': changed({"llama.rope.scaling.type": "longrope"}),
    "a model that generates text": changed({"llama.pooling_type": 1}),
    "one of 3 parts": changed({"split.count": 3}),
    'found "bert"': changed({"tokenizer.ggml.model": "bert"}),
    'found "falcon"': changed(WORDS | {"tokenizer.ggml.pre": "falcon"}),
    "eos_token_id: expected an integer": changed(WORDS | {"tokenizer.ggml.eos_token_id": 1}),
    "its vocabulary: the merge": changed(WORDS | {"tokenizer.ggml.merges": ["a b"]}),
}


@pytest.mark.parametrize("complaint", REFUSED)
def test_a_bad_file_is_refused_by_name(complaint, tmp_path):
    (tmp_path / "m.gguf").write_bytes(REFUSED[complaint])
    result = treadle("inspect", tmp_path / "m.gguf", "--device", "cpu")
    assert result.returncode == 1
    assert "m.gguf" in result.stdout and complaint in result.stdout, result


@pytest.mark.parametrize("vocabulary_size", [1, 1000])
def test_shapes_may_be_padded_to_four_dimensions(vocabulary_size, tmp_path):
    tensors = tiny(vocabulary_size)
    for name in "qkv":
        del tensors[f"blk.0.attn_{name}.weight"]
    tensors["blk.0.attn_qkv.weight"] = gguf_floats(torch.ones(3 * 64, 64))[0]
    reports = []
    for min_rank in (0, 4):
        (tmp_path / "m.gguf").write_bytes(gguf_bytes(METADATA, tensors, min_rank))
        reports.append(treadle("inspect", tmp_path / "m.gguf", "--device", "cpu").stdout)
    assert f" {vocabulary_size} tokens in the vocabulary" in reports[0]
    assert reports[0].partition("fits")[0] == reports[1].partition("fits")[0]


def test_layers_that_only_draft_are_left_out(tmp_path):
    tensors = TENSORS | {name.replace("blk.0", "blk.1"): each for name, each in TENSORS.items()}
    metadata = METADATA | {"llama.block_count": 2, "llama.nextn_predict_layers": 1}
    (tmp_path / "m.gguf").write_bytes(gguf_bytes(metadata, tensors))
    assert "1 layers" in treadle("inspect", tmp_path / "m.gguf", "--device", "cpu").stdout
    (tmp_path / "m.gguf").write_bytes(gguf_bytes(METADATA, tensors))
    assert "has no place" in treadle("inspect", tmp_path / "m.gguf", "--device", "cpu").stdout


def test_a_header_is_enough_to_inspect(tmp_path):
    """RoPE's factors are a tensor, and the stand-in for a file on the hub has zeros there."""
    tensors = TENSORS | {"rope_freqs.weight": gguf_floats(torch.zeros(32))[0]}
    (tmp_path / "m.gguf").write_bytes(gguf_bytes(METADATA, tensors))
    assert treadle("inspect", tmp_path / "m.gguf", "--device", "cpu").returncode == 0


def split_files(stem):
    names = list(TENSORS)
    return {
        f"{stem}-0000{part + 1}-of-00002.gguf": gguf_bytes(
            (METADATA if part == 0 else {}) | {"split.no": part, "split.count": 2},
            {name: TENSORS[name] for name in names[part::2]},
        )
        for part in range(2)
    }


@pytest.fixture
def hub():
    files = {"tiny-Q4_K_M.gguf": WHOLE, "tiny.f16.gguf": gguf_bytes(METADATA, tiny(700))}
    files |= {"mmproj-F16.gguf": b"", "tiny-UD-Q4_K_M.gguf": b"", "../tiny-Q2_K.gguf": b""}
    files |= {"tiny-IQ4_XS.gguf": REFUSED["found IQ4_XS"]} | split_files("Q8_0/tiny-Q8_0")
    hub = MockHub(files)
    yield hub
    hub.close()


@pytest.fixture
def run(hub, tmp_path):
    def run(command, name, **more):
        env = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": hub.url, "PATH": os.environ["PATH"]} | more
        rest = ["a", "--raw", "--max-tokens", 1] if command == "generate" else []
        return treadle(command, name, *rest, "--device", "cpu", env=env)

    return run


def cached(home):
    (repository,) = scan_cache_dir(home / "hub").repos
    return sorted(file.file_name for each in repository.revisions for file in each.files)


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("", ["tiny-Q4_K_M.gguf"]),
        ("q4_k_m", ["tiny-Q4_K_M.gguf"]),
        ("F16", ["tiny.f16.gguf"]),
        ("tiny.f16.gguf", ["tiny.f16.gguf"]),
        ("Q8_0", list(split_files("tiny-Q8_0"))),
    ],
)
def test_a_tag_chooses_the_file_on_the_hub(tag, files, hub, run, tmp_path):
    result = run("generate", f"{MODEL}:{tag}")
    assert result.returncode == 0, result.stderr
    assert cached(tmp_path) == files
    hub.requests.clear()
    assert run("generate", f"{MODEL}:{tag}").returncode == 0
    assert hub.requests == []


def test_a_lone_file_needs_no_tag_even_offline(hub, run):
    assert run("generate", f"{MODEL}:F16").returncode == 0
    assert run("generate", f"{MODEL}:", HF_HUB_OFFLINE="1").returncode == 1
    hub.files = {"tiny.f16.gguf": hub.files["tiny.f16.gguf"]}
    assert run("generate", f"{MODEL}:").returncode == 0
    assert run("generate", f"{MODEL}:", HF_HUB_OFFLINE="1").returncode == 0


def test_the_hub_is_asked_for_no_weights_that_will_not_be_used(run, tmp_path):
    assert "1000 tokens in the vocabulary" in run("inspect", f"{MODEL}:Q8_0").stdout
    assert "found IQ4_XS" in run("generate", f"{MODEL}:IQ4_XS").stderr
    unknown = run("generate", f"{MODEL}:Q2_K").stderr
    assert "tiny.f16.gguf" in unknown and "mmproj" not in unknown
    assert "HF_HUB_OFFLINE" in run("generate", f"{MODEL}:Q8_0", HF_HUB_OFFLINE="1").stderr
    assert not list(tmp_path.glob("hub/*/blobs/*"))


def test_a_tag_chooses_the_file_in_a_folder(run, tmp_path):
    parts = split_files("tiny-Q8_0")
    for name, content in parts.items():
        (tmp_path / name).write_bytes(content)
    assert run("inspect", f"{tmp_path}:Q8_0").returncode == 0
    assert run("inspect", tmp_path).returncode == 0
    (tmp_path / max(parts)).unlink()
    assert max(parts) in run("inspect", f"{tmp_path}:Q8_0").stdout
