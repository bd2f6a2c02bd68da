"""Embeddings and reranking against transformers, sentence-transformers, llama.cpp and OpenAI's client."""

import json
import shutil
import string
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pytest
import tiny
from convert_support import edit_json, make_model
from serving import CHAT, COMPLETIONS, HELLO, Server
from support import hub_folder, ingot, llama_cpp_says

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
MINILM, MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TOLERANCE = 1e-3
START = 2  # [CLS]
QUERY = "How is an ingot made?"
TEXTS = [
    "Molten metal is poured into a mould and left to cool.",
    "Hi",
    "The café's crème brûlée costs €7, and 東京 is far away.",
    "A single crystal of silicon, grown slowly from a seed, is sliced into wafers and polished. " * 2,
    "Ingots are cast by pouring liquid steel into moulds.",
    "The train to Lyon leaves at noon.",
]
ENCODER = {key: value for key, value in tiny.DECODER.items() if key != "num_key_value_heads"}


@dataclass
class Variant:
    """`flat` names weights that the result must depend on."""

    model_type: str
    mode: str | None  # None: the folder has no modules.json
    flat: str
    config: dict = field(default_factory=lambda: ENCODER)
    normalizes: bool = False


VARIANTS = {
    "bert": Variant("bert", None, "token_type_embeddings.weight"),
    "bert-cls": Variant("bert", "cls", "position_embeddings.weight", ENCODER | {"type_vocab_size": 1}, True),
    "nomic": Variant("nomic_bert", "mean", "norm2.bias"),
    "qwen3": Variant("qwen3", "lasttoken", "k_norm.weight", tiny.DECODER | {"head_dim": 32}),
    "mistral": Variant("mistral", "mean", "input_layernorm.weight", tiny.DECODER | {"sliding_window": None}),
    "windowed": Variant("gemma3_text", "mean", "k_norm.weight", tiny.GEMMA3),
}
RANKER = Variant("bert", None, "", ENCODER | {"num_labels": 1})


def write_wordpiece(folder):
    pieces = string.ascii_lowercase + string.digits + string.punctuation
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces, *(f"##{c}" for c in pieces[:36])]
    (folder / "vocab.txt").write_text("\n".join(vocabulary) + "\n")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer"}))


def write_modules(folder, settings, *more):
    names = ["Transformer", "Pooling", *more]
    modules = [
        {"name": str(i), "path": f"{i}_{name}" if i else "", "type": f"sentence_transformers.models.{name}"}
        for i, name in enumerate(names)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(settings))


def save_model(variant, folder):
    import torch
    from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

    torch.manual_seed(0)
    settings = {"vocab_size": tiny.VOCABULARY, "initializer_range": 0.2, **variant.config}
    maker = AutoModelForSequenceClassification if variant is RANKER else AutoModel
    model = maker.from_config(
        AutoConfig.for_model(variant.model_type, **settings), attn_implementation="eager"
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.normal_(0.0 if name.endswith("bias") else 1.0, 0.3)
    model.save_pretrained(folder)
    if "bert" in variant.model_type:
        write_wordpiece(folder)
    else:
        make_model.write_tokenizer(folder, tiny.VOCABULARY)
    if variant.mode:
        write_modules(folder, {"pooling_mode": variant.mode}, *["Normalize"] * variant.normalizes)
    return model.eval().requires_grad_(False)


def convert(folder, path, quant="f32"):
    ingot("convert", folder, "-q", quant, "-o", path)
    return path


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("embeddings")


@pytest.fixture(scope="module")
def models(root):
    saved = {name: save_model(v, root / name) for name, v in (VARIANTS | {"ranker": RANKER}).items()}
    for name, variant in VARIANTS.items():
        tiny.copy_with_feature_off(tiny.Variant("", flat=variant.flat), root / name, root / f"{name}-off")
    for folder in list(root.iterdir()):
        convert(folder, folder.with_suffix(".gguf"))
    return saved


@pytest.fixture(scope="module")
def server(root, models, chat_model):
    """A batch of 100 rows is shorter than the longest input, which a decoder then takes in pieces."""
    paths = {path.stem: path for path in root.glob("*.gguf")} | {"chat": chat_model}
    aliases = [word for name in paths for word in ("--alias", name)]
    with Server(*paths.values(), *aliases, "--kv-type", "f32", "--batch-size", 100, "-c", 256) as running:
        yield running


def embed(server, model, inputs, **body):
    data = server.call(EMBEDDINGS, model=model, input=inputs, **body)["data"]
    assert [item["index"] for item in data] == list(range(len(data)))
    return np.array([item["embedding"] for item in data], np.float32)


def scores(server, model, documents):
    results = server.call(RERANK, model=model, query=QUERY, documents=documents, raw_scores=True)["results"]
    return np.array([result["relevance_score"] for result in sorted(results, key=lambda r: r["index"])])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_family_matches_transformers(server, models, name):
    import torch

    variant, inputs = VARIANTS[name], [tiny.random_tokens(count) for count in (tiny.LENGTH, 1, 64, 7)]
    inputs = [[START, *ids[1:]] for ids in inputs]
    rows = [models[name](torch.tensor([ids])).last_hidden_state[0].numpy() for ids in inputs]
    expected = np.array([{"cls": r[0], "lasttoken": r[-1]}.get(variant.mode, r.mean(0)) for r in rows])
    expected = unit(expected) if variant.normalizes else expected
    assert np.abs(embed(server, name, inputs) - expected).max() < TOLERANCE / 10
    assert np.abs(embed(server, f"{name}-off", inputs) - expected).max() > 10 * TOLERANCE


def test_one_context_for_several_models_is_clamped_for_each(root, models, chat_model):
    with Server(chat_model, root / "bert.gguf", "-c", 65536) as server:
        assert embed(server, "bert", TEXTS[:1]).any()
        lengths = [model["max_model_len"] for model in server.get("/v1/models").json["data"]]
        assert lengths == [65536, models["bert"].config.max_position_embeddings]


def test_a_cross_encoder_matches_transformers(server, models, root):
    from transformers import BertTokenizer

    tokenizer = BertTokenizer.from_pretrained(root / "ranker")
    pairs = [tokenizer(QUERY, text, return_tensors="pt", return_token_type_ids=True) for text in TEXTS]
    expected = np.array([models["ranker"](**pair).logits.item() for pair in pairs])
    untyped = np.array([models["ranker"](pair.input_ids).logits.item() for pair in pairs])
    assert (
        np.abs(scores(server, "ranker", TEXTS) - expected).max()
        < TOLERANCE
        < np.abs(untyped - expected).max() / 10
    )

    documents = [{"text": text} for text in TEXTS]
    reply = server.call(
        RERANK, model="ranker", query=QUERY, documents=documents, top_n=2, return_documents=True
    )
    assert reply["usage"]["total_tokens"] == sum(pair.input_ids.numel() for pair in pairs)
    assert reply["results"] == [
        {
            "index": i,
            "relevance_score": pytest.approx(1 / (1 + np.exp(-expected[i])), abs=1e-4),
            "document": documents[i],
        }
        for i in np.argsort(-expected)[:2]
    ]


def llama_cpp_result(path, text):
    flags = ["--embd-normalize", -1, "--embd-output-format", "array", "-t", 1, "-c", 256, "--no-warmup"]
    # Not JSON: a classifier's score is followed by stray values, which can be NaN.
    values = llama_cpp_says(r"\[\[([^][]+)\]\]", "llama-embedding", "-m", path, "-p", text, *flags)
    return np.array([float(value) for value in values.split(",")])


@pytest.mark.parametrize("name", VARIANTS)
def test_llama_cpp_agrees(server, root, name):
    theirs = llama_cpp_result(root / f"{name}.gguf", TEXTS[0])
    assert unit(theirs) @ unit(embed(server, name, TEXTS[0])[0]) > 0.9999


def test_llama_cpp_runs_the_classifier(models, root):
    """On one text, since llama.cpp has no token types."""
    from transformers import BertTokenizer

    ids = BertTokenizer.from_pretrained(root / "ranker")(QUERY, return_tensors="pt").input_ids
    expected = models["ranker"](ids).logits.item()
    assert llama_cpp_result(root / "ranker.gguf", QUERY)[0] == pytest.approx(expected, abs=0.02)


def test_quantizing_a_file_keeps_its_pooling(server, root, tmp_path):
    with Server(convert(root / "bert.gguf", tmp_path / "small.gguf", "q8_0")) as small:
        assert np.abs(embed(small, "small", TEXTS) - embed(server, "bert", TEXTS)).max() < 0.2


@pytest.mark.parametrize("name", VARIANTS)
def test_an_embedding_does_not_depend_on_its_neighbours(server, name):
    alone = np.concatenate([embed(server, name, text) for text in TEXTS])
    with ThreadPoolExecutor(3) as pool:
        for together in pool.map(lambda _: embed(server, name, TEXTS[::-1] * 12), range(3)):
            assert np.array_equal(together, np.tile(alone[::-1], (12, 1)))


def test_the_openai_client_with_base64_and_dimensions(server):
    from openai import OpenAI

    with OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        whole = client.embeddings.create(model="bert-cls", input=TEXTS)
        short = client.embeddings.create(model="bert-cls", input=TEXTS, dimensions=10)
    expected = embed(server, "bert-cls", TEXTS)
    assert np.array_equal(np.float32([item.embedding for item in whole.data]), expected)
    assert np.allclose([item.embedding for item in short.data], unit(expected[:, :10]), atol=1e-6)
    counts = [server.call("/tokenize", model="bert-cls", prompt=text)["count"] for text in TEXTS]
    assert (whole.model, whole.usage.prompt_tokens) == ("bert-cls", sum(counts))


@pytest.mark.parametrize(
    "path, body, words",
    [
        (EMBEDDINGS, {}, "'input' must be a string"),
        (EMBEDDINGS, {"input": []}, "'input' is empty"),
        (EMBEDDINGS, {"input": ["a", None]}, "'input' must be a string"),
        (EMBEDDINGS, {"input": [tiny.VOCABULARY]}, "token ids from 0 to"),
        (EMBEDDINGS, {"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
        (EMBEDDINGS, {"input": [[START, 9, 3], [9, 3]]}, "at index 1 that lack this model's start token, 2"),
        (EMBEDDINGS, {"input": [9, 3]}, "check_embedding_ctx_length=False"),
        (EMBEDDINGS, {"input": ["a"] * 2049}, "the limit is 2048"),
        (
            EMBEDDINGS,
            {"input": [[START] * 256, [START] * 257]},
            "257 tokens at index 1, but the context holds 256",
        ),
        (EMBEDDINGS, {"input": "a", "dimensions": 65}, "'dimensions'"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "hex"}, "float or base64"),
        (EMBEDDINGS, {"model": "chat", "input": "a"}, "has no pooling"),
        (EMBEDDINGS, {"model": "ranker", "input": "a"}, "use /v1/rerank"),
        (RERANK, {"query": "a", "documents": ["a"]}, "serve a cross-encoder"),
        (RERANK, {"model": "ranker", "documents": ["a"]}, "'query' must be a string"),
        (RERANK, {"model": "ranker", "query": "a", "documents": []}, "1 to 2048 texts"),
        (RERANK, {"model": "ranker", "query": "a", "documents": [1]}, "must hold strings"),
        (RERANK, {"model": "ranker", "query": "a", "documents": ["a " * 253]}, "257 tokens at index 0"),
        (CHAT, {"messages": HELLO}, "cannot generate text; use /v1/embeddings"),
        (COMPLETIONS, {"model": "ranker", "prompt": "a"}, "cannot generate text; use /v1/rerank"),
    ],
)
def test_a_bad_request_is_refused(server, path, body, words):
    assert words in server.post(path, {"model": "bert"} | body).refusal(400)["message"]


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages", "/v1/messages/count_tokens"])
def test_the_other_dialects_refuse_an_encoder(server, path):
    reply = server.post(path, {"model": "bert", "input": "a", "messages": HELLO, "max_tokens": 1})
    assert reply.status == 400 and "cannot generate text" in reply.json["error"]["message"]


def test_an_unknown_name_means_the_only_model_for_the_job(server):
    for name in ("gpt-4o", None):
        assert server.chat(model=name, max_tokens=1)["model"] == "chat"
        assert server.call(RERANK, model=name, query="a", documents=["b"])["results"]
    assert server.post(EMBEDDINGS, {"model": "text-embedding-3-small", "input": "a"}).refusal(404)
    assert server.call(EMBEDDINGS, input="a")["data"]


def test_run_refuses_an_encoder(root, models):
    result = ingot("run", root / "bert.gguf", "-p", "a", status=None)
    assert result.returncode in (1, 2) and "cannot generate text" in result.stderr


@pytest.mark.parametrize(
    "settings, more, words",
    [
        ({"pooling_mode": "max"}, [], "just one of mean"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}, [], "just one of mean"),
        ({"pooling_mode": "mean"}, ["LayerNorm"], "LayerNorm' is not supported"),
    ],
)
def test_modules_that_would_be_left_out_are_refused(root, models, tmp_path, settings, more, words):
    folder = shutil.copytree(root / "bert", tmp_path / "model")
    write_modules(folder, settings, *more)
    assert words in ingot("convert", folder, "-o", tmp_path / "out.gguf", status=1).stderr


BERT, WHOLE = "sentence_bert_config.json", "config_sentence_transformers.json"
TOKENIZER, POOLING = "tokenizer_config.json", "1_Pooling/config.json"
PROMPTS = {"prompts": {"query": "Query: ", "document": ""}}
SETTINGS = {
    "lower": ("bert-cls", {TOKENIZER: {"do_lower_case": False}, BERT: {"do_lower_case": True}}),
    "cased": ("bert-cls", {TOKENIZER: {"do_lower_case": False}}),
    "accents": ("bert-cls", {TOKENIZER: {"strip_accents": False, "tokenize_chinese_chars": False}}),
    "arguments": ("bert-cls", {BERT: {"tokenizer_args": {"do_lower_case": False}}}),
    "short": ("bert-cls", {WHOLE: {"truncate_dim": 10}}),
    "too-long": ("bert-cls", {WHOLE: {"truncate_dim": 1000}}),
    "prompt": ("bert-cls", {WHOLE: PROMPTS | {"default_prompt_name": "query"}}),
    "no-default": ("bert-cls", {WHOLE: PROMPTS}),
    "lower-decoder": ("qwen3", {TOKENIZER: {"pad_token": make_model.EOS}, BERT: {"do_lower_case": True}}),
}


def with_settings(source, folder, files):
    shutil.copytree(source, folder)
    edit_json(folder / POOLING, embedding_dimension=64)
    for name, settings in files.items():
        if not (folder / name).exists():
            (folder / name).write_text("{}")
        edit_json(folder / name, **settings)
    return folder


def test_settings_give_the_vectors_of_sentence_transformers(root, models, tmp_path):
    from sentence_transformers import SentenceTransformer
    from transformers import AutoTokenizer

    # Its tokenizer.json is uncased, so the settings have to override it.
    bert = shutil.copytree(root / "bert-cls", tmp_path / "source")
    AutoTokenizer.from_pretrained(bert).backend_tokenizer.save(str(bert / "tokenizer.json"))
    texts, expected = [*TEXTS[:3], "İSTANBUL ΟΔΟΣ"], {}
    for name, (base, files) in SETTINGS.items():
        folder = with_settings(bert if base == "bert-cls" else root / base, tmp_path / name, files)
        expected[name] = SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=1)
    paths = [convert(tmp_path / name, tmp_path / f"{name}.gguf") for name in SETTINGS]
    aliases = [word for name in SETTINGS for word in ("--alias", name)]
    with Server(*paths, *aliases, "--kv-type", "f32", "-c", 256) as running:
        for name, vectors in expected.items():
            np.testing.assert_allclose(
                embed(running, name, texts), vectors, atol=TOLERANCE / 10, err_msg=name
            )
        assert embed(running, "short", "a", dimensions=20).shape == (1, 20)


@pytest.mark.parametrize(
    "files, words",
    [
        ({WHOLE: {"truncate_dim": "8"}}, "truncate_dim must be"),
        ({WHOLE: {"default_prompt_name": "passage"}}, "prompts does not list"),
        (
            {WHOLE: PROMPTS | {"default_prompt_name": "query"}, POOLING: {"include_prompt": False}},
            "pooled with",
        ),
        ({BERT: {"config_args": {"num_hidden_layers": 1}}}, "config_args is not supported"),
        ({BERT: {"modality_config": {"text": {}, "message": {}}}}, "through the chat template"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(root, models, tmp_path, files, words):
    folder = with_settings(root / "bert-cls", tmp_path / "model", files)
    assert words in ingot("convert", folder, "--dry-run", status=1).stderr


@pytest.mark.parametrize(
    "files",
    [
        {BERT: {"max_seq_length": 12}, TOKENIZER: {"model_max_length": 30}},
        {BERT: {"max_seq_length": 30, "tokenizer_args": {"model_max_length": 12}}},
        {TOKENIZER: {"model_max_length": 12}},
    ],
)
def test_a_text_that_sentence_transformers_would_cut_is_refused(root, models, tmp_path, files):
    from sentence_transformers import SentenceTransformer

    folder = with_settings(root / "bert-cls", tmp_path / "m", files)
    theirs, model = SentenceTransformer(str(folder), device="cpu"), convert(folder, tmp_path / "m.gguf")
    longest = "a " * (theirs.max_seq_length - 2)
    with Server(model) as running:
        np.testing.assert_allclose(embed(running, "m", longest)[0], theirs.encode(longest), atol=TOLERANCE)
        refusal = running.post(EMBEDDINGS, {"input": longest + "a"}).refusal(400)
        assert refusal["code"] == "context_length_exceeded" and "-c" in refusal["message"]
    with Server(model, "-c", 20) as running:
        assert running.call(EMBEDDINGS, input=longest + "a")["usage"]["prompt_tokens"] == 13


def test_a_decoder_wants_its_end_token_in_token_ids(root, models, tmp_path):
    folder = with_settings(root / "qwen3", tmp_path / "m", {TOKENIZER: {"add_eos_token": True}})
    with Server(convert(folder, tmp_path / "m.gguf")) as running:
        ids = running.call("/tokenize", prompt=QUERY)["tokens"]
        assert np.array_equal(embed(running, "m", ids), embed(running, "m", QUERY))
        assert "end token" in running.post(EMBEDDINGS, {"input": ids[:-1]}).refusal(400)["message"]


def test_mlx_is_refused(root, models, tmp_path):
    result = ingot("convert", root / "qwen3", "--format", "mlx", "-o", tmp_path / "out", status=1)
    assert "cannot be written as MLX" in result.stderr


def test_minilm_matches_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = hub_folder(MINILM)
    texts = [*TEXTS, "", " ".join(TEXTS * 2)]
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts)
    with Server(convert(folder, tmp_path / "minilm.gguf", "f16")) as running:
        cosines = (embed(running, "minilm", texts) * expected).sum(-1)
    print("cosines:", cosines)
    assert np.abs(cosines - 1).max() < 1e-4


def test_ms_marco_ranks_as_sentence_transformers_does(tmp_path):
    from sentence_transformers import CrossEncoder

    folder = hub_folder(MARCO)
    expected = CrossEncoder(str(folder), device="cpu").predict([(QUERY, text) for text in TEXTS])
    with Server(convert(folder, tmp_path / "marco.gguf", "f16")) as running:
        ours = scores(running, "marco", TEXTS)
    print("errors:", ours - expected)
    assert np.array_equal(np.argsort(ours), np.argsort(expected))
    assert np.abs(ours - expected).max() < 0.02
