"""The examples that fine-tune and predict, on folders as people really keep them."""

import json
import os
import re
import tracemalloc

import huggingface_hub
import jax
import numpy as np
import onnxruntime
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

import command_line
import finetune
import image_folder
import jaxops
import predict
from data_parallel import make_mesh
from image_data import DataError
from image_folder import find_photos
from jaxops import nn
from tests.support.exporting import operators
from tests.support.pretrained import hub_folder, pretrained


@pytest.fixture(autouse=True)
def _two_devices(monkeypatch):
    monkeypatch.setattr(finetune, "make_mesh", lambda devices: make_mesh(devices[:2]))


def make_files(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(folder / name, "PNG")


@pytest.fixture
def folder(tmp_path):
    """Random crops of scikit-learn's two photos, among the usual litter."""
    (tmp_path := tmp_path / "photos").mkdir()
    rng = np.random.default_rng(0)
    for name, photo in zip(("temple", "flower"), load_sample_images().images, strict=True):
        (tmp_path / name).mkdir()
        for i, (y, x) in enumerate(rng.integers(120, size=(20, 2))):
            mode, suffix = [("RGB", ".JPG"), ("RGBA", ".png"), ("L", ".jpeg"), ("P", ".gif")][i % 4]
            crop = Image.fromarray(photo[y : y + 300, 80 + x : 440 + x]).reduce(3)
            crop.convert(mode).save(tmp_path / name / f"{i}{suffix}")
        for litter in (".DS_Store", "._0.JPG", "Thumbs.db", "notes.txt"):
            (tmp_path / name / litter).write_text("litter")
    (tmp_path / ".DS_Store").write_text("litter")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    crop.save(tmp_path / ".ipynb_checkpoints" / "0.png")
    return tmp_path


def test_litter_is_passed_over_and_whatever_else_is_unused_is_named(folder, capsys):
    make_files(folder, "loose.png")
    (folder / "bird").mkdir()
    photos, classes = find_photos(folder)
    assert classes == ["flower", "temple"] and photos.labels.tolist() == [0] * 20 + [1] * 20
    output = capsys.readouterr().out
    assert "not images: .db, .txt" in output and "loose.png" in output and "images: bird" in output


def test_hidden_classes_are_reported_and_any_name_is_printed(tmp_path, capsys, monkeypatch):
    latin = os.fsdecode(b"caf\xe9")
    make_files(tmp_path, f".NET/old/0.png {latin}/0.png {latin}/1.png java/0.png java/.1.png")
    monkeypatch.setattr(finetune, "load_weights", lambda _: pytest.fail("far enough"))
    with pytest.raises(pytest.fail.Exception, match="far enough"):
        finetune.main([str(tmp_path)])
    output = capsys.readouterr().out
    assert re.search(r"hidden images in .*: \.NET\n.*java: \.1\.png\n", output)
    assert "2 classes: caf\\udce9, java" in output


def test_a_script_keeps_its_compiled_programs(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXOPS_CACHE_DIR", str(tmp_path))
    command_line.run(lambda: int(jax.jit(lambda x: x - 7)(7)))
    assert len(kept := os.listdir(tmp_path / "compiled")) == 1
    with pytest.raises(SystemExit, match="1"):
        command_line.run(lambda: 1)
    jax.jit(lambda x: x * 7)(7)
    assert os.listdir(tmp_path / "compiled") == kept


def test_links_are_followed_or_named(tmp_path, capsys):
    make_files(tmp_path, "photos/cat/0.png elsewhere/1.png dogs/0.png")
    cat = tmp_path / "photos/cat"
    (cat / "more").symlink_to(tmp_path / "elsewhere")
    (cat / "up").symlink_to("..")
    (tmp_path / "photos/dog").symlink_to(tmp_path / "dogs")
    assert find_photos(cat.parent)[0].labels.tolist() == [0, 0, 1]
    assert "up, a link to a folder that holds it" in capsys.readouterr().out
    (cat / "gone.jpg").symlink_to("nowhere")
    with pytest.raises(DataError, match=r"gone\.jpg is a link to nowhere"):
        find_photos(cat.parent)


@pytest.mark.parametrize(
    "names",
    [
        "Train/cat/0.png Train/dog/0.png Test/cat/0.png Test/dog/0.png",
        "apprendre/cat/0.png apprendre/dog/0.png essai/Cat/0.png",
        "a/a/cat/0.png a/a/dog/0.png b/b/cat/0.png b/b/dog/0.png",
        "fit/cat/jpg/0.png fit/dog/jpg/0.png holdout/cat/jpg/0.png holdout/dog/jpg/0.png",
        "seg_train/cat/0.png seg_train/dog/0.png unlabelled/0.png",
        "TRAINING_SET/0.png val2017/0.png",
    ],
)
def test_splits_are_not_taken_for_classes(tmp_path, names):
    make_files(tmp_path, names)
    with pytest.raises(DataError, match=f"holds splits .* Pass {tmp_path}/{names.split('/')[0]},"):
        find_photos(tmp_path)
    assert len(find_photos(tmp_path, nested=True)[1]) == 2


@pytest.mark.parametrize(
    "names",
    [
        "train/0.png truck/0.png",
        "cat/images/0.png dog/images/0.png",
        "cat/images/manx/0.png cat/images/rex/0.png dog/images/pug/0.png dog/images/pom/0.png",
        "cat/manx/0.png cat/siamese/0.png dog/pug/0.png dog/beagle/0.png",
    ],
)
def test_classes_are_not_taken_for_splits(tmp_path, names):
    make_files(tmp_path, names)
    assert len(find_photos(tmp_path)[1]) == 2


def test_every_class_is_trained_on_and_no_photo_is_in_both_parts():
    labels = np.repeat([0, 1, 2], [1, 2, 20])
    train, held_out = image_folder.hold_out(image_folder.Photos(list(range(23)), labels), 0.2)
    assert np.bincount(train.labels).tolist() == [1, 1, 16]
    assert sorted(train.paths + held_out.paths) == list(range(23))
    assert labels[train.paths].tolist() == train.labels.tolist()


@pytest.mark.parametrize("flip", [False, True])
def test_training_photos_are_cropped_and_flipped_at_random(tmp_path, flip):
    Image.fromarray(np.tile(np.arange(200, dtype=np.uint8), (100, 1))).save(tmp_path / "ramp.png")
    photos = image_folder.Photos([tmp_path / "ramp.png"] * 40, np.zeros(40, int))
    batches = image_folder.training_batches(
        photos, 40, nn.Preprocess((8, 12)), flip, np.random.default_rng(0)
    )
    images = next(batches).images.astype(int)
    assert images.shape == (40, 8, 12, 3)
    spans = images[:, 0, -1, 0] - images[:, 0, 0, 0]
    assert (spans < 0).any() == flip and (spans > 0).any()
    assert 90 < abs(spans).min() < 110 and 125 < abs(spans).max() < 145


def test_memory_is_flat_at_ten_times_the_photos(folder):
    def peak(photos):
        preprocess, rng = nn.Preprocess(), np.random.default_rng(0)
        tracemalloc.start()
        image_folder.check_photos(photos)
        count = sum(1 for _ in image_folder.training_batches(photos, 8, preprocess, True, rng))
        count += sum(1 for _ in image_folder.evaluation_batches(photos, 8, preprocess))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert count == len(photos.paths) // 4
        return most

    photos = find_photos(folder)[0].take(np.arange(24))
    assert peak(photos.take(np.tile(np.arange(24), 10))) < 1.5 * peak(photos)


def test_what_would_fail_later_is_refused_before_the_first_step(folder, monkeypatch, capsys):
    def refused(arguments, message):
        with pytest.raises(SystemExit) as stop:
            start = ["photos", "--weights", str(hub_folder("resnet18"))]
            command_line.run(lambda: finetune.main(start + arguments.split()))
        assert re.search(message, f"{stop.value} {capsys.readouterr().err}", re.S)

    monkeypatch.setattr(finetune, "fit", lambda *_: pytest.fail("training began"))
    monkeypatch.chdir(folder.parent)
    (folder.parent / "config.json").write_text("{}")
    refused("--save photos", "--save must be a file")
    refused("--save out --export out", "that --export does not need")
    refused("--export .", "has a config.json, but not a saved model")
    refused("--export config.json/out", "cannot be written")
    refused("--onnx config.json", "config.json is not an ONNX file")
    refused("--save out --onnx out/model.onnx", "--onnx must be a file that --save does not need")
    refused("--int8", "needs --export")
    refused("--weights mine --export mine", "must not replace the weights")
    refused("--freeze-stages 5", "from 0 to this model's 4")
    refused("--mean 124 116 104", "mean must be")
    for path in (folder / "flower/0.JPG", folder / "temple/1.png"):
        path.write_bytes(path.read_bytes()[:1000])
    refused("", r"2 of the images.*0\.JPG cannot be read.*1\.png cannot be read")


def test_weights_bring_their_own_preprocessing(tmp_path, capsys):
    def preprocess_for(weights, *options):
        args = finetune.parse_arguments(["photos", "--weights", str(weights), *options])
        return finetune.load_weights(args)[2]

    (weights := tmp_path / "model.safetensors").symlink_to(hub_folder("resnet18") / weights.name)
    assert preprocess_for(weights) == nn.Preprocess()
    assert "default to ImageNet's" in capsys.readouterr().out
    own = nn.Preprocess(96, mean=0.5, std=0.5)
    assert preprocess_for(weights, "--size", "96", "--mean", "0.5", "--std", "0.5") == own
    data = {"input_size": [3, 96, 96], "mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": "resnet18", "pretrained_cfg": data}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert preprocess_for(weights) == preprocess_for(tmp_path) == own
    assert finetune.Standardize(own).apply(np.uint8([[0, 255, 255]])).tolist() == [[-1, 1, 1]]


def test_a_resnet_on_hugging_face_needs_no_config(tmp_path, monkeypatch, capsys):
    (weights := tmp_path / "model.safetensors").symlink_to(hub_folder("resnet18") / weights.name)

    def download(repo, file, **_):
        if (repo, file) != ("someone/bare", weights.name):
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return str(weights)

    def load(name):
        return finetune.load_weights(finetune.parse_arguments(["photos", "--weights", name]))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert load("someone/bare")[0].head.weight.shape == (512, 1000)
    assert "default to ImageNet's" in capsys.readouterr().out
    with pytest.raises(FileNotFoundError, match=r"someone/empty has no config\.json"):
        load("someone/empty")


@pytest.mark.parametrize("name", ["resnet18d", "convnext_atto"])
def test_other_families_adapt_and_only_the_head_learns_faster(name, monkeypatch):
    def state_of_the_fast_part():
        model = nn.create_model(name, jax.random.key(0), in_channels=1)
        loaded = model, model.init_state(), nn.Preprocess(mean=0.5, std=0.5, channels=1)
        monkeypatch.setattr(nn, "load_pretrained", lambda _, **options: loaded)
        args = finetune.parse_arguments(["photos", "--freeze-stages", "3"])
        network, _ = finetune.adapted(args, *finetune.load_weights(args)[:2], 2, channels=1)
        whole = nn.Sequential([finetune.Standardize(), network])
        return finetune.make_optimizer(1.0, 1, freeze_norm=False).init(whole).inner_states["head"]

    shapes = {a.shape for a in jax.tree.leaves(jax.eval_shape(state_of_the_fast_part)) if a.ndim}
    assert len(shapes) == 2 and all(shape[-1] == 2 for shape in shapes)


@pytest.mark.slow
def test_both_scripts_take_a_model_that_was_saved_with_dropout(folder, tmp_path, capsys):
    model, state, preprocess = nn.load_pretrained(hub_folder("mobilenetv2_100"), drop_path=0.2)
    model = model.replace(dropout=0.1, head=nn.Sequential([nn.Dropout(0.5), model.head]))
    state, names = state | {"head": (None, None)}, [f"kind {i}" for i in range(1000)]
    nn.save_pretrained(
        saved := str(tmp_path / "m"), model, state, preprocess.replace(size=8), names
    )
    assert predict.main([saved, str(folder / "temple/1.png")]) == 0
    assert "kind" in capsys.readouterr().out

    args = finetune.parse_arguments(["photos", "--weights", saved])
    network, state = finetune.adapted(args, *finetune.load_weights(args)[:2], 2, channels=3)
    x = np.zeros((2, 8, 8, 3), np.float32)
    assert jax.eval_shape(lambda: network(x, state, training=True))[0].shape == (2, 2)


def test_a_grey_model_trains_on_grey_photos(folder):
    preprocess, rng = nn.Preprocess(8, mean=0.5, std=0.5, channels=1), np.random.default_rng(0)
    batches = image_folder.training_batches(find_photos(folder)[0], 4, preprocess, True, rng)
    assert next(batches).images.shape == (4, 8, 8, 1)


def tune(folder, capsys, name, *options):
    sizes = ["--size", "32", "--epochs", "4", "--batch-size", "16"]
    finetune.main(list(map(str, [folder, "--weights", hub_folder(name), *sizes, *options])))
    output = capsys.readouterr().out
    assert "\nimplementation: " in output and float(output.split()[-1]) >= 0.85


@pytest.mark.slow
def test_photos_become_a_small_file_that_predicts(folder, capsys):
    export, saved = folder.parent / "export", folder.parent / "tuned.safetensors"
    options = ["--epochs", 10, "--freeze-stages", 3, "--export", export, "--int8", "--save", saved]
    tune(folder, capsys, "resnet18", *options, "--onnx", onnx := folder.parent / "tuned.onnx")
    assert (export / "model.safetensors").stat().st_size < 12e6
    assert nn.load_pretrained(export)[2].size == (32, 32)
    assert (folder.parent / "tuned.safetensors.classes.json").read_text() == '["flower", "temple"]'

    like = jax.eval_shape(lambda: nn.resnet18(jax.random.key(0), num_classes=2))
    runs = [pretrained("resnet18")[:2], jaxops.load(saved, (like, like.init_state()))]
    for stage in range(4):
        parts = (jax.tree.leaves((m.stages[stage], s["stages"][stage])) for m, s in runs)
        assert set(map(np.array_equal, *parts)) == {stage < 3}

    images = sorted(folder.glob("*/[0-9]*"))[3:]
    assert predict.main(list(map(str, [export, folder / "flower/notes.txt", *images]))) == 1
    output, errors = capsys.readouterr()
    assert "notes.txt cannot be read" in errors
    rows = re.findall(r"(.*): (\w+) ([\d.]+), \w+ ([\d.]+)", output)
    assert [row[0] for row in rows] == list(map(str, images))
    assert np.mean([f"/{name}/" in path for path, name, *_ in rows]) >= 0.9
    np.testing.assert_allclose([float(a) + float(b) for *_, a, b in rows], 1, atol=2e-3)

    session, preprocess = onnxruntime.InferenceSession(onnx), nn.load_pretrained(export)[2]
    names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
    (logits,) = session.run(None, {"input": np.stack([preprocess(path) for path in images])})
    assert [names[i] for i in logits.argmax(1)] == [row[1] for row in rows]
    assert onnx.stat().st_size < 12e6
    assert operators(onnx)["If"] >= 15  # Each holds a convolution that multiplies in int8.


@pytest.mark.slow
def test_frozen_norms_keep_their_bits_in_bfloat16(folder, capsys):
    options = ["--freeze-norm", "--bfloat16", "--freeze-stages", 5, "--export", folder.parent]
    tune(folder, capsys, "mobilenetv2_100", *options)
    before, stats, _ = pretrained("mobilenetv2_100")
    after, new_stats, _ = nn.load_pretrained(folder.parent)
    assert not np.array_equal(after.neck.conv.weight, before.neck.conv.weight)
    assert np.array_equal(after.neck.norm.scale, before.neck.norm.scale)
    assert np.array_equal(new_stats["neck"], stats["neck"])


def test_a_model_is_not_given_the_names_of_the_one_that_replaced_it(monkeypatch):
    names = [["cat", "dog"]]
    monkeypatch.setattr(nn, "load_class_names", lambda source: names[-1])
    monkeypatch.setattr(nn, "load_pretrained", lambda source: [names.append(["ant", "bee"])] * 3)
    with pytest.raises(ValueError, match="pets was replaced while it was being read"):
        predict.main(["pets", "photo.jpg"])
