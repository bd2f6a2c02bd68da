"""`mpirun ingot serve`: the same answers as from one process, and a clear end when a stage fails."""

import json
import os
import shlex
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import tiny_towers
from cluster_support import (
    NO_PAUSES,
    Hosts,
    Job,
    complaint,
    flip_byte,
    manifest_path,
    needs_mpi,
    refusal_to_start,
    split,
    swap,
)
from convert_support import make_model
from mock_hub import Hub
from pictures import encoded, picture
from serving import COMPLETIONS, ENDLESS, Reply, Server, answers, cached_tokens, random_tokens
from support import BUILD, ingot
from tiny_vision import Reference, user

pytestmark = needs_mpi

REFERENCE = "hf://acme/tiny@main/model.gguf"
TIMEOUT, GRACE = 2, 4  # a silent stage ends the job within their sum
PROGRAM_BYTES = 38e6  # ingot and Open MPI take 29 MB with no model, and a second stage would add 40
SLACK = 10  # for mpirun to clear up, on a busy machine

KINDS = {
    "dense": ("llama-tied", {"num_hidden_layers": 3}),
    "moe": ("qwen3-moe", {"num_hidden_layers": 3}),
    "hybrid": ("qwen3.5", {}),
    "windows": ("gemma4-small", {}),
}


def request(seed, **extra):
    sampled = {"seed": seed, "temperature": 1, "max_tokens": 24, "ignore_eos": True, "logprobs": 5}
    return {"prompt": random_tokens(seed, 20 + 25 * seed), **sampled, **extra}


# With logprobs or a constraint, logits come back to the first stage. Without, the last one draws.
SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["yes", "no"]}}}
REQUESTS = [request(seed) for seed in range(4)] + [
    request(4, logprobs=None, top_k=20),
    request(5, logprobs=None, n=2),
    request(6, echo=True),
    request(7, response_format=SCHEMA, ignore_eos=False),
]


def ask_together(server):
    with ThreadPoolExecutor(len(REQUESTS)) as users:
        return list(users.map(lambda body: answers(server.complete(**body)), REQUESTS))


@pytest.mark.parametrize("kind", KINDS)
def test_any_number_of_stages_gives_the_same_bits(kind, tmp_path):
    name, changes = KINDS[kind]
    variant, model = tiny.VARIANTS[name], tmp_path / "model.gguf"
    tiny.save_model(
        tiny.Variant(variant.model_type, variant.config | changes, base=variant.base), tmp_path / "hf"
    )
    ingot("convert", tmp_path / "hf", "-q", "q8_0", "-o", model)
    with Server(model, "--no-prefix-cache", "-t", 1) as whole:
        expected = [answers(whole.complete(**body)) for body in REQUESTS]
    assert json.loads(expected[-1][0][0]) in ("yes", "no")
    for count in (1, 2, 3):
        split(model, tmp_path / str(count), count)
        flags = (tmp_path / str(count), "-b", 48, "--cache-dir", tmp_path / "cache")
        with Job(count, *flags, *(["--draft", model] if count == 2 else [])) as job:
            assert ask_together(job) == expected
            assert job.metric("disk_tokens_total") == 0
            again = job.complete(**REQUESTS[4])
            assert answers(again) == expected[4] and cached_tokens(again) >= 64
            assert answers(job.complete(**REQUESTS[5])) == expected[5]
    with Job(3, *flags) as restarted:
        from_disk = restarted.complete(**REQUESTS[3])
        assert answers(from_disk) == expected[3] and cached_tokens(from_disk) >= 64


def test_images_keep_their_places_in_later_stages(tmp_path):
    model, projector = tmp_path / "m.gguf", tmp_path / "mmproj-m-f32.gguf"
    ingot("convert", Reference("qwen3_vl", tmp_path / "hf").folder, "-q", "f32", "-o", model)
    assert_stages_see_images(model, projector, tmp_path)


def assert_stages_see_images(model, projector, tmp_path):
    split(model, tmp_path / "stages", 2)
    messages = [user("Is ", encoded(picture(200, 110, 1)), " nice?")]
    with Server(model) as whole, Job(2, tmp_path / "stages", "--mmproj", projector) as job:
        ours, theirs = (server.chat(messages, seed=1, max_tokens=6, logprobs=True) for server in (job, whole))
    assert ours["choices"] == theirs["choices"]


def test_an_images_tokens_attend_to_each_other_in_later_stages(tmp_path):
    model, projector = tmp_path / "m.gguf", tmp_path / "mmproj-m-f32.gguf"
    tiny_towers.MODELS["gemma3"].save(tmp_path / "hf")
    ingot("convert", tmp_path / "hf", "-q", "f32", "-o", model)
    assert_stages_see_images(model, projector, tmp_path)


def test_per_layer_embeddings_take_no_images_in_stages(tmp_path):
    tiny_towers.MODELS["gemma4-small"].save(tmp_path / "hf")
    ingot("convert", tmp_path / "hf", "-q", "f32", "-o", tmp_path / "m.gguf")
    split(tmp_path / "m.gguf", tmp_path / "stages", 2)
    with Job(2, tmp_path / "stages", "--mmproj", tmp_path / "mmproj-m-f32.gguf") as job:
        refusal = job.post("/v1/chat/completions", {"messages": [user(encoded(picture(20, 20)))]}).refusal(
            400
        )
    assert "one device" in refusal["message"]


def test_each_rank_downloads_only_its_stage_and_sleeps_when_idle(chat_model, tmp_path):
    with Hub() as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        contents = {"model.gguf": chat_model.read_bytes()}
        hub.publish("acme/tiny", contents)
        split(REFERENCE, tmp_path / "up", 2, env=env | {"HF_HOME": tmp_path / "home"})
        uploads = {
            str(p.relative_to(tmp_path / "up")): p.read_bytes() for p in (tmp_path / "up").rglob("*.*")
        }
        assert "shards/split-4f70024f1c76fa01/stage-00001.gguf" in uploads
        hub.publish("acme/tiny", contents | uploads)
        with Job(2, REFERENCE, env=env) as job, Server(chat_model) as whole:
            ours, theirs = (server.chat(seed=1, max_tokens=9, logprobs=True) for server in (job, whole))
            assert ours["choices"] == theirs["choices"] and ours["model"] == REFERENCE
            for rank in (0, 1):
                assert job.downloads(rank) == [f"stage-0000{rank}.gguf", f"stage-0000{rank}.json"]
            time.sleep(1)
            before = [job.cpu_seconds(rank) for rank in (0, 1)]
            time.sleep(0.5)
            assert all(job.cpu_seconds(rank) - before[rank] < 0.025 for rank in (0, 1))


def test_the_wrong_number_of_ranks(chat_model, tmp_path):
    split(chat_model, tmp_path, 2)
    assert "wrong stage count: the split has 2, not 3" in refusal_to_start(3, tmp_path)


def break_during_requests(job, harm):
    """Gives the job's log, once a streamed and a plain request have been told and the job has ended."""
    with (
        job.begin(COMPLETIONS, ENDLESS | {"stream": True}) as stream,
        job.begin(COMPLETIONS, ENDLESS) as plain,
    ):
        job.wait_for("sequences_running", 2)
        harm()
        started = time.monotonic()
        message = Reply.read(stream).events[-1]["error"]["message"]
        assert "stage" in message and Reply.read(plain).refusal(500)["message"] == message
    log = job.failure()
    assert time.monotonic() - started < TIMEOUT + GRACE + SLACK
    return log


@pytest.mark.parametrize(
    "number, words", [(signal.SIGSTOP, "stage 1 has been silent"), (signal.SIGTERM, "stage 1: was stopped")]
)
def test_a_stage_stops(chat_model, tmp_path, number, words):
    split(chat_model, tmp_path, 2)
    with Job(2, tmp_path, "--stage-timeout", TIMEOUT, env=NO_PAUSES) as job:
        assert words in break_during_requests(job, lambda: os.kill(job.pid(1), number))


def test_one_rank_has_a_gpu_and_it_fails(chat_model, tmp_path):
    split(chat_model, tmp_path, 2)
    gpu = f"export LD_LIBRARY_PATH={shlex.quote(str(BUILD / 'tests/fake_gpu_libraries'))}"
    prelude = f'[ "$OMPI_COMM_WORLD_RANK" = 0 ] || {gpu}'
    with Job(2, tmp_path, "-c", 512, env={"FAKE_GPU_FAULT_AT": "20"}, prelude=prelude) as job:
        assert job.complete("hello", max_tokens=4, ignore_eos=True)["usage"]["completion_tokens"] == 4
        reply = job.post(COMPLETIONS, {"prompt": "hello", "max_tokens": 50, "ignore_eos": True})
        assert "stage 1: the fake GPU failed" in reply.refusal(500)["message"]
        assert complaint(job.failure()) == "ingot: stage 1: the fake GPU failed"


def test_a_stage_stops_while_the_job_is_idle(chat_model, tmp_path):
    split(chat_model, tmp_path, 2)
    with Job(2, tmp_path, "--stage-timeout", TIMEOUT, env=NO_PAUSES) as job:
        os.kill(job.pid(1), signal.SIGSTOP)
        assert "stage 1 has been silent" in complaint(job.failure())


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A model that dwarfs the program, and its three stages."""
    folder = tmp_path_factory.mktemp("large")
    sizes = {"hidden_size": 512, "intermediate_size": 6144, "num_hidden_layers": 3, "vocab_size": 320}
    heads = {
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "max_position_embeddings": ENDLESS["max_tokens"],
    }
    make_model.make_model(folder / "hf", "smollm2-135m", **sizes, **heads)
    ingot("convert", folder / "hf", "-q", "f32", "-o", folder / "model.gguf")
    return folder / "model.gguf", split(folder / "model.gguf", folder, 3)


@pytest.fixture
def hosts(large, tmp_path):
    with Hosts(tmp_path, 3) as made:
        made.shards = [made.give(index, stage) for index, stage in enumerate(large[1])]
        yield made


def job_on(hosts, timeout=TIMEOUT):
    return Job(3, hosts.disk, "-b", 32, "--stage-timeout", timeout, hosts=hosts)


def test_across_hosts_until_a_stage_is_killed(large, hosts):
    model, stages = large
    with Server(model) as whole, job_on(hosts) as job:
        before = hosts.bytes_sent(1)
        assert answers(job.complete(**request(0))) == answers(whole.complete(**request(0)))
        assert hosts.bytes_sent(1) - before > 40 * 512 * 4, "the activations did not cross the network"
        for rank, stage in enumerate(stages):
            assert f"stage {rank} on node{rank}" in job.log
            visible = os.listdir(f"/proc/{job.pid(rank)}/root{hosts.disk}/shards/{stage['split_id']}")
            assert sorted(visible) == [stage["path"].name, manifest_path(stage).name]
            assert stage["bytes"] < job.status(rank, "VmHWM") * 1024 < stage["bytes"] + PROGRAM_BYTES
        break_during_requests(job, lambda: os.kill(job.pid(1), signal.SIGKILL))


def test_a_link_is_cut(hosts):
    """mpirun gives the host up before the stage's timeout has passed, as docs/cluster.md arranges."""
    with job_on(hosts, timeout=15) as job:
        assert "has been silent" in break_during_requests(job, lambda: hosts.cut(2))


def test_two_hosts_have_each_others_shards(hosts):
    swap(hosts.shards[1], hosts.shards[2])
    assert "wrong stage index" in refusal_to_start(3, hosts.disk, hosts=hosts)


def test_a_byte_is_flipped(hosts):
    flip_byte(hosts.shards[2], -1000)
    error = refusal_to_start(3, hosts.disk, hosts=hosts)
    assert "stage 2: " in error and "wrong content hash" in error
