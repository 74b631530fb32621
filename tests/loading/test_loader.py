import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou
from torchvision.transforms.v2 import functional

import detector
from detector.config.data import AugmentConfig, DataConfig
from detector.config.model import ModelConfig
from detector.datasets.splits import load_splits
from detector.loading.augment import _jitter_color, augment
from detector.loading.loader import TrainingBatches
from detector.model.unlabelled import unlabelled_at
from detector.portable.tiles import Tiling
from tests.loading.samples import sample_of

STRONG = AugmentConfig(color=0.4, jitter=(0.3, 2.5), mosaic=0.5)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """40 images of many sizes, about half of them tall."""
    folder, random = tmp_path_factory.mktemp("mixed"), np.random.default_rng(0)
    images, boxes = [], []
    for number, (width, height) in enumerate(random.integers(40, 100, (40, 2)).tolist()):
        Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8)).save(folder / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png"})
        boxes.append({"id": number, "image_id": number, "category_id": 1, "bbox": [5, 5, 20, 30]})
    path = folder / "all.json"
    path.write_text(json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "a"}]}))
    return load_splits(DataConfig(train=str(path), val=str(path)), seed=0).train


@pytest.mark.parametrize("config", [AugmentConfig(), AugmentConfig(flip=1.0), AugmentConfig(jitter=(0.3, 4.0))])
def test_boxes_follow_their_objects_and_vanish_with_them(config):
    boxes, dropped = torch.tensor([[2.0, 4, 22, 30], [70, 10, 110, 40], [90, 60, 118, 78]]), 0
    image = torch.zeros(3, 80, 120, dtype=torch.uint8)
    for plane, (left, top, right, bottom) in zip(image, boxes.int().tolist()):
        plane[top:bottom, left:right] = 255
    for seed in range(40):
        sample = augment(sample_of(image, boxes.tolist(), range(3)), config, 160, 300, np.random.default_rng(seed))
        pixels, moved, labels = sample.image, torch.from_numpy(sample.boxes), sample.labels
        assert pixels.dtype == torch.uint8 and (moved[:, 2:] > moved[:, :2]).all()
        found = dict(zip(labels.tolist(), moved))
        for label, plane in enumerate(pixels):
            y, x = (plane > 127).nonzero().T
            if label in found and len(x):
                drawn = torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1])
                assert ((found[label] - drawn).abs() <= 1).all(), seed
            elif label in found:  # too thin to show
                assert (found[label][2:] - found[label][:2]).min() < 2, seed
            else:
                assert min(len(x.unique()), len(y.unique())) <= 1, seed
                dropped += 1
    assert (dropped > 0) == (config.jitter is not None)


def test_colour_changes_pixels_and_no_boxes(mixed):
    plain, coloured = (TrainingBatches(mixed, AugmentConfig(color=c), 64, 128, 0, 4).read(0)[0] for c in (0.0, 0.4))
    assert torch.equal(plain.gt_boxes, coloured.gt_boxes) and not torch.equal(plain.images, coloured.images)


@pytest.mark.parametrize("seed", range(8))
def test_colour_jitter_is_torchvisions_brightness_contrast_and_saturation_and_a_turn_of_the_hue(seed):
    image = torch.from_numpy(np.random.default_rng(seed).integers(70, 130, (3, 32, 32), np.uint8))  # none will clip
    image[0] += 10
    found = _jitter_color(image, 0.3, np.random.default_rng(seed))
    random, expected = np.random.default_rng(seed), image / 255
    for adjust in (functional.adjust_brightness, functional.adjust_contrast, functional.adjust_saturation):
        expected = adjust(expected, random.uniform(0.7, 1.3))
    # A colour as its grey, and its chroma in the complex plane, where a change of hue is a turn.
    primaries = torch.exp(2j * torch.pi * torch.arange(3) / 3)[:, None, None]
    turn = np.exp(2j * np.pi * random.uniform(-0.3, 0.3) / 8)
    assert (found.float().mean(0) - 255 * expected.mean(0)).abs().max() < 0.6
    assert ((found * primaries).sum(0) - turn * (255 * expected * primaries).sum(0)).abs().max() < 1.1


def test_an_epoch_has_every_image_once_grouped_by_shape(mixed):
    batches = TrainingBatches(mixed, AugmentConfig(), 64, 128, seed=0, batch_size=4)
    first, second = ([batches.indices(10 * epoch + step)[0] for step in range(10)] for epoch in (0, 1))
    assert first != second
    for epoch in (first, second):
        assert sorted(np.ravel(epoch)) == list(range(40))
        tall = (mixed.sizes[:, 0] > mixed.sizes[:, 1])[np.array(epoch)]
        assert (tall.any(1) & ~tall.all(1)).sum() <= 1


def test_batches_are_uint8_in_few_shapes(mixed):
    batches = TrainingBatches(mixed, AugmentConfig(), 800, 1333, seed=0, batch_size=2)
    read = [batches.read(step)[0] for step in range(40)]
    assert {batch.images.dtype for batch in read} == {torch.uint8}
    sides = {side for batch in read for side in batch.images.shape[2:]}
    assert sides == {672, 736, 800, 832, 960, 1088, 1216, 1344}  # of 23 multiples of 32 from 640 on
    assert all((batch.sizes.flip(1) <= torch.tensor(batch.images.shape[2:])).all() for batch in read)


def test_ranks_and_micro_batches_share_the_same_augmented_images(mixed):
    def pictures(**share):
        batches = TrainingBatches(mixed, STRONG, 64, 128, seed=3, batch_size=8, **share).read(7)
        return [x[:, :h, :w] for batch in batches for x, (w, h) in zip(batch.images, batch.sizes.tolist())]

    shared = [picture for rank in (0, 1) for picture in pictures(rank=rank, ranks=2, micro_batch=3)]
    torch.testing.assert_close(shared, pictures(), rtol=0, atol=0)


def test_fewer_images_than_a_batch(mixed):
    batches = TrainingBatches(mixed, AugmentConfig(), 64, 128, seed=0, batch_size=64)
    assert batches.steps_per_epoch == 1 and len(batches.indices(5)[0]) == 64


def test_images_grow_from_their_starting_scale(mixed):
    config = AugmentConfig(scales=(1.0,), start_scale=0.5)
    batches = TrainingBatches(mixed, config, 320, 999, seed=0, batch_size=1)
    read = [batches.read(step, step / 100)[0] for step in (0, 39, 56, 80, 99)]
    sides = [min(batch.images.shape[2:]) for batch in read]
    assert sides == [160, 160, 224, 320, 320]
    assert all(side - batch.sizes.min() <= 1 for side, batch in zip(sides, read))


def test_mosaics_come_by_their_chance_and_not_at_the_end(mixed):
    def share(chance, progress):
        batches = TrainingBatches(mixed, AugmentConfig(mosaic=chance), 64, 128, seed=0, batch_size=40)
        return (batches.read(0, progress)[0].gt_labels.sum(1) > 1).float().mean()  # an image has one box

    assert share(1.0, 0.89) == 1 and 0.3 < share(0.5, 0.0) < 0.7 and share(1.0, 0.9) == share(0.0, 0.0) == 0


def test_training_and_prediction_see_a_large_jpeg_alike(shapes, trained, tmp_path, monkeypatch):
    small = next(shapes.glob("val/*.jpg"))
    expected, picture = detector.predict(trained, small, score_threshold=0.5)[0], Image.open(small)
    picture.resize((8 * picture.width, 8 * picture.height)).save(tmp_path / "large.jpg", quality=95)
    content = {"images": [{"id": 1, "file_name": "large.jpg"}], "categories": [{"id": 1, "name": "a"}]}
    content["annotations"] = [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [80, 160, 400, 320]}]
    (path := tmp_path / "one.json").write_text(json.dumps(content))
    split, model, seen = load_splits(DataConfig(train=str(path), val=str(path)), 0).train, detector.load(trained), []
    limits = model.config.min_size, model.config.max_size
    [batch] = TrainingBatches(split, AugmentConfig(flip=0.0, scales=(1.0,)), *limits, 0, 1).read(0)

    detect = type(model).detect
    monkeypatch.setattr(type(model), "detect", lambda self, batch: seen.append(batch) or detect(self, batch))
    [found] = detector.predict(model, tmp_path / "large.jpg", score_threshold=0.5)
    width, height = batch.sizes[0].tolist()
    assert (255 * seen[0].images[..., :height, :width] - batch.images[..., :height, :width]).abs().max() <= 1.5
    assert batch.gt_boxes[0, 0].tolist() == pytest.approx(
        [x * width / picture.width for x in (10, 20, 60, 60)], rel=0.01
    )
    assert len(expected["boxes"]) and box_iou(found["boxes"], 8 * expected["boxes"]).amax(0).min() > 0.8


@pytest.mark.parametrize("tiling", [None, Tiling.of(ModelConfig(tile=32, min_size=64, max_size=64))])
def test_every_pixel_comes_with_the_unlabelled_classes_of_its_image(tmp_path, tiling):
    for channel, name in enumerate("abc"):  # each set has a class and a colour of its own
        Image.new("RGB", (80, 60), tuple(255 * (np.arange(3) == channel))).save(tmp_path / f"{name}.png")
        content = {"images": [{"id": 1, "file_name": f"{name}.png"}], "categories": [{"id": 1, "name": name}]}
        content["annotations"] = [{"image_id": 1, "category_id": 1, "bbox": [5, 5, 20, 30]}]
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    sets = "a.json", "b.json", "c.json"
    train = load_splits(DataConfig(root=str(tmp_path), train=sets, val=sets), 0).train
    config = AugmentConfig(mosaic=0.7, jitter=(0.5, 2.0), rotate90=0.5)
    loader, mixed = TrainingBatches(train, config, 64, 96, 0, 3, tiling=tiling), 0
    for (batch,) in map(loader.read, range(8)):
        y, x = torch.meshgrid(*map(torch.arange, batch.images.shape[2:]), indexing="ij")
        pixels = torch.stack([x, y, x + 1, y + 1], -1).view(1, -1, 4)
        colours = batch.images.flatten(2).transpose(1, 2) > 200
        assert (unlabelled_at(pixels, batch) == ~colours)[colours.any(2)].all()
        mixed += int((colours.any(1).sum(1) > 1).sum())
    assert 5 < mixed < 24


@pytest.mark.parametrize(
    ("sets", "share_of_first"),
    [
        ([("ab", 8), ("b", 8)], 2 / 3),
        ([("a", 8), ("b", 8)], 1 / 2),
        ([("a", 12), ("b", 4)], 1 / 2),
        ([("a", 38), ("b", 2)], 40 / 48),  # the small set's images come 4 times, not 20
        ([("ab", 12), ("ab", 4)], 3 / 4),
    ],
)
def test_a_set_that_alone_labels_a_class_comes_more_often(tmp_path, sets, share_of_first):
    for number, (names, count) in enumerate(sets):
        images = [{"id": index, "file_name": f"{number}-{index}.png"} for index in range(count)]
        for image in images:
            Image.new("RGB", (32, 32), (number, image["id"], 0)).save(tmp_path / image["file_name"])
        categories = [{"id": id, "name": name} for id, name in enumerate(names, 1)]
        boxes = [
            {"image_id": image["id"], "category_id": one["id"], "bbox": [5, 5, 20, 20]}
            for image in images
            for one in categories
        ]
        content = {"images": images, "categories": categories, "annotations": boxes}
        (tmp_path / f"{number}.json").write_text(json.dumps(content))
    files = "0.json", "1.json"
    train = load_splits(DataConfig(root=str(tmp_path), train=files, val=files), 0).train
    loader = TrainingBatches(train, AugmentConfig(), 32, 32, 0, 4)
    shown = np.concatenate([loader.indices(step)[0] for step in range(500)])
    assert (shown < sets[0][1]).mean() == pytest.approx(share_of_first, abs=0.02)
