"""Calls the chat template and the reply parser through the test program of the same name."""

import json
import subprocess
from pathlib import Path
from typing import Any

DRIVER = Path(__file__).resolve().parents[2] / "build/bin/chat_driver"


def drive(requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
    script = "".join(json.dumps(request, default=str) + "\n" for request in requests)
    result = subprocess.run([DRIVER], input=script.encode(), capture_output=True, check=True)
    return [json.loads(line) for line in result.stdout.splitlines()]


def trusted_text(result: dict[str, Any]) -> str:
    """The rendered text, with a NUL in place of each range that came from the request."""
    text = bytearray(result["text"].encode())
    for begin, end in reversed(result["plain"]):
        text[begin:end] = b"\0"
    return text.decode()
