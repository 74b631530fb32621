"""The `data.*` and `augment.*` keys."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from detector.config.keys import Count, Fraction, means
from detector.errors import UserError

Factors = tuple[Annotated[float, Meta(ge=0.01, le=8)], ...]


@dataclass(frozen=True)
class DataConfig:
    train: Annotated[str | None, means("an annotation file or an export's folder")] = None
    val: Annotated[str | None, means("the same; null: the export's own split, or else a tenth of train")] = None
    images: Annotated[str | None, means("the image folder, where it is not found beside the annotations")] = None
    val_images: Annotated[str | None, means("val's image folder, where it differs")] = None
    root: Annotated[str | None, means("relative paths above start here")] = None
    generate: Annotated[Literal["shapes"] | None, means("with no data.train, draw a toy set")] = None
    encoding: Annotated[str | None, means("of text files that are neither Unicode nor Windows-1252, like gbk")] = None
    exif: Annotated[Literal["auto", "apply", "ignore"], means("whether to turn images by their EXIF tag")] = "auto"
    skip_unreadable: Annotated[bool, means("leave out missing or damaged images instead of stopping")] = False
    workers: Annotated[int, Meta(ge=0), means("loader processes per rank")] = 2
    val_batch_size: Annotated[Count, means("changes speed and memory, not the score")] = 4

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UserError(
                f"data.encoding: {self.encoding!r} is no encoding. Use a name like gbk or cp1251."
            ) from None


@dataclass(frozen=True)
class AugmentConfig:
    flip: Annotated[Fraction, means("the chance of a horizontal flip")] = 0.5
    scales: Annotated[Factors, means("factors on model.min_size; each image draws one")] = (0.8, 0.85, 0.9, 0.95, 1.0)
    color: Annotated[Fraction, means("jitter of brightness, contrast, saturation and hue; 0.4 is strong")] = 0.0
    jitter: Annotated[Factors | None, means("like [0.1,2.0]: zoom by such a factor, then crop")] = None

    def __post_init__(self) -> None:
        if not self.scales:
            raise UserError("augment.scales must hold at least one factor; [1.0] turns it off.")
        if self.jitter is not None and (len(self.jitter) != 2 or self.jitter[0] > self.jitter[1]):
            raise UserError(f"augment.jitter must be [lowest,highest], not {list(self.jitter)}.")
