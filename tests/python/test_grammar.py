"""Constraints, against the JSON Schema test suite, `jsonschema`, `re` and brute force."""

import datetime
import ipaddress
import itertools
import json
import os
import random
import re
import subprocess
import uuid
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from requirements import get_data_path

BIN = Path(os.environ.get("TREADLE_BIN", Path(__file__).resolve().parents[2] / "build" / "bin"))


@pytest.fixture(scope="module")
def ask():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([BIN / "grammar_driver"], encoding="utf-8", **pipes) as driver:

        def ask(kind, source, texts=(), samples=50):
            question = {"kind": kind, "source": source, "texts": list(texts), "samples": samples}
            print(json.dumps(question), file=driver.stdin, flush=True)
            return json.loads(driver.stdout.readline())

        yield ask


def check(ask, schema, values=()):
    """All that the grammar generates or accepts is valid. Gives its answer."""
    texts = [json.dumps(value, ensure_ascii=False) for value in values]
    answer = ask("schema", json.dumps(schema), texts)
    if "error" not in answer:
        assert answer["samples"], schema
        accepted = [text for text, ok in zip(texts, answer["accepted"], strict=True) if ok]
        validator = Draft202012Validator(schema)
        for text in answer["samples"] + accepted:
            assert validator.is_valid(json.loads(text)), (schema, text)
    return answer


def check_exactly(ask, schema, values):
    validator = Draft202012Validator(schema)
    expected = [validator.is_valid(value) for value in values]
    answer = check(ask, schema, values)
    if "no text satisfies" in answer.get("error", ""):
        assert not any(expected), schema
    else:
        assert answer.get("accepted") == expected, (schema, answer.get("error"))


def test_the_suite_is_enforced_or_refused(ask):
    files = sorted(get_data_path("json-schema").glob("*.json"))
    groups = [group for file in files for group in json.loads(file.read_text())]
    enforced = valid = accepted = 0
    for group in groups:
        answer = check(ask, group["schema"], [case["data"] for case in group["tests"]])
        if "error" in answer:
            print(f"refused: {group['description']}: {answer['error']}")
            continue
        enforced += 1
        for case, ok in zip(group["tests"], answer["accepted"], strict=True):
            assert case["valid"] or not ok, (group["description"], case["description"])
            valid += case["valid"]
            accepted += ok
    print(f"{enforced} of {len(groups)} schemas; {accepted} of their {valid} valid instances")
    assert enforced >= 0.75 * len(groups)
    assert accepted >= 0.7 * valid


def test_number_ranges_are_exact(ask):
    rng = random.Random(1)
    marks = [0, 1, 9, 10, 99, 0.5, 0.001, 1.25, 19.99, 1000, 123456.789, 2**31 - 1, 2**52]
    marks += [-mark for mark in marks[1:]]
    values = [round(mark + step, 4) for mark in marks for step in (-1, -0.0005, 0, 0.0005, 1)]
    for _ in range(100):
        low, high = sorted(rng.choices(marks, k=2))
        schema = {"type": rng.choice(["integer", "number"])}
        schema[rng.choice(["minimum", "exclusiveMinimum", "x-none"])] = low
        schema[rng.choice(["maximum", "exclusiveMaximum", "x-none"])] = high
        check_exactly(ask, schema, [int(value) if value % 1 == 0 else value for value in values])


@pytest.mark.parametrize(
    ("least", "most"), [(0, 0), (2, 5), (0, 21), (20, 22), (37, 37), (3, 100), (70, None), (5, 2)]
)
def test_lengths_are_exact(ask, least, most):
    def bounds(noun):
        return {f"min{noun}": least} | ({} if most is None else {f"max{noun}": most})

    texts = [('a"é\n日\\' * 20)[:length] for length in range(103)]
    check_exactly(ask, {"type": "string", **bounds("Length")}, texts)
    words = ["x" + "a" * length for length in range(103)]
    check_exactly(ask, {"type": "string", "pattern": "^x[a-z]+$", **bounds("Length")}, words)
    array = {"type": "array", "prefixItems": [{"const": 0}] * 3, "items": {"type": "integer"}}
    check_exactly(ask, array | bounds("Items"), [[0] * length for length in range(103)])


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    def names():
        return rng.sample(["a", "ab", 'b"', "é", ""], rng.randint(0, 3))

    makers = {
        "type": lambda: rng.sample(["null", "integer", "number", "string", "array", "object"], 3),
        "enum": lambda: rng.sample([None, True, 1, 2.5, "a", "abc", [], {"a": 1}], 4),
        "minimum": lambda: rng.choice([-1, 2, 2.5]),
        "exclusiveMaximum": lambda: rng.choice([0, 2.5, 70]),
        "minLength": lambda: rng.choice([1, 3, 25]),
        "maxLength": lambda: rng.choice([2, 30]),
        "minItems": lambda: rng.randint(0, 3),
        "maxItems": lambda: rng.randint(0, 3),
        "required": names,
    }
    if depth > 0:
        makers |= {
            "items": lambda: rng.choice([inner(), {"$ref": "#"}]),
            "prefixItems": lambda: [inner(), inner()],
            "properties": lambda: {name: inner() for name in names()},
            "additionalProperties": inner,
            "anyOf": lambda: [inner(), inner()],
            "oneOf": lambda: [inner(), inner()],
            "allOf": lambda: [inner(), inner()],
        }
    if rng.random() < 0.1:
        return rng.random() < 0.5
    return {keyword: makers[keyword]() for keyword in rng.sample(sorted(makers), rng.randint(1, 4))}


def test_random_schemas_generate_only_valid_values(ask):
    rng = random.Random(1)
    answers = [check(ask, random_schema(rng, 2)) for _ in range(300)]
    assert sum("error" not in answer for answer in answers) > 150


@pytest.mark.parametrize("kind", ["xml", "braces"])
def test_calls_that_are_not_in_json_are_read_back_as_valid_arguments(ask, kind):
    rng = random.Random(1)
    optional = {"anyOf": [{"type": "string", "maxLength": 30}, {"type": "null"}]}
    known = [optional, {"type": ["string", "array"]}, {"enum": ["1", 2, "true", {"a b": ["c"]}]}]
    sampled = 0
    for value in known + [random_schema(rng, 2) for _ in range(120)]:
        schema = {"$defs": {"a": value}, "properties": {"a": {"$ref": "#/$defs/a"}}}
        schema |= {"required": ["a"], "additionalProperties": rng.choice([False, optional])}
        answer = ask(kind, json.dumps(schema), samples=20)
        assert value not in known or answer["samples"]
        for text in answer.get("samples", []):
            assert Draft202012Validator(schema).is_valid(json.loads(text)), (schema, text)
            sampled += 1
    assert sampled > 1000


def test_what_generators_write(ask):
    def pet(kind):
        fields = {"kind": {"const": kind}, "title": {"type": ["string", "null"]}}
        return {"type": "object", "properties": fields, "required": ["kind"]}

    schema = {
        "$defs": {"Cat": pet("cat"), "Dog": pet("dog")},
        "type": "object",
        "properties": {
            "pet": {"oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}], "title": "Pet"},
            "friends": {"type": "array", "items": {"$ref": "#"}, "uniqueItems": False},
        },
        "additionalProperties": {"type": "integer"},
    }
    values = [{}, {"pet": {"kind": "dog", "title": None}, "friends": [{"pets": 1, "pe": 2}]}]
    values += [{"pet": 1}, {"pet": {"kind": "cow"}}, {"friends": [{"age": "old"}]}]
    check_exactly(ask, schema, values)


@pytest.mark.parametrize(
    ("name", "parse", "example"),
    [
        ("date", datetime.date.fromisoformat, "2024-02-29"),
        ("time", datetime.time.fromisoformat, "23:59:00.25+05:30"),
        ("date-time", datetime.datetime.fromisoformat, "1999-12-31T00:00:00Z"),
        ("duration", re.compile(r"P(\d+[YMDW])*(T(\d+[HMS])+)?").fullmatch, "P1Y2MT3H"),
        ("email", re.compile(r"[^@\s]+@[^@\s]+").fullmatch, "a.b+c@example.org"),
        ("hostname", re.compile(r"[-.a-zA-Z\d]+").fullmatch, "a-b.example.org"),
        ("ipv4", ipaddress.IPv4Address, "192.0.2.255"),
        ("ipv6", ipaddress.IPv6Address, "2001:db8::1"),
        ("uri", re.compile(r"[^:]+://\S+").fullmatch, "https://example.org/a%20b?c=d#e"),
        ("uuid", uuid.UUID, "123e4567-e89b-12d3-a456-426614174000"),
    ],
)
def test_formats(ask, name, parse, example):
    answer = check(ask, {"type": "string", "format": name}, [example, "! " + example])
    assert answer["accepted"] == [True, False]
    assert all(parse(json.loads(text)) is not None for text in answer["samples"])


def random_regex(rng, depth):
    def piece():
        atoms = ["a", "b", "é", r"\.", "[ab]", "[^a]", r"[\d.-]", r"\w"]
        if depth > 0 and rng.random() < 0.3:
            return f"(?:{random_regex(rng, depth - 1)}){rng.choice(['', '?', '{2}'])}"
        return rng.choice(atoms) + rng.choice(["", "", "*", "+?", "?", "{2}", "{1,3}", "{0,25}"])

    branches = rng.randint(1, 2)
    return "|".join("".join(piece() for _ in range(rng.randint(0, 3))) for _ in range(branches))


def test_regular_expressions_match_as_python_does(ask):
    rng = random.Random(1)
    for _ in range(150):
        regex = random_regex(rng, 2)
        texts = ["".join(rng.choices("aab.é1", k=rng.randint(0, 5))) for _ in range(40)]
        texts += ["b" * length for length in range(24, 29)]
        answer = ask("regex", regex, texts)
        pattern = re.compile(regex, re.ASCII)
        assert answer["accepted"] == [bool(pattern.fullmatch(text)) for text in texts], regex
        assert all(pattern.fullmatch(text) for text in answer["samples"]), regex


def short_texts(rules, longest):
    """What each rule derives, up to a length. A rule is a list of lists of (symbol, repeat)."""

    def join(heads, tails):
        return {head + tail for head in heads for tail in tails if len(head + tail) <= longest}

    texts = {name: set() for name in rules} | {'"a"': {"a"}, '"ab"': {"ab"}, "[ab]": {"a", "b"}}
    while True:
        before = sum(map(len, texts.values()))
        for name, alternatives in rules.items():
            for sequence in alternatives:
                found = {""}
                for symbol, repeat in sequence:
                    for _ in range(longest if repeat == "*" else 1):
                        found = join(found, texts[symbol]) | (found if repeat else set())
                texts[name] |= found
        if sum(map(len, texts.values())) == before:
            return texts


def test_random_grammars_accept_what_they_derive(ask):
    rng = random.Random(1)
    names = ["root", "x", "y"]
    symbols = [*names, '"a"', '"ab"', "[ab]"]
    texts = ["".join(text) for size in range(6) for text in itertools.product("ab", repeat=size)]

    def sequence():
        size = rng.randint(0, 3)
        return [(rng.choice(symbols), rng.choice(["", "", "", "?", "*"])) for _ in range(size)]

    for _ in range(200):
        rules = {name: [sequence() for _ in range(rng.randint(1, 2))] for name in names}
        source = "\n".join(
            f"{name} ::= " + " | ".join(" ".join(map("".join, part)) for part in parts)
            for name, parts in rules.items()
        )
        derived = short_texts(rules, 5)["root"]
        answer = ask("gbnf", source, texts, samples=0)
        accepted = answer.get("accepted", [False] * len(texts))
        assert accepted == [text in derived for text in texts], source
