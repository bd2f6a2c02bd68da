"""Decoding and resizing give Pillow's bytes."""

import struct
import zlib

import numpy as np
import pytest
from pictures import Image, as_shown, encoded, picture, resized, turned
from support import tool


@pytest.fixture
def decode(tmp_path):
    def run(data, *size, status=0):
        (tmp_path / "in").write_bytes(data)
        result = tool("image_driver", "pixels", tmp_path / "in", tmp_path / "out", *size, status=status)
        if status:
            return result.stderr
        return np.fromfile(tmp_path / "out", np.uint8).reshape(*map(int, result.stdout.split()), 3)

    return run


def raw_png(width, height, depth, colour_type, rows=b"", interlaced=0):
    """For what Pillow cannot write."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, interlaced)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def scanlines(pixels):
    return b"".join(b"\0" + row.tobytes() for row in pixels if row.size)


@pytest.mark.parametrize(
    "format, mode, options",
    [
        *[("PNG", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
        ("PNG", "P", {"transparency": bytes(range(0, 200))}),
        ("PNG", "L", {"transparency": 128}),
        *[("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")],
        ("JPEG", "RGB", {"progressive": True, "subsampling": "4:2:2"}),
        ("JPEG", "RGB", {"subsampling": "4:4:4", "quality": 100}),
    ],
)
def test_every_kind_of_pixel(decode, format, mode, options):
    data = encoded(picture(53, 37, mode=mode), format, **options)
    assert np.array_equal(decode(data), as_shown(data))


def test_deep_and_interlaced_pngs(decode):
    deep = np.random.default_rng(0).integers(0, 1 << 16, (11, 13, 4)).astype(">u2")
    data = raw_png(13, 11, 16, 6, scanlines(deep))
    assert np.array_equal(decode(data), as_shown(data))
    grey = deep[..., :1]  # Pillow clips these to white
    assert np.array_equal(decode(raw_png(13, 11, 16, 0, scanlines(grey))), (grey >> 8).repeat(3, -1))
    passes = [
        (0, 0, 8, 8),
        (0, 4, 8, 8),
        (4, 0, 8, 4),
        (0, 2, 4, 4),
        (2, 0, 4, 2),
        (0, 1, 2, 2),
        (1, 0, 2, 1),
    ]
    rows = b"".join(scanlines(deep[y::down, x::across]) for y, x, down, across in passes)
    assert np.array_equal(decode(raw_png(13, 11, 16, 6, rows, interlaced=1)), as_shown(data))


@pytest.mark.parametrize("format, endian", [("JPEG", "<"), ("JPEG", ">"), ("PNG", ">")])
def test_exif_orientation(decode, format, endian):
    shown = set()
    for orientation in range(10):
        data = encoded(picture(24, 16), format, exif=turned(orientation, endian))
        assert np.array_equal(decode(data), as_shown(data))
        shown.add(as_shown(data).tobytes())
    assert len(shown) == 8


def test_resizing(decode):
    random = np.random.default_rng(0)
    for sizes in [
        (1, 1, 32, 32),
        (300, 40, 1, 40),
        (64, 64, 64, 64),
        *random.integers(2, 200, (25, 4)).tolist(),
    ]:
        source, size = picture(*sizes[:2]), tuple(sizes[2:])
        assert np.array_equal(decode(encoded(source), *size), resized(source, *size)), sizes
        for number, kernel in [(1, Image.BILINEAR), (2, Image.LANCZOS)]:
            assert np.array_equal(decode(encoded(source), *size, number), resized(source, *size, kernel)), (
                sizes
            )


def test_what_is_wrong_is_named(decode):
    png, jpeg = encoded(picture(64, 64)), encoded(picture(64, 64), "JPEG")
    frame = jpeg.index(b"\xff\xc0") + 5
    progressive = encoded(Image.new("L", (8, 8)), "JPEG", progressive=True)
    last_scan = progressive[progressive.rindex(b"\xff\xda") : -2]
    for data, words in [
        (b"", "empty"),
        (b"hello", "neither PNG nor JPEG"),
        (encoded(picture(8, 8), "GIF"), "is GIF"),
        (b"RIFF\0\0\0\0WEBPVP8 ", "is WebP"),
        (png[: len(png) // 2], "cut short"),
        (png[:20], "cut short"),
        (png[:33] + struct.pack(">I", 2**31 - 1) + b"eXIf" + png[33:], "cut short"),
        (png[:100] + bytes(10) + png[110:], "PNG can't be read"),
        (jpeg[:-200], "cut short"),
        (jpeg[:-200] + b"\xff\xd9", "cut short"),
        (progressive[:-2] + last_scan * 200 + b"\xff\xd9", "too many scans"),
        (raw_png(8193, 8192, 8, 2), "8193 x 8192 pixels"),
        (raw_png(2**31 - 1, 1, 16, 6), "2147483647 x 1 pixels"),
        (jpeg[:frame] + struct.pack(">HH", 60000, 50000) + jpeg[frame + 4 :], "50000 x 60000 pixels"),
    ]:
        assert words in decode(data, status=1)
