"""Other people's clients against a real model."""

import pytest
from serving import Server
from support import SMOLLM2, hub_folder

openai = pytest.importorskip("openai")


@pytest.fixture(scope="module")
def server():
    with Server(hub_folder(SMOLLM2), "-c", 512, "--alias", SMOLLM2, "--api-key", "sesame") as running:
        yield running


def test_the_openai_client_holds_a_streamed_conversation(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesame", max_retries=0)
    assert [model.id for model in client.models.list()] == [client.models.retrieve(SMOLLM2).id] == [SMOLLM2]
    messages = []

    def say(text):
        messages.append({"role": "user", "content": text})
        request = {"model": SMOLLM2, "messages": messages, "temperature": 0, "max_completion_tokens": 24}
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
            pieces = [event.delta for event in stream if event.type == "content.delta"]
            final = stream.current_completion_snapshot
        assert len(pieces) > 2
        assert client.chat.completions.create(**request).choices[0].message.content == "".join(pieces)
        messages.append({"role": "assistant", "content": "".join(pieces)})
        return "".join(pieces), final.usage

    first, _ = say(
        "I am planning a trip to Europe next spring, and I like old cities. What is the capital of France?"
    )
    second, usage = say("And what is the capital of Italy?")
    assert "Paris" in first and "Rome" in second
    assert usage.prompt_tokens_details.cached_tokens > 0

    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model=SMOLLM2, messages=messages * 20)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_lm_eval_scores_a_task(server, monkeypatch):
    pytest.importorskip("lm_eval")
    from datasets import Dataset
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.evaluator import evaluate
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    questions = [
        {"text": "The capital of France is", "choices": ["Tokyo", "Paris", "Cairo"], "right": 1},
        {"text": "One, two, three, four,", "choices": ["five", "blue", "twenty"], "right": 0},
        {"text": "The opposite of hot is", "choices": ["table", "green", "cold"], "right": 2},
    ]
    task = {
        "task": "easy",
        "custom_dataset": lambda **_: {"test": Dataset.from_list(questions)},
        "test_split": "test",
        "num_fewshot": 0,
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    }
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    local_completions = LocalCompletionsAPI(
        f"{server.url}/v1/completions",
        tokenizer_backend="remote",
        auth_token="sesame",
        model=SMOLLM2,
        batch_size=4,
    )
    results = evaluate(local_completions, {"easy": ConfigurableTask(config=task)}, bootstrap_iters=0)
    assert results["results"]["easy"]["acc,none"] == 1
