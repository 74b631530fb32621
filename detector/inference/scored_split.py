"""The split on which `eval` scores its models: its images, and the names under which its classes meet theirs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from detector.autofit.choices import crowding_warning
from detector.autofit.keypoint_fit import for_points_of
from detector.config.data import DataConfig
from detector.config.model import ModelConfig
from detector.datasets.annotations import ONLY_BOXES, Annotations, Wanted, clean_name
from detector.datasets.classes import choose_classes, is_background, match_classes
from detector.datasets.merging import have_copies_in
from detector.datasets.problems import Problems
from detector.datasets.splits import load_splits, load_val
from detector.errors import UserError
from detector.inference.class_choice import ClassChoice, renaming
from detector.inference.predictor import Predictor
from detector.runtime.log import log
from detector.weights.torchvision_import import numbered_classes


@dataclass
class Candidate:
    """A model to score."""

    name: str
    predictor: Predictor
    run: DataConfig | None  # the data of its run, if that lies beside it
    seed: int
    classes: list[str]  # the names under which its labels are scored


def read_val(data: DataConfig, seed: int, classes: list[str] | None, model: ModelConfig, wanted: Wanted) -> Annotations:
    """Read the split to score, for a model with these classes, and report its problems."""
    val, problems = load_val(data, classes and _named(classes, data, seed), seed, wanted)
    return _reported(for_points_of(model, val, problems), problems, model)


def read_shared_val(
    candidates: Sequence[Candidate], lead: Candidate, given: DataConfig, data: DataConfig
) -> Annotations:
    """Read one split for all, and choose their classes. `data` is the `given` keys over those of the `lead`'s run.

    A run's own `rename` and `classes` describe the data, and its model has learnt their result. The user's come after
    them, and apply to both.
    """
    run, seed, wanted = lead.run, lead.seed, Wanted.by(*(one.predictor.model.config for one in candidates))
    given = replace(given, rename=None) if renaming(given) == renaming(run) else given
    for one in candidates:
        one.classes = _translated(one, lead) if one.run else _named(one.classes, data, seed)
    has_keys, trained_classes = bool(given.rename or given.classes), lead.classes
    # Which images a run holds out depends on its classes, so its own split is read as it read it.
    is_own_split = run and data.train == run.train and not data.val
    plain = replace(data, rename=None, classes=None)
    plain = replace(data, rename=run.rename, classes=run.classes) if run and is_own_split else plain
    found = load_val(plain, None, seed, ONLY_BOXES, run)[0].classes if has_keys else ()
    earlier = {} if is_own_split or not data.rename else renaming(run)
    known = {*found, *renaming(run), *earlier.values(), *(name for one in candidates for name in one.classes)}
    for one in candidates:
        if has_keys or len(set(one.classes)) < len(set(one.predictor.classes)):
            one.predictor.choice = ClassChoice(one.classes, given, known)
            one.classes = one.predictor.choice.names
    classes = lead.classes if len(candidates) == 1 else [*dict.fromkeys(n for one in candidates for n in one.classes)]
    data = _composed(data, given, earlier, found, trained_classes) if has_keys else data
    if has_keys and is_own_split:
        val, problems = load_val(plain, found, seed, wanted, run)
        val = choose_classes(val, data, notes := Problems())
        problems += notes.lines("val")
        val = match_classes(val, classes, problems)
    else:
        val, problems = load_val(data, classes, seed, wanted, run)
    with_points = [config for one in candidates if (config := one.predictor.model.config).keypoints]
    if len({config.point_names for config in with_points}) > 1:
        raise UserError("The models' keypoints differ. To compare their boxes, set model.keypoints=false.")
    val = for_points_of(with_points[-1], val, problems) if with_points else val
    return _reported(val, problems, lead.predictor.model.config)


def unseen_by_all(val: Annotations, candidates: Sequence[Candidate]) -> tuple[Annotations, list[str]]:
    """Leave out the images that any of the runs trained on, under any name, and return notes on that."""
    notes, count = [], len(val)
    for one in candidates:
        run = one.run or DataConfig()
        if run.generate and not run.train and isinstance(run.val, str):
            run = replace(run, train=str(Path(run.val).with_name("train.json")))
        try:
            wanted, kept = Wanted.by(one.predictor.model.config), [*map(str, run.classes or ())]
            trained = have_copies_in(val, load_splits(run, one.seed, wanted=wanted, starting_classes=kept).train)
        except UserError as error:
            cause = f"cannot be read ({str(error).splitlines()[0]})" if one.run else "is not known"
            notes.append(f"The training set of {one.name} {cause}. Any of its images here would flatter that model.")
            continue
        if trained.any():
            val = val.select(~trained)
            notes.append(f"Left out {trained.sum():,} of the {count:,} images, since {one.name} trained on them.")
    if not val.labelled:
        advice = "Set data.val to labelled images that none of the models trained on."
        raise UserError("\n".join([f"data.val: {val.source} has no boxes to compare the models on.", *notes, advice]))
    return val, notes


def _reported(val: Annotations, problems: list[str], model: ModelConfig) -> Annotations:
    for problem in filter(None, [*problems, crowding_warning([val], model)]):
        log.info(problem)
    return val


def _composed(
    data: DataConfig, given: DataConfig, earlier: dict[str, str], found: Sequence[str], model_classes: Sequence[str]
) -> DataConfig:
    """Return keys for the classes `found` in the data, which do the `earlier` renaming and then what is `given`."""
    rename = renaming(given)
    overruled = rename.keys() - set(map(clean_name, model_classes))  # these can only mean the data's own names
    trained = {name: name if name in overruled else earlier.get(name, name) for name in found}
    final = {name: rename.get(new, new) for name, new in trained.items()}
    wanted = [clean_name(str(name)) for name in data.classes or ()]
    wanted = wanted if given.classes else [rename.get(name, name) for name in wanted]
    present = set(final.values())
    return replace(
        data,
        rename={old: new for old, new in final.items() if old != new},
        classes=tuple(name for name in wanted if name in present),
    )


def _translated(one: Candidate, lead: Candidate) -> list[str]:
    """Return a model's classes under the names that the lead's run gave to the same labels, where that is clear."""
    own, theirs, known = renaming(one.run), renaming(lead.run), set(lead.classes)
    if own == theirs:
        return one.classes
    names = []
    for name in one.classes:
        labelled_as = [old for old, new in ({name: name} | own).items() if new == name]
        matches = {theirs.get(old, old) for old in labelled_as} & known
        names.append(matches.pop() if len(matches) == 1 else name)
    return names


def _named(classes: list[str], data: DataConfig, seed: int) -> list[str]:
    """Name the classes of a torchvision state dict, which has none. Its labels are positions, or else category ids."""
    if classes != numbered_classes(len(classes)):
        return classes
    for keys in (data, replace(data, rename=None, classes=None)):  # it may have been trained with these keys or not
        val = load_val(keys, None, seed)[0]
        # A background category without boxes is the model's label 0.
        used = set(val.box_categories.tolist())
        categories = [one for index, one in enumerate(val.categories) if index in used or not is_background(one.name)]
        names = [category.name for category in categories]
        if set(names) & set(classes):  # the data's classes really are called that
            return classes
        if len(names) == len(classes):
            log.info("The checkpoint names no classes, so its labels are taken as the data's classes in order.")
            return names
    log.info("The checkpoint names no classes, so its labels are taken as the data's category ids.")
    by_id = {str(category.id): category.name for category in categories}
    return [by_id.get(number, number) for number in classes]
