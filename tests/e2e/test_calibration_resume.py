"""A calibration says what it will take, and one that was stopped goes on to the same file."""

import json
import os
import re
import shutil
import subprocess
import time

import pytest
import tiny
from convert_support import bf16_folder, stored_tensors
from measure_support import measure
from support import INGOT, ROOT, ingot

CHAT = ROOT / "bench" / "chat.txt"


def words(model, out, *options):
    return "convert", model, "--bpw", 5.5, "--calibration-tokens", 256, "-o", out, "--json", *options


def kept(cache):
    return sorted(cache.glob("resume/*"))


def kill_at(count, arguments, cache):
    """Kills a run once it has kept this many entries. False if, on a busy machine, it finished first."""
    command = [str(word) for word in (INGOT, *arguments, "-t", 1)]
    with subprocess.Popen(command, env=os.environ | {"INGOT_CACHE": str(cache)}) as process:
        while len(kept(cache)) < count and process.poll() is None:
            time.sleep(0.001)
        process.kill()
    return len(kept(cache)) >= count


@pytest.mark.parametrize("variant", ["gemma4-small", "qwen3-moe"])
def test_a_killed_run_goes_on_to_the_same_file(variant, tmp_path):
    tiny.save_model(tiny.VARIANTS[variant], tmp_path / "model")
    out, cache = tmp_path / "m.gguf", tmp_path / "cache"
    arguments = words(tmp_path / "model", out)
    whole = measure(*arguments, cache=cache)
    expected = out.read_bytes()
    assert "resuming" not in whole.stderr and not kept(cache)

    # The entries are the model's own text, the measuring so far, and then each rounded sublayer.
    assert any(kill_at(2, arguments, cache) and kill_at(4, arguments, cache) for _ in range(10))
    assert {path.stat().st_mode & 0o777 for path in kept(cache)} == {0o600}
    resumed = measure(*arguments, cache=cache)
    assert "resuming" in resumed.stderr
    assert out.read_bytes() == expected and resumed.stdout == whole.stdout and not kept(cache)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """A model, and the cache that a dry run of it left."""
    home = tmp_path_factory.mktemp("resume")
    bf16_folder(home / "model", num_hidden_layers=1)
    said = measure(*words(home / "model", "m.gguf", "--corpus", CHAT, "--dry-run"), cache=home / "cache")
    return home, said.stdout


@pytest.mark.parametrize("change", [None, "entry", "weights", "text"])
def test_only_whole_work_on_the_same_weights_and_text_is_used(change, measured, tmp_path):
    home = shutil.copytree(measured[0], tmp_path / "home")
    [entry] = kept(home / "cache")
    if change in ("entry", "weights"):
        path = entry if change == "entry" else home / "model" / "model.safetensors"
        data = bytearray(path.read_bytes())
        data[-100] ^= 1
        path.write_bytes(data)
    options = ["--corpus", CHAT, "--dry-run", *(["--corpus-only"] if change == "text" else [])]
    said = measure(*words(home / "model", "m.gguf", *options), cache=home / "cache")
    assert ("resuming" in said.stderr) == (change is None)
    assert change in ("weights", "text") or said.stdout == measured[1]


def test_the_cache_command_lists_and_removes_unfinished_work(measured, tmp_path):
    cache = shutil.copytree(measured[0] / "cache", tmp_path / "cache")
    env = {"INGOT_CACHE": cache, "HF_HUB_CACHE": tmp_path / "hub"}

    def rows(*given):
        return json.loads(ingot("cache", *given, "--json", env=env).stdout)

    [row], [entry] = rows("list"), kept(cache)
    assert (row["name"], row["kind"]) == ("unfinished-calibrations", "calibration")
    assert row["bytes"] == entry.stat().st_size == rows("size")["calibrations"]["bytes"]
    assert not rows("list", "--downloads") and not rows("remove", "--conversions")
    assert rows("remove", row["name"])[0]["status"] == "removed" and not kept(cache)


def test_the_forecast_comes_first_and_abandoned_work_goes(measured, tmp_path):
    home = shutil.copytree(measured[0], tmp_path / "home")
    old, recent = (home / "cache" / "resume" / name for name in ("old", "recent"))
    for path, days in (old, 15), (recent, 13):
        path.write_bytes(b"")
        os.utime(path, (time.time() - days * 86400,) * 2)
    said = measure(*words(home / "model", tmp_path / "m.gguf", "--corpus", CHAT), cache=home / "cache")
    forecast = (
        r"calibrating on 256 tokens will take about \d+ seconds on 1 thread, .*B of memory, (\S+) kB of disk"
    )
    disk = float(re.search(forecast, said.stderr.splitlines()[0])[1]) * 1000
    assert disk == pytest.approx(json.loads(said.stdout)["outputs"][0]["bytes"], rel=0.1)
    assert kept(home / "cache") == [recent]

    (tmp_path / "file").touch()
    said = measure(*words(home / "model", tmp_path / "n.gguf", "--corpus", CHAT), cache=tmp_path / "file")
    assert "work from here on is lost" in said.stderr
    assert stored_tensors(tmp_path / "n.gguf") == stored_tensors(tmp_path / "m.gguf")
