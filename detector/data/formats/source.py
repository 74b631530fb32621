"""What a reader is given."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from detector.config.data import DataConfig
from detector.data.problems import Problems

ImageCheck = Literal["unused", "probed", "decoded"]  # how closely the image files are checked


class Source(NamedTuple):
    """Where one split's annotations are."""

    format: str
    path: Path
    subset: str = ""  # the split to take, should the file hold several
    settings: Path | None = None  # for a folder of YOLO images, the file that names its classes


@dataclass(frozen=True)
class Reading:
    """How a source is read, and what was found amiss."""

    config: DataConfig
    images: ImageCheck = "unused"
    images_key: str = "data.images"  # for messages
    named_folder: Path | None = None  # that key's value
    likely_folders: Sequence[Path] = ()  # where the images are looked for without it
    problems: Problems = field(default_factory=Problems)
    files_read: set[Path] = field(default_factory=set)
    folders_read: set[Path] = field(default_factory=set)  # those whose every label should have been read

    @property
    def image_folders(self) -> Sequence[Path]:
        return [self.named_folder] if self.named_folder else self.likely_folders
