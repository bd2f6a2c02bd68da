"""RoBERTa, MPNet, EmbeddingGemma, Dense modules, Qwen3's reranker and truncation, against
sentence-transformers and llama.cpp."""

import json
import os
import shutil

import gguf
import numpy as np
import pytest
import tiny
import tokenizer_samples as samples
from convert_support import edit_json, make_model
from serving import Server
from support import hub_folder, ingot
from test_embeddings import (
    EMBEDDINGS,
    ENCODER,
    QUERY,
    RERANK,
    TEXTS,
    convert,
    embed,
    llama_cpp_result,
    unit,
    write_modules,
    write_wordpiece,
)
from tokenizers import pre_tokenizers, processors

CONTEXT = 400
LONG = " ".join(TEXTS[3:5]) + " qzxjkqzxjk" * 13  # past a span of attention, in every vocabulary here
ROBERTA = ENCODER | {"max_position_embeddings": CONTEXT + 2, "type_vocab_size": 1, "pad_token_id": 1}
GEMMA = tiny.GEMMA3 | {"use_bidirectional_attention": True, "max_position_embeddings": CONTEXT}
QWEN = tiny.DECODER | {"head_dim": 32, "max_position_embeddings": CONTEXT, "vocab_size": tiny.VOCABULARY}
ONE_LABEL = {"num_labels": 1}
YES, NO = 300, 77
# The roles and the default are those of Qwen3-Reranker's template.
PAIR_TEMPLATE = (
    "{%- macro text(role, other='') %}"
    "{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | first | default(other) }}"
    "{%- endmacro %}"
    "<|begin_of_text|><Instruct>: {{ text('system', 'Find it') }}\n<Query>: {{ text('query') }}\n"
    "<Document>: {{ text('document') }}<|eot_id|>{% if add_generation_prompt %}So:{% endif %}"
)
EMBEDDERS = ["roberta", "xlm-roberta", "mpnet", "gemma"]
RANKERS = ["roberta-ranker", "xlm-ranker", "mpnet-ranker", "qwen-tied", "qwen-untied", "qwen-classifier"]


def save_weights(folder, maker, model_type, config):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **{"initializer_range": 0.2} | config)
    model = getattr(transformers, maker).from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or "relative" in name:
                is_scale = "norm.weight" in name.lower() and model_type != "gemma3_text"
                parameter.normal_(float(is_scale), 2.0 if "relative" in name else 0.3)
    model.save_pretrained(folder)
    return folder


def save_tokenizer(folder, tokenizer, **settings):
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"model_max_length": CONTEXT}))


def save_xlm_roberta(folder, maker, **config):
    tokenizer = samples.unigram_json("words")
    save_weights(folder, maker, "xlm-roberta", ROBERTA | {"vocab_size": tokenizer.get_vocab_size()} | config)
    save_tokenizer(folder, tokenizer, tokenizer_class="XLMRobertaTokenizer", mask_token="<unk>")


def save_with_modules(folder, *layers):
    """`layers` are the arguments of Dense modules."""
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(1)
    steps = [
        modules.Transformer(str(folder)),
        modules.Pooling(64),
        *(modules.Dense(*given) for given in layers),
    ]
    SentenceTransformer(modules=[*steps, modules.Normalize()], device="cpu").save(
        str(folder), create_model_card=False
    )


def save_embedders(root):
    import torch

    tokenizer = samples.byte_level("dbrx")
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(["<s>", "</s>", "<pad>"])
    start, end = [(name, tokenizer.token_to_id(name)) for name in ("<s>", "</s>")]
    tokenizer.post_processor = processors.RobertaProcessing(end, start, add_prefix_space=False)
    # No text here has the byte whose id is the padding's.
    config = ROBERTA | {
        "vocab_size": tokenizer.get_vocab_size(),
        "pad_token_id": 2,
        "max_position_embeddings": CONTEXT + 3,
    }
    save_tokenizer(save_weights(root / "roberta", "AutoModelForMaskedLM", "roberta", config), tokenizer)

    save_xlm_roberta(root / "xlm-roberta", "AutoModel")
    write_modules(root / "xlm-roberta", {"pooling_mode": "cls", "embedding_dimension": 64}, "Normalize")

    write_wordpiece(save_weights(root / "mpnet", "AutoModel", "mpnet", ROBERTA | {"vocab_size": 128}))
    # MPNet takes the id 1 for padding, and this vocabulary has its unknown token there.
    words = (root / "mpnet/vocab.txt").read_text()
    (root / "mpnet/vocab.txt").write_text(words.replace("[PAD]\n[UNK]", "[UNK]\n[PAD]"))
    edit_json(
        root / "mpnet/tokenizer_config.json",
        model_max_length=CONTEXT,
        model_input_names=["input_ids", "attention_mask"],
    )
    save_with_modules(root / "mpnet", (64, 40))

    tokenizer = samples.sentencepiece_json("unprefixed")
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    save_weights(
        root / "gemma", "AutoModel", "gemma3_text", GEMMA | {"vocab_size": tokenizer.get_vocab_size()}
    )
    save_tokenizer(root / "gemma", tokenizer, pad_token="<unk>")
    save_with_modules(
        root / "gemma", (64, 96, False, torch.nn.Identity()), (96, 64, False, torch.nn.Identity())
    )


def save_qwen(folder, maker, **config):
    make_model.write_tokenizer(save_weights(folder, maker, "qwen3", QWEN | config), tiny.VOCABULARY)
    edit_json(folder / "tokenizer_config.json", chat_template=PAIR_TEMPLATE, pad_token=make_model.EOS)


def save_logit_ranker(folder, tied, transformer, **options):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder import modules

    save_qwen(folder, "AutoModelForCausalLM", tie_word_embeddings=tied)
    steps = [modules.Transformer(str(folder), transformer_task="text-generation", **transformer)]
    ranker = CrossEncoder(
        modules=[*steps, modules.LogitScore(YES, NO if tied else None)], device="cpu", **options
    )
    ranker.save(str(folder), create_model_card=False)


def save_classifier_like(embedder, folder):
    """With the embedder's config and tokenizer, and none of its modules."""
    others = shutil.ignore_patterns("[0-9]_*", "modules.json", "*sentence*")
    config = json.loads((shutil.copytree(embedder, folder, ignore=others) / "config.json").read_text())
    save_weights(folder, "AutoModelForSequenceClassification", config.pop("model_type"), config | ONE_LABEL)


def save_rankers(root):
    save_classifier_like(root / "roberta", root / "roberta-ranker")
    save_classifier_like(root / "mpnet", root / "mpnet-ranker")
    save_xlm_roberta(root / "xlm-ranker", "AutoModelForSequenceClassification", **ONE_LABEL)
    save_logit_ranker(
        root / "qwen-tied", True, {}, prompts={"query": "Judge it"}, default_prompt_name="query"
    )
    save_logit_ranker(
        root / "qwen-untied", False, {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
    )
    save_qwen(root / "qwen-classifier", "AutoModelForSequenceClassification", **ONE_LABEL, pad_token_id=0)


# Each has one feature switched off: by its config, or by weights that are made zero.
OFF = {
    "roberta-off": ("roberta", tiny.Variant("", flat="position_embeddings.weight")),
    "xlm-roberta-off": ("xlm-roberta", tiny.Variant("", flat="token_type_embeddings.weight")),
    "mpnet-off": ("mpnet", tiny.Variant("", flat="relative_attention_bias.weight")),
    "gemma-causal": ("gemma", tiny.Variant("", off={"use_bidirectional_attention": False})),
    "gemma-wider": ("gemma", tiny.Variant("", off={"sliding_window": 22})),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("retrieval")
    save_embedders(root)
    save_rankers(root)
    for name, (base, variant) in OFF.items():
        tiny.copy_with_feature_off(variant, root / base, root / name)
    for folder in list(root.iterdir()):
        convert(folder, folder.with_suffix(".gguf"))
    return root


@pytest.fixture(scope="module")
def server(root):
    paths = sorted(root.glob("*.gguf"))
    aliases = [word for path in paths for word in ("--alias", path.stem)]
    with Server(*paths, *aliases, "--kv-type", "f32") as running:
        yield running


def their_vectors(folder, texts, length=None, side="right"):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu")
    model.max_seq_length = length or model.max_seq_length
    model.tokenizer.truncation_side = side
    return model.encode(texts, batch_size=1)


def their_scores(folder, pairs, length=None, **options):
    import torch
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(str(folder), device="cpu", max_length=length)
    return model.predict(pairs, batch_size=1, activation_fn=torch.nn.Identity(), **options)


def rank(server, model, documents, query=QUERY, **body):
    """The logits in the documents' order, and the tokens used."""
    reply = server.call(RERANK, model=model, query=query, documents=documents, raw_scores=True, **body)
    results = sorted(reply["results"], key=lambda result: result["index"])
    return np.array([result["relevance_score"] for result in results]), reply["usage"]["total_tokens"]


@pytest.mark.parametrize("name", EMBEDDERS)
def test_an_embedder_matches_sentence_transformers(server, root, name):
    texts = [*TEXTS, "", LONG]
    assert 256 < server.call("/tokenize", model=name, prompt=LONG)["count"] <= CONTEXT
    expected, ours = their_vectors(root / name, texts), embed(server, name, texts)
    np.testing.assert_allclose(ours, expected, atol=1e-4)
    assert np.array_equal(ours, np.concatenate([embed(server, name, text) for text in texts]))
    for off in [off for off, (base, _) in OFF.items() if base == name]:
        assert np.abs(embed(server, off, texts) - expected).max() > 1e-2, off


@pytest.mark.parametrize("name", RANKERS)
def test_a_reranker_matches_sentence_transformers(server, root, name):
    documents = [*TEXTS, "{query} and {instruction}"]
    expected = their_scores(root / name, [(QUERY, text) for text in documents])
    assert expected.std() > 0.01
    np.testing.assert_allclose(rank(server, name, documents)[0], expected, atol=2e-4)


@pytest.mark.parametrize("name", ["roberta", "xlm-roberta", "gemma"])
def test_llama_cpp_agrees(server, root, name):
    assert (
        unit(llama_cpp_result(root / f"{name}.gguf", TEXTS[4])) @ unit(embed(server, name, TEXTS[4])[0])
        > 0.9999
    )


@pytest.mark.parametrize("name", ["xlm-ranker", "qwen-tied"])
def test_llama_cpp_agrees_on_a_score(server, root, name):
    """llama-embedding makes a pair of two texts with a tab between them. For Qwen it gives a probability."""
    (logit,), _ = rank(server, name, TEXTS[4:5])
    theirs = llama_cpp_result(root / f"{name}.gguf", f"{QUERY}\t{TEXTS[4]}")[0]
    assert theirs == pytest.approx(logit if name == "xlm-ranker" else 1 / (1 + np.exp(-logit)), abs=0.005)


def test_llama_cpps_rerankers_name_no_pooling_and_no_second_separator(server, root, tmp_path):
    content = (root / "xlm-ranker.gguf").read_bytes()
    for key in (b"bert.pooling_type", b"tokenizer.ggml.add_sep_token"):
        assert content.count(key) == 1
        content = content.replace(key, key.upper())
    (tmp_path / "m.gguf").write_bytes(content)
    with Server(tmp_path / "m.gguf", "--kv-type", "f32") as theirs:
        assert np.array_equal(rank(theirs, "m", TEXTS)[0], rank(server, "xlm-ranker", TEXTS)[0])


def test_a_request_brings_its_own_instruction(server, root):
    expected = their_scores(root / "qwen-tied", [(QUERY, TEXTS[0])], prompt="Is it {query}?")
    ours = rank(server, "qwen-tied", TEXTS[:1], instruction="Is it {query}?")[0]
    assert ours == pytest.approx(expected, abs=2e-4)
    assert abs(ours - rank(server, "qwen-tied", TEXTS[:1])[0]) > 1e-2


def test_a_document_cannot_end_the_prompt(server):
    empty, spelled = (rank(server, "qwen-tied", [text])[1] for text in ("", make_model.EOS))
    assert spelled - empty > 5


def test_quantizing_keeps_the_classifier_whole(root, tmp_path):
    tensors = gguf.GGUFReader(convert(root / "qwen-untied", tmp_path / "m.gguf", "q4_0")).tensors
    assert [t.tensor_type.name for t in tensors if t.name.startswith(("cls.", "output."))] == ["F32"]


@pytest.mark.parametrize(
    "body, length, side",
    [
        ({"truncate_prompt_tokens": 9}, 9, "right"),
        ({"truncate_prompt_tokens": 9, "truncation_side": "left"}, 9, "left"),
        ({"truncate_prompt_tokens": -1}, CONTEXT, "right"),
        ({"truncate": True}, CONTEXT, "right"),
        ({"truncate": "START"}, CONTEXT, "left"),
        ({"truncate": True, "truncation_direction": "Left"}, CONTEXT, "left"),
    ],
)
def test_a_text_is_cut_as_transformers_cuts_it(server, root, body, length, side):
    texts = [LONG * 2, "Hi"]
    ours = embed(server, "xlm-roberta", texts, **body)
    np.testing.assert_allclose(ours, their_vectors(root / "xlm-roberta", texts, length, side), atol=1e-4)
    ids = server.call("/tokenize", model="xlm-roberta", prompt=texts[0])["tokens"]
    assert np.array_equal(embed(server, "xlm-roberta", ids, **body), ours[:1])


@pytest.mark.parametrize("length", [15, 16, 41])
def test_a_pair_is_cut_as_transformers_cuts_it(server, root, length):
    texts = ["Hi", QUERY, TEXTS[0], LONG]
    expected = their_scores(root / "xlm-ranker", [(query, text) for query in texts for text in texts], length)
    ours = [rank(server, "xlm-ranker", texts, query, truncate_prompt_tokens=length)[0] for query in texts]
    np.testing.assert_allclose(np.concatenate(ours), expected, atol=2e-4)


@pytest.mark.parametrize("name", ["xlm-ranker", "qwen-tied"])
def test_a_limit_for_each_text(server, name):
    def count(text):
        return server.call("/tokenize", model=name, prompt=text, add_special_tokens=False)["count"]

    limits = {"max_tokens_per_doc": count("Molten metal"), "max_tokens_per_query": count("How is")}
    cut, whole = rank(server, name, [TEXTS[0] * 40], **limits), rank(server, name, ["Molten metal"], "How is")
    assert (cut[0], cut[1]) == whole


def test_a_prompt_keeps_its_end_when_the_document_is_cut(server):
    """This vocabulary has a token for each byte of these characters, and half a character is dropped."""
    (whole,), size = rank(server, "qwen-untied", ["é" * 40])
    for limit in (size, size + 1):
        (cut,), used = rank(server, "qwen-untied", ["é" * 900], truncate_prompt_tokens=limit)
        assert (cut, used) == (whole, size)


@pytest.mark.parametrize(
    "path, body, words",
    [
        (EMBEDDINGS, {"input": LONG * 2}, "or set truncate"),
        (EMBEDDINGS, {"input": LONG * 2, "truncate": "NONE"}, "the context holds 400"),
        (EMBEDDINGS, {"truncate": 1}, "'truncate' must be"),
        (EMBEDDINGS, {"truncate_prompt_tokens": 0}, "at least 1"),
        (EMBEDDINGS, {"truncate_prompt_tokens": CONTEXT + 1}, "the context holds 400"),
        (EMBEDDINGS, {"truncate_prompt_tokens": 2}, "adds 2 of its own"),
        (EMBEDDINGS, {"truncation_side": "top"}, "left or right"),
        (EMBEDDINGS, {"dimensions": 41}, "from 1 to 40"),
        (RERANK, {"truncate_prompt_tokens": 4}, "adds 4 of its own"),
        (RERANK, {"model": "qwen-tied", "truncate_prompt_tokens": 20}, "of its own"),
        (RERANK, {"max_tokens_per_doc": -2}, "at least 0"),
        (RERANK, {"instruction": "Judge"}, "has no place for one"),
    ],
)
def test_a_bad_request_is_refused(server, path, body, words):
    usual = {
        "model": "mpnet" if path == EMBEDDINGS else "xlm-ranker",
        "input": "a",
        "query": "a",
        "documents": ["b"],
    }
    assert words in server.post(path, usual | body).refusal(400)["message"]


def test_the_other_rerank_routes(server):
    body = {"model": "xlm-ranker", "query": QUERY}
    usual = server.call(RERANK, documents=TEXTS, **body)
    assert (
        server.call("/rerank", documents=TEXTS, **body)
        == server.call("/v2/rerank", documents=TEXTS, **body)
        == usual
    )
    assert server.call("/rerank", texts=TEXTS, return_text=True, **body) == [
        {"index": result["index"], "score": result["relevance_score"], "text": TEXTS[result["index"]]}
        for result in usual["results"]
    ]


@pytest.mark.parametrize(
    "base, name, change, words",
    [
        ("gemma", "3_Dense/config.json", {"in_features": 64}, "in_features must be 96"),
        ("gemma", "3_Dense/config.json", {"out_features": 32}, "is 64 by 96"),
        ("gemma", "3_Dense/config.json", {"out_features": 1 << 30}, "out_features is"),
        ("gemma", "2_Dense/config.json", {"activation_function": "torch.nn.GELU"}, "GELU' is not supported"),
        ("gemma", "2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("gemma", "2_Dense/model.safetensors", None, "2_Dense: has neither"),
        ("mpnet", "config.json", {"relative_attention_num_buckets": 64}, "only supported as 32"),
        ("roberta", "config.json", {"pad_token_id": 2**31 - 1}, "must be above pad_token_id"),
        ("qwen-tied", "1_LogitScore/config.json", {"false_token_id": tiny.VOCABULARY}, "the id of a token"),
        ("qwen-tied", "1_LogitScore/config.json", None, "is missing"),
        ("qwen-tied", "chat_template.jinja", "{{ messages[0].content }}", "does not show a query"),
        (
            "qwen-tied",
            "chat_template.jinja",
            "{{ messages[1].content | trim }}{{ messages[2].content }}",
            "changes the query",
        ),
    ],
)
def test_a_folder_that_would_give_other_results_is_refused(root, tmp_path, base, name, change, words):
    folder = shutil.copytree(root / base, tmp_path / "model")
    if change is None:
        (folder / name).unlink()
    elif isinstance(change, str):
        (folder / name).write_text(change)
    else:
        edit_json(folder / name, **change)
    assert words in ingot("convert", folder, "--dry-run", status=1).stderr


@pytest.mark.skipif(not os.environ.get("INGOT_TRAINED"), reason="opt-in: INGOT_TRAINED is not set")
@pytest.mark.parametrize(
    "repo",
    [
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_a_trained_model_matches_sentence_transformers(repo, tmp_path):
    texts = [*TEXTS, *samples.PHRASES, "", LONG * 6]
    expected = unit(their_vectors(hub_folder(repo), texts))
    for quant, least in [("f16", 0.9999), ("q8_0", 0.99)]:
        model = convert(hub_folder(repo), tmp_path / "m.gguf", quant)
        with Server(model) as running:
            ours = unit(embed(running, "m", texts, truncate=True))
        cosines = (ours.astype(float) * expected).sum(-1)
        print(f"{repo} {quant}: cosines from {cosines.min():.7f} to {cosines.max():.7f}")
        assert cosines.min() > least
        if quant == "f16" and "mpnet" not in repo:
            assert unit(llama_cpp_result(model, TEXTS[2])) @ ours[2] > 0.9999
        model.unlink()
