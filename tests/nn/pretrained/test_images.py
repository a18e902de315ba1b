"""Reading pictures as people really save them, and preprocessing them as timm does."""

import io
import json
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from support import DATA

from jaxops import nn

GREY = np.arange(3, 256, 4, np.uint8).reshape(4, 16)


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags


def write_deep_colour_png(path, pixels):
    """Pillow cannot write these."""

    def chunk(kind, data):
        return struct.pack(f">I4s{len(data)}sI", len(data), kind, data, zlib.crc32(kind + data))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


@pytest.mark.oldest_jax
def test_preprocess_has_the_bits_of_timms_transform():
    with np.load(DATA / "timm.npz") as timm:
        cases = json.loads(timm["transforms"].item())
    assert len(cases) == 120
    for i, case in enumerate(cases):
        pixels = np.random.default_rng(i).integers(256, size=(*case["shape"], 3), dtype=np.uint8)
        preprocess = nn.Preprocess(case["config"].pop("input_size")[1:], **case["config"])
        x = preprocess(Image.fromarray(pixels))
        assert x.shape == (*preprocess.size, 3) and x.dtype == np.float32
        assert zlib.crc32(x.tobytes()) == case["crc32"], case


def test_every_way_to_save_a_picture_reads_alike(tmp_path):
    want = np.stack([GREY] * 3, -1)
    hidden = np.stack([GREY] * 3 + [np.full_like(GREY, 255)], -1)
    hidden[-1, -1] = 0
    for name, pixels, tags in [
        ("grey.png", GREY, b""),
        ("clear.png", hidden, b""),
        ("deep.png", GREY * np.uint16(257), b""),
        ("deep.pgm", GREY * np.uint16(257), b""),
        ("rotated.png", np.rot90(GREY), exif(6)),
        ("rotated.tif", np.rot90(GREY), exif(6)),
    ]:
        Image.fromarray(pixels).save(tmp_path / name, exif=tags)
        with Image.open(io.BytesIO((tmp_path / name).read_bytes())) as opened:
            for source in (tmp_path / name, opened, nn.read_image(tmp_path / name)):
                np.testing.assert_array_equal(nn.read_image(source), want, name)
    write_deep_colour_png(tmp_path / "colour.png", want * np.uint16(257))
    for source in (tmp_path / "colour.png", GREY, hidden):
        np.testing.assert_array_equal(nn.read_image(source), want)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_with_a_mistyped_tag_loads_upright(orientation):
    def jpeg(*entries):
        tags = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)
        Image.fromarray(GREY).save(file := io.BytesIO(), "JPEG", exif=tags)
        return Image.open(file)

    turn = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, orientation)
    text_for_a_number = struct.pack("<HHI4s", ExifTags.Base.ResolutionUnit, 2, 3, b"in")
    want = ImageOps.exif_transpose(jpeg(turn)).convert("RGB")
    np.testing.assert_array_equal(nn.read_image(jpeg(turn, text_for_a_number)), want)


def test_a_dim_16_bit_image_is_not_brightened():
    assert np.max(nn.read_image(Image.fromarray(np.full((2, 2), 16000, np.uint16)))) == 62


def test_images_that_cannot_be_used_get_the_cause(tmp_path):
    Image.fromarray(np.ones((8, 8), np.float32)).save(tmp_path / "float.tif")
    (tmp_path / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    noise = np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "zeroed.png")
    whole = (tmp_path / "zeroed.png").read_bytes()
    (tmp_path / "zeroed.png").write_bytes(whole[: whole.rindex(b"IDAT")] + bytes(100))
    Image.fromarray(GREY * np.uint16(16) + 15).save(tmp_path / "12-bit.png")
    write_deep_colour_png(tmp_path / "dark.png", noise * np.uint16(16))
    for name, cause in {
        "float.tif": "32-bit",
        "phone.HEIC": "convert HEIC",
        "zeroed.png": "broken PNG",
        "dark.png": "fill at most 12 bits",
        "12-bit.png": "fill at most 12 bits",
    }.items():
        with pytest.raises(ValueError, match=f"{name} .*{cause}"):
            nn.read_image(tmp_path / name)
    for array in (noise / 255, noise[None], noise.transpose(2, 0, 1)):
        with pytest.raises(TypeError, match="one image as uint8"):
            nn.Preprocess()(array)


def test_a_large_jpeg_can_be_decoded_smaller(tmp_path):
    Image.new("RGB", (800, 400)).save(tmp_path / "large.jpg")
    assert nn.read_image(tmp_path / "large.jpg", at_least=60).size == (200, 100)


@pytest.mark.parametrize(
    "setting",
    [
        {"size": 0},
        {"size": (3, 224, 224)},
        {"size": 22.5},
        {"mean": (123.7, 116.3, 103.5)},
        {"std": 0},
        {"crop_pct": 0},
        {"crop_pct": 87.5},
        {"interpolation": "random"},
        {"crop_mode": "border"},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=f"Preprocess: {next(iter(setting))} must be"):
        nn.Preprocess().replace(**setting)


def test_a_missing_pillow_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ImportError, match=r"jaxops\[pretrained\]"):
        nn.Preprocess()(GREY)
