"""`treadle batch`, mostly on the scripted back end."""

import json
import os
import subprocess

import pytest
from treadle_program import BIN, FAIL_DEVICE, REAL_MODEL, eventually, treadle, write_config


def request(name, url="/v1/completions", **body):
    body = {"prompt": "é😀", "max_tokens": 3} | body
    line = {"custom_id": str(name), "method": "POST", "url": url, "body": body}
    return json.dumps(line, ensure_ascii=False)


class Job:
    def __init__(self, folder):
        self.model = write_config(folder / "model")
        self.input, self.output, self.script = folder / "in", folder / "out", folder / "script"
        self.env = os.environ | {"TREADLE_SCRIPT": str(self.script)}
        self.flags = ["--random-weights"]
        self.play(ord("a"))

    def play(self, token, step_ms=0):
        self.script.write_text(f"{step_ms} {token}")

    def write(self, lines):
        self.input.write_text("".join(f"{line}\n" for line in lines))

    def arguments(self):
        return ["batch", self.model, self.input, self.output, *self.flags]

    def start(self):
        return subprocess.Popen([BIN / "treadle_scripted", *self.arguments()], env=self.env)

    def run(self, status=0):
        result = treadle(*self.arguments(), program="treadle_scripted", env=self.env)
        assert result.returncode == status, result.stderr
        return result.stderr

    def records(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    def answered(self):
        return sorted(int(r["custom_id"]) for r in self.records() if r["error"] is None)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_real_weights_answer_plain_and_constrained_chats(job):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    chat = {"url": "/v1/chat/completions", "messages": messages, "temperature": 0, "max_tokens": 9}
    choice = {"choice": ["yes", "no"]}
    job.write([request(0, model="m", **chat), request(1, structured_outputs=choice, **chat)])
    treadle("batch", REAL_MODEL, job.input, job.output, "--served-model-name", "m")
    replies = {r["custom_id"]: r["response"]["body"]["choices"][0] for r in job.records()}
    assert "Paris" in replies["0"]["message"]["content"]
    assert replies["1"]["message"]["content"] in choice["choice"]


def test_each_bad_line_gets_its_own_record(job):
    bad = {
        "{oops": "not valid JSON",
        "[]": "JSON object",
        '{"method": "POST"}': "custom_id",
        request(0): "earlier line",
        request("get").replace("POST", "GET"): "method",
        request("url", url="/v1/embeddings"): "nothing at",
        request("stream", stream=True): "body.stream",
        request("cold", temperature=-1): "temperature",
        request("name", model="other"): "no model",
        request("long", prompt="x" * (16 << 20)): "over 16777216 bytes",
    }
    job.write([request(0), "", *bad, request(1)])
    assert f"2 answered, {len(bad)} failed" in job.run()
    assert job.answered() == [0, 1]
    errors = {r["error"]["line"]: r["error"]["message"] for r in job.records() if r["error"]}
    for line, complaint in enumerate(bad.values(), start=3):
        assert complaint in errors[line]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_from_windows_is_the_same_input(job, encoding):
    job.write([request(0), request(1)])
    job.run()
    job.input.write_bytes(
        f"\ufeff{request(0)}\r\n \r\n{request(1)}\r\n{request(2)}".encode(encoding)
    )
    assert "1 answered, 0 failed" in job.run()
    assert job.answered() == [0, 1, 2]


def test_utf_16_joins_surrogates_and_refuses_a_lone_one(job):
    lines = [request(0).replace('"custom_id": "', f'"custom_id": "{text}') for text in "🙂\ud83d"]
    job.input.write_bytes("\n".join(lines).encode("utf-16", "surrogatepass"))
    assert "1 answered, 1 failed" in job.run()
    [answered] = [record for record in job.records() if not record["error"]]
    assert answered["custom_id"].startswith("🙂")


def test_a_killed_run_resumes_and_excludes_another_meanwhile(job):
    job.write(map(request, range(3000)))
    job.play(ord("a"), step_ms=50)
    process = job.start()
    eventually(lambda: job.output.exists() and job.output.read_text().count("\n") > 20)
    assert "another batch" in job.run(status=1)
    process.kill()
    process.wait()
    before = job.output.read_text().rpartition("\n")[0]
    job.play(ord("b"))
    job.run()
    assert job.output.read_text().startswith(before)
    assert job.answered() == list(range(3000))
    assert job.records()[-1]["response"]["body"]["choices"][0]["text"] == "bbb"


@pytest.mark.parametrize("kept", [1, 17, 18, 25, 60, -1])
def test_a_record_cut_short_is_redone(job, kept):
    job.write(map(request, range(12)))
    job.run()
    *whole, last = job.output.read_text().splitlines(keepends=True)
    job.output.write_text("".join(whole) + last[:kept])
    assert "1 answered" in job.run()
    assert job.answered() == list(range(12))


def test_what_a_device_fault_broke_is_left_for_the_next_run(job):
    job.write(map(request, range(40)))
    job.play(FAIL_DEVICE)
    assert "device has failed" in job.run(status=1)
    job.play(ord("a"))
    job.run()
    assert job.answered() == list(range(40))


def test_an_unrelated_output_is_left_alone(job):
    job.write([request(0, prompt="another")])
    job.run()
    others = [job.output.read_text(), "notes", '{"id":"batch_req_abc123","custom_id":"0"}']
    job.write([request(0)])
    for text in [*others, job.input.read_text()]:
        job.output.write_text(text)
        assert "left as it is" in job.run(status=1)
        assert job.output.read_text() == text


def test_another_model_does_not_resume_the_file(job):
    job.write([request(0)])
    job.run()
    job.model = write_config(job.model.with_name("other"), vocab_size=999)
    assert "left as it is" in job.run(status=1)


def test_a_missing_input_makes_no_output(job):
    assert "cannot read" in job.run(status=1)
    assert not job.output.exists()
