"""RoPE types that depend on a sequence's length: LongRoPE and dynamic NTK scaling."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
from cluster_support import Job, needs_mpi, split
from convert_support import convert, edit_json
from measure_support import Teacher, measure
from serving import Server, answers, cached_tokens
from support import ROOT, ingot
from test_placement import FAKE

SHORT = 140  # the original context: past two cache pages, so that short sequences have some to share
TOKENS = tiny.random_tokens(200)
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 1}
LENGTHS = [135, 20, 130, SHORT, SHORT + 1, 200, 131]  # the replies to 135 and SHORT cross over


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    """The GGUF, and the transformers model."""
    folder = tmp_path_factory.mktemp("longrope")
    config = {"rope_parameters": tiny.LONG_ROPE, "original_max_position_embeddings": SHORT}
    model = tiny.save_model(tiny.Variant("phi3", config, base=tiny.PHI3), folder / "source")
    return convert(folder / "source", folder / "f32.gguf", "f32"), model


@pytest.fixture(scope="module")
def greedy_logprobs(phi3):
    """For each prompt length, from transformers run on the whole sequence for each token."""

    def reply(tokens):
        logprobs = []
        for _ in range(GREEDY["max_tokens"]):
            last = tiny.log_softmax(tiny.transformers_logits(phi3[1], tokens)[-1])
            tokens = [*tokens, int(last.argmax())]
            logprobs.append(last.max())
        return logprobs

    return {length: reply(TOKENS[:length]) for length in LENGTHS}


def check(server, expected, length):
    reply = server.complete(TOKENS[:length], **GREEDY)
    np.testing.assert_allclose(reply["choices"][0]["logprobs"]["token_logprobs"], expected[length], atol=1e-3)
    return reply


@pytest.mark.parametrize("length", [SHORT, SHORT + 1])
def test_a_prompt_has_the_factors_of_its_length_in_every_chunk(length, phi3, tmp_path):
    gguf, model = phi3
    ours = tiny.our_logits(gguf, TOKENS[:length], tmp_path, chunk=17)
    assert np.abs(ours - tiny.transformers_logits(model, TOKENS[:length])).max() < 1e-3


def test_caches_keep_short_and_long_sequences_apart(phi3, greedy_logprobs, tmp_path):
    flags = phi3[0], "--kv-type", "f32", "-b", 48, "--cache-dir", tmp_path
    with Server(*flags) as server:
        assert cached_tokens(check(server, greedy_logprobs, 130)) == 0
        assert cached_tokens(check(server, greedy_logprobs, 200)) == 0
        first = {length: check(server, greedy_logprobs, length) for length in LENGTHS}
        assert all(cached_tokens(first[length]) >= 128 for length in (131, SHORT + 1))
    with Server(*flags) as restarted:
        for length in (200, 130, 135):
            reply = check(restarted, greedy_logprobs, length)
            assert answers(reply) == answers(first[length]) and cached_tokens(reply) >= 128


def check_together(server, expected):
    with ThreadPoolExecutor(len(LENGTHS)) as users:
        list(users.map(lambda length: check(server, expected, length), LENGTHS))


def test_overlapped_steps_stop_at_the_switch(phi3, greedy_logprobs):
    with Server(phi3[0], "--kv-type", "f32", "--device", "cuda", env=FAKE) as server:
        check_together(server, greedy_logprobs)


def test_a_batch_mixes_lengths_and_a_draft_stops_at_the_switch(phi3, greedy_logprobs):
    with Server(phi3[0], "--kv-type", "f32", "--draft", phi3[0], "--draft-min", 6) as server:
        check(server, greedy_logprobs, 135)
        assert server.metric("drafted_tokens_total") > 0
        check_together(server, greedy_logprobs)


@needs_mpi
def test_mpi_stages_switch_together(phi3, greedy_logprobs, tmp_path):
    split(phi3[0], tmp_path / "stages", 2)
    with Job(2, tmp_path / "stages", "--kv-type", "f32", "-b", 48) as job:
        check_together(job, greedy_logprobs)


@pytest.mark.parametrize("length", [100, SHORT + 1])
def test_the_teacher_scores_a_passage_as_a_prompt_of_its_length(length, phi3, tmp_path):
    gguf, model = phi3
    text = "--corpus", ROOT / "bench" / "chat.txt", "--tokens", 200, "--length", length
    measure("teacher", gguf, *text, "-o", tmp_path / "t", cache=tmp_path / "cache")
    stored = Teacher.read(tmp_path / "t")
    assert max(len(tokens) for tokens, _ in stored.passages) == length
    exact = [tiny.transformers_logits(model, tokens)[prompt - 1 : -1] for tokens, prompt in stored.passages]
    np.testing.assert_allclose(stored.logits, np.concatenate(exact), atol=1e-3)


def test_dynamic_scaling_runs_up_to_the_length_where_it_starts(saved, tmp_path):
    from transformers import AutoModelForCausalLM

    folder = shutil.copytree(saved("llama")[0], tmp_path / "model")
    edit_json(
        folder / "config.json", rope_parameters=tiny.PLAIN_ROPE | {"rope_type": "dynamic", "factor": 4.0}
    )
    gguf, tokens = convert(folder, tmp_path / "ours.gguf", "f32"), tiny.random_tokens(256)
    expected = tiny.transformers_logits(AutoModelForCausalLM.from_pretrained(folder).eval(), tokens)
    assert np.abs(tiny.our_logits(gguf, tokens, tmp_path) - expected).max() < 1e-3
    timing = "-p", 4, "-n", 0, "-r", 1, "-t", 1, "--no-ceilings", "--json"
    assert json.loads(ingot("bench", gguf, "-c", 256, *timing).stdout)["results"]
    message = ingot("serve", gguf, "--port", 0, "-c", 257, status=2).stderr
    assert "dynamic RoPE" in message and "256 tokens" in message
