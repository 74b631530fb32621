"""Running a PyTorch model on the tiles of a large image."""

from collections.abc import Iterator

import torch
from torch import Tensor

from detector.loading.sample import Sample, collate
from detector.loading.tile_samples import cut_tile
from detector.model.faster_rcnn import FasterRCNN
from detector.portable.detections import Detections
from detector.portable.tile_merging import TileResult, merge_tiles
from detector.portable.tiles import Tiling

_TILES_PER_BATCH = 4


def detect_in_tiles(model: FasterRCNN, image: Tensor, tiling: Tiling, device: torch.device) -> Detections:
    """Detect in one image [3, H, W]. Only a few of its tiles exist at a time."""
    whole = Sample.without_objects(image)
    return merge_tiles(_tile_results(model, whole, tiling, device), tiling, whole.size, model.config)


def _tile_results(model: FasterRCNN, whole: Sample, tiling: Tiling, device: torch.device) -> Iterator[TileResult]:
    for level in tiling.levels(*whole.size):
        for first in range(0, len(level), _TILES_PER_BATCH):
            tiles = level[first : first + _TILES_PER_BATCH]
            batch = collate([cut_tile(whole, tile) for tile in tiles])
            boxes, scores, labels, counts, *grids = (tensor.cpu().numpy() for tensor in model.detect(batch.to(device)))
            for i, (tile, count) in enumerate(zip(tiles, counts)):
                found = Detections(boxes[i], scores[i], labels[i]).select(slice(count))
                yield TileResult(tile, found, grids[0][i, :count] if grids else None)
