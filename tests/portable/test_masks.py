"""`Masks` against dense arrays and pycocotools."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from pycocotools import mask as coco

from detector import Masks
from detector.portable.contours import joined


@pytest.fixture(params=range(12))
def dense(request):
    """Noise of several densities, which has holes, islands and touching corners, then an empty and a full mask."""
    random = np.random.default_rng(request.param)
    height, width = random.integers(1, 20, 2)
    masks = random.random((7, height, width)) < np.array([0.1, 0.5, 0.7, 0.9, 0.6, 0, 1])[:, None, None]
    masks[4, : height // 2] = masks[4, :, : width // 3] = False
    return masks


def same(masks, dense):
    return np.array_equal(masks.numpy(), dense) and np.array_equal(masks.runs, Masks.from_dense(dense).runs)


def test_areas_boxes_and_rle_are_those_of_pycocotools(dense):
    masks, size = Masks.from_dense(torch.from_numpy(dense)), dense.shape[1:]
    expected = coco.encode(np.asfortranarray(dense.transpose(1, 2, 0), np.uint8))
    assert masks.rle() == [{**rle, "counts": rle["counts"].decode()} for rle in expected]
    assert masks.areas().tolist() == coco.area(expected).tolist()
    boxes = masks.boxes()
    assert np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist() == coco.toBbox(expected).tolist()
    assert same(Masks.from_rle(expected, size), dense)
    assert torch.equal(masks.dense(), torch.from_numpy(dense))


def test_rle_of_a_large_image():
    masks = Masks.from_bitmaps([np.ones((2, 3))], [(15_000, 9_000)], (16_000, 18_000))
    assert coco.toBbox(masks.rle()).tolist() == [[15_000, 9_000, 3, 2]]
    assert np.array_equal(Masks.from_rle(masks.rle(), masks.size).runs, masks.runs)


def test_polygons_fill_to_the_same_mask(dense):
    polygons, size = Masks.from_dense(dense).polygons(), dense.shape[1:]
    assert same(Masks.from_polygons(polygons, size), dense)
    assert same(Masks.from_polygons([[joined(parts)] if parts else [] for parts in polygons], size), dense)


def test_moves(dense):
    masks, (height, width) = Masks.from_dense(dense), dense.shape[1:]
    assert same(masks.flip(), dense[:, :, ::-1]) and same(masks.flip(vertically=True), dense[:, ::-1])
    assert same(masks.transpose(), dense.transpose(0, 2, 1))
    assert same(masks.crop(width // 3, height // 4, width, height), dense[:, height // 4 :, width // 3 :])
    for new_height, new_width in (5, 31), (40, 3):
        rows = (2 * np.arange(new_height) + 1) * height // (2 * new_height)
        columns = (2 * np.arange(new_width) + 1) * width // (2 * new_width)
        resized = dense[:, rows][:, :, columns]
        assert same(masks.resize(new_height, new_width), resized)
        placed = masks.placed_in((2, 1, 2 + new_width, 1 + new_height), (new_height + 4, new_width + 2))
        assert same(placed, np.pad(resized, ((0, 0), (1, 3), (2, 0))))


def test_choosing_joining_and_merging(dense):
    masks, keep = Masks.from_dense(dense), np.arange(7) % 2 == 1
    for rows in keep, np.array([6, 0, 0]), slice(1, None, 2), [], [5]:
        assert same(masks[rows], dense[rows])
    assert same(masks[torch.from_numpy(keep)], dense[keep]) and same(masks[-1], dense[-1:])
    assert same(Masks.concatenate([masks[:2], masks[:0], masks[2:]]), dense)
    assert same(masks[:4].merge(np.array([1, 0, 1, 0]), 2), dense[[1, 0]] | dense[[3, 2]])
    assert masks[:0].boxes().shape == (0, 4) and masks[:0].rle() == [] and not masks[:0].label_image().any()


def test_label_images(dense):
    labels = Masks.from_dense(dense[:3]).label_image()
    assert np.array_equal(labels, np.where(dense[:3].any(0), dense[:3].argmax(0) + 1, 0))
    masks, values = Masks.from_label_image(labels * 1000)
    assert same(masks, labels * 1000 == values[:, None, None]) and set(values) == set(labels.ravel() * 1000) - {0}


def test_connected_parts(dense):
    label = pytest.importorskip("scipy.ndimage").label
    parts, owners = Masks.from_dense(dense).parts()
    for index, mask in enumerate(dense):
        expected = Masks.from_label_image(label(mask, np.ones((3, 3)))[0])[0]
        assert sorted(map(str, parts[owners == index].rle())) == sorted(map(str, expected.rle()))


def test_masks_need_no_pytorch():
    script = "import sys, detector; detector.Masks; assert not {'torch', 'PIL', 'pycocotools'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
