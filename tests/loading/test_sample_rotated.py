"""Rotated boxes under every augmentation, and masks and keypoints under a turn by any angle."""

import json

import numpy as np
import pytest
import shapely
import torch
from PIL import Image, ImageDraw
from torchvision.ops import roi_align

from detector.config.data import AugmentConfig, DataConfig
from detector.datasets.annotations import Wanted
from detector.datasets.splits import load_splits
from detector.errors import UserError
from detector.loading.loader import TrainingBatches
from detector.loading.sample_masks import MASK_SIDE
from detector.loading.sample_rotated import SampleRotatedBoxes
from detector.portable.tiles import Tiling
from tests.loading.samples import sample_of
from tests.ops.test_rotated import polygons, random_rotated

BOXES = torch.tensor([[150.0, 140, 220, 70, 30], [450, 160, 90, 200, 20], [330, 370, 330, 60, -15]])
EVERYTHING = {"vertical_flip": 0.5, "rotate90": 0.5, "jitter": (0.8, 1.8)}


@pytest.fixture
def scene(tmp_path):
    """Reads an image in which each of three rectangles fills one band. A keypoint lies in the middle of each."""
    bands, rows = [Image.new("L", (2560, 1920)) for _ in BOXES], []
    for label, (band, shape) in enumerate(zip(bands, polygons(BOXES)), 1):
        corners, (x1, y1, x2, y2) = shapely.get_coordinates(shape)[:4].ravel(), shape.bounds
        ImageDraw.Draw(band).polygon((4 * corners).tolist(), 255)
        rows.append({"image_id": 1, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]})
        rows[-1] |= {"segmentation": [corners.tolist()], "keypoints": [shape.centroid.x, shape.centroid.y, 2]}
    Image.merge("RGB", bands).reduce(4).save(tmp_path / "a.jpg", quality=100, subsampling=0)
    categories = [{"id": n, "name": str(n), "keypoints": ["middle"]} for n in (1, 2, 3)]

    def read(box_only=False, **wanted):
        rows[0]["segmentation"] = [] if box_only else rows[0]["segmentation"]
        file = {"images": [{"id": 1, "file_name": "a.jpg"}], "categories": categories, "annotations": rows}
        (path := tmp_path / "set.json").write_text(json.dumps(file))
        return load_splits(DataConfig(str(path), str(path)), 0, wanted=Wanted(**wanted)).train

    return read


def objects_of(split, augment, tiling):
    """Yield each object's band, box and columns, from a few batches."""
    batches = TrainingBatches(split, augment, 240, 320, seed=0, batch_size=2, tiling=tiling)
    for [batch] in map(batches.read, range(10)):
        for image, slot in batch.gt_labels.nonzero().tolist():
            box, band = batch.gt_boxes[image, slot], batch.images[image, batch.gt_labels[image, slot] - 1]
            if (box[2:] - box[:2]).min() > 30:
                band = band - batch.images[image].amin(0)  # without the grey that fills the corners
                yield band, box, {name: column[image, slot] for name, column in batch.columns.items()}


def assert_tight(band, box):
    ys, xs = (band > 127).nonzero().T
    assert (torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]) - box).abs().max() < 4


@pytest.mark.parametrize(("rotate", "tiling"), [(0, None), (0, Tiling(320, 0.25, 240)), (180, None)])
def test_a_rotated_box_stays_tight_around_its_pixels(scene, rotate, tiling):
    found = list(objects_of(scene(rotated=True), AugmentConfig(rotate=rotate, **EVERYTHING), tiling))
    for band, box, columns in found:
        x, y, width, height, degrees = columns["rotated_boxes"].tolist()
        ys, xs = (band > 127).nonzero().T.numpy() + 0.5
        own = (xs - x + 1j * (ys - y)) * np.exp(1j * np.radians(degrees))
        reach = np.array([-own.real.min(), own.real.max(), -own.imag.min(), own.imag.max()])
        errors = reach - np.array([width, width, height, height]) / 2
        # A second cut meets a rectangle that the first has left larger than its pixels.
        assert errors.max() < 1.5 and np.sort(errors)[bool(rotate) :].min() > -4
        if not rotate:
            assert_tight(band, box)
    assert len(found) > 20
    assert len({round(columns["rotated_boxes"][4].item()) % 90 for *_, columns in found}) > (15 if rotate else 4)


@pytest.mark.parametrize("tiling", [None, Tiling(320, 0.25, 240)])
def test_a_turn_moves_masks_boxes_and_keypoints_with_the_pixels(scene, tiling):
    found = list(objects_of(scene(masks=True, keypoints=True), AugmentConfig(rotate=180, **EVERYTHING), tiling))
    for band, box, columns in found:
        pixels = roi_align(band[None, None].float(), [box[None]], MASK_SIDE, aligned=True)[0, 0]
        sides = box[2:] - box[:2]  # the pixels are blurred and the mask is not, so they differ along the outline
        assert (pixels - columns["masks"]).abs().mean() / 255 * sides.prod() / (2 * sides.sum()) < 0.5  # pixels
        assert_tight(band, box)
        [(x, y, labelled)] = columns["keypoints"].long().tolist()
        assert not labelled or band[y, x] > 127
    assert len(found) > 20 and sum(columns["keypoints"][0, 2] > 0 for *_, columns in found) > 12


def test_boxes_alone_are_never_turned(scene):
    for wanted in ({}, {"keypoints": True}):
        with pytest.raises(UserError, match=r"augment\.rotate needs model\.rotated=true or model\.masks=true"):
            TrainingBatches(scene(**wanted), AugmentConfig(rotate=10), 240, 320, seed=0, batch_size=1)
    split = scene(box_only=True, masks=True)
    plain, turned = (TrainingBatches(split, AugmentConfig(rotate=most), 240, 320, 0, 1).read(0)[0] for most in (0, 90))
    assert torch.equal(plain.images, turned.images) and torch.equal(plain.gt_boxes, turned.gt_boxes)


def test_a_crop_leaves_the_bounds_of_what_it_shows():
    torch.manual_seed(0)
    rotated = random_rotated(300).double()
    rotated[:40, 4], rotated[0] = 90 * torch.arange(40), torch.tensor([50, 50, 300, 300, 20])
    shapes, window = polygons(rotated), shapely.box(30, 35, 70, 60)
    column = SampleRotatedBoxes(rotated.numpy())
    sample = sample_of(torch.zeros(3, 100, 100), shapely.bounds(shapes), [1] * 300, rotated_boxes=column)
    cropped, shown = sample.crop(30, 35, 70, 60), shapely.intersection(shapes, window)
    assert ((cropped.box_sizes.min(1) > 0) == (shapely.area(shown) > 0)).all() and shapely.is_empty(shown).sum() > 100
    for shape, box, found in zip(shown, cropped.boxes, cropped.objects["rotated_boxes"].boxes):
        if not shape.is_empty:
            np.testing.assert_allclose(box, np.subtract(shape.bounds, [30, 35] * 2), atol=1e-4)
            upright = shapely.affinity.rotate(shape, found[4], tuple(found[:2] + np.array([30, 35])))
            expected = np.tile(found[:2] + np.array([30, 35]), 2) + np.outer([-0.5, 0.5], found[2:4]).ravel()
            np.testing.assert_allclose(upright.bounds, expected, atol=1e-9)
