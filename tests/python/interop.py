"""`./run interop`: the server under two large outside programs, lm-eval and Chromium."""

import json
import re
import shutil

import datasets
import lm_eval
import pytest
from playwright.sync_api import expect, sync_playwright
from reply_formats import FORMATS
from treadle_program import REAL_MODEL, Scripted, Server, eventually

QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "Oslo"], 0),
    ("Bees make", ["milk", "honey", "paper clips"], 1),
    ("The opposite of hot is", ["warm", "tall", "cold"], 2),
    ("Seven times eight is", ["54", "56", "58"], 1),
    ("The largest planet is", ["Jupiter", "Mars", "the Moon"], 0),
    ("Water freezes at", ["ten degrees", "zero degrees Celsius", "noon"], 1),
    ("A spider's legs number", ["six", "four", "eight"], 2),
    ("The author of Hamlet is", ["Charles Dickens", "William Shakespeare", "Homer"], 1),
    ("The capital of Australia is", ["Sydney", "Canberra", "Perth"], 1),
    ("In German, a dog is a", ["Hund", "Katze", "Vögelchen"], 0),
]
HTML = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>"


def test_lm_eval_scores_as_it_does_through_transformers():
    rows = [dict(zip(["question", "choices", "answer"], row, strict=True)) for row in QUESTIONS]
    task = {
        "task": "facts",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }

    def evaluate(kind, **arguments):
        result = lm_eval.simple_evaluate(kind, arguments, [dict(task)], batch_size=4, device="cpu")
        samples = result["samples"]["facts"]
        scores = [(sample["acc"], sample["acc_norm"]) for sample in samples]
        return scores, [float(score) for sample in samples for score, _ in sample["filtered_resps"]]

    scores, reference = evaluate("hf", pretrained=REAL_MODEL, dtype="float32")
    _, in_bf16 = evaluate("hf", pretrained=REAL_MODEL, dtype="bfloat16")
    with Server(REAL_MODEL) as server:
        url = f"{server.url}/v1/completions"
        our_scores, ours = evaluate("local-completions", model=REAL_MODEL, base_url=url)

    def error(likelihoods):
        return sum(abs(a - b) for a, b in zip(likelihoods, reference, strict=True)) / len(reference)

    print(f"right: {sum(acc for acc, _ in scores)}; error {error(ours)}, BF16's {error(in_bf16)}")
    assert our_scores == scores
    assert error(ours) <= 1.25 * error(in_bf16)


@pytest.fixture
def page():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    return json.loads(sent.value.post_data)


def test_the_page_chats_and_charts(page, tmp_path):
    tokenizer = FORMATS["qwen"].write(tmp_path)
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    with Scripted(tmp_path, "--api-key", "secret") as server:
        server.key = "secret"
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("secret")
        page.get_by_label("Temperature").fill("0.25")
        expect(page.locator("#model")).to_have_text("m")

        reply = f"<think>{HTML}</think>**{HTML}**\n```html\n{HTML}\n```\n<|im_end|>"
        server.play(tokenizer.encode(reply).ids)
        assert send(page, HTML)["temperature"] == 0.25
        expect(page.locator("article footer")).to_contain_text("tokens/s")
        expect(page.locator("details div")).to_be_hidden()
        page.get_by_text("Reasoning", exact=True).first.click()
        for place in [".user", "details div", "article b", "article pre"]:
            expect(page.locator(place)).to_have_text(HTML)
            expect(page.locator(place)).to_be_visible()
        assert (page.locator("#log img, #log script").count(), page.title()) == (0, "Treadle")

        server.play([ord("z")], step_ms=20)
        assert [m["role"] for m in send(page, "Go on")["messages"]] == ["user", "assistant", "user"]
        expect(page.locator("article").last).to_contain_text("zzzzz")
        expect(page.locator("#queue output")).to_have_text("0 waiting, 1 running")
        for chart in ("#speed", "#cache"):
            expect(page.locator(f"{chart} output")).to_contain_text(re.compile("[1-9]"))
        page.get_by_role("button", name="Stop").click()
        eventually(server.is_idle)

        page.get_by_label("Top-p").fill("7")
        send(page, "Again")
        expect(page.get_by_role("alert")).to_contain_text("top_p")
        expect(page.get_by_label("Message", exact=True)).to_have_value("Again")
        assert all(url.startswith(server.url) for url in urls)


def test_a_page_of_another_origin_cannot_generate(page, tmp_path):
    with Scripted(tmp_path / "one") as server, Scripted(tmp_path / "other") as other:
        page.goto(f"{other.url}/health")
        options = {"method": "POST", "mode": "no-cors", "body": json.dumps({"prompt": "a"})}
        for target in (server, other):
            request = [f"{target.url}/v1/completions", options]
            page.evaluate("async (request) => { await fetch(...request) }", request)
        assert [each.metrics()["prompt_tokens_total"] for each in (server, other)] == [0, 1]
