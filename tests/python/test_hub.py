"""Downloads from a mock hub into a fresh cache."""

import base64
import contextlib
import fcntl
import json
import os
import random
import select
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
from email.utils import formatdate
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir, try_to_load_from_cache
from mock_hub import COMMIT, MODEL, SIGNED_QUERY, MockHub, etag_of

DRIVER = Path(__file__).resolve().parents[2] / "build/bin/hub_driver"
INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
SMALL = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b"{}",
    "generation_config.json": b"{}",
    "chat_template.jinja": b"",
}
NEEDED = SMALL | {
    INDEX: json.dumps({"weight_map": {"a": FIRST, "b": SECOND, "c": FIRST}}).encode(),
    FIRST: random.Random(1).randbytes(3_000_000),
    SECOND: random.Random(2).randbytes(1000),
}
FILES = NEEDED | {"README.md": b"Hello", "consolidated.safetensors": b"stray"}


class User:
    def __init__(self, home, hub):
        self.home = home
        self.env = {"HOME": str(home), "HF_ENDPOINT": hub.url}
        self.cache = home / ".cache/huggingface/hub"
        self.model = self.cache / "models--acme--tiny"
        self.snapshot = self.model / "snapshots" / COMMIT
        self.blob = self.model / "blobs" / etag_of(FIRST, FILES[FIRST])
        self.partial = self.blob.with_suffix(".incomplete")

    def start(self, model=MODEL, revision="main", mode="all", **env):
        return subprocess.Popen(
            [DRIVER, model, revision, mode],
            env=self.env | {key: str(value) for key, value in env.items()},
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def resolve(self, *args, **kwargs):
        process = self.start(*args, **kwargs)
        output = process.communicate()[0]
        assert process.returncode == 0, output
        return Path(output.splitlines()[-1])

    def error(self, *args, **kwargs):
        process = self.start(*args, **kwargs)
        output = process.communicate()[0]
        assert process.returncode == 1, output
        return output

    def leave_partial(self, content):
        self.partial.parent.mkdir(parents=True)
        self.partial.write_bytes(content)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def ranges(hub):
    return [r.headers.get("Range") for r in hub.storage_requests if r.name == FIRST]


@pytest.fixture
def hub():
    hub = MockHub(FILES)
    hub.cut_name = FIRST
    yield hub
    hub.close()


@pytest.fixture
def user(tmp_path, hub):
    return User(tmp_path, hub)


def test_fetches_only_what_is_needed_and_then_needs_no_network(user, hub):
    assert user.resolve() == user.snapshot
    assert contents(user.snapshot) == NEEDED
    assert all(request.target.endswith(SIGNED_QUERY) for request in hub.storage_requests)
    hub.requests.clear()
    assert user.resolve() == user.resolve(revision=COMMIT) == user.snapshot
    assert hub.requests == []


def test_a_single_weight_file(user, hub):
    hub.files = SMALL | {"model.safetensors": b"weights"}
    assert contents(user.resolve()) == hub.files


def test_config_only_and_then_the_rest(user):
    assert contents(user.resolve(mode="config")) == SMALL
    assert "model.safetensors" in user.error(HF_HUB_OFFLINE=1)
    assert contents(user.resolve()) == NEEDED


def test_a_deleted_blob_is_fetched_again(user):
    user.resolve()
    user.blob.unlink()
    assert contents(user.resolve()) == NEEDED


def test_revisions(user, hub):
    hub.revisions.add("refs/pr/1")
    assert user.resolve(revision="refs/pr/1") == user.snapshot
    assert (user.model / "refs/refs/pr/1").read_text() == COMMIT
    assert "no such revision" in user.error(revision="v2")
    assert "is not a revision" in user.error(revision="../x")


def test_huggingface_hub_reads_the_cache(user):
    user.resolve()
    assert try_to_load_from_cache(MODEL, FIRST, user.cache) == str(user.snapshot / FIRST)
    report = scan_cache_dir(user.cache)
    assert report.warnings == []
    assert [set(repo.refs) for repo in report.repos] == [{"main"}]


def cache_with_huggingface_hub(user, hub, names):
    for name in names:
        hf_hub_download(MODEL, name, cache_dir=user.cache, endpoint=hub.url, token=False)
    hub.requests.clear()
    hub.storage_requests.clear()


def test_a_cache_from_huggingface_hub_gains_the_template_it_lacks(user, hub):
    cache_with_huggingface_hub(user, hub, NEEDED.keys() - {"chat_template.jinja"})
    assert user.resolve(HF_HUB_OFFLINE="true") == user.snapshot
    assert hub.requests == []
    hub.errors = [(503, "")] * 4
    error = user.error()
    assert "chat_template.jinja" in error and "HTTP 503" in error and "HF_HUB_OFFLINE=1" in error
    assert contents(user.resolve()) == NEEDED
    assert hub.storage_requests == []


def test_a_bare_404_for_a_listed_file_fails_and_is_not_cached(user, hub):
    hub.unavailable_names = {"chat_template.jinja"}
    assert "lists chat_template.jinja, but answers HTTP 404" in user.error()
    assert "chat_template.jinja" in user.error(revision=COMMIT, HF_HUB_OFFLINE=1)
    hub.unavailable_names.clear()
    assert contents(user.resolve()) == NEEDED


@pytest.mark.parametrize(("has_listing", "sends_code"), [(True, False), (False, True)])
def test_a_confirmed_absence_is_cached(user, hub, has_listing, sends_code):
    hub.has_listing, hub.sends_not_found_code = has_listing, sends_code
    assert contents(user.resolve()) == NEEDED
    hub.requests.clear()
    assert user.resolve() == user.snapshot
    assert hub.requests == []


def test_a_bare_404_without_a_listing_is_checked_at_each_start(user, hub):
    hub.has_listing, hub.unavailable_names = False, {"chat_template.jinja"}
    assert f"Assuming that {MODEL} has no chat_template.jinja" in user.start().communicate()[0]
    hub.unavailable_names.clear()
    assert contents(user.resolve()) == NEEDED


def test_a_wrong_absence_marker_is_removed(user, hub):
    cache_with_huggingface_hub(user, hub, NEEDED.keys() - {"chat_template.jinja"})
    marker = user.model / ".no_exist" / COMMIT / "chat_template.jinja"
    marker.parent.mkdir(parents=True)
    marker.touch()
    assert contents(user.resolve()) == NEEDED
    assert not marker.exists()


def test_a_listing_that_cannot_be_saved_does_not_stop_the_start(user):
    user.resolve()
    shutil.rmtree(user.model / ".listings")
    (user.model / ".listings").touch()
    assert user.resolve() == user.snapshot


@pytest.mark.parametrize(
    "name",
    ["adapter_config.json", "hf_quant_config.json", "additional_chat_templates/tool_use.jinja"],
)
def test_fetches_each_file_that_changes_the_model(user, hub, name):
    hub.files[name] = b"{ }"
    assert (user.resolve(mode="config") / name).read_bytes() == b"{ }"


def test_a_repository_with_only_an_adapter_is_rejected_by_name(user, hub):
    hub.files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"weights"}
    assert "PEFT adapters are not supported" in user.error()


@pytest.mark.parametrize("index", [FILES[INDEX], b"not JSON"], ids=["stale", "invalid"])
def test_a_whole_weight_file_takes_precedence_over_the_index(user, hub, index):
    hub.files = SMALL | {INDEX: index, "model.safetensors": b"weights"}
    assert contents(user.resolve()) == hub.files
    assert user.resolve(HF_HUB_OFFLINE=1) == user.snapshot


def test_model_safetensors_may_be_one_of_the_shards(user, hub):
    index = json.dumps({"weight_map": {"a": "model.safetensors", "b": SECOND}}).encode()
    hub.files = SMALL | {INDEX: index, "model.safetensors": b"weights", SECOND: FILES[SECOND]}
    assert contents(user.resolve()) == hub.files
    (user.snapshot / SECOND).unlink()
    assert contents(user.resolve()) == hub.files


def test_shards_are_downloaded_in_parallel(user, hub):
    barrier = threading.Barrier(2, timeout=30)  # Each response waits for the other's request.
    hub.before_storage_response = barrier.wait
    assert contents(user.resolve()) == NEEDED
    assert not barrier.broken


@pytest.mark.parametrize("header_size", [100, 300_000])
def test_only_the_header_of_a_shard_is_saved(user, hub, header_size):
    header = header_size.to_bytes(8, "little") + b"h" * header_size
    hub.files = SMALL | {"model.safetensors": header + b"d" * 500_000}
    directory = user.resolve(mode="headers")
    expected = SMALL | {"model.safetensors": header + bytes(500_000), ".headers-only": b""}
    assert contents(directory) == expected
    assert user.resolve(mode="headers", HF_HUB_OFFLINE=1) == directory
    assert contents(user.snapshot) == SMALL
    assert user.resolve() == user.resolve(mode="headers") == user.snapshot


def test_a_cached_listing_says_which_files_do_not_exist(user, hub):
    cache_with_huggingface_hub(user, hub, NEEDED)
    (user.model / "trees").mkdir()
    listing = {"format_version": 1, "files": {name: {"size": 0} for name in FILES}}
    (user.model / f"trees/{COMMIT}.json").write_text(json.dumps(listing))
    assert user.resolve() == user.snapshot
    assert hub.requests == []


@pytest.mark.parametrize(
    ("env", "root"),
    [
        ({"XDG_CACHE_HOME": "~/x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x", "HF_HOME": "~/h"}, "h/hub"),
        ({"HF_HOME": "~/h", "HF_HUB_CACHE": "~/c"}, "c"),
    ],
)
def test_cache_variables(user, env, root):
    assert user.resolve(**env) == user.home / root / user.snapshot.relative_to(user.cache)


def test_the_token_goes_to_the_hub_and_nowhere_else(user, hub):
    user.cache.mkdir(parents=True)
    (user.cache.parent / "token").write_bytes(b"\xef\xbb\xbffrom_file\r\n")
    for env, token in [({}, "from_file"), ({"HF_TOKEN": "mine", "HF_HUB_CACHE": "other"}, "mine")]:
        hub.requests.clear()
        user.resolve(**env)
        assert {r.headers["Authorization"] for r in hub.requests} == {f"Bearer {token}"}
    assert [r.headers.get("Authorization") for r in hub.storage_requests] == [None] * 4


def test_resumes_while_it_makes_progress(user, hub):
    hub.cuts = [100_000] * 5
    assert contents(user.resolve()) == NEEDED
    assert ranges(hub) == [None, *(f"bytes={n}00000-" for n in range(1, 6))]


def test_a_half_file_never_looks_whole_and_the_next_run_resumes_it(user, hub):
    hub.cuts = [1234, 0, 0, 0, 0]
    assert "broke off at byte 1234 of 3000000" in user.error()
    assert not user.blob.exists() and not (user.snapshot / FIRST).is_symlink()
    assert contents(user.resolve()) == NEEDED
    assert ranges(hub)[-1] == "bytes=1234-"
    assert not user.partial.exists()


@pytest.mark.parametrize(
    ("partial", "requested"),
    [(b"wrong", ["bytes=5-", None]), (FILES[FIRST], []), (FILES[FIRST] + b"!", [None])],
    ids=["damaged", "whole", "too long"],
)
def test_what_an_earlier_run_left(user, hub, partial, requested):
    user.leave_partial(partial)
    assert contents(user.resolve()) == NEEDED
    assert ranges(hub) == requested


def test_a_server_that_ignores_ranges(user, hub):
    hub.honours_ranges = False
    user.leave_partial(FILES[FIRST][:500])
    assert contents(user.resolve()) == NEEDED
    assert ranges(hub) == ["bytes=500-"]


@pytest.mark.parametrize("name", [FIRST, "tokenizer.json"])
def test_damaged_content_is_refused(user, hub, name):
    hub.bodies[name] = b"?" + FILES[name][1:]
    assert f"{name} arrived damaged" in user.error()
    assert not (user.snapshot / name).exists()
    hub.bodies.clear()
    assert contents(user.resolve()) == NEEDED


def test_waits_for_the_lock_of_another_download(user, hub):
    lock = user.cache / ".locks" / user.model.name / f"{user.blob.name}.lock"
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        process = user.start()
        assert any("Waiting for another process" in line for line in process.stdout)
        user.blob.write_bytes(FILES[FIRST])
    process.communicate()
    assert contents(user.snapshot) == NEEDED
    assert ranges(hub) == []


def test_the_caller_can_refuse_before_any_weights(user, hub):
    names = " ".join(sorted([*NEEDED, ".headers-only"]))
    assert f"refused 3001000 bytes beside {names}" in user.error(mode="refuse")
    assert contents(user.snapshot).keys() == {*SMALL, INDEX}


def test_too_little_disk(user, hub):
    hub.headers[SECOND] = {"X-Linked-Size": str(10**15)}
    assert "needs 1000.0 TB" in user.error()
    assert hub.storage_requests == []


@pytest.mark.parametrize("shard", ["../out.safetensors", "{home}/out.safetensors", "..", "", "a\0"])
def test_shard_names_stay_in_the_cache(user, hub, shard):
    hub.files[INDEX] = json.dumps({"weight_map": {"a": shard.format(home=user.home)}}).encode()
    assert "a file beside the index" in user.error()
    assert list(user.home.rglob("out*")) == []


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        ({"X-Linked-Etag": '"../../out"'}, "expected a hash"),
        ({"X-Repo-Commit": "../../out"}, "expected a commit hash"),
        ({"X-Linked-Size": "-1"}, "expected the size"),
        ({"Location": "config.json"}, "redirects more than 10 times"),
        ({"Location": "file:///out"}, "http:// or https://"),
    ],
)
def test_bad_descriptions_write_nothing(user, hub, headers, message):
    hub.headers["config.json"] = headers
    assert message in user.error()
    assert list(user.home.iterdir()) == []


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "GatedRepo", "accept its terms"),
        (403, "", "accept its terms"),
        (401, "", "set HF_TOKEN"),
        (404, "RepoNotFound", "no such model"),
        (404, "", "no config.json"),
    ],
)
def test_refusals(user, hub, status, code, message):
    hub.errors = [(status, code)]
    error = user.error()
    assert error.startswith(f"{MODEL}: ") and f"HTTP {status}" in error and message in error


def test_a_busy_hub_is_asked_again(user, hub):
    hub.errors = [(429, ""), (503, "")]
    assert contents(user.resolve()) == NEEDED


@pytest.mark.parametrize("form", ["seconds", "date", "rate limit"])
def test_a_retry_waits_for_the_requested_delay(user, hub, form):
    retry_time = int(time.time()) + 2
    hub.errors = [(429, "")]
    hub.error_headers = {
        "seconds": {"Retry-After": "2"},
        "date": {"Retry-After": formatdate(retry_time, usegmt=True)},
        "rate limit": {"RateLimit": '"resolvers";r=0;t=2'},
    }[form]
    user.resolve(mode="config")
    assert time.time() >= retry_time


def test_a_retry_delay_over_the_limit_fails_at_once(user, hub):
    hub.errors, hub.error_headers = [(503, "")], {"Retry-After": "86400"}
    assert "retry in 86400 s" in user.error()
    assert len(hub.requests) == 1


GPT_OSS_FILES = [
    "eagle3-gpt-oss-20b-BF16.gguf",
    "eagle3-gpt-oss-20b-Q8_0.gguf",
    "gpt-oss-20b-MXFP4.gguf",
]


@pytest.mark.parametrize(
    ("names", "tag", "expected"),
    [
        (GPT_OSS_FILES, "", "gpt-oss-20b-MXFP4.gguf"),
        (GPT_OSS_FILES, "mxfp4", "gpt-oss-20b-MXFP4.gguf"),
        (GPT_OSS_FILES, "Q8_0", None),
        (GPT_OSS_FILES, GPT_OSS_FILES[1], GPT_OSS_FILES[1]),
        (["m-Q8_0.gguf", "m-Q4_K.gguf", "m-Q4_K_M.gguf"], "", "m-Q4_K_M.gguf"),
        (["m-Q8_0.gguf", "m-Q4_K.gguf", "m-F16.gguf"], "", "m-Q4_K.gguf"),
        (["m-Q4_K_S.gguf", "m-Q8_0.gguf", "m-F16.gguf"], "", "m-Q8_0.gguf"),
        (["m-Q6_K.gguf", "m-BF16.gguf", "imatrix.gguf"], "", "m-BF16.gguf"),
        (["mtp-m-Q8_0.gguf", "dflash-m-Q8_0.gguf", "dspark-m-Q8_0.gguf"], "Q8_0", None),
        (["m-MTP-Q8_0.gguf", "mmproj-Q8_0.gguf"], "Q8_0", "m-MTP-Q8_0.gguf"),
        (["m-BF16.gguf"], "F16", None),
        (["m-Q4_0-qat.gguf", "m-F16.gguf"], "Q4_0", "m-Q4_0-qat.gguf"),
    ],
)
def test_a_gguf_file_is_chosen_as_in_llama_cpp(user, hub, names, tag, expected):
    hub.files = {name: name.encode() for name in names}
    directory = user.home / "local"
    directory.mkdir()
    for name in names:
        (directory / name).touch()
    for model in (f"{MODEL}:{tag}", f"{directory}:{tag}"):
        if expected is None:
            assert "it has no GGUF file" in user.error(model)
        else:
            assert user.resolve(model).name == expected
            hub.requests.clear()
            assert user.resolve(model).name == expected
            assert hub.requests == []


def test_an_unreachable_hub(user, hub):
    hub.close()
    assert f"no reply from {hub.url}" in user.error()


@pytest.mark.parametrize("name", ["tokenizer.json", SECOND, INDEX])
def test_a_model_that_lacks_a_file_downloads_no_weights(user, hub, name):
    del hub.files[name]
    assert f"has no {name.removesuffix('.index.json')}" in user.error()
    assert hub.storage_requests == []


def test_folders_never_reach_the_hub(user, hub):
    (user.home / MODEL).mkdir(parents=True)
    (user.home / "file").touch()
    assert user.resolve() == Path(MODEL)
    assert user.resolve("file") == Path("file")
    assert "no such file" in user.error("models/missing.gguf")
    for name in ["./tiny", "tiny", "../tiny", f"{user.home}/tiny", "a/b/c", "other/", "~/tiny", ""]:
        assert f"{name}: there is no such folder" in user.error(name)
    assert hub.requests == []


def test_progress_shows_only_on_a_terminal(user):
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as display, open(terminal, "wb") as stderr:
        subprocess.run([DRIVER, MODEL, "main", "all"], env=user.env, stderr=stderr, check=True)
        shown = display.read(4096).decode()
    assert "\r2 files" in shown and "% of 3.0 MB" in shown
    assert "\x1b" not in user.start(HF_HUB_CACHE="other").communicate()[0]


def test_a_plain_proxy_and_its_exceptions(user, hub):
    proxy = MockHub(FILES)  # It answers for the hub, as a caching proxy would.
    user.env["http_proxy"] = proxy.url.replace("//", "//me:p%40ss@")
    user.resolve(mode="config")
    assert hub.requests == []
    assert proxy.requests[0].target == f"{hub.url}/{MODEL}/resolve/main/config.json"
    assert base64.b64decode(proxy.requests[0].headers["Proxy-Authorization"][6:]) == b"me:p@ss"
    proxy.close()
    assert contents(user.resolve(NO_PROXY="localhost, 127.0.0.1")) == NEEDED


@pytest.fixture
def tls_hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "req -x509 -newkey ed25519 -nodes -subj /CN=hub -addext subjectAltName=IP:127.0.0.1 "
        "-keyout key.pem -out cert.pem"
    )
    openssl = Path(sys.prefix) / "bin/openssl"
    subprocess.run([openssl, *command.split()], cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    hub = MockHub(FILES, context)
    yield hub, folder / "cert.pem"
    hub.close()


def test_certificates_are_checked(tls_hub, hub, tmp_path):
    secure, certificate = tls_hub
    user = User(tmp_path, secure)
    assert "is not trusted" in user.error()
    user.env["SSL_CERT_FILE"] = str(certificate)
    assert "hostname" in user.error(HF_ENDPOINT=secure.url.replace("127.0.0.1", "localhost"))
    assert secure.requests == []
    secure.headers[FIRST] = {"Location": f"{hub.storage}/{FIRST}"}
    assert "not encrypted" in user.error()
    secure.headers.clear()
    secure.cuts, secure.cut_name = [100_000], FIRST
    assert contents(user.resolve()) == NEEDED


def relay_connection(client, port, greetings):
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        greetings.append(client.recv(4096).decode())
        client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        other = {client: server, server: client}
        with contextlib.suppress(ConnectionError):
            while data := (source := select.select(other, [], [])[0][0]).recv(65536):
                other[source].sendall(data)


def tunnel(listener, port, greetings):
    """A proxy that connects every client to one port on loopback."""
    with contextlib.suppress(OSError):
        while True:
            arguments = [listener.accept()[0], port, greetings]
            threading.Thread(target=relay_connection, args=arguments, daemon=True).start()


def test_https_tunnels_through_a_proxy(tls_hub, tmp_path):
    hub, certificate = tls_hub
    port, greetings = hub.servers[0].server_port, []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=tunnel, args=[listener, port, greetings], daemon=True).start()
        proxy = f"http://me:secret@127.0.0.1:{listener.getsockname()[1]}"
        user = User(tmp_path, hub)
        folder = user.resolve(mode="config", HTTPS_PROXY=proxy, SSL_CERT_FILE=certificate)
    assert contents(folder) == SMALL
    assert len(greetings) == len(hub.requests)
    assert greetings[0].startswith(f"CONNECT 127.0.0.1:{port} ")
    assert "Proxy-Authorization: Basic" in greetings[0]
    assert not any("Proxy-Authorization" in request.headers for request in hub.requests)
