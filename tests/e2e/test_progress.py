"""Progress on and off a terminal, and Ctrl-C while it shows."""

import re
import sys
import time

import pytest
from mock_hub import Hub
from support import INGOT, ROOT, ingot
from terminal import CTRL_C, Terminal

sys.path.insert(0, str(ROOT / "bench"))
from make_model import make_model  # noqa: E402

NAME = "a-rather-long-name-for-a-model-that-is-so-small-é-q4_k_m.gguf"
FIGURES = r"\d+% of 300.0 kB, [\d.]+ k?B/s, \d+:\d\d left"


def send_slowly(client):
    client.send_response(200)
    client.send_header("Content-Length", "300000")
    client.end_headers()
    for pause in (0, 0.7, 0.2):
        time.sleep(pause)
        client.wfile.write(bytes(100000))


@pytest.fixture
def slow_hub(tmp_path):
    with Hub() as hub:
        hub.publish("org/repo", {NAME: bytes(300000)})
        hub.store.faults["gguf"] = [send_slowly]
        yield {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "", "NO_PROXY": "*"}


def test_off_a_terminal_progress_is_plain_lines(slow_hub):
    first, *_, last = ingot("pull", "org/repo", env=slow_hub).stderr.split("\n")[:-1]
    assert re.fullmatch(f"{NAME} {FIGURES}", first) and re.fullmatch(rf"{NAME} 100% of .*B/s", last)


@pytest.mark.parametrize(("columns", "start"), [(140, NAME + r" \[#+ +\]"), (60, NAME[:15])])
def test_a_bar_is_drawn_over_and_fits_the_window(slow_hub, columns, start):
    with Terminal(INGOT, "pull", "org/repo", env=slow_hub, columns=columns) as terminal:
        _, first, *later = terminal.expect(r".*100%.*?\n")[0].decode().rstrip().split("\r\x1b[K")
    assert re.fullmatch(f"{start} {FIGURES}", first)
    assert all(len(line) < columns and "\n" not in line for line in [first, *later])


def test_ctrl_c_stops_a_conversion_and_keeps_the_earlier_file(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1 << 14, "num_hidden_layers": 2, "vocab_size": 320}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    folder = make_model(tmp_path / "model", "smollm2-135m", **sizes, **heads)
    out = tmp_path / "out" / "model.gguf"
    out.parent.mkdir()
    out.write_text("earlier")
    arguments = ["convert", folder, "-q", "iq4_xs", "-t", 1, "-o", out]
    with Terminal(INGOT, *arguments, env={"INGOT_ISA": "c"}) as terminal:
        terminal.expect(r"converting \[[# ]+\] \d+% of")
        terminal.type(CTRL_C)
        terminal.expect("ingot: .*interrupted\r\n")
        assert terminal.process.wait(60) == 1
    assert list(out.parent.iterdir()) == [out] and out.read_text() == "earlier"
