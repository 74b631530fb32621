"""Reading the sources that the `data.*` keys name as one split, and telling which files are left unused."""

import os
import shlex
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from detector.config.data import DataConfig
from detector.datasets.annotations import ONLY_BOXES, Annotations, Wanted
from detector.datasets.classes import (
    choose_classes,
    unlabelled_classes,
    with_renamed_gaps,
)
from detector.datasets.discover.formats import READERS
from detector.datasets.discover.layouts import find_sources, image_folders, sibling_splits
from detector.datasets.locate import files_in, stem_of
from detector.datasets.merging import have_copies_in, merge
from detector.datasets.objects import Objects
from detector.datasets.problems import Problems, some
from detector.datasets.readers.rectangles import with_rotated_boxes
from detector.datasets.readers.sniff import LABEL_SUFFIXES, format_of
from detector.datasets.readers.source import Parsed, Reading, Source
from detector.datasets.readers.yolo import lacks_images
from detector.datasets.verify import ImageCheck, verify
from detector.errors import UserError
from detector.portable.images import IMAGE_SUFFIXES

_WITH_CLASS_LIST = ("COCO", "YOLO", "CVAT")


@dataclass
class SplitReader:
    """Reads splits, and keeps track of the files that they use."""

    config: DataConfig
    check: ImageCheck
    wanted: Wanted
    folders: set[Path] = field(default_factory=set)  # everything in these is to be used or reported
    files_read: set[Path] = field(default_factory=set)
    image_stems: set[str] = field(default_factory=set)
    names: list[str] = field(default_factory=list)  # of the classes, as written

    def read(self, sources: Sequence[Source], split: str) -> tuple[Annotations, list[str]]:
        """Read the sources as one split, and return it with its notes."""
        problems = Problems()
        shared = self._shared_folders(sources)
        sets = [self._read_one(source, split, shared, problems) for source in sources]
        self.image_stems.update(stem_of(os.fsdecode(path)) for part in sets for path in part.paths)
        self.names += [name for part in sets for name in part.classes]
        sets, notes = self._with_gaps(sources, sets)
        annotations = merge(sets, problems, by_content=self.config.holdout == "groups")
        chosen = choose_classes(annotations, self.config, problems)
        annotations = replace(chosen, gaps=tuple(gap.intersection(chosen.classes) for gap in annotations.gaps))
        return annotations, problems.lines(split) + [f"{split}: {note}" for note in notes]

    def describe_test(self, source: Source, train: Annotations, val: Annotations) -> list[str]:
        """Return a note on an unused test split. It is read only to be counted, so its faults stop nothing."""
        config = replace(self.config, val_images=None, skip_unreadable=False)
        content = ""
        with suppress(UserError):
            test, _ = replace(self, config=config, check="probed", wanted=ONLY_BOXES).read([source], "test")
            if not test.labelled or (config.val and set(test.paths) == set(val.paths)):
                return []
            in_val, in_train = (have_copies_in(test, split) for split in (val, train))
            if in_val.all():
                return [f"test: the dataset's test split is no second test: all its {len(test):,} images are in val"]
            seen = [
                f"{copies.sum():,} in {name}" for name, copies in (("val", in_val), ("train", in_train)) if copies.any()
            ]
            flaw = f"; images with copies: {' and '.join(seen)}, which flatters its score" if seen else ""
            content = f" ({len(test):,} images, {len(test.boxes):,} boxes{flaw})"
        key = shlex.quote(f"data.val={source.path}")
        return [f"test: the dataset's test split{content} is not used. To score it: {key}"]

    def notes_on_unused(self) -> list[str]:
        """Return notes on the label files and images in `folders` that no split uses."""
        roots = [folder for folder in self.folders if not self.folders.intersection(folder.parents)]
        try:
            files = [file for root in sorted(roots) for file in files_in(root, LABEL_SUFFIXES + IMAGE_SUFFIXES, True)]
        except UserError as error:  # of a folder that no split needs
            return [f"unused: not looked for, since {error}"]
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

    def _with_gaps(self, sources: Sequence[Source], sets: list[Annotations]) -> tuple[list[Annotations], list[str]]:
        """Mark in each set the others' classes that its own class list lacks, by their new names, and return notes.

        Where a format has no list, it is the classes that occur under the path that the user named. A set without
        boxes whose list says nothing of the others' classes is background for all.
        """
        named = [*_paths(self.config, "train"), *_paths(self.config, "val")]
        homes = [
            source.path
            if source.format in _WITH_CLASS_LIST or source.path in named
            else next((path for path in named if path in source.path.parents), source.path)
            for source in sources
        ]
        lists: dict[Path, set[str]] = {home: set() for home in homes}
        for home, part in zip(homes, sets):
            lists[home].update(part.classes)
        boxed = {home for home, part in zip(homes, sets) if part.labelled}
        known = {name for home in boxed for name in lists[home]}
        lists = {home: names for home, names in lists.items() if names & known}
        gaps = dict(zip(lists, unlabelled_classes([*lists.values()], self.config)))
        note = "classes that {} does not label, so its images count neither for nor against them: {}"
        notes = [note.format(home, some(sorted(gap))) for home, gap in gaps.items() if gap]
        return [
            with_renamed_gaps(part, self.config).with_unlabelled(gaps.get(home, ())) for home, part in zip(homes, sets)
        ], notes

    def _shared_folders(self, sources: Sequence[Source]) -> set[Path] | None:
        """Return the image folders that are likely for several of the merged sets, or None if there is one set."""
        paths = [source.path for source in sources] if len(sources) > 1 else _paths(self.config, "train")
        counts = Counter(folder for path in paths for folder in image_folders(path))
        return {folder for folder, count in counts.items() if count > 1} if len(paths) > 1 else None

    def _read_one(self, source: Source, split: str, shared: set[Path] | None, problems: Problems) -> Annotations:
        posed = source.path.parent / source.path.name.replace("instances_", "person_keypoints_", 1)
        if self.wanted.keypoints and posed != source.path and posed.is_file():  # as COCO and CVAT name the two
            problems.add("files of keypoints, read in place of the instances beside them", posed)
            source = source._replace(path=posed)
        key, named, likely = "data.images", named_folder(self.config, "images"), image_folders(source.path)
        # Of merged sets, one that has its images by itself keeps them, whatever names the key's folder holds.
        own, hints = [] if shared is None else [folder for folder in likely if folder not in shared], []
        if split != "train":
            hints = [*sibling_splits(named, split), named] if named else []
            key, named = "data.val_images (or data.images)", named_folder(self.config, "val_images")
        is_one_of_several = shared is not None and (split == "train" or len(_paths(self.config, "val")) != 1)
        if named and is_one_of_several and not (source.format == "YOLO" and lacks_images(source, self.config.encoding)):
            hints, named = [named, *hints], None
        likely = list(dict.fromkeys([*own, *hints, *likely])) if hints else likely
        self.files_read.add(source.path)
        if source.path.is_dir():
            self.folders.add(source.path)
        reading = Reading(self.config, key, named, likely, problems, self.files_read, self.folders)
        keeps_outlines = self.wanted.masks or self.wanted.rotated or self.check == "decoded"
        reading = replace(reading, keeps_outlines=keeps_outlines, **self.wanted._asdict())
        return self._verified(READERS[source.format](source, reading), reading)

    def _verified(self, parsed: Parsed, reading: Reading) -> Annotations:
        """Verify a set, and give it the columns that are wanted, whatever its format has."""
        found = verify(parsed, reading, self.check)
        if self.wanted.keypoints:
            found = _with_keypoints_in_pixels(found, parsed.normalised, reading.problems)
        if self.wanted.rotated:
            found = with_rotated_boxes(found)
        if not self.wanted.masks and self.check != "decoded":
            found = replace(found, objects=Objects({n: c for n, c in found.objects.items() if n != "segmentations"}))
        return found


def _with_keypoints_in_pixels(found: Annotations, normalised: bool, problems: Problems) -> Annotations:
    found, images = found.with_skeleton(found.skeleton), found.box_images()
    points, sides = found.objects["keypoints"], found.sizes[images, None, ::-1]
    if normalised:
        points[..., :2] *= sides
    outside = ((points[..., :2] < -1) | ((points[..., :2] > sides + 1) & (sides > 0))).any((1, 2))
    problems.add_where("objects with keypoints outside the image", outside, lambda row: found.path(images[row]).name)
    return found


def named_sources(config: DataConfig, split: str) -> tuple[list[Path], list[Source]]:
    """Return the paths that the split's key names, and the annotations found there."""
    if not (paths := _paths(config, split)):
        other = (
            "experiment=demo trains on a generated set." if split == "train" else "Or set data.train, as in training."
        )
        raise UserError(f"No data: set data.{split} to an annotation file or a dataset folder.\n{other}")
    return paths, list(dict.fromkeys(source for path in paths for source in find_sources(path, split, config)))


def _paths(config: DataConfig, split: str) -> list[Path]:
    value = getattr(config, split) or ()
    return [_resolve(config, item) for item in ([value] if isinstance(value, str) else value)]


def named_folder(config: DataConfig, key: str) -> Path | None:
    """Return the folder that a key names, if it is set."""
    value = getattr(config, key)
    if value and not _resolve(config, value).is_dir():
        raise UserError(f"data.{key}: {_resolve(config, value)} is not a folder.\nName the folder of the images.")
    return _resolve(config, value) if value else None


def _resolve(config: DataConfig, value: str) -> Path:
    return Path(*map(os.path.expanduser, (config.root or "", value))).absolute()
