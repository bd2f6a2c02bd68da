"""Texts to tokenize, and small tokenizers trained with `tokenizers` and `sentencepiece`."""

import functools
import io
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
# By the name that llama.cpp gives each.
PATTERNS = {
    "llama-bpe": [WORD + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES],
    "dbrx": [WORD + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES],
    "qwen2": [WORD + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES],
    "qwen35": [
        CONTRACTION + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + SPACES
    ],
    "tekken": [CASED.replace("END", "") + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + SPACES],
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
    tokenizer.pre_tokenizer = pre.Sequence([*cuts, tokenizer.pre_tokenizer])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|begin|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    if name.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    if name in ("llama-bpe", "tekken"):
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
