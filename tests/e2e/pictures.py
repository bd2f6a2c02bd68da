"""Seeded pictures, as Pillow's objects, files and data URLs."""

import base64
import io

import numpy as np
import pytest

Image = pytest.importorskip("PIL.Image")


def picture(width, height, seed=0, mode="RGB"):
    """Blotches with some noise, so that both smooth and sharp parts go through a filter."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (3, 4, 4), np.uint8)).split()
    planes = np.dstack([plane.resize((width, height), Image.BILINEAR) for plane in coarse])
    noisy = (planes + random.normal(0, 30, planes.shape)).clip(0, 255).astype(np.uint8)
    if mode == "CMYK":
        return Image.frombytes(mode, (width, height), noisy.tobytes())
    whole = Image.fromarray(noisy)
    return whole.convert(mode) if "A" in mode else whole.convert("RGB").convert(mode)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def turned(orientation, endian="<"):
    exif = Image.Exif()
    exif.endian = endian
    exif[0x10F] = "a camera"
    exif[0x112] = orientation
    return exif.tobytes()


def as_shown(data):
    """What transformers' load_image() and its processor make of a file."""
    from PIL import ImageOps

    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def resized(image, width, height, kernel=Image.BICUBIC):
    """Across and then down, as torchvision does. Pillow 13 sometimes takes the other order."""
    return image.resize((width, image.height), kernel).resize((width, height), kernel)


def in_base64(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{in_base64(data)}"
