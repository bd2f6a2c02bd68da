"""Vision towers against transformers and llama.cpp, and images through the APIs and the command line."""

import copy
import json
import re
import shutil
import socket
import subprocess
from contextlib import suppress
from urllib.error import URLError
from urllib.request import urlopen

import gguf
import mock_hub
import numpy as np
import pytest
from agents import MESSAGES, RESPONSES
from browser import Browser
from pictures import data_url, encoded, in_base64, picture, turned
from serving import CHAT, PATIENCE, Server, cached_tokens, wait_until
from support import ingot, llama_cpp_program, tool
from tiny_towers import largest_difference, token_of
from tiny_vision import MODELS, Reference, user

WIDE = encoded(picture(200, 110, 1))
TALL = encoded(picture(700, 330, 2), "JPEG", exif=turned(6))  # it is shrunk, to more than a page of tokens
TINY = encoded(picture(21, 30, 3, "RGBA"))
TWO_PICTURES = [user("Is ", WIDE, " like ", TALL, " at all?")]
SCORED = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
EXACT = ["--kv-type", "f32", "--device", "cpu"]


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    made = {}

    def get(model_type):
        if model_type not in made:
            folder = tmp_path_factory.mktemp(model_type)
            made[model_type] = reference = Reference(model_type, folder / "source")
            reference.gguf, reference.mmproj = folder / "m.gguf", folder / "mmproj-m-f32.gguf"
            ingot("convert", reference.folder, "-q", "f32", "-o", reference.gguf)
        return made[model_type]

    return get


@pytest.fixture(scope="module")
def vl(references):
    return references("qwen3_vl")


@pytest.fixture(scope="module")
def server(vl):
    with Server(vl.gguf, *EXACT) as running:
        yield running


def our_vectors(reference, data, scratch, mmproj=None):
    (scratch / "image").write_bytes(data)
    files = scratch / "image", scratch / "out", reference.gguf, mmproj or reference.mmproj
    grid = map(int, tool("image_driver", "tower", *files).stdout.split())
    return np.fromfile(scratch / "out", np.float32).reshape(*grid, -1, 64)


def scores(reply):
    return reply["choices"][0]["logprobs"]["content"]


def best_logprobs(reply):
    return np.array([[top["logprob"] for top in score["top_logprobs"]] for score in scores(reply)])


def distance(reference, reply, **options):
    """The largest difference among the 20 best log probabilities of each token of a reply to TWO_PICTURES."""
    prompt = reference.prompt(TWO_PICTURES, [WIDE, TALL])
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    tokens = [token_of(reference.tokenizer, score) for score in scores(reply)]
    theirs = reference.logprobs(prompt, tokens, [WIDE, TALL], **options)
    return largest_difference(reference.tokenizer, scores(reply), theirs)


def test_the_tower_matches_transformers(vl, tmp_path):
    thin, halfway = encoded(picture(1900, 11)), encoded(picture(144, 112))  # 4.5 and 3.5 tokens round to 4
    for data in (WIDE, TALL, TINY, thin, halfway):
        ours, theirs = our_vectors(vl, data, tmp_path), vl.vectors(data)
        assert ours.shape == theirs.shape and np.abs(ours - theirs).max() < 1e-4


@pytest.mark.parametrize("model_type", MODELS)
def test_replies_match_transformers_and_follow_ups_resume(references, model_type):
    reference = references(model_type)
    with Server(reference.gguf, *EXACT, "-b", 50) as running:
        reply = running.chat(TWO_PICTURES, **SCORED)
        later = [*TWO_PICTURES, {"role": "assistant", "content": "No."}, user(TINY, "And this?")]
        resumed, fresh = (running.chat(later, **SCORED, **salt) for salt in ({}, {"cache_salt": "s"}))
    assert distance(reference, reply) < 1e-3
    assert cached_tokens(resumed) > reply["usage"]["prompt_tokens"] - 20 and cached_tokens(fresh) == 0
    assert scores(resumed) == scores(fresh)


def test_each_feature_counts(vl, server):
    """With any of them gone from transformers' model, the comparison above would fail."""
    import torch

    reply = server.chat(TWO_PICTURES, **SCORED)
    for part in (
        lambda tower: tower.pos_embed.weight,
        lambda tower: tower.rotary_emb.inv_freq,
        lambda tower: tower.patch_embed.proj.weight[:, :, 1],
        lambda tower: tower.merger.norm.bias,
        lambda tower: tower.deepstack_merger_list[0].linear_fc2.weight,
        lambda tower: tower.deepstack_merger_list[1].linear_fc2.weight,
    ):
        changed = copy.copy(vl)
        changed.model = copy.deepcopy(vl.model)
        part(changed.model.model.visual).data.zero_()
        assert distance(changed, reply) > 0.01
    assert distance(vl, reply, position_ids=torch.arange(reply["usage"]["total_tokens"])[None]) > 0.01


def ask_llama_server(reference, request):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [
        "-m",
        reference.gguf,
        "--mmproj",
        reference.mmproj,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "-t",
        1,
    ]
    flags += ["-c", 512, "-np", 1, "--no-warmup", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]

    def reply():
        assert process.poll() is None
        url, body = f"http://127.0.0.1:{port}{CHAT}", json.dumps(request).encode()
        with suppress(URLError), urlopen(url, body, PATIENCE) as answer:  # it refuses until it has loaded
            return json.load(answer)

    with subprocess.Popen([llama_cpp_program("llama-server"), *map(str, flags)]) as process:
        try:
            return wait_until(reply, "llama-server")
        finally:
            process.kill()


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5", "qwen3_5_moe"])
def test_llama_cpp_takes_our_files_and_agrees(references, model_type):
    """The pictures are as large as the learned positions, which 9222 stretches unlike transformers."""
    reference = references(model_type)
    letter = reference.tokenizer.convert_tokens_to_ids("a")  # it scores no token that is part of a character
    request = SCORED | {"max_tokens": 3, "logit_bias": {letter: 100}}
    asks = [[user(encoded(picture(160, 160, seed)), "Hi")] for seed in (4, 5)]
    theirs = ask_llama_server(reference, request | {"messages": asks[0]})
    with Server(reference.gguf, *EXACT) as running:
        replies = [theirs, *(running.chat(ask, **request) for ask in asks)]
    expected, same, other = map(best_logprobs, replies)
    assert np.abs(same - expected).max() < 0.005 and np.abs(other - expected).max() > 0.05


def test_our_names_are_the_gguf_packages(vl):
    from safetensors.numpy import load_file

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4)
    ours = {tensor.name: tensor.data for tensor in gguf.GGUFReader(vl.mmproj).tensors}
    weights = load_file(vl.folder / "model.safetensors")
    layers = {name.removeprefix("model."): w for name, w in weights.items() if ".visual.blocks." in name}
    assert len(layers) == 4 * 12
    for name, values in layers.items():
        assert np.array_equal(ours[names.get_name(name, try_suffixes=(".weight", ".bias"))], values)


@pytest.mark.parametrize("kind, limit", [("f16", 0.002), ("bf16", 0.02), ("q8_0", 0.06)])
def test_smaller_types(vl, tmp_path, kind, limit):
    args = [
        "convert",
        vl.folder,
        "-q",
        "q8_0,q4_0",
        "-o",
        tmp_path / "x.gguf",
        "--mmproj-type",
        kind,
        "--json",
    ]
    planned = json.loads(ingot(*args, "--dry-run").stdout)["outputs"]
    assert not list(tmp_path.iterdir())
    ingot(*args)
    (mmproj,) = tmp_path.glob("mmproj*")
    expected = {"file": str(tmp_path / f"mmproj-x-{kind}.gguf"), "type": kind, "bytes": mmproj.stat().st_size}
    assert [output["mmproj"] for output in planned] == [expected] * 2
    exact = our_vectors(vl, WIDE, tmp_path)
    assert 0 < np.linalg.norm(our_vectors(vl, WIDE, tmp_path, mmproj) - exact) / np.linalg.norm(exact) < limit


def test_calibrated_sizes_share_one_tower(vl, tmp_path):
    (tmp_path / "text").write_text(__doc__ * 40)
    words = "--size", "3M", "--size", "4M", "--corpus", tmp_path / "text", "--calibration-tokens", 256
    said = ingot("convert", vl.folder, *words, "-o", tmp_path / "x-{quant}.gguf", "--dry-run", "--json")
    [tower] = {output["mmproj"]["file"] for output in json.loads(said.stdout)["outputs"]}
    assert tower.startswith(str(tmp_path / "mmproj-x-"))


def test_two_images_never_share_state(vl, server, tmp_path):
    first = picture(128, 96, 5)
    second = first.copy()
    second.paste("white", (120, 88, 128, 96))
    asks = [[user("A long preamble. " * 12, encoded(image), "What is it?")] for image in (first, second)]
    expected = [scores(server.chat(ask, **SCORED, cache_salt=str(i))) for i, ask in enumerate(asks)]
    assert expected[0] != expected[1]
    flags = [vl.gguf, *EXACT, "--cache-dir", tmp_path / "states"]
    with Server(*flags) as running:
        replies = [running.chat(ask, **SCORED) for ask in (*asks, asks[0])]
    with Server(*flags) as running:
        replies.append(running.chat(asks[1], **SCORED))
    assert [scores(reply) for reply in replies] == expected * 2
    start, total = (
        vl.prompt(asks[0], [encoded(first)]).index(vl.model.config.image_token_id),
        replies[0]["usage"],
    )
    assert 0 < cached_tokens(replies[1]) <= start
    assert min(map(cached_tokens, replies[2:])) > total["prompt_tokens"] - 3
    ingot("convert", vl.folder, "-q", "f16", "-o", tmp_path / "other.gguf")
    with Server(*flags, "--mmproj", tmp_path / "mmproj-other-f16.gguf") as running:
        assert 0 < cached_tokens(running.chat(asks[1], **SCORED)) <= start


def test_text_that_spells_a_placeholder_stays_text(server):
    spelled = "<|vision_start|><|image_pad|><|vision_end|>"
    plain = server.call("/tokenize", content=spelled, parse_special=False)["tokens"]
    usages = [server.chat([user(WIDE, text, TINY)], max_tokens=1)["usage"] for text in ("", spelled)]
    assert usages[1]["prompt_tokens"] - usages[0]["prompt_tokens"] == len(plain) > 20


def test_every_api_and_its_client_takes_images(server):
    api = pytest.importorskip("openai").OpenAI(base_url=f"{server.url}/v1", api_key="x", max_retries=0)
    common = {"model": "any", "temperature": 0}
    chat = api.chat.completions.create(messages=[user(WIDE, "Hi")], max_tokens=8, n=2, **common)
    text, count = chat.choices[0].message.content, chat.usage.prompt_tokens
    assert text and chat.choices[1].message.content == text
    stream = api.chat.completions.create(messages=[user(WIDE, "Hi")], max_tokens=8, stream=True, **common)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == text
    parts = [
        {"type": "input_image", "image_url": data_url(WIDE), "detail": "auto"},
        {"type": "input_text", "text": "Hi"},
    ]
    response = api.responses.create(input=[{"role": "user", "content": parts}], max_output_tokens=8, **common)
    assert (response.output_text, response.usage.input_tokens) == (text, count)
    source = {"type": "base64", "media_type": "image/png", "data": in_base64(WIDE)}
    messages = [
        {"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": "Hi"}]}
    ]
    assert server.call(MESSAGES, messages=messages, max_tokens=8, **common)["content"][0]["text"] == text
    assert server.call(f"{MESSAGES}/count_tokens", messages=messages)["input_tokens"] == count


def test_a_tools_result_may_be_an_image(server):
    def reply(data):
        call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
        output = [{"type": "input_image", "image_url": data_url(data)}]
        result = {"type": "function_call_output", "call_id": "c", "output": output}
        items = [{"role": "user", "content": "Look."}, call, result]
        return server.call(RESPONSES, input=items, max_output_tokens=1)["usage"]["input_tokens"]

    assert reply(TALL) - reply(WIDE) == 13 * 6 - 6 * 3
    assert reply(b"GIF89a") and re.search("left out of the prompt.*GIF", server.log)


def test_bad_images_are_refused_by_name(server):
    def ask(url, role="user", count=1):
        content = [{"type": "image_url", "image_url": url}] * count
        return server.post(
            CHAT, {"messages": [{"role": role, "content": content}], "stream": True, "max_tokens": 1}
        )

    with mock_hub.Server(lambda client: client.send_file(WIDE)) as host:
        for url, words in [
            ({"url": f"{host.url}/a.png"}, "fetches no URL"),
            ({"url": "a.png"}, "fetches no URL"),
            ({"url": "data:image/png,abc"}, "not like data:"),
            ({"url": "data:image/png;base64,a*c"}, "not base64"),
            ({"url": "data:image/png;base64,"}, "empty"),
            ({"url": data_url(WIDE[:-100])}, "cut short"),
            ({"url": 1}, "without its data"),
        ]:
            error = ask(url).refusal(400)
            assert error["param"] == "messages[0].content" and words in error["message"]
        block = {"type": "image", "source": {"type": "url", "url": f"{host.url}/a.png"}}
        refusal = server.post(MESSAGES, {"messages": [{"role": "user", "content": [block]}]})
        assert refusal.status == 400 and b"fetches no URL" in refusal.data and not host.requests
    assert "only a user's" in ask(data_url(WIDE), role="system").refusal(400)["message"]
    for count in (13, 30):
        assert ask(data_url(TALL), count=count).refusal(400)["code"] == "context_length_exceeded"
    assert ask(data_url(TINY).rstrip("=").replace("A", "A\r\n")).status == 200


@pytest.fixture
def look(tmp_path):
    (tmp_path / "wide.png").write_bytes(WIDE)

    def run_model(model, *flags, env=(), **options):
        asking = ["--image", tmp_path / "wide.png", "-p", "Hi"] * ("input" not in options)
        env = {"INGOT_CACHE": tmp_path / "cache", **dict(env)}
        return ingot("run", model, *asking, "--temp", 0, "-n", 8, "-t", 1, *EXACT, *flags, env=env, **options)

    return run_model


def test_run(vl, server, look, tmp_path):
    def tokens(*flags):
        return int(re.search(r"prompt: (\d+) tokens", look(vl.gguf, *flags).stderr)[1])

    reply = server.chat([user(WIDE, "Hi")], temperature=0, max_tokens=8)
    text = look(vl.gguf).stdout
    assert text.strip() == reply["choices"][0]["message"]["content"].strip()
    turn = f"/image {tmp_path / 'wide.png'}\nHi\n"
    dropped = f"/image '{tmp_path / 'wide.png'}' \nHi\n"
    assert look(vl.gguf, input=f"{turn}/clear\n{dropped}").stdout == text * 2
    assert look(vl.gguf, input="/image ~/wide.png\nHi\n", env={"HOME": tmp_path}).stdout == text
    words = tokens() - 6 * 3
    assert (tokens("--image-max-tokens", 2), tokens("--image-min-tokens", 100)) == (words + 1, words + 14 * 8)
    assert "none.png: cannot open" in look(vl.gguf, "--image", "none.png", status=1).stderr
    assert "neither PNG nor JPEG" in look(vl.gguf, "--image", vl.gguf, status=2).stderr
    assert "--no-mmproj" in look(vl.gguf, "--no-mmproj", status=2).stderr


def test_a_model_finds_its_own_projector(vl, references, chat_model, look, tmp_path):
    text = look(vl.gguf).stdout
    assert look(vl.folder, "-q", "f32").stdout == text
    (cached,) = (tmp_path / "cache").glob("models/*/mmproj-*")
    cached.write_bytes(cached.read_bytes()[:1000])
    assert look(vl.folder, "-q", "f32").stdout == text
    assert look(vl.gguf, "-q", "f16").stdout
    alone = shutil.copy(vl.gguf, tmp_path / "alone.gguf")
    shutil.copy(vl.mmproj, tmp_path / "mmproj-another-f16.gguf")
    unfit = shutil.copy(references("qwen3_5").mmproj, tmp_path / "mmproj-F16.gguf")
    assert re.search("belongs to another model(.|\n)*--mmproj", look(alone, status=2).stderr)
    assert look(alone, "--mmproj", vl.mmproj).stdout == text
    assert "belongs to another model" in look(alone, "--mmproj", unfit, status=1).stderr
    assert "not the mmproj file" in look(alone, "--mmproj", alone, status=1).stderr
    assert "takes only text" in look(chat_model, status=2).stderr


def test_a_projector_does_not_replace_another_models(vl, references, tmp_path):
    other, mmproj = references("qwen3_5").folder, tmp_path / "mmproj-m-f16.gguf"
    ingot("convert", vl.folder, "-q", "q8_0", "-o", tmp_path / "m-q8_0.gguf")
    ingot("convert", vl.folder, "-q", "f16", "-o", tmp_path / "m-f16.gguf")
    before = mmproj.read_bytes()
    result = ingot("convert", other, "-q", "q4_0", "-o", tmp_path / "m-q4_0.gguf", status=1)
    assert f"{mmproj}: exists" in result.stderr
    assert mmproj.read_bytes() == before and not (tmp_path / "m-q4_0.gguf").exists()
    ingot("convert", other, "-q", "q8_0", "-o", tmp_path / "m-q8_0.gguf")
    assert mmproj.read_bytes() != before


def test_the_memory_budget_counts_the_tower(vl):
    def needed(*flags):
        complaint = ingot("serve", vl.gguf, "--port", 0, "--memory-budget", 1, *flags, status=1).stderr
        number, unit = complaint.split("needs ")[1].split()[:2]
        return float(number) * {"kB": 1e3, "MB": 1e6}[unit]

    alone, usual, large = needed("--no-mmproj"), needed(), needed("--image-max-tokens", 1024)
    assert alone + vl.mmproj.stat().st_size < usual < large / 2


def test_a_repository_brings_its_projector(vl, look, tmp_path):
    text = look(vl.gguf).stdout
    with mock_hub.Hub() as hub:
        files = {"M-Q4_K_M.gguf": vl.gguf.read_bytes(), "mmproj-F16.gguf": vl.mmproj.read_bytes()}
        hub.publish("org/gguf", files | {"mmproj-Q8_0.gguf": b"unwanted"})
        hub.publish("org/deep", {name.replace("M-", "Q4_K_M/M-"): data for name, data in files.items()})
        hub.publish("org/source", {path.name: path.read_bytes() for path in vl.folder.iterdir()})
        env = {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_CACHE": tmp_path / "hub",
            "HF_HOME": tmp_path,
            "HF_HUB_OFFLINE": 0,
        }
        assert look("org/gguf", env=env).stdout == look("org/source:f32", env=env).stdout == text
        assert look("org/deep", env=env).stdout == text
        assert not hub.asked("Q8_0")
    assert look("org/gguf", env=env | {"HF_HUB_OFFLINE": 1}).stdout == text


def test_a_tower_that_cannot_be_converted_leaves_the_text_model(vl, look, tmp_path):
    folder = shutil.copytree(vl.folder, tmp_path / "odd")
    config = json.loads((folder / "config.json").read_text())
    for change, words in [
        ({"spatial_merge_size": 3}, "spatial_merge_size must be 2"),
        ({"depth": 3}, "blocks.3.* has no place"),
        ({"depth": 5}, "blocks.4.* is missing"),
        ({"intermediate_size": 64}, "linear_fc1.* does not fit"),
        ({"deepstack_visual_indexes": [2, 0]}, "ascending"),
    ]:
        (folder / "config.json").write_text(
            json.dumps(config | {"vision_config": config["vision_config"] | change})
        )
        message = ingot("convert", folder, "-o", tmp_path / "odd.gguf", status=1).stderr
        assert re.search(f"{words}.*--mmproj-type none", message) and not list(tmp_path.glob("*.gguf"))
    ingot("convert", folder, "-o", tmp_path / "odd.gguf", "--mmproj-type", "none")
    assert [path.name for path in tmp_path.glob("*.gguf")] == ["odd.gguf"]
    assert "will take no images" in look(folder, input="Hi\n").stderr


def test_the_chat_page_attaches_images(server, tmp_path):
    (tmp_path / "wide.png").write_bytes(WIDE)
    (tmp_path / "tall.jpg").write_bytes(TALL)
    with Browser(tmp_path / "profile") as page:
        page.open(server.url)
        page.run("$('max-tokens').value = 3")
        page.choose_files("#files", tmp_path / "wide.png", tmp_path / "tall.jpg")
        page.wait("$('attached').children.length == 2")
        page.type("#prompt", "Alike?")
        page.wait("$('stop').hidden")
        assert page.run("$('notice').textContent") == "" and "token" in page.all(".figures")[0]
        assert page.all(".user img", "naturalWidth") == [200, 330]
