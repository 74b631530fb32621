"""From the file to the batch, a mask stays on its object's pixels."""

import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import roi_align

from detector import Masks
from detector.config.data import AugmentConfig
from detector.loading.loader import TrainingBatches
from detector.loading.sample import collate
from detector.loading.sample_masks import MASK_SIDE
from detector.portable.tiles import Tiling
from tests.loading.samples import sample_of


@pytest.fixture
def scene(write, load_masks, tmp_path):
    """A JPEG whose red, green and blue are the masks of classes 1, 2 and 3, which overlap and have no symmetry."""
    y, x = np.mgrid[:480, :640]
    wedge = (x > 40) & (y > 60) & (x + 2 * y < 700) & (np.hypot(x - 150, y - 130) > 40)
    pieces = ((abs(x - 400) < 150) & (abs(y - 150) < 50)) | (np.hypot(x - 520, y - 350) < 70)
    dense = np.stack([wedge, pieces, (x < 300) & (y > 250) & (x > 2 * (480 - y) - 200)])
    Image.fromarray(dense.transpose(1, 2, 0) * np.uint8(255)).save(tmp_path / "a.jpg", quality=95, subsampling=0)
    masks = Masks.from_dense(dense)
    rows = [{"image_id": 1, "category_id": n, "segmentation": rle} for n, rle in enumerate(masks.rle(), 1)]
    rows.append({"image_id": 1, "category_id": 4, "bbox": [100, 100, 400, 300]})
    categories = [{"id": n, "name": str(n)} for n in range(1, 5)]
    write("set.json", {"images": [{"id": 1, "file_name": "a.jpg"}], "categories": categories, "annotations": rows})
    return load_masks("set.json")[1]


@pytest.mark.parametrize("tiling", [None, Tiling(320, 0.25, 240)])
@pytest.mark.parametrize("jitter", [None, (0.7, 2.5)])
def test_every_augmentation_moves_the_mask_with_the_pixels(scene, tiling, jitter):
    augment = AugmentConfig(vertical_flip=0.5, rotate90=0.5, jitter=jitter)
    batches = TrainingBatches(scene, augment, 240, 320, seed=0, batch_size=2, tiling=tiling)
    assert (batches._read(0).size == (240, 320)) == (not tiling and not jitter)  # decoded at half its size
    checked = 0
    for step in range(15):
        [batch] = batches.read(step)
        assert torch.equal(batch.columns["has_mask"], (batch.gt_labels > 0) & (batch.gt_labels < 4))
        assert not batch.columns["masks"][~batch.columns["has_mask"]].any()
        for image, slot in batch.columns["has_mask"].nonzero().tolist():
            box, plane = batch.gt_boxes[image, slot], batch.images[image, batch.gt_labels[image, slot] - 1]
            if (box[2:] - box[:2]).min() > 30:
                pixels = roi_align(plane[None, None].float(), [box[None]], MASK_SIDE, aligned=True)[0, 0]
                assert (pixels - batch.columns["masks"][image, slot]).abs().mean() < 8
                ys, xs = (plane > 127).nonzero().T
                tight = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
                assert (tight - box).abs().max() < 4
                checked += 1
    assert checked > 25


def test_a_crop_that_misses_the_mask_leaves_an_empty_box():
    sample = sample_of(torch.zeros(3, 20, 20), [0, 0, 20, 20], [1], Masks.from_dense(np.tri(20)[None]))
    assert sample.crop(12, 0, 20, 8).box_sizes.prod() == 0
    assert sample.crop(5, 0, 20, 10).boxes.tolist() == [[0, 5, 5, 10]]
    assert sample.boxes.tolist() == [[0, 0, 20, 20]]


def test_images_without_objects_and_batches_without_masks():
    bare = sample_of(torch.zeros(3, 20, 20))
    assert collate([bare]).to(torch.device("cpu")).columns == {}
    empty = sample_of(bare.image, masks=Masks.empty((20, 20)))
    batch = collate([empty.resize(30, 30).crop(0, 0, 9, 9).flip().transpose()])
    assert batch.columns["masks"].shape == (1, 32, MASK_SIDE, MASK_SIDE) and not batch.columns["has_mask"].any()


def test_memory_does_not_grow_with_objects_times_pixels():
    """Bitmaps of these 100 diagonal lines would take 100 MB, even inside their boxes."""
    tracemalloc.start()
    masks = Masks.from_polygons([[[x, 0, x + 9, 0, x + 1000, 1000, x + 991, 1000]] for x in range(100)], (3000, 4000))
    squares = sample_of(None, masks.boxes(), [1] * 100, masks).batch_columns()["masks"].numpy()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert squares.any((1, 2)).all() and peak < 30e6
