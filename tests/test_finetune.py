"""The fine-tuning example, on photos as people really save them."""

import jax
import numpy as np
import pytest
from PIL import ExifTags, Image
from sklearn.datasets import load_sample_images
from support import timm_weights

import finetune
import jaxops
from image_data import DataError
from image_folder import load_image_folder, read_image
from jaxops import nn


@pytest.fixture
def folder(tmp_path):
    """Random crops of scikit-learn's two photos, among the usual litter."""
    rng = np.random.default_rng(0)
    for name, photo in zip(("temple", "flower"), load_sample_images().images, strict=True):
        (tmp_path / name).mkdir()
        for i, (y, x) in enumerate(rng.integers(120, size=(20, 2))):
            mode, suffix = [("RGB", ".JPG"), ("RGBA", ".png"), ("L", ".jpeg"), ("P", ".gif")][i % 4]
            crop = Image.fromarray(photo[y : y + 300, 80 + x : 440 + x])
            crop.convert(mode).save(tmp_path / name / f"{i}{suffix}")
        for litter in (".DS_Store", "._0.JPG", "Thumbs.db", "notes.txt"):
            (tmp_path / name / litter).write_text("litter")
    (tmp_path / ".DS_Store").write_text("litter")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    crop.save(tmp_path / ".ipynb_checkpoints" / "0.png")
    return tmp_path


def test_litter_is_passed_over(folder):
    data, classes = load_image_folder(folder, 16)
    assert classes == ["flower", "temple"]
    assert data.images.shape == (40, 16, 16, 3) and data.labels.tolist() == [0] * 20 + [1] * 20


def test_a_broken_image_is_named(folder):
    path = folder / "flower" / "0.JPG"
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(DataError, match=r"0\.JPG cannot be read"):
        load_image_folder(folder, 16)


def test_images_that_cannot_be_used_get_the_cause(tmp_path):
    Image.fromarray(np.ones((8, 8), np.float32)).save(tmp_path / "float.tif")
    (tmp_path / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    noise = np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "zeroed.png")
    whole = (tmp_path / "zeroed.png").read_bytes()
    (tmp_path / "zeroed.png").write_bytes(whole[: whole.rindex(b"IDAT")] + bytes(100))
    causes = {"float.tif": "32-bit", "phone.HEIC": "convert HEIC", "zeroed.png": "broken PNG"}
    for name, cause in causes.items():
        with pytest.raises(DataError, match=f"{name} .*{cause}"):
            read_image(tmp_path / name, 8)


def test_splits_are_not_taken_for_classes(folder):
    (folder / "temple").rename(folder / "train")
    (folder / "flower").rename(folder / "val")
    with pytest.raises(DataError, match="holds splits"):
        load_image_folder(folder, 16)


def test_an_unusable_save_path_is_refused_before_training(tmp_path, capsys):
    with pytest.raises(SystemExit):
        finetune.main([str(tmp_path), "--save", str(tmp_path)])
    assert "--save must be a file" in capsys.readouterr().err


def test_every_way_to_save_a_picture_reads_alike(tmp_path):
    grey = np.arange(0, 256, 4, np.uint8).reshape(8, 8)
    grey[0, 0] = 255
    hidden = np.stack([grey] * 3 + [np.full_like(grey, 255)], -1)
    hidden[0, 0] = 0
    rotated = Image.Exif()
    rotated[ExifTags.Base.Orientation] = 6
    for name, pixels, exif in [
        ("grey.png", grey, b""),
        ("clear.png", hidden, b""),
        ("deep.png", grey * np.uint16(257), b""),
        ("deep.pgm", grey * np.uint16(257), b""),
        ("rotated.png", np.rot90(grey), rotated),
    ]:
        Image.fromarray(pixels).save(tmp_path / name, exif=exif)
        np.testing.assert_array_equal(read_image(tmp_path / name, 8), np.stack([grey] * 3, -1))


@pytest.mark.parametrize("options", [[], ["--freeze-norm", "--bfloat16"]])
def test_fine_tuning_learns_and_freezes_only_when_asked(folder, capsys, options):
    weights, saved = timm_weights("resnet18"), folder / "tuned.safetensors"
    sizes = ["--size", "64", "--epochs", "4", "--batch-size", "16"]
    finetune.main([str(folder), "--weights", weights, "--save", str(saved), *sizes, *options])
    assert float(capsys.readouterr().out.split()[-1]) >= 0.85

    assert (folder / "tuned.safetensors.classes.json").read_text() == '["flower", "temple"]'

    before, stats = nn.load_timm_resnet(weights)
    like = before.replace(head=nn.Dense.init(jax.random.key(0), 512, 2))
    after, new_stats = jaxops.load(saved, (like, stats))
    assert not np.array_equal(after.stem.conv.weight, before.stem.conv.weight)
    assert np.array_equal(after.stem.norm.scale, before.stem.norm.scale) == bool(options)
    assert np.array_equal(new_stats["stem"], stats["stem"]) == bool(options)
