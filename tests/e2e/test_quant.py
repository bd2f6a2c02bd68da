"""The block encoders against llama.cpp's library, and the decoders against it and the gguf package."""

import ctypes
import functools
import itertools

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support import llama_cpp_program, tool

ENCODED = "f32 f16 bf16 q4_0 q4_1 q5_0 q5_1 q8_0 q2_k q3_k q4_k q5_k q6_k iq4_nl iq4_xs".split()  # noqa: SIM905
CODEBOOKS = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
ENCODED += [*CODEBOOKS, "mxfp4", "tq1_0", "tq2_0", "q2_0"]
ONLY_DECODED = ["nvfp4", "q1_0", "f8_e4m3"]
NEWEST = ["q2_0", "f8_e4m3"]  # llama.cpp 9222 lacks them
COLUMNS = 768


@functools.cache
def ggml():
    folder = llama_cpp_program("llama-quantize").resolve().parent
    found = [*folder.glob("libggml-base.*"), *folder.parent.glob("lib/libggml-base.*")]
    if not found:
        pytest.skip("this llama.cpp has no shared libggml-base")
    library = ctypes.CDLL(str(found[0]))
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    library.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    library.ggml_type_name.restype = ctypes.c_char_p
    return library


@functools.cache
def our_types():
    rows = (line.split() for line in tool("quantize_rows", "types").stdout.splitlines())
    return {name: tuple(map(int, (number, *rest))) for number, name, *rest in rows}


def ours(mode, name, shape, data):
    output = tool("quantize_rows", mode, name, *shape, input=data).stdout
    return np.frombuffer(output.encode(errors="surrogateescape"), np.uint8)


def reference_encode(name, values, importance):
    number, block_values, block_bytes, *_ = our_types()[name]
    out = np.zeros(values.size // block_values * block_bytes, np.uint8)
    weights = None if importance is None else importance.ctypes.data
    ggml().ggml_quantize_chunk(number, values.ctypes.data, out.ctypes.data, 0, *values.shape, weights)
    return out


@functools.cache
def awkward_rows():
    """Rows of each kind that takes a search down a different path."""
    rng = np.random.default_rng(0)
    rows = 11
    shape = (rows, COLUMNS)

    def normal():
        return rng.standard_normal(shape)

    def by_group(size, draw):
        return draw((rows, COLUMNS // size)).repeat(size, axis=1)

    def powers(size, low, high):
        return 10 ** by_group(size, lambda s: rng.uniform(low, high, s))

    kinds = {
        "normal": normal() * 0.02,
        "f16": (normal() * 0.05).astype(np.float16),
        "heavy tails": rng.standard_t(2, shape) * 0.01,
        "outliers": normal() * np.where(rng.random(shape) < 0.01, 1000, 0.01),
        "zero": np.zeros(shape),
        "signed zero": normal() * 0.0,
        "sparse": normal() * (rng.random(shape) < 0.05),
        "zero groups": normal() * (by_group(32, rng.random) < 0.5),
        "constant blocks": by_group(256, rng.standard_normal),
        "constant groups": by_group(32, rng.standard_normal),
        "nearly constant": by_group(32, rng.standard_normal) * (1 + normal() * powers(256, -7.5, -3)),
        "positive": np.abs(normal()) + powers(32, -2, 1),
        "negative": -np.abs(normal()) - powers(32, -2, 1),
        "ties": rng.integers(-16, 17, shape) / 2,
        "byte ties": np.where(np.arange(COLUMNS) % 16, rng.integers(-254, 255, shape) / 2, 127),
        "two values": rng.choice([-1.0, 1.0], shape),
        "uneven groups": normal() * powers(16, -6, 1),
        "small": normal() * powers(256, -10, -4),
        "near the zero threshold": normal() * powers(256, -17, -12),
        "tiny": normal() * powers(256, -44, -17),
        "large": normal() * powers(256, 2, 9),
        "huge": normal() * powers(256, 9, 37),
    }
    return np.repeat(list(kinds), rows), np.concatenate(list(kinds.values())).astype(np.float32)


def importance_of(kind):
    rng = np.random.default_rng(0)
    spread = rng.lognormal(0, 2, COLUMNS)
    weights = {
        "none": None,
        "spread": spread,
        "sparse": spread * (rng.random(COLUMNS) < 0.08),
        "one a group": spread * (np.arange(COLUMNS) % 32 == 5),  # makes fits with negative scales
        "partly zero": spread * (np.arange(COLUMNS) // 160 % 3 == 2),
    }[kind]
    return None if weights is None else weights.astype(np.float32)


def differing_kinds(name, kinds, values, importance):
    expected = reference_encode(name, values, importance)
    if importance is None:
        actual = ours("encode", name, values.shape, values.tobytes())
    else:
        actual = ours("encode-weighted", name, values.shape, values.tobytes() + importance.tobytes())
    return sorted(set(kinds[(actual != expected).reshape(len(values), -1).any(axis=1)].tolist()))


def comparable_rows(name):
    """Leaves out the rows on which llama.cpp aborts or writes a damaged block."""
    kinds, values = awkward_rows()
    keep = np.ones(len(values), bool)
    if name in CODEBOOKS:  # which are slow in llama.cpp, and so get fewer rows
        keep = (kinds != "huge") & (np.arange(len(values)) % 11 < 3)
    if name == "iq3_s":
        zero = ~values.reshape(len(values), -1, 8, 32).any(axis=3)
        keep &= ~(zero[:, :, :-1] & ~zero[:, :, 1:]).any(axis=(1, 2))
    if name == "mxfp4":  # its exponent would be 255, which means NaN
        peaks = np.abs(values.reshape(len(values), -1, 32)).max(axis=2)
        keep = ~((peaks >= 2.0**-126) & (peaks < 2.0**-125)).any(axis=1)
    if name == "q2_0":  # it converts infinity to an integer
        keep = kinds != "tiny"
    return kinds[keep], values[keep]


IMPORTANCE = ["none", "spread", "sparse", "one a group", "partly zero"]
REFUSED = [("iq1_s", "none"), ("iq2_xxs", "none"), ("iq2_xs", "none")]  # by llama.cpp's library


@pytest.mark.parametrize(
    ("name", "importance"), [case for case in itertools.product(ENCODED, IMPORTANCE) if case not in REFUSED]
)
def test_encoder_writes_llama_cpps_bytes(name, importance):
    if llama_cpp_lacks(name):
        pytest.skip(f"opt-in: llama.cpp 9222 has no {name}; set INGOT_LLAMA_CPP to a newer one")
    assert differing_kinds(name, *comparable_rows(name), importance_of(importance)) == []


def test_a_zero_group_leaves_the_rest_of_an_iq3_s_block_intact():
    """llama.cpp writes the groups that follow it in the wrong place."""
    values = np.random.default_rng(0).standard_normal((1, 256)).astype(np.float32)
    values[0, 32:64] = 0
    blocks = ours("encode", "iq3_s", values.shape, values.tobytes())
    assert (gguf.dequantize(blocks, Type.IQ3_S) - values).std() < 0.25


def llama_cpp_lacks(name):
    return name in NEWEST and not hasattr(ggml(), "dequantize_row_" + name)


def test_types_are_llama_cpps():
    for name, (number, block_values, block_bytes, decodes, encodes) in our_types().items():
        assert (decodes, encodes) == (name in ENCODED + ONLY_DECODED, name in ENCODED)
        if llama_cpp_lacks(name):
            continue
        assert ggml().ggml_type_name(number).decode().lower() == name
        assert (ggml().ggml_blck_size(number), ggml().ggml_type_size(number)) == (block_values, block_bytes)
    numbers = range(max(row[0] for name, row in our_types().items() if not llama_cpp_lacks(name)) + 1)
    stored = {ggml().ggml_type_name(n).decode().lower() for n in numbers if ggml().ggml_blck_size(n)}
    assert stored - set(our_types()) == {"q8_1", "q8_k"}  # these two only ever hold activations


def random_blocks(name):
    """Enough random bytes to reach every point of the largest grid, and how ingot decodes them."""
    _, block_values, block_bytes, *_ = our_types()[name]
    count = 1 << 18
    blocks = np.random.default_rng(1).integers(0, 256, count // block_values * block_bytes, np.uint8)
    return blocks, ours("decode", name, (1, count), blocks.tobytes()).view(np.float32)


def assert_same_floats(actual, expected):
    numbers = ~np.isnan(expected)
    assert numbers.mean() > 0.8
    assert np.array_equal(np.isnan(actual), ~numbers)
    assert np.array_equal(actual[numbers].view(np.uint32), expected[numbers].view(np.uint32))


@pytest.mark.parametrize("name", [name for name in ENCODED + ONLY_DECODED if name != "q1_0"])
def test_decoder_matches_the_gguf_package(name):
    if name in NEWEST and name.upper() not in Type.__members__:
        pytest.skip(f"opt-in: no released gguf package has {name}; put llama.cpp's gguf-py on PYTHONPATH")
    blocks, actual = random_blocks(name)
    with np.errstate(all="ignore"):
        assert_same_floats(actual, gguf.dequantize(blocks, Type[name.upper()]).ravel())


@pytest.mark.parametrize("name", [name for name in ENCODED + ONLY_DECODED if name not in ENCODED[:3]])
def test_decoder_matches_llama_cpp(name):
    if llama_cpp_lacks(name):
        pytest.skip(f"opt-in: llama.cpp 9222 has no {name}; set INGOT_LLAMA_CPP to a newer one")
    blocks, actual = random_blocks(name)
    expected = np.empty_like(actual)
    decode = getattr(ggml(), "dequantize_row_" + name.replace("_k", "_K"))
    decode(
        ctypes.c_void_p(blocks.ctypes.data),
        ctypes.c_void_p(expected.ctypes.data),
        ctypes.c_int64(actual.size),
    )
    assert_same_floats(actual, expected)
