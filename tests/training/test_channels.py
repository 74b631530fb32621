"""Models of other bands than RGB, from the training images to the exports."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import detector
from detector.errors import UserError

SMALL = {"fpn_channels": 8, "head_channels": 16, "dcn_stages": []}


def interleaved(path, values):
    tifffile.imwrite(path, values, photometric="rgb" if values.shape[2] in (3, 4) else "minisblack", planarconfig=1)


def paged(path, values):
    tifffile.imwrite(path, np.moveaxis(values, 2, 0), photometric="minisblack")


def png(path, values):
    Image.fromarray((values // 16).astype(np.uint8).squeeze()).save(path, "PNG")


def write_set(folder, bands=4, count=8, write=interleaved, seed=0):
    """A YOLO set of 12 bits. Each image has two like squares, of which the warm one is bright in the last band."""
    random = np.random.default_rng(seed)
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    (folder / "classes.txt").write_text("cold\nwarm\n")
    for index in range(count):
        values, rows = random.integers(800, 1200, (64, 64, bands), np.uint16), []
        for half, label in enumerate(random.permutation(2)):
            side = random.integers(16, 28)
            x, y = 32 * half + random.integers(32 - side), random.integers(64 - side)
            values[y : y + side, x : x + side, : bands - (label == 0 and bands > 1)] += 2000
            rows.append(f"{label} {(x + side / 2) / 64} {(y + side / 2) / 64} {side / 64} {side / 64}\n")
        write(folder / f"images/{index}.{'png' if write is png else 'tif'}", values)
        (folder / f"labels/{index}.txt").write_text("".join(rows))
    return folder


@pytest.fixture
def train(run, quick, tmp_path):
    def train(data, *keys, output="run", status=0):
        printed = run(*quick, f"data.train={data}", "train.steps=2", f"output={output}", *keys, status=status)
        return printed if status else detector.load(tmp_path / output)

    return train


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    """A run on four bands, and its val images."""
    folder = tmp_path_factory.mktemp("bands")
    data = {"train": write_set(folder / "a", count=64), "val": write_set(folder / "b", seed=1), "workers": 0}
    model = {"preset": "tiny", "min_size": 64, "dcn_stages": [], "test_proposals": 30, "train_proposals": 30}
    keys = {"steps": 150, "batch_size": 4, "lr": 2e-3, "warmup_steps": 10, "optimizer": "muon"}
    run = detector.train(data=data, model=model, train=keys, weights=None, device="cpu", output=folder / "run")
    return run, sorted((folder / "b/images").iterdir())


@pytest.mark.slow
def test_classes_that_differ_only_in_the_fourth_band_are_learnt(learnt):
    run, paths = learnt
    assert run.metrics["AP50"] > 0.9  # about 0.5 for a model that is blind to the band
    values = tifffile.imread(paths[0])
    from_file, from_array = detector.predict(run.best, [paths[0], values], device="cpu", score_threshold=0.5)
    assert sorted(from_file["names"]) == ["cold", "warm"] and torch.equal(from_file["boxes"], from_array["boxes"])
    values[..., 3] = values[..., 0]
    assert set(detector.predict(run.best, values, device="cpu", score_threshold=0.5)[0]["names"]) == {"warm"}


@pytest.mark.slow
def test_the_shipped_runner_takes_the_bands(learnt, tmp_path):
    pytest.importorskip("onnxscript")
    run, paths = learnt
    detector.export(checkpoint=run.best, format="onnx", output=tmp_path)
    for tile in (None, 48):
        options = ["--score-threshold=0.5", *[f"--tile={tile}"] * bool(tile)]
        printed = subprocess.check_output([sys.executable, tmp_path / "run_model.py", paths[0], *options])
        [expected] = detector.predict(run.best, paths[0], device="cpu", score_threshold=0.5, tile=tile)
        assert json.loads(printed)["names"] == expected["names"] != []
        np.testing.assert_allclose(json.loads(printed)["boxes"], expected["boxes"], atol=0.1)


@pytest.mark.parametrize(
    ("bands", "write", "keys", "channels"),
    [
        (4, interleaved, "augment.mosaic=1 augment.color=0.3 augment.rotate90=0.5 precision=fp16", 4),
        (4, png, "model.tile=32", 4),
        (2, interleaved, "augment.jitter=[0.5,1.5]", 2),
        (5, paged, "model.channels=5 model.image_mean=[0.1,0.2,0.3,0.4,0.5]", 5),
        (3, paged, "", None),
        (1, png, "", None),
        (1, png, "model.channels=1 augment.color=0.3", 1),
    ],
)
def test_a_run_takes_the_bands_of_its_images(train, run, tmp_path, bands, write, keys, channels):
    data = write_set(tmp_path / "set", bands, write=write)
    model = train(data, *keys.split())
    assert (model.config.channels, model.backbone.conv1.in_channels) == (channels, channels or 3)
    run("predict", "checkpoint=run", f"source={data}/images/0.*", "device=cpu", "output=found")
    [picture] = (tmp_path / "found/pictures").iterdir()
    assert Image.open(picture).mode == "RGB"


def test_resuming_and_fine_tuning_follow_the_bands(train, run, shapes, tmp_path):
    stack = write_set(tmp_path / "stack", 5, write=paged)
    assert "pixels, train with model.channels=5" in train(stack, status=2)
    first = train(stack, "model.channels=5").backbone.conv1.weight
    run("train", "resume=run", "train.steps=3")
    assert "model.channels was 5, not 4" in run("train", "resume=run", "model.channels=4", status=2)
    for number, (data, channels) in enumerate([(stack, 5), (shapes / "train.json", None)]):
        model = train(data, "weights=run", "train.lr=1e-9", output=f"next{number}")
        assert model.config.channels == channels
        torch.testing.assert_close(model.backbone.conv1.weight, first[:, : channels or 3], atol=2e-3, rtol=0)


def test_images_with_other_bands_are_named_before_training(train, run, trained, tmp_path):
    data = write_set(tmp_path / "set", 3, count=12)
    interleaved(data / "images/3.tif", np.random.default_rng(0).integers(0, 256, (64, 64, 4), np.uint8))
    printed = train(data, status=2)
    assert "3.tif has 4 bands" in printed and "model.channels=4" in printed and "data.skip_unreadable" in printed
    keys = {"train": data, "val": data, "skip_unreadable": True}
    assert detector.check_data(data=keys, model="tiny", output="check")["train"]["images"] == 11
    assert "model.channels=4" in run("predict", f"checkpoint={trained}", f"source={data}/images/3.tif", status=2)
    with pytest.raises(UserError, match="takes 3 bands, not 4"):
        detector.load(trained, channels=4)


def test_check_data_names_the_bands_and_shows_the_picture(tmp_path):
    report = detector.check_data(data={"train": write_set(tmp_path / "set")}, model="tiny", output=tmp_path / "check")
    assert any("model.channels=4" in note for note in report["problems"])
    first = np.asarray(Image.open(tmp_path / "check/samples.jpg"))[30:480, :480]
    assert np.median(first) < 60 and np.quantile(first, 0.95) > 200


def test_a_band_that_is_taken_for_transparency_is_named(tmp_path):
    def cutout(path, values):
        values[..., 3] = 4080 * (values[..., 0] > 2000)
        interleaved(path, (values // 16 * (values[..., 3:] > 0)).astype(np.uint8))

    data = {"train": write_set(tmp_path / "set", write=cutout)}
    notes = detector.check_data(data=data, model="tiny", output=tmp_path / "check")["problems"]
    assert any("is transparency. model.channels=4 reads it as data" in note for note in notes)


@pytest.mark.parametrize("backbone", ["resnet10", "timm/convnext_atto"])
@pytest.mark.parametrize("channels", [1, 2, 5])
def test_a_pretrained_stem_keeps_its_features_and_learns_though_frozen(tmp_path, backbone, channels):
    if backbone.startswith("timm/"):
        pytest.importorskip("timm")
    keys = {"backbone": backbone, "stem_channels": 64, "norm": "bn", "image_mean": [0.5] * 3, "image_std": [0.2] * 3}
    old = detector.build("tiny", ["a"], **keys, **SMALL).eval()
    file = detector.save(old, tmp_path / "rgb.pt")
    new = detector.build(
        "tiny", ["a"], file, channels=channels, frozen_stages=2, **SMALL, **keys | {"norm": "frozen_bn"}
    )
    pixels = torch.randn(1, channels, 64, 64) if channels > 3 else torch.randn(1, 1, 64, 64).repeat(1, channels, 1, 1)
    colour = pixels[:, :3] if channels > 3 else pixels[:, :1].repeat(1, 3, 1, 1)
    torch.testing.assert_close(new.eval().backbone(pixels), old.backbone(colour), atol=1e-3, rtol=1e-3)

    target = {"boxes": torch.tensor([[8.0, 8, 40, 40]]), "labels": torch.tensor([1])}
    sum(new.train()([torch.rand(channels, 64, 64)], [target]).values()).backward()
    stem = next(layer for layer in new.backbone.modules() if isinstance(layer, torch.nn.Conv2d))
    assert (stem.weight.grad.abs().amax((0, 2, 3)) > 0).all()
    assert detector.load(detector.save(new, tmp_path / "new.safetensors")).config.channels == channels
