"""Teacher files and receipts, read and written from their description in docs/internals/measuring.md."""

import hashlib
import json
import random
import struct
from dataclasses import dataclass

import numpy as np
from support import ingot

HEADER = struct.Struct("<8sII32s3Q6Q32s32s32s128s128s")
TERMS_SIZE = 120
CONTINUATION = 32

QUICK = {"prompt_tokens": 16, "output_tokens": 8}
CONTRACT = {"primary": "decode", "regimes": {"decode": QUICK, "prefill": QUICK}}


@dataclass
class Teacher:
    passages: list  # of (tokens, how many of them are the prompt)
    logits: np.ndarray
    hidden: np.ndarray
    continuations: np.ndarray

    @classmethod
    def read(cls, path):
        data = path.read_bytes()
        fields = HEADER.unpack_from(data)
        magic, version, _, plan_hash = fields[:4]
        vocabulary, width, count, token_count, rows, size, binding = fields[7:14]
        assert (magic, version, size) == (b"INGOTTCH", 1, len(data))
        assert binding == hashlib.sha256(data[:TERMS_SIZE]).digest()
        assert data[-32:] == hashlib.sha256(data[:-32]).digest()
        plan = np.frombuffer(data, "<i4", 2 * count + token_count, HEADER.size)
        assert plan_hash == hashlib.sha256(plan).digest()
        values = np.frombuffer(data, "<f4", rows * (vocabulary + width), HEADER.size + plan.nbytes)
        continuations = np.frombuffer(data[HEADER.size + plan.nbytes + values.nbytes : -32], "<i4")
        passages, words = [], plan.tolist()
        while words:
            passages.append((words[2 : 2 + words[0]], words[1]))
            words = words[2 + words[0] :]
        values = values.reshape(rows, -1)
        return cls(passages, *np.hsplit(values, [vocabulary]), continuations.reshape(count, CONTINUATION))


def prose(words, seed=0):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 7))) for _ in range(words))


def write_prose(path, words=400, seed=0):
    path.write_text(prose(words, seed))
    return path


def first_tokens(model, text, count, path):
    """Saves a start of the text that has this many tokens, and returns the path and the tokens."""
    size, tokens = 0, []
    while len(tokens) < count:
        size += count - len(tokens)
        path.write_text(text[:size].rstrip())
        tokens = json.loads(ingot("tokenize", model, input=path.read_text()).stdout)
    return path, tokens


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def hashed(receipt):
    rest = {key: value for key, value in receipt.items() if key != "sha256"}
    text = json.dumps(rest, separators=(",", ":"), ensure_ascii=False, sort_keys=True)
    return rest | {"sha256": hashlib.sha256(text.encode()).hexdigest()}


def measure(*args, cache, **options):
    """Runs a command on one thread, with ingot's cache in a folder of the test's."""
    return ingot(*args, "-t", 1, env={"INGOT_CACHE": cache}, **options)
