"""`treadle chat`, `generate` and `bench`, as a user runs them."""

import json
import socket
import subprocess
import sys

import pexpect
import pytest
from treadle_program import BIN, REAL_MODEL, ROOT, treadle, write_config

QUESTION = "What is the capital of France?"
GREEDY = ["--temperature", "0"]


def test_generate_prints_only_the_answer():
    result = treadle(
        "generate", REAL_MODEL, QUESTION, *GREEDY, "--stop", "Paris", "--device", "cpu"
    )
    assert (result.returncode, result.stdout) == (0, "The capital of France is \n")
    assert "Using " in result.stderr
    assert "The cache holds" in result.stderr


def test_generate_continues_raw_text_from_a_pipe():
    flags = ["--raw", "--max-tokens", 6, *GREEDY]
    assert (
        treadle("generate", REAL_MODEL, "-", *flags, input="\ufeff1, 2, 3, 4, 5,").stdout
        == " 6, 7,\n"
    )


def test_a_draft_model_changes_no_seeded_text():
    command = ["generate", REAL_MODEL, "Tell a story.", "--seed", 3, "--max-tokens", 12]
    plain = treadle(*command, "--speculative", "off").stdout
    assert plain
    assert treadle(*command, "--draft-model", REAL_MODEL).stdout == plain


def test_piped_chat_remembers_until_cleared():
    ask = "What is my name?\r\n"
    lines = f'\ufeff"""\r\nHello!\r\nMy name is Ada.\r\n"""\r\n{ask}/clear\r\n{ask}/exit\r\n{ask}'
    result = treadle("chat", REAL_MODEL, *GREEDY, "--max-tokens", 12, "--stop", "\n", input=lines)
    _, remembered, forgotten = result.stdout.splitlines()
    assert "Ada" in remembered
    assert "Ada" not in forgotten


def test_chat_at_a_terminal():
    arguments = ["chat", REAL_MODEL, *GREEDY]
    with pexpect.spawn(str(BIN / "treadle"), arguments, encoding="utf-8", timeout=120) as chat:
        chat.expect_exact("> ")
        chat.sendline("Write a very long story about a café.")
        chat.expect(r"café\.\r+\n\w+ \w+")
        chat.sendintr()
        chat.expect_exact("[stopped]")

        chat.expect_exact("> ")
        chat.send("never mind")
        chat.expect_exact("never mind")
        chat.sendintr()
        chat.expect_exact("Ctrl-D or /exit quits.")
        chat.expect_exact("> ")
        chat.sendline("/clear")
        chat.expect_exact("> ")
        chat.sendline("is the capital of France?\x01What ")  # Ctrl-A goes to the start of the line.
        chat.expect_exact("The capital of France is Paris")
        chat.expect_exact("> ")
        chat.sendeof()
        chat.expect(pexpect.EOF)
        assert chat.wait() == 0


@pytest.fixture
def tiny(tmp_path):
    return write_config(tmp_path / "tiny")


def test_errors_are_one_line(tiny, tmp_path):
    bench = ["bench", tiny, "--random-weights"]
    other = write_config(tmp_path / "other", vocab_size=999)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for cause, arguments in [
            ("MODEL", ["chat"]),
            ("--device", [*bench, "--device", "abacus"]),
            ("--max-num-seqs", [*bench, "--max-num-seqs", 0]),
            ("top_p", ["generate", tiny, "hello", "--top-p", 2]),
            ("safetensors", ["generate", tiny, "hello"]),
            ("missing", ["generate", tmp_path / "missing", "hello"]),
            ("--input-len", [*bench, "--input-len", "1,2", "--concurrency", "1,2,3"]),
            ("tokenizer", [*bench, "--draft-model", other]),
            ("in use", ["serve", tiny, "--port", taken.getsockname()[1]]),
        ]:
            result = treadle(*arguments)
            (line,) = result.stderr.splitlines()
            assert result.returncode != 0
            assert line.startswith("treadle: ")
            assert cause in line


def test_bench_runs_each_workload(tiny):
    flags = ["--input-len", "64,300,32", "--output-len", "60,4,1", "--concurrency", "1,8,2"]
    # With small steps, the first of eight sequences ends before the last has begun.
    flags += ["--max-num-batched-tokens", 64, "--num-prompts", 9, "--runs", 1, "--json"]
    result = treadle("bench", tiny, "--random-weights", *flags)
    assert result.returncode == 0, result.stderr
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(row["input_len"], row["concurrency"]) for row in rows] == [(64, 1), (300, 8), (32, 2)]
    assert all(
        row[name] > 0 for row in rows for name in ["prefill_tok_s", "output_tok_s", "ttft_ms"]
    )
    assert [row["decode_tok_s"] is None for row in rows] == [False, False, True]
    assert rows[0]["distinct_experts"] is None


def test_bench_counts_experts_and_profiles(tmp_path):
    experts = {"num_local_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 2}
    folder = write_config(tmp_path, model_type="gpt_oss", num_key_value_heads=1, **experts)
    flags = ["--input-len", 32, "--output-len", 64, "--concurrency", "1,8", "--runs", 1]
    result = treadle("bench", folder, "--random-weights", *flags, "--profile", "--json")
    assert result.returncode == 0, result.stderr
    *kernels, one, eight = map(json.loads, result.stdout.splitlines())
    assert one["distinct_experts"] == 2
    assert 4 < eight["distinct_experts"] <= 8
    totals = [row["profile"] for row in kernels if row["kernel"] == "total" and row["us"] > 0]
    assert totals == ["prefill", "decode step"] * 2


def test_the_http_benchmark_runs(tiny):
    script = ROOT / "bench" / "http_stream.py"
    flags = ["--input-len", "8", "--output-len", "500", "--concurrency", "2", "--runs", "1"]
    result = json.loads(subprocess.check_output([sys.executable, script, tiny, *flags]))
    assert result["client_tok_s"] > 0


def test_a_seed_of_minus_one_is_unseeded():
    command = ["generate", REAL_MODEL, "a", "--raw", "--temperature", 5, "--max-tokens", 16]
    first, second = (treadle(*command, "--seed", -1) for _ in range(2))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr
    assert first.stdout != second.stdout
