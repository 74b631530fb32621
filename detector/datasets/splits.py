"""From the `data.*` keys to splits that are ready to use, with a note for everything that is not."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from detector.config.data import DataConfig
from detector.datasets.annotations import ONLY_BOXES, Annotations, Wanted
from detector.datasets.classes import (
    match_classes,
    match_keypoints,
    unknown_names,
    unscored_labels,
    with_kept_classes,
)
from detector.datasets.discover.layouts import find_own_split
from detector.datasets.holdout import for_unscored_classes, hold_out
from detector.datasets.merging import extended, have_copies_in, merge
from detector.datasets.parsing import naming_unreadable_paths
from detector.datasets.problems import Problems, some
from detector.datasets.readers.source import Source
from detector.datasets.split_reader import SplitReader, named_folder, named_sources
from detector.datasets.verify import ImageCheck
from detector.errors import UserError

_FLATTERED = "val: images that are in train too, which flatters the score"


@dataclass(frozen=True)
class Splits:
    train: Annotations
    val: Annotations
    problems: list[str]


@naming_unreadable_paths()
def load_splits(
    config: DataConfig,
    seed: int,
    decode: bool = False,
    wanted: Wanted = ONLY_BOXES,
    starting_classes: Sequence[str] = (),
) -> Splits:
    """Read and check both splits. `decode` reads every pixel, and not only each image's header and end.

    With it or with masks, the objects keep their outlines.
    `starting_classes` are those of the weights that a run starts from, which data.classes may name too.
    """
    paths, sources = named_sources(config, "train")
    val_sources = named_sources(config, "val")[1] if config.val else _bundled_split(sources, "val", config)
    if config.class_attribute and not {source.format for source in [*sources, *val_sources]} & {"VIA", "Label Studio"}:
        raise UserError(f"data.class_attribute has no effect on {sources[0].format}. It is for VIA and Label Studio.")
    if config.val == config.train:
        config = replace(config, val_images=config.val_images or config.images)
    folders = {path for path in paths if path.is_dir()}
    reader = SplitReader(config, "decoded" if decode else "probed", wanted, folders)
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
    if wanted.masks and not train.target_has_mask().any():
        fix = "Name a set with polygons or masks, as docs/data.md lists them, or set model.masks=false."
        raise UserError("\n".join([f"data.train: {train.source} has no masks to train on.", *problems, fix]))
    if train.keypoints is not None and not train.keypoints[train.all_targets()[2]].any():
        fix = "Name a set with keypoints, as docs/data.md lists them, or set model.keypoints=false."
        raise UserError("\n".join([f"data.train: {train.source} has no keypoints to train on.", *problems, fix]))
    if train.rotated_boxes is not None and not train.rotated_boxes[:, 4].any():
        problems.append("train: model.rotated is set, but every box is upright")

    train, val = _with_val(train, sources, val_sources, reader, seed, problems)
    if not val.labelled:
        raise UserError(f"data.val: {val.source} has no boxes to score against.\nName a labelled split.")
    train = with_kept_classes(train, config, starting_classes, problems)
    val = match_classes(val, train.classes, problems)
    val = match_keypoints(val, train.skeleton, problems) if wanted.keypoints else val
    if unscored := [train.classes[label - 1] for label in unscored_labels(train, val)]:
        problems.append(f"val: classes with no boxes in val, which are not scored: {some(unscored)}")
    tests = [test for test in _test_splits(sources, config) if test.path not in (used.path for used in val_sources)]
    problems += [note for test in tests for note in reader.describe_test(test, train, val)]
    return Splits(train, val, problems + reader.notes_on_unused())


@naming_unreadable_paths()
def load_val(
    config: DataConfig,
    classes: Sequence[str] | None,
    seed: int = 0,
    wanted: Wanted = ONLY_BOXES,
    trained_on: DataConfig | None = None,
) -> tuple[Annotations, list[str]]:
    """Read `data.val`, or else the val split of `data.train`, for a model with these classes.

    None means that a results file is scored, which needs no images. `trained_on` and `seed` are those of the model's
    run. Of a set that the run split itself, only the held-out part is returned, unless both keys name that set.
    """
    names_other_data = trained_on and config.train != trained_on.train and not (config.train and config.val)
    if trained_on and trained_on.train and names_other_data:
        val, problems = _unseen_by_run(config, trained_on, seed, wanted)
    else:
        val, problems = _read_val(config, "unused" if classes is None else "probed", seed, wanted)
    return val if classes is None else match_classes(val, classes, problems), problems


def _read_val(config: DataConfig, check: ImageCheck, seed: int, wanted: Wanted) -> tuple[Annotations, list[str]]:
    if config.val or not config.train:
        config = replace(config, val_images=config.val_images or config.images)
        val_sources = named_sources(config, "val")[1]
    else:
        sources = named_sources(config, "train")[1]
        val_sources = _bundled_split(sources, "val", config)
        if not val_sources or (len(sources) > 1 and config.holdout == "groups"):  # then val depends on train
            reader = SplitReader(config, "probed", wanted)
            train, problems = reader.read(sources, "train")
            return _with_val(train, sources, val_sources, reader, seed, problems)[1], problems
    reader = SplitReader(config, check if len(val_sources) == 1 else "probed", wanted)
    val, problems = reader.read(val_sources, "val")
    return val, problems + reader.notes_on_unused()


def _with_val(
    train: Annotations,
    sources: Sequence[Source],
    val_sources: Sequence[Source],
    reader: SplitReader,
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


def _unseen_by_run(config: DataConfig, run: DataConfig, seed: int, wanted: Wanted) -> tuple[Annotations, list[str]]:
    """Read val. If the run held out its own val split, leave out the images that it trained on, under any name."""
    try:
        sources = named_sources(run, "train")[1]
        has_val = bool(run.val or _bundled_split(sources, "val", run))
        run_splits = (
            None if has_val else load_splits(run, seed, wanted=wanted, starting_classes=[*map(str, run.classes or ())])
        )
    except UserError as error:
        val, problems = _read_val(config, "probed", seed, wanted)
        cause, fix = str(error).splitlines()[0], "If this is that set, name it as data.train to score the held-out part"
        note = f"val: the run's training set cannot be read, so its images would be scored too ({cause}) {fix}."
        return val, problems + [note] * bool(config.val and not run.val)

    try:
        val, problems = _read_val(config, "probed", seed, wanted)
    except UserError:
        # The run's own set may have only train/, or images that only the run's keys find.
        named: list[Source] = []
        with suppress(UserError):
            named = named_sources(replace(config, train=config.val), "train")[1]
        if has_val or not named or not _trains_on(named, sources, run):
            raise
        images = named_folder(run, "images")
        reader = SplitReader(replace(config, val_images=str(images) if images else None), "probed", wanted)
        val, problems = reader.read(named, "val")
    if run_splits is None:
        is_train = config.val and _trains_on(named_sources(config, "val")[1], sources, run)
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


def _bundled_split(sources: Sequence[Source], split: str, config: DataConfig) -> list[Source]:
    """Find the val or test splits that came with the training sources."""
    return list(dict.fromkeys(own for source in sources for own in find_own_split(source, split, config)))


def _test_splits(sources: Sequence[Source], config: DataConfig) -> list[Source]:
    with suppress(UserError):  # its files are then reported as unused
        return _bundled_split(sources, "test", config)
    return []
