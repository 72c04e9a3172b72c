"""`./run installs`: each way to install runs real weights, away from the checkout."""

import os
import subprocess
import sys
import tarfile

import pytest
from treadle_program import REAL_MODEL, ROOT

pytestmark = pytest.mark.timeout(3600)

QUESTION = "What is the capital of France?"
# Python's own OpenSSL and the system's C++ runtime are loaded first, as NumPy loads the latter.
SCRIPT = f"""
import ssl, numpy, treadle
params = treadle.SamplingParams(temperature=0)
[result] = treadle.LLM({REAL_MODEL!r}).chat([{{"role": "user", "content": {QUESTION!r}}}], params)
assert "Paris" in result.outputs[0].text
assert treadle.ops.sample(numpy.eye(3, dtype="float32"), top_k=1).ids.tolist() == [0, 1, 2]
"""
# The toolchain is shared, so that it is not installed again, but it is not on PATH.
CLEAN = os.environ | {
    "PATH": os.pathsep.join(p for p in os.get_exec_path() if p != f"{sys.prefix}/bin"),
    "TREADLE_ENV": os.path.dirname(sys.prefix),
}


def run(*command, cwd):
    return subprocess.check_output(list(map(str, command)), cwd=cwd, env=CLEAN, text=True)


def check_program(program, cwd):
    assert "Paris" in run(program, "generate", REAL_MODEL, QUESTION, "--temperature", 0, cwd=cwd)


def check_self_contained(folder):
    for file in folder.rglob("*"):
        assert file.is_dir() or sys.prefix.encode() not in file.read_bytes(), file


@pytest.mark.parametrize("route", ["folder", "wheel", "git"])
def test_pip(route, tmp_path):
    # The system's Python may be too old for the stable ABI, and the toolchain's is not.
    run(sys.executable if route == "wheel" else "python3", "-m", "venv", "venv", cwd=tmp_path)
    pip, source = tmp_path / "venv/bin/pip", f"git+file://{ROOT}" if route == "git" else ROOT
    if route == "wheel":
        run(pip, "wheel", "--no-deps", ROOT, cwd=tmp_path)
        [source] = tmp_path.glob("treadle-*-cp312-abi3-*.whl")
    run(pip, "install", source, "numpy", cwd=tmp_path)
    [package] = tmp_path.glob("venv/lib/*/site-packages/treadle")
    check_self_contained(package)
    assert (package / "py.typed").exists()
    check_program(tmp_path / "venv/bin/treadle", tmp_path)
    run(tmp_path / "venv/bin/python", "-c", SCRIPT, cwd=tmp_path)


def test_archive(tmp_path):
    archive = run(ROOT / "run", "archive", cwd=tmp_path).strip()
    with tarfile.open(archive) as members:
        assert sum(member.size for member in members) < 60e6
        members.extractall(tmp_path, filter="data")
    [folder] = tmp_path.iterdir()
    check_self_contained(folder)
    check_program(folder / "bin/treadle", tmp_path)
