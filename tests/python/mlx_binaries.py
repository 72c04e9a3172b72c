"""The binaries of the MLX build start without LD_LIBRARY_PATH. `./run mlx` runs these tests."""

import os
import subprocess
import sys

from treadle_program import BIN, REAL_MODEL, treadle

ENVIRONMENT = {name: value for name, value in os.environ.items() if "LD_LIBRARY_PATH" not in name}


def test_chat_runs_on_mlx():
    flags = ["--device", "mlx", "--temperature", 0, "--max-tokens", 3]
    question = "What is the capital of France?\n"
    result = treadle("chat", REAL_MODEL, *flags, input=question, env=ENVIRONMENT)
    assert (result.returncode, result.stdout) == (0, "The capital of\n"), result.stderr
    assert "Using MLX" in result.stderr


def test_the_shared_library_loads():
    name = "libtreadle.dylib" if sys.platform == "darwin" else "libtreadle.so"
    code = "import ctypes, sys; ctypes.CDLL(sys.argv[1])"
    command = [sys.executable, "-c", code, BIN.parent / "src/api" / name]
    result = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, check=False)
    assert result.returncode == 0, result.stderr
