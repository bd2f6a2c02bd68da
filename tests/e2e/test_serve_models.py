"""Several models in one server, and what a model's own files say about sampling."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import CHAT, COMPLETIONS, HELLO, PATIENCE, Server, answers, wait_until
from support import ingot

REQUEST = {"prompt": "Hello", "seed": 1, "max_tokens": 20, "ignore_eos": True, "logprobs": 1}
FLAGS = ["-c", 256, "--pool-tokens", 256]


@pytest.fixture(scope="module")
def models(chat_folder, tmp_path_factory):
    """Three files that differ in their weights' type, named a, b and c."""
    paths = [tmp_path_factory.mktemp("models") / f"{name}.gguf" for name in "abc"]
    for path, quant in zip(paths, ("f16", "bf16", "q8_0"), strict=True):
        # A GPU would turn plain bf16 into the f16 model.
        differing = ["--tensor-type", "attn_v=q8_0"] if quant == "bf16" else []
        ingot("convert", chat_folder, "-q", quant, *differing, "-o", path)
    return paths


def budget_for(models, count):
    """Room for that many models with their pools, and not for one more."""
    complaint = ingot("serve", models[0], "--port", 0, *FLAGS, "--memory-budget", 1, status=1).stderr
    number, unit = complaint.split("needs ")[1].split()[:2]
    return int(float(number) * {"kB": 1e3, "MB": 1e6}[unit] * (count + 0.3))


def loaded(server):
    return "".join(model["id"] for model in server.get("/v1/models").json["data"] if model["loaded"])


def test_models_load_on_demand_and_the_least_recently_used_goes(models):
    with Server(*models, *FLAGS, "--memory-budget", budget_for(models, 2)) as server:
        assert loaded(server) == "a" and server.get("/v1/models/c").json["loaded"] is False
        for name, expected in [("b", "ab"), ("a", "ab"), ("c", "ac"), ("b", "bc"), (None, "ab")]:
            assert server.complete(**REQUEST, model=name)["model"] == (name or "a")
            server.wait_for("connections", 1)
            assert loaded(server) == expected


def test_models_take_turns_under_load(models):
    with Server(*models, *FLAGS, "--memory-budget", budget_for(models, 1)) as server:

        def ask(name):
            reply = server.complete(**REQUEST, model=name)
            assert len(loaded(server)) <= 1
            return answers(reply)

        expected = [ask(name) for name in "abc"]
        assert expected[0] != expected[1] != expected[2]
        with ThreadPoolExecutor(8) as clients:
            assert list(clients.map(ask, "abc" * 10)) == expected * 10


def test_the_budget_counts_a_draft_model(models):
    flags = [models[0], *FLAGS, "--memory-budget", budget_for(models, 1), "--draft", models[1]]
    assert "raise --memory-budget" in ingot("serve", *flags, "--port", 0, status=1, timeout=PATIENCE).stderr
    with Server(*flags, "--no-speculation"), Server(*flags, "--memory-budget", budget_for(models, 2)):
        pass


def test_a_draft_models_cache_comes_out_of_the_pool(models):
    """In host memory: a GPU has room for the largest pool that so small a model gets."""

    def pool(*flags):
        with Server(models[0], "-c", 256, "-ngl", 0, *flags) as server:
            return int(server.log.split("a pool of ")[1].split(",")[0])

    assert 0.3 < pool("--draft", models[1]) / pool() < 0.7


def test_a_request_can_name_only_a_listed_model(models):
    with Server(*models[:2], "-c", 256, env={"HF_HUB_OFFLINE": "1"}) as server:
        for name in (str(models[2]), str(models[0]), "c", "org/repo"):
            for path in (COMPLETIONS, "/tokenize"):
                assert server.post(path, {**REQUEST, "model": name}).refusal(404)["code"] == "model_not_found"
            assert server.get(f"/v1/models/{name}").refusal(404)
        assert server.complete(**REQUEST, model="b") and loaded(server) == "ab"


def test_a_model_that_fails_to_load_leaves_the_others_working(models, tmp_path):
    gone = shutil.copy(models[1], tmp_path / "gone.gguf")
    with Server(models[0], gone, *FLAGS) as server:
        gone.unlink()
        error = server.post(COMPLETIONS, {**REQUEST, "model": "gone"}).refusal(503)
        assert str(tmp_path) not in error["message"]
        wait_until(lambda: str(gone) in server.log, "the cause in the log")
        assert server.complete(**REQUEST, model="a")


def test_sampling_defaults_come_from_generation_config(chat_folder, tmp_path):
    folder = shutil.copytree(chat_folder, tmp_path / "tuned")
    (folder / "generation_config.json").write_text(
        json.dumps({"do_sample": True, "temperature": 0.5, "top_k": 3})
    )
    with Server(folder, *FLAGS) as server:
        default = server.complete(**REQUEST)
        assert default["model"] == "tuned"
        assert answers(default) == answers(server.complete(**REQUEST, temperature=0.5, top_k=3))
        assert answers(default) != answers(server.complete(**REQUEST, temperature=1, top_k=0))


def test_a_templates_variables_and_refusals_reach_the_client(chat_model, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ text if text is defined else raise_exception('no text') }}")
    with Server(chat_model, *FLAGS, "--chat-template-file", tmp_path / "t.jinja") as server:
        assert "no text" in server.post(CHAT, {"messages": HELLO}).refusal(400)["message"]
        reply = server.chat(chat_template_kwargs={"text": "a b c"}, max_tokens=1)
        assert reply["usage"]["prompt_tokens"] == server.call("/tokenize", content="a b c")["count"]
