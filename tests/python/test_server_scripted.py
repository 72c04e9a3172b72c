"""The server on a back end that generates what each test tells it to."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from treadle_program import (
    FAIL_DEVICE,
    FAIL_REQUEST,
    Scripted,
    completion_bytes,
    eventually,
    read_until,
)

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 2}
ENDLESS = {"prompt": "a", "max_tokens": 8000}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--idle-timeout", 1, "--allowed-origins", "https://app.example"]
    with Scripted(tmp_path_factory.mktemp("model"), *flags) as server:
        yield server


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """Runs one request at a time, and a request that is not cancelled blocks it for 15 minutes."""
    flags = ["--max-num-seqs", 1, "--max-queued-requests", 1]
    with Scripted(
        tmp_path_factory.mktemp("model"), *flags, max_position_embeddings=200000
    ) as server:
        server.play([ord("a")], step_ms=120)
        yield server


def test_split_characters_are_held_back(server):
    server.play("é☀".encode(), step_ms=5)
    body = {"prompt": "a", "max_tokens": 5}
    events = server.post(COMPLETIONS, body | {"stream": True})
    assert "".join(event["choices"][0]["text"] for event in events) == "é☀"
    logprobs = server.post(COMPLETIONS, body | {"logprobs": 0})["choices"][0]["logprobs"]
    assert logprobs["tokens"][:2] == ["bytes:\\xc3", "bytes:\\xa9"]


def test_metrics_count_what_was_served(tmp_path):
    with Scripted(tmp_path, "--api-key", "none") as server:
        for stop in (None, "aaa"):
            server.post(COMPLETIONS, {"prompt": "p" * 40, "max_tokens": 3, "stop": stop})
        eventually(lambda: server.metrics()["num_requests_running"] == 0)
        metrics = server.metrics()
        assert (
            'vllm:prompt_tokens_total{engine="0",model_name="m"} 80\n'
            in server.fetch("/metrics")[2]
        )
    expected = {
        "generation_tokens_total": 6,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "kv_cache_usage_perc": 0,
        "num_requests_waiting": 0,
        "request_success_total length": 1,
        "request_success_total stop": 1,
        "time_to_first_token_seconds_count": 2,
        "e2e_request_latency_seconds_bucket +Inf": 2,
        "request_prompt_tokens_bucket 20.0": 0,
        "request_prompt_tokens_bucket 50.0": 2,
        "request_generation_tokens_sum": 6,
        "request_queue_time_seconds_count": 2,
    }
    assert {name: metrics[name] for name in expected} == expected


def test_a_huge_prompt_is_not_counted_to_its_end(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with Scripted(tmp_path, max_position_embeddings=100) as server:
        for size, count in [(300, "has 300 tokens"), (500_000, "has at least 4097 tokens")]:
            text = "\x01" * size
            for path, body in [
                (COMPLETIONS, {"prompt": text}),
                ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}),
            ]:
                status, _, reply = server.fetch(path, body)
                assert status == 400
                assert count in str(reply)
                assert "is 100 tokens" in str(reply)
        assert server.post("/tokenize", {"prompt": "a" * 20000})["count"] == 20000


def test_tokenize_and_detokenize(server):
    reply = server.post("/tokenize", {"prompt": "aé", "return_token_strs": True})
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == ([97, 195, 169], 3, 8192)
    assert reply["token_strs"] == ["a", "bytes:\\xc3", "bytes:\\xa9"]
    assert server.post("/detokenize", {"tokens": reply["tokens"]}) == {"prompt": "aé"}
    assert server.fetch("/detokenize", {"tokens": [1000]})[0] == 400


def test_takes_a_vllm_command_line(tmp_path):
    template = tmp_path / "mine.jinja"
    template.write_text("{{ mood }} {{ messages[0].content }}")
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--dtype", "auto"]
    flags += [
        "--tensor-parallel-size",
        1,
        "--max-model-len",
        "32k",
        "--kv-cache-memory-bytes",
        "1.5K",
    ]
    flags += ["--chat-template", template, "--default-chat-template-kwargs", '{"mood": "calm"}']
    with Scripted(tmp_path, *flags, "--allowed-origins", '["https://a.example"]') as server:
        body = {"messages": [{"role": "user", "content": "sea"}]}
        assert (
            bytes(server.post("/tokenize", body, Origin="https://a.example")["tokens"])
            == b"calm sea"
        )
        body["chat_template_kwargs"] = {"mood": "rough"}
        assert bytes(server.post("/tokenize", body)["tokens"]) == b"rough sea"
        assert "The cache holds 1536 tokens" in server.log()


def test_a_failed_row_fails_that_request_alone(server):
    server.play([97, 97, FAIL_REQUEST])
    assert server.fetch(COMPLETIONS, {"prompt": "a"})[0] == 500
    with pytest.raises(openai.APIError):
        list(server.client.completions.create(model="m", prompt="a", stream=True))
    assert server.post(COMPLETIONS, SHORT)["choices"][0]["text"] == "aa"


def test_many_streams_at_once(server):
    server.play([97])
    request = completion_bytes({"prompt": "a", "max_tokens": 20, "stream": True}, version="1.0")
    for connection in [server.connect(request) for _ in range(300)]:
        with connection:
            *events, done, _ = read_until(connection).split(b"\r\n\r\n")[1].split(b"\n\n")
        assert "".join(json.loads(event[6:])["choices"][0]["text"] for event in events) == "a" * 20
        assert done == b"data: [DONE]"


def test_pipelined_and_chunked_requests_and_100_continue(server):
    server.play([97])
    with server.connect(
        completion_bytes(SHORT) + completion_bytes(SHORT, "Connection: close")
    ) as c:
        assert read_until(c).count(b'"text":"aa"') == 2
    assert server.fetch(COMPLETIONS, iter([b'{"prompt"', b':"a"}']))[0] == 200

    head, body = completion_bytes(SHORT, "Expect: 100-continue").split(b"\r\n\r\n")
    with server.connect(head + b"\r\n\r\n") as connection:
        assert read_until(connection, b"\r\n\r\n").startswith(b"HTTP/1.1 100")
        connection.sendall(body)
        assert b'"text":"aa"' in read_until(connection, b"usage")


def test_limits_and_bad_requests(server):
    for status, arguments, headers in [
        (413, (COMPLETIONS, b" " * (17 << 20)), {}),
        (431, ("/health",), {"X-Long": "a" * 20000}),
        (400, (COMPLETIONS, b"[" * 100000), {}),
        (400, (COMPLETIONS, b""), {}),
        (404, ("/nothing",), {}),
        (405, (COMPLETIONS,), {}),
    ]:
        found, _, text = server.fetch(*arguments, **headers)
        assert found == status
        assert json.loads(text)["error"]["message"]
    with server.connect(b"\xff\xfe nonsense\r\n\r\n") as connection:
        assert read_until(connection).startswith(b"HTTP/1.1 400")


def test_stalled_clients_are_dropped(server):
    stalled = [b"", b"POST /v1/comp", completion_bytes(SHORT)[:-3]]
    for connection in [server.connect(data) for data in stalled]:
        with connection:
            assert read_until(connection) == b""


def test_a_client_that_does_not_read_stalls_nobody(server):
    server.play([97])
    body = {"prompt": "a", "max_tokens": 1000, "n": 8, "logprobs": 20, "stream": True}
    with socket.socket() as slow:
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        slow.connect(("127.0.0.1", server.port))
        slow.sendall(completion_bytes(body))
        reply = server.post(COMPLETIONS, {"prompt": "b", "max_tokens": 1000})
        assert reply["choices"][0]["text"] == "a" * 1000


def test_pages_of_other_origins_are_kept_out(server):
    assert server.fetch(COMPLETIONS, SHORT, Origin="https://other.example")[0] == 403
    assert server.fetch("/v1/models", Host="rebound.example")[0] == 403
    assert server.fetch("/v1/models", Origin=server.url)[0] == 200
    asks = {"Origin": "https://app.example", "Access-Control-Request-Headers": "authorization"}
    status, headers, _ = server.fetch(COMPLETIONS, method="OPTIONS", **asks)
    assert (status, headers["Access-Control-Allow-Headers"]) == (200, "authorization")
    for body in (SHORT, {}):
        _, headers, _ = server.fetch(COMPLETIONS, body, Origin="https://app.example")
        assert headers["Access-Control-Allow-Origin"] == "https://app.example"


def open_stream(server, body):
    """A stream that the server has accepted, or None if its queue is full."""
    connection = server.connect(completion_bytes(body | {"stream": True}))
    if read_until(connection, b"\r\n\r\n").startswith(b"HTTP/1.1 200"):
        return connection
    connection.close()
    return None


@pytest.mark.timeout(60)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt_tokens", [1, 190000], ids=["decode", "prefill"])
def test_a_disconnect_cancels_a_running_request(narrow, prompt_tokens, stream):
    body = ENDLESS | {"prompt": "b" * prompt_tokens, "stream": stream}
    with narrow.connect(completion_bytes(body)):
        eventually(lambda: narrow.metrics()["num_requests_running"] == 1)
    eventually(narrow.is_idle)
    assert narrow.fetch(COMPLETIONS, SHORT)[0] == 200


@pytest.mark.timeout(60)
def test_a_full_queue_gets_429_until_a_waiting_client_leaves(narrow):
    with eventually(lambda: open_stream(narrow, ENDLESS)) as running:
        read_until(running, b"data: ")
        with open_stream(narrow, ENDLESS):
            status, headers, _ = narrow.fetch(COMPLETIONS, SHORT | {"stream": True})
            assert (status, headers["Retry-After"]) == (429, "1")
            assert narrow.fetch("/health")[0] == 200
        eventually(lambda: open_stream(narrow, SHORT)).close()
    eventually(narrow.is_idle)


def test_a_request_that_can_never_fit_the_cache_is_refused(tmp_path):
    with Scripted(tmp_path, "--kv-cache-memory-bytes", 160) as server:
        status, _, text = server.fetch(COMPLETIONS, {"prompt": "a" * 150, "max_tokens": 11})
        assert status == 400
        assert "KV cache holds only 160" in text
        assert server.fetch(COMPLETIONS, {"prompt": "a" * 150, "max_tokens": 10})[0] == 200


def test_sigterm_lets_replies_finish(tmp_path):
    with Scripted(tmp_path) as server:
        server.play([97], step_ms=20)
        with server.connect() as idle, open_stream(server, ENDLESS | {"max_tokens": 30}) as stream:
            server.process.terminate()
            assert read_until(idle) == b""
            assert b'"finish_reason":"length"' in read_until(stream)
        assert server.process.wait() == 0


@pytest.mark.timeout(60)
def test_a_second_signal_does_not_wait(tmp_path):
    with Scripted(tmp_path, "--shutdown-timeout", 1000) as server:
        server.play([97], step_ms=100)
        with open_stream(server, ENDLESS) as stream:
            server.process.terminate()
            eventually(lambda: "Shutting down" in server.log())
            server.process.send_signal(signal.SIGINT)
            assert b"the server shut down" in read_until(stream)
        assert server.process.wait() == 0


@pytest.mark.parametrize("stream", [True, False])
def test_the_shutdown_timeout_ends_replies_with_errors(tmp_path, stream):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 8000}
    bodies = {COMPLETIONS: ENDLESS, "/v1/messages": chat, "/v1/responses": {"input": "a"}}
    (tmp_path / "template").write_text("{{ messages[0].content }}")
    flags = ["--shutdown-timeout", 1, "--max-num-seqs", 2, "--chat-template", tmp_path / "template"]
    with Scripted(tmp_path, *flags) as server, ThreadPoolExecutor(len(bodies)) as pool:
        server.play([97], step_ms=100)
        replies = pool.map(lambda p: server.fetch(p, bodies[p] | {"stream": stream}), bodies)
        two_run_and_one_waits = {"num_requests_running": 2, "num_requests_waiting": 1}
        eventually(lambda: two_run_and_one_waits.items() <= server.metrics().items())
        server.process.terminate()
        statuses, _, texts = zip(*replies, strict=True)
        assert server.process.wait() == 0
    assert set(statuses) == {200 if stream else 503}
    if stream:
        texts = [text.removesuffix("data: [DONE]\n\n").rpartition("data: ")[2] for text in texts]
    completion, message, response = map(json.loads, texts)
    assert message["type"] == "error"
    if stream:
        assert response["type"] == "response.failed"
        response = response["response"]
    for reply in (completion, message, response):
        assert "the server shut down" in reply["error"]["message"]


def test_a_device_fault_fails_requests_and_the_process(tmp_path):
    with Scripted(tmp_path) as server:
        server.play([97, FAIL_DEVICE])
        status, _, text = server.fetch(COMPLETIONS, SHORT)
        assert status == 500
        assert "scripted device has failed" in text
        assert server.process.wait() == 1
        assert server.log().endswith("treadle: the scripted device has failed\n")
