"""The template language behaves as jinja2 does inside `transformers`.

Each line of jinja_snippets.txt is a template, with \\n and \\r for line breaks. One that begins
with ! must fail.
"""

import random
from pathlib import Path

import pytest
from chat_driver import drive, trusted_text
from transformers.utils.chat_template_utils import _compile_jinja_template

SNIPPETS = Path(__file__).with_name("jinja_snippets.txt").read_text().rstrip("\n").split("\n")
VARIABLES = {
    "n": 3,
    "s": "Héllo wörld 😀",
    "list": [3, 1, 2],
    "d": {"b": [1, None], "a": 1.5},
    "people": [{"name": "Al", "age": 30, "pet": {"kind": "cat"}}, {"name": "Bo", "age": 41}],
    "wide": {f"k{i}": 2**63 + i for i in reversed(range(40))},
}


def reference(source):
    try:
        return _compile_jinja_template(source).render(VARIABLES)
    except Exception:
        return None


def render(sources):
    return drive([{"source": source, "variables": VARIABLES} for source in sources])


@pytest.mark.parametrize("line", range(1, len(SNIPPETS) + 1))
def test_snippet(line):
    snippet = SNIPPETS[line - 1]
    source = snippet.removeprefix("!").replace("\\n", "\n").replace("\\r", "\r")
    expected = reference(source)
    assert (expected is None) == snippet.startswith("!")
    [result] = render([source])
    assert result.get("text") == expected, result


def test_random_white_space_control():
    rng = random.Random(0)

    def gap():
        return "".join(rng.choices([" ", "\t", "\n", "\r\n", "\xa0", "x"], k=rng.randrange(4)))

    def tag(opener, inside, closer):
        before, after = rng.choices(["", "", "-", "+"], k=2)
        return f"{gap()}{opener}{before} {inside} {after}{closer}{gap()}"

    def piece():
        opener, closer = rng.choice([("if 1", "endif"), ("raw", "endraw")])
        block = tag("{%", opener, "%}").replace("raw +", "raw ") + tag("{%", closer, "%}")
        return rng.choice([block, tag("{#", "c", "#}"), tag("{{", "1", "}}")])

    sources = [piece() + piece() + piece() for _ in range(1000)]
    for source, result in zip(sources, render(sources), strict=True):
        assert result.get("text") == reference(source), source


def test_random_expressions():
    rng = random.Random(0)
    # No literals: jinja2 folds constants by laxer rules than it runs.
    atoms = [
        "n",
        "d.a",
        "d.b[0]",
        "d.b[1]",
        "missing",
        "s",
        "s[2]",
        "s[:0]",
        "list",
        "list[:0]",
        "d",
        "people",
        "(n,)",
        "(n>0)",
    ]
    infixes = ["+", "-", "*", "/", "//", "~", "==", "!=", "<", ">=", "in", "and", "or"] + [
        "not in",
        "if n else",
    ]
    suffixes = "|length |string |list |trim |first |int |tojson |default(1) |join [0] [1:] .a"

    def expression(depth):
        if depth == 0:
            return rng.choice(atoms)
        a, b = expression(depth - 1), expression(rng.randrange(depth))
        suffixed = f"({a}){rng.choice(suffixes.split())}"
        return rng.choice([f"{a} {rng.choice(infixes)} {b}", suffixed, f"(not {a})"])

    sources = [f"{{{{ {expression(rng.randrange(1, 4))} }}}}" for _ in range(3000)]
    rendered = 0
    for source, result in zip(sources, render(sources), strict=True):
        assert result.get("text") == reference(source), source
        rendered += "text" in result
    assert rendered > 1000


def test_damaged_templates_render_or_name_a_line():
    rng = random.Random(0)
    sources = []
    for snippet in SNIPPETS * 30:
        begin, other = rng.choices(range(len(snippet)), k=2)
        patch = snippet[other : other + rng.randrange(4)]
        sources.append(snippet[:begin] + patch + snippet[begin + rng.choice([0, 1, 5, 999]) :])
    for source, result in zip(sources, render(sources), strict=True):
        assert "text" in result or "line " in result["error"], source


@pytest.mark.parametrize(
    ("expression", "trusted"),
    [
        ("'<' + s ~ '>'", "<\0>"),
        ("('ab' + s + 'cd')[1:-1]", "b\0c"),
        ("('ab' + s)[::-1]", "\0ba"),
        ("(' a' + s + ' ')|trim|upper", "A\0"),
        ("('a' + s + 'b').split()|join('+')", "a\0+\0+\0b"),
        ("s.replace('wörld', '<x>')", "\0<x>\0"),
        ("'a-b'|replace('-', s)", "a\0b"),
        ("('a' + s) * 2", "a\0a\0"),
        ("{'k': s, s: 1}|tojson(ensure_ascii=true)", '{"k": "\0", "\0": 1}'),
        ("[s, 'x']", "['\0', 'x']"),
        ("d|list|join(',')", "\0,\0"),
        ("'<%s>' % s", "<\0>"),
        ("'<{}>'.format(s)|e", "&lt;\0&gt;"),
        ("strftime_now(s)", "\0"),
        ("('a\n' + s)|indent(1)", "a\n \0"),
    ],
)
def test_origin_follows_every_byte(expression, trusted):
    source = f"{{% macro m() %}}{{{{ {expression} }}}}{{% endmacro %}}{{{{ m() }}}}"
    assert trusted_text(render([source])[0]) == trusted
