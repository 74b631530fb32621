"""The `data.*` and `augment.*` keys."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from detector.config.keys import Count, Fraction, means
from detector.errors import UserError

Name = str | int  # YAML reads a class called 7 as a number
Paths = str | tuple[str, ...] | None
Shade = Annotated[int, Meta(ge=0, le=65535)]
Factors = tuple[Annotated[float, Meta(ge=0.01, le=8)], ...]

_GROWTH_START, _GROWTH_END = 0.4, 0.8  # the shares of a run between which images grow from `augment.start_scale`
_MOSAIC_END = 0.9  # a run ends on whole images, like those that it will be given


@dataclass(frozen=True)
class DataConfig:
    train: Annotated[Paths, means("an annotation file or a dataset folder, or [A,B]")] = None
    val: Annotated[Paths, means("a file, a folder or [A,B]; null: the dataset's val split, or a tenth of train")] = None
    images: Annotated[str | None, means("the image folder, where it is not found beside the annotations")] = None
    val_images: Annotated[str | None, means("val's image folder, where it differs")] = None
    root: Annotated[str | None, means("relative paths above start here")] = None
    generate: Annotated[Literal["shapes"] | None, means("with no data.train, draw a toy set")] = None
    rename: Annotated[dict[Name, Name] | None, means("like {old: new}; classes given one name are merged")] = None
    classes: Annotated[tuple[Name, ...] | None, means("the classes to keep, after renaming; null: all")] = None
    class_attribute: Annotated[str | None, means("which attribute of VIA or Label Studio is the class, or none")] = None
    crowds: Annotated[
        Literal["auto", "ignore", "objects"], means("iscrowd=1; auto: ignored, unless they are plainly single objects")
    ] = "auto"
    mask_values: Annotated[
        Literal["auto", "objects", "classes"],
        means("what a label image's values are; auto: classes if they are listed"),
    ] = "auto"
    mask_background: Annotated[
        int | tuple[Shade, Shade, Shade] | None, means("its value in label images, or [R,G,B]; null: by their borders")
    ] = None
    holdout: Annotated[
        Literal["groups", "name", "seed"], means("groups: copies and a clip's frames stay on one side of the split")
    ] = "groups"
    encoding: Annotated[str | None, means("of the label files, like cp1252 or gbk; null: UTF-8")] = None
    exif: Annotated[Literal["auto", "apply", "ignore"], means("whether to turn images by their EXIF tag")] = "auto"
    skip_unreadable: Annotated[bool, means("leave out missing or damaged images instead of stopping")] = False
    workers: Annotated[Annotated[int, Meta(ge=0)] | None, means("loader processes per rank; null: by the cores")] = None
    val_batch_size: Annotated[Count, means("changes speed and memory, not the score")] = 4

    def __post_init__(self) -> None:
        if not all(str(name).strip() for pair in (self.rename or {}).items() for name in pair):
            raise UserError("data.rename needs a name on both sides, as in {old: new}. data.classes drops classes.")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UserError(
                f"data.encoding: {self.encoding!r} is no encoding. Use a name like gbk or cp1251."
            ) from None


@dataclass(frozen=True)
class AugmentConfig:
    flip: Annotated[Fraction, means("the chance of a horizontal flip")] = 0.5
    vertical_flip: Annotated[Fraction, means("the chance of a vertical flip")] = 0.0
    rotate90: Annotated[Fraction, means("the chance of a quarter turn, left or right")] = 0.0
    rotate: Annotated[float, Meta(ge=0, le=180), means("the most degrees of a turn; for rotated boxes or masks")] = 0.0
    scales: Annotated[Factors, means("factors on model.min_size; each image draws one")] = (0.8, 0.85, 0.9, 0.95, 1.0)
    start_scale: Annotated[float, Meta(ge=0.1, le=1), means("progressive resizing: the images' initial scale")] = 1.0
    color: Annotated[Fraction, means("jitter of brightness, contrast, saturation and hue; 0.4 is strong")] = 0.0
    jitter: Annotated[Factors | None, means("like [0.1,2.0]: zoom by such a factor, then crop")] = None
    mosaic: Annotated[Fraction, means("the chance of a mosaic of four images; none in a run's last tenth")] = 0.0

    def __post_init__(self) -> None:
        if not self.scales:
            raise UserError("augment.scales must hold at least one factor; [1.0] turns it off.")
        if self.jitter is not None and (len(self.jitter) != 2 or self.jitter[0] > self.jitter[1]):
            raise UserError(f"augment.jitter must be [lowest,highest], not {list(self.jitter)}.")

    def scale_at(self, progress: float) -> float:
        """Return progressive resizing's scale at this point of a run. Rounding it limits the number of shapes."""
        grown = min(max((progress - _GROWTH_START) / (_GROWTH_END - _GROWTH_START), 0), 1)
        return round(self.start_scale + grown * (1 - self.start_scale), 1)

    def mosaic_at(self, progress: float) -> float:
        return self.mosaic if progress < _MOSAIC_END else 0.0
