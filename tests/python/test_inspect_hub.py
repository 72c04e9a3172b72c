"""`treadle inspect` gives the load's verdict on a hub model, without downloading weights."""

import json
import os

import pytest
import torch
from mock_hub import MODEL, MockHub
from safetensors.torch import load_file, save_file
from stored_formats import FORMATS, write_quantized
from test_parity import GEMMA4_SMALL, Case, random_inputs, shrunk
from tiny_checkpoint import write_checkpoint
from treadle_program import treadle

CONFIG = shrunk("smollm2-135m", width=128, inner=128, heads=(2, 1), vocabulary=313, layers=1)


@pytest.fixture
def directory(tmp_path):
    """A checkpoint without weights."""
    directory = tmp_path / "model"
    write_checkpoint(directory)
    (directory / "model.safetensors").unlink()
    (directory / "config.json").write_text(json.dumps(CONFIG))
    return directory


def make_tensors(config=CONFIG):
    return {name: tensor.cpu() for name, tensor in random_inputs(Case(config), 0)[0].items()}


def check_verdict(directory, expected_error=None, needs_data=False):
    """Runs `inspect` and `generate` on `directory`, locally and through a hub.

    With `needs_data`, `expected_error` cannot be detected from the headers.
    """
    hub = MockHub({path.name: path.read_bytes() for path in directory.iterdir()})
    home = directory.parent / "home"
    env = {"HF_HOME": str(home), "HF_ENDPOINT": hub.url, "PATH": os.environ["PATH"]}
    try:
        for model in (directory, MODEL):
            for command in (
                ["inspect", model],
                ["generate", model, "a", "--raw", "--max-tokens", 1],
            ):
                result = treadle(*command, "--device", "cpu", env=env, errors="replace")
                is_deferred = needs_data and command == ["inspect", MODEL]
                error = None if is_deferred else expected_error
                assert result.returncode == (1 if error else 0), result
                assert error is None or error in result.stdout + result.stderr
                if (error and not needs_data) or command[0] == "inspect":
                    assert not list(home.glob("hub/*/snapshots/*/*.safetensors"))
    finally:
        hub.close()
    return result


@pytest.mark.parametrize(
    ("changes", "expected_error"),
    [
        ({"lm_head.scale": torch.ones(313)}, "lm_head.scale"),
        ({"model.norm.weight": torch.ones(64)}, "expected shape [128]"),
        ({"model.norm.weight": torch.ones(128).to(torch.float8_e4m3fn)}, "F8_E4M3"),
    ],
)
def test_a_wrong_tensor_is_rejected_from_its_header(directory, changes, expected_error):
    save_file(make_tensors() | changes, directory / "model.safetensors")
    check_verdict(directory, expected_error)


@pytest.mark.parametrize(("value", "expected_error"), [(0.0, None), (1.0, "lm_head.bias")])
def test_an_unused_bias_is_checked_after_the_download(directory, value, expected_error):
    bias = {"lm_head.bias": torch.full((313,), value)}
    save_file(make_tensors() | bias, directory / "model.safetensors")
    check_verdict(directory, expected_error, needs_data=True)


@pytest.mark.parametrize(
    ("prefix", "expected_error"), [("model.text_model.", None), ("thinker.", "lacks tensor")]
)
def test_the_decoder_prefix_is_checked(directory, prefix, expected_error):
    tensors = {name.replace("model.", prefix): tensor for name, tensor in make_tensors().items()}
    save_file(tensors, directory / "model.safetensors")
    check_verdict(directory, expected_error)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("adapter_config.json", {"peft_type": "LORA"}),
    ],
)
def test_an_unsupported_sidecar_file_is_rejected(directory, name, fields):
    save_file(make_tensors(), directory / "model.safetensors")
    (directory / name).write_text(json.dumps(fields))
    check_verdict(directory, name)


def test_a_missing_tokenizer_is_rejected(directory):
    save_file(make_tensors(), directory / "model.safetensors")
    (directory / "tokenizer.json").unlink()
    check_verdict(directory, "tokenizer.json")


def test_pytorch_weights_are_rejected(directory):
    (directory / "pytorch_model.bin").touch()
    check_verdict(directory, "model.safetensors")


@pytest.mark.parametrize("format", ["gptq-symmetric", "gptq-ordered"])
def test_gptq_group_indices_and_zero_biases_are_accepted(directory, format):
    write_quantized(directory, CONFIG, make_tensors(), FORMATS[format])
    tensors = load_file(directory / "model.safetensors")
    tensors["model.layers.0.self_attn.q_proj.bias"] = torch.zeros(128, dtype=torch.float16)
    save_file(tensors, directory / "model.safetensors")
    check_verdict(directory)


@pytest.mark.parametrize(("layer", "expected_error"), [(4, None), (2, "v_norm")])
def test_only_a_shared_kv_layer_may_store_unused_kv_tensors(directory, layer, expected_error):
    (directory / "config.json").write_text(json.dumps(GEMMA4_SMALL))
    extra = {f"model.layers.{layer}.self_attn.v_norm.weight": torch.ones(512)}
    extra["model.layers.3.self_attn.k_proj.weight"] = torch.ones(256, 96)
    save_file(make_tensors(GEMMA4_SMALL) | extra, directory / "model.safetensors")
    check_verdict(directory, expected_error)


def test_unsupported_generation_defaults_are_logged(directory):
    save_file(make_tensors(), directory / "model.safetensors")
    (directory / "generation_config.json").write_text('{"num_beams": 4, "top_k": 5}')
    assert 'ignored: "num_beams"\n' in check_verdict(directory).stderr
    assert "num_beams" in treadle("inspect", directory, "--device", "cpu").stdout
