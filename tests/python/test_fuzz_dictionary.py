"""The fuzzers' dictionary has every marker in the sources, and every supported control token."""

import json
import re
from pathlib import Path

import vocabularies
from requirements import get_data_path

ROOT = Path(__file__).resolve().parents[2]
DICTIONARY = ROOT / "tests/server/fuzz/markers.dict"
MARKER = re.compile(
    r'<\|"\|>|<[|｜/]?[A-Za-z][\w▁]*[|｜]?>|<(?:function|parameter)=|\[/?[A-Z][A-Z_]{2,}\]'
)
CPP_LEXEME = re.compile(r"""//.*|R"\(([\s\S]*?)\)"|"((?:\\.|[^"\\\n])*)"|'(?:\\.|[^'\\])'""")


def read_dictionary():
    """The entries, decoded by libFuzzer's rules."""
    entries = set()
    for line in DICTIONARY.read_text(encoding="ascii").splitlines():
        if line and not line.startswith("#"):
            assert re.fullmatch(r'"(\\x[0-9a-f]{2}|\\[\\"]|[^"\\])+"', line), line
            entries.add(line[1:-1].encode().decode("unicode_escape").encode("latin-1"))
    return entries


def find_missing(markers):
    """A marker is required as it is, and as it appears in a JSON string."""
    forms = {
        form.encode()
        for marker in markers
        for form in (marker, json.dumps(marker, ensure_ascii=False)[1:-1])
    }
    return sorted(forms - read_dictionary())


def test_has_every_marker_in_the_sources():
    directories = ["src/text", "src/engine", "src/families/gguf", "tests/server/fuzz"]
    paths = [ROOT / "tests/server/text_model.h"]
    for directory in directories:
        paths += [path for path in (ROOT / directory).rglob("*") if path.suffix in (".cpp", ".h")]
    markers = {
        marker
        for path in paths
        for raw, escaped in CPP_LEXEME.findall(path.read_text())
        for marker in MARKER.findall(raw or escaped.replace('\\"', '"'))
    }
    assert {"<|channel|>", '<|"|>', "[ARGS]", "<function=", "</parameter>"} <= markers
    assert find_missing(markers) == []


def test_has_every_marker_in_the_chat_templates():
    paths = get_data_path("chat-templates").iterdir()
    markers = {marker for path in paths for marker in MARKER.findall(path.read_text())}
    assert "<｜User｜>" in markers
    assert find_missing(markers) == []


def test_has_the_added_tokens_of_gpt_oss_and_qwen():
    qwen = f"{vocabularies.QWEN_SPECIAL_TOKENS} {vocabularies.QWEN_ORDINARY_TOKENS}".split()
    assert find_missing([*vocabularies.GPT_OSS_TOKENS.values(), *qwen]) == []
