"""Runs the treadle program for the end-to-end tests."""

import functools
import json
import os
import re
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import jsonschema
import openai
from prometheus_client.parser import text_string_to_metric_families
from requirements import get_data_path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("TREADLE_BIN", ROOT / "build/bin"))
FAIL_REQUEST, FAIL_DEVICE = -1, -2
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_CONFIG = {
    "model_type": "llama",
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 8192,
}


def treadle(*arguments, program="treadle", **options):
    command = [BIN / program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def write_config(folder, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG | changes))
    return folder


def eventually(probe):
    """Calls `probe` until it gives something true. pytest's timeout bounds the wait."""
    while not (result := probe()):
        time.sleep(0.01)
    return result


def _with_nulls(schema):
    """The file mixes in OpenAPI 3.0's `nullable`, which JSON Schema does not know."""
    if isinstance(schema, list):
        return [_with_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    plain = {key: _with_nulls(value) for key, value in schema.items()}
    return {"anyOf": [plain, {"type": "null"}]} if schema.get("nullable") is True else plain


@functools.cache
def _components():
    return _with_nulls(json.loads(get_data_path("openai/openapi.json").read_text())["components"])


def check_schema(reply, name):
    schema = {"$ref": f"#/components/schemas/{name}", "components": _components()}
    jsonschema.Draft202012Validator(schema).validate(reply)


class Server:
    """`treadle serve` on a free loopback port."""

    def __init__(self, model, *flags, program="treadle", env=None, key="none", preexec_fn=None):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        command = [BIN / program, "serve", model, "--port", "0", *map(str, flags)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, stderr=log, env=os.environ | (env or {}), preexec_fn=preexec_fn
            )
        self.port = int(eventually(self._announcement)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.key = key
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def _announcement(self):
        assert self.process.poll() is None, self.log()
        return re.search(r"Serving on http://127.0.0.1:(\d+)\n", self.log())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Ends it in order, so that a sanitizer can report what it found."""
        self.client.close()
        if self.process.poll() is None:
            self.process.terminate()
            self.process.wait()
        log = self.log()
        self._folder.cleanup()
        assert self.process.returncode in (0, 1) and "Sanitizer" not in log, log

    def log(self):
        return self._log.read_text()

    def fetch(self, path, body=None, method=None, **headers):
        """The status, headers and text of the response."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self.key}"} | headers
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read().decode()

    def post(self, path, body, **headers):
        """The reply, or its list of events if it is streamed."""
        status, _, text = self.fetch(path, body, **headers)
        assert status == 200, text
        if not body.get("stream"):
            return json.loads(text)
        *events, rest = text.split("\n\n")
        assert rest == ""
        if path.endswith("completions"):
            assert events.pop() == "data: [DONE]"
        return [json.loads(event.partition("data: ")[2]) for event in events]

    def metrics(self):
        """Each sample's value, by its name and then the label that tells it from its siblings."""
        values = {}
        for family in text_string_to_metric_families(self.fetch("/metrics")[2]):
            for name, labels, value, *_ in family.samples:
                label = labels.get("le") or labels.get("finished_reason") or ""
                values[f"{name.removeprefix('vllm:')} {label}".strip()] = value
        return values

    def read_memory(self, field):
        """A field of the process's status, such as VmRSS, in bytes."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])

    def is_idle(self):
        metrics = self.metrics()
        return metrics["num_requests_running"] + metrics["num_requests_waiting"] == 0

    def connect(self, data=b""):
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.sendall(data)
        return connection


class Scripted(Server):
    """A server whose back end generates the tokens that it was last told to play."""

    def __init__(self, folder, *flags, preexec_fn=None, **config):
        self._script = write_config(folder, **config) / "script"
        self.play([ord("a")])
        flags = ["--random-weights", "--served-model-name", "m", "--speculative", "off", *flags]
        env = {"TREADLE_SCRIPT": str(self._script)}
        super().__init__(folder, *flags, program="treadle_scripted", env=env, preexec_fn=preexec_fn)

    def play(self, tokens, step_ms=0):
        draft = self._script.with_suffix(".new")
        draft.write_text(" ".join(map(str, [step_ms, *tokens])))
        os.replace(draft, self._script)


def completion_bytes(body, *headers, version="1.1"):
    """A request to /v1/completions as it goes over the wire."""
    text = json.dumps(body)
    lines = [f"POST /v1/completions HTTP/{version}", f"Content-Length: {len(text)}", *headers]
    return "\r\n".join([*lines, "", text]).encode()


def read_until(connection, marker=None):
    """What arrives until `marker` has, or the connection ends."""
    received = b""
    while not (marker and marker in received) and (data := connection.recv(1 << 16)):
        received += data
    return received
