"""Comparing an export with its checkpoint, stage by stage.

Final detections alone would not do. There may be none, and where scores nearly tie, rounding decides which boxes
survive NMS. So the layers' outputs are compared as numbers, and the checkpoint's top-k and NMS are then given the
export's own numbers, from which they must choose what the export chose.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from detector.batch import Batch
from detector.model.boxes import Proposals
from detector.model.faster_rcnn import FasterRCNN
from detector.model.heads.roi_heads import RoIHeads
from detector.model.postprocess import PaddedDetections, joined_candidates, select_detections
from detector.model.preprocess import make_batch, to_original, with_mirror_images
from detector.model.proposals.dense_stage import DenseStage
from detector.portable.pixels import resized_size
from detector.weights.checkpoint import head_title

Values = dict[str, Tensor]
_Candidates = tuple[Tensor, Tensor, Tensor | None]  # scores, boxes and any rotated boxes, before NMS
OUTPUTS = ("boxes", "scores", "labels")

_MAX_ERROR = {torch.float32: 1e-3, torch.float16: 5e-2}
_MIN_AGREEMENT = 0.95
_BOX_TOLERANCE, _SCORE_TOLERANCE = 0.5, 1e-5


class Mismatch(Exception):
    """An export does not compute what its checkpoint does."""


@contextmanager
def recorded(model: FasterRCNN, given: Values | None = None) -> Iterator[Values]:
    """Collect the parts' outputs and the first proposals. With `given`, go on from its logits and deltas."""
    values: Values = {}

    def on_levels(kind: str, module: Any, inputs: Any, levels: list[Tensor]) -> None:
        values.update({f"{kind}_{number}": level for number, level in enumerate(levels)})

    def on_pooler(module: Any, inputs: tuple[Any, Tensor, Tensor]) -> None:
        values.setdefault("proposals", inputs[1])
        values.setdefault("valid", inputs[2])

    def on_proposal_scores(module: Any, inputs: Any, scores: Tensor) -> None:
        values["proposal_scores"] = scores

    def on_stage(number: int, module: Any, inputs: Any, outputs: tuple[Tensor, Tensor]) -> Any:
        names = f"logits_{number}", f"deltas_{number}"
        values.update(zip(names, outputs))
        return tuple(given[name] for name in names) if given else None

    def on_rotated(module: Any, inputs: Any, deltas: Tensor) -> Tensor | None:
        """Its first call gives the candidates for NMS."""
        is_first = values.setdefault("deltas_rotated", deltas) is deltas
        return given["deltas_rotated"] if given and is_first else None

    assert isinstance(model.roi_heads, RoIHeads)
    with ExitStack() as hooks:
        hooks.enter_context(model.get_submodule("fpn").register_forward_hook(partial(on_levels, "features")))
        hooks.enter_context(model.get_submodule("rpn").register_forward_hook(partial(on_levels, "rpn")))
        hooks.enter_context(model.pooler.register_forward_pre_hook(on_pooler))
        if isinstance(model.rpn, DenseStage):
            hooks.enter_context(model.rpn.sigmoid.register_forward_hook(on_proposal_scores))
        for number, stage in enumerate(model.roi_heads.stages):
            hooks.enter_context(stage.register_forward_hook(partial(on_stage, number)))
        if "rotated" in model.heads:
            hooks.enter_context(model.heads["rotated"].register_forward_hook(on_rotated))
        yield values


def compare_weights(model: FasterRCNN, stored: FasterRCNN, dtype: torch.dtype) -> str:
    """For an export that runs on this package's own code. Returns a summary, or raises `Mismatch`."""
    errors = []
    stored = copy.copy(stored)
    stored.score_threshold = 0.0  # so that the heads have something to compare
    for image in _probe_images(model):
        with recorded(stored) as found:
            [result] = stored([image], pasted=False) if model.config.masks else stored([image])
        errors.append(_compare_heads(model, image, result, dtype))
        errors.append(_compare_layers(found, _follow(model, _batch(model, image)[0], found)[0], dtype))
    return f"layer outputs differ by at most {max(errors):.1e}"


def compare_graph(model: FasterRCNN, run: Callable[[Tensor, float | None], Values], dtype: torch.dtype) -> str:
    """For an export with its own resizing, top-k and NMS. Returns a summary, or raises `Mismatch`."""
    errors, tallies = [], []
    for image, threshold in zip(_probe_images(model), (None, 0.0)):
        found, (batch, original_sizes) = run(image, threshold), _batch(model, image)
        expected, levels, candidates = _follow(model, batch, found)
        errors.append(_compare_layers(found, expected, dtype))
        errors.append(_compare_heads(model, image, found, dtype))
        if dtype == torch.float16:
            _require_fp16_range(model, batch, found)
        _compare_proposals(model, found, levels, _views(model, batch))
        tallies.append(_compare_detections(model, found, candidates, threshold, batch.sizes, original_sizes))
    agreed, total = map(sum, zip(*tallies))
    return (
        f"layer outputs differ by at most {max(errors):.1e}; "
        f"from them, {agreed} of {total} detections agree within {_BOX_TOLERANCE} px"
    )


def compare_program(model: FasterRCNN, run: Callable[[list[tuple[Tensor, float | None]]], list[Values]]) -> str:
    """For an export that runs PyTorch's layers and our ops, and so should choose the same detections."""
    images, thresholds, tallies = list(_probe_images(model)), (None, 0.0), []
    results = run(list(zip((images[0][None], torch.stack([images[1].flip(2), images[1]])), thresholds)))
    for image, threshold, result in zip(images, thresholds, results):
        twin = copy.copy(model)
        twin.score_threshold = model.score_threshold if threshold is None else threshold
        found, [wanted] = last_image(result), twin([image], pasted=False) if model.config.masks else twin([image])
        rows, expected = (torch.column_stack([one[name] for name in OUTPUTS]) for one in (found, wanted))
        tolerances = torch.tensor([*[_BOX_TOLERANCE] * 4, _MAX_ERROR[torch.float32], 0])
        tallies.append(_require_agreement("detections", rows, expected, len(expected), tolerances))
        _compare_heads(model, image, found, torch.float32)
    agreed, total = map(sum, zip(*tallies))
    columns = " and ".join(name.replace("_", " ") for name in wanted if name not in OUTPUTS)
    heads = f", and so do their {columns}" if model.heads and not model.extra_heads else ""
    return f"in a fresh process, {agreed} of {total} detections agree within {_BOX_TOLERANCE} px{heads}"


def last_image(values: Values, inner: Collection[str] = ()) -> Values:
    """From a batch's padded outputs and `inner` values, those that its last image alone would give."""
    images, count = len(values["counts"]), int(values["counts"][-1])
    return {
        name: value.chunk(images)[-1] if name in (*inner, "counts") else value[-1, :count]
        for name, value in values.items()
    }


def exact_resized_size(height: int, width: int, min_size: int, max_size: int) -> tuple[int, int]:
    """Return the size to which an ONNX file resizes an image.

    The model's `resized_size` rounds down in fp64, as torchvision does. Where a side should be exactly 800, that
    can give 799.99 and so one pixel less.
    """
    short, long = sorted((height, width))
    sides = [max(1, min(side * min_size // short, side * max_size // long)) for side in (height, width)]
    return sides[0], sides[1]


def _probe_images(model: FasterRCNN) -> Iterator[Tensor]:
    """Yield noisy coloured patches: a wide image that is shrunk and a tall one that is enlarged."""
    limits, bands = (model.config.min_size, model.config.max_size), model.config.bands
    generator, side = torch.Generator().manual_seed(0), min(limits)
    for height, width in ((side + 1, 3 * side + 2), (side * 7 // 9, side * 5 // 9)):
        while resized_size(height, width, *limits) != exact_resized_size(height, width, *limits):
            height, width = height + 1, width + 1
        patches = functional.interpolate(torch.rand(1, bands, 5, 7, generator=generator) ** 2, (height, width))[0]
        yield (224 * patches + 32 * torch.rand(bands, height, width, generator=generator)).to(torch.uint8)


def _batch(model: FasterRCNN, image: Tensor) -> tuple[Batch, Tensor]:
    return make_batch([image], None, model.config, len(model.classes), torch.float32, image.device)


def _views(model: FasterRCNN, batch: Batch) -> Batch:
    return with_mirror_images(batch) if model.config.test_flip else batch


def _follow(model: FasterRCNN, batch: Batch, found: Values) -> tuple[Values, list[Tensor], _Candidates]:
    """The model's layer outputs for the export's proposals, its pyramid, and the export's scored boxes before NMS."""
    views = _views(model, batch)
    with recorded(model, given=found) as values:
        levels = model.pyramid(views)
        model.rpn(levels)
        proposals = Proposals(found["proposals"], found["valid"], found.get("proposal_scores"))
        scores, boxes = model.roi_heads.classify(levels, proposals, views.sizes)
        if model.config.test_flip:
            scores, boxes = joined_candidates(scores, boxes, batch.sizes)
        rotated = model.rotated_candidates([level[:1] for level in levels], scores, boxes, batch.sizes)
    del values["proposals"], values["valid"]
    return values, levels, (scores, boxes, rotated)


def _compare_layers(found: Values, expected: Values, dtype: torch.dtype) -> float:
    """The largest root-mean-square error, as a fraction of the value's own root mean square."""
    errors = []
    for name, wanted in expected.items():
        if found[name].shape != wanted.shape:
            raise Mismatch(f"{name} has the shape {list(found[name].shape)}, not {list(wanted.shape)}")
        squares = (found[name].double() - wanted).flatten(0, 1).square().flatten(1).mean(1)
        if not squares.isfinite().all():
            raise Mismatch(f"{name} holds NaN or infinity")
        if name.startswith(("logits", "deltas")):  # a proposal on the border of two levels may be pooled from either
            squares = squares.sort().values[: len(squares) - len(squares) // 100]
        errors.append((squares.mean() / wanted.double().square().mean().clamp(min=1e-6)).sqrt().item())
        if errors[-1] > _MAX_ERROR[dtype]:
            raise Mismatch(f"{name} differs by {errors[-1]:.1e}, and the limit is {_MAX_ERROR[dtype]:.0e}")
    return max(errors)


def _compare_heads(model: FasterRCNN, image: Tensor, found: Values, dtype: torch.dtype) -> float:
    """Compare the export's columns with those of our heads for the same boxes and labels, and return the error."""
    if not model.heads or not len(found["labels"]):
        return 0.0
    batch, original_sizes = _batch(model, image)
    columns, count = {name: value[None] for name, value in found.items()}, torch.tensor([len(found["labels"])])
    detections = PaddedDetections(columns["boxes"], columns["scores"], columns["labels"], count, columns)
    detections = model.to_original(detections, original_sizes, batch.sizes)  # backwards, into the resized image
    levels, errors = model.pyramid(batch), []
    head: Any
    for key, head in model.heads.items():
        if dtype == torch.float16:  # an overflow gives NaN in the next layer
            with torch.autocast("cpu", torch.float16):
                in_half = head.predict([level.half() for level in levels], detections)
            if not all(column.isfinite().all() for column in in_half.values()):
                raise Mismatch(f"the {head_title(key)} overflows in fp16 arithmetic")
        expected = detections._replace(columns=head.predict(levels, detections))
        errors.append(_compare_layers(head.comparable(levels, detections), head.comparable(levels, expected), dtype))
    return max(errors)


def _require_fp16_range(model: FasterRCNN, batch: Batch, found: Values) -> None:
    """On a CPU, ONNX Runtime runs fp16 layers in fp32, which hides an overflow."""
    with torch.autocast("cpu", torch.float16):
        values = _follow(model, batch, found)[0]
    for name, value in values.items():
        if not value.isfinite().all():
            raise Mismatch(f"{name} overflows in fp16 arithmetic")


def _compare_proposals(model: FasterRCNN, found: Values, levels: list[Tensor], batch: Batch) -> None:
    per_level = [found[name] for level in range(len(levels)) if (name := f"rpn_{level}") in found]
    predictions = torch.cat(per_level, 1)
    logits, order = predictions[..., 0].sort(descending=True, stable=True)
    # Ranks in place of logits, because ONNX breaks ties by index and PyTorch as it likes.
    predictions[..., 0] = -order.argsort()
    ranked = list(predictions.split([level.shape[1] for level in per_level], 1))
    expected, _ = model.rpn.propose(levels, ranked, batch, model.config, False)
    rows, wanted = found["proposals"][found["valid"]], expected.boxes[expected.valid]
    _require_agreement("proposals", rows, wanted, len(wanted), torch.tensor(_BOX_TOLERANCE))
    if "proposal_scores" in found:  # each is some cell's
        scores, of_cells = found["proposal_scores"][found["valid"]], logits.sigmoid().view(-1, 1)
        _require_agreement("proposals' scores", scores[:, None], of_cells, len(scores), _SCORE_TOLERANCE)


def _compare_detections(
    model: FasterRCNN,
    found: Values,
    candidates: _Candidates,
    threshold: float | None,
    sizes: Tensor,
    original_sizes: Tensor,
) -> tuple[int, int]:
    limit, threshold = model.config.max_detections, model.config.score_threshold if threshold is None else threshold
    # Without the cap. Across classes it also bounds the candidates, so there it is only raised.
    cap = max(limit, 1000) if model.config.agnostic_nms else 100_000
    unlimited = replace(model.config, score_threshold=threshold, max_detections=cap)
    boxes, scores, labels, count, _ = select_detections(*candidates[:2], sizes, unlimited, rotated=candidates[2])
    expected = torch.column_stack([to_original(boxes, sizes, original_sizes)[0], scores[0], labels[0]])[:count]
    if len(expected) > limit:  # of those that tie for the last place, any will do
        expected = expected[expected[:, 4] >= expected[limit - 1, 4] - _SCORE_TOLERANCE]
    rows = torch.column_stack([found[name] for name in OUTPUTS])
    tolerances = torch.tensor([*[_BOX_TOLERANCE] * 4, _SCORE_TOLERANCE, 0])
    return _require_agreement("detections", rows, expected, min(limit, len(expected)), tolerances)


def _require_agreement(name: str, rows: Tensor, allowed: Tensor, count: int, tolerances: Any) -> tuple[int, int]:
    """`rows` should be `count` of the `allowed` rows, in any order. Returns how many agree, and of how many."""
    if not rows.isfinite().all():
        raise Mismatch(f"its {name} hold NaN or infinity")
    unused = torch.ones(len(allowed), dtype=torch.bool)
    for row in rows:
        partners = unused & ((allowed - row).abs() <= tolerances).all(1)
        unused[partners.nonzero()[:1]] = False
    agreed, total = min(count, int((~unused).sum())), max(count, len(rows))
    if agreed < _MIN_AGREEMENT * total:
        raise Mismatch(f"only {agreed} of {total} {name} agree")
    return agreed, total
