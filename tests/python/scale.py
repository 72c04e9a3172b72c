"""`./run scale`: two replicas under Ray and behind the gateway, of which one is killed under load.

It runs in a network namespace that has only loopback.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from huggingface_hub import snapshot_download
from treadle_program import REAL_MODEL, ROOT, Server, eventually

TOPICS = ["apples", "bridges", "comets", "drums", "engines", "forests", "glaciers", "harbours"]


@pytest.fixture(scope="module")
def model():
    return snapshot_download(REAL_MODEL, allow_patterns=["config.json"], local_files_only=True)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # Without a description of the cluster, Ray asks the clouds' metadata services where it runs.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Loopback only, on Linux too.
        patch.setenv("PYTHONPATH", f"{ROOT}/build/python:{ROOT}/examples/ray")
        patch.syspath_prepend(ROOT / "examples/ray")
        import ray

        context = ray.init(address="local", num_cpus=4, include_dashboard=False)
        patch.setenv("RAY_ADDRESS", context.address_info["gcs_address"])
        yield ray
        ray.shutdown()


def connect(port):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)


def ask(client, number):
    """The cached and total tokens of a prompt that begins with one of a few long texts."""
    topic = TOPICS[number % len(TOPICS)]
    *_, last = client.completions.create(
        model="m",
        prompt=f"{topic} are good. " * 40 + f"Fact {number}:",
        max_tokens=4,
        stream=True,
        stream_options={"include_usage": True},
    )
    return last.usage.prompt_tokens_details.cached_tokens, last.usage.prompt_tokens


def hit_rate(client, numbers):
    with ThreadPoolExecutor(4) as pool:
        cached, total = zip(*pool.map(lambda number: ask(client, number), numbers), strict=True)
    return sum(cached) / sum(total)


def answers(client, number=0):
    try:
        return bool(ask(client, number))
    except Exception:
        return False


def survive(name, client, kill):
    hit_rate(client, range(8))
    # A second visit to each text hits only if it goes where the first went.
    before = hit_rate(client, range(15, 7, -1))
    outcomes, stop = [], threading.Event()

    def load(number):
        while not stop.is_set():
            outcomes.append(answers(client, number))

    with ThreadPoolExecutor(8) as pool:
        pool.map(load, range(8))
        try:
            eventually(lambda: len(outcomes) >= 16)
            kill()
            eventually(lambda: len(outcomes) >= 48)
        finally:
            stop.set()
    after = hit_rate(client, range(16, 48))  # Raises if any is not answered.
    lost = f"{outcomes.count(False)} of {len(outcomes)} lost"
    print(f"\n{name}: hit rate {before:.1%} before the kill and {after:.1%} after; {lost}")
    assert before > 0.8


def test_gateway(model):
    flags = ["--served-model-name", "m", "--threads", 1]
    with Server(model, *flags) as kept:
        killed = Server(model, *flags)
        command = [Path(sys.executable).with_name("vllm-router"), "--policy", "cache_aware"]
        command += ["--worker-urls", kept.url, killed.url, "--host", "127.0.0.1", "--port", "30000"]
        gateway = subprocess.Popen([*command, "--log-level", "error"])
        try:
            client = connect(30000)
            eventually(lambda: answers(client) or gateway.poll() is not None)
            survive("gateway", client, killed.process.kill)
        finally:
            gateway.kill()
            killed.process.kill()


def test_ray_serve(cluster, model):
    import serve_app
    from ray import serve

    options = json.dumps({"served_model_name": "m", "threads": 1, "max_num_seqs": 2})
    serve.run(serve_app.build({"model": model, "replicas": 2, "gpus": 0, "options": options}))
    client = connect(8000)
    with pytest.raises(openai.BadRequestError, match="top_p"):
        client.completions.create(model="m", prompt="a", top_p=2)
    # Unless they are cancelled, these fill every place for many minutes.
    for _ in range(5):
        endless = {"max_tokens": 8000, "extra_body": {"ignore_eos": True}}
        with client.completions.create(model="m", prompt="a", stream=True, **endless) as stream:
            next(stream)
    assert client.completions.create(model="m", prompt="a", max_tokens=1).choices

    actors = cluster._private.state.actors().values()
    pids = [actor["Pid"] for actor in actors if actor["ActorClassName"].endswith(":Replica")]
    assert len(pids) == 2
    survive("Ray Serve", client, lambda: os.kill(pids[0], signal.SIGKILL))
    serve.shutdown()


def test_ray_data(cluster, model, tmp_path):
    capitals = {"France": "Paris", "Italy": "Rome"}
    rows = [
        {"prompt": f"What is the capital of {land}?", "city": city}
        for land, city in capitals.items()
    ]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = [
        sys.executable,
        ROOT / "examples/ray/data_batch.py",
        model,
        tmp_path / "in.jsonl",
        tmp_path / "out",
    ]
    replicas = str(int(cluster.cluster_resources()["CPU"]))  # They must not starve the reader.
    command += ["--replicas", replicas, "--gpus", "0", "--max-tokens", "12"]
    subprocess.run(command, cwd=tmp_path, check=True)
    lines = [line for file in tmp_path.glob("out/*") for line in file.read_text().splitlines()]
    assert [row["city"] in row["answer"] for row in map(json.loads, lines)] == [True, True]
