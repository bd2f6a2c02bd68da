"""Token ids against `tokenizers`, `sentencepiece`, llama.cpp and its published cases."""

import functools
import json
import shutil
from pathlib import Path

import gguf
import pytest
import sentencepiece
import tokenizer_samples as samples
from huggingface_hub import snapshot_download
from support import GPT2, SMOLLM2, ingot, llama_cpp, outside_data, tool
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

BERT = "google-bert/bert-base-uncased"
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


@pytest.mark.parametrize("name", [SMOLLM2, GPT2, *samples.PATTERNS, "legacy", "tokenizer.model", BERT])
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
        ("first", "model", models.Unigram([("a", 0.0)]), "tokenizer model"),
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
