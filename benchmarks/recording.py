"""The inputs that a trained detector really gives its ops.

An op's speed depends on them. Noise for offsets scatters DCN's reads, and random boxes spare NMS its overlaps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import pil_to_tensor

import detector
from benchmarks.scenes import CLASSES, make_scenes
from detector.model.heads.pooler import Pooler

ROIS_PER_IMAGE, CANDIDATES_PER_LEVEL = 512, 2000  # as R50-FPN trains
_SMALL_MODEL = {"dcn_stages": (3, 4, 5), "anchor_sizes": (32, 64, 128, 256, 512), "min_size": 352, "max_size": 352}

# A function from `model.*` keys to a detector with the same trained weights.
Source = Callable[..., nn.Module]


@dataclass
class Recording:
    size: tuple[int, int]  # the images' height and width
    offsets: dict[int, Tensor]  # by stage, of its last deformable convolution: [B, 18, H, W]
    proposals: Tensor  # [B, R, 4]
    candidates: Tensor  # the first image's proposals before NMS, the best first: [N, 4]


def from_checkpoint(path: Path) -> Source:
    return partial(detector.load, path)


def from_seeded_training(steps: int, device: torch.device) -> Source:
    """Train the demo's model, with DCN in stages 3 to 5 and the usual anchors, on generated scenes."""
    torch.manual_seed(0)
    trained = detector.build("tiny", CLASSES, **_SMALL_MODEL).to(device)
    optimizer = torch.optim.AdamW(trained.parameters(), 1e-3)
    for step in range(steps):
        losses = trained(*make_scenes(1, (352, 352), objects=6, seed=1 + step).on(device))
        sum(losses.values()).backward()
        optimizer.step()
        optimizer.zero_grad()

    def with_keys(**keys: Any) -> nn.Module:
        model = detector.build("tiny", CLASSES, **(_SMALL_MODEL | keys))
        model.load_state_dict(trained.state_dict())
        return model

    return with_keys


def read_images(paths: Sequence[Path], size: tuple[int, int]) -> list[Tensor]:
    return [pil_to_tensor(Image.open(path).convert("RGB").resize(size[::-1])) for path in paths]


def record(source: Source, images: list[Tensor], device: torch.device) -> Recording:
    """Run the detector on uint8 images of one size, without resizing them."""
    height, width = images[0].shape[1:]
    keys = {"min_size": height, "max_size": width, "test_candidates": CANDIDATES_PER_LEVEL}
    offsets, proposals = _observe(source(**keys, test_proposals=ROIS_PER_IMAGE), images, device)
    without_nms = source(**keys, test_proposals=4 * CANDIDATES_PER_LEVEL, rpn_nms_iou=1.0)
    _, [candidates] = _observe(without_nms, images[:1], device)
    return Recording((height, width), offsets, proposals, candidates)


@torch.no_grad()
def _observe(model: nn.Module, images: list[Tensor], device: torch.device) -> tuple[dict[int, Tensor], Tensor]:
    offsets: dict[int, Tensor] = {}
    proposals: list[Tensor] = []

    def keep_offsets(stage: int, module: nn.Module, inputs: Any, predicted: Tensor) -> None:
        offsets[stage] = predicted[:, :18].cpu()

    def keep_proposals(module: nn.Module, inputs: Any) -> None:
        _, boxes, valid = inputs
        proposals.append(boxes[:, valid.all(0)].cpu())

    for stage in (3, 4, 5):
        for name, module in model.get_submodule(f"backbone.layer{stage - 1}").named_modules():
            if name.endswith("conv_offset_mask"):
                module.register_forward_hook(partial(keep_offsets, stage))
    pooler = next(module for module in model.modules() if isinstance(module, Pooler))
    pooler.register_forward_pre_hook(keep_proposals)
    model.to(device).eval()([image.to(device) / 255 for image in images])
    return offsets, proposals[0]  # a cascade pools again, from refined boxes
