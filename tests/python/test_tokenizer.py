"""Token ids and decoded text equal those of `tokenizers`."""

import csv
import functools
import json
import random
import subprocess
from pathlib import Path

import pytest
import vocabularies
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GemmaTokenizer
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX
from vocabularies import added_token, byte_level, split_bytes

DRIVER = Path(__file__).resolve().parents[2] / "build/bin/tokenizer_driver"

WORDS = """
    the The THE HTTPServer camelCase naïve don't I'LL we'Re 'ſ ǅungla İstanbul ß
    0 7 42 123 1234567 3.14 ½ ² Ⅷ ٣٤٥ ４２ _ -- ... ?! // /> {} <0x0A> \\n ▁ ▁▁a Ġ Ċ <| |> < >
    你好，世界 こんにちは 안녕하세요 Привет مرحبا नमस्ते สวัสดี ﷺ ﬁ ㌀ 😀 👩\u200d👩\u200d👧 🇫🇷 ☃️
    e\u0301 \u0323\u0307 \u0307\u0323 \u1112\u1161\u11ab \u1161 \u11a7 \u0301
"""
FRAGMENTS = [
    *WORDS.split(),
    *"\t\n\r\v\f\x00\x1c\x1f\x7f\x85\xa0\xad\u1680\u180e\u2003\u200b\u200d\u2028\u2029",
    *"\u202f\u3000\ufeff\ufffd\ue000\U000e0001\U0010ffff\u212a\u212b\u0958\u0344\u0338",
    *[" "] * 12,
    *["  ", "    ", " " * 17, "\n\n", "\r\n", " \n ", "a" * 40, "=" * 70],
]


def nasty_texts(extra, count):
    rng = random.Random(0)
    pool = FRAGMENTS + extra + [token[:-1] for token in extra]

    def fragment():
        # Blocks in which no character has changed since Unicode 9, the reference's NFC tables.
        low, high = rng.choice([(0x20, 0x7F), (0x80, 0x530), (0x1E00, 0x2070), (0xAC00, 0xD7A4)])
        return rng.choice(pool) if rng.random() < 0.85 else chr(rng.randrange(low, high))

    return pool + ["".join(fragment() for _ in range(rng.randrange(30))) for _ in range(count)]


def drive(path, commands):
    script = "".join(" ".join(map(str, command)) + "\n" for command in commands)
    result = subprocess.run([DRIVER, path], input=script, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def encode(path, texts, add_special=False, plain=False):
    commands = [
        ["encode", int(add_special), "x" + text.hex(), *([0, len(text)] if plain else [])]
        for text in map(str.encode, texts)
    ]
    return [[int(token) for token in line.split()] for line in drive(path, commands)]


def decode(path, sequences, skip_special=False):
    lines = drive(path, [["decode", int(skip_special), *tokens] for tokens in sequences])
    return [bytes.fromhex(line).decode() for line in lines]


@functools.cache
def reference_for(path):
    return Tokenizer.from_file(str(path))


def check_against_reference(path, count):
    reference = reference_for(path)
    added = reference.get_added_tokens_decoder()
    contents = [token.content for token in added.values()]
    texts = nasty_texts(contents[:3] + contents[-8:], count)
    for special in [False, True]:
        wanted = [reference.encode(text, add_special_tokens=special).ids for text in texts]
        for text, got, want in zip(texts, encode(path, texts, special), wanted, strict=True):
            assert got == want, ascii(text)
        for tokens, got in zip(wanted, decode(path, wanted, special), strict=True):
            # The reference's own skipping misses special tokens that the normalizer changes.
            kept = [t for t in tokens if not (special and t in added and added[t].special)]
            assert got == reference.decode(kept, skip_special_tokens=False), tokens


def from_hub(name):
    return Path(hf_hub_download(name, "tokenizer.json"))


REAL = {
    "gpt-oss": vocabularies.gpt_oss_tokenizer,
    "qwen": vocabularies.qwen_tokenizer,
    "smollm2": lambda: from_hub("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "gpt2": lambda: from_hub("openai-community/gpt2"),
}


@pytest.fixture(params=REAL)
def real(request):
    return REAL[request.param]()


def test_real_vocabularies(real):
    check_against_reference(real, 1500)


def test_broken_characters_are_replaced_as_the_reference_does(real):
    reference = reference_for(real)
    size = reference.get_vocab_size()
    rng = random.Random(1)
    # The first ids are single bytes, and the last of these are unused.
    sequences = [
        [rng.randrange(rng.choice([280, 280, size + 50])) for _ in range(12)] for _ in range(3000)
    ]
    assert decode(real, sequences) == reference.decode_batch(sequences, skip_special_tokens=False)


def test_long_runs(real):
    texts = [unit * 20_000 for unit in [" ", "a", "Ab", "7", "\n ", "中", "\u0307\u0323"]]
    assert encode(real, texts) == [reference_for(real).encode(text).ids for text in texts]


def test_words_longer_than_a_merge_window(real):
    rng = random.Random(0)
    alphabets = [
        "ab",
        "etaoin",
        "-=",
        "----------*",
        " \t",
        " " * 50 + "\t",
        "中文字",
        "abcdefghijkl",
    ]
    texts = [
        "".join(rng.choices(alphabet, k=rng.randrange(400, 6000)))
        for alphabet in alphabets
        for _ in range(20)
    ]
    assert encode(real, texts) == [reference_for(real).encode(text).ids for text in texts]


def test_a_merge_can_depend_on_text_many_windows_later(tmp_path):
    # Later pairs have lower ranks, so the parity of the length decides every merge.
    letters = [chr(0x4E00 + i) for i in range(3000)]
    merges = list(zip(letters, letters[1:], strict=False))[::-1]
    vocab = {token: i for i, token in enumerate(letters + [a + b for a, b in merges])}
    reference = Tokenizer(models.BPE(vocab, merges))
    reference.decoder = decoders.Fuse()
    reference.save(str(tmp_path / "tokenizer.json"))
    texts = ["".join(letters[:length]) for length in [513, 1024, 1025, 2999, 3000]]
    assert encode(tmp_path / "tokenizer.json", texts) == [reference.encode(t).ids for t in texts]


def test_a_megabyte_in_one_word_survives_the_round_trip():
    path = vocabularies.gpt_oss_tokenizer()
    texts = [" " * 2**20, "A" * 2**20]
    assert decode(path, encode(path, texts)) == texts


def test_published_o200k_ids():
    with vocabularies.data_file("o200k_base_encodings.csv").open(newline="") as file:
        rows = list(csv.DictReader(file, skipinitialspace=True))
    assert len(rows) > 400
    got = encode(vocabularies.gpt_oss_tokenizer(), [row["input"] for row in rows])
    assert got == [json.loads(row["output"]) for row in rows]


@pytest.mark.parametrize("name", ["gpt-oss", "smollm2", "gpt2"])
def test_plain_text_encodes_as_if_there_were_no_special_tokens(name):
    path = REAL[name]()
    reference = reference_for(path)
    texts = nasty_texts(["<|endoftext|>", "<|start|>", "<|im_end|>"], 300)
    reference.encode_special_tokens = True
    wanted = [reference.encode(text).ids for text in texts]
    reference.encode_special_tokens = False
    assert encode(path, texts, plain=True) == wanted


@functools.cache
def trained_model(of_bytes):
    """A small BPE that knows some of the test's characters, and not others."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = (
        pre_tokenizers.ByteLevel(use_regex=False) if of_bytes else pre_tokenizers.Metaspace()
    )
    trainer = trainers.BpeTrainer(
        vocab_size=1200,
        special_tokens=["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if of_bytes else [],
        show_progress=False,
    )
    tokenizer.train_from_iterator(nasty_texts([], 100)[-100:], trainer)
    return json.loads(tokenizer.to_str())["model"]


def test_merges_may_cross_a_space(tmp_path):
    vocab = {"a": 0, "▁": 1, "a▁": 2, "▁a": 3}
    model = {"type": "BPE", "vocab": vocab, "merges": ["a ▁", "▁ a"]}
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps({"decoder": SENTENCEPIECE["decoder"], "model": model}))
    assert encode(path, ["a▁a"]) == [reference_for(path).encode("a▁a").ids] == [[2, 0]]


def test_gemma(tmp_path):
    """Its pipeline, over a vocabulary with its habits: added runs of white space, and one token
    that runs into a space."""
    model = trained_model(of_bytes=False)
    vocab, merges = dict(model["vocab"]), [tuple(merge) for merge in model["merges"]]
    for left, right in [("<", "/"), ("▁", "</"), (">", "▁</")]:
        vocab.setdefault(left + right, len(vocab))
        merges.insert(0, (left, right))
    gemma = GemmaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)
    gemma.add_tokens([AddedToken(text, normalized=False) for text in ["\n", "\n\n", "▁▁", "<b>"]])
    gemma.add_special_tokens({"extra_special_tokens": ["<|turn>", "<turn|>", '<|"|>']})
    gemma.save_pretrained(tmp_path)
    path = tmp_path / "tokenizer.json"
    check_against_reference(path, 400)
    [crossing] = encode(path, ["> </a>  </a </"])
    assert crossing == reference_for(path).encode("> </a>  </a </", add_special_tokens=False).ids
    assert vocab[">▁</"] in crossing


def sequence(key, *stages):
    return {"type": "Sequence", key: list(stages)}


def replace(old, new):
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def metaspace(scheme, split):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def template(*names):
    pieces = [{"Sequence" if n == "A" else "SpecialToken": {"id": n, "type_id": 0}} for n in names]
    tokens = {
        name: {"id": name, "ids": [1200 + index], "tokens": [name]}
        for index, name in enumerate(["<s>", "</s>"])
    }
    return {"type": "TemplateProcessing", "single": pieces, "pair": [], "special_tokens": tokens}


def added_tokens(normalized=False):
    return [
        added_token(1200, "<s>", special=True, normalized=normalized),
        added_token(1201, "</s>", special=True, normalized=normalized),
        added_token(1202, "<left>", lstrip=True),
        added_token(1203, "<right>", rstrip=True),
        added_token(1204, "zebra", single_word=True),
        added_token(1205, "<s>x", normalized=normalized),
        added_token(1206, "fizz", normalized=True),
    ]


BYTES = {"pre_tokenizer": byte_level(use_regex=True), "decoder": byte_level()}
SENTENCEPIECE = {
    "model": {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"},
    "post_processor": template("<s>", "A"),
    "decoder": sequence(
        "decoders",
        replace("▁", " "),
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ),
}
PREPEND = sequence("normalizers", {"type": "Prepend", "prepend": "▁"}, replace(" ", "▁"))
VARIANTS = {
    "llama3": {
        **BYTES,
        "model": {"ignore_merges": True},
        "pre_tokenizer": split_bytes(vocabularies.LLAMA3_PATTERN),
        "post_processor": sequence("processors", byte_level(), template("<s>", "A", "</s>")),
    },
    "qwen3.5": {**BYTES, "pre_tokenizer": split_bytes(PRETOKENIZE_REGEX)},
    "prefix-space": {**BYTES, "pre_tokenizer": byte_level(True, add_prefix_space=True)},
    "digit-runs": {
        **BYTES,
        "pre_tokenizer": sequence(
            "pretokenizers", {"type": "Digits", "individual_digits": False}, byte_level()
        ),
    },
    **{form: {**BYTES, "normalizer": {"type": form}} for form in ["NFC", "NFD", "NFKC", "NFKD"]},
    **{
        f"{behavior}-{invert}": {**BYTES, "pre_tokenizer": split_bytes(r"\s|=", behavior, invert)}
        for behavior in ["Isolated", "Removed", "MergedWithPrevious", "MergedWithNext"]
        for invert in [False, True]
    },
    "llama2": {**SENTENCEPIECE, "normalizer": PREPEND},
    "llama2-normalized": {
        **SENTENCEPIECE,
        "normalizer": PREPEND,
        "added_tokens": added_tokens(True),
    },
    "mistral": {**SENTENCEPIECE, "pre_tokenizer": metaspace("first", split=False)},
    "metaspace-never": {**SENTENCEPIECE, "pre_tokenizer": metaspace("never", split=True)},
    **{
        f"unknown-{fuse}": {
            "model": {"unk_token": "<unk>", "fuse_unk": fuse},
            "pre_tokenizer": metaspace("always", split=True),
            "decoder": metaspace("always", split=True),
        }
        for fuse in [False, True]
    },
}


@pytest.mark.parametrize("name", VARIANTS)
def test_components(name, tmp_path):
    variant = VARIANTS[name]
    model = trained_model(variant["decoder"] == byte_level()) | variant.get("model", {})
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps({"added_tokens": added_tokens(), **variant, "model": model}))
    check_against_reference(path, 400)
