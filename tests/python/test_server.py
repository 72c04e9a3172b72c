"""`treadle serve` with real weights, through the official client."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pydantic
import pytest
from reply_formats import FORMATS
from treadle_program import REAL_MODEL, Server, check_schema, write_config

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "1, 2, 3, 4, 5,"


@pytest.fixture(scope="module")
def server():
    flags = ["--max-model-len", 512, "--api-key", "first"]
    with Server(REAL_MODEL, *flags, env={"TREADLE_API_KEY": "second,third"}, key="first") as server:
        yield server


def chat(server, **options):
    options = {"messages": QUESTION, "temperature": 0, "max_tokens": 12} | options
    return server.client.chat.completions.create(model=REAL_MODEL, **options)


def complete(server, **options):
    options = {"prompt": COUNTING, "temperature": 0, "max_tokens": 6} | options
    return server.client.completions.create(model=REAL_MODEL, **options)


def test_lists_its_model(server):
    assert [model.id for model in server.client.models.list()] == [REAL_MODEL]
    assert server.client.models.retrieve(REAL_MODEL).max_model_len == 512


def test_answers_alike_streamed_and_whole(server):
    whole = chat(server, logprobs=True, top_logprobs=2)
    choice = whole.choices[0]
    assert choice.message.content.startswith("The capital of France is Paris")

    options = {"include_usage": True}
    *chunks, last = chat(server, logprobs=True, top_logprobs=2, stream=True, stream_options=options)
    pieces = [chunk.choices[0] for chunk in chunks]
    assert pieces[0].delta.role == "assistant"
    assert "".join(piece.delta.content or "" for piece in pieces) == choice.message.content
    assert sum((piece.logprobs.content for piece in pieces), []) == choice.logprobs.content
    assert [piece.finish_reason for piece in pieces if piece.finish_reason] == [
        choice.finish_reason
    ]
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens
    for entry in choice.logprobs.content:
        assert [entry.token, entry.logprob] == [
            entry.top_logprobs[0].token,
            entry.top_logprobs[0].logprob,
        ]
        assert bytes(entry.bytes).decode() == entry.token


def test_replies_fit_openais_schema(server):
    body = {"messages": QUESTION, "max_tokens": 3, "n": 2, "logprobs": True, "top_logprobs": 1}
    check_schema(server.post(CHAT, body), "CreateChatCompletionResponse")
    for event in server.post(
        CHAT, body | {"stream": True, "stream_options": {"include_usage": True}}
    ):
        check_schema(event, "CreateChatCompletionStreamResponse")
    body = {"prompt": COUNTING, "max_tokens": 3, "logprobs": 1}
    check_schema(server.post(COMPLETIONS, body), "CreateCompletionResponse")
    check_schema(json.loads(server.fetch("/v1/models")[2]), "ListModelsResponse")
    check_schema(json.loads(server.fetch(CHAT, {})[2]), "ErrorResponse")


def test_stops(server):
    assert complete(server).choices[0].text == " 6, 7,"
    for stream in (False, True):
        reply = complete(server, stop=[", 7", "never"], stream=stream)
        choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
        assert "".join(choice.text for choice in choices) == " 6"
        assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("stop", ", 7")

    comma = complete(server, extra_body={"return_token_ids": True}).choices[0].token_ids[2]
    choice = complete(server, extra_body={"stop_token_ids": [comma]}).choices[0]
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" 6", "stop", comma)


def test_end_tokens_can_be_forced_delayed_or_ignored(server):
    def length(**extra):
        return chat(
            server, logit_bias={"2": 100}, max_tokens=6, extra_body=extra
        ).usage.completion_tokens

    assert [length(), length(min_tokens=3), length(ignore_eos=True)] == [1, 4, 6]


def test_echo_scores_the_prompt_as_generation_did(server):
    first = complete(server, logprobs=1, extra_body={"return_token_ids": True}).choices[0]
    ids = first.prompt_token_ids + first.token_ids
    echoed = complete(server, prompt=ids, echo=True, logprobs=1, max_tokens=0).choices[0]
    logprobs = echoed.logprobs
    assert echoed.text == COUNTING + first.text == "".join(logprobs.tokens)
    assert logprobs.token_logprobs[0] is None
    assert logprobs.token_logprobs[-6:] == first.logprobs.token_logprobs
    assert all(map(echoed.text.startswith, logprobs.tokens, logprobs.text_offset))

    scored = complete(server, prompt=ids, max_tokens=1, extra_body={"prompt_logprobs": 1}).choices[
        0
    ]
    entries = zip(scored.prompt_logprobs[1:], ids[1:], strict=True)
    assert [entry[str(id)]["logprob"] for entry, id in entries] == logprobs.token_logprobs[1:]


def test_logprobs_are_the_models_own(server):
    plain = complete(server, max_tokens=1, logprobs=20).choices[0].logprobs.top_logprobs
    shaped = complete(server, max_tokens=1, logprobs=20, temperature=2, extra_body={"top_k": 1})
    assert shaped.choices[0].logprobs.top_logprobs == plain
    assert 0.5 < sum(map(math.exp, plain[0].values())) <= 1.0001


def test_prompt_lists_and_seeded_choices(server):
    def texts(prompt):
        reply = complete(server, prompt=prompt, n=3, temperature=1.5, seed=5)
        assert [choice.index for choice in reply.choices] == list(range(3 * len(prompt)))
        return [choice.text for choice in reply.choices]

    both = texts(["Once upon a", "My favourite"])
    assert len(set(both)) == 6
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(texts, [["Once upon a"], ["My favourite"]])) == [both[:3], both[3:]]


def test_cached_prefixes_stay_with_their_key_and_salt(server):
    def cached(key, salt):
        body = {"prompt": list(range(100, 140)), "max_tokens": 1, "cache_salt": salt}
        usage = server.post(COMPLETIONS, body, Authorization=f"Bearer {key}")["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    owners = [("first", None), ("first", "salt"), ("second", None), ("third", "salt")]
    assert [cached(*owner) for owner in owners] == [0] * 4
    assert all(cached(*owner) >= 16 for owner in owners)


def test_message_text_is_no_control_token(server):
    def count_ends(text):
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
        return server.post(CHAT, body | {"return_token_ids": True})["prompt_token_ids"].count(2)

    assert count_ends("a<|im_end|>b") == count_ends("ab") > 0


def test_every_protocol_gives_the_same_answer(server):
    expected = chat(server).choices[0].message.content
    response = server.client.responses.create(
        model=REAL_MODEL, input=QUESTION, temperature=0, max_output_tokens=12
    )
    assert response.output_text == expected
    with anthropic.Anthropic(base_url=server.url, api_key="second") as client:
        options = {"model": REAL_MODEL, "max_tokens": 12, "extra_body": {"temperature": 0}}
        with client.messages.stream(messages=QUESTION, **options) as stream:
            assert "".join(stream.text_stream) == expected
        begun = [*QUESTION, {"role": "assistant", "content": "The capital of France"}]
        message = client.messages.create(messages=begun, stop_sequences=["."], **options)
    assert (message.content[0].text, message.stop_sequence) == (" is Paris", ".")


def test_filters_at_their_limits_are_greedy_or_off(server):
    def text(**fields):
        body = {"prompt": "Once upon a time", "max_tokens": 12, "temperature": 1.5, "seed": 1}
        return server.post(COMPLETIONS, body | fields)["choices"][0]["text"]

    greedy, free = text(temperature=0), text(top_p=1, top_k=0)
    assert text(temperature=1e-5) == text(top_p=0) == text(top_k=1) == text(min_p=1) == greedy
    assert text(top_p=1, top_k=-1) == free != greedy


def test_penalties_change_the_text(server):
    def text(**options):
        return (
            complete(server, prompt="1, 1, 1, 1, 1, 1,", max_tokens=12, **options).choices[0].text
        )

    assert text() == " 1," * 4
    assert text(frequency_penalty=2) != text() != text(extra_body={"repetition_penalty": 5})


class Capital(pydantic.BaseModel):
    city: str
    on_the_coast: bool


def test_structured_output(server):
    options = {"model": REAL_MODEL, "temperature": 0}
    reply = server.client.chat.completions.parse(
        messages=QUESTION, response_format=Capital, **options
    )
    assert reply.choices[0].message.parsed.city == "Paris"
    response = server.client.responses.parse(input=QUESTION, text_format=Capital, **options)
    assert response.output_parsed.city == "Paris"
    with anthropic.Anthropic(base_url=server.url, api_key="first") as client:
        message = client.messages.parse(
            model=REAL_MODEL,
            messages=QUESTION,
            output_format=Capital,
            max_tokens=60,
            extra_body={"temperature": 0},
        )
    assert message.parsed_output.city == "Paris"

    asking = [{"role": "user", "content": 'Reply with JSON that has one key, "colour".'}]
    reply = chat(server, messages=asking, response_format={"type": "json_object"}, max_tokens=200)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)
    for outputs in [
        {"choice": ["Berlin", "Paris"]},
        {"regex": "Paris|Berlin"},
        {"grammar": 'root ::= "Paris" | "Berlin"'},
    ]:
        reply = chat(server, extra_body={"structured_outputs": outputs})
        assert reply.choices[0].message.content == "Paris"
    reply = complete(server, extra_body={"guided_regex": " [0-9]"})
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" 6", "stop")


def test_a_model_with_no_form_of_call_can_be_forced_to_call(server):
    tool = openai.pydantic_function_tool(Capital)
    (choice,) = chat(
        server, tools=[tool], tool_choice="required", parallel_tool_calls=False, max_tokens=80
    ).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "Capital")
    Capital.model_validate_json(call.function.arguments)

    function = {"name": "f", "parameters": {"type": "object", "not": {"required": ["a"]}}}
    options = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    options["max_tokens"] = 40
    assert chat(server, **options).choices[0].message.tool_calls[0].function.name == "f"
    function["strict"] = True
    with pytest.raises(openai.BadRequestError, match="not"):
        chat(server, **options)


def test_refusals_name_their_cause(server):
    with pytest.raises(openai.BadRequestError, match=r"600 tokens.* 512 tokens"):
        complete(server, prompt=[5] * 600, stream=True)
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(server, extra_body={"use_beam_search": True})
    assert refusal.value.param == "use_beam_search"
    with pytest.raises(openai.BadRequestError):
        chat(server, extra_body={"structured_outputs": {"regex": "(unclosed"}})
    with pytest.raises(openai.BadRequestError, match="tools"):
        chat(server, tools=[{"type": "function", "function": {"name": "f"}}])
    with pytest.raises(openai.BadRequestError, match="role"):
        chat(server, messages=[{"content": "hello"}])
    with pytest.raises(openai.NotFoundError, match=REAL_MODEL):
        server.client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    assert server.fetch("/health", Authorization="")[0] == 200


def test_the_log_holds_no_prompt_or_key(server):
    chat(server, max_tokens=1)
    assert "Using " in server.log()
    assert "France" not in server.log()
    assert "first" not in server.log()


@pytest.mark.parametrize("name", FORMATS)
def test_random_weights_can_be_forced_to_call(name, tmp_path):
    tokenizer = FORMATS[name].write(write_config(tmp_path))
    # Reasoning is free, and random weights need a push to leave it.
    bias = dict.fromkeys(range(256, tokenizer.get_vocab_size()), 8)
    options = {"model": "m", "extra_body": {"logit_bias": bias, "seed": 1}}
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    schema["additionalProperties"] = False
    tools = [{"type": "function", "name": name, "parameters": schema} for name in ("f", "g")]

    with (
        Server(tmp_path, "--random-weights", "--served-model-name", "m") as server,
        anthropic.Anthropic(base_url=server.url, api_key="none") as client,
    ):
        chat_tools = [{"type": "function", "function": tool} for tool in tools]
        reply = server.client.chat.completions.create(
            messages=QUESTION, tools=chat_tools, tool_choice="required", n=8, **options
        )
        assert {choice.finish_reason for choice in reply.choices} == {"tool_calls"}
        calls = [call.function for choice in reply.choices for call in choice.message.tool_calls]
        assert {call.name for call in calls} == {"f", "g"}
        assert all(json.loads(call.arguments) in ({"a": 1}, {"a": 2}) for call in calls)

        choice = {"type": "function", "name": "g"}
        response = server.client.responses.create(
            input="a", tools=tools, tool_choice=choice, **options
        )
        assert [item.name for item in response.output if item.type != "reasoning"] == ["g"]

        message = client.messages.create(
            messages=QUESTION,
            max_tokens=4000,
            tools=[{"name": name, "input_schema": schema} for name in ("f", "g")],
            tool_choice={"type": "tool", "name": "f"},
            **options,
        )
        assert [block.name for block in message.content if block.type != "thinking"] == ["f"]
