"""`treadle batch` after its input, its checkpoint or its flags have changed."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from test_batch import Job, request
from tiny_checkpoint import LAYER, write_checkpoint
from treadle_program import BIN

# Written by release 0.1.0 with a MODEL of "model". Never regenerate these files.
RELEASED = Path(__file__).with_name("released_batch")


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    job.tensors = write_checkpoint(job.model)
    job.flags = []
    job.archive = tmp_path / "out.superseded"
    return job


def start_partial_run(job):
    """Answers one of two requests."""
    job.write([request(0)])
    job.run()
    job.write([request(0), request(1)])


def assert_rejected(job, cause):
    expected = job.output.read_bytes()
    (line,) = job.run(status=1).splitlines()
    assert cause in line
    assert job.output.read_bytes() == expected
    assert not job.archive.exists()


def overwrite_bytes(path, byte_range):
    with path.open("r+b") as file:
        file.seek(byte_range.start)
        file.write(b"\1" * len(byte_range))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--quantization", "int4"], "--quantization was none and is now int4"),
        (["--kv-cache-dtype", "fp8"], "--kv-cache-dtype was bfloat16 and is now fp8"),
        (["--device", "cuda"], "--device was cpu and is now cuda"),
        (["--precise-activations"], "--precise-activations was off and is now on"),
        (["--max-model-len", 64], "--max-model-len was unset and is now 64"),
        (["--random-weights"], "the weights"),
        (["--chat-template", __file__], "the chat template"),
    ],
)
def test_a_flag_that_changes_results_is_rejected(job, flags, cause):
    start_partial_run(job)
    job.flags = flags
    assert_rejected(job, cause)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("config.json", "model config"),
        ("generation_config.json", "model config"),
        ("tokenizer.json", "tokenizer"),
        ("tokenizer_config.json", "tokenizer"),
        ("chat_template.jinja", "chat template"),
    ],
)
def test_a_changed_checkpoint_file_is_rejected(job, name, cause):
    start_partial_run(job)
    (job.model / name).write_text('{"temperature": 0.5}')
    assert_rejected(job, cause)


def test_one_changed_byte_of_a_small_checkpoint_is_rejected(job):
    start_partial_run(job)
    overwrite_bytes(job.model / "model.safetensors", job.tensors["model.embed_tokens.weight"][-1:])
    assert_rejected(job, "the weights")


@pytest.mark.parametrize("tensor", ["model.norm.weight", f"{LAYER}.self_attn.v_proj.weight"])
def test_one_changed_tensor_of_a_sampled_checkpoint_is_rejected(job, tensor):
    tensors = write_checkpoint(job.model, vocab_size=1 << 20, intermediate_size=1 << 20)  # > 1 GiB
    start_partial_run(job)
    assert "1 answered" in job.run()
    overwrite_bytes(job.model / "model.safetensors", tensors[tensor])
    assert_rejected(job, "the weights")


def test_a_gguf_file_is_identified_by_its_weights_and_metadata(job):
    from test_gguf import METADATA, TENSORS, WHOLE, gguf_bytes  # Imports torch.

    job.model = job.model.with_suffix(".gguf")
    job.model.write_bytes(WHOLE)
    start_partial_run(job)
    assert "1 answered" in job.run()
    job.model.write_bytes(WHOLE[:-1] + b"\1")
    assert_rejected(job, "the weights")
    job.model.write_bytes(gguf_bytes(METADATA | {"llama.rope.freq_base": 5.0}, TENSORS))
    assert_rejected(job, "model config")


def test_a_moved_checkpoint_resumes_with_other_scheduling_flags(job):
    start_partial_run(job)
    job.model = shutil.copytree(job.model, job.model.with_name("copy"))
    job.flags = ["--device", "cpu", "--kv-cache-dtype", "bfloat16", "--max-num-seqs", 2]
    job.flags += ["--threads", 1, "--speculative", "off", "--no-enable-prefix-caching"]
    assert "1 answered" in job.run()
    assert job.answered() == [0, 1]


def test_failed_records_do_not_prevent_a_change_of_flags(job):
    job.write([request(0, temperature=-1)])
    job.run()
    job.flags = ["--quantization", "int8"]
    assert "0 answered, 1 failed" in job.run()
    assert len(job.records()) == 1


def test_a_failed_request_is_retried_and_an_invalid_line_is_not(job):
    job.write([request(0, model="x"), request(1), "{oops"])
    assert "1 answered, 2 failed" in job.run()
    lines = job.output.read_text().splitlines(keepends=True)
    (failed_line,) = (line for line in lines if "request_failed" in line)
    lines.remove(failed_line)

    job.flags = ["--served-model-name", "x"]
    assert "1 answered, 0 failed" in job.run()
    assert job.answered() == [0, 1]
    assert job.output.read_text().splitlines(keepends=True)[:-1] == lines
    assert job.archive.read_text() == failed_line
    assert "3 of 3 are done already" in job.run()


def test_corrected_lines_are_redone_and_their_records_archived(job):
    job.write([request(0), "{oops", request(2, temperature=-1), request(3), request(4)])
    job.run()
    job.output.chmod(0o600)
    earlier = job.output.read_text().splitlines(keepends=True)
    retained = [line for line in earlier if json.loads(line)["custom_id"] in ("0", "4")]

    job.write([request(5), request(4), request(0), request(1), request(2), request(3, prompt="b")])
    job.play(ord("b"))
    assert "4 answered, 0 failed" in job.run()
    assert job.answered() == list(range(6))
    assert len({record["id"] for record in job.records()}) == len(job.records()) == 6
    assert job.output.read_text().startswith("".join(retained))
    assert job.archive.read_text() == "".join(line for line in earlier if line not in retained)
    assert {path.stat().st_mode & 0o777 for path in (job.output, job.archive)} == {0o600}
    assert "0 answered, 0 failed" in job.run()


def test_a_duplicate_is_redone_when_the_earlier_line_gives_up_its_custom_id(job):
    job.write([request(0, temperature=-1), request(0)])
    assert "0 answered, 2 failed" in job.run()
    job.write([request(1), request(0)])
    job.run()
    assert job.answered() == [0, 1]
    assert len(job.records()) == 2


def test_a_symbolic_link_to_the_output_is_preserved(job, tmp_path):
    job.output.symlink_to(tmp_path / "target")
    job.write(["{oops"])
    job.run()
    job.write([request(0)])
    job.run()
    assert job.output.is_symlink()
    assert job.answered() == [0]


def test_the_result_of_a_removed_line_is_not_discarded(job):
    job.write([request(0), request(1)])
    job.run()
    job.write([request(0)])
    assert_rejected(job, 'custom_id "1", which is not in the input')


def test_an_unrelated_record_without_a_newline_is_not_discarded(job):
    job.write([request(0)])
    job.run()
    job.output.write_text(job.output.read_text().rstrip())
    job.write([request(0, prompt="another")])
    assert_rejected(job, "not a result of this input")


def test_an_output_of_the_first_release_resumes(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(RELEASED / "input.jsonl", job.input)
    shutil.copy(RELEASED / "output.jsonl", job.output)
    assert_rejected(job, "not a result of this input and model")

    job.model = "model"
    assert "0 answered, 0 failed" in job.run()
    lines = job.input.read_text().splitlines()
    job.write([request(9), *lines])
    log = job.run()
    assert "1 answered, 0 failed" in log
    assert "only MODEL was checked" in log
    assert job.output.read_bytes().startswith((RELEASED / "output.jsonl").read_bytes())

    job.write([request(9), *(request(2) if line == "{oops" else line for line in lines)])
    assert "1 answered, 0 failed" in job.run()
    assert job.answered() == [0, 1, 2, 9]
    job.flags = ["--quantization", "int8"]
    job.archive.unlink()
    assert_rejected(job, "--quantization")


def test_the_record_id_never_changes(job):
    """A different id would mean that existing outputs no longer resume."""
    job.write([request(0)])
    job.run()
    identity = "95281df0-52db7fec-81a550af-3fb84fe1-none-bfloat16-cpu-off-unset"
    assert job.records()[0]["id"] == f"batch_req_1_520b42d075880a70_{identity}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("indent", [None, 0, 2])
def test_a_json_array_is_one_error(job, indent, encoding):
    requests = [json.loads(request(index)) for index in range(3)]
    job.input.write_text(json.dumps(requests, indent=indent), encoding)
    (line,) = job.run(status=1).splitlines()
    assert "is a JSON array, but JSON Lines is required" in line
    assert not job.output.exists()


def test_indented_json_is_one_error(job):
    job.input.write_text(json.dumps(json.loads(request(0)), indent=2))
    assert "is indented JSON, but JSON Lines is required" in job.run(status=1)


@pytest.mark.parametrize("first_line", ["[INFO] starting", '[{"custom_id": "a"}]'])
def test_a_bad_first_line_is_not_a_json_array(job, first_line):
    job.write([first_line, request(0)])
    assert "1 answered, 1 failed" in job.run()


def test_cr_ends_a_line_only_in_a_file_without_lf(job):
    job.input.write_bytes(f"{request(0)}\r{request(1)}\r".encode())
    assert "2 answered, 0 failed" in job.run()
    job.write([request(0), request(1), request(2).replace(", ", ",\r")])
    assert "1 answered, 0 failed" in job.run()


@pytest.mark.parametrize("redirection", ["", "2>&-"])
def test_a_closed_stderr_does_not_affect_the_output(job, redirection):
    start_partial_run(job)
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", BIN / "treadle_scripted"]
    status = subprocess.call([*command, *job.arguments()], env=job.env, stderr=write_end)
    os.close(write_end)
    assert status == 0
    assert job.answered() == [0, 1]
