"""Log-probabilities match those of transformers in float32 about as well as its own BF16 run does.

Select a back end with `-k cpu` or `-k cuda`; `./run mlx` runs MLX's cases. TREADLE_BIN names the
folder of the programs.
"""

import functools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from requirements import skip_or_fail
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.initialization import no_init_weights
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("TREADLE_BIN", ROOT / "build/bin"))
sys.path.append(str(ROOT / "bench"))

import make_checkpoint  # noqa: E402
from make_checkpoint import DEVICE, random_tensors, unquantized_config, write_tensors  # noqa: E402

torch.set_float32_matmul_precision("highest")  # No TF32.
torch.backends.cuda.enable_cudnn_sdp(False)  # It compiles for seconds at each new shape.

ALLOWED_RATIO = 1.25
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.needs_cuda)]
DEVICES += ["mlx"] if os.environ.get("TREADLE_MLX") == "1" else []

# Chunks longer and shorter than the windows, on and off page boundaries, with decodes between.
CHUNKS = [45, 1, 1, 1, 16, 3, 150, 1, 37, *[1] * 15]


def benchmark_config(name):
    return json.loads((ROOT / "bench/models" / name / "config.json").read_text())


def shrunk(name, *, width, inner, heads, vocabulary, layers=2, **fields):
    sizes = {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "eos_token_id": 0,
    }
    config = benchmark_config(name) | sizes | fields
    return {key: value for key, value in config.items() if value is not None}


@dataclass
class Case:
    config: dict
    dtype: torch.dtype = torch.bfloat16
    shard_bytes: int = 1 << 40
    tied_names: tuple = ("model.embed_tokens.weight",)  # Under which a tied matrix is stored.
    seeds: int = 2
    sequences: int = 2
    split_experts: bool = False  # Into three matrices each.


GPT_OSS = shrunk(
    "gpt-oss-20b", width=160, inner=96, heads=(8, 1), vocabulary=1003, layers=4, num_local_experts=8
)
GPT_OSS["sliding_window"] = 24
LLAMA = shrunk("llama-3.2-1b", width=224, inner=352, heads=(7, 1), vocabulary=517)
LLAMA["rope_parameters"]["original_max_position_embeddings"] = 64
QWEN = shrunk("qwen3-0.6b", width=96, inner=160, heads=(6, 2), vocabulary=999)
QWEN2 = shrunk(
    "qwen3-8b", width=448, inner=96, heads=(7, 1), vocabulary=411, model_type="qwen2", head_dim=None
)
MISTRAL = shrunk(
    "qwen3-8b", width=160, inner=224, heads=(4, 1), vocabulary=389, model_type="mistral"
)
QWEN_MOE = shrunk("qwen3-30b-a3b", width=160, inner=96, heads=(8, 1), vocabulary=777)
QWEN_MOE |= {"num_experts": 20, "moe_intermediate_size": 96}
GEMMA3 = shrunk("gemma-3-27b", width=160, inner=224, heads=(4, 2), vocabulary=401, layers=3)
GEMMA3 |= {"sliding_window": 33, "sliding_window_pattern": 3}
GEMMA4 = {"sliding_window": 33, "final_logit_softcapping": 8.0, "vocab_size_per_layer_input": 313}
GEMMA4_SMALL = shrunk(
    "gemma-4-e4b",
    width=96,
    inner=64,
    heads=(2, 1),
    vocabulary=313,
    layers=5,
    layer_types=[f"{kind}_attention" for kind in ["sliding", "sliding", "full", "sliding", "full"]],
    num_kv_shared_layers=2,
    use_double_wide_mlp=True,
    hidden_size_per_layer_input=32,
    **GEMMA4,
)
GEMMA4_MOE = shrunk("gemma-4-26b-a4b", width=96, inner=160, heads=(4, 2), vocabulary=313, **GEMMA4)
GEMMA4_MOE |= {"num_global_key_value_heads": 1, "num_experts": 12, "top_k_experts": 4}
GEMMA4_MOE |= {"moe_intermediate_size": 64, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4_DENSE = GEMMA4_MOE | {"enable_moe_block": False}
HYBRID = {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN3_5 = shrunk("qwen3.5-0.8b", width=96, inner=160, heads=(4, 2), vocabulary=353, layers=3)
QWEN3_5 |= HYBRID
QWEN3_5_MOE = shrunk("qwen3.5-35b-a3b", width=160, inner=None, heads=(4, 1), vocabulary=353)
QWEN3_5_MOE |= HYBRID | {"num_experts": 20, "moe_intermediate_size": 64}
QWEN3_5_MOE |= {"shared_expert_intermediate_size": 96}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def rope(config, **fields):
    return {"rope_parameters": config["rope_parameters"] | fields}


CASES = {
    "gpt-oss-mxfp4": Case(GPT_OSS, shard_bytes=500_000),
    "gpt-oss-bf16": Case(
        shrunk(
            "gpt-oss-20b",
            width=96,
            inner=160,
            heads=(6, 3),
            vocabulary=301,
            num_local_experts=5,
            num_experts_per_tok=3,
            quantization_config=None,
        )
    ),
    "llama3-tied": Case(LLAMA),
    "llama-biases-f16": Case(
        shrunk(
            "smollm2-135m",
            width=160,
            inner=96,
            heads=(5, 5),
            vocabulary=257,
            head_dim=128,
            attention_bias=True,
            mlp_bias=True,
            tie_word_embeddings=False,
        ),
        torch.float16,
    ),
    "qwen3-tied-twice": Case(QWEN, tied_names=("model.embed_tokens.weight", "lm_head.weight")),
    "qwen3-sliding-head-only-f32": Case(
        QWEN | {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1},
        torch.float32,
        shard_bytes=300_000,
        tied_names=("lm_head.weight",),
    ),
    "qwen2-tied": Case(QWEN2 | {"tie_word_embeddings": True, "sliding_window": 33}),
    "qwen2-sliding": Case(
        QWEN2 | {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1}
    ),
    "mistral": Case(MISTRAL | {"sliding_window": None}),
    "mistral-sliding": Case(MISTRAL | {"sliding_window": 40}),
    "ministral": Case(
        MISTRAL
        | {"model_type": "ministral", "sliding_window": 40}
        | {"layer_types": ["full_attention", "sliding_attention"]}
    ),
    "qwen3-moe": Case(QWEN_MOE, shard_bytes=500_000, split_experts=True),
    "qwen3-moe-stacked-mixed": Case(
        QWEN_MOE
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | {"use_sliding_window": True, "sliding_window": 50}
    ),
    "gemma3": Case(GEMMA3),
    "gemma4-small": Case(GEMMA4_SMALL),
    "gemma4-moe": Case(GEMMA4_MOE),
    "qwen3.5-yarn-biases": Case(
        QWEN3_5
        | rope(QWEN3_5, **YARN)
        | {"max_position_embeddings": 131072, "attention_bias": True}
    ),
    "qwen3.5-moe": Case(QWEN3_5_MOE, split_experts=True),
}
FULL_WIDTH = Case(
    benchmark_config("gpt-oss-20b")
    | {"num_hidden_layers": 2, "vocab_size": 8191, "eos_token_id": 0},
    seeds=1,
    sequences=4,
)


def lively_scale(name, shape):
    """Each block adds about as much as the residual stream holds, and clamps are reached."""
    if name.endswith("bias"):
        return 0.3
    if "q_norm" in name and shape[0] >= 256:  # In Gemma 4, attention has no other scale.
        return shape[0] ** -0.5
    if "embed_tokens" in name or len(shape) == 1:
        return 3 if "sinks" in name or "A_log" in name else 1
    gains = {"lm_head": 2, "router": 2, "experts.gate_up": 4, "experts.down": 0.1}
    gains["mlp.gate."] = gains["router"]
    return next((gain for part, gain in gains.items() if part in name), 1.2) / shape[1] ** 0.5


class Driver:
    """Runs tests/parity/driver.cpp, and starts it again if it dies."""

    def __init__(self, folder):
        self.output = folder / "output"
        self.process = None

    def run(self, **job):
        if self.process is None or self.process.poll() is not None:
            self.process = subprocess.Popen(
                BIN / "parity_driver", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
        line = json.dumps(job | {"output": self.output}, default=str)
        print(line, file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline().strip()
        if "the MLX back end cannot run" in reply:
            pytest.skip(reply)
        assert reply == "ok", reply or f"the driver ended with status {self.process.wait()}"
        return torch.frombuffer(bytearray(self.output.read_bytes()), dtype=torch.float32)

    def logprobs(self, folder, device, tokens, chunks=CHUNKS, **more):
        flat = tokens.flatten().tolist()
        logits = self.run(
            job="logits", model=folder, device=device, tokens=flat, chunks=chunks, **more
        )
        return logits.view(*tokens.shape, -1).to(DEVICE).log_softmax(-1)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    driver = Driver(tmp_path_factory.mktemp("driver"))
    yield driver
    if driver.process:
        driver.process.communicate()


def reference_model(config, dtype):
    """Made in `dtype` and not converted to it, which would round the RoPE frequencies too."""
    with torch.device(DEVICE), no_init_weights():
        return AutoModelForCausalLM.from_config(
            unquantized_config(config), dtype=dtype, experts_implementation="eager"
        ).eval()


@torch.no_grad()
def reference_logprobs(config, tensors, tokens):
    """In float32, and in BF16."""
    state = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        packed = tensors[f"{name}_blocks"], tensors[f"{name}_scales"]
        state[name] = convert_moe_packed_tensors(*packed)
    state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])

    def run(dtype):
        model = reference_model(config, dtype)
        model.load_state_dict(state)
        return model(tokens.to(DEVICE), use_cache=False).logits.float().log_softmax(-1)

    return run(torch.float32), run(torch.bfloat16)


def write_checkpoint(folder, case, tensors):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(case.config))
    stored = dict(tensors)
    if case.config["tie_word_embeddings"]:
        stored |= dict.fromkeys(case.tied_names, stored.pop("model.embed_tokens.weight"))
    for name in [name for name in stored if case.split_experts and ".experts." in name]:
        stem, stack = name.rsplit(".", 1)
        parts = stack.split("_")[:-1]
        for expert, matrix in enumerate(stored.pop(name)):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                stored[f"{stem}.{expert}.{part}_proj.weight"] = rows
    write_tensors(folder, stored.items(), case.shard_bytes)
    return folder


def random_inputs(case, seed):
    tensors = dict(random_tensors(case.config, lively_scale, case.dtype, seed))
    generator = torch.Generator().manual_seed(seed)
    shape = case.sequences, sum(CHUNKS)
    return tensors, torch.randint(case.config["vocab_size"], shape, generator=generator)


def mean_error(logprobs, exact):
    return (logprobs - exact).abs().mean().item()


@pytest.fixture
def check_ratio(request, capsys):
    """Takes triples of log-probabilities: Treadle's, the float32 reference's and the BF16 one's."""

    def check(runs):
        errors = [(mean_error(ours, exact), mean_error(bf16, exact)) for ours, exact, bf16 in runs]
        ours, theirs = torch.tensor(errors).mean(0).tolist()
        with capsys.disabled():
            print(f"\n{request.node.name}: {ours:.5f} / BF16's {theirs:.5f} = {ours / theirs:.3f}")
        assert ours <= ALLOWED_RATIO * theirs

    return check


def random_runs(case, driver, device, folder):
    for seed in range(case.seeds):
        tensors, tokens = random_inputs(case, seed)
        ours = driver.logprobs(write_checkpoint(folder, case, tensors), device, tokens)
        shutil.rmtree(folder)
        yield ours, *reference_logprobs(case.config, tensors, tokens)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_random_weights(name, device, driver, check_ratio, tmp_path):
    check_ratio(random_runs(CASES[name], driver, device, tmp_path / "model"))


@pytest.mark.parametrize("device", DEVICES[1:2])
def test_gpt_oss_at_full_width(device, driver, check_ratio, tmp_path):
    check_ratio(random_runs(FULL_WIDTH, driver, device, tmp_path / "model"))


def multimodal(kind, text, vision, **rope_fields):
    text = {key: value for key, value in text.items() if key not in ("model_type", "architectures")}
    text["rope_parameters"] = text["rope_parameters"] | rope_fields
    return {"model_type": kind, "text_config": text, "vision_config": vision}


VISION = {"hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "depth": 1}
PIXTRAL = {"hidden_size": 32, "head_dim": 32, "num_attention_heads": 1, "num_hidden_layers": 1}
SIGLIP = PIXTRAL | {"intermediate_size": 32}
MULTIMODAL = [
    multimodal("mistral3", MISTRAL, PIXTRAL) | {"tie_word_embeddings": False},
    multimodal("qwen2_vl", QWEN2, {"embed_dim": 32, "depth": 1}, mrope_section=[8, 12, 12]),
    multimodal("qwen2_5_vl", QWEN2, VISION, mrope_section=[8, 12, 12]),
    multimodal("qwen3_vl", QWEN, VISION | {"deepstack_visual_indexes": []}),
    {"model_type": "gemma3", "text_config": GEMMA3, "vision_config": SIGLIP},
    {"model_type": "idefics3", "text_config": LLAMA, "vision_config": SIGLIP},
    multimodal("gemma4", GEMMA4_SMALL, None),
    multimodal("gemma4_unified", GEMMA4_DENSE, None),
    multimodal("qwen3_5", QWEN3_5, VISION) | {"tie_word_embeddings": True},
    multimodal("qwen3_5_moe", QWEN3_5_MOE, VISION),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("config", MULTIMODAL, ids=lambda config: config["model_type"])
@torch.no_grad()
def test_the_text_of_a_multimodal_checkpoint(config, device, driver, check_ratio, tmp_path):
    """transformers writes the files, with the names and fields that it publishes."""
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(unquantized_config(config))
    for name, parameter in model.state_dict().items():
        parameter.copy_(parameter.normal_(0, lively_scale(name, parameter.shape)).bfloat16())
    model.save_pretrained(tmp_path)
    tokens = torch.randint(20, config["text_config"]["vocab_size"], (2, sum(CHUNKS)))

    def run(dtype):
        saved = AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=dtype).to(DEVICE)
        return saved(input_ids=tokens.to(DEVICE)).logits.float().log_softmax(-1)

    ours = driver.logprobs(tmp_path, device, tokens)
    check_ratio([(ours, run(torch.float32), run(torch.bfloat16))])


@pytest.fixture(scope="module")
def smollm2():
    files = ["*config.json", "model.safetensors", "tokenizer.json"]
    try:
        return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))
    except OSError as error:
        skip_or_fail("hub", f"the hub cannot be reached: {error}")


@pytest.mark.parametrize("device", DEVICES)
def test_real_weights(smollm2, device, driver, check_ratio):
    text = (
        "A treadle is a pedal that turns the rocking of a foot into rotation. Sewing machines, "
        "looms, lathes and grindstones all used one before electric motors became cheap, because "
        "it leaves both hands free for the work. A rod joins the pedal to a crank, and a heavy "
        "wheel carries the motion past the two points at which the crank cannot push.\n\n"
        "def turns(strokes: int, ratio: float = 4.5) -> float:\n    return strokes * ratio\n"
    )
    tokens = AutoTokenizer.from_pretrained(smollm2)(text, return_tensors="pt").input_ids
    chunks = [37, tokens.shape[1] - 45, *[1] * 8]
    config = json.loads((smollm2 / "config.json").read_text())
    references = reference_logprobs(config, load_file(smollm2 / "model.safetensors"), tokens)
    check_ratio([(driver.logprobs(smollm2, device, tokens, chunks), *references)])


# A case, the config fields to change, and the end of the names of tensors to fill with a value.
FAULTS = {
    "window": ("gpt-oss-mxfp4", {"sliding_window": 25}, None),
    "clamp": ("gpt-oss-mxfp4", {"swiglu_limit": 1000}, None),
    "active experts": ("gpt-oss-mxfp4", {"num_experts_per_tok": 3}, None),
    "yarn scale": ("gpt-oss-mxfp4", rope(GPT_OSS, attention_factor=1), None),
    "sinks": ("gpt-oss-mxfp4", {}, ("sinks", -100)),
    "router bias": ("gpt-oss-mxfp4", {}, ("router.bias", 0)),
    "gate and up bias": ("gpt-oss-mxfp4", {}, ("gate_up_proj_bias", 0)),
    "down bias": ("gpt-oss-mxfp4", {}, ("down_proj_bias", 0)),
    "key bias": ("llama-biases-f16", {}, ("k_proj.bias", 0)),
    "mlp bias": ("llama-biases-f16", {}, ("down_proj.bias", 0)),
    "llama3 scaling": ("llama3-tied", rope(LLAMA, rope_type="default"), None),
    "key norm": ("qwen3-tied-twice", {}, ("k_norm.weight", 1)),
    "value bias": ("qwen2-tied", {}, ("v_proj.bias", 0)),
    "window on every layer": ("mistral-sliding", {"sliding_window": 41}, None),
    "one expert fewer": ("qwen3-moe", {"num_experts_per_tok": 7}, None),
    "query scale": ("gemma3", {"query_pre_attn_scalar": 128}, None),
    "local rope": ("gemma3", {"rope_local_base_freq": 1e6}, None),
    "logit cap": ("gemma4-small", {"final_logit_softcapping": None}, None),
    "side table": ("gemma4-small", {}, ("embed_tokens_per_layer.weight", 0)),
    "side projection": ("gemma4-small", {}, ("per_layer_model_projection.weight", 0)),
    "layer scalar": ("gemma4-moe", {}, ("layer_scalar", 1)),
    "expert scales": ("gemma4-moe", {}, ("per_expert_scale", 1)),
    "decay bias": ("qwen3.5-moe", {}, ("dt_bias", 0)),
    "partial rope": ("qwen3.5-moe", rope(QWEN3_5_MOE, partial_rotary_factor=0.5), None),
    "shared expert's gate": ("qwen3.5-moe", {}, ("shared_expert_gate.weight", 0)),
}


@functools.cache
def sound_run(name):
    tensors, tokens = random_inputs(CASES[name], 0)
    return tensors, tokens, *reference_logprobs(CASES[name].config, tensors, tokens)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_the_cpu_breaks_parity(fault, driver, tmp_path):
    """The weights are large enough for the tests above to notice each feature."""
    name, fields, filled = FAULTS[fault]
    sound, tokens, exact, bf16 = sound_run(name)
    tensors = {
        key: torch.full_like(tensor, filled[1]) if filled and key.endswith(filled[0]) else tensor
        for key, tensor in sound.items()
    }
    folder = write_checkpoint(tmp_path / "model", Case(CASES[name].config | fields), tensors)
    error = mean_error(driver.logprobs(folder, "cpu", tokens), exact)
    assert error > ALLOWED_RATIO * mean_error(bf16, exact)


ROPES = {
    **{folder.name: benchmark_config(folder.name) for folder in (ROOT / "bench/models").iterdir()},
    "linear": QWEN | rope(QWEN, rope_type="linear", factor=3.0),
    "truncated yarn": QWEN | rope(QWEN, **YARN) | {"max_position_embeddings": 131072},
    "yarn with mscale": QWEN | rope(QWEN, **YARN, mscale=0.7, mscale_all_dim=1.1, beta_fast=16),
    "llama3 at head size 128": LLAMA | rope(LLAMA, factor=8.0) | {"head_dim": 128},
    "rope_scaling": {key: value for key, value in QWEN.items() if key != "rope_parameters"}
    | {"rope_theta": 5e6, "rope_scaling": {"type": "yarn", "factor": 2.5}},
}


@pytest.mark.parametrize("name", sorted(ROPES))
def test_rope_frequencies(name, driver, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(ROPES[name]))
    config = unquantized_config(ROPES[name])
    with torch.device("meta"):
        rotary = type(AutoModelForCausalLM.from_config(config).model.rotary_emb)
    kinds = [f"{kind}_" for kind in getattr(rotary(config), "layer_types", [])] or [""]
    ours = {
        kind: driver.run(job="rope", model=tmp_path, slides="sliding" in kind) for kind in kinds
    }

    def pairs():
        theirs = rotary(config)
        for kind, values in ours.items():
            frequencies = getattr(theirs, f"{kind}inv_freq")
            assert values[-1] == torch.tensor(getattr(theirs, f"{kind}attention_scaling"))
            assert not values[len(frequencies) : -1].any()
            yield values[: len(frequencies)], frequencies

    # torch's vectorised power may be off by one bit, and differently on each kind of processor.
    # That is the only difference: with the power correctly rounded, every bit agrees.
    assert all((a.view(torch.int32) - b.view(torch.int32)).abs().max() <= 2 for a, b in pairs())
    monkeypatch.setattr(torch.Tensor, "__rpow__", lambda x, y: torch.pow(y, x.double()).float())
    assert all(torch.equal(a, b) for a, b in pairs())


def test_example_continues_a_count(smollm2):
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    prompt = tokenizer("1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,", return_tensors="pt").input_ids
    command = [BIN / "packed_steps", smollm2, *map(str, prompt[0].tolist())]
    greedy, sampled = subprocess.check_output(command, text=True).splitlines()
    assert tokenizer.decode(list(map(int, greedy.split()))) == " 13, 14, 15, 16,"
    assert tokenizer.decode(list(map(int, sampled.split()))).startswith(" 13,")


def test_make_checkpoint_writes_a_folder_that_loads(driver, tmp_path, monkeypatch):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/config.json").write_text(json.dumps(GPT_OSS))
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "config"), str(tmp_path / "model")])
    make_checkpoint.main()
    logprobs = driver.logprobs(tmp_path / "model", "cpu", torch.arange(8)[None], [8])
    assert logprobs.isfinite().all() and logprobs.std() > 0.1
