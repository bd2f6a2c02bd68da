"""Texts to tokenize, and small tokenizers trained with `tokenizers` and `sentencepiece`."""

import base64
import functools
import io
import json
import random

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

PHRASES = [
    "The quick brown fox doesn't jump; I'm sure they'll say WE'VE SEEN IT'S HERE.",
    "Größere Übungen, déjà vu, naïve façade, İstanbul, ǅungla, ſ'ſ, Tiếng Việt rất đẹp",
    "Съешь ещё этих мягких булок. ΟΔΥΣΣΕΥΣ και γλώσσα",
    "你好，世界！今天天气很好。日本語のテキストとカタカナ、한국어 문장입니다",
    "مرحبًا بالعالم שָׁלוֹם नमस्ते दुनिया क़ สวัสดีครับ தமிழ்",
    "e\u0301 a\u0323\u0307 a\u0307\u0323 \u212b \u1112\u1161\u11ab \uac00\u11a7 \ufb01 \u0344 \uf900",
    "🙂 👩\u200d👩\u200d👧 👍🏽 🇩🇪 ❤\ufe0f 🚀🚀🚀",
    "def f(x):\n\tif x >= 10:\n        return {'a': [1, 2]}  # done\r\n\r\n",
    'int main(void) {\n    printf("%d\\n", parseHTTPHeader(a->b));\n}\n</div>\n// a/b/\n',
    "1 22 333 4444 1234567890 3.14159 1,000,000 ½ ² Ⅻ ٣٤٥ 2024-01-02",
]
ODD = [" ", "  ", "     ", "\n", "\n\n", "\r\n", "\t", " \n ", "▁", "▁▁", "'", "'S", "##", "_"]
ODD += "\x00\x04\x0b\x1c\x7f\x85\xa0\xad\u180e\u2003\u2028\u200b\u3000\ufeff\ufffd"
MARKUP = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<s>", "</s>", "[SEP]", "<think>", "<|im_"]
MARKUP += ["<left>", "<right>", "soloword", "caf\u00e9s", "cafe\u0301s"]
BLOCKS = [(0x20, 0x24F), (0x300, 0x34E), (0x391, 0x3A1), (0x400, 0x4FF), (0x905, 0x94D), (0x1100, 0x11FF)]
BLOCKS += [(0x2000, 0x205F), (0x3041, 0x3096), (0x4E00, 0x9FA5), (0xAC00, 0xD7A3), (0x1F600, 0x1F64F)]

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+END|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*END|"
)
WORD = CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|"
SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
KIMI = CASED.replace("END", CONTRACTION + "?").replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]")
THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
DEEPSEEK_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102"
    "\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3"
    "\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06"
    "\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3"
    "\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df"
    "\U0001e900-\U0001e943"
)
# By the name that llama.cpp gives each.
PATTERNS = {
    "llama-bpe": [WORD + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES],
    "dbrx": [WORD + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES],
    "qwen2": [WORD + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES],
    "qwen35": [
        CONTRACTION + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + SPACES
    ],
    "tekken": [CASED.replace("END", "") + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + SPACES],
    "tekken-num3": [CASED.replace("END", "") + THOUSANDS + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + SPACES],
    "kimi-k2": [r"[\p{Han}]+|" + KIMI + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES],
    "deepseek-llm": [
        "[\r\n]",
        rf"\s?[{DEEPSEEK_LETTERS}]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        DEEPSEEK_CJK,
    ],
    "deepseek-coder": ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK],
    "falcon": ["[0-9][0-9][0-9]"],
    "gpt-4o": [CASED.replace("END", CONTRACTION + "?") + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + SPACES],
    "seed-coder": [WORD + r"\p{N}{1}| ?[^\s\p{L}\p{N}" + "\r\n]+" + SPACES],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[一-龥\u3040-ゟ゠-ヿ]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"""
        r" ?[\p{P}\p{S}]+[\r\n]*" + SPACES,
    ],
}


def random_texts(count, seed, extras=()):
    """Fragments of phrases, odd characters and `extras`, joined at random."""
    rng = random.Random(seed)

    def fragment():
        kind = rng.random()
        if kind < 0.5:
            phrase = rng.choice(PHRASES)
            start = rng.randrange(len(phrase))
            return phrase[start : start + rng.randint(1, 24)]
        if kind < 0.85:
            return rng.choice([*ODD, *extras]) * rng.choice([1, 1, 1, 2, 5])
        block = rng.choice(BLOCKS)
        return "".join(chr(rng.randint(*block)) for _ in range(rng.randint(1, 4)))

    return ["".join(fragment() for _ in range(rng.randint(1, 12))) for _ in range(count)]


@functools.cache
def trained_bytes():
    """Trained on unsplit text, so that tokens span any boundary and a wrong cut changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=2000, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(random_texts(1500, seed=1), trainer)
    return tokenizer.to_str()


def byte_level(name):
    tokenizer = Tokenizer.from_str(trained_bytes())
    how = {"behavior": "removed", "invert": True} if name in ("dbrx", "gpt-4o") else {"behavior": "isolated"}
    cuts = [pre.Split(Regex(pattern), **how) for pattern in PATTERNS[name]]
    if name in ("deepseek-llm", "deepseek-coder"):
        cuts.append(pre.Digits(individual_digits=True))
    steps = [*cuts, tokenizer.pre_tokenizer]
    if name == "falcon":
        steps = [pre.Punctuation("contiguous"), pre.ByteLevel(add_prefix_space=False), pre.Digits(), *cuts]
    tokenizer.pre_tokenizer = pre.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|begin|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    if name.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    if name in ("llama-bpe", "tekken", "tekken-num3"):
        tokenizer.model.ignore_merges = True
        begin = [("<|begin|>", tokenizer.token_to_id("<|begin|>"))]
        template = processors.TemplateProcessing(single="<|begin|> $A", special_tokens=begin)
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


def train_sentencepiece(**changes):
    """A tokenizer.model with the settings of Llama 2's."""
    settings = {
        "model_type": "bpe",
        "vocab_size": 1500,
        "character_coverage": 0.98,
        "byte_fallback": True,
        "split_digits": True,
        "allow_whitespace_only_pieces": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    model = io.BytesIO()
    sentences = iter(random_texts(1500, seed=1))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=model, minloglevel=2, num_threads=1, **settings | changes
    )
    return model.getvalue()


trained_sentencepiece = functools.cache(train_sentencepiece)

SENTENCEPIECE_FORMS = ["legacy", "unprefixed", "first", "always", "never", "split"]


def sentencepiece_json(form):
    """The trained model as a tokenizer.json, in one of the forms that `transformers` has written."""
    source = sentencepiece.SentencePieceProcessor(model_proto=trained_sentencepiece())
    vocab = {source.id_to_piece(i): i for i in range(len(source))}
    halves = ((piece[:at], piece[at:]) for piece in vocab for at in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in vocab and right in vocab]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    mark = normalizers.Replace(" ", "▁")
    if form == "legacy":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), mark])
    elif form == "unprefixed":
        tokenizer.normalizer = mark
        tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    elif form == "split":
        tokenizer.pre_tokenizer = pre.Metaspace()
    else:
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=form, split=False)
    strip = [] if form in ("unprefixed", "never") else [decoders.Strip(" ", left=1)]
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@functools.cache
def trained_unigram():
    """The pieces and the character map of a model with SentencePiece's default settings."""
    from sentencepiece import sentencepiece_model_pb2

    settings = {
        "byte_fallback": False,
        "remove_extra_whitespaces": True,
        "normalization_rule_name": "nmt_nfkc",
    }
    settings |= {
        "model_type": "unigram",
        "vocab_size": 900,
        "hard_vocab_limit": False,
        "character_coverage": 0.98,
    }
    model = sentencepiece_model_pb2.ModelProto.FromString(train_sentencepiece(**settings))
    pieces = [(piece.piece, piece.score) for piece in model.pieces[3:]]
    return pieces, model.normalizer_spec.precompiled_charsmap


UNIGRAM_FORMS = ["words", "squeezed", "stripped", "unsplit", "bare"]


def unigram_json(form):
    """With XLM-RoBERTa's special tokens. The first three forms are those that `transformers` has written."""
    pieces, charsmap = trained_unigram()
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    tokenizer = Tokenizer(models.Unigram([(name, 0.0) for name in special] + pieces, unk_id=3))
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken("<left>", lstrip=True, normalized=False), AddedToken("caf\u00e9s")])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> </s> $B </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    more = {
        "squeezed": [normalizers.Replace(Regex(" {2,}"), " ")],
        "stripped": [normalizers.Strip(left=False), normalizers.Replace(Regex(" {2,}"), "▁")],
    }
    if form != "bare":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Precompiled(charsmap), *more.get(form, [])])
    tokenizer.pre_tokenizer = {
        "words": pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()]),
        "unsplit": pre.Metaspace(prepend_scheme="first", split=False),
    }.get(form, pre.Metaspace())
    return tokenizer


def with_charsmap(change):
    """A tokenizer.json whose character map has gone through `change`."""
    content = json.loads(unigram_json("words").to_str())
    step = content["normalizer"]["normalizers"][0]
    step["precompiled_charsmap"] = base64.b64encode(change(trained_unigram()[1])).decode()
    return json.dumps(content)
