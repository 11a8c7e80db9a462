"""Images: their files, their geometry, their colours, and the suppression of boxes."""

from __future__ import annotations

import io
from functools import partial as p

import numpy as np
import tensorflow as tf
from numpy.random import Generator
from PIL import Image, PngImagePlugin

from cases.sparse import with_gradient
from function_case import Function, op
from media import Maker, cut, image_file, in_base64
from spec import Case, Input, given, ints, normal, texts, uniform

IO, IMAGE, RAW = tf.io, tf.image, tf.raw_ops
JPEG, PNG, GIF, BMP = (p(image_file, kind) for kind in ("JPEG", "PNG", "GIF", "BMP"))
JPEGS = [JPEG(), JPEG(subsampling=0, quality=98), JPEG(subsampling=1), JPEG(progressive=True), JPEG("L")]  # fmt: skip
METHODS = ["bilinear", "bicubic", "lanczos3", "lanczos5", "gaussian", "mitchellcubic"]
IMAGES, COLOURS = normal("2,A,B,3"), uniform("2,a,b,3", 0, 1)
GREYS = given([[[[0, 0, 0], [0.5, 0.5, 0.5], [1, 1, 0], [0, 1, 1], [1, 0, 1], [-1, 2, 300]]]])


def decoding(
    name: str, decode: Function, *files: Maker, rejects: list[Maker] | None = None
) -> Case:
    first, *others = ([in_base64("", make)] for make in files)
    damaged = [cut(files[0], 0.7), cut(files[0], 0.02), lambda _: b"no image", *(rejects or [])]
    bad = [[texts("")], *([in_base64("", make)] for make in damaged)]
    return op(name, lambda x: decode(IO.decode_base64(x)), *first, also=others, rejects=bad)


def deep_png(channels: int) -> Maker:
    return lambda rng: bytes(IO.encode_png(rng.integers(0, 2**16, (5, 7, channels), "u2")).numpy())


def with_chunk(name: bytes, data: bytes) -> Maker:
    chunks = PngImagePlugin.PngInfo()
    chunks.add(name, data)
    return PNG(pnginfo=chunks)


def moving_square(rng: Generator) -> bytes:
    """Pillow stores only the part of each later frame that changes."""
    frames = np.tile(rng.integers(0, 4, (1, 12, 15, 3), np.uint8) * 80, (3, 1, 1, 1))
    frames[1, 2:5, 3:6], frames[2, 6:9, 8:12] = 255, 7
    first, *later = map(Image.fromarray, frames)
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=later)
    return file.getvalue()


def transforms(count: str) -> Input:
    spread = np.array([0.3, 0.3, 9, 0.3, 0.3, 9, 0.01, 0.01])
    near = np.array([1, 0, 0, 0, 1, 0, 0, 0])
    return Input(f"{count},8", "f32", lambda rng, dims: near + spread * rng.normal(size=dims))


def projected(x: tf.Tensor, t: tf.Tensor, how: str, fill: str) -> tf.Tensor:
    common = {"images": x, "transforms": t, "interpolation": how, "fill_mode": fill}
    return RAW.ImageProjectiveTransformV3(**common, output_shape=[7, 16], fill_value=3.0)


def boxes(shape: str) -> Input:
    """Their corners are in either order."""
    return uniform(f"{shape},4", -0.1, 1.1)


def crops(x: tf.Tensor, own: tf.Tensor, method: str = "bilinear") -> list[tf.Tensor]:
    sources = tf.range(tf.shape(own)[0]) % 2
    return [IMAGE.crop_and_resize(x, own, sources, size, method, 5.0) for size in ([3, 4], [1, 2])]


def suppressions(own: tf.Tensor, scores: tf.Tensor) -> list[object]:
    common = {"boxes": own, "scores": scores, "max_output_size": 9, "iou_threshold": 0.2}
    padded = p(RAW.NonMaxSuppressionV4, **common, score_threshold=0.8, pad_to_max_output_size=True)
    return [
        RAW.NonMaxSuppression(**common),
        RAW.NonMaxSuppressionV2(**common),
        IMAGE.non_max_suppression(own, scores, 99, 0.1, -0.5),
        padded(),
        [IMAGE.non_max_suppression_with_scores(own, scores, 20, 0.3, 0.1, s) for s in (0.0, 0.4)],
    ]


PNGS = [PNG(mode) for mode in ("RGB", "RGBA", "L", "LA", "P")] + [PNG("L", transparency=90), deep_png(3), deep_png(2)]  # fmt: skip

# fmt: off
CASES = [
    decoding("decode_jpeg", lambda x: [IO.decode_jpeg(x, own) for own in (0, 1, 3)] + [IMAGE.extract_jpeg_shape(x)], *JPEGS),
    decoding("decode_jpeg_options", lambda x: [IO.decode_jpeg(x, 3, **own) for own in ({"ratio": 2}, {"ratio": 8}, {"fancy_upscaling": False}, {"dct_method": "INTEGER_ACCURATE"})], *JPEGS, JPEG("CMYK")),
    decoding("decode_jpeg_window", lambda x: IO.decode_and_crop_jpeg(x, [3, 5, 9, 11], 3), *JPEGS),
    decoding("decode_png", lambda x: [IO.decode_png(x, own, dtype) for own in (0, 1, 3, 4) for dtype in (tf.uint8, tf.uint16)], *PNGS),
    decoding("decode_png_few_bits", lambda x: [IO.decode_png(x, own) for own in (0, 1, 3)], PNG("1"), PNG("P", bits=2)),
    decoding("decode_png_gamma", p(IO.decode_png, channels=1), with_chunk(b"sRGB", b"\0"), with_chunk(b"gAMA", (45455).to_bytes(4)), with_chunk(b"gAMA", (100000).to_bytes(4))),
    decoding("decode_gif", IO.decode_gif, GIF(), GIF(frames=3), GIF("RGBA"), GIF(interlace=False), moving_square),
    decoding("decode_bmp", lambda x: [IO.decode_bmp(x, own) for own in (0, 3, 4)], BMP(), BMP("RGBA"), BMP("L")),
    decoding("decode_image", lambda x: [IO.decode_image(x, 3, dtype) for dtype in (tf.uint8, tf.uint16, tf.float32)], JPEG(), PNG("RGBA"), deep_png(3), GIF(frames=2), BMP()),
    decoding("decode_image_still", lambda x: IMAGE.resize(IO.decode_image(x, 3, expand_animations=False), [5, 6]), JPEG(), PNG("P"), GIF(frames=2), BMP()),
    decoding("decode_other_format", p(IO.decode_jpeg, channels=3), PNG(), GIF(), rejects=[GIF(frames=2)]),
    op("encode_png", lambda x, y: [IO.decode_png(IO.encode_png(x)[1]), IO.decode_png(IO.encode_png(y), dtype=tf.uint16)], ints("2,a,b,4", 0, 256, "u8"), ints("a,b,1", 0, 2**16, "u16")),
    op("encode_jpeg", lambda x: [IO.encode_jpeg(x), IO.encode_jpeg(x[..., :1], "grayscale", 30), IO.encode_jpeg(x, "rgb", 70, True, True, False, "cm", 2, 3), IMAGE.adjust_jpeg_quality(x, 40)], ints("A,19,3", 0, 256, "u8")),

    *(op(f"resize_{method}_filtered", lambda x, method=method: [IMAGE.resize(x, size, method, antialias=own) for size in ([4, 23], [17, 3]) for own in (False, True)], IMAGES, also=[[normal("0,4,4,3")], [normal("1,1,1,3")]], tol=2e-4 if method == "bicubic" else None) for method in METHODS),
    op("resize_area", lambda x: [RAW.ResizeArea(images=x, size=size, align_corners=own) for size in ([4, 23], [17, 1]) for own in (False, True)], IMAGES, grad=False),
    op("resize_bytes", lambda x: [IMAGE.resize(x, [5, 4], own, antialias=True) for own in ("area", "lanczos3", "nearest")] + [IMAGE.resize_with_pad(x, 8, 5)], ints("A,B,1", 0, 256, "u8")),
    op("resize_bytes_bilinear", lambda x: [IMAGE.resize(x, own) for own in ([4, 23], [170, 130], [1, 1])], ints("2,A,B,3", 0, 256, "u8"), also=[[ints("1,1,1,2", 0, 256, "u8")], [ints("0,2,2,1", 0, 256, "u8")]]),
    *(op(f"scale_and_translate_{kernel}", lambda x, s, t, kernel=kernel: RAW.ScaleAndTranslate(images=x, size=[8, 9], scale=s, translation=t, kernel_type=kernel), IMAGES, given([0.57, 1.3]), given([1.9, -2.3])) for kernel in ("lanczos1", "box")),
    op("scale_and_translate_gradient", with_gradient(p(IMAGE.resize, size=[5, 20], antialias=True)), IMAGES, grad=False),
    *(op(f"projective_{how.lower()}_{fill.lower()}", p(projected, how=how, fill=fill), IMAGES, transforms("2"), also=[[IMAGES, transforms("1")]], rejects=[[IMAGES, transforms("3")]], tol=2e-4) for how in ("BILINEAR", "NEAREST") for fill in ("CONSTANT", "REFLECT", "WRAP", "NEAREST")),
    op("projective_bytes", lambda x, t: RAW.ImageProjectiveTransformV2(images=x, transforms=t, output_shape=[6, 6], interpolation="NEAREST"), ints("2,a,b,1", 0, 256, "u8"), given([[0, 1, 0.5, 1, 0, -0.5, -0.25, 0]])),
    op("crop_and_resize", crops, IMAGES, boxes("a"), also=[[IMAGES, boxes("0")]], rejects=[[normal("1,4,4,3"), boxes("2")]]),
    op("crop_and_resize_nearest", p(crops, method="nearest"), IMAGES, boxes("a"), grad=False),
    op("crop_and_resize_gradient", with_gradient(lambda x, own: crops(x, own)[0]), IMAGES, boxes("a"), grad=False),
    op("rgb_to_hsv", IMAGE.rgb_to_hsv, COLOURS, also=[[uniform("0,1,1,3", 0, 1)]], rejects=[[normal("1,1,1,4")]]),
    op("colours", lambda x: [IMAGE.rgb_to_hsv(x), IMAGE.hsv_to_rgb(tf.clip_by_value(x, 0, 1)), IMAGE.adjust_contrast(x, 1.7), *(IMAGE.adjust_hue(x, own) for own in (-0.4, 0.9)), *(IMAGE.adjust_saturation(x, own) for own in (0.3, 4))], COLOURS, also=[[GREYS]], grad=False),
    op("colours_composed", lambda x: [IMAGE.rgb_to_grayscale(x), IMAGE.rgb_to_yuv(x), IMAGE.per_image_standardization(x), IMAGE.sobel_edges(x), IMAGE.rot90(x), IMAGE.central_crop(x, 0.6), IMAGE.resize_with_crop_or_pad(x, 3, 9), IMAGE.adjust_gamma(x, 2.0)], COLOURS),

    op("non_max_suppression", suppressions, boxes("40"), normal("40"), also=[[boxes("0"), normal("0")], [boxes("30"), ints("30", 0, 3, "f32")]], rejects=[[boxes("3"), normal("4")]], grad=False),
    op("resize_without_pixels", lambda x: IMAGE.resize(x, [3, 3], "lanczos3"), normal("1,2,2,1"), rejects=[[normal("1,0,2,1")]]),
    op("non_max_suppression_overlaps", lambda x, scores: IMAGE.non_max_suppression_overlaps(x, scores, 5, 0.7, -1.0), uniform("A,A", 0, 1), normal("A"), rejects=[[normal("3,4"), normal("3")]]),
    op("non_max_suppression_padded", lambda own, scores: IMAGE.non_max_suppression_padded(own, scores, 6, 0.3, 0.1, True, tile_size=8), boxes("2,20"), uniform("2,20", 0, 1)),
    *(op(f"non_max_suppression_combined_{kinds}", lambda own, scores: [IMAGE.combined_non_max_suppression(own, scores, 3, total, 0.3, 0.4, pads, clips) for total, pads, clips in ((5, False, True), (20, True, False), (20, False, True))], boxes(f"2,A,{kinds}"), uniform("2,A,3", 0, 1), rejects=[[boxes("2,4,2"), uniform("2,4,3", 0, 1)]], grad=False) for kinds in (1, 3)),
]
# fmt: on
