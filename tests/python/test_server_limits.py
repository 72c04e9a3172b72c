"""No client can crash, stall or exhaust the server."""

import contextlib
import json
import os
import re
import resource
import socket
import subprocess

import pytest
from abusive_requests import (
    CHAT,
    COMPLETIONS,
    NESTED_GRAMMAR,
    format_request,
    make_many_choices,
    make_prompt_logprobs,
)
from treadle_program import (
    BIN,
    Scripted,
    completion_bytes,
    eventually,
    read_until,
    treadle,
    write_config,
)

SHORT = {"prompt": "a", "max_tokens": 2}
ENDLESS = {"prompt": "a", "max_tokens": 8000}
OTHER_KEY = {"Authorization": "Bearer other"}
TWO_KEYS = ["--api-key", "none", "other"]

NEEDS_REAL_MEMORY_USE = pytest.mark.skipif(
    "TREADLE_SOAK_STREAMS" in os.environ, reason="sanitizers take memory"
)
pytestmark = pytest.mark.timeout(120)


def read_status(connection):
    return int(read_until(connection, b"\r\n")[9:12])


@NEEDS_REAL_MEMORY_USE
def test_waiting_choices_share_their_prompt_and_stop_strings(tmp_path):
    with Scripted(tmp_path, *TWO_KEYS) as server, contextlib.ExitStack() as stack:
        server.play([97], step_ms=5)
        before = server.read_memory("VmHWM")
        body = make_many_choices(100) | {"prompt": ["a" * 4000] * 8, "stream": True}
        for _ in range(10):
            request = format_request(COMPLETIONS, body, "none")
            assert read_status(stack.enter_context(server.connect(request))) == 200
        # A copy for each choice would take 164 MB for the prompts, and 2 GB for the stops.
        assert server.read_memory("VmHWM") - before < 30e6


@pytest.mark.parametrize("key", ["none", "other"])
def test_a_short_request_does_not_wait_for_another_requests_choices(tmp_path, key):
    with Scripted(tmp_path, *TWO_KEYS) as server:
        server.play([97], step_ms=20)
        with server.connect(format_request(COMPLETIONS, make_many_choices(8000), "none")):
            eventually(lambda: server.metrics()["num_requests_running"] == 16)
            server.post(COMPLETIONS, SHORT, Authorization=f"Bearer {key}")
            assert server.metrics()["request_success_total length"] == 1


@pytest.mark.parametrize(
    ("flag", "value"), [("--max-queued-requests", 2000), ("--max-queue-memory", "8MiB")]
)
def test_one_key_cannot_fill_the_queue(tmp_path, flag, value):
    with Scripted(tmp_path, *TWO_KEYS, flag, value) as server, contextlib.ExitStack() as stack:
        server.play([97], step_ms=5)
        request = format_request(COMPLETIONS, ENDLESS | {"n": 100, "stream": True}, "none")
        while read_status(stack.enter_context(server.connect(request))) == 200:
            pass
        status, headers, text = server.fetch(COMPLETIONS, ENDLESS | {"n": 100})
        assert (status, headers["Retry-After"]) == (429, "1")
        assert flag in text
        server.post(COMPLETIONS, SHORT | {"n": 100}, **OTHER_KEY)
        stack.close()
        eventually(lambda: server.fetch(COMPLETIONS, SHORT | {"n": 100})[0] == 200)


def test_unfinished_uploads_share_a_budget(tmp_path):
    flags = [*TWO_KEYS, "--max-body-memory", "4MiB"]
    padded = SHORT | {"user": "a" * 500_000}
    with Scripted(tmp_path, *flags) as server, contextlib.ExitStack() as stack:
        upload = format_request(COMPLETIONS, b" " * 400_000, "none", content_length=16 << 20)
        for _ in range(10):
            stack.enter_context(server.connect(upload))
        eventually(lambda: "--max-body-memory" in server.fetch(COMPLETIONS, padded)[2])
        server.post(COMPLETIONS, SHORT)
        server.post(COMPLETIONS, padded, **OTHER_KEY)
        stack.close()
        eventually(lambda: server.fetch(COMPLETIONS, padded)[0] == 200)


@NEEDS_REAL_MEMORY_USE
def test_request_heads_take_little_memory_and_none_of_the_body_budget(tmp_path):
    head = b"POST /v1/completions HTTP/1.1\r\nContent-Length: 65536\r\n" + b"a:\r\n" * 4000
    with Scripted(tmp_path, "--max-body-memory", "8MiB") as server, contextlib.ExitStack() as stack:
        before = server.read_memory("VmHWM")
        for end in [b"", b"\r\n"] * 200:
            stack.enter_context(server.connect(head + end))
        server.post(COMPLETIONS, SHORT)
        assert server.read_memory("VmHWM") - before < 400 * 2 * len(head)


def test_waiting_requests_take_none_of_the_response_budget(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    scoring = {"prompt": "a" * 500, "echo": True, "logprobs": 10, "max_tokens": 1}
    chat = {"messages": [{"role": "user", "content": "a" * 500}], "prompt_logprobs": 10, "n": 64}
    flags = ["--max-response-memory", "4MiB", "--max-num-seqs", 1]
    with Scripted(tmp_path, *flags) as server, contextlib.ExitStack() as stack:
        server.post(CHAT, chat | {"max_tokens": 1})
        server.play([97], step_ms=20)
        for body in [ENDLESS] + [scoring] * 40:
            request = completion_bytes(body | {"stream": True})
            assert read_status(stack.enter_context(server.connect(request))) == 200


def test_responses_share_a_budget(tmp_path):
    with Scripted(tmp_path, "--max-response-memory", "4MiB") as server:
        logprobs = {"prompt": "a", "max_tokens": 4000, "logprobs": 20}
        echo = {"prompt": "a" * 8000, "n": 128, "echo": True, "return_token_ids": True}
        for body in (make_prompt_logprobs(2000), echo):
            status, _, text = server.fetch(COMPLETIONS, body)
            assert (status, "--max-response-memory" in text) == (400, True)
        assert server.metrics()["prompt_tokens_total"] == 0
        status, _, text = server.fetch(COMPLETIONS, logprobs)
        assert (status, "--max-response-memory" in text) == (400, True)
        # A stream holds only what its client has not read.
        server.play([97], step_ms=1)
        events = server.post(COMPLETIONS, logprobs | {"stream": True})
        assert "".join(event["choices"][0]["text"] for event in events) == "a" * 4000
        ids = {"prompt": "a" * 1_500_000}
        assert "--max-response-memory" in server.fetch("/tokenize", ids)[2]


@pytest.mark.parametrize("stream", [False, True])
def test_choices_repeat_their_prompts_logprobs(tmp_path, stream):
    body = {"prompt": ["ab" * 200, "c"], "echo": True, "logprobs": 2, "max_tokens": 2}
    with Scripted(tmp_path) as server:
        expected = server.post(COMPLETIONS, body)["choices"]
        reply = server.post(COMPLETIONS, body | {"n": 3, "stream": stream})
    scores = [[] for _ in range(6)]
    for event in reply if stream else [reply]:
        for choice in event["choices"]:
            scores[choice["index"]] += choice["logprobs"]["token_logprobs"]
    assert scores == [expected[index // 3]["logprobs"]["token_logprobs"] for index in range(6)]


def test_a_slow_grammar_fails_only_its_own_request(tmp_path):
    with Scripted(tmp_path, eos_token_id=999) as server:
        server.play(b"(" * 2000 + b")" + b"a" * 3000)
        body = {"prompt": "a", "max_tokens": 5000, "guided_grammar": NESTED_GRAMMAR}
        for n in (1, 8):
            status, _, text = server.fetch(COMPLETIONS, body | {"n": n})
            assert (status, "too ambiguous" in text) == (400, True)
        assert server.post(COMPLETIONS, SHORT)["choices"][0]["text"] == "(("


def test_grammars_and_their_parser_states_are_charged_to_the_queue(tmp_path):
    with Scripted(tmp_path, "--max-queue-memory", "1MiB", eos_token_id=999) as server:
        server.play(b"a")
        rules = "".join(f'\nr{index} ::= "a" r{index} | "{index}"' for index in range(200))
        grammar = "root ::= " + " | ".join(f"r{index}" for index in range(200)) + rules
        server.post(COMPLETIONS, SHORT | {"guided_grammar": grammar})
        ambiguous = {"max_tokens": 400, "guided_grammar": grammar, "n": 16}
        large = {"guided_choice": [f"a{index}" * 10 for index in range(500)], "max_tokens": 1}
        for fields in (ambiguous, large):
            assert "--max-queue-memory" in server.fetch(COMPLETIONS, SHORT | fields)[2]
        server.play(b'["' + b"a")
        ordinary = {"max_tokens": 600, "guided_json": {"type": "array"}, "n": 16}
        assert server.post(COMPLETIONS, SHORT | ordinary)["usage"]["completion_tokens"] == 9600


def test_connections_cannot_use_up_the_descriptors(tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))

    with (
        Scripted(tmp_path, *TWO_KEYS, preexec_fn=limit_files) as server,
        contextlib.ExitStack() as stack,
    ):
        server.play([97], step_ms=20)
        request = format_request(COMPLETIONS, ENDLESS | {"stream": True}, "none")
        statuses = {read_status(stack.enter_context(server.connect(request))) for _ in range(150)}
        assert statuses == {200, 429}
        for _ in range(400):
            stack.enter_context(server.connect(b"GET /hea"))
        assert server.fetch("/health")[0] == 200
        server.post(COMPLETIONS, SHORT, **OTHER_KEY)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Scripted(tmp_path_factory.mktemp("model")) as server:
        server.play([97], step_ms=10)
        yield server


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ("Transfer-Encoding: gzip", 400),
        ("Transfer-Encoding: gzip, chunked", 400),
        ("Transfer-Encoding: chunked, gzip", 400),
        ("Transfer-Encoding: gzip\r\nTransfer-Encoding: chunked", 400),
        ("Transfer-Encoding: identity\r\nContent-Length: 0", 400),
        ("Content-Encoding: gzip\r\nContent-Length: 0", 415),
    ],
)
def test_an_encoded_body_is_not_taken_for_a_request(server, headers, status):
    for line in (f"POST {COMPLETIONS}", "GET /health"):
        request = f"{line} HTTP/1.1\r\n{headers}\r\n\r\nGET /v1/models HTTP/1.1\r\n\r\n"
        with server.connect(request.encode()) as connection:
            assert re.findall(rb"HTTP/1.1 (\d+)", read_until(connection)) == [b"%d" % status]


@pytest.mark.parametrize("version", ["1.0", "1.1"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_half_closes_gets_its_response(server, stream, version):
    request = completion_bytes(SHORT | {"max_tokens": 150, "stream": stream}, version=version)
    with server.connect(request) as connection:
        connection.shutdown(socket.SHUT_WR)
        head, _, body = read_until(connection).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200 OK\r\n")
    replies = re.findall(rb"data: (\{.*)", body) if stream else [body]
    assert "".join(json.loads(reply)["choices"][0]["text"] for reply in replies) == "a" * 150


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_half_closes_and_later_leaves_is_cancelled(server, stream):
    aborted = server.metrics()["request_success_total abort"]
    with server.connect(completion_bytes(ENDLESS | {"stream": stream})) as connection:
        connection.shutdown(socket.SHUT_WR)
        eventually(lambda: server.metrics()["num_requests_running"] == 1)
        assert connection.recv(1 << 16).startswith(b"H")
    eventually(server.is_idle)
    assert server.metrics()["request_success_total abort"] == aborted + 1


def test_the_server_outlives_the_reader_of_its_log(tmp_path):
    command = [BIN / "treadle_scripted", "serve", write_config(tmp_path), "--random-weights"]
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE) as process:
        assert any(b"Serving on" in line for line in process.stderr)
        process.stderr.close()
        process.terminate()  # It logs that it shuts down.
        assert process.wait() == 0


def test_sigterm_ends_a_server_whose_step_hangs(tmp_path):
    with Scripted(tmp_path, "--shutdown-timeout", 0) as server:
        server.play([97], step_ms=10**9)
        with server.connect(completion_bytes(SHORT | {"stream": True})) as connection:
            eventually(lambda: server.metrics()["num_requests_running"] == 1)
            server.process.terminate()
            assert b"the server shut down" in read_until(connection)
        assert server.process.wait() == 0


def test_sigterm_ends_a_server_that_is_loading(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        endpoint = f"http://127.0.0.1:{silent_hub.getsockname()[1]}"
        env = os.environ | {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path)}
        command = [BIN / "treadle_scripted", "serve", "owner/model", "--port", "0"]
        with subprocess.Popen(command, env=env) as process, silent_hub.accept()[0]:
            process.terminate()
            assert process.wait() == 143


@pytest.mark.parametrize("variable", ["TREADLE_API_KEY", "VLLM_API_KEY"])
@pytest.mark.parametrize("value", ["", " , "])
def test_an_empty_key_variable_does_not_open_the_server(tmp_path, variable, value):
    arguments = ["serve", write_config(tmp_path), "--random-weights", "--port", 0]
    result = treadle(*arguments, program="treadle_scripted", env=os.environ | {variable: value})
    assert (result.returncode, variable in result.stderr) == (1, True)


@pytest.mark.parametrize(("flags", "status"), [([], 401), (["--allow-public-metrics"], 200)])
def test_metrics_need_the_key(tmp_path, flags, status):
    with Scripted(tmp_path, *TWO_KEYS, *flags) as server:
        assert server.fetch("/metrics")[0] == 200
        server.key = "wrong"
        assert server.fetch("/metrics")[0] == status
        assert server.fetch("/health")[0] == 200
