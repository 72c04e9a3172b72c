"""Requests that try to take a server's memory, threads or descriptors."""

import json

COMPLETIONS, CHAT, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/messages"
NESTED_GRAMMAR = 'root ::= s "!"\ns ::= "(" s t | ")"\nt ::= [a-z ]?'
QUESTION = [{"role": "user", "content": "a"}]


def format_request(path, body, key, content_length=None):
    """The request as it goes over the wire. `body` is JSON or bytes."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = (
        f"POST {path} HTTP/1.0\r\nAuthorization: Bearer {key}\r\n"
        f"Content-Length: {content_length or len(data)}\r\n\r\n"
    )
    return head.encode() + data


def make_many_choices(max_tokens):
    """4.5 KB that ask for 1,024 choices, each with 64 stop strings."""
    stops = [f"{index:02}" * 32 for index in range(64)]
    body = {"prompt": list("abcdefgh"), "n": 128, "stop": stops, "max_tokens": max_tokens}
    return body | {"ignore_eos": True}


def make_prompt_logprobs(token_count, n=128):
    prompt = [index % 256 for index in range(token_count)]
    return {"prompt": prompt, "n": n, "prompt_logprobs": 20, "max_tokens": 1}


def make_wide_schema(key_count, seed=0):
    schema = {f"x-{seed}-{index}": 0 for index in range(key_count)} | {"type": "string"}
    return {"prompt": "a", "max_tokens": 1, "guided_json": schema}


def make_forced_tools(tool_count, seed=0):
    parameters = {"type": "object", "properties": {"a": {"type": "string"}}}
    tools = [
        {"type": "function", "function": {"name": f"f{seed}_{index}", "parameters": parameters}}
        for index in range(tool_count)
    ]
    return {"messages": QUESTION, "tools": tools, "tool_choice": "required", "max_tokens": 1}


def make_tool_history(call_count):
    messages = list(QUESTION)
    for index in range(call_count):
        call = {"id": str(index), "function": {"name": "f", "arguments": "{}"}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": str(index), "content": "a"})
    return {"messages": messages, "max_tokens": 1}


def make_continued_tool_use(text):
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": text}}
    return {"messages": [*QUESTION, {"role": "assistant", "content": [call]}], "max_tokens": 1}


def make_many_values(value_count):
    """The body as bytes. Its parsed form is about twenty times as large."""
    return b'{"prompt":"a","max_tokens":1,"user":[' + b"{}," * value_count + b"{}]}"
