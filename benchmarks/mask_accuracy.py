"""Mask AP after the same minutes on one core: `experiment=quick`, and torchvision's Mask R-CNN from the same ResNet-18.

python -m benchmarks.mask_accuracy DATA/nuclei/train.json DATA/nuclei/val.json --minutes 15
"""

import argparse
import io
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN, resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor

import detector
from detector.config.data import DataConfig
from detector.datasets.annotations import Annotations, Wanted
from detector.datasets.splits import Splits, load_splits
from detector.loading.decoding import DecodedImage
from detector.portable.detections import Detections
from detector.portable.masks import Masks
from detector.scoring.results import Results

Rows = list[dict[str, Any]]
# Its channels, box head's width and samples per image: r18_lite's, which give it many more steps, or its own.
PEER_SIZES = {"lite": (64, 256, 128), "stock": (256, 1024, 512)}
_BATCH_SIZE, _RATE, _WARM_UP = 2, 5e-4, 0.05


class Head(NamedTuple):
    """What is compared besides the boxes."""

    key: str  # of `model.*`, and of torchvision's targets and results
    iou_type: str  # pycocotools'
    description: str | None
    anchor: int  # torchvision's smallest
    their_model: Callable[..., nn.Module]  # from the training split, the pyramid's width and FasterRCNN's arguments
    target: Callable[[Annotations, int, bool], Tensor]  # of an image, or of its mirror image
    column: Callable[[Tensor], Any]  # of `Detections`, from torchvision's result
    params: Callable[[Annotations], dict[str, Any]] = lambda val: {}  # of pycocotools


def _mask_rcnn(train: Annotations, channels: int, **arguments: Any) -> nn.Module:
    predictor = MaskRCNNPredictor(channels, channels, 1 + len(train.classes))
    return detection.MaskRCNN(
        **arguments, mask_head=MaskRCNNHeads(channels, [channels] * 4, 1), mask_predictor=predictor
    )


def _masks(train: Annotations, index: int, mirrored: bool) -> Tensor:
    masks = train.target_masks(index).dense().byte()
    return masks.flip(2) if mirrored else masks


MASKS = Head("masks", "segm", __doc__, 16, _mask_rcnn, _masks, lambda masks: Masks.from_dense(masks[:, 0] > 0.5))


def train_ours(head: Head, options: argparse.Namespace, folder: Path) -> tuple[Rows, int, float]:
    """Return the detections after the last step, the steps and the seconds, which include start-up and evaluations."""

    def run(*arguments: str) -> None:
        command = [sys.executable, "-m", "detector", *arguments, "device=cpu", "data.workers=0"]
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        if result.returncode:
            raise SystemExit(result.stderr)

    keys = ["experiment=quick", f"model.{head.key}=true", f"train.minutes={options.minutes}", f"seed={options.seed}"]
    keys += [f"data.train={options.train}", f"data.val={options.val}", f"weights={options.weights}"]
    start = time.perf_counter()
    run("train", *keys, *options.keys, f"output={folder}")
    seconds = time.perf_counter() - start
    run("eval", f"checkpoint={folder / 'last.pt'}", f"output={folder / 'eval'}")
    rows, metrics = (json.loads((folder / name).read_bytes()) for name in ("eval/detections.json", "metrics.json"))
    return rows, metrics["step"], seconds


def train_theirs(head: Head, options: argparse.Namespace, splits: Splits, size: str) -> tuple[Rows, int, float]:
    """Like `train_ours`, but all the time goes to steps: AdamW, with a warm-up and a cosine that follow the clock."""
    torch.manual_seed(options.seed)
    model = _their_model(head, options, splits.train, *PEER_SIZES[size])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, _RATE, weight_decay=0.05, fused=True)
    examples, steps, start = _examples(head, splits.train, options.seed), 0, time.perf_counter()
    while (progress := (time.perf_counter() - start) / (60 * options.minutes)) < 1:
        optimizer.param_groups[0]["lr"] = _RATE * min(progress / _WARM_UP, (1 + math.cos(math.pi * progress)) / 2)
        images, targets = zip(*(next(examples) for _ in range(_BATCH_SIZE)))
        torch.stack(list(model(list(images), list(targets)).values())).sum().backward()
        nn.utils.clip_grad_norm_(trained, 10)
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
    seconds = time.perf_counter() - start
    found = [
        _their_detections(head, model.eval(), DecodedImage.of(*splits.val.decode(index)).pixels)
        for index in range(len(splits.val))
    ]
    return Results.of(found, splits.val).rows(splits.val), steps, seconds


def _their_model(
    head: Head, options: argparse.Namespace, train: Annotations, channels: int, width: int, samples: int
) -> nn.Module:
    body = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=3).body
    if options.weights != "null":
        body.load_state_dict(detector.build("r18_lite", ["object"], options.weights).backbone.state_dict())
    model = head.their_model(
        train,
        channels,
        backbone=BackboneWithFPN(body, body.return_layers, [64, 128, 256, 512], channels),
        min_size=320,
        max_size=533,
        rpn_anchor_generator=AnchorGenerator([(options.anchor * 2**level,) for level in range(5)], [(0.5, 1, 2)] * 5),
        box_head=TwoMLPHead(channels * 7 * 7, width),
        box_predictor=FastRCNNPredictor(width, 1 + len(train.classes)),
        box_batch_size_per_image=samples,
    )
    return model.to(memory_format=torch.channels_last).train()


def _examples(head: Head, train: Annotations, seed: int) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Yield shuffled images with their targets for ever. Half of them are mirrored."""
    random = np.random.default_rng(seed)
    while True:
        for index in random.permutation(len(train)).tolist():
            image = DecodedImage.of(*train.decode(index)).pixels / 255
            boxes, labels = map(torch.from_numpy, train.targets(index))
            if mirrored := random.random() < 0.5:
                image = image.flip(2)
                boxes[:, [0, 2]] = image.shape[2] - boxes[:, [2, 0]]
            yield image, {"boxes": boxes, "labels": labels, head.key: head.target(train, index, mirrored)}


@torch.no_grad()
def _their_detections(head: Head, model: nn.Module, image: Tensor) -> Detections:
    [found] = model([image / 255])
    boxes, scores, labels = (found[name].numpy() for name in ("boxes", "scores", "labels"))
    return Detections(boxes, scores, labels, {head.key: head.column(found[head.key])})


def score(head: Head, val: Annotations, rows: Rows) -> list[float]:
    """Return pycocotools' AP and AP50 for the head, and its box AP, with its own caps on the detections."""
    if not rows:
        return [0.0, 0.0, 0.0]
    with redirect_stdout(io.StringIO()):
        truth = COCO(str(val.source))
        own, boxes = (COCOeval(truth, truth.loadRes(rows), kind) for kind in (head.iou_type, "bbox"))
        vars(own.params).update(head.params(val))
        for evaluation in (own, boxes):
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
    return [own.stats[0], own.stats[1], boxes.stats[0]]


def main(arguments: Sequence[str] | None = None, head: Head = MASKS) -> None:
    parser = argparse.ArgumentParser(description=head.description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=Path, help=f"a COCO file with {head.key}")
    parser.add_argument("val", type=Path, help="another")
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--sides", nargs="+", choices=["ours", *PEER_SIZES], default=["ours", "lite"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--weights", default="imagenet", help="the backbone's, for both sides")
    parser.add_argument(
        "--anchor", type=int, default=head.anchor, help="torchvision's smallest; 32 suits larger objects"
    )
    parser.add_argument("--keys", nargs="+", default=[], help="further keys for `detector train`")
    parser.add_argument("--keep", type=Path, help="a folder for our run, which is otherwise deleted")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    data, kind = DataConfig(train=str(options.train), val=str(options.val)), head.key.removesuffix("s")
    splits = load_splits(data, options.seed, wanted=Wanted(**{head.key: True}))
    print(f"| | {kind} AP | {kind} AP50 | box AP | steps | minutes |\n| --- | ---: | ---: | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as scratch:
        for side in options.sides:
            is_ours = side == "ours"
            rows, steps, seconds = (
                train_ours(head, options, options.keep or Path(scratch))
                if is_ours
                else train_theirs(head, options, splits, side)
            )
            name, figures = "detector" if is_ours else f"torchvision, {side}", score(head, splits.val, rows)
            cells = [name, *(f"{figure:.3f}" for figure in figures), f"{steps:,}", f"{seconds / 60:.1f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
