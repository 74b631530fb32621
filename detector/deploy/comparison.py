"""Comparing an export with its checkpoint, stage by stage.

Final detections alone would not do. There may be none, and where scores nearly tie, rounding decides which boxes
survive NMS. So the layers' outputs are compared as numbers, and the checkpoint's top-k and NMS are then given the
export's own numbers, from which they must choose what the export chose.
"""

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from detector.batch import Batch
from detector.config.model import LEVELS
from detector.model.anchors import Anchors
from detector.model.faster_rcnn import FasterRCNN
from detector.model.inputs import make_batch, rescale

Values = dict[str, Tensor]
_FEATURES, _RPN = ([f"{kind}_{level}" for level in range(LEVELS)] for kind in ("features", "rpn"))
INNER_VALUES = [*_FEATURES, *_RPN, "proposals", "logits", "deltas"]

_MAX_ERROR = {torch.float32: 1e-3, torch.float16: 5e-2}
_MIN_AGREEMENT = 0.95
BOX_TOLERANCE, _SCORE_TOLERANCE = 0.5, 1e-5


class Mismatch(Exception):
    """An export does not compute what its checkpoint does."""


@torch.no_grad()
def compare_weights(model: FasterRCNN, stored: FasterRCNN, dtype: torch.dtype) -> str:
    """For an export that runs on this package's own code. Returns a summary, or raises `Mismatch`."""
    if (stored.config, stored.classes, stored.category_ids) != (model.config, model.classes, model.category_ids):
        raise Mismatch("its config or classes differ")
    errors = []
    for image in _probe_images(model):
        batch, levels, anchors = _pyramid(stored, image)
        counts = model.config.test_candidates, model.config.test_proposals
        boxes, valid = stored.rpn.propose(levels, anchors, batch.sizes, *counts)
        found = _layer_outputs(stored, levels, boxes[valid])
        errors.append(_compare_layers(found, _layer_outputs(model, _pyramid(model, image)[1], boxes[valid]), dtype))
    return f"layer outputs differ by at most {max(errors):.1e}"


@torch.no_grad()
def compare_graph(model: FasterRCNN, run: Callable[[Tensor, float | None], Values], dtype: torch.dtype) -> str:
    """For an export with its own resizing, top-k and NMS. Returns a summary, or raises `Mismatch`."""
    errors, tallies = [], []
    for image, threshold in zip(_probe_images(model), (None, 0.0)):
        found = run(image, threshold)
        batch, levels, anchors = _pyramid(model, image)
        errors.append(_compare_layers(found, _layer_outputs(model, levels, found["proposals"]), dtype))
        if dtype == torch.float16:
            _require_fp16_range(model, image, found["proposals"])
        _compare_proposals(model, found, anchors, batch.sizes)
        tallies.append(_compare_detections(model, found, threshold, image, batch.sizes))
    agreed, total = map(sum, zip(*tallies))
    return (
        f"layer outputs differ by at most {max(errors):.1e}; "
        f"from them, {agreed} of {total} detections agree within {BOX_TOLERANCE} px"
    )


def _probe_images(model: FasterRCNN) -> list[Tensor]:
    """Noisy coloured patches: a wide image that is shrunk and a tall one that is enlarged."""
    generator, side = torch.Generator().manual_seed(0), min(model.config.min_size, model.config.max_size)
    images = []
    for size in ((side + 1, 3 * side + 2), (side * 7 // 9, side * 5 // 9)):
        patches = functional.interpolate(torch.rand(1, 3, 5, 7, generator=generator) ** 2, size)[0]
        images.append((224 * patches + 32 * torch.rand(3, *size, generator=generator)).to(torch.uint8))
    return images


def _pyramid(model: FasterRCNN, image: Tensor) -> tuple[Batch, list[Tensor], Anchors]:
    batch, _ = make_batch([image], None, model.config, len(model.classes), torch.float32, image.device)
    return batch, *model._pyramid(model._normalize(batch))


def _layer_outputs(model: FasterRCNN, levels: list[Tensor], proposals: Tensor) -> Values:
    outputs = dict(zip(_FEATURES + _RPN, [*levels, *(model.rpn.predict_all(level)[0] for level in levels)]))
    if len(proposals):
        logits, deltas = model.box_head(levels, proposals[None], torch.ones(1, len(proposals), dtype=torch.bool))
        outputs |= {"logits": logits[0], "deltas": deltas[0]}
    return outputs


def _compare_layers(found: Values, expected: Values, dtype: torch.dtype) -> float:
    """The largest root-mean-square error, as a fraction of the value's own root mean square."""
    errors = []
    for name, wanted in expected.items():
        if found[name].shape != wanted.shape:
            raise Mismatch(f"{name} has the shape {list(found[name].shape)}, not {list(wanted.shape)}")
        squares = (found[name].double() - wanted).square().flatten(1).mean(1)
        if not squares.isfinite().all():
            raise Mismatch(f"{name} holds NaN or infinity")
        if name in ("logits", "deltas"):  # a proposal on the border between two levels may be pooled from either
            squares = squares.sort().values[: len(squares) - len(squares) // 100]
        errors.append((squares.mean() / wanted.double().square().mean().clamp(min=1e-6)).sqrt().item())
        if errors[-1] > _MAX_ERROR[dtype]:
            raise Mismatch(f"{name} differs by {errors[-1]:.1e}, and the limit is {_MAX_ERROR[dtype]:.0e}")
    return max(errors)


def _require_fp16_range(model: FasterRCNN, image: Tensor, proposals: Tensor) -> None:
    """On a CPU, ONNX Runtime runs fp16 layers in fp32, which hides an overflow."""
    with torch.autocast("cpu", torch.float16):
        pixels = model._normalize(make_batch([image], None, model.config, 0, torch.float32, image.device)[0])
    for name, value in _layer_outputs(model, model._pyramid(pixels)[0], proposals).items():
        if not value.isfinite().all():
            raise Mismatch(f"{name} overflows in fp16 arithmetic")


def _compare_proposals(model: FasterRCNN, found: Values, anchors: Anchors, sizes: Tensor) -> None:
    predictions = torch.cat([found[name] for name in _RPN])
    # Ranks in place of logits, because ONNX breaks ties by index and PyTorch as it likes.
    predictions[:, 0] = -predictions[:, 0].argsort(descending=True, stable=True).argsort()
    rpn = copy.copy(model.rpn)
    rpn.predict_all = lambda features: features[None]  # type: ignore[method-assign]
    per_level = list(predictions.split([len(found[name]) for name in _RPN]))
    boxes, valid = rpn.propose(per_level, anchors, sizes, model.config.test_candidates, model.config.test_proposals)
    _require_agreement("proposals", found["proposals"], boxes[valid], int(valid.sum()), torch.tensor(BOX_TOLERANCE))


def _compare_detections(
    model: FasterRCNN, found: Values, threshold: float | None, image: Tensor, sizes: Tensor
) -> tuple[int, int]:
    rows, expected = torch.column_stack([found["boxes"], found["scores"], found["labels"]]), torch.empty(0, 6)
    limit = model.config.max_detections
    if len(proposals := found["proposals"]):
        head = copy.copy(model.box_head)
        head.forward = lambda *_: (found["logits"][None], found["deltas"][None])  # type: ignore[method-assign]
        threshold = head.config.score_threshold if threshold is None else threshold
        head.config = replace(head.config, score_threshold=threshold, max_detections=100_000)
        boxes, scores, labels, count = head.detect([], proposals[None], torch.ones(1, len(proposals)).bool(), sizes)
        boxes = rescale(boxes, sizes, torch.tensor([[image.shape[2], image.shape[1]]]))
        expected = torch.column_stack([boxes[0], scores[0], labels[0]])[:count]
    if len(expected) > limit:  # of those that tie for the last place, any will do
        expected = expected[expected[:, 4] >= expected[limit - 1, 4] - _SCORE_TOLERANCE]
    tolerances = torch.tensor([*[BOX_TOLERANCE] * 4, _SCORE_TOLERANCE, 0])
    return _require_agreement("detections", rows, expected, min(limit, len(expected)), tolerances)


def _require_agreement(name: str, rows: Tensor, allowed: Tensor, count: int, tolerances: Tensor) -> tuple[int, int]:
    """`rows` should be `count` of the `allowed` rows, in any order. Returns how many agree, and of how many."""
    if not rows.isfinite().all():
        raise Mismatch(f"its {name} hold NaN or infinity")
    unused = torch.ones(len(allowed), dtype=torch.bool)
    for row in rows:
        unused[(unused & ((allowed - row).abs() <= tolerances).all(1)).nonzero()[:1]] = False
    agreed, total = min(count, int((~unused).sum())), max(count, len(rows))
    if agreed < _MIN_AGREEMENT * total:
        raise Mismatch(f"only {agreed} of {total} {name} agree")
    return agreed, total
