"""Tiles, with a stand-in detector that finds exactly the visible part of each painted rectangle."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

import detector
from detector.loading.decoding import decode_image


class Finder(detector.FasterRCNN):
    """Each colour channel holds one object, whose number is a column of the results."""

    def __init__(self, **keys):
        super().__init__(replace(detector.build("tiny", ["a"]).config, tile=100, min_size=96, **keys), ["a"])
        self.batch_sizes = []

    def forward(self, images, targets=None, pasted=True):
        self.batch_sizes.append(sum(image.numel() for image in images))
        return [self.find(image) for image in images]

    def find(self, image):
        channels = (image > 127).flatten(1).any(1).nonzero()[:, 0]
        boxes = torch.zeros(len(channels), 4)
        for box, plane in zip(boxes, image[channels] > 127):
            box.copy_(torch.cat([plane.nonzero().amin(0).flip(0), plane.nonzero().amax(0).flip(0) + 1]))
        return {"boxes": boxes, "scores": torch.ones(len(boxes)), "labels": channels * 0 + 1, "channel": channels}


@pytest.mark.parametrize("overlap", [0, 0.25, 0.5])
@pytest.mark.parametrize("height, width", [(300, 420), (90, 700), (100, 100), (60, 80)])
def test_an_object_of_any_size_and_place_is_found_once(overlap, height, width):
    random, finder = np.random.default_rng(0), Finder(tile_overlap=overlap)
    for number in range(12):
        sides = [int(np.exp(random.uniform(np.log(24), np.log(limit)))) for limit in (width, height)]
        x, y = (int(random.integers(limit - side + 1)) for limit, side in zip((width, height), sides))
        image = torch.zeros(3, height, width, dtype=torch.uint8)
        image[number % 3, y : y + sides[1], x : x + sides[0]] = 255
        [found] = detector.predict(finder, image)
        assert (
            found["channel"].tolist() == [number % 3]
            and box_iou(found["boxes"], torch.tensor([[x, y, x + sides[0], y + sides[1]]])) > 0.7
        )
    assert max(finder.batch_sizes) <= 4 * 3 * 96 * 96


def test_a_mosaic_gives_what_its_parts_give(trained, shapes):
    parts = [decode_image(path).pixels for path in sorted((shapes / "train").iterdir())[:9]]
    mosaic = torch.cat([torch.cat(parts[row : row + 3], 2) for row in (0, 3, 6)], 1)
    singles = detector.predict(trained, parts, score_threshold=0.6, device="cpu")
    expected = torch.cat([one["boxes"] + 128 * torch.tensor([i % 3, i // 3] * 2) for i, one in enumerate(singles)])

    def share_found(**keys):
        [found] = detector.predict(trained, mosaic, score_threshold=0.3, device="cpu", **keys)
        return float(((box_iou(expected, found["boxes"]) > 0.6).sum(1) > 0).float().mean())

    assert len(expected) >= 9 and share_found(tile=128, tile_overlap=0.5) >= 0.9 > 0.6 > share_found()
