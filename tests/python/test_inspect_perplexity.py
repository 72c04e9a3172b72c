"""`treadle inspect` and `treadle perplexity`, as a user runs them."""

import math
import os
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from treadle_program import REAL_MODEL, ROOT, TINY_CONFIG, treadle, write_config

TEXT = (
    "A treadle is a pedal that turns the rocking of a foot into rotation.\n\nSewing machines, "
    "looms, lathes and grindstones all used one before electric motors became cheap, because it "
    "leaves both hands free for the work.\nA café's rod joins the pedal to a crank. <|im_end|>\n"
)


def report(*arguments, status=0, **options):
    result = treadle(*arguments, "--device", "cpu", **options)
    assert result.returncode == status, result.stderr
    return dict(re.findall(r"^(\w+) +(.*)", result.stdout, re.MULTILINE))


@torch.no_grad()
def reference_loss(model, windows):
    losses = [
        model(ids, labels=ids).loss.item() * (ids.numel() - 1)
        for ids in (torch.tensor([window]) for window in windows)
    ]
    return sum(losses) / sum(len(window) - 1 for window in windows)


def test_perplexity_matches_transformers(tmp_path):
    ids = AutoTokenizer.from_pretrained(REAL_MODEL)(TEXT, split_special_tokens=True).input_ids
    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    loss = reference_loss(model, [ids[at : at + 32] for at in range(0, len(ids) - 1, 31)])

    (tmp_path / "text").write_bytes(("\ufeff" + TEXT.replace("\n", "\r\n")).encode())
    ours = report("perplexity", REAL_MODEL, tmp_path / "text", "--window", 32)
    assert int(ours["tokens"]) == len(ids) - 1
    assert float(ours["loss"]) == pytest.approx(loss, abs=0.005)
    assert float(ours["perplexity"]) == pytest.approx(math.exp(loss), rel=0.005)
    assert report("perplexity", REAL_MODEL, "-", "--window", 32, input=TEXT) == ours


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A checkpoint with a BOS, whose tokenizer marks the start of a text with a space."""
    folder = tmp_path_factory.mktemp("small")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=120, special_tokens=["<s>"], show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    torch.manual_seed(0)
    config = LlamaConfig(**TINY_CONFIG | {"vocab_size": 120, "initializer_range": 0.1})
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return folder, tokenizer, model


def test_quantization_trades_bytes_for_a_little_loss():
    def measure(*flags):
        loss = report("perplexity", REAL_MODEL, "-", *flags, input=TEXT)["loss"]
        return float(loss), float(report("inspect", REAL_MODEL, *flags)["weights"].split()[0])

    (exact, whole), (eight, half), (four, less) = (
        measure(*flags) for flags in [[], ["--quantization", "int8"], ["--quantization", "int4"]]
    )
    assert 0 < abs(eight - exact) < 0.05 and 0 < abs(four - exact) < 0.4
    assert half < 0.52 * whole and less < 0.35 * whole


def test_a_file_of_many_pieces_scores_as_a_whole(small, tmp_path):
    folder, tokenizer, model = small
    text = TEXT * 500
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    loss = reference_loss(model, [[0, *ids[at : at + 255]] for at in range(0, len(ids), 255)])
    (tmp_path / "text").write_bytes(text.replace("\n", "\r\n").encode())
    ours = report("perplexity", folder, tmp_path / "text", "--window", 256)
    assert int(ours["tokens"]) == len(ids)
    assert float(ours["loss"]) == pytest.approx(loss, abs=1e-4)


def test_windows_begin_with_a_bos_that_only_the_template_writes(small, tmp_path):
    folder = shutil.copytree(small[0], tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("$A")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    expected = report("perplexity", small[0], "-", "--window", 32, input=TEXT)
    assert report("perplexity", folder, "-", "--window", 32, input=TEXT) == expected


@pytest.mark.parametrize("line_ending", ["\r", "\r\n", "\r\r\n"])
def test_perplexity_reads_every_line_ending_as_lf(line_ending, small, tmp_path):
    expected = report("perplexity", small[0], "-", "--window", 32, input=TEXT)
    (tmp_path / "text").write_bytes(TEXT.replace("\n", line_ending).encode())
    assert report("perplexity", small[0], tmp_path / "text", "--window", 32) == expected


def test_a_crlf_across_two_chunks_is_one_line_ending(small, tmp_path):
    first_line = "a" * ((64 << 10) - 1)
    expected = report("perplexity", small[0], "-", "--window", 64, input=f"{first_line}\na")
    (tmp_path / "text").write_bytes(f"{first_line}\r\na".encode())
    assert report("perplexity", small[0], tmp_path / "text", "--window", 64) == expected


def test_a_character_may_straddle_two_pieces(small):
    ours = report("perplexity", small[0], "-", "--window", 64, input="a" + "é" * 40000)
    assert 40001 <= int(ours["tokens"]) <= 40003


def test_perplexity_names_what_is_wrong(small, tmp_path):
    (tmp_path / "latin").write_bytes(b"caf\xe9")
    (tmp_path / "empty").write_bytes(b"")
    for cause, arguments in [
        ("No such file", [tmp_path / "missing"]),
        ("Is a directory", [tmp_path]),
        ("latin is not valid UTF-8 at byte 3", [tmp_path / "latin"]),
        ("empty is too short", [tmp_path / "empty"]),
        ("--window is 9000", [tmp_path / "empty", "--window", 9000]),
    ]:
        result = treadle("perplexity", small[0], *arguments)
        assert (result.returncode, result.stdout) == (1, "")
        assert cause in result.stderr.splitlines()[-1]


def test_inspect_foresees_the_context_of_a_real_run():
    flags = ["--kv-cache-memory-bytes", "50MB"]
    run = treadle("generate", REAL_MODEL, "a", "--max-tokens", 1, "--device", "cpu", *flags)
    seen = report("inspect", REAL_MODEL, *flags)
    assert (seen["supported"], seen["fits"]) == ("yes", "yes, on the CPU")
    assert seen["weights"] == "269.0 MB, by the files' headers"
    assert seen["cache"] == "23.0 kB for each token"
    assert f"of up to {seen['context'].split()[0]} tokens" in run.stderr


def test_inspect_needs_only_a_config(tmp_path):
    folder = ROOT / "bench/models/qwen3-30b-a3b"
    seen = report("inspect", folder, "--max-model-len", 999, "--kv-cache-memory-bytes", 1, status=1)
    assert seen["weights"].startswith("61.06 GB, by the config")
    assert seen["fits"].startswith("no: ")
    sizes = [
        report("inspect", write_config(tmp_path, torch_dtype=dtype))["weights"][:8]
        for dtype in ("bfloat16", "float32")
    ]
    assert sizes == ["313.7 kB", "627.5 kB"]


def test_inspect_says_why_not(tmp_path):
    def why(**fields):
        return report("inspect", write_config(tmp_path, **fields), status=1)["supported"]

    assert re.match("no: .*model_type.*mamba", why(model_type="mamba"))
    assert "mlp_only_layers" in why(model_type="qwen3_moe", mlp_only_layers=[0] * 2000)
    layers = {str(layer): {} for layer in range(2000)}
    assert "per_layer_config" in why(model_type="gemma4_text", per_layer_config=layers)
    save_file({"model.norm.weight": torch.ones(64)}, tmp_path / "model.safetensors")
    assert "lacks tensor" in why()
    os.truncate(tmp_path / "model.safetensors", 100)
    assert "truncated" in why()
