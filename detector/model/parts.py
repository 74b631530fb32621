"""What the detector asks of its parts, ours or the user's own. Each is an nn.Module; see docs/extending.md."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard

from torch import Tensor

from detector.batch import Batch
from detector.config.model import ModelConfig
from detector.model.boxes import Proposals
from detector.model.postprocess import PaddedDetections

Tensors = dict[str, Tensor]
Targets = Sequence[Mapping[str, Tensor]]


class SampledRois(NamedTuple):
    """The boxes that the first box stage trained on. In each image the positives come first."""

    boxes: Tensor  # [B, S, 4]
    valid: Tensor  # [B, S]: which slots hold a box
    positive: Tensor  # [B, S]: which of them lie on an object
    gt_index: Tensor  # [B, S]: that object's slot in the batch, and 0 where not positive
    doubtful: Tensor | None = None  # [B, S]: which may lie on an unlabelled object, if the batch can have such


class Backbone(Protocol):
    """It gets images whose sides are multiples of its last stride, and of its `size_divisor` if it has one."""

    channels: Sequence[int]
    strides: Sequence[int]

    def __call__(self, images: Tensor) -> list[Tensor]:
        """Return the maps, finest first."""


class Neck(Protocol):
    def __call__(self, maps: list[Tensor]) -> list[Tensor]:
        """Return a level for each of the backbone's maps, and one more at twice the last stride."""


class FirstStage(Protocol):
    def __call__(self, levels: list[Tensor]) -> Any:
        """Return the predictions, in any form that `propose` takes."""

    def propose(
        self, levels: list[Tensor], predictions: Any, batch: Batch, config: ModelConfig, training: bool
    ) -> tuple[Proposals, Any]:
        """Return the proposals, and the `outputs` for `losses`. `config` has the detector's current limits."""

    def losses(self, levels: list[Tensor], outputs: Any, batch: Batch, rois: SampledRois | None) -> Tensors:
        """Return the losses. `rois` come only with unlabelled classes, and tell what is background there."""


class SecondStage(Protocol):
    def losses(self, levels: list[Tensor], proposals: Proposals, batch: Batch) -> tuple[Tensors, SampledRois]:
        """Return the losses, and the boxes for the heads to train on."""

    def classify(self, levels: list[Tensor], proposals: Proposals, image_sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Return scores [B, K, R], -1 in empty slots, and boxes [B, K, R, 4]."""


class Head(Protocol):
    """Learns something more of each object."""

    def losses(self, levels: list[Tensor], rois: SampledRois, batch: Batch) -> Tensors: ...

    def predict(self, levels: list[Tensor], detections: PaddedDetections) -> Tensors:
        """Return columns [B, D, ...]. The detections are in the resized images' pixels."""


class HeadOptions(Protocol):
    """A head may have any of these too. They are for what it reads from targets, and what moves with the image."""

    def add_targets(self, batch: Batch, images: Sequence[Tensor], targets: Targets, config: ModelConfig) -> Batch:
        """Add the columns that `losses` needs, from what `model(images, targets)` was given."""

    def example_targets(self, batch: Batch) -> Tensors:
        """Make those columns up, so that a step can be timed without data."""

    def rescale(self, columns: Tensors, factors: Tensor) -> Tensors:
        """Return its columns in the original images, whose x and y are `factors` [B, 2] times as large."""

    def paste(self, result: Tensors, size: Sequence[int]) -> Tensors:
        """Return its columns of one image's result as maps of that height and width."""

    def comparable(self, levels: list[Tensor], detections: PaddedDetections) -> Tensors:
        """Turn its columns into numbers [B, D, ...] that rounding changes little, by which an export is checked."""


def is_head(module: object) -> TypeGuard[Head]:
    """Tell a `Head` from a module that only adds losses, by its `forward`. By attribute, which wrappers pass on."""
    return callable(getattr(module, "losses", None)) and callable(getattr(module, "predict", None))
