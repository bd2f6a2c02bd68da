"""For every family: batches, preemption, caches and speculation change no token or log probability."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import tiny
from convert_support import convert, make_model
from serving import Server, answers, cached_tokens, random_tokens
from support import ingot, outside_data
from test_placement import FAKE

END = tiny.VOCABULARY - 1
HEADER = [END - 2, 60, 61, END - 3, 62]  # of a reply, which opens its thinking
FEW_WORDS = {str(token): 30 for token in (70, 71, 72)}  # so that a random model repeats itself


def kind_of(variant):
    """Variants of one kind have the same layers, and hold their state in the same way."""
    words = ("window", "shared_layers", "moe_block")
    return variant.model_type, *(
        key for key, on in variant.config.items() if on and any(w in key for w in words)
    )


KINDS = {kind_of(variant): name for name, variant in tiny.VARIANTS.items() if not name.endswith("-tower")}


def turn(messages, seed=0, **extra):
    """A conversation whose earlier replies have lost their thinking. Three messages outgrow any window."""
    prompt = [token for index in range(messages) for token in [*random_tokens(seed + index, 99), END]]
    sampled = {"seed": seed, "temperature": 1, "max_tokens": 40, "ignore_eos": True, "logprobs": 3}
    return {"prompt": prompt + HEADER, **sampled, **extra}


REQUESTS = [
    turn(3, logit_bias=FEW_WORDS),
    turn(4, logit_bias=FEW_WORDS, frequency_penalty=0.2),
    turn(3, seed=10, n=2),
    turn(1, seed=20, temperature=0, logprobs=None, max_tokens=150),
    turn(1, seed=30, logit_bias=FEW_WORDS, max_tokens=150, n=4),  # more than the small pool holds
]


@dataclass
class Family:
    source: Path
    gguf: Path
    alone: list

    @classmethod
    def of(cls, source):
        family = cls(source, convert(source, source.with_name("model.gguf"), "q8_0"), [])
        with family.serve("--no-prefix-cache", "--no-speculation") as server:
            family.alone = [answers(server.complete(**body)) for body in REQUESTS]
            assert server.metric("drafted_tokens_total") == 0
        return family

    def serve(self, *flags, env=None):
        return Server(self.gguf, "-c", 512, "-t", 1, *flags, env=env)

    def check(self, server, index):
        """Returns how many tokens came from a cache."""
        reply = server.complete(**REQUESTS[index])
        assert answers(reply) == self.alone[index]
        return cached_tokens(reply)

    def check_mtp_drafts(self):
        with self.serve("--spec-type", "draft-mtp", "--draft-min", 3, "--draft-max", 3) as server:
            assert [self.check(server, index) for index in (0, 1, 2)] == [0, 300, 0]
            assert 0 < server.metric("accepted_tokens_total") < server.metric("drafted_tokens_total")


@pytest.fixture(scope="module", params=sorted(KINDS.values()))
def family(request, tmp_path_factory):
    folder, variant = tmp_path_factory.mktemp(request.param), tiny.VARIANTS[request.param]
    if "n_positions" in variant.base:
        variant = replace(variant, base=variant.base | {"n_positions": 512})
    tiny.save_model(variant, folder / "source")
    return Family.of(folder / "source")


def check_until_preempted(family, server):
    """That request's choices outgrow the pool, unless one gets far ahead of another."""
    for _ in range(10):
        family.check(server, 4)
        if server.metric("preemptions_total"):
            return
    pytest.fail("nothing was preempted")


def test_among_others_with_drafts_and_preemption(family):
    flags = ["--pool-tokens", 576, "-b", 37, "-t", 2, "--draft-min", 5]
    with family.serve(*flags) as server, ThreadPoolExecutor(8) as clients:
        list(clients.map(lambda index: family.check(server, index), [4, 3, 3, 0, 1, 2]))
        check_until_preempted(family, server)
        assert 0 < server.metric("accepted_tokens_total") < server.metric("drafted_tokens_total")


@pytest.mark.skipif("INGOT_SERVE_ARGS" in os.environ, reason="hardware: a real GPU overlaps in every test")
@pytest.mark.parametrize("family", ["qwen3.5", "gemma4"], indirect=True)
def test_steps_that_overlap_as_on_a_gpu(family):
    with (
        family.serve("--pool-tokens", 576, "--device", "cuda", env=FAKE) as server,
        ThreadPoolExecutor(8) as clients,
    ):
        list(clients.map(lambda index: family.check(server, index), [4, 3, 3, 0, 1, 2]))
        check_until_preempted(family, server)


@pytest.mark.parametrize("family", ["qwen3"], indirect=True)
@pytest.mark.parametrize("rows", [16, 37, 512])
def test_echo_changes_no_sampled_token(family, rows):
    with family.serve("-b", rows) as server:
        echoed = server.complete(**REQUESTS[0], echo=True)["choices"][0]["logprobs"]
    plain = family.alone[0][0][1]
    assert echoed["token_logprobs"][-40:] == plain["token_logprobs"]


def test_a_follow_up_resumes_from_memory_and_from_disk(family, tmp_path):
    with family.serve("--cache-dir", tmp_path, "--draft-min", 5) as server:
        assert family.check(server, 0) == 0
        assert family.check(server, 1) >= 300
        assert family.check(server, 0) == 304
        assert family.check(server, 2) == 0
    with family.serve("--cache-dir", tmp_path) as server:
        assert family.check(server, 1) == server.metric("disk_tokens_total") == 404
        assert family.check(server, 2) == 304


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "gemma4"], indirect=True)
def test_a_draft_model_changes_nothing(family):
    draft = convert(family.source, family.source.with_name("draft.gguf"), "q4_0")
    with family.serve(
        "-md", draft, "--spec-type", "draft-simple", "--draft-min", 3, "--draft-max", 3
    ) as server:
        family.check(server, 0)
        assert family.check(server, 1) >= 300
        family.check(server, 3)
        assert 0 < server.metric("accepted_tokens_total") < server.metric("drafted_tokens_total")


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """With a multi-token-prediction head, which transformers does not save."""
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 4,
        "vocab_size": tiny.VOCABULARY,
    }
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "num_attention_heads": 2}
    return Family.of(
        make_model.make_model(tmp_path_factory.mktemp("hybrid") / "source", "qwen3.5-2b", **sizes, **heads)
    )


def test_a_published_template_that_drops_the_thinking_resumes(hybrid, tmp_path):
    source = outside_data("templates", "Qwen3.5-4B.jinja").read_text()
    template = tmp_path / "template.jinja"  # with the tiny vocabulary's control tokens
    template.write_text(
        source.replace("<|im_start|>", "<|start_header_id|>").replace("<|im_end|>", make_model.EOS)
    )
    messages = [{"role": "user", "content": "Tell me about bronze. " * 5}]
    with hybrid.serve("--chat-template-file", template) as server:
        for _ in range(2):
            known = server.chat(messages, max_tokens=8)["usage"]["prompt_tokens"]
            messages += [
                {"role": "assistant", "content": "It is an alloy.", "reasoning_content": "Copper and tin."},
                {"role": "user", "content": "Go on."},
            ]
            header = len("\n assistant\n<think>\n")  # in bytes, which the tiny vocabulary hardly merges
            assert known - header <= cached_tokens(server.chat(messages, max_tokens=8)) < known


def test_a_prediction_head_changes_nothing(hybrid, tmp_path):
    flags = [
        "--cache-dir",
        tmp_path / "cache",
        "--spec-type",
        "draft-mtp",
        "--draft-min",
        2,
        "--draft-max",
        2,
    ]
    with hybrid.serve(*flags) as server:
        assert [hybrid.check(server, index) for index in (0, 1, 2)] == [0, 300, 0]
        assert 0 < server.metric("accepted_tokens_total") < server.metric("drafted_tokens_total")
    with hybrid.serve(*flags) as server:
        assert hybrid.check(server, 1) == 404


def test_the_budget_counts_a_prediction_head(hybrid):
    def needs(*flags):
        flags = ["--port", 0, "--memory-budget", 1, "--pool-tokens", 1 << 16, *flags]
        return float(ingot("serve", hybrid.gguf, *flags, status=1).stderr.split("needs ")[1].split(" MB")[0])

    assert needs() > 1.5 * needs("--no-speculation")  # one layer in its four has pages


def test_drafts_keep_to_a_grammar_and_its_stops(chat_model):
    body = {"seed": 1, "temperature": 1, "max_tokens": 200, "logprobs": True}
    bodies = [
        body | {"grammar": 'root ::= ("abcabd" | "abcabe")+ "never so long"{9}'},
        body | {"logit_bias": FEW_WORDS, "stop": "ghighi"},
    ]
    replies = []
    for flags in (["--no-speculation"], ["--draft-min", 8]):
        with Server(chat_model, "-c", 512, *flags) as server:
            replies.append([server.chat(**body)["choices"] for body in bodies])
            assert (server.metric("accepted_tokens_total") > 0) == ("--draft-min" in flags)
    assert replies[0] == replies[1]


def test_a_draft_model_with_other_tokens_is_refused(chat_model, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 300}
    folder = make_model.make_model(
        tmp_path / "other", "smollm2-135m", **sizes, num_attention_heads=1, num_key_value_heads=1
    )
    draft = convert(folder, tmp_path / "other.gguf", "q8_0")
    for flags, words in [
        (["--draft", draft], "the same tokenizer"),
        (["--spec-type", "draft-simple"], "name one with --draft"),
        (["--spec-type", "draft-mtp"], "no multi-token-prediction head"),
    ]:
        assert words in ingot("run", chat_model, "-p", "x", *flags, status=2).stderr
