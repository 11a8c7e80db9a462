"""Recipes for text, records, images and sound, as the bytes that a served model is sent."""

from __future__ import annotations

import base64
import io
import wave
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.random import Generator
from PIL import Image

from spec import Input, made

Maker = Callable[[Generator], bytes]
WORDS = "the a Cat dog, sat on mat! Zoë İstanbul straße 東京 ΟΔΟΣ it's x_1 42 <br/> 🙂".split()


def word(rng: Generator) -> bytes:
    return WORDS[rng.integers(len(WORDS))].encode()


def sentence(rng: Generator) -> bytes:
    """Up to eight words, with uneven white space."""
    gaps = [b" ", b" ", b"  ", b"\t", b"\n"]
    return b"".join(word(rng) + gaps[rng.integers(5)] for _ in range(rng.integers(9)))


def in_base64(shape: str, make: Maker) -> Input:
    """For bytes that may end in a zero, which NumPy would drop. The model decodes them."""
    return made(shape, lambda rng: base64.urlsafe_b64encode(make(rng)))


def cut(make: Maker, share: float) -> Maker:
    """The start of what `make` gives."""
    return lambda rng: (whole := make(rng))[: int(len(whole) * share)]


def picture(rng: Generator, height: int, width: int) -> Image.Image:
    """Smooth colours and opacity, with some noise."""
    coarse = Image.fromarray(rng.integers(0, 256, (4, 4, 4), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray((smooth + rng.normal(0, 8, smooth.shape)).clip(0, 255).astype(np.uint8))


def image_file(kind: str, mode: str = "RGB", frames: int = 1, **options: Any) -> Maker:
    """A file as Pillow saves it, of a size that no block divides."""

    def make(rng: Generator) -> bytes:
        height, width = rng.integers(19, 44, 2) | 1
        first, *later = (picture(rng, height, width).convert(mode) for _ in range(frames))
        animation = {"save_all": True, "append_images": later} if later else {}
        first.save(file := io.BytesIO(), kind, **options, **animation)
        return file.getvalue()

    return make


def wav_file(channels: int, moments: int, rate: int = 16000) -> Maker:
    def make(rng: Generator) -> bytes:
        with wave.open(file := io.BytesIO(), "wb") as sound:
            sound.setparams((channels, 2, rate, moments, "NONE", ""))
            levels = rng.integers(-(2**15), 2**15, moments * channels, np.int16)
            sound.writeframes((levels | 0x100).tobytes())  # so that the file ends in no zero
        return file.getvalue()

    return make


def feature(values: Sequence[Any] | np.ndarray) -> tf.train.Feature:
    kind = np.asarray(values).dtype.kind
    name = {"f": "float_list", "i": "int64_list"}.get(kind, "bytes_list")
    return tf.train.Feature(**{name: {"value": list(values)}})


def some_words(rng: Generator, count: int) -> np.ndarray:
    return np.array([word(rng) for _ in range(count)], "S")


def example(features: Mapping[str, Any], lists: Mapping[str, Any] | None = None) -> bytes:
    """A record. It ends with a field that readers skip, and so in no zero."""
    context = tf.train.Features(feature={key: feature(own) for key, own in features.items()})
    steps = {key: {"feature": [feature(x) for x in own]} for key, own in (lists or {}).items()}
    record = tf.train.SequenceExample(context=context, feature_lists={"feature_list": steps})
    if lists is None:
        return bytes(tf.train.Example(features=context).SerializeToString()) + b"\x78\x01"
    return bytes(record.SerializeToString(deterministic=True))
