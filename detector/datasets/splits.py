"""From the `data.*` keys to splits that are ready to use, with a note for everything that is not."""

import os
import shlex
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from detector.config.data import DataConfig
from detector.datasets.annotations import Annotations
from detector.datasets.classes import (
    choose_classes,
    match_classes,
    unknown_names,
    unlabelled_classes,
    unscored_labels,
    with_kept_classes,
)
from detector.datasets.discover.formats import READERS
from detector.datasets.discover.layouts import find_own_split, find_sources, image_folders, sibling_splits
from detector.datasets.holdout import for_unscored_classes, hold_out
from detector.datasets.locate import files_in, stem_of
from detector.datasets.merging import extended, have_copies_in, merge
from detector.datasets.parsing import naming_unreadable_paths
from detector.datasets.problems import Problems, some
from detector.datasets.readers.sniff import LABEL_SUFFIXES, format_of
from detector.datasets.readers.source import Reading, Source
from detector.datasets.readers.yolo import lacks_images
from detector.datasets.verify import ImageCheck, verify
from detector.errors import UserError
from detector.portable.images import IMAGE_SUFFIXES

_WITH_CLASS_LIST = ("COCO", "YOLO")
_FLATTERED = "val: images that are in train too, which flatters the score"


@dataclass(frozen=True)
class Splits:
    train: Annotations
    val: Annotations
    problems: list[str]


@naming_unreadable_paths()
def load_splits(
    config: DataConfig, seed: int, decode: bool = False, masks: bool = False, starting_classes: Sequence[str] = ()
) -> Splits:
    """Read and check both splits. `decode` reads every pixel, and not only each image's header and end.

    `masks` is for a model with masks. With either, the objects keep their outlines.
    `starting_classes` are those of the weights that a run starts from, which data.classes may name too.
    """
    paths, sources = _sources(config, "train")
    val_sources = _sources(config, "val")[1] if config.val else _bundled_split(sources, "val", config)
    if config.val == config.train:
        config = replace(config, val_images=config.val_images or config.images)
    folders = {path for path in paths if path.is_dir()}
    reader = _SplitReader(config, "decoded" if decode else "probed", masks, folders)
    train, problems = reader.read(sources, "train")
    if val_sources and unknown_names(config, train.source, reader.names, starting_classes):
        reader.read(val_sources, "val")  # for its names
    if error := unknown_names(config, train.source, reader.names, starting_classes):
        raise UserError(error)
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

    train, val = _with_val(train, sources, val_sources, reader, seed, problems)
    if not val.labelled:
        raise UserError(f"data.val: {val.source} has no boxes to score against.\nName a labelled split.")
    train = with_kept_classes(train, config, starting_classes, problems)
    val = match_classes(val, train.classes, problems)
    if unscored := [train.classes[label - 1] for label in unscored_labels(train, val)]:
        problems.append(f"val: classes with no boxes in val, which are not scored: {some(unscored)}")
    tests = [test for test in _test_splits(sources, config) if test.path not in (used.path for used in val_sources)]
    problems += [note for test in tests for note in reader.describe_test(test, val)]
    return Splits(train, val, problems + reader.notes_on_unused())


@naming_unreadable_paths()
def load_val(
    config: DataConfig,
    classes: Sequence[str] | None,
    seed: int = 0,
    masks: bool = False,
    trained_on: DataConfig | None = None,
) -> tuple[Annotations, list[str]]:
    """Read `data.val`, or else the val split of `data.train`, for a model with these classes.

    None means that a results file is scored, which needs no images. `trained_on` and `seed` are those of the model's
    run. Of a set that the run split itself, only the held-out part is returned, unless both keys name that set.
    """
    names_other_data = trained_on and config.train != trained_on.train and not (config.train and config.val)
    if trained_on and trained_on.train and names_other_data:
        val, problems = _unseen_by_run(config, trained_on, seed, masks)
    else:
        val, problems = _read_val(config, "unused" if classes is None else "probed", seed, masks)
    return val if classes is None else match_classes(val, classes, problems), problems


def _read_val(config: DataConfig, check: ImageCheck, seed: int, masks: bool) -> tuple[Annotations, list[str]]:
    if config.val or not config.train:
        config = replace(config, val_images=config.val_images or config.images)
        val_sources = _sources(config, "val")[1]
    else:
        sources = _sources(config, "train")[1]
        val_sources = _bundled_split(sources, "val", config)
        if not val_sources or (len(sources) > 1 and config.holdout == "groups"):  # then val depends on train
            reader = _SplitReader(config, "probed", masks)
            train, problems = reader.read(sources, "train")
            return _with_val(train, sources, val_sources, reader, seed, problems)[1], problems
    reader = _SplitReader(config, check if len(val_sources) == 1 else "probed", masks)
    val, problems = reader.read(val_sources, "val")
    return val, problems + reader.notes_on_unused()


def _with_val(
    train: Annotations,
    sources: Sequence[Source],
    val_sources: Sequence[Source],
    reader: "_SplitReader",
    seed: int,
    problems: list[str],
) -> tuple[Annotations, Annotations]:
    """Read val, or hold it out. Return it with the rest of train: what is in val is not trained on."""
    config = reader.config
    if not val_sources:
        train, val, note = hold_out(train, config.holdout, seed)
        problems.append(note)
        return (train, val) if val is train else _with_every_class(train, val, config, problems)
    val, val_problems = reader.read(val_sources, "val")
    copies = have_copies_in(train, val)
    rest, is_merged = train.select(~copies), len(sources) > 1 and not config.val
    separates = copies.any() and config.holdout == "groups"
    if separates and not rest.all_targets()[2].any():
        if is_merged:  # the sets' own val splits cover all of them
            return _with_val(merge([train, val], Problems(), by_content=True), sources, [], reader, seed, problems)
        if not have_copies_in(val, train).all():
            raise UserError(
                f"data.val: {val.source} holds every labelled image of train too, so none is left to train on.\n"
                "Name a val split of other images, or leave data.val out to hold out a tenth of train."
            )
        separates = False  # one set under two names

    problems += val_problems
    train_paths = {source.path for source in sources}
    if not config.val and (own := [source.path for source in val_sources if source.path not in train_paths]):
        problems.append(f"val: data.val is not set, so the dataset's own split is used: {some(own)}")
    if not separates or (config.val and _trains_on(val_sources, sources, config)):
        problems += [f"{_FLATTERED}: {copies.sum():,}"] if copies.any() else []
        return _with_every_class(train, val, config, problems) if is_merged and not copies.any() else (train, val)

    notes = Problems()
    notes.add_where("images that are in val too, by their content, left out", copies, train.path)
    completed = extended(val, train.select(copies))
    if (extra := len(completed.boxes) - len(val.boxes)) > 0:
        # A val split that the user or the set's authors chose stays as it is, so that scores can be compared.
        fate = "added to val" if is_merged else "not used, since val is scored as it is"
        notes.add(f"boxes that only those copies have, {fate}", train.source, extra)
        val = completed if is_merged else val
    problems += notes.lines("train")
    return _with_every_class(rest, val, config, problems) if is_merged else (rest, val)


def _with_every_class(
    train: Annotations, val: Annotations, config: DataConfig, problems: list[str]
) -> tuple[Annotations, Annotations]:
    """Move images to a val split of our own making, for the classes that it lacks."""
    if config.holdout != "groups" or not (held := for_unscored_classes(train, val)).any():
        return train, val
    moved = train.select(held)
    names = some([train.classes[label - 1] for label in unscored_labels(moved, val)])
    problems.append(f"val: it had no {names}, so training images with these are held out too: {len(moved):,}")
    return train.select(~held), extended(val, moved)


def _unseen_by_run(config: DataConfig, run: DataConfig, seed: int, masks: bool) -> tuple[Annotations, list[str]]:
    """Read val. If the run held out its own val split, leave out the images that it trained on, under any name."""
    try:
        sources = _sources(run, "train")[1]
        has_val = bool(run.val or _bundled_split(sources, "val", run))
        run_splits = (
            None if has_val else load_splits(run, seed, masks=masks, starting_classes=[*map(str, run.classes or ())])
        )
    except UserError as error:
        val, problems = _read_val(config, "probed", seed, masks)
        cause, fix = str(error).splitlines()[0], "If this is that set, name it as data.train to score the held-out part"
        note = f"val: the run's training set cannot be read, so its images would be scored too ({cause}) {fix}."
        return val, problems + [note] * bool(config.val and not run.val)

    try:
        val, problems = _read_val(config, "probed", seed, masks)
    except UserError:
        # The run's own set may have only train/, or images that only the run's keys find.
        named: list[Source] = []
        with suppress(UserError):
            named = _sources(replace(config, train=config.val), "train")[1]
        if has_val or not named or not _trains_on(named, sources, run):
            raise
        images = _folder(run, "images")
        reader = _SplitReader(replace(config, val_images=str(images) if images else None), "probed", masks)
        val, problems = reader.read(named, "val")
    if run_splits is None:
        is_train = config.val and _trains_on(_sources(config, "val")[1], sources, run)
        return val, problems + ["val: the run trained on this set, which flatters the score"] * bool(is_train)

    trained = have_copies_in(val, run_splits.train)
    if trained.any():  # under data.holdout=name or seed, a held-out image may have a copy in train
        held = set(map(os.path.realpath, run_splits.val.paths))
        trained[trained] = [os.path.realpath(path) not in held for path in val.paths[trained]]
    unseen = val.select(~trained)
    if trained.any() and unseen.labelled:
        counts = f"{trained.sum():,} of these {len(val):,} images, so only the {len(unseen):,} held out are scored"
        return unseen, [*problems, f"val: the run trained on {counts}. Name the set as data.train too to score all"]
    return val, problems + [f"{_FLATTERED}: {trained.sum():,}"] * bool(trained.any())


def _trains_on(named: Sequence[Source], train: Sequence[Source], config: DataConfig) -> bool:
    """Tell whether all of these are among the training sources, and not a val split within the same file."""
    whole = [one for one in train if all(own.path != one.path for own in find_own_split(one, "val", config))]
    return {source.path.resolve() for source in named} <= {source.path.resolve() for source in whole}


@dataclass
class _SplitReader:
    """Reads splits, and keeps track of the files that they use."""

    config: DataConfig
    check: ImageCheck
    masks: bool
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
        annotations = replace(choose_classes(annotations, self.config, problems), gaps=annotations.gaps)  # are renamed
        return annotations, problems.lines(split) + [f"{split}: {note}" for note in notes]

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
        """Mark in each set the others' classes that its own class list lacks, and return notes on them.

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
        return [part.with_unlabelled(gaps.get(home, ())) for home, part in zip(homes, sets)], notes

    def _shared_folders(self, sources: Sequence[Source]) -> set[Path] | None:
        """Return the image folders that are likely for several of the merged sets, or None if there is one set."""
        paths = [source.path for source in sources] if len(sources) > 1 else _paths(self.config, "train")
        counts = Counter(folder for path in paths for folder in image_folders(path))
        return {folder for folder, count in counts.items() if count > 1} if len(paths) > 1 else None

    def _read_one(self, source: Source, split: str, shared: set[Path] | None, problems: Problems) -> Annotations:
        key, named, likely = "data.images", _folder(self.config, "images"), image_folders(source.path)
        # Of merged sets, one that has its images by itself keeps them, whatever names the key's folder holds.
        own, hints = [] if shared is None else [folder for folder in likely if folder not in shared], []
        if split != "train":
            hints = [*sibling_splits(named, split), named] if named else []
            key, named = "data.val_images (or data.images)", _folder(self.config, "val_images")
        is_one_of_several = shared is not None and (split == "train" or len(_paths(self.config, "val")) != 1)
        if named and is_one_of_several and not (source.format == "YOLO" and lacks_images(source, self.config.encoding)):
            hints, named = [named, *hints], None
        likely = list(dict.fromkeys([*own, *hints, *likely])) if hints else likely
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
    if not (paths := _paths(config, split)):
        other = (
            "experiment=demo trains on a generated set." if split == "train" else "Or set data.train, as in training."
        )
        raise UserError(f"No data: set data.{split} to an annotation file or a dataset folder.\n{other}")
    return paths, list(dict.fromkeys(source for path in paths for source in find_sources(path, split, config)))


def _paths(config: DataConfig, split: str) -> list[Path]:
    value = getattr(config, split) or ()
    return [_resolve(config, item) for item in ([value] if isinstance(value, str) else value)]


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
