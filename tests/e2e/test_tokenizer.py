"""Token ids against `tokenizers`, `sentencepiece`, llama.cpp and its published cases."""

import base64
import functools
import json
import os
import shutil
import struct
from pathlib import Path

import gguf
import pytest
import sentencepiece
import tokenizer_samples as samples
from huggingface_hub import snapshot_download
from support import GPT2, SMOLLM2, ingot, llama_cpp, outside_data, tool
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

BERT = "google-bert/bert-base-uncased"
XLM_ROBERTA = "FacebookAI/xlm-roberta-base"
WORDPIECE = [BERT, "google-bert/bert-base-cased", "sentence-transformers/all-MiniLM-L6-v2"]
TEXTS = ["", *samples.PHRASES, *samples.ODD, *samples.random_texts(600, seed=2, extras=samples.MARKUP)]
TEXTS += [character * 1500 for character in "a \n7=é中"]


@functools.cache
def download(repo):
    wanted = ["config.json", "generation_config.json", "*token*.json", "vocab.*", "merges.txt"]
    return Path(snapshot_download(repo, allow_patterns=wanted, ignore_patterns=["*/*"]))


def save(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def folder_of(name, scratch):
    if name in samples.PATTERNS:
        return save(samples.byte_level(name), scratch)
    if name in samples.SENTENCEPIECE_FORMS:
        return save(samples.sentencepiece_json(name), scratch)
    if name in samples.UNIGRAM_FORMS:
        return save(samples.unigram_json(name), scratch)
    if name == "tokenizer.model":
        (scratch / name).write_bytes(samples.trained_sentencepiece())
        return scratch
    return download(name)


def reference_of(folder):
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference.no_padding()
    reference.no_truncation()
    return reference


def drive(model, texts, *save_as):
    return json.loads(tool("tokenizer_driver", model, *save_as, input=json.dumps(texts)).stdout)


def assert_matches(model, reference, texts=TEXTS, decoded=True):
    for text, ours in zip(texts, drive(model, texts), strict=True):
        reference.encode_special_tokens = True
        plain = reference.encode(text, add_special_tokens=False).ids
        assert ours["plain"] == plain, ascii(text)
        if decoded:
            assert ours["text"] == reference.decode(plain, skip_special_tokens=False), ascii(text)
        reference.encode_special_tokens = False
        special = reference.encode(text).ids
        bos = reference.encode("").ids[:1]
        if bos and special[:2] == bos * 2 and len(reference.encode("").ids) == 1:
            del special[0]  # we add no second BOS
        assert ours["special"] == special, ascii(text)


@pytest.mark.parametrize("name", [SMOLLM2, GPT2, *samples.PATTERNS, *samples.SENTENCEPIECE_FORMS, *WORDPIECE])
def test_ids_and_text_match_tokenizers(name, tmp_path):
    folder = folder_of(name, tmp_path)
    assert_matches(folder, reference_of(folder), decoded=name not in WORDPIECE)


def assert_unigram_matches(model, reference, texts=TEXTS):
    """`tokenizers` finds control tokens among Unigram's pieces even when asked not to, and we never do."""
    control = {i for i, token in reference.get_added_tokens_decoder().items() if token.special} - {3}
    for text, ours in zip(texts, drive(model, texts), strict=True):
        expected = reference.encode(text).ids
        assert ours["special"] == (expected[1:] if expected[:2] == [0, 0] else expected), ascii(text)
        assert not control & set(ours["plain"]), ascii(text)


@pytest.mark.parametrize("form", samples.UNIGRAM_FORMS)
def test_unigram_matches_tokenizers(form, tmp_path):
    assert_unigram_matches(folder_of(form, tmp_path), reference_of(tmp_path))


def test_xlm_robertas_class_overrides_the_steps_as_in_transformers(tmp_path):
    from transformers import AutoTokenizer

    (folder_of("squeezed", tmp_path) / "config.json").write_text('{"model_type": "xlm-roberta"}')
    reference = AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer
    texts = [text for text in TEXTS if "<left>" not in text and "caf" not in text]
    assert reference.encode("a ").ids != reference_of(tmp_path).encode("a ").ids
    assert_unigram_matches(tmp_path, reference, texts)


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda whole: whole[:3], "its trie does not fit"),
        (lambda whole: whole[:5000], "its trie does not fit"),
        (lambda whole: b"\xfc\xff\xff\xff" + whole[4:], "its trie does not fit"),
        (lambda whole: whole[:-1], "not UTF-8 strings"),
        (lambda whole: whole + b"\xff\0", "not UTF-8 strings"),
        (lambda whole: whole + b"a" * 65 + b"\0", "too long"),
        (lambda whole: whole[: 4 + struct.unpack_from("<I", whole)[0]] + b"\0", "has no replacement"),
        (lambda whole: struct.pack("<II", 4, 0x7FFFFD61) + b"\0", "has no replacement"),
    ],
)
def test_a_damaged_character_map_is_an_error(change, words, tmp_path):
    (tmp_path / "tokenizer.json").write_text(samples.with_charsmap(change))
    assert words in ingot("tokenize", tmp_path, status=1).stderr


def test_unigram_takes_bytes_that_are_not_utf8(tmp_path):
    ids = json.loads(ingot("tokenize", folder_of("bare", tmp_path), input=b"a\xffb \xe4\xb8").stdout)
    assert ids == reference_of(tmp_path).encode("a\ufffdb \ufffd").ids


@pytest.mark.parametrize(
    "name, text",
    [("deepseek-llm", " " * 10**6 + "1"), ("tekken-num3", "1" * 10**6), ("kimi-k2", "A" * 10**6)],
    ids=["spaces", "digits", "capitals"],
)
def test_a_long_run_takes_linear_time(name, text, tmp_path):
    ids = json.loads(ingot("tokenize", folder_of(name, tmp_path), "--plain", input=text, timeout=30).stdout)
    assert reference_of(tmp_path).decode(ids) == text


def trained_ranks():
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary = json.loads(samples.trained_bytes())["model"]["vocab"]
    return {bytes(map(byte_of.get, token)): rank for token, rank in vocabulary.items()}


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_kimis_list_matches_tiktoken(ending, tmp_path):
    import tiktoken

    ranks = trained_ranks()
    lines = [f"{base64.b64encode(token).decode()} {rank}{ending}" for token, rank in ranks.items()]
    (tmp_path / "tiktoken.model").write_bytes("".join(lines).encode())
    assert "tokenizer_class" in ingot("tokenize", tmp_path, status=1).stderr
    added = {len(ranks) + 2: {"content": "<|im_end|>", "special": True}}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (pattern,) = samples.PATTERNS["kimi-k2"]
    special = {"<|im_end|>": len(ranks) + 2}
    reference = tiktoken.Encoding("kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
    for text, ours in zip(TEXTS, drive(tmp_path, TEXTS), strict=True):
        assert ours["special"] == reference.encode(text, allowed_special="all"), ascii(text)
    (tmp_path / "tiktoken.model").write_text("YQ== 0\nYg== one\n")
    assert "the line after token 1" in ingot("tokenize", tmp_path, status=1).stderr
    nested = [f"{base64.b64encode(b'a' * (rank + 1)).decode()} {rank}\n" for rank in range(1000)]
    (tmp_path / "tiktoken.model").write_text("".join(nested))
    assert "too long to derive merges" in ingot("tokenize", tmp_path, status=1).stderr


def write_tekken(folder, controls=9, **changes):
    ranks = trained_ranks()
    ordered = sorted(ranks, key=lambda token: token[0] - 256 if len(token) == 1 else ranks[token])
    tokens = [base64.b64encode(token).decode() for token in ordered]
    sizes = {"default_num_special_tokens": controls, "default_vocab_size": controls + len(tokens) - 20}
    content = {
        "config": {"pattern": samples.PATTERNS["tekken"][0]} | sizes | changes,
        "vocab": [{"rank": rank, "token_bytes": token} for rank, token in enumerate(tokens)],
        "special_tokens": [
            {"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>", "[INST]"])
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(content))
    return folder


def test_mistrals_list_matches_transformers(tmp_path):
    from transformers.integrations.mistral.tokenizer import MistralConverter

    reference = MistralConverter(str(write_tekken(tmp_path) / "tekken.json")).converted()
    reference.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    assert_matches(tmp_path, reference, [*TEXTS, "a[INST]<SPECIAL_8><SPECIAL_9>[/INST]</s>"])


@pytest.mark.parametrize("controls", [1000, 999])
def test_llamas_pattern_is_corrected_in_mistrals_vocabulary_only(controls, tmp_path):
    from transformers.integrations.mistral.tokenizer import MistralConverter

    path = write_tekken(tmp_path, controls) / "tekken.json"
    converter = MistralConverter(str(path))
    right = converter.converted()
    (converter.pattern,) = samples.PATTERNS["llama-bpe"]
    published = converter.converted()
    assert any(right.encode(text).ids != published.encode(text).ids for text in TEXTS)
    assert_matches(save(published, tmp_path), right if controls == 1000 else published)


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"pattern": "."}, "pattern is not supported"),
        ({"pattern": None}, "pattern is not supported"),
        ({"default_vocab_size": 1 << 40}, "do not fit its lists"),
        ({"default_num_special_tokens": -1}, "do not fit its lists"),
        ({"default_num_special_tokens": 1 << 62, "default_vocab_size": (1 << 62) + 1}, "needs an id from 0"),
    ],
)
def test_a_bad_list_of_mistrals_is_refused(changes, words, tmp_path):
    assert words in ingot("tokenize", write_tekken(tmp_path, **changes), status=1).stderr


@pytest.mark.parametrize(
    "name, alias",
    [
        ("deepseek-v3", "joyai-llm"),
        ("gpt-4o", "granite-embed-multi-97m"),
        ("unprefixed", "granite-embed-multi-311m"),
    ],
)
def test_llama_cpps_other_names(name, alias, tmp_path):
    reference = reference_of(folder_of(name, tmp_path))
    reference.model.ignore_merges = alias.endswith("97m")
    drive(tmp_path, [], tmp_path / "ours.gguf")
    ours = {key: field.contents() for key, field in gguf.GGUFReader(tmp_path / "ours.gguf").fields.items()}
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(alias)
    writer.add_token_list(ours["tokenizer.ggml.tokens"])
    writer.add_token_types(ours["tokenizer.ggml.token_type"])
    writer.add_token_merges(ours.get("tokenizer.ggml.merges") or ours["ingot.tokenizer.merges"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    expected = [reference.encode(text, add_special_tokens=False).ids for text in samples.PHRASES]
    assert [result["plain"] for result in drive(tmp_path / "theirs.gguf", samples.PHRASES)] == expected


@pytest.mark.skipif(not os.environ.get("INGOT_TRAINED"), reason="opt-in: INGOT_TRAINED is not set")
@pytest.mark.parametrize(
    "repo",
    [
        XLM_ROBERTA,
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "FacebookAI/roberta-base",
        "google-t5/t5-small",
        "ibm-granite/granite-4.0-350m",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "HuggingFaceTB/SmolLM3-3B",
    ],
)
def test_published_tokenizers_match_transformers(repo):
    from transformers import AutoTokenizer

    lines = outside_data("text", "wikitext-2-valid.txt").read_text().splitlines()
    texts = [text for text in TEXTS + lines if not text.startswith("<s>")]
    expected = AutoTokenizer.from_pretrained(download(repo))(texts).input_ids
    for text, ours, theirs in zip(texts, drive(download(repo), texts), expected, strict=True):
        assert ours["special"] == theirs, ascii(text)


@pytest.mark.parametrize("name", [SMOLLM2, GPT2, "llama-bpe", "qwen2", "legacy", BERT])
def test_ids_match_tokenizers_on_the_outside_text(name, tmp_path):
    paths = sorted(outside_data("text").glob("*.txt"))
    assert paths
    folder = folder_of(name, tmp_path)
    for path in paths:
        ours = json.loads(ingot("tokenize", folder, "--file", path).stdout)
        assert ours == reference_of(folder).encode_batch_fast([path.read_bytes().decode()])[0].ids


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "phi-3", "bert-bge"])
def test_published_cases(name):
    model = outside_data("tokenizers", f"ggml-vocab-{name}.gguf")
    texts = Path(f"{model}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in Path(f"{model}.out").read_text().splitlines()]
    assert len(texts) > 40
    assert [result["plain"] for result in drive(model, texts)] == expected
    assert json.loads(ingot("tokenize", model, "--plain", input=texts[-1]).stdout) == expected[-1]


def test_phi3s_marks_swallow_the_line_break_in_llama_cpps_files_too():
    model = outside_data("tokenizers", "ggml-vocab-phi-3.gguf")
    text = "<|system|>\nBe brief.<|end|>\n<|user|>\n Hi<|end|>\n<|endoftext|>\n<|assistant|>\n"
    theirs = llama_cpp("llama-tokenize", "-m", model, "-p", text, "--ids", "--log-disable").stdout
    assert json.loads(ingot("tokenize", model, input=text).stdout) == json.loads(theirs)


def test_tokenizer_model_matches_sentencepiece(tmp_path):
    reference = sentencepiece.SentencePieceProcessor(model_proto=samples.trained_sentencepiece())
    for text, ours in zip(TEXTS, drive(folder_of("tokenizer.model", tmp_path), TEXTS), strict=True):
        assert ours["plain"] == reference.encode(text), ascii(text)
        assert ours["text"] == text.replace("▁", " ")


def test_settings_beside_tokenizer_model(tmp_path):
    reference = samples.sentencepiece_json("first")
    reference.add_special_tokens([AddedToken("<|im_end|>", rstrip=True), "<|im_start|>"])
    end, start = map(reference.token_to_id, ["<|im_end|>", "<|im_start|>"])
    declared = {end: {"content": "<|im_end|>", "special": True, "rstrip": True}}
    for name, content in {
        "tokenizer_config": {"legacy": False, "added_tokens_decoder": declared},
        "added_tokens": {"<|im_start|>": start},
        "special_tokens_map": {"additional_special_tokens": [{"content": "<|im_start|>"}]},
    }.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    assert_matches(folder_of("tokenizer.model", tmp_path), reference)


@pytest.mark.parametrize("repo, files", [(GPT2, ["vocab.json", "merges.txt"]), (BERT, ["vocab.txt"])])
def test_bare_lists_match_tokenizer_json(repo, files, tmp_path):
    for name in [*files, "config.json", "tokenizer_config.json"]:
        shutil.copy(download(repo) / name, tmp_path)
    assert_matches(tmp_path, reference_of(download(repo)), decoded=False)


@pytest.mark.parametrize("name", ["qwen2", "legacy", "first", BERT])
def test_flags_of_added_tokens(name, tmp_path):
    reference = reference_of(folder_of(name, tmp_path))
    reference.add_tokens(
        [
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("soloword", single_word=True, normalized=False),
            AddedToken("caf\u00e9s", normalized=True),
        ]
    )
    assert_matches(save(reference, tmp_path), reference, decoded=False)


# llama.cpp 9222 lacks the first, and only approximates the others, which shows with our vocabulary.
UNSHARED = ["tekken-num3", "falcon", "deepseek-llm", "kimi-k2"]
SHARED_PATTERNS = [name for name in samples.PATTERNS if name not in UNSHARED]


@pytest.mark.parametrize(
    "name", [SMOLLM2, GPT2, *SHARED_PATTERNS, "legacy", "tokenizer.model", "words", BERT]
)
def test_llama_cpp_agrees_on_our_metadata(name, tmp_path):
    # Left out: llama.cpp 9222 has no NFC, and its own ideas of case and of marks in some patterns.
    phrases = [samples.PHRASES[i] for i in (0, 7, 8, 9)] + ["déjà vu, 你好，世界 🙂🚀 мягких  \n\n "]
    text = "<|im_start|>" + " <think></s>".join(phrases) + "<|im_end|>\n"
    model = tmp_path / "vocabulary.gguf"
    (ours,) = drive(folder_of(name, tmp_path), [text], model)
    theirs = llama_cpp("llama-tokenize", "-m", model, "--stdin", "--no-escape", "--ids", input=text)
    assert ours["special"] == json.loads(theirs.stdout)
    assert drive(model, [text]) == [ours]
    if name in samples.PATTERNS:
        assert gguf.GGUFReader(model).fields["tokenizer.ggml.pre"].contents() == name


def test_command_options(tmp_path):
    reference = samples.byte_level("llama-bpe")
    save(reference, tmp_path)
    text = "fox<|im_end|>"

    def tokenize(*options):
        return json.loads(ingot("tokenize", tmp_path, *options, input=text).stdout)

    assert tokenize() == tokenize("-p", text) == reference.encode(text).ids
    assert tokenize("--no-bos") == reference.encode(text).ids[1:]
    assert "".join(token["piece"] for token in tokenize("--pieces")) == "<|begin|>" + text
    reference.encode_special_tokens = True
    assert tokenize("--no-parse-special") == reference.encode(text).ids
    assert tokenize("--plain") == reference.encode(text).ids[1:]
    assert "not both" in ingot("tokenize", tmp_path, "-p", "a", "-f", "b", status=2).stderr


def test_a_bad_byte_that_has_no_token_is_not_lost():
    folder = download(SMOLLM2)
    ids = json.loads(ingot("tokenize", folder, input=b"a\xffb").stdout)
    assert reference_of(folder).decode(ids) == "a\ufffdb"


def other_pattern():
    cut = pre_tokenizers.Split(Regex(samples.PATTERNS["qwen2"][0].replace(r"\p{N}|", r"\p{N}+|")), "isolated")
    return pre_tokenizers.Sequence([cut, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


@pytest.mark.parametrize(
    "base, part, value, words",
    [
        ("qwen2", "pre_tokenizer", other_pattern(), "pre-tokenizer"),
        ("qwen2", "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "pre-tokenizer"),
        ("first", "pre_tokenizer", pre_tokenizers.Whitespace(), "pre-tokenizer"),
        ("legacy", "pre_tokenizer", pre_tokenizers.Digits(), "pre-tokenizer"),
        ("qwen2", "normalizer", normalizers.NFKC(), "normalizer"),
        ("legacy", "normalizer", normalizers.Lowercase(), "normalizer"),
        ("words", "normalizer", normalizers.NFKC(), "normalizer"),
        ("words", "pre_tokenizer", pre_tokenizers.WhitespaceSplit(), "pre-tokenizer"),
        ("first", "model", models.WordLevel({"a": 0}, "a"), "tokenizer model"),
    ],
)
def test_an_unknown_step_is_an_error(base, part, value, words, tmp_path):
    tokenizer = reference_of(folder_of(base, tmp_path))
    setattr(tokenizer, part, value)
    message = ingot("tokenize", save(tokenizer, tmp_path), status=1).stderr
    assert f"tokenizer.json: this {words} is not supported" in message


@pytest.mark.parametrize(
    "change, words",
    [
        ({"normalization_rule_name": "nmt_nfkc"}, "normalization rule"),
        ({"remove_extra_whitespaces": True}, "remove_extra_whitespaces"),
        ({"byte_fallback": False}, "no byte_fallback"),
        ({"model_type": "char"}, "other than BPE"),
    ],
)
def test_an_unknown_sentencepiece_setting_is_an_error(change, words, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(samples.train_sentencepiece(**change))
    assert words in ingot("tokenize", tmp_path, status=1).stderr


def test_markers_that_llama_cpp_must_show_stay_control_tokens_for_us(tmp_path):
    reference = samples.sentencepiece_json("unprefixed")
    reference.add_special_tokens(['<|"|>', "<|turn>"])
    saved = tmp_path / "vocabulary.gguf"
    drive(save(reference, tmp_path), [], saved)
    kinds = gguf.GGUFReader(saved).fields["tokenizer.ggml.token_type"].contents()
    assert kinds[-2:] == [gguf.TokenType.USER_DEFINED, gguf.TokenType.CONTROL]
    assert_matches(saved, reference, ['<|turn>a:<|"|>b<|"|>'])
