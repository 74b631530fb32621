"""Tiles, with a stand-in detector that finds exactly the visible part of each painted rectangle."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

import detector
from detector.config.model import ModelConfig
from detector.inference.tiled import detect_in_tiles
from detector.loading.decoding import read_image
from detector.model.postprocess import PaddedDetections
from detector.portable.tiles import Tiling


@dataclass
class Finder:
    """Each colour channel holds one object."""

    config: ModelConfig = field(default_factory=ModelConfig)
    largest_batch: int = 0

    def detect(self, batch):
        self.largest_batch = max(self.largest_batch, batch.images.numel())
        boxes, counts = torch.zeros(len(batch.images), 3, 4), []
        for slots, image in zip(boxes, batch.images):
            seen = [plane.nonzero() for plane in image > 127 if plane.any()]
            for slot, pixels in zip(slots, seen):
                slot.copy_(torch.cat([pixels.amin(0).flip(0), pixels.amax(0).flip(0) + 1]))
            counts.append(len(seen))
        return PaddedDetections(
            boxes, torch.ones(boxes.shape[:2]), torch.ones(boxes.shape[:2]).long(), torch.tensor(counts)
        )


@pytest.mark.parametrize("overlap", [0, 0.25, 0.5])
@pytest.mark.parametrize("height, width", [(300, 420), (90, 700), (100, 100), (60, 80)])
def test_an_object_of_any_size_and_place_is_found_once(overlap, height, width):
    random, finder = np.random.default_rng(0), Finder()
    for _ in range(12):
        sides = [int(np.exp(random.uniform(np.log(24), np.log(limit)))) for limit in (width, height)]
        x, y = (int(random.integers(limit - side + 1)) for limit, side in zip((width, height), sides))
        image = torch.zeros(3, height, width, dtype=torch.uint8)
        image[0, y : y + sides[1], x : x + sides[0]] = 255
        found = torch.from_numpy(detect_in_tiles(finder, image, Tiling(100, overlap, 96), torch.device("cpu")).boxes)
        assert len(found) == 1 and box_iou(found, torch.tensor([[x, y, x + sides[0], y + sides[1]]])) > 0.7
    assert finder.largest_batch <= 4 * 3 * 96 * 96


def test_a_mosaic_gives_what_its_parts_give(trained, shapes):
    parts = [read_image(path) for path in sorted((shapes / "train").iterdir())[:9]]
    mosaic = torch.cat([torch.cat(parts[row : row + 3], 2) for row in (0, 3, 6)], 1)
    singles = detector.predict(trained, parts, score_threshold=0.6, device="cpu")
    expected = torch.cat([one["boxes"] + 128 * torch.tensor([i % 3, i // 3] * 2) for i, one in enumerate(singles)])

    def share_found(**keys):
        [found] = detector.predict(trained, mosaic, score_threshold=0.3, device="cpu", **keys)
        return float(((box_iou(expected, found["boxes"]) > 0.6).sum(1) > 0).float().mean())

    assert len(expected) >= 9 and share_found(tile=128, tile_overlap=0.5) >= 0.9 > 0.6 > share_found()
