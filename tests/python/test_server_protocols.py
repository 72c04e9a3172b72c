"""Tool loops through the official clients, in each protocol, on scripted replies in each format."""

import json

import anthropic
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from reply_formats import ANSWER, CITY, FORMATS, WEATHER
from treadle_program import FAIL_REQUEST, Scripted, check_schema

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
QUESTION = {"role": "user", "content": "Weather?"}
CHAT_TOOLS = [{"type": "function", "function": WEATHER}]
RESPONSES_TOOLS = [{"type": "function", **WEATHER}]
MESSAGES_TOOLS = [{"name": "weather", "description": "Looks out", "input_schema": CITY}]


@pytest.fixture(scope="module", params=FORMATS)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = FORMATS[request.param].write(folder)
    with (
        Scripted(folder) as server,
        anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client,
    ):
        server.format, server.anthropic = FORMATS[request.param], client
        server.encode = lambda text: tokenizer.encode(text).ids
        server.say = lambda text: server.play(server.encode(text), step_ms=1)
        yield server


def thoughts(server, text):
    return [text] if server.format.reasons else []


def second_prompt(server):
    """The tokens of the conversation that every loop must have built by its second turn."""
    calls = [
        {"id": city, "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        for city in server.format.cities
    ]
    reasoning = "".join(thoughts(server, "Look it up."))
    messages = [QUESTION, {"role": "assistant", "reasoning": reasoning, "tool_calls": calls}]
    messages += [{"role": "tool", "tool_call_id": c["id"], "content": "sunny"} for c in calls]
    tokens = server.post("/tokenize", {"messages": messages, "tools": CHAT_TOOLS})["tokens"]
    prompt = server.post("/detokenize", {"tokens": tokens})["prompt"]
    assert all(text in prompt for text in [reasoning, "sunny", *server.format.cities])
    return tokens


def test_chat_tool_loop(server):
    messages = [QUESTION]
    body = {"model": "m", "messages": messages, "tools": CHAT_TOOLS}

    def turn(reply):
        server.say(reply)
        whole = server.post(CHAT, body)
        check_schema(whole, "CreateChatCompletionResponse")
        for event in server.post(CHAT, body | {"stream": True}):
            check_schema(event, "CreateChatCompletionStreamResponse")
        stream = ChatCompletionStreamState()
        for chunk in server.client.chat.completions.create(**body, stream=True):
            stream.handle_chunk(chunk)
        return [whole["choices"][0], stream.current_completion_snapshot.choices[0].to_dict()]

    for choice in turn(server.format.calling):
        message = choice["message"]
        calls = message["tool_calls"]
        assert choice["finish_reason"] == "tool_calls"
        for field in ("reasoning", "reasoning_content"):
            assert message.get(field, "") == "".join(thoughts(server, "Look it up."))
        assert not message["content"]
        assert {call["function"]["name"] for call in calls} == {"weather"}
        assert [
            json.loads(c["function"]["arguments"])["city"] for c in calls
        ] == server.format.cities

    messages.append(message)
    messages += [{"role": "tool", "tool_call_id": call["id"], "content": "sunny"} for call in calls]
    for choice in turn(server.format.answering):
        assert (choice["finish_reason"], choice["message"]["content"]) == ("stop", ANSWER)
    assert server.post("/tokenize", body)["tokens"] == second_prompt(server)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_xml_parameters_take_their_types_from_the_tool(tmp_path, choice):
    tokenizer = FORMATS["qwen-xml"].write(tmp_path)
    types = {"zip": "string", "days": "integer", "hours": "array"}
    schema = {"properties": {name: {"type": kind} for name, kind in types.items()}}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    values = {"zip": "8001", "days": "3", "hours": "[9, 17]"}
    elements = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    reply = f"</think>\n\n<tool_call>\n<function=f>\n{elements}</function>\n</tool_call><|im_end|>"
    with Scripted(tmp_path) as server:
        server.play(tokenizer.encode(reply).ids)
        whole = server.post(CHAT, {"messages": [QUESTION], "tools": [tool], "tool_choice": choice})
    [call] = whole["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"zip": "8001", "days": 3, "hours": [9, 17]}


def test_responses_tool_loop(server):
    items = [QUESTION]
    body = {"model": "m", "input": items, "tools": RESPONSES_TOOLS}

    def turn(reply):
        server.say(reply)
        whole = server.post(RESPONSES, body)
        check_schema(whole, "Response")
        events = server.post(RESPONSES, body | {"stream": True})
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        for event in {event["type"]: event for event in events}.values():
            check_schema(event, "ResponseStreamEvent")
        done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        assert events[-1]["response"]["output"] == done
        assert [item.get("content") for item in done] == [i.get("content") for i in whole["output"]]
        with server.client.responses.stream(**body) as stream:
            deltas = "".join(event.delta for event in stream if event.type.endswith(".delta"))
            response = stream.get_final_response()
        assert deltas == "".join(i.get("arguments") or i["content"][0]["text"] for i in done)
        assert response.usage.output_tokens == len(server.encode(reply))
        return response

    output = turn(server.format.calling).output
    calls = [item for item in output if item.type == "function_call"]
    assert [json.loads(call.arguments)["city"] for call in calls] == server.format.cities
    assert [item.content[0].text for item in output[: -len(calls)]] == thoughts(
        server, "Look it up."
    )

    items += [item.to_dict(warnings=False) for item in output]
    items += [
        {"type": "function_call_output", "call_id": c.call_id, "output": "sunny"} for c in calls
    ]
    response = turn(server.format.answering)
    usage = response.usage
    assert (response.status, response.output_text) == ("completed", ANSWER)
    assert usage.input_tokens == len(second_prompt(server))
    assert usage.input_tokens_details.cached_tokens > usage.input_tokens - 32
    assert (usage.output_tokens_details.reasoning_tokens >= len("Say so.")) == server.format.reasons


def test_anthropic_tool_loop(server):
    messages = [QUESTION]
    body = {"model": "m", "messages": messages, "tools": MESSAGES_TOOLS}

    def turn(reply):
        server.say(reply)
        whole = server.anthropic.messages.create(**body, max_tokens=1000)
        anthropic.types.Message.model_validate(whole.to_dict(), strict=True)
        with server.anthropic.messages.stream(**body, max_tokens=64000) as stream:
            message = stream.get_final_message()
        fields = {"type", "text", "thinking", "name", "input"}
        shown = {"content": {"__all__": fields}, "stop_reason": True, "usage": {"output_tokens"}}
        assert message.model_dump(include=shown) == whole.model_dump(include=shown)
        return message

    message = turn(server.format.calling)
    calls = [block for block in message.content if block.type == "tool_use"]
    assert message.stop_reason == "tool_use"
    assert [call.input["city"] for call in calls] == server.format.cities
    assert [b.thinking for b in message.content[: -len(calls)]] == thoughts(server, "Look it up.")

    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "sunny"} for c in calls]
    messages += [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    message = turn(server.format.answering)
    usage = message.usage
    assert (message.stop_reason, message.content[-1].text) == ("end_turn", ANSWER)
    assert server.anthropic.messages.count_tokens(**body).input_tokens == len(second_prompt(server))
    assert usage.input_tokens + usage.cache_read_input_tokens == len(second_prompt(server))
    assert usage.input_tokens < 32


def test_a_call_that_was_cut_off_is_taken_back_as_history(server):
    server.say(server.format.calling)
    limit = len(server.encode(server.format.calling.partition("rich")[0]))

    body = {"messages": [QUESTION], "tools": CHAT_TOOLS, "max_tokens": limit}
    (choice,) = server.post(CHAT, body)["choices"]
    assert choice["finish_reason"] == "length"
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"city": "Zü'
    server.post(CHAT, body | {"messages": [QUESTION, choice["message"], QUESTION]})

    body = {"input": [QUESTION], "tools": RESPONSES_TOOLS, "max_output_tokens": limit}
    last = server.post(RESPONSES, body | {"stream": True})[-1]
    check_schema(last, "ResponseIncompleteEvent")
    assert last["response"]["output"][-1]["status"] == "incomplete"
    server.post(RESPONSES, body | {"input": [QUESTION, *last["response"]["output"], QUESTION]})

    body = {"messages": [QUESTION], "tools": MESSAGES_TOOLS, "max_tokens": limit}
    message = server.post(MESSAGES, body)
    assert (message["stop_reason"], message["content"][-1]["input"]) == ("max_tokens", {})
    server.post(MESSAGES, body | {"messages": [QUESTION, message, QUESTION]})


def test_parallel_calls_and_reasoning_can_be_turned_off(server):
    server.say(server.format.calling)
    body = {"messages": [QUESTION], "tools": MESSAGES_TOOLS, "max_tokens": 1000}
    body["tool_choice"] = {"type": "auto", "disable_parallel_tool_use": True}
    body["thinking"] = {"type": "enabled", "budget_tokens": 1024, "display": "omitted"}
    assert [block["type"] for block in server.post(MESSAGES, body)["content"]] == ["tool_use"]


def test_a_failure_reaches_each_client(server):
    server.play([97, 97, FAIL_REQUEST])
    body = {"model": "m", "messages": [QUESTION], "max_tokens": 9}
    with pytest.raises(anthropic.InternalServerError):
        server.anthropic.messages.create(**body)
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(server.anthropic.messages.create(**body, stream=True))
    with pytest.raises(openai.InternalServerError):
        server.client.responses.create(model="m", input="a")
    check_schema(server.post(RESPONSES, {"input": "a", "stream": True})[-1], "ResponseFailedEvent")


def test_what_is_not_supported_is_refused_by_name(server):
    def picture(kind):
        return [{"role": "user", "content": [{"type": kind}]}]

    valid = {
        RESPONSES: {"input": "a"},
        MESSAGES: {"messages": [QUESTION], "max_tokens": 1},
        CHAT: {"messages": [QUESTION]},
    }
    for path, change, cause in [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (RESPONSES, {"input": picture("input_image")}, "input[0].content[0].type"),
        (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"messages": picture("image")}, "messages[0].content[0].type"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        (MESSAGES, {"stop_sequences": [1]}, "stop_sequences"),
        (MESSAGES, {"tool_choice": {"type": "any"}}, "tool_choice"),
        (CHAT, {"messages": picture("image_url")}, "messages[0].content[0].type"),
        (CHAT, {"messages": [QUESTION | {"images": ["AA=="]}]}, "messages[0].images"),
    ]:
        status, _, text = server.fetch(path, valid[path] | change)
        reply = json.loads(text)
        assert status == 400
        assert reply["error"]["message"].startswith(cause)
        assert ("only text is supported" in text) == ("image" in json.dumps(change))
        assert reply.get("type") == ("error" if path == MESSAGES else None)


def test_a_failed_tool_result_is_marked_for_the_model(server):
    def count_tokens(text, is_error):
        call = {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Bern"}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": text, "is_error": is_error}
        turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        body = {"messages": [QUESTION, *turns], "tools": MESSAGES_TOOLS}
        return server.post(MESSAGES + "/count_tokens", body)["input_tokens"]

    assert count_tokens("no", True) == count_tokens("Error: no", False) > count_tokens("no", False)
