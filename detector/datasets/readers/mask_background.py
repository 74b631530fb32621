"""Which values of a set of label images are no objects: the background, and the void that marks unlabelled pixels."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from detector.datasets.readers.mask_classes import ValueNames
from detector.datasets.readers.mask_edges import FAINT
from detector.datasets.readers.mask_files import COLOUR, WHITES, MaskFile, as_key, colour_values
from detector.datasets.readers.source import Reading
from detector.errors import UserError
from detector.portable.masks import Masks

_VOID, _VOID_COLOUR = 255, int(colour_values((224, 224, 192)))  # VOC's band of unlabelled pixels around each object
_BLOCK = 8  # pixels. VOC's band is 5 wide, so it fills no such square


def object_values(
    files: list[MaskFile], peers: list[MaskFile], names: ValueNames | None, are_classes: bool, reading: Reading
) -> list[MaskFile]:
    """Keep of each file the values that stand for objects. `peers` are further masks of the set, to judge by."""
    listed = names.names if names else {}
    backgrounds = _backgrounds([*files, *peers], listed, reading)[: len(files)]
    for file, background in zip(files, backgrounds):
        if background and reading.config.mask_background is None:
            kind = (
                f"masks whose background is {as_key(background)}, as the borders show (data.mask_background=0 if not)"
            )
            reading.problems.add(kind, file.path)
    files = [file if background == 0 else file.with_zero() for file, background in zip(files, backgrounds)]
    files = [file.select(file.values != background) for file, background in zip(files, backgrounds)]
    if names:  # in black on white, the black that a list calls background is its one class
        kept = [0] * (len(names.classes) == 1) + names.voids
        files = [file.select(np.isin(file.values, kept) | (np.array(names.of(file), object) != "")) for file in files]
    is_open = not are_classes and reading.config.mask_values != "objects"
    files = _whitened(files) if is_open else files
    voids = [*(_void_values(files, are_classes, is_open) - listed.keys()), *(names.voids if names else ())]
    found = []
    for file in files:
        if (is_void := np.isin(file.values, voids)).any():
            file = file.select(~is_void)._replace(unlabelled=_wide_regions(file.masks[is_void]))
            reading.problems.add("masks that mark pixels as unlabelled, which are no objects", file.path)
        shares = _border_shares(file.masks)
        if reading.config.mask_background is None and shares.max(initial=0) > 0.75:
            key = f"data.mask_background={as_key(int(file.values[shares.argmax()]))}"
            reading.problems.add(
                f"masks whose object lines the border, and may be inverted (then set {key})", file.path
            )
        found.append(file)
    if is_open:
        _refuse_nested_values(found)
    return found


def _whitened(files: list[MaskFile]) -> list[MaskFile]:
    """Make a set's nearly white patches white, if they only ever lie in or against white objects."""
    values = {value for file in files for value in file.values.tolist()}
    if len(values) < 2 or not values <= set(range(255 - FAINT, 256)):
        return files
    merged = [file.masks.merge(np.zeros(len(file.masks), int), min(1, len(file.masks))) for file in files]
    if any(len(one.parts()[0]) > len(file.masks[file.values == 255].parts()[0]) for file, one in zip(files, merged)):
        return files
    return [file._replace(masks=one, values=np.full(len(one), 255)) for file, one in zip(files, merged)]


def _refuse_nested_values(files: list[MaskFile]) -> None:
    """Two values of which one always surrounds the other number no objects: they are a trimap's, or two classes."""
    values = sorted({value for file in files for value in file.values.tolist()})
    both = [file for file in files if len(file.values) == 2]
    if len(values) != 2 or not both:
        return
    for outer, inner in (values, values[::-1]):
        if np.mean([_share_bordering(file, outer) for file in both]) > 0.9:
            raise UserError(
                f"In {both[0].path}, the value {as_key(outer)} surrounds {as_key(inner)}, as in all masks with both.\n"
                f"If they are trimaps, put a classes.txt beside them with the lines '{as_key(outer)} ignore' and "
                f"'{as_key(inner)} object'. Otherwise set data.mask_values to classes, or to objects."
            )


def object_masks(file: MaskFile) -> Masks:
    """Return the objects of a file that is known to be numbered as VOC's are."""
    firsts = [value for value, index in file.indices.items() if index == 0]
    return file.masks[~np.isin(file.values, [*firsts, *_void_values([file], are_classes=False)])]


def _wide_regions(void: Masks) -> list[list[float]]:
    """Return the boxes where a void is more than an outline, and so may hide objects."""
    blocks = np.asarray(Image.fromarray((void.label_image() > 0) * np.uint8(255)).reduce(_BLOCK)) == 255
    corners = Masks.from_label_image(blocks)[0].parts()[0].boxes().reshape(-1, 2, 2) * _BLOCK
    corners = (corners + np.array([[-_BLOCK // 2], [_BLOCK // 2]])).clip(0, void.size[::-1])
    return [[x1, y1, x2 - x1, y2 - y1] for (x1, y1), (x2, y2) in corners.tolist()]


def _void_values(files: Sequence[MaskFile], are_classes: bool, is_open: bool = False) -> set[int]:
    """Return the values that mark unlabelled pixels: negative ones, VOC's colour, and 255 where it is used so.

    `is_open` says that nothing tells what the values mean.
    """
    values = {value for file in files for value in file.values.tolist()}
    voids = {value for value in values if value < 0 or value == _VOID_COLOUR}
    shared = [file for file in files if 1 < len(file.values) < _VOID]
    voids |= {value for file in shared for value, index in file.indices.items() if index == _VOID}
    if shared := [file for file in shared if _VOID in file.values]:
        others = values - {_VOID}
        are_numbered = max(others) <= min(2 * len(others) + 20, 200)  # from 1, so that 255 stands apart
        bands = [file.masks[file.values == _VOID].runs for file in shared]
        is_thin = np.median(np.concatenate([np.diff(runs[:, 1:]) for runs in bands])) <= 5
        is_outline = np.mean([_share_bordering(file, _VOID) for file in shared]) > 0.5
        alone = sum(file.values.tolist() == [_VOID] for file in files)  # as in black-and-white masks
        is_no_number = are_classes or (is_open and 1 in others and alone <= len(shared))
        if (are_numbered and is_no_number) or (is_outline and (are_numbered or is_thin)):
            voids.add(_VOID)
    return voids


def _backgrounds(files: Sequence[MaskFile], listed: Mapping[int, str], reading: Reading) -> Sequence[int | None]:
    """Return each file's background. None if a list has another than 0."""
    if (named := reading.config.mask_background) is not None:
        return [int(colour_values(np.atleast_1d(named)))] * len(files)
    if listed.get(0) and not all(listed.values()):
        return [None] * len(files)
    mixed = [file for file in files if len(file.masks) + _has_zero(file) > 1]  # the others may be all object
    usual, own = _background(mixed, listed), {}
    if not listed and all(len(file.values) == 1 and file.values[0] in WHITES for file in mixed):
        # Where no object runs far along the border, white that lines it is an inverted mask and no close-up.
        shares = np.array([_border_shares(file.masks)[0] for file in mixed])
        if (np.minimum(shares, 1 - shares) <= 0.2).all():
            plain = [(file, share, _background([file], listed)) for file, share in zip(mixed, shares)]
            own = {file.path: value for file, share, value in plain if value or share < 0.5}
    return [own.get(file.path, usual) for file in files]


def _background(mixed: Sequence[MaskFile], listed: Mapping[int, str]) -> int:
    """Return the background's value: 0, unless another plainly surrounds the rest."""
    borders: Counter[int] = Counter({0: 0})
    for file in mixed:
        shares = _border_shares(file.masks)
        borders.update({0: 1 - shares.sum(), **dict(zip(file.values.tolist(), shares))})
    value = max(borders, key=borders.__getitem__)
    if value and value not in listed and _surrounds(value, borders[value] / len(mixed), mixed):
        return value
    firsts = {value for file in mixed for value, index in file.indices.items() if index == 0}
    is_palette_without_black = len(firsts) == 1 and not listed and not any(map(_has_zero, mixed))
    return firsts.pop() if is_palette_without_black else 0


def _surrounds(value: int, border_share: float, files: Sequence[MaskFile]) -> bool:
    """Tell whether the value is the background. If it is, 0 is an object like any other."""
    has_zero, is_binary = any(map(_has_zero, files)), all(len(file.values) == 1 for file in files)
    is_number_of_object = has_zero and not is_binary and 0 < value < COLOUR and value not in WHITES
    if border_share < 0.6 or is_number_of_object:
        return False
    own = [file.masks[file.values == value] for file in files]
    zeros = [whole.masks[whole.values == 0] for whole in (file.with_zero() for file in files)]
    is_wider = sum(masks.areas().sum() for masks in own) > sum(masks.areas().sum() for masks in zeros)
    own_islands, zero_islands = sum(map(_count_islands, own)), sum(map(_count_islands, zeros))
    if border_share >= 0.9:
        return bool(is_wider or (is_binary and zero_islands > own_islands))
    return bool(is_wider and (not has_zero or zero_islands >= max(len(files), 2 * own_islands)))


def _count_islands(masks: Masks) -> int:
    """Count the regions that lie within the image, or only lean on its border."""
    parts = masks.parts()[0]
    x1, y1, x2, y2 = parts.boxes().T
    return int((_border_shares(parts) * sum(parts.size) < (x2 - x1 + y2 - y1) / 3).sum())


def _has_zero(file: MaskFile) -> bool:
    return bool(file.masks.areas().sum() < file.masks.size[0] * file.masks.size[1])


def _border_shares(masks: Masks) -> np.ndarray:
    """Return how much of the image's border each mask [N] runs along."""
    (height, width), (x, y1, y2) = masks.size, masks.runs.T.astype(np.int64)
    lengths = (y2 - y1) * (x == 0) + (y2 - y1) * (x == width - 1) + (y1 == 0) + (y2 == height)
    return np.diff(np.append(0, lengths.cumsum())[masks.starts]) / (2 * (height + width))


def _share_bordering(file: MaskFile, value: int) -> float:
    """Return how much of the other values' upper and lower edges borders on this one."""
    own, others = (
        runs[:, 1:] + runs[:, :1].astype(np.int64) * (file.masks.size[0] + 1)
        for runs in (file.masks[file.values == value].runs, file.masks[file.values != value].runs)
    )
    return float(np.isin(others, own).mean())
