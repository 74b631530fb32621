"""Detecting in a large image tile by tile, and merging what the tiles find."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from detector.config.model import ModelConfig
from detector.data.detections import Detections
from detector.data.sample import Sample, collate
from detector.data.tile_samples import cut_tile
from detector.data.tiles import Tile, Tiling
from detector.inference.onnx_detector import Detector
from detector.ops import batched_nms

_TILES_PER_BATCH = 4


def detect_in_tiles(model: Detector, image: Tensor, tiling: Tiling, device: torch.device) -> Detections:
    """Detect in one image [3, H, W]. Only a few of its tiles exist at a time."""
    whole, kept = Sample.without_objects(image), []
    for level in tiling.levels(*whole.size):
        for first in range(0, len(level), _TILES_PER_BATCH):
            tiles = level[first : first + _TILES_PER_BATCH]
            for tile, (found, grids) in zip(tiles, _detect_batch(model, whole, tiles, device)):
                placed = found.placed_in(tile.window, tile.size)
                keep = tiling.keeps(tile, placed.boxes, *whole.size)
                kept.append(placed.select(keep))
                if grids is not None:
                    kept[-1] = kept[-1].with_masks(grids[keep], whole.size, model.config.aligned_masks)
    return _without_duplicates(Detections.concatenate(kept), model.config)


def _detect_batch(
    model: Detector, whole: Sample, tiles: Sequence[Tile], device: torch.device
) -> Iterator[tuple[Detections, np.ndarray | None]]:
    """Yield each tile's detections, in the pixels of the resized tile, and the grids of their masks if any."""
    batch = collate([cut_tile(whole, tile) for tile in tiles])
    boxes, scores, labels, counts, *grids = (tensor.cpu().numpy() for tensor in model.detect(batch.to(device)))
    for i, count in enumerate(counts):
        yield Detections(boxes[i], scores[i], labels[i]).select(slice(count)), grids[0][i, :count] if grids else None


def _without_duplicates(found: Detections, config: ModelConfig) -> Detections:
    groups = np.zeros_like(found.labels) if config.agnostic_nms else found.labels
    boxes, scores = torch.from_numpy(found.boxes), torch.from_numpy(found.scores)
    best = batched_nms(boxes, scores, torch.from_numpy(groups), config.nms_iou)
    return found.select(best[: config.max_detections].numpy())
