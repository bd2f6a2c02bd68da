"""`ingot pull` against a mock hub, huggingface_hub and the real hub."""

import hashlib
import json
import os
import random
import resource
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from mock_hub import Hub, Server, blob_name, tree_entry
from support import INGOT, SMOLLM2, ingot, run, tool

REPO = "acme/tiny"
WEIGHTS = random.Random(1).randbytes(300_000)
SMALL = {"config.json": b'{"model_type": "llama"}', "tokenizer.json": b"{}", "chat_template.jinja": b""}
MODEL = {**SMALL, "model.safetensors": WEIGHTS}
BLOB = blob_name("model.safetensors", WEIGHTS)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock hub that has REPO, and an environment that knows no other hub, token, proxy or cache."""
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_", "XDG_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    with Hub() as server:
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("HF_ENDPOINT", server.url + "/")
        server.commit = server.publish(REPO, MODEL)
        server.cache = tmp_path / ".cache/huggingface/hub"
        server.folder = server.cache / "models--acme--tiny"
        yield server


@pytest.fixture
def dead_url():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def pull(*args, **options):
    return Path(ingot("pull", *args, **options).stdout.strip())


def refusal(*args, status=1, **options):
    """The one error of a pull that must fail."""
    result = ingot("pull", *args, status=status, **options)
    errors = [line for line in result.stderr.splitlines() if line.startswith("ingot: ")]
    assert len(errors) == 1 and not result.stdout
    return errors[0]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def named(*names):
    return {name: name.encode() for name in names}


def start_pull():
    return subprocess.Popen([INGOT, "pull", REPO], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def stall(release):
    """Sends a third of the weights, and the rest after `release` is set."""

    def answer(client):
        client.reply(200, WEIGHTS, cut=100_000)
        release.wait(60)
        client.wfile.write(WEIGHTS[100_000:])

    return answer


def test_layout_and_second_pull(hub):
    result = json.loads(ingot("pull", f"{REPO}:Q8_0", "--json").stdout)
    snapshot = hub.folder / "snapshots" / hub.commit
    assert result == dict(kind="folder", path=str(snapshot), repo=REPO, commit=hub.commit, quant="q8_0")
    assert contents(snapshot) == MODEL
    assert os.readlink(snapshot / "model.safetensors") == f"../../blobs/{BLOB}"
    assert (hub.folder / "refs/main").read_text() == hub.commit
    assert all(hub.commit in request.path for request in hub.asked("/resolve/"))

    hub.requests.clear()
    assert pull(REPO) == pull(f"hf://{REPO}@{hub.commit}") == snapshot
    assert [request.path for request in hub.requests] == [f"/api/models/{REPO}/revision/main"]


def test_only_the_needed_files_come_from_every_page(hub):
    shards = named("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
    index = {"weight_map": {f"tensor{i}": name for i, name in enumerate([*shards] * 2)}}
    small = {**SMALL, **named("generation_config.json", "modules.json", "1_Pooling/config.json")}
    small |= named("additional_chat_templates/tool use #1.jinja", "tokenizer.model")
    large = {**shards, "model.safetensors.index.json": json.dumps(index).encode()}
    extra = named("consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx", "onnx/config.json")
    hub.publish(REPO, {**extra, **named("README.md", "vocab.json", "x-q4_k_m.gguf"), **small, **large})
    assert contents(pull(REPO, "--no-weights")) == small
    assert contents(pull(REPO)) == {**small, **large}


def test_adapters_folders_and_revisions(hub):
    adapter = named("adapter_config.json", "adapter_model.safetensors", "vocab.json", "merges.txt")
    commit = hub.publish(REPO, {**MODEL, **{f"lora/{k}": v for k, v in adapter.items()}}, "refs/pr/1")
    assert contents(pull(f"hf://{REPO}@refs%2Fpr%2F1/lora/")) == adapter
    assert (hub.folder / "refs/refs/pr/1").read_text() == commit
    assert not hub.store.asked(BLOB)


def test_a_moved_branch_reuses_blobs_and_a_failed_update_keeps_the_old_commit(hub):
    old = pull(REPO)
    commit = hub.publish(REPO, {**MODEL, "config.json": b"{ }"})
    hub.faults["config.json"] = [lambda client: client.reply(403)]
    assert "HTTP 403" in refusal(REPO)
    assert pull(REPO, env={"HF_HUB_OFFLINE": "1"}) == old
    assert pull(REPO).name == commit and len(hub.store.requests) == 1


GGUFS = named(
    *("mmproj-tiny-F16.gguf", "tiny-BF16.gguf", "tiny.f16.gguf", "tiny-Q4_0_8_8.gguf", "tiny-Q4_0.gguf"),
    *("tiny-Q4_K_M.gguf", "Q8_0/tiny-Q8_0-00002-of-00002.gguf", "Q8_0/tiny-Q8_0-00001-of-00002.gguf"),
    *("tiny-Q6_K-00001-of-00002.gguf", "a-Q2_K.gguf", "b-Q2_K.gguf", "config.json"),
    *("tiny-Q4_K_M-00001-of-00002.gguf", "tiny-Q4_K_M-00002-of-00002.gguf"),
)
PARTS = ["Q8_0/tiny-Q8_0-00001-of-00002.gguf", "Q8_0/tiny-Q8_0-00002-of-00002.gguf"]


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (REPO, ["tiny-Q4_K_M.gguf"]),
        (f"{REPO}:F16", ["tiny.f16.gguf"]),
        (f"hf://{REPO}@main:q4_0", ["tiny-Q4_0.gguf"]),
        (f"{REPO}:q8_0", PARTS),
        (f"hf://{REPO}@main/{PARTS[1]}", PARTS),
    ],
)
def test_gguf_choice(hub, model, names):
    snapshot = hub.folder / "snapshots" / hub.publish(REPO, GGUFS)
    result = json.loads(ingot("pull", model, "--json").stdout)
    assert (result["kind"], result["path"]) == ("gguf", str(snapshot / names[0]))
    assert contents(snapshot) == named(*names)


@pytest.mark.parametrize(
    ("files", "model", "words"),
    [
        (GGUFS, f"{REPO}:q5_k_m", "BF16, f16, Q4_0_8_8, Q4_0, Q4_K_M, Q8_0"),
        (GGUFS, f"{REPO}:q2_k", "a-Q2_K.gguf, b-Q2_K.gguf"),
        (GGUFS, f"{REPO}:q6_k", "tiny-Q6_K-00002-of-00002.gguf is missing"),
        ({**SMALL, **named("pytorch_model.bin")}, REPO, "only pickle weights"),
        (named("README.md"), REPO, "no model.safetensors"),
        (
            {"model.safetensors.index.json": b'{"weight_map": {"a": "../x"}}'},
            REPO,
            "'../x', which is missing",
        ),
        ({"model.safetensors.index.json": b"{}"}, REPO, "no weight_map"),
        (MODEL, "acme/other", "no such repository"),
        (MODEL, f"hf://{REPO}@v2", "acme/tiny@v2: no such revision"),
        (MODEL, f"hf://{REPO}@{'0' * 40}", "no such revision"),
        (MODEL, f"hf://{REPO}@main/x.gguf", "has no file x.gguf"),
    ],
)
def test_refusals_come_before_any_large_download(hub, files, model, words):
    hub.publish(REPO, files)
    assert words in refusal(model)
    assert not hub.store.requests


HEADS = [f"{kind}-M-Q4_0.gguf" for kind in ("MTP/mtp", "mtp", "dflash", "eagle3", "DSpark")]
NO_MODELS = [
    *HEADS,
    "imatrix.gguf",
    "M.imatrix.gguf",
    "imatrix-M-Q4_0.gguf",
    "M-BF16-imatrix.gguf",
    "mmproj.gguf",
]


@pytest.mark.parametrize(
    ("names", "quant", "chosen"),
    [
        (["M-Q4_0.gguf", "M-Q8_0.gguf", "M-mtp-Q4_0.gguf", "MTP/M-Q4_0.gguf"], ":q4_0", "M-Q4_0.gguf"),
        (["M-Q4_K_M.gguf", "M-mtp-Q4_0.gguf"], ":q4_0", "after a colon: Q4_K_M"),
        (["M-Q8_0.gguf", "M-Q6_K.gguf"], "", "after a colon: Q8_0, Q6_K"),
        (["M-Q8_0.gguf"], "", "M-Q8_0.gguf"),
        (["model.gguf"], "", "model.gguf"),
        (["M-Q8_0-00002-of-00002.gguf", "M-Q8_0-00001-of-00002.gguf"], "", "M-Q8_0-00001-of-00002.gguf"),
        (["M-MTP-Q4_0.gguf", "M-MTP-Q8_0.gguf"], ":q4_0", "M-MTP-Q4_0.gguf"),
        (["M-imatrix-Q4_0.gguf", "M-Q8_0.gguf"], ":q4_0", "M-imatrix-Q4_0.gguf"),
        (["M-imatrix-Q4_0.gguf", "M-Q4_0.gguf"], ":q4_0", "M-Q4_0.gguf"),
        ([], ":q4_0", "name one of its files as hf://org/repo@revision/file"),
    ],
)
def test_draft_heads_and_importance_matrices_are_not_the_model(hub, names, quant, chosen):
    hub.publish(REPO, named(*NO_MODELS, *names))
    if chosen in names:
        assert pull(REPO + quant).read_text() == chosen
    else:
        assert refusal(REPO + quant).endswith(chosen)
    assert pull(f"hf://{REPO}@main/{HEADS[0]}").read_text() == HEADS[0]


def test_local_paths_never_reach_the_hub(hub):
    Path(REPO).mkdir(parents=True)
    Path("x.gguf").touch()
    result = json.loads(ingot("pull", f"{REPO}:Q8_0", "--json").stdout)
    assert result == dict(kind="folder", path=REPO, repo=None, commit=None, quant="q8_0")
    assert json.loads(ingot("pull", "x.gguf", "--json").stdout)["kind"] == "gguf"
    for missing in ["", "y", "./y", "/y", "~/y", "a/y.gguf", "a/b/c", "a/", "acme/typo", "a/y.gguf:q8_0"]:
        assert "no such file" in refusal(missing)
    assert "leave out :q8_0" in refusal("x.gguf:q8_0", status=2)
    assert "scheme" in refusal(f"{hub.url}/{REPO}", status=2)
    assert not hub.requests


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"])
def test_the_token_stays_with_the_hub(hub, host):
    hub.gated[REPO] = "hf_key"
    assert "gated" in refusal(REPO)
    assert "account that your token belongs to" in refusal(REPO, env={"HF_TOKEN": "hf_other"})
    shutil.rmtree(hub.cache)
    with Server(hub.send_blob, host) as other:
        page = {"Link": f'<{other.url}/page>; rel="next"'}
        entries = [tree_entry(*item) for item in MODEL.items()]
        hub.faults["/tree/"] = [lambda client: client.reply(200, entries, page)]
        other.faults["/page"] = [lambda client: client.reply(200, [])]
        hub.faults["safetensors"] = [
            lambda client: client.reply(302, b"", {"Location": f"{other.url}/{BLOB}"})
        ]
        hub.faults["config.json"] = [lambda client: client.reply(307, b"", {"Location": client.path + "?1"})]
        assert contents(pull(REPO, env={"HF_TOKEN": "hf_key"})) == MODEL
        assert [request.headers.get("Authorization") for request in other.requests] == [None, None]


def test_where_the_token_and_the_cache_are_found(hub, tmp_path):
    def token(**env):
        pull(REPO, env=env)
        return hub.asked("/revision/")[-1].headers.get("Authorization")

    assert token() is None
    (hub.cache.parent / "token").write_bytes(b"\xef\xbb\xbf hf_file\r\n")
    Path("other").write_text("hf_other")
    assert token() == "Bearer hf_file"
    assert token(HF_TOKEN_PATH="~/other") == "Bearer hf_other"
    assert token(HUGGING_FACE_HUB_TOKEN="hf_old") == "Bearer hf_old"
    assert token(HUGGING_FACE_HUB_TOKEN="hf_old", HF_TOKEN="hf_new") == "Bearer hf_new"
    assert token(HF_HUB_DISABLE_IMPLICIT_TOKEN="true") is None
    assert "more than a token" in refusal(REPO, env={"HF_TOKEN": "hf_a\r\nX-Extra: 1"})

    env = {}
    for name, below in [
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HF_HOME", "hub"),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HUB_CACHE", ""),
    ]:
        env[name] = f"~/{name}"
        assert pull(REPO, env=env).parents[2] == tmp_path / name / below


def test_cuts_are_resumed_and_server_errors_retried(hub):
    hub.faults["/revision/"] = [lambda client: client.reply(200, b'{"sha": "123"}', cut=5)]
    hub.faults["/tree/"] = [lambda client: client.reply(429, b"", {"Retry-After": "0"})]
    hub.store.faults[BLOB] = [
        lambda client: client.send_file(WEIGHTS, cut=1000),
        lambda client: client.reply(503, b"busy"),
        lambda client: client.reply(200, WEIGHTS, cut=5000),  # ignores the range
    ]
    assert contents(pull(REPO)) == MODEL
    ranges = [request.headers.get("Range") for request in hub.store.requests]
    assert ranges == [None, "bytes=1000-", "bytes=1000-", "bytes=5000-"]


PAGE = b"<html>Please log in to the proxy</html>"


def page_without_a_length(client):
    client.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + PAGE)
    client.close_connection = True


WRONG_ANSWERS = [
    lambda client: client.reply(200, PAGE, {"Content-Type": "text/html"}),
    page_without_a_length,
    lambda client: client.reply(206, PAGE, {"Content-Range": f"bytes 0-38/{len(PAGE)}"}),
    lambda client: client.reply(416),
    lambda client: client.reply(200),
]


def test_a_page_in_place_of_the_file_loses_nothing(hub):
    hub.store.faults[BLOB] = [
        lambda client: client.send_file(WEIGHTS, cut=291_000),
        *WRONG_ANSWERS[:4],
    ]
    assert "needs a login" in refusal(REPO)
    assert (hub.folder / "blobs" / f"{BLOB}.incomplete").read_bytes() == WEIGHTS[:291_000]
    hub.store.faults[BLOB] = WRONG_ANSWERS[4:]
    assert contents(pull(REPO)) == MODEL
    assert {request.headers["Range"] for request in hub.store.requests[1:]} == {"bytes=291000-"}


def test_a_page_before_the_first_byte_is_not_kept(hub):
    hub.store.faults[BLOB] = [page_without_a_length]
    assert contents(pull(REPO)) == MODEL and len(hub.store.requests) == 2


@pytest.mark.parametrize(
    ("word", "header", "pause"),
    [
        ("/revision/", '"api";r=0;t=55', 56),
        ("config.json", '"pages";r=9;t=280, "resolvers"; t=200; r=0', 201),
    ],
)
def test_the_pause_is_the_one_that_the_rate_limit_names(hub, word, header, pause):
    hub.faults[word] = [lambda client: client.reply(429, b"{}", {"RateLimit": header})]
    with start_pull() as process:
        assert f"retrying in {pause} s" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "interrupted" in process.communicate()[1]


def test_a_rate_limit_is_waited_out_only_for_what_the_cache_lacks(hub):
    pull(REPO, "--no-weights")
    limited = [lambda client: client.reply(429, b"{}", {"RateLimit": '"api";r=0;t=0'})]
    hub.faults["/revision/"] = limited * 3
    pull(REPO, "--no-weights")
    assert len(hub.faults["/revision/"]) == 2
    assert contents(pull(REPO)) == MODEL


def test_a_very_large_file_comes_in_bounded_ranges(hub):
    size = 2**30 + 1500
    entry = tree_entry("M.gguf", b"") | {"size": size}
    hub.faults["/tree/"] = [lambda client: client.reply(200, [entry])]
    hub.faults["M.gguf"] = [
        lambda client: client.reply(206, bytes(1000), {"Content-Range": f"bytes 0-999/{size}"}),
        lambda client: client.reply(206, bytes(1000), {"Content-Range": f"bytes 1000-1999/{size}"}),
        lambda client: client.reply(403),
    ]
    assert "HTTP 403" in refusal(REPO)
    expected = [f"bytes=0-{2**30 - 1}", f"bytes=1000-{2**30 + 999}", f"bytes=2000-{size - 1}"]
    assert [request.headers["Range"] for request in hub.asked("M.gguf")] == expected


def test_a_range_that_ends_early_is_continued(hub):
    hub.store.faults[BLOB] = [
        lambda client: client.reply(206, WEIGHTS[:1000], {"Content-Range": f"bytes 0-999/{len(WEIGHTS)}"})
    ]
    assert contents(pull(REPO)) == MODEL and hub.store.requests[1].headers["Range"] == "bytes=1000-"


def test_retries_end(hub):
    hub.store.faults[BLOB] = [lambda client: client.reply(500)] * 9
    message = refusal(REPO)
    assert "HTTP 500" in message and "secret" not in message and len(hub.store.requests) == 5


def test_an_interrupted_download_is_resumed_by_the_next_run(hub):
    release = threading.Event()
    hub.store.faults[BLOB] = [stall(release)]
    partial = hub.folder / "blobs" / f"{BLOB}.incomplete"
    with start_pull() as process:
        wait_until(lambda: partial.exists() and partial.stat().st_size == 100_000)
        process.send_signal(signal.SIGINT)
        assert "interrupted" in process.communicate()[1] and process.returncode == 1
    release.set()
    assert contents(pull(REPO)) == MODEL and not partial.exists()
    assert hub.store.requests[-1].headers["Range"] == "bytes=100000-"


@pytest.mark.parametrize(
    ("suffix", "data"),
    [(".incomplete", b"wrong"), (".incomplete", WEIGHTS), (".incomplete", WEIGHTS + b"x"), ("", b"cut")],
    ids=["wrong start", "whole", "too long", "truncated blob"],
)
def test_leftovers_are_repaired(hub, suffix, data):
    pull(REPO)
    (hub.folder / "blobs" / BLOB).unlink()
    (hub.folder / "blobs" / (BLOB + suffix)).write_bytes(data)
    assert contents(pull(REPO)) == MODEL


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("model.safetensors", WEIGHTS[:-1] + b"\0", "does not match its SHA-256"),
        ("model.safetensors", WEIGHTS[:-1], "HTTP 403"),
        ("tokenizer.json", b"[]", "does not match its Git hash"),
        ("tokenizer.json", b"{} and more", "HTTP 403"),
    ],
    ids=["changed", "short", "small changed", "long"],
)
def test_corrupt_data_is_not_kept(hub, name, data, words):
    hub.faults[name] = [lambda client: client.reply(200, data), lambda client: client.reply(403)]
    assert words in refusal(REPO)
    assert not list(hub.folder.glob(f"blobs/{blob_name(name, MODEL[name])}*"))
    assert not list(hub.folder.glob(f"snapshots/*/{name}")) and not (hub.folder / "refs").exists()


def listing(**changes):
    return "/tree/", [tree_entry("model.safetensors", WEIGHTS) | changes]


@pytest.mark.parametrize(
    ("word", "answer", "words"),
    [
        (*listing(path="../../../x-q4_k_m.gguf"), "unsafe file name"),
        (*listing(path="a//x-q4_k_m.gguf"), "unsafe file name"),
        (*listing(path="model.safetensors\0/.."), "unsafe file name"),
        (*listing(path="x" * 5000), "unsafe file name"),
        (*listing(lfs={"oid": "../../" + "a" * 58}), "no valid hash"),
        (*listing(lfs=None, oid="../x"), "no valid hash"),
        (*listing(size=-1), "no valid hash and size"),
        (*listing(lfs={"oid": "*" * 64}), "gated"),
        (*listing(size=2**49), "free some space"),
        ("/tree/", {}, "not a list of files"),
        ("/revision/", {"sha": "../../" + "a" * 34}, "no valid commit"),
        ("/revision/", b"<html>Log in</html>", "not JSON"),
    ],
)
def test_bad_listings(hub, tmp_path, word, answer, words):
    hub.faults[word] = [lambda client: client.reply(200, answer)]
    assert words in refusal(REPO)
    assert not hub.asked("/resolve/") and all("/trees/" in name for name in contents(tmp_path))


def test_bad_redirects(hub, tmp_path):
    Path("own.json").write_text(json.dumps({"sha": hub.commit}))
    hub.faults["/revision/"] = [
        lambda client: client.reply(302, b"", {"Location": f"file://{tmp_path}/own.json"})
    ]
    assert "not HTTPS" in refusal(REPO)
    hub.faults["/revision/"] = [lambda client: client.reply(302, b"", {"Location": client.path})] * 20
    assert "redirects without end" in refusal(REPO)


def test_a_download_that_filled_the_disk_is_resumed(hub):
    message = refusal(REPO, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5)))
    assert "free some space" in message
    assert (hub.folder / f"blobs/{BLOB}.incomplete").read_bytes() == WEIGHTS[: 10**5]
    assert contents(pull(REPO)) == MODEL


def test_two_processes_download_once(hub):
    release = threading.Event()
    hub.store.faults[BLOB] = [stall(release)]
    with start_pull() as first:
        wait_until(lambda: hub.store.requests)
        with start_pull() as second:
            assert "waiting for another process" in second.stderr.readline()
            release.set()
            paths = {process.communicate()[0].strip() for process in (first, second)}
    assert [contents(Path(path)) for path in paths] == [MODEL] and len(hub.store.requests) == 1


def test_without_the_hub(hub, dead_url):
    offline = {"HF_HUB_OFFLINE": "ON"}
    assert "not in the cache, and HF_HUB_OFFLINE is set" in refusal(REPO, env=offline)
    assert not hub.requests
    pull(REPO, "--no-weights")
    assert "model.safetensors is not in the cache" in refusal(REPO, env=offline)
    assert "not in the cache, and cannot reach" in refusal(REPO, env={"HF_ENDPOINT": dead_url})
    snapshot = pull(REPO)
    result = ingot("pull", REPO, env={"HF_ENDPOINT": dead_url})
    assert result.stdout.strip() == str(snapshot) and "using the cached commit" in result.stderr

    (hub.folder / "trees" / f"{hub.commit}.json").write_text("{")
    assert pull(REPO, env=offline) == snapshot
    (snapshot / "model.safetensors").unlink()
    assert "not in the cache" in refusal(REPO, env=offline)


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_proxy(hub, variable):
    def forward(client):
        (hub.route if client.path.startswith(hub.url + "/") else hub.send_blob)(client)

    with Server(forward) as proxy:
        assert contents(pull(REPO, env={variable: proxy.url})) == MODEL
        assert proxy.asked(BLOB) and not hub.requests
        pull(REPO, env={variable: proxy.url, "NO_PROXY": "127.0.0.1"})
        assert hub.requests


def test_certificates(hub, monkeypatch):
    for name in ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"]:
        monkeypatch.delenv(name, raising=False)
    if not shutil.which("openssl"):
        pytest.skip("the openssl program is missing")
    request = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key -out ca -subj /CN=hub"
    )
    run("openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("ca", "key")
    with Hub(tls=tls) as secure:
        secure.publish(REPO, MODEL)
        monkeypatch.setenv("HF_ENDPOINT", secure.url)
        assert "set SSL_CERT_FILE" in refusal(REPO)
        assert contents(pull(REPO, "--no-weights", env={"SSL_CERT_FILE": "ca"})) == SMALL
        assert "not HTTPS" in refusal(REPO, env={"REQUESTS_CA_BUNDLE": "ca"})  # its store is plain HTTP
        assert not secure.store.requests


def test_one_file_and_its_hash(hub):
    path = Path(tool("hub_file", "fetch", f"hf://{REPO}@main/model.safetensors").stdout)
    assert contents(path.parent) == {"model.safetensors": WEIGHTS}
    assert "has no file x" in tool("hub_file", "fetch", f"hf://{REPO}@main/x", status=1).stderr

    verified = path.stat()
    path.write_bytes(WEIGHTS[::-1])
    assert tool("hub_file", "sha256", path).stdout == hashlib.sha256(WEIGHTS[::-1]).hexdigest()
    os.utime(path, ns=(verified.st_atime_ns, verified.st_mtime_ns))
    assert tool("hub_file", "sha256", path).stdout == BLOB  # so a blob that looks untouched is not read


def huggingface_hub(code):
    """In a process of its own, because the library reads the environment when it is imported."""
    return run(
        sys.executable, "-c", f"from huggingface_hub import *\n{code}", env={"HF_HUB_DISABLE_XET": "1"}
    )


def test_huggingface_hub_uses_our_cache(hub):
    snapshot = pull(REPO)
    hub.requests.clear()
    result = huggingface_hub(
        f"print(snapshot_download('{REPO}', local_files_only=True), snapshot_download('{REPO}'))\n"
        "scan = scan_cache_dir(); print(scan.warnings, scan.size_on_disk)"
    )
    assert result.stdout.split() == [str(snapshot)] * 2 + ["[]", str(sum(map(len, MODEL.values())))]
    assert not hub.asked("/resolve/") and not hub.asked("/tree/")


def test_we_use_the_cache_of_huggingface_hub(hub):
    hub.publish("acme/gguf", GGUFS)
    code = f"print(snapshot_download('{REPO}'), hf_hub_download('acme/gguf', 'tiny-Q4_0.gguf'))"
    paths = list(map(Path, huggingface_hub(code).stdout.split()))
    hub.requests.clear()
    for offline in "10":
        assert [pull(model, env={"HF_HUB_OFFLINE": offline}) for model in (REPO, "acme/gguf:q4_0")] == paths
    assert not hub.asked("/resolve/") and not hub.asked(f"{REPO}/tree/")


def test_the_real_hub(tmp_path):
    folder = pull(SMOLLM2, "--no-weights", env={"HF_HUB_CACHE": tmp_path})
    assert json.loads((folder / "config.json").read_text())["model_type"] == "llama"
    assert (folder / "tokenizer.json").exists() and not (folder / "model.safetensors").exists()
