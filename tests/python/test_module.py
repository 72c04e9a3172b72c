"""The Python package's LLM and AsyncLLM, on real weights."""

import asyncio
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace

import numpy as np
import pytest
from treadle import LLM, AsyncLLM, RequestOutputKind, SamplingParams, StructuredOutputsParams
from treadle_program import REAL_MODEL, ROOT, treadle, write_config

GREEDY = SamplingParams(temperature=0, max_tokens=8)
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


@pytest.fixture(scope="module")
def llm():
    return LLM(REAL_MODEL, max_model_len=256)


@pytest.fixture(scope="module")
def streaming():
    """With one place, so that a request that is not cancelled holds up the next for minutes."""
    return AsyncLLM(REAL_MODEL, max_num_seqs=1)


async def gather(stream):
    return [output async for output in stream]


def test_generate_keeps_order_and_matches_the_program(llm, capfd):
    seeded = SamplingParams(seed=5, max_tokens=20)
    story, count = llm.generate(["Once upon", "1, 2, 3, 4, 5,"], [seeded, GREEDY])
    assert "2/2" in capfd.readouterr().err
    assert count.prompt == "1, 2, 3, 4, 5,"
    assert count.finished
    assert count.outputs[0].text.startswith(" 6, 7,")
    assert (count.outputs[0].finish_reason, len(count.outputs[0].token_ids)) == ("length", 8)
    flags = ["--raw", "--seed", 5, "--max-tokens", 20, "--temperature", 1]
    printed = treadle("generate", REAL_MODEL, "Once upon", *flags).stdout
    assert printed.rstrip() == story.outputs[0].text.rstrip()
    [again] = llm.generate({"prompt_token_ids": np.array(story.prompt_token_ids)}, seeded)
    assert again.outputs == story.outputs


def test_chat_takes_one_conversation_or_many(llm):
    [one] = llm.chat(QUESTION, GREEDY)
    assert "Paris" in one.outputs[0].text
    choice = SamplingParams(n=3, structured_outputs=StructuredOutputsParams(choice=["a", "b"]))
    stopped, chosen = llm.chat([QUESTION, QUESTION], [replace(GREEDY, stop="Paris"), choice])
    assert stopped.outputs[0].stop_reason == "Paris"
    assert stopped.num_cached_tokens > 0
    assert [output.text in "ab" for output in chosen.outputs] == [True] * 3


def test_logprobs_agree_between_chat_generate_and_prompt(llm):
    params = replace(GREEDY, logprobs=2)
    [chat] = llm.chat(QUESTION, params)
    reply = chat.outputs[0]
    [plain] = llm.generate({"prompt_token_ids": chat.prompt_token_ids}, params)
    assert plain.outputs[0].logprobs == reply.logprobs
    drawn = [row[token] for row, token in zip(reply.logprobs, reply.token_ids, strict=True)]
    assert {entry.rank for entry in drawn} == {1}
    assert "".join(entry.decoded_token for entry in drawn).startswith(reply.text)
    assert reply.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in drawn))
    whole = {"prompt_token_ids": chat.prompt_token_ids + reply.token_ids}
    [scored] = llm.generate(whole, replace(GREEDY, prompt_logprobs=2))
    assert scored.prompt_logprobs[0] is None
    assert scored.prompt_logprobs[-len(drawn) :] == reply.logprobs


def test_quantization_changes_the_odds_and_not_the_answer(llm):
    rounded = LLM(REAL_MODEL, max_model_len=256, quantization="int8", precise_activations=True)
    params = replace(GREEDY, logprobs=0)
    ours, exact = (model.chat(QUESTION, params)[0].outputs[0] for model in (rounded, llm))
    assert ours.text == exact.text and ours.logprobs != exact.logprobs
    with pytest.raises(ValueError, match="quantization"):
        LLM(REAL_MODEL, quantization="awq")


def test_no_max_tokens_fills_the_context(llm):
    [result] = llm.generate("a " * 240, ENDLESS)
    assert len(result.prompt_token_ids) + len(result.outputs[0].token_ids) == 256


def test_threads_share_a_model(llm):
    prompts = ["One", "Two", "Three", "Four"]
    with ThreadPoolExecutor(4) as pool:
        apart = list(pool.map(lambda prompt: llm.generate(prompt, GREEDY)[0].outputs, prompts))
    assert apart == [result.outputs for result in llm.generate(prompts, GREEDY)]


def test_mistakes_are_named(llm, tmp_path):
    for call, error, words in [
        (lambda: llm.generate("a", SamplingParams(top_p=2)), ValueError, "top_p"),
        (lambda: llm.generate(["a", "a " * 300]), ValueError, "context length"),
        (lambda: llm.generate(["a"], [GREEDY] * 2), ValueError, "1 prompts"),
        (lambda: llm.generate([1, 2]), TypeError, "prompt_token_ids"),
        (lambda: llm.chat(QUESTION, tool=[]), TypeError, "tool"),
        (lambda: LLM(tmp_path), RuntimeError, "config.json"),
        (lambda: LLM(tmp_path, device="tpu"), ValueError, "device"),
        (lambda: LLM(tmp_path, max_num_seqs=0), ValueError, "max_num_seqs"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_ctrl_c_stops_generate_and_frees_the_model():
    script = f"""
import signal
from treadle import LLM, SamplingParams
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
llm = LLM({REAL_MODEL!r}, max_num_seqs=1)
try:
    llm.generate(["a"] * 50, SamplingParams(max_tokens=None, ignore_eos=True))
except KeyboardInterrupt:
    print(len(llm.generate("a", SamplingParams(max_tokens=2, ignore_eos=True))))
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=ROOT / "build/python", **pipes
    ) as child:
        seen = ""
        while "0/50" not in seen:
            seen += child.stderr.read(1)
            assert child.poll() is None, seen
        child.send_signal(signal.SIGINT)
        assert child.communicate()[0] == "1\n"


def test_streams_add_up_to_the_whole_reply(llm, streaming):
    params = SamplingParams(n=2, seed=1, max_tokens=12, logprobs=1)
    [whole] = llm.chat(QUESTION, params)

    async def each_kind():
        streams = [
            streaming.chat(QUESTION, replace(params, output_kind=k)) for k in RequestOutputKind
        ]
        return await asyncio.gather(*map(gather, streams))

    growing, deltas, [final] = asyncio.run(each_kind())
    assert final.outputs == whole.outputs
    assert growing[-1].prompt_token_ids == whole.prompt_token_ids
    assert [output.finished for output in growing] == [False] * (len(growing) - 1) + [True]
    for expected, last in zip(whole.outputs, growing[-1].outputs, strict=True):
        pieces = [it for output in deltas for it in output.outputs if it.index == expected.index]
        assert "".join(piece.text for piece in pieces) == last.text == expected.text
        assert last.logprobs == expected.logprobs
        assert pieces[-1].cumulative_logprob == pytest.approx(expected.cumulative_logprob)


def test_a_streamed_call_is_joined(streaming):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    function = {"name": "visit", "parameters": schema | {"additionalProperties": False}}
    options = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    stream = streaming.chat(QUESTION, replace(GREEDY, max_tokens=40), **options)
    call = asyncio.run(gather(stream))[-1].outputs[0].tool_calls[0]["function"]
    assert (call["name"], json.loads(call["arguments"])) == ("visit", {"city": "Paris"})


def test_closing_or_cancelling_a_stream_frees_its_place(streaming):
    async def abandon_then_ask():
        for _ in range(5):
            async with aclosing(streaming.generate("a", ENDLESS)) as stream:
                await anext(stream)
            task = asyncio.create_task(gather(streaming.generate("a", ENDLESS)))
            await asyncio.sleep(0)
            task.cancel()
        await streaming.check_health()
        return await gather(streaming.chat(QUESTION, GREEDY))

    assert "Paris" in asyncio.run(abandon_then_ask())[-1].outputs[0].text
    with pytest.raises(ValueError, match="top_p"):
        asyncio.run(gather(streaming.generate("a", SamplingParams(top_p=2))))


def test_random_weights_need_only_a_config(tmp_path):
    llm = LLM(write_config(tmp_path), load_format="dummy")
    results = llm.generate(["a"] * 300, SamplingParams(ignore_eos=True), use_tqdm=False)
    assert {len(result.outputs[0].token_ids) for result in results} == {16}
