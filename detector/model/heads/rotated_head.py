"""A head that finds an object's rotated box from its upright one. It learns from `rotated_boxes` [B, G, 5].

An angle would jump where it wraps, and so would the sides, which swap there. So the head predicts a rectangle's second
moments, which are the same however it is written. Those of a square show no angle, so it also predicts the cosine and
sine of four times the angle, which decide as a box nears a square.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from detector.batch import Batch
from detector.config.model import ModelConfig
from detector.model.boxes import clip, sizes_of, take
from detector.model.heads.pooler import Pooler
from detector.model.heads.slots import positive_slots
from detector.model.layers.conv_linear import Linear
from detector.model.losses import weighted
from detector.model.parts import SampledRois, Targets, Tensors
from detector.model.postprocess import PaddedDetections
from detector.model.preprocess import require
from detector.portable.pixels import resized_size
from detector.portable.rotated import RADIANS, mapped_boxes, rotated_corners

_LEAST_SIDE = 0.01  # pixels; it keeps empty slots finite
_MOST_GROWTH, _MOST_SLANT = 4.0, 8.0  # both as logarithms
_SQUARE_LOSS, _SQUARE_VOTE = 0.125, 0.15  # the weights of a square's angle, beside the moments


class Moments(NamedTuple):
    """A rectangle with sides w and h as a Gaussian whose variances along them are w * w and h * h. [...] each."""

    x: Tensor
    y: Tensor
    spread_x: Tensor  # the standard deviations
    spread_y: Tensor
    slant: Tensor  # its tanh is the correlation of x and y
    square_cos: Tensor  # of four times the angle
    square_sin: Tensor

    @staticmethod
    def of(deltas: Tensor, boxes: Tensor) -> "Moments":
        """Read deltas [..., 7] for upright boxes [..., 4]. Zeros give the box itself."""
        deltas, sizes = deltas.to(boxes.dtype), sizes_of(boxes).clamp(min=_LEAST_SIDE)
        centres = boxes[..., :2] + (0.5 + deltas[..., :2] / 10) * sizes
        spreads = (deltas[..., 2:4] / 5).clamp(-_MOST_GROWTH, _MOST_GROWTH).exp() * sizes
        slant = (deltas[..., 4] / 2).clamp(-_MOST_SLANT, _MOST_SLANT)
        (x, y), (spread_x, spread_y) = centres.unbind(-1), spreads.unbind(-1)
        return Moments(x, y, spread_x, spread_y, slant, 1 + deltas[..., 5], deltas[..., 6])

    def rectangles(self) -> Tensor:
        """Return the rotated boxes [..., 5], turned by at most 45 degrees."""
        total, product = self.spread_x**2 + self.spread_y**2, self.spread_x * self.spread_y
        # The cosine and sine of twice the angle, times the elongation (w * w - h * h) / (w * w + h * h).
        cos, sin = (self.spread_x**2 - self.spread_y**2) / total, -2 * self.slant.tanh() * product / total
        vote = _SQUARE_VOTE * (1 - cos**2 - sin**2) ** 4
        twice = torch.atan2(2 * cos * sin + vote * self.square_sin, cos**2 - sin**2 + vote * self.square_cos) / 2
        elongation = cos * twice.cos() + sin * twice.sin()
        long = (total * (1 + elongation.abs()) / 2).sqrt()
        short = product / self.slant.cosh() / long
        sides = long.where(elongation > 0, short), short.where(elongation > 0, long)
        return torch.stack([self.x, self.y, *sides, twice / (2 * RADIANS)], -1)

    def errors(self, truth: Tensor) -> Tensor:
        """Return the loss [...] against rotated boxes [..., 5]. Near 0 it is about as large as one minus the IoU."""
        (width, height), radians = truth[..., 2:4].clamp(min=_LEAST_SIDE).unbind(-1), truth[..., 4] * RADIANS
        cos, sin = radians.cos(), radians.sin()

        def in_unit_square(x: Tensor | float, y: Tensor) -> tuple[Tensor, Tensor]:
            """In the frame that makes the truth one, where nothing cancels for a thin box."""
            return (x * cos - y * sin) / width, (x * sin + y * cos) / height

        rest = self.spread_y / self.slant.cosh()
        dx, dy = in_unit_square(self.x - truth[..., 0], self.y - truth[..., 1])
        ax, ay = in_unit_square(self.spread_x, self.spread_y * self.slant.tanh())  # the covariance's Cholesky factor
        bx, by = in_unit_square(0.0, rest)
        area = self.spread_x * rest / (width * height)
        determinant = 1 + area**2 + ax**2 + ay**2 + bx**2 + by**2  # of the two covariances' sum
        distance = dx**2 + dy**2 + (ay * dx - ax * dy) ** 2 + (by * dx - bx * dy) ** 2
        bhattacharyya = 3 * distance / determinant + (determinant / (4 * area)).log() / 2
        squareness = (2 * width * height / (width**2 + height**2)) ** 4
        off_angle = (self.square_cos - (4 * radians).cos()).abs() + (self.square_sin - (4 * radians).sin()).abs()
        return (bhattacharyya.clamp(min=0) + 1e-4).sqrt().log1p() + _SQUARE_LOSS * squareness * off_angle


class RotatedHead(nn.Module):
    """A `Head` of two hidden layers, which all classes share."""

    def __init__(self, config: ModelConfig, strides: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.config = config
        self.pooler = Pooler(strides, config.roi_size, config.roi_sampling_ratio, config.roi_aligned)
        self.fc1 = Linear(config.roi_size**2 * config.fpn_channels, config.head_channels)
        self.fc2 = Linear(config.head_channels, config.head_channels)
        self.predictor = Linear(config.head_channels, len(Moments._fields))
        nn.init.normal_(self.predictor.weight, std=0.001)
        nn.init.zeros_(self.predictor.bias)

    def forward(self, pooled: Tensor, valid: Tensor) -> Tensor:
        """Return deltas [B, R, 7] for the pooled features of the slots [B, R]."""
        hidden = self.fc2(self.fc1(pooled.permute(0, 2, 3, 1).flatten(1)).relu()).relu()
        return self.predictor(hidden).reshape(*valid.shape, -1)

    def losses(self, levels: list[Tensor], rois: SampledRois, batch: Batch) -> Tensors:
        if "rotated_boxes" not in batch.columns:
            raise ValueError("model.rotated is true, but the batch has no column rotated_boxes")
        slots = positive_slots(rois, self.config)
        boxes, positive = rois.boxes[:, :slots], rois.positive[:, :slots]
        truth = take(batch.columns["rotated_boxes"], rois.gt_index[:, :slots]).to(boxes.dtype)
        errors = self._moments(levels, boxes, positive).errors(truth).where(positive, 0)
        return weighted({"loss_rotated": errors.sum() / positive.sum().clamp(min=1)}, self.config)

    def predict(self, levels: list[Tensor], detections: PaddedDetections) -> Tensors:
        """Return `rotated_boxes` [B, D, 5]."""
        return {"rotated_boxes": self._moments(levels, detections.boxes, detections.valid).rectangles()}

    def candidates(self, levels: list[Tensor], scores: Tensor, boxes: Tensor, sizes: Tensor) -> Tensor:
        """Return for NMS each proposal's rotated box [B, R, 5], from the best of its boxes [B, K, R, 4]."""
        best_scores, classes = scores.max(1)
        best = take(boxes.transpose(1, 2), classes[..., None]).transpose(1, 2)
        return self._moments(levels, clip(best, sizes)[:, 0], best_scores >= 0).rectangles()

    def rescale(self, columns: Tensors, factors: Tensor) -> Tensors:
        return {"rotated_boxes": _scaled(columns["rotated_boxes"], factors)}

    def comparable(self, levels: list[Tensor], detections: PaddedDetections) -> Tensors:
        """The corners' sums of powers, in the upright box. They are the same whichever corner is the first."""
        boxes, corners = detections.boxes[:, :, None], rotated_corners(detections.columns["rotated_boxes"], torch)
        x, y = ((corners - boxes[..., :2]) / sizes_of(boxes).clamp(min=1)).unbind(-1)
        return {"corners of the rotated boxes": torch.stack([x, y, x * x, x * y, y * y, x**3 * y], -1).sum(2)}

    def add_targets(self, batch: Batch, images: Sequence[Tensor], targets: Targets, config: ModelConfig) -> Batch:
        columns = []
        for i, (image, target) in enumerate(zip(images, targets)):
            name, shape = f"targets[{i}]['rotated_boxes']", [target["labels"].numel(), 5]
            boxes = target.get("rotated_boxes") if shape[0] else torch.zeros(0, 5)
            if not isinstance(boxes, Tensor) or list(boxes.shape) != shape:
                found = list(boxes.shape) if isinstance(boxes, Tensor) else type(boxes).__name__
                raise ValueError(f"model.rotated is true, so {name} must be a tensor of shape {shape}, not {found}")
            require(boxes.isfinite().all(1) & (boxes[:, 2:4] >= 0).all(1), f"{name} must be finite, with sides from 0")
            height, width = resized_size(image.shape[1], image.shape[2], config.min_size, config.max_size)
            boxes = boxes.to(batch.gt_boxes, non_blocking=True)
            factors = (boxes.new_full((1,), factor) for factor in (width / image.shape[2], height / image.shape[1]))
            columns.append({"rotated_boxes": _scaled(boxes[None], torch.cat(list(factors))[None])[0]})
        return batch.with_columns(columns)

    def example_targets(self, batch: Batch) -> Tensors:
        boxes, sizes = batch.gt_boxes, sizes_of(batch.gt_boxes)
        return {"rotated_boxes": torch.cat([boxes[..., :2] + sizes / 2, sizes, 0 * boxes[..., :1]], -1)}

    def _moments(self, levels: list[Tensor], boxes: Tensor, valid: Tensor) -> Moments:
        return Moments.of(self(self.pooler(levels, boxes, valid), valid), boxes)


def _scaled(boxes: Tensor, factors: Tensor) -> Tensor:
    """Scale rotated boxes [B, N, 5] by factors [B, 2] on x and y."""
    return mapped_boxes(boxes, (factors[:, :1], 0, 0), (0, factors[:, 1:], 0), torch)
