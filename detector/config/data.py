"""The `data.*` and `augment.*` keys."""

from dataclasses import dataclass
from typing import Literal

from detector.config.keys import require_range
from detector.errors import UserError


@dataclass(frozen=True)
class DataConfig:
    train: str | None = None  # an annotation file or an export's folder
    val: str | None = None  # null: the export's own split, or else a seeded tenth of train
    images: str | None = None  # the image folder, where it is not found beside the annotations
    val_images: str | None = None  # val's image folder, where it differs
    root: str | None = None  # relative paths above start here
    generate: Literal["shapes"] | None = None  # with no data.train, draw a toy set into the run's folder
    exif: Literal["auto", "apply", "ignore"] = "auto"  # whether to turn images by their EXIF tag
    skip_unreadable: bool = False  # leave out missing or damaged images instead of stopping
    workers: int = 2  # loader processes per rank
    val_batch_size: int = 4  # changes speed and memory, not the score

    def __post_init__(self) -> None:
        require_range(self, "data.", "workers", 0)
        require_range(self, "data.", "val_batch_size", 1)


@dataclass(frozen=True)
class AugmentConfig:
    flip: float = 0.5  # the chance of a horizontal flip
    scales: tuple[float, ...] = (0.8, 0.85, 0.9, 0.95, 1.0)  # each image draws one, as a factor on model.min_size
    color: float = 0.0  # the strength of brightness, contrast, saturation and hue jitter; 0.4 is strong
    jitter: tuple[float, ...] | None = None  # large-scale jitter, like [0.1,2.0]: zoom by such a factor, then crop

    def __post_init__(self) -> None:
        require_range(self, "augment.", "flip color", 0, 1)
        require_range(self, "augment.", "scales jitter", 0.01, 8)
        if not self.scales:
            raise UserError("augment.scales must hold at least one factor; [1.0] turns it off.")
        if self.jitter is not None and (len(self.jitter) != 2 or self.jitter[0] > self.jitter[1]):
            raise UserError(f"augment.jitter must be [lowest,highest], not {list(self.jitter)}.")
