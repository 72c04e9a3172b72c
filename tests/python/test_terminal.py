"""Argument errors, and control characters on their way to a terminal, on the scripted back end."""

import os
import re
import subprocess

import pexpect
import pytest
from tiny_checkpoint import write_checkpoint
from treadle_program import BIN, treadle, write_config

COMMANDS = ["chat", "generate", "serve", "batch", "bench", "inspect", "perplexity"]
# ESC, BEL, DEL, and the C1 controls CSI and OSC.
CONTROLS = "\x1b]0;title\x07\x7f\x9b2J\x9d"
ESCAPED_CONTROLS = r"\x1b]0;title\x07\x7f\xc2\x9b2J\xc2\x9d"


def run_scripted(*arguments, **options):
    return treadle(*arguments, program="treadle_scripted", **options)


def script_reply(directory, reply):
    """Returns the environment and the flags with which the model generates `reply`."""
    tokens = reply.encode()
    (directory / "script").write_text(" ".join(map(str, [0, *tokens])))
    environment = os.environ | {"TREADLE_SCRIPT": str(directory / "script")}
    return environment, ["--max-tokens", str(len(tokens)), "--speculative", "off"]


@pytest.fixture
def model(tmp_path):
    write_checkpoint(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_an_unknown_flag_is_an_error_that_names_it(command):
    for arguments in [
        ["-hf", "owner/model"],
        ["-hfr", "owner/model"],
        ["-h1"],
        ["-m", "model.gguf"],
        ["-ngl", "99"],
        ["--ctx-size", "4096", "--help"],
        ["--jinja", "--version"],
    ]:
        result = run_scripted(*command, *arguments)
        assert (result.returncode, result.stdout) == (2, "")
        (line,) = result.stderr.splitlines()
        assert f'unknown argument "{arguments[0]}"' in line


def test_help_and_values_that_start_with_a_hyphen_are_accepted(model):
    for arguments in [["-h"], ["serve", "-h"], ["generate", model, "--help"]]:
        result = run_scripted(*arguments)
        assert (result.returncode, result.stderr) == (0, "")
        assert "--help" in result.stdout
    result = run_scripted("generate", model, "--max-tokens", 1, "--stop", "-hf", "--", "-hf")
    assert result.returncode == 0, result.stderr


def test_a_reply_is_escaped_only_on_a_terminal(model):
    reply = f"é\t😀{CONTROLS}\r\nend"
    environment, flags = script_reply(model, reply)
    command = [str(BIN / "treadle_scripted"), "generate", str(model), "Hi", *flags]
    assert subprocess.check_output(command, env=environment).decode() == f"{reply}\n"
    with pexpect.spawn(command[0], command[1:], env=environment, encoding="utf-8") as terminal:
        assert f"é\t😀{ESCAPED_CONTROLS}\r\nend\r\n" in terminal.read()


@pytest.mark.parametrize("command", [["generate", "Hi"], ["inspect"], ["serve", "--port", 0]])
def test_a_load_error_is_escaped(command, tmp_path):
    model = write_config(tmp_path / f"{CONTROLS}\n", model_type=CONTROLS)
    result = run_scripted(command[0], model, *command[1:])
    assert result.returncode == 1
    (line,) = (result.stdout + result.stderr).splitlines()
    assert rf"{ESCAPED_CONTROLS}\x0a" in line
    assert line.isprintable()


def test_invalid_utf_8_in_an_error_is_escaped(tmp_path):
    result = run_scripted("inspect", os.fsdecode(bytes(tmp_path) + b"/\x9b\xc3"))
    assert r"/\x9b\xc3: " in result.stderr


def test_a_template_error_in_chat_is_escaped(model):
    (model / "chat_template.jinja").write_text(f"{{{{ raise_exception('{CONTROLS}') }}}}")
    with pexpect.spawn(str(BIN / "treadle_scripted"), ["chat", str(model)]) as terminal:
        terminal.expect_exact("> ")
        terminal.sendline("Hi")
        terminal.expect_exact("; /clear starts afresh")
        assert ESCAPED_CONTROLS.encode() in terminal.before


def test_a_log_line_is_escaped(tmp_path):
    from test_gguf import WHOLE  # Imports torch, which is slow.

    model = tmp_path / f"{CONTROLS}\n.gguf"
    model.write_bytes(WHOLE)
    log = run_scripted("generate", model, "Hi", "--max-tokens", 1).stderr
    assert re.search(rf"warning .*{re.escape(ESCAPED_CONTROLS)}\\x0a\.gguf has no vocabulary", log)


@pytest.mark.parametrize("line_ending", ["\r", "\r\n"])
def test_piped_chat_reads_every_line_ending_as_lf(line_ending, model):
    lines = 'a\n\nb\n"""\nc\nd\n"""\n/exit\ne\n'
    flags = ["--temperature", 0, "--max-tokens", 8]
    command = [BIN / "treadle_scripted", "chat", model, *map(str, flags)]
    expected = subprocess.check_output(command, input=lines.encode())
    assert expected
    converted = lines.replace("\n", line_ending).encode()
    assert subprocess.check_output(command, input=converted) == expected
