"""Keypoint AP after the same minutes on one core: `experiment=quick`, and torchvision's Keypoint R-CNN.

Both start from the same ResNet-18.

python -m benchmarks.keypoint_accuracy DATA/tubes/train.json DATA/tubes/val.json --minutes 10
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection.keypoint_rcnn import KeypointRCNN, KeypointRCNNHeads, KeypointRCNNPredictor

from benchmarks import mask_accuracy
from detector.autofit.keypoint_fit import flips_by_name
from detector.datasets.annotations import Annotations
from detector.loading.sample_keypoints import SampleKeypoints
from detector.scoring import keypoint_scores


def _keypoint_rcnn(train: Annotations, channels: int, **arguments: Any) -> nn.Module:
    """Its head is as wide as ours is on such a pyramid."""
    width = 512 if channels == 256 else channels
    head, predictor = KeypointRCNNHeads(channels, [width] * 8), KeypointRCNNPredictor(width, len(train.skeleton.names))
    predictor.register_forward_hook(lambda _, inputs, logits: logits.contiguous())  # its loss refuses channels-last
    return KeypointRCNN(**arguments, keypoint_head=head, keypoint_predictor=predictor)


def _keypoints(train: Annotations, index: int, mirrored: bool) -> Tensor:
    if not (flips := train.skeleton.flips or flips_by_name(train.skeleton.names)):
        raise SystemExit("Both sides train with flips, so the set needs flip_idx or points named left and right.")
    keypoints = SampleKeypoints(train.target_objects(index)["keypoints"], flips)
    mirror = np.array([[-1, 0, train.size(index)[1]], [0, 1, 0], [0, 0, 1]])
    return torch.from_numpy((keypoints.moved(mirror) if mirrored else keypoints).points).float()


def _params(val: Annotations) -> dict[str, Any]:
    return {name: np.array(value) for name, value in keypoint_scores.settings(val).items()}


def main(arguments: Sequence[str] | None = None) -> None:
    head = mask_accuracy.Head("keypoints", "keypoints", __doc__, 32, _keypoint_rcnn, _keypoints, Tensor.numpy, _params)
    mask_accuracy.main(arguments, head)


if __name__ == "__main__":
    main()
