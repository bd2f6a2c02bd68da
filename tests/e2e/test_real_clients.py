"""Codex, Claude Code, litellm and LangChain themselves, against a scripted model.

Opt-in: INGOT_CLIENTS names a virtual environment with tests/requirements-clients.txt. These programs call
home, so they and the server run in a network namespace that has only loopback, with an empty environment.
"""

import json
import os
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
from scripted import CONTEXT, call, scripted_model
from serving import Server, wait_until
from support import ROOT, run

CLIENTS = os.environ.get("INGOT_CLIENTS")
pytestmark = pytest.mark.skipif(not CLIENTS, reason="opt-in: INGOT_CLIENTS is not set")

PATH = "PATH=/usr/sbin:/usr/bin:/sbin:/bin"
ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
# Each word reaches the model only through the result of the call before it.
NOTES = {"first.txt": "marigold", "second.txt": "juniper"}
ANSWER = "I have read both notes."
TEMPLATES = ["generic", "Qwen-Qwen2.5-7B-Instruct"]


class Sandbox:
    """A server in its own network namespace, and a scratch home for the clients that join it there."""

    def __init__(self, server, home):
        self.server, self.home = server, home

    def run(self, *command, status=0, **variables):
        enter = ["--target", self.server.process.pid, "--net", "--user", "--preserve-credentials"]
        settings = [f"{name}={value}" for name, value in {"HOME": self.home, **variables}.items()]
        return run(
            "nsenter",
            *enter,
            "env",
            "-i",
            PATH,
            *settings,
            *command,
            cwd=self.home / "work",
            status=status,
            timeout=120,
        )

    def turns(self, path, count):
        """The tokens of each prompt that was answered at the path, and how many of them were cached."""

        def logged():
            return re.findall(rf"POST {path} 200 .* prompt=(\d+) cached=(\d+)", self.server.log)

        wait_until(lambda: len(logged()) >= count, "the log's lines")
        return [(int(prompt), int(cached)) for prompt, cached in logged()]


@contextmanager
def sandbox(tmp_path, script, *flags, template="generic"):
    model = scripted_model(tmp_path / "model", template, script)
    home = tmp_path / "home"
    (home / "work").mkdir(parents=True)
    for name, word in NOTES.items():
        (home / "work" / name).write_text(word)
    launcher = ["env", "-i", PATH, f"INGOT_CACHE={tmp_path / 'cache'}", *ISOLATED]
    with Server(
        model, "-q", "f32", "--alias", "local", "--api-key", "dummy", *flags, launcher=launcher
    ) as server:
        box = Sandbox(server, home)
        addresses = json.loads(box.run("ip", "-json", "address", "show", "up").stdout)
        assert [device["ifname"] for device in addresses] == ["lo"]
        yield box


def installed(pattern):
    (program,) = Path(CLIENTS).resolve().glob(f"lib/*/site-packages/{pattern}")
    return program


def codex(box, *settings, before=(), status=0):
    """Runs it with the settings of docs/clients.md."""
    page = (ROOT / "docs" / "clients.md").read_text()
    config = re.search(r"```toml\n(.*?)```", page, re.S)[1].replace("http://127.0.0.1:8080", box.server.url)
    (box.home / ".codex").mkdir()
    (box.home / ".codex" / "config.toml").write_text(config)
    command = [*before, installed("codex_cli_bin/bin/codex"), "exec", "--skip-git-repo-check", *settings]
    return box.run(*command, "Read the notes.", INGOT_API_KEY="dummy", status=status)


def claude_code(box, status=0, **more):
    """Runs it with the variables of docs/clients.md."""
    page = (ROOT / "docs" / "clients.md").read_text()
    variables = dict(re.findall(r"^export ((?:ANTHROPIC|CLAUDE)_\w+)=(\S+)", page, re.M))
    variables |= {"ANTHROPIC_BASE_URL": box.server.url, "ANTHROPIC_AUTH_TOKEN": "dummy", **more}
    program = installed("claude_agent_sdk/_bundled/claude")
    return box.run(program, "-p", "Read the notes.", "--allowedTools", "Bash", status=status, **variables)


def check_cache_hits(turns, count):
    print("prompt and cached tokens:", turns)
    assert len(turns) == count
    for (earlier, _), (_, cached) in zip(turns, turns[1:], strict=False):
        assert cached >= earlier - 1  # all but the cue


def reading(tool, key):
    replies = [f"Let me look.\n{call(tool, **{key: f'cat {name}'})}" for name in NOTES]
    return dict(zip(["", *NOTES.values()], [*replies, ANSWER], strict=True))


@pytest.mark.parametrize("template", TEMPLATES)
def test_codex_finishes_a_tool_loop(tmp_path, template):
    with sandbox(tmp_path, reading("exec_command", "cmd"), template=template) as box:
        assert codex(box).stdout.strip() == ANSWER
        check_cache_hits(box.turns("/v1/responses", 3), 3)


@pytest.mark.parametrize("template", TEMPLATES)
def test_claude_code_finishes_a_tool_loop(tmp_path, template):
    with sandbox(tmp_path, reading("Bash", "command"), template=template) as box:
        assert claude_code(box).stdout.strip() == ANSWER
        check_cache_hits(box.turns("/v1/messages", 3), 3)


def test_claude_code_loads_a_deferred_tool_and_keeps_the_cache(tmp_path):
    script = {
        "": call("ToolSearch", query="select:CronList", max_results=1),
        '{"name":"CronList"': call("CronList"),
        "No scheduled jobs": ANSWER,
    }
    with sandbox(tmp_path, script, template=TEMPLATES[1]) as box:
        assert claude_code(box, ENABLE_TOOL_SEARCH="true").stdout.strip() == ANSWER
        check_cache_hits(box.turns("/v1/messages", 3), 3)


def test_codex_waits_longer_than_its_idle_timeout(tmp_path):
    """Another request holds the only place for 12 seconds, and Codex allows 8 between two events."""
    busy = json.dumps({"prompt": ["x"] * 100, "max_tokens": CONTEXT, "ignore_eos": True})
    with sandbox(tmp_path, {"": ANSWER}, "--parallel", 1) as box:
        curl = f"curl -s -m 12 -H 'x-api-key: dummy' -d '{busy}' {box.server.url}/v1/completions"
        hold = f'{curl} & sleep 0.5; exec "$@"'
        limits = ["stream_idle_timeout_ms=8000", "stream_max_retries=0"]
        settings = [f"--config=model_providers.ingot.{limit}" for limit in limits]
        assert codex(box, *settings, before=["sh", "-c", hold, "sh"]).stdout.strip() == ANSWER
        box.turns("/v1/responses", 1)
        assert float(re.search(r"/v1/responses 200 .* first_token=([\d.]+)", box.server.log)[1]) > 8


def test_the_agents_recognise_a_full_context(tmp_path):
    with sandbox(tmp_path, {"": ANSWER}, "-c", 512) as box:
        assert "Prompt is too long" in claude_code(box, status=1).stdout
        assert "ran out of room" in codex(box, status=1).stderr


OVERFLOW = """
import sys, litellm
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

url, talk = sys.argv[1], [{"role": "user", "content": "?" * 999}]

def expect(kind, ask):
    try:
        ask()
    except kind:
        print("recognised")

for provider, base in [("openai", f"{url}/v1"), ("hosted_vllm", f"{url}/v1"), ("anthropic", url)]:
    for stream in False, True:
        options = {"api_base": base, "api_key": "dummy", "stream": stream, "max_tokens": 9}
        name = f"{provider}/local"
        expect(litellm.ContextWindowExceededError, lambda: list(litellm.completion(name, talk, **options)))
for model in [
    ChatOpenAI(model="local", base_url=f"{url}/v1", api_key="dummy"),
    ChatOpenAI(model="local", base_url=f"{url}/v1", api_key="dummy", use_responses_api=True),
    ChatAnthropic(model="local", base_url=url, api_key="dummy"),
]:
    expect(ContextOverflowError, lambda: model.invoke(talk))
    expect(ContextOverflowError, lambda: list(model.stream(talk)))
"""


def test_litellm_and_langchain_recognise_a_full_context(tmp_path):
    with sandbox(tmp_path, {"": ANSWER}, "-c", 512) as box:
        python = Path(CLIENTS).resolve() / "bin" / "python"
        result = box.run(python, "-c", OVERFLOW, box.server.url, LITELLM_LOCAL_MODEL_COST_MAP="True")
        assert result.stdout.count("recognised") == 12
