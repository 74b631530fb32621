"""`model.channels` from the training images, and the check that every image has those bands."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from detector.config.layers import Resolved
from detector.config.training import RunConfig
from detector.datasets.annotations import Annotations
from detector.datasets.problems import some
from detector.datasets.splits import Splits
from detector.errors import UserError
from detector.portable.bands.raster import Raster, ends_in_transparency, model_bands
from detector.portable.images import opened_raster

_SAMPLE = 32  # images whose bands are looked at, which may take decoding them
_TIFF = (b".tif", b".tiff")  # files of any other format suit an RGB model


class _Image(NamedTuple):
    name: str
    header: Raster
    own: int  # its bands without transparency. Grey counts as RGB, so that a model trained on it takes both
    is_uneven: bool  # its last band may be alpha, and is not constant


def with_band_count(resolved: Resolved[RunConfig], train: Annotations) -> tuple[Resolved[RunConfig], list[str]]:
    """Unless it is given, set `model.channels` as most training images are, or to null for RGB. Also return notes."""
    channels = resolved.config.model.channels
    if resolved.layers.user.get("model.channels") or resolved.config.model.backbone == "custom":
        return resolved, []
    if not (images := _sample(train)):
        return resolved, []
    # The weights' own count holds if it fits, since it may have been given to say what the pages or the alpha are.
    if not (channels and all(one.header.bands == channels or one.own == channels for one in images)):
        votes = Counter(one.own for one in images)
        count = max(votes, key=lambda count: (sum(_fits(one, count) for one in images), votes[count]))
        channels = None if count == 3 else count
    found = {**resolved.layers.found, "model.channels": channels}
    return resolved.with_layers(found=found), _notes(images, channels)


def with_fitting_images(splits: Splits, config: RunConfig) -> tuple[Splits, list[str]]:
    """Stop at images with other bands than the model's, or leave them out and return notes."""
    channels, kept, notes = config.model.channels, {}, []
    for name, split in (("train", splits.train), ("val", splits.val)):
        faults = {index: fault for index in range(len(split)) if (fault := _fault(split, index, channels))}
        kept[name] = split.select(~np.isin(np.arange(len(split)), list(faults))) if faults else split
        if faults and not (config.data.skip_unreadable and kept[name].labelled):
            fix = "\ndata.skip_unreadable=true leaves them out." * kept[name].labelled
            listed = some(list(faults.values()), "\n  ", most=2)
            raise UserError(f"{name}: {len(faults):,} of {len(split):,} images do not fit the model:\n  {listed}{fix}")
        if faults:
            notes.append(f"{name}: images with other bands, left out: {len(faults):,} ({next(iter(faults.values()))})")
    return replace(splits, train=kept["train"], val=kept["val"]), notes


def _sample(train: Annotations) -> list[_Image]:
    images = []
    for index in np.unique(np.linspace(0, len(train) - 1, _SAMPLE).astype(int)).tolist():
        with suppress(UserError), opened_raster(train.path(index)) as header:  # it is named where it is used
            values = None if header.alpha == "no" else header.read()
            own = header.bands - (values is not None and ends_in_transparency(values, header.alpha))
            is_uneven = values is not None and bool(values[..., -1].min() != values[..., -1].max())
            images.append(
                _Image(train.path(index).name, header, 3 if header.is_ambiguous or own == 1 else own, is_uneven)
            )
    return images


def _fits(image: _Image, count: int) -> bool:
    """A fourth band that is blank in one image is still data if it is so in others."""
    is_stated = image.header.alpha in ("stated", "premultiplied")
    return count in (image.own, image.header.bands) or (is_stated and image.header.may_fit(count))


def _notes(images: list[_Image], channels: int | None) -> list[str]:
    notes = []
    if channels:
        notes.append(f"train: model.channels={channels}, as the images have. Pictures show at most three bands")
    elif paged := [one.name for one in images if one.header.pages == 3]:
        notes.append(f"train: the three pages of images like {paged[0]} are read as red, green and blue")
    if clear := [one for one in images if one.is_uneven and one.header.bands != (channels or 3)]:
        key = f"model.channels={clear[0].header.bands}"
        notes.append(f"train: the last band of images like {clear[0].name} is transparency. {key} reads it as data")
    return notes


def _fault(split: Annotations, index: int, channels: int | None) -> str | None:
    if channels in (None, 3) and not split.paths[index].lower().endswith(_TIFF):
        return None
    path = os.fsdecode(split.paths[index])
    try:
        with opened_raster(path) as header:
            if not header.may_fit(channels):
                raise header.misfit(path, channels)
            if header.bands != (channels or 3) and (header.alpha == "possible" or channels == 1):  # the pixels decide
                model_bands(header, path, channels, None, any_bands=False)
    except UserError as error:
        return str(error)
    return None
