"""Builds the examples as an outside project would, against an installed copy."""

import json
import platform
import re
import subprocess

import pytest
from huggingface_hub import snapshot_download
from treadle_program import REAL_MODEL, ROOT


def run(*command):
    return subprocess.check_output(list(map(str, command)), text=True)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    run("cmake", "--install", ROOT / "build", "--prefix", folder / "first")
    installed = (folder / "first").rename(folder / "moved")
    compiler = f"-DCMAKE_CXX_COMPILER={platform.machine()}-conda-linux-gnu-g++"
    search = f"-DCMAKE_PREFIX_PATH={installed}"
    run("cmake", "-S", ROOT / "examples", "-B", folder, "-GNinja", compiler, search)
    run("cmake", "--build", folder)
    return folder


def test_the_program(built):
    assert run(built / "moved/bin/treadle", "--version").startswith("treadle ")


def test_no_library_is_sought_in_the_current_folder(built):
    for file in [built / "moved/bin/treadle", *built.glob("moved/lib*/libtreadle.so")]:
        listing = run(f"{platform.machine()}-conda-linux-gnu-readelf", "-d", file)
        assert all(re.search(r"path: \[(.*)\]", listing)[1].split(":"))


def test_the_library_needs_only_the_runtime_of_gcc_13(built):
    [library] = built.glob("moved/lib*/libtreadle.so")
    listing = run(f"{platform.machine()}-conda-linux-gnu-readelf", "--version-info", library)
    assert max(map(int, re.findall(r"GLIBCXX_3\.4\.(\d+)", listing))) <= 32


def test_the_engine(built):
    printed = run(built / "ask", REAL_MODEL, "What is the capital of France?")
    *answer, counting, choice = printed.splitlines()
    assert "Paris" in answer[0]
    assert counting == " 6, 7, 8, "
    assert json.loads(choice)["choices"][0]["text"] == " blue"


def test_errors_cross_the_library(built, tmp_path):
    result = subprocess.run([built / "ask", tmp_path, "Hi"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "config.json" in result.stderr


def test_packed_steps(built):
    folder = snapshot_download(REAL_MODEL, allow_patterns=["*config.json", "model.safetensors"])
    lines = run(built / "packed_steps", folder, 504, 3575, 282).splitlines()
    assert [len(line.split()) for line in lines] == [16, 16]


def test_the_operations(built):
    assert run(built / "operations") == "attention: 2\ntokens: 2 0\n"
