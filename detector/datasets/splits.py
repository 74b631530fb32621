"""From the `data.*` keys to splits that are ready to use, with a note for everything that is not."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from detector.config.data import DataConfig
from detector.datasets.annotations import Annotations
from detector.datasets.classes import choose_classes, match_classes, merge
from detector.datasets.discover.formats import READERS
from detector.datasets.discover.layouts import find_own_split, find_sources, image_folders, sibling_splits
from detector.datasets.holdout import hold_out
from detector.datasets.locate import files_in
from detector.datasets.parsing import naming_unreadable_paths
from detector.datasets.problems import Problems, some
from detector.datasets.readers.entries import stem_of
from detector.datasets.readers.sniff import LABEL_SUFFIXES, format_of
from detector.datasets.readers.source import Reading, Source
from detector.datasets.verify import ImageCheck, verify
from detector.errors import UserError
from detector.portable.images import IMAGE_SUFFIXES


@dataclass(frozen=True)
class Splits:
    train: Annotations
    val: Annotations
    problems: list[str]


@naming_unreadable_paths()
def load_splits(config: DataConfig, seed: int, decode: bool = False, masks: bool = False) -> Splits:
    """Read and check both splits. `decode` reads every pixel, and not only each image's header and end.

    `masks` is for a model with masks. With either, the objects keep their outlines.
    """
    paths, sources = _sources(config, "train")
    val_sources = _sources(config, "val")[1] if config.val else _bundled_split(sources, "val", config)
    if config.val == config.train:
        config = replace(config, val_images=config.val_images or config.images)
    folders = {path for path in paths if path.is_dir()}
    reader = _SplitReader(config, "decoded" if decode else "probed", masks, folders)
    train, problems = reader.read(sources, "train")
    if not train.all_targets()[2].any():
        fix = "Check that the labels belong to these images, and are laid out as docs/data.md shows."
        raise UserError(
            "\n".join(
                [f"data.train: {train.source} has no boxes to train on.", *problems, *reader.notes_on_unused(), fix]
            )
        )
    if masks and not train.target_has_mask().any():
        fix = "Name a set with polygons or masks, as docs/data.md lists them, or set model.masks=false."
        raise UserError("\n".join([f"data.train: {train.source} has no masks to train on.", *problems, fix]))

    train_paths = {source.path for source in sources}
    if val_sources:
        val, val_problems = reader.read(val_sources, "val")
        if not val.labelled:
            raise UserError(f"data.val: {val.source} has no boxes to score against.\nName a labelled split.")
        problems += val_problems
        own = [source.path for source in val_sources if source.path not in train_paths]
        if own and not config.val:
            problems.append(f"val: data.val is not set, so the dataset's own split is used: {some(own)}")
        if shared := len(set(map(os.path.normpath, train.paths)) & set(map(os.path.normpath, val.paths))):
            problems.append(f"val: images that are in train too, which flatters the score: {shared:,}")
        val = match_classes(val, train.classes, problems)
    else:
        train, val, note = hold_out(train, config.holdout, seed)
        problems.append(note)
    tests = [test for test in _test_splits(sources, config) if test.path not in (used.path for used in val_sources)]
    problems += [note for test in tests for note in reader.describe_test(test, val)]
    return Splits(train, val, problems + reader.notes_on_unused())


@naming_unreadable_paths()
def load_val(
    config: DataConfig, classes: Sequence[str] | None, seed: int = 0, masks: bool = False
) -> tuple[Annotations, list[str]]:
    """Read `data.val`, or else the val split of `data.train`, for a model with these classes.

    None means that a results file is scored, which needs no images.
    """
    if config.val or not config.train:
        config = replace(config, val_images=config.val_images or config.images)
        sources = _sources(config, "val")[1]
    else:
        train_sources = _sources(config, "train")[1]
        sources = _bundled_split(train_sources, "val", config)
    if sources:
        reader = _SplitReader(config, "unused" if classes is None and len(sources) == 1 else "probed", masks)
        val, problems = reader.read(sources, "val")
        problems += reader.notes_on_unused()
    else:
        train, problems = _SplitReader(config, "probed", masks).read(train_sources, "train")
        _, val, note = hold_out(train, config.holdout, seed)
        problems.append(note)
    return val if classes is None else match_classes(val, classes, problems), problems


@dataclass
class _SplitReader:
    """Reads splits, and keeps track of the files that they use."""

    config: DataConfig
    check: ImageCheck
    masks: bool
    folders: set[Path] = field(default_factory=set)  # everything in these is to be used or reported
    files_read: set[Path] = field(default_factory=set)
    image_stems: set[str] = field(default_factory=set)

    def read(self, sources: Sequence[Source], split: str) -> tuple[Annotations, list[str]]:
        """Read the sources as one split, and return it with its notes."""
        problems = Problems()
        annotations = merge([self._read_one(source, split, problems) for source in sources], problems)
        self.image_stems.update(stem_of(os.fsdecode(path)) for path in annotations.paths)
        return choose_classes(annotations, self.config, problems, strict=split == "train"), problems.lines(split)

    def describe_test(self, source: Source, val: Annotations) -> list[str]:
        """Return a note on an unused test split. It is read only to be counted, so its faults stop nothing."""
        config = replace(self.config, val_images=None, skip_unreadable=False)
        content = ""
        with suppress(UserError):
            test, _ = replace(self, config=config, check="probed", masks=False).read([source], "test")
            if not test.labelled or set(test.paths) == set(val.paths):
                return []
            content = f" ({len(test):,} images, {len(test.boxes):,} boxes)"
        key = shlex.quote(f"data.val={source.path}")
        return [f"test: the dataset's test split{content} is not used. To score it: {key}"]

    def notes_on_unused(self) -> list[str]:
        """Return notes on the label files and images in `folders` that no split uses."""
        roots = [folder for folder in self.folders if not self.folders.intersection(folder.parents)]
        files = [
            file for root in sorted(roots) for file in files_in(root, LABEL_SUFFIXES + IMAGE_SUFFIXES, recursive=True)
        ]
        read, labelled, problems = set(map(os.path.normpath, self.files_read)), set(self.image_stems), Problems()
        for file in files:
            is_unread = file.name.lower().endswith(LABEL_SUFFIXES) and os.path.normpath(file) not in read
            if is_unread and os.access(file, os.R_OK) and (format := format_of(file)):
                remedy = "data.train=[A,B] reads several sets" if format in READERS else "this format is not read"
                problems.add(f"{format} files outside the splits in use, left out ({remedy})", file)
                labelled.add(file.stem)
        for file in files if self.check != "unused" else []:
            is_image = file.name.lower().endswith(IMAGE_SUFFIXES) and file not in self.files_read
            if is_image and stem_of(file.name) not in labelled:
                problems.add("images that the splits in use have no label file or entry for, left out", file)
        return problems.lines("unused")

    def _read_one(self, source: Source, split: str, problems: Problems) -> Annotations:
        key, named, likely = "data.images", _folder(self.config, "images"), image_folders(source.path)
        if split != "train":
            likely = [*sibling_splits(named, split), named, *likely] if named else likely
            key, named = "data.val_images (or data.images)", _folder(self.config, "val_images")
        self.files_read.add(source.path)
        if source.path.is_dir():
            self.folders.add(source.path)
        keeps_outlines = self.masks or self.check == "decoded"
        reading = Reading(
            self.config, key, named, likely, problems, self.files_read, self.folders, self.masks, keeps_outlines
        )
        return verify(READERS[source.format](source, reading), reading, self.check)


def _sources(config: DataConfig, split: str) -> tuple[list[Path], list[Source]]:
    """Return the paths that the split's key names, and the annotations found there."""
    value = getattr(config, split)
    if not value:
        other = (
            "experiment=demo trains on a generated set." if split == "train" else "Or set data.train, as in training."
        )
        raise UserError(f"No data: set data.{split} to an annotation file or a dataset folder.\n{other}")
    paths = [_resolve(config, item) for item in ([value] if isinstance(value, str) else value)]
    return paths, list(dict.fromkeys(source for path in paths for source in find_sources(path, split, config)))


def _bundled_split(sources: Sequence[Source], split: str, config: DataConfig) -> list[Source]:
    """Find the val or test splits that came with the training sources."""
    return list(dict.fromkeys(own for source in sources for own in find_own_split(source, split, config)))


def _test_splits(sources: Sequence[Source], config: DataConfig) -> list[Source]:
    with suppress(UserError):  # its files are then reported as unused
        return _bundled_split(sources, "test", config)
    return []


def _folder(config: DataConfig, key: str) -> Path | None:
    """Return the folder that a key names, if it is set."""
    value = getattr(config, key)
    if value and not _resolve(config, value).is_dir():
        raise UserError(f"data.{key}: {_resolve(config, value)} is not a folder.\nName the folder of the images.")
    return _resolve(config, value) if value else None


def _resolve(config: DataConfig, value: str) -> Path:
    return Path(*map(os.path.expanduser, (config.root or "", value))).absolute()
