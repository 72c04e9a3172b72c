"""Each family through the real server and engine, on random weights with its own template."""

import json

import pytest
from reply_formats import FORMATS, WEATHER, Format
from treadle_program import Server, write_config

CHAT = "/v1/chat/completions"
SHAPE = {"vocab_size": 320, "num_hidden_layers": 2, "num_key_value_heads": 1, "sliding_window": 40}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA_NETS = {"full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
GEMMA3 = Format("gemma3", "<eos> <start_of_turn> <end_of_turn>", "", "", "", [])
FAMILIES = {
    "qwen2": (FORMATS["qwen"], {}),
    "qwen3_moe": (FORMATS["qwen"], EXPERTS | {"norm_topk_prob": True}),
    "mistral": (FORMATS["mistral-list"], {}),
    "gemma3_text": (GEMMA3, {"sliding_window_pattern": 2}),
    "gemma4_text": (FORMATS["gemma"], {"hidden_size_per_layer_input": 32}),
    "qwen3_5_text": (FORMATS["qwen-xml"], DELTA_NETS),
    "qwen3_5_moe_text": (
        FORMATS["qwen-xml"],
        DELTA_NETS | EXPERTS | {"shared_expert_intermediate_size": 32},
    ),
}


def checkpoint(folder, family, **changes):
    form, fields = FAMILIES[family]
    form.write(write_config(folder, model_type=family, **SHAPE | fields | changes))
    return folder


def converse(server):
    """The tokens of two turns with their log-probabilities, and what the second found cached."""
    messages = [{"role": "user", "content": "Say it again. " * 20}]
    body = {"messages": messages, "max_tokens": 24, "ignore_eos": True, "logprobs": True, "seed": 1}
    first = server.post(CHAT, body)
    messages += [{"role": "assistant", "content": "No."}, {"role": "user", "content": "Do."}]
    second = server.post(CHAT, body)
    tokens = [reply["choices"][0]["logprobs"] for reply in (first, second)]
    return tokens, second["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("family", FAMILIES)
def test_caching_and_drafts_change_no_output(family, tmp_path):
    folder = checkpoint(tmp_path / "model", family, num_hidden_layers=24)
    # A draft model is used only if it is much smaller. It may pad its vocabulary differently.
    draft = checkpoint(tmp_path / "draft", family, vocab_size=288 if "qwen" in family else 352)
    flags = ["--random-weights", "--device", "cpu"]
    with Server(folder, *flags, "--speculative", "off", "--no-enable-prefix-caching") as server:
        expected, _ = converse(server)
    with Server(folder, *flags, "--draft-model", draft) as server:
        tokens, cached = converse(server)
        assert tokens == expected
        assert cached >= 256
        assert server.metrics()["spec_decode_num_draft_tokens_total"] > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_a_forced_call_is_parsed(family, tmp_path):
    city = {"properties": {"city": {"enum": ["Bern"]}}, "required": ["city"], "type": "object"}
    function = WEATHER | {"parameters": city | {"additionalProperties": False}}
    tool = {"type": "function", "function": function}
    body = {"messages": [{"role": "user", "content": "Weather?"}], "tools": [tool], "seed": 1}
    body |= {"tool_choice": tool, "reasoning_effort": "none"}
    with Server(checkpoint(tmp_path, family), "--random-weights", "--device", "cpu") as server:
        [call] = server.post(CHAT, body)["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Bern"}


def test_suppressed_tokens_are_never_drawn(tmp_path):
    folder = checkpoint(tmp_path, "gemma4_text")
    others = [token for token in range(400) if token != ord("a")]
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": others}))
    with Server(folder, "--random-weights", "--device", "cpu") as server:
        reply = server.post("/v1/completions", {"prompt": "b", "max_tokens": 8})
    assert reply["choices"][0]["text"] == "a" * 8


def test_the_checkpoints_own_tokens_do_not_count_against_a_requests_limits(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": [1998]}))
    flags = ["--random-weights", "--device", "cpu"]
    write_config(tmp_path, vocab_size=2000, eos_token_id=1999)
    with Server(tmp_path, *flags) as server:
        body = {
            "prompt": "a",
            "min_tokens": 2,
            "max_tokens": 2,
            "stop_token_ids": list(range(256)),
            "logit_bias": {str(token): 1 for token in range(2, 1026)},
        }
        assert server.post("/v1/completions", body)["usage"]["completion_tokens"] == 2
        disjoint = body | {"stop_token_ids": list(range(1026, 1282))}
        assert "over the limit of 1280" in server.fetch("/v1/completions", disjoint)[2]
        server.post("/v1/completions", disjoint | {"min_tokens": 0})
        assert (
            server.fetch("/v1/completions", body | {"stop_token_ids": list(range(257))})[0] == 400
        )
