"""Reading pictures as people really save them, and preprocessing them as timm does."""

import io
import json
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from jaxops import nn
from tests.support.basics import DATA

GREY = np.arange(3, 256, 4, np.uint8).reshape(4, 16)


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags


def write_png(path, rows, width, bits, colour, clear=None):
    """Pillow cannot write every depth."""

    def chunk(kind, data):
        return struct.pack(f">I4s{len(data)}sI", len(data), kind, data, zlib.crc32(kind + data))

    chunks = chunk(b"IHDR", struct.pack(">IIBBBBB", width, len(rows), bits, 2 * colour, 0, 0, 0))
    if clear is not None:
        chunks += chunk(b"tRNS", np.array(clear, ">u2").tobytes())
    chunks += chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks + chunk(b"IEND", b""))


def write_deep_colour_png(path, pixels, clear=None):
    write_png(path, pixels.astype(">u2"), pixels.shape[1], 16, True, clear)


def write_tiff(path, planes, photometric, order="<", planar=False, deflate=False):
    """`planes` is (channels, height, width)."""
    planes = planes.astype(planes.dtype.newbyteorder(order))
    strips = [part.tobytes() for part in (planes if planar else [planes.transpose(1, 2, 0)])]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    (count, height, width), sizes = planes.shape, [len(strip) for strip in strips]
    tags = {
        256: [width],
        257: [height],
        258: [8 * planes.itemsize] * count,
        259: [8 if deflate else 1],
        262: [photometric],
        273: np.cumsum([8, *sizes[:-1]]),
        277: [count],
        278: [height],
        279: sizes,
        284: [1 + planar],
        339: [1 + (planes.dtype.kind == "i")] * count,
    }
    body, entries = b"".join(strips), b""
    for tag, values in tags.items():
        field = np.array(values, f"{order}u2").tobytes()
        if len(field) > 4:
            field, body = struct.pack(f"{order}I", 8 + len(body)), body + field
        entries += struct.pack(f"{order}HHI4s", tag, 3, len(values), field)
    start = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(f"{order}I", 8 + len(body))
    path.write_bytes(start + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))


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


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("order", "<>")
def test_a_tiff_is_right_or_refused_with_its_cause(tmp_path, order, planar, deflate):
    path, colour = tmp_path / "scan.tif", np.stack([GREY, GREY[::-1], 255 - GREY])
    deep, grey = colour * np.uint16(257), colour[[0, 0, 0]]
    raw_planes = "uncompressed planar" if planar and not deflate else None
    for planes, photometric, want, cause in [
        (colour, 2, colour, None),
        (deep, 2, colour, raw_planes),
        (deep[:1], 1, grey, raw_planes),
        (~colour[:1], 0, grey, raw_planes),
        (~deep[:1], 0, None, "white-is-zero" if order == "<" else "kind of pixel"),
        (deep[:1].astype(np.int16), 1, None, "signed 16-bit"),
        (colour[:1].astype(np.int8), 1, None, "signed 8-bit"),
    ]:
        write_tiff(path, planes, photometric, order, planar, deflate)
        if cause:
            with pytest.raises(ValueError, match=f"scan.tif .*{cause}"):
                nn.read_image(path)
        else:
            np.testing.assert_array_equal(nn.read_image(path), want.transpose(1, 2, 0))


def test_a_transparent_value_is_white_at_every_depth(tmp_path):
    path = tmp_path / "clear.png"
    for row, bits, clear, want in [
        (np.array([0, 1, 0x8000, 0xFFFF], ">u2"), 16, 0, [255, 0, 128, 255]),
        (np.array([0, 0x8001, 0x8000, 0], ">u2"), 16, 0x8001, [0, 255, 128, 0]),
        (np.uint8([0x01, 0x23]), 4, 2, [0, 17, 255, 51]),
        (np.uint8([0b00011011]), 2, 1, [0, 255, 170, 255]),
    ]:
        write_png(path, [row], 4, bits, False, clear)
        assert np.asarray(nn.read_image(path))[0, :, 0].tolist() == want
    write_deep_colour_png(path, np.full((2, 2, 3), 0x8000), clear=[0x8000] * 3)
    with pytest.raises(ValueError, match="16-bit colour PNG with a transparent colour"):
        nn.read_image(path)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_a_turned_tiff_that_is_open_reads_as_from_its_path(tmp_path, orientation, dtype):
    path, pixels = tmp_path / "turned.tif", GREY * dtype(np.iinfo(dtype).max // 255)
    Image.fromarray(pixels).save(path, exif=exif(orientation))
    want = {3: np.rot90(GREY, 2), 6: np.rot90(GREY, -1), 7: np.rot90(GREY, 2).T}[orientation]
    with Image.open(path) as opened:
        for source in (path, opened, opened):
            np.testing.assert_array_equal(np.asarray(nn.read_image(source))[..., 0], want)
        assert opened.filename == str(path)


def test_a_phones_largest_jpeg_is_read(tmp_path, monkeypatch):
    times_the_limit = 16320 * 12240 / Image.MAX_IMAGE_PIXELS
    ramp = Image.linear_gradient("L").resize((640, 480))
    ramp.save(path := tmp_path / "phone.jpg", quality=95)
    preprocess = nn.Preprocess(8)
    want = preprocess.pixels(path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", int(640 * 480 / times_the_limit))
    assert nn.read_image(path).size == (640, 480)
    np.testing.assert_allclose(preprocess.pixels(path).astype(int), want, atol=1)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 640 * 480 // 4)
    with pytest.raises(ValueError, match=r"phone\.jpg .* 640 x 480 pixels exceed"):
        nn.read_image(path)


def test_a_png_with_much_xmp_is_read(tmp_path):
    texts, limit = PngImagePlugin.PngInfo(), PngImagePlugin.MAX_TEXT_CHUNK
    texts.add_itxt("XML:com.adobe.xmp", "<rdf:li/>" * 140_000, zip=True)
    Image.fromarray(GREY).save(tmp_path / "edited.png", pnginfo=texts)
    np.testing.assert_array_equal(np.asarray(nn.read_image(tmp_path / "edited.png"))[..., 0], GREY)
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


@pytest.mark.parametrize("crop_pct", [0.875, 1.15])
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2)])
def test_of_a_thin_strip_only_the_centre_is_resized(monkeypatch, axes, crop_pct):
    strip = np.random.default_rng(0).integers(256, size=(1, 10_000, 3), dtype=np.uint8)
    preprocess, resize = nn.Preprocess(crop_pct=crop_pct), Image.Image.resize
    want = preprocess.pixels(strip[:, 4990:5010].transpose(axes))

    def small_resize(image, size, *options):
        assert max(size) <= 224
        return resize(image, size, *options)

    monkeypatch.setattr(Image.Image, "resize", small_resize)
    np.testing.assert_allclose(preprocess.pixels(strip.transpose(axes)).astype(int), want, atol=1)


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
