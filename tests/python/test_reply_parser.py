"""Reply formats are found from real tokenizers and templates, and read real replies."""

import dataclasses
import json
import shutil

import pytest
import reply_formats
import vocabularies
from chat_driver import drive
from requirements import get_data_path


def checkpoint(folder, tokenizer, template):
    (folder / "tokenizer.json").symlink_to(tokenizer)
    shutil.copy(get_data_path(f"chat-templates/{template}.jinja"), folder / "chat_template.jinja")
    return folder


def parse(folder, replies, **fields):
    [prompt] = drive([{"folder": folder, "messages": [{"role": "user", "content": "u"}], **fields}])
    return drive([{"folder": folder, "prompt": prompt["text"], "reply": text} for text in replies])


def test_harmony_samples(tmp_path):
    def sample(name):
        return get_data_path(f"harmony/test_{name}.txt").read_text()

    folder = checkpoint(tmp_path, vocabularies.gpt_oss_tokenizer(), "gptoss")
    replies = [
        [*map(int, sample(f"simple_{name}").split())]
        for name in ["reasoning_response", "tool_call"]
    ]
    replies += [sample("streamable_parser"), sample("tool_response_parsing")]
    replies += [sample("does_not_drop_if_ongoing_analysis").split("<|start|>assistant", 1)[1]]
    answer, tokyo, browser, made_up, weather = parse(folder, replies)

    assert answer["end_tokens"] == [200002, 200012]
    assert answer["deltas"] == [
        ["reasoning", 'User asks: "What is 2 + 2?" Simple arithmetic. Provide answer.'],
        ["content", "2 + 2 = 4."],
    ]
    for result, name, arguments in [
        (tokyo, "lookup_weather", {"location": "Tokyo"}),
        (weather, "lookup_weather", {"location": "San Francisco"}),
        (
            browser,
            "browser.search",
            {"query": "current US president July 2025", "topn": 10, "source": "news"},
        ),
    ]:
        [(first, reasoning), *call] = result["deltas"]
        assert first == "reasoning" and reasoning.startswith("User asks")
        assert call == [["call", name], ["arguments", json.dumps(arguments)]]
    assert made_up["deltas"] == []


@pytest.mark.parametrize(
    ("template", "variables", "opening"),
    [
        ("qwen3", {}, "<think>\nHm 🦜\n</think>\n\n"),
        ("qwen3", {"enable_thinking": False}, ""),
        ("qwen3_5_think", {}, "Hm 🦜\n</think>\n\n"),
        ("qwen2_5", {}, ""),
    ],
)
def test_qwen(tmp_path, template, variables, opening):
    folder = checkpoint(tmp_path, vocabularies.qwen_tokenizer(), template)
    call = '<tool_call>\n{"name": "f", "arguments": {"a": "𝄞"}}\n</tool_call>'
    if template == "qwen3_5_think":
        call = (
            "<tool_call>\n<function=f>\n<parameter=a>\n𝄞\n</parameter>\n</function>\n</tool_call>"
        )
    [result] = parse(folder, [f"{opening}Wait.\n{call}<|im_end|>"], variables=variables)
    rest = [["content", "Wait."], ["call", "f"], ["arguments", '{"a": "𝄞"}']]
    assert result["deltas"] == [["reasoning", "Hm 🦜"]] * bool(opening) + rest


@pytest.mark.parametrize("template", ["llama3", "llama3_1", "llama3_2"])
def test_llama(tmp_path, template):
    reply = '{"name": "f", "parameters": {"a": 1}}'
    folder = checkpoint(tmp_path, vocabularies.qwen_tokenizer(), template)
    [result] = parse(folder, [reply], variables={"bos_token": ""})
    calls = [["call", "f"], ["arguments", '{"a": 1}']]
    assert result["deltas"] == ([["content", reply]] if template == "llama3" else calls)


@pytest.mark.parametrize("name", ["qwen-xml", "gemma"])
def test_reads_the_calls_that_the_template_writes(tmp_path, name):
    reply_formats.FORMATS[name].write(tmp_path)
    arguments = {"a": 'é "b"\n\n {c}: <d>', "b": [1.5, None, {"c": "d"}], "c": True, "d": None}
    call = {"function": {"name": "f", "arguments": arguments}}
    asked = [{"role": "user", "content": "u"}]
    replied = [*asked, {"role": "assistant", "reasoning": "Hm", "tool_calls": [call, call]}]
    fields = {"folder": tmp_path, "variables": {"enable_thinking": True}}
    prompt, whole = drive(
        [
            fields | {"messages": asked},
            fields | {"messages": replied, "add_generation_prompt": False},
        ]
    )
    reply = whole["text"].removeprefix(prompt["text"])
    [result] = drive([{"folder": tmp_path, "prompt": prompt["text"], "reply": reply}])
    read = [["call", "f"], ["arguments", json.dumps(arguments, ensure_ascii=False)]]
    assert result["deltas"] == [["reasoning", "Hm"], *read, *read]


@pytest.mark.parametrize(
    ("template", "ends"),
    [("gemma3", ["<end_of_turn>"]), ("gemma4", ["<turn|>", "<|tool_response>"])],
)
def test_gemma_ends_its_turns(tmp_path, template, ends):
    gemma = reply_formats.FORMATS["gemma"]
    changed = dataclasses.replace(
        gemma, template=template, special=f"{gemma.special} <end_of_turn>"
    )
    tokenizer = changed.write(tmp_path)
    [result] = parse(tmp_path, ["So."])
    assert result["end_tokens"] == [tokenizer.token_to_id(end) for end in ends]
    assert result["deltas"] == [["content", "So."]]
