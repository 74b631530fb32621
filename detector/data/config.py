"""The `data.*` keys."""

from dataclasses import dataclass
from typing import Literal

from detector.schema import require_range


@dataclass(frozen=True)
class DataConfig:
    train: str | None = None  # an annotation file or an export's folder
    val: str | None = None  # null: the export's own split, or else a seeded tenth of train
    images: str | None = None  # the image folder, where it is not found beside the annotations
    val_images: str | None = None
    root: str | None = None  # relative paths above start here
    generate: Literal["shapes"] | None = None  # draw a toy set instead of reading one
    exif: Literal["auto", "apply", "ignore"] = "auto"
    skip_unreadable: bool = False  # leave out missing or damaged images instead of stopping
    workers: int = 2

    def __post_init__(self) -> None:
        require_range(self, "data.", "workers", 0)
