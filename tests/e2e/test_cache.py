"""`ingot cache` and `ingot doctor`, on caches that a mock hub fills."""

import fcntl
import json
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import scan_cache_dir
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
from mock_hub import Hub, blob_name
from serving import Server
from support import BUILD, ingot

PROBED = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ["org/tiny", "org/tiny-GGUF", "org/tiny:q4_0", "org/tiny:q8_0", "tiny:q8_0"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as running:
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE", "INGOT_ISA"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", running.url)
        monkeypatch.setenv("NO_PROXY", "*")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hé llo"))
        monkeypatch.setenv("INGOT_CACHE", str(tmp_path / "ingot"))
        yield running


@pytest.fixture
def paths(hub, chat_folder):
    """Fills the caches, and gives each entry's path."""
    hub.publish("org/tiny", {file.name: file.read_bytes() for file in chat_folder.iterdir()})
    hub.publish("org/tiny-GGUF", {"sub/q4_k_m.gguf": b"weights"})
    ingot("pull", "org/tiny-GGUF")
    for model in ("org/tiny", "org/tiny:q4_0", chat_folder):
        ingot("run", model, "-p", "a", "-n", 1, "-c", 64)
    return {row["name"]: Path(row["path"]) for row in cache()}


def cache(*args, status=0):
    return json.loads(ingot("cache", *args, "--json", status=status).stdout)


def names(*args):
    return [row["name"] for row in cache(*args)]


def test_an_empty_cache_is_not_created(hub, tmp_path):
    assert cache() == cache("verify") == [] and cache("size")["bytes"] == 0
    assert "nothing is cached" in ingot("cache").stderr and not list(tmp_path.iterdir())


def test_list_and_size(paths):
    rows = {row["name"]: row for row in cache("list")}
    assert list(rows) == NAMES == [line.split()[-1] for line in ingot("cache").stdout.splitlines()]
    sizes = cache("size")
    theirs = scan_cache_dir(sizes["downloads"]["path"]).repos
    assert len(theirs) == 2
    for repo in theirs:
        notes = [*repo.repo_path.glob("refs/*"), *repo.repo_path.glob("trees/*")]
        assert rows[repo.repo_id]["bytes"] == repo.size_on_disk + sum(file.stat().st_size for file in notes)
    assert sizes["conversions"]["bytes"] == sum(paths[name].stat().st_size for name in NAMES[2:])
    assert sizes["bytes"] == sum(row["bytes"] for row in rows.values())
    assert names("list", "org/tiny", "--conversions") == NAMES[2:4]


def test_a_vision_tower_is_named_as_one(hub, tmp_path):
    folder = tmp_path / "ingot" / "models" / f"seer-{'a' * 16}"
    folder.mkdir(parents=True)
    (folder / f"mmproj-{'b' * 16}-f16.gguf").touch()
    assert names("list", "seer") == ["seer:mmproj-f16"]


def test_remove_takes_only_what_is_named(paths, chat_folder, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "file").write_text("kept")
    (paths["org/tiny"] / "link").symlink_to(tmp_path / "mine")
    for wrong in ([], ["--downloads"], ["--downloads", "--conversions"]):
        assert "name what to remove" in ingot("cache", "remove", *wrong, status=2).stderr
    assert "did you mean org/tiny?" in ingot("cache", "remove", "tiny", "org/tiyn", status=1).stderr
    for outside in ("", "org", "..", tmp_path / "mine"):
        assert "the cache has no" in ingot("cache", "remove", outside, status=1).stderr
    assert len(cache("remove", "org/tiny", "--dry-run")) == 3 and names() == NAMES

    assert names("remove", "org/tiny:Q4_0") == ["org/tiny:q4_0"]
    assert names("remove", "org/tiny") == ["org/tiny", "org/tiny:q8_0"]
    assert names("remove", "--conversions") == ["tiny:q8_0"] and names() == ["org/tiny-GGUF"]
    assert not list((tmp_path / "ingot" / "models").iterdir()) and not paths["org/tiny"].exists()
    assert (tmp_path / "mine" / "file").exists() and (chat_folder / "config.json").exists()
    ingot("run", "org/tiny", "-p", "a", "-n", 1, "-c", 64)


def test_remove_keeps_what_is_being_written(paths):
    locks = paths["org/tiny"].parent / ".locks" / paths["org/tiny"].name
    held = [os.open(path, os.O_RDONLY) for path in (next(locks.iterdir()), paths["org/tiny:q8_0"].parent)]
    for fd in held:
        fcntl.flock(fd, fcntl.LOCK_EX)
    rows = cache("remove", "org/tiny", status=1)
    for fd in held:
        os.close(fd)
    assert all("another process" in row["problem"] for row in rows) and names() == NAMES


def test_shared_blobs_are_counted_once_and_go_with_their_last_user(hub):
    weights, xet_hash = bytes(100_000), "ab" * 32
    for repo in ("org/a", "org/b", "org/c"):
        hub.publish(repo, {"m.gguf": weights})
        blob = Path(ingot("pull", repo).stdout.strip()).parents[2] / "blobs" / blob_name("m.gguf", weights)
        root = blob.parents[2]
        assert publish_blob_to_shared_store(
            blob_path=str(blob), xet_hash=xet_hash, cache_dir=root, expected_size=len(weights)
        )
    shared = blob.resolve()
    assert [row["bytes"] // len(weights) for row in cache()] == [1] * 3
    assert cache("size")["bytes"] // len(weights) == 1 == cache("size", "org/b")["bytes"] // len(weights)
    assert [row["status"] for row in cache("verify")] == ["verified"] * 3

    data_set = (root / "models--org--c").rename(root / "datasets--org--c")
    assert names("remove", "org/a", "org/b") and shared.exists() and not cache()
    data_set.rename(root / "models--org--c")
    saved = shutil.copytree(root / "blobs", root.parent / "saved")
    assert names("remove", "org/c") and not shared.exists() and not scan_cache_dir(root).warnings

    shutil.copytree(saved, root / "blobs", dirs_exist_ok=True)
    assert [(row["name"], row["bytes"]) for row in cache()] == [("unused-blobs", len(weights))]
    assert names("remove", "unused-blobs") and not shared.exists() and not cache()


def test_the_full_size_copy_of_a_measurement_goes_with_its_repository(hub, chat_folder, tmp_path):
    files = {file.name: file.read_bytes() for file in chat_folder.iterdir()}
    hub.publish("org/tiny", files | {f"sub/{name}": data for name, data in files.items()})
    ingot("teacher", "hf://org/tiny@main/sub", "--tokens", 256, "-t", 1, "-o", tmp_path / "teacher")
    ingot("run", ingot("pull", "org/tiny").stdout.strip(), "-p", "a", "-n", 1, "-c", 64)
    assert names("remove", "org/tiny") == ["org/tiny", "org/tiny:bf16", "org/tiny:q8_0"]
    assert not list((tmp_path / "ingot").rglob("*.gguf"))


def test_what_a_server_lists_is_not_removed(hub, chat_folder, chat_model, tmp_path):
    hub.publish("org/gguf", {"m.gguf": chat_model.read_bytes()})
    folder = shutil.copytree(chat_folder, tmp_path / "tuned")
    env = {"INGOT_CACHE": os.environ["INGOT_CACHE"]}
    with Server(chat_model, folder, "org/gguf", "-c", 64, env=env) as server:
        os.utime(folder / "config.json")
        ingot("run", folder, "-p", "a", "-n", 1, "-c", 64)
        rows = cache("remove", "tuned", "org/gguf", status=1)
        assert sorted(row["status"] for row in rows) == ["kept", "kept", "removed"]
        assert all("a running server" in row["problem"] for row in rows if row["status"] == "kept")
        for name in ("tuned", "org/gguf"):
            assert server.complete("a", model=name, max_tokens=1)["model"] == name
    assert names("remove", "tuned", "org/gguf") == ["org/gguf", "tuned:q8_0"]


@pytest.mark.parametrize(("name", "words"), [("config.json", "Git hash"), ("*.safetensors", "SHA-256")])
def test_verify_finds_damage_that_keeps_size_and_time(paths, name, words):
    assert [row["status"] for row in cache("verify")] == ["verified"] * 2 + ["opens"] * 3
    (file,) = paths["org/tiny"].glob(f"snapshots/*/{name}")
    before, data = file.stat(), file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    next(paths["org/tiny-GGUF"].glob("blobs/*")).unlink()
    os.truncate(paths["tiny:q8_0"], paths["tiny:q8_0"].stat().st_size - 100)
    problems = {
        row["name"]: row["problem"] for row in cache("verify", status=1) if row["status"] == "damaged"
    }
    assert list(problems) == ["org/tiny", "org/tiny-GGUF", "tiny:q8_0"]
    assert f"{file}: it does not match its {words}" == problems["org/tiny"]
    assert "missing" in problems["org/tiny-GGUF"]


def doctor(status=0, **env):
    report = json.loads(ingot("doctor", "--json", env=env, status=status).stdout)
    assert report["ok"] == (status == 0)
    assert all(check["remedy"] for check in report["checks"].values() if check["status"] != "ok")
    return {name: "{status}: {found} -> {remedy}".format(**check) for name, check in report["checks"].items()}


def test_doctor_on_a_healthy_machine_tells_no_secret(hub):
    hub.publish(PROBED, {})
    checks = doctor()
    assert {"cpu", "threads", "memory", "gpu", "disk", "cache", "hub"} <= set(checks)
    assert checks["hub"].startswith("ok") and "without a token" in checks["hub"]
    secrets = {"HF_TOKEN": "hf_sesame", "HF_ENDPOINT": hub.url.replace("//", "//me:sesame@")}
    text = ingot("doctor", env=secrets).stdout
    assert "with a token" in text and "sesame" not in text and all(f" {name} " in text for name in checks)


@pytest.mark.parametrize("wrong", [{"HF_ENDPOINT": "me:sesame@127.0.0.1"}, {"HF_TOKEN": "open sesame"}])
def test_a_wrong_hub_setting_fails_only_the_hub_and_stays_secret(hub, wrong):
    checks = doctor(1, **wrong)
    assert [name for name, check in checks.items() if check.startswith("failed")] == ["hub"]
    assert next(iter(wrong)) in checks["hub"] and "sesame" not in checks["hub"]
    ingot("cache", "size", env=wrong)


def test_doctor_gives_remedies(hub, tmp_path):
    assert doctor()["hub"].startswith("warning")
    hub.faults["revision"] = [lambda client: client.reply(503), lambda client: client.reply(200, {})]
    assert doctor(1)["hub"].endswith("HTTP 503 -> try again later")
    assert "check HF_ENDPOINT" in doctor(1)["hub"]
    hub.requests.clear()
    (tmp_path / "file").touch()
    checks = doctor(1, HF_HUB_OFFLINE=1, INGOT_ISA="c", INGOT_CACHE=tmp_path / "file" / "cache")
    assert "unset HF_HUB_OFFLINE" in checks["hub"] and not hub.requests
    assert checks["cpu"].startswith("warning") and "the c kernels" in checks["cpu"]
    assert checks["disk"].startswith("failed") and "-> set INGOT_CACHE" in checks["disk"]
    fake = {"LD_LIBRARY_PATH": BUILD / "tests" / "fake_gpu_libraries", "FAKE_GPU_BYTES": 2000}
    assert doctor(**fake)["gpu"].startswith("ok: fake GPU, with 2.0 kB free")
