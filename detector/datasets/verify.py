"""Checking before any work that the images are there, whole and of the declared size, and that the boxes fit."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Literal

import numpy as np
from tqdm import tqdm

from detector.datasets.annotations import Annotations, pack_names
from detector.datasets.locate import FileFinder, path_parts
from detector.datasets.objects import box_areas, corners
from detector.datasets.problems import Problems, some
from detector.datasets.readers.source import Parsed, Reading
from detector.datasets.verify_masks import verify_masks
from detector.errors import UserError
from detector.portable.images import IMAGE_SUFFIXES, probe_image

ImageCheck = Literal["unused", "probed", "decoded"]  # not opened, the header and the end, or every pixel

_ROUNDING = 0.01  # pixels past the edge that come from writing numbers down


def verify(parsed: Parsed, reading: Reading, check: ImageCheck) -> Annotations:
    """Find and measure the images that a reader named, repair the boxes and masks, and count what is amiss.

    The boxes come back in pixels. Normalised boxes and masks need the images' sizes, so if those are not known
    the images are opened whatever `check` says.
    """
    annotations = _verify_boxes(parsed, reading, check)
    return (
        verify_masks(annotations, reading.mask_problems, parsed.normalised) if reading.keeps_outlines else annotations
    )


def _verify_boxes(parsed: Parsed, reading: Reading, check: ImageCheck) -> Annotations:
    annotations = parsed.annotations
    needs_sizes = parsed.normalised or ((reading.masks or reading.rotated) and not annotations.sizes.all())
    if check == "unused" and not needs_sizes:
        return _with_ordered_corners(annotations, reading.problems)
    if not parsed.located:
        if parsed.likely_folders:
            reading = replace(reading, likely_folders=parsed.likely_folders)
        annotations = _find_images(annotations, reading, parsed.other_names)
    annotations = _with_ordered_corners(annotations, reading.problems)
    annotations = _verify_images(annotations, reading, decode=check == "decoded")
    if parsed.normalised:
        boxes = annotations.boxes * np.tile(annotations.sizes[annotations.box_images(), ::-1], 2)
        annotations = annotations.with_columns(boxes=boxes, areas=box_areas(boxes))
    _note_box_faults(annotations, reading.problems, parsed.normalised)
    return annotations


def _with_ordered_corners(annotations: Annotations, problems: Problems) -> Annotations:
    """Put each box's corners in order. One that was drawn from the right or from below has a negative side."""
    starts, sides = annotations.boxes[:, :2], annotations.boxes[:, 2:]
    swapped = sides.min(1) < 0
    if not swapped.any():
        return annotations
    images = annotations.box_images()
    problems.add_where("boxes with swapped corners, put in order", swapped, lambda i: annotations.path(images[i]).name)
    boxes = np.concatenate([starts + sides.clip(max=0), np.abs(sides)], axis=1)
    return annotations.with_columns(boxes=boxes, areas=np.where(swapped, box_areas(boxes), annotations.areas))


def _find_images(annotations: Annotations, reading: Reading, other_names: Sequence[str]) -> Annotations:
    """Turn names into paths. One folder serves them all, since splits often number their images alike."""
    folders, key, problems = reading.image_folders, reading.images_key, reading.problems
    finder = FileFinder(IMAGE_SUFFIXES)
    names = list(map(os.fsdecode, annotations.paths))
    folder = finder.best_folder(folders, names) or finder.best_folder(folders, other_names)
    if folder is None:
        raise UserError(
            f"The images of {annotations.source}, such as {names[0]}, are not in {some(folders, most=4)}.\n"
            f"Set {key} to their folder."
        )
    paths = []
    first_names: dict[str, str] = {}
    for index, name in enumerate(names):
        written = os.path.join(folder, name)  # noqa: PTH118 (see locate.py)
        path = finder.find(folder, name)
        if other_names:  # such as VOC's <filename>, which is often stale
            declared = finder.find(folder, other_names[index])
            if path and declared and declared != path:
                problems.add("label files that name another image, paired with the one of their own name", name)
            path = path or declared
        elif path not in (None, written) and name.lower().endswith(IMAGE_SUFFIXES):
            problems.add("image names that lead nowhere as written, found all the same", f"{name} is {path}")
        if path and path_parts(first_names.setdefault(path, name)) != path_parts(name):
            raise UserError(
                f"{annotations.source}: {first_names[path]} and {name} both lead to {path}.\n"
                f"Restore the missing image, or set {key} to the folder that the names start from."
            )
        paths.append(path or written)
    found = replace(annotations, paths=pack_names(paths, annotations.source))
    repeated = np.ones(len(found), bool)
    repeated[np.unique(found.paths, return_index=True)[1]] = False
    problems.add_where("images listed again under another id, kept apart", repeated, names.__getitem__)
    if found.sizes.any():  # some formats give no sizes at all
        problems.add_where("images without a size, measured", found.sizes.min(1) == 0, names.__getitem__)
    return found


def _verify_images(annotations: Annotations, reading: Reading, decode: bool) -> Annotations:
    """Fill in each image's real size and whether to turn it. Stop at bad images, or leave them out if allowed."""
    config, problems = reading.config, reading.problems
    headers, faults = _probe_all(annotations, decode or config.skip_unreadable)
    readable = headers[:, 0] > 0
    stored, orientations, declared = headers[:, :2], headers[:, 2], annotations.sizes
    sideways = (orientations >= 5) & (stored[:, 0] != stored[:, 1])
    labelled_as_stored = sideways & (declared == stored).all(1) & (config.exif == "auto")
    upright = ~labelled_as_stored & (config.exif != "ignore")
    sizes = np.where((sideways & upright)[:, None], stored[:, ::-1], stored)

    def name(index: int) -> str:
        return annotations.path(index).name

    problems.add_where("images turned upright by their EXIF tag", (orientations > 1) & upright, name)
    problems.add_where("images left as stored against their EXIF tag, as their size says", labelled_as_stored, name)
    if labelled_as_stored.any():
        ambiguous = (orientations > 1) & upright & ~(sideways & (declared == sizes).all(1))
        problems.add_where("turned images that may be labelled as stored too (see data.exif)", ambiguous, name)

    as_declared = (declared == sizes).all(1) | (sideways & (declared == sizes[:, ::-1]).all(1))
    differs = readable & (declared > 0).all(1) & ~as_declared
    # The declared size is at fault if boxes overflow it and all fit their image. Otherwise the image was resized.
    resized = differs & (np.abs(declared - sizes).max(1) > 1) & (np.diff(annotations.starts) > 0)
    boxes_of_differing = differs[annotations.box_images()]
    overflow_declared = _past_edge(annotations, declared, 1)[boxes_of_differing].any()
    overflow_real = _past_edge(annotations, sizes, 1)[boxes_of_differing].any()
    if overflow_declared and not overflow_real:
        resized[:] = False
    problems.add_where("images with a wrong declared size, measured", differs & ~resized, name)
    for index in map(int, np.flatnonzero(resized)):
        faults[index] = "{} is {}x{}, but was labelled at {}x{}. Restore it, or correct the size and its boxes.".format(
            annotations.path(index), *sizes[index, ::-1], *declared[index, ::-1]
        )

    if faults and (not config.skip_unreadable or len(faults) == len(annotations)):
        fix = "" if config.skip_unreadable else ", or set data.skip_unreadable=true to leave them out"
        raise UserError(
            f"{annotations.source}: {len(faults):,} of {len(annotations):,} images cannot be used:\n  "
            + some(list(faults.values()), "\n  ")
            + f"\nRestore them{fix}."
        )
    if faults:
        problems.add("missing or damaged images, left out", next(iter(faults.values())), len(faults))
    return replace(annotations, sizes=sizes, upright=upright).select(readable & ~resized)


def _note_box_faults(annotations: Annotations, problems: Problems, normalised: bool) -> None:
    """Count what `Annotations.targets` repairs, and name the likely cause if that is many boxes."""
    boxes, images = annotations.boxes, annotations.box_images()
    clipped, _, usable = annotations.all_targets()
    empty = (clipped[:, 2:] - clipped[:, :2]).min(1) <= 0
    past_edge = _past_edge(annotations, annotations.sizes, _ROUNDING)

    def name(box: int) -> str:
        return annotations.path(images[box]).name

    problems.add_where("boxes past the image's edge, clipped for training", past_edge & ~empty, name)
    problems.add_where("boxes of no size or outside the image, not trained on", empty, name)
    if annotations.labelled:
        background = np.bincount(images[usable], minlength=len(annotations)) == 0
        background &= np.array([not gap for gap in annotations.gaps])[annotations.image_gaps]
        problems.add_where("images without boxes, kept as background", background, lambda i: annotations.path(i).name)
    if not len(boxes):
        return
    faulty = empty | _past_edge(annotations, annotations.sizes, 2)
    fit_as_corners = (boxes[:, 2:] > boxes[:, :2]) & (boxes[:, 2:] <= annotations.sizes[images, ::-1] + 2)
    if (tiny := (np.abs(boxes) <= 1.001).all(1) & boxes.any(1)).mean() > 0.5:
        problems.add_where("boxes within one pixel, so they look normalised to 0..1 and not in pixels", tiny, name)
    elif faulty.mean() > 0.1 and normalised:
        problems.add_where("so many boxes do not fit that they may be pixels or xyxy, not normalised", faulty, name)
    elif faulty.mean() > 0.1 and fit_as_corners.all(1).mean() > 0.95:
        problems.add_where("so many boxes do not fit that they look like xyxy, not x, y, width, height", faulty, name)
    elif faulty.mean() > 0.25:
        problems.add_where("so many boxes do not fit that xyxy and x, y, width, height may be mixed up", faulty, name)


def _past_edge(annotations: Annotations, sizes: np.ndarray, margin: float) -> np.ndarray:
    """Tell which boxes reach more than `margin` pixels past images of these sizes."""
    boxes = corners(annotations.boxes)
    return ((boxes[:, :2] < -margin) | (boxes[:, 2:] > sizes[annotations.box_images(), ::-1] + margin)).any(1)


def _probe_all(annotations: Annotations, decode: bool) -> tuple[np.ndarray, dict[int, str]]:
    """Return each image's height, width and orientation [N, 3], and the errors by index. A bad image has zeros."""
    headers = np.zeros((len(annotations), 3), np.int64)
    faults = {}

    def probe(indices: range) -> int:
        for index in indices:
            try:
                headers[index] = probe_image(os.fsdecode(annotations.paths[index]), decode)
            except UserError as error:
                faults[index] = str(error)
        return len(indices)

    first, *rest = (range(start, min(start + 64, len(annotations))) for start in range(0, len(annotations), 64))
    began = time.perf_counter()
    done = probe(first)
    # Threads help with a slow disk or with decoding. On cached headers they only compete for the interpreter.
    threads = 8 if time.perf_counter() - began > done * 3e-4 else 1
    bar = tqdm(desc="Checking images", initial=done, total=len(annotations), delay=2, leave=False, disable=None)
    with bar, ThreadPoolExecutor(threads) as pool:
        for count in pool.map(probe, rest):
            bar.update(count)
    return headers, dict(sorted(faults.items()))
