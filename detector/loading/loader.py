"""Which images make up each batch."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from detector.batch import COARSEST_STRIDE, Batch, round_up
from detector.config.data import AugmentConfig
from detector.datasets.annotations import Annotations
from detector.errors import UserError
from detector.loading.augment import augment
from detector.loading.crops import MOSAIC_PARTS, cut_tile, random_tile
from detector.loading.decoding import DecodedImage
from detector.loading.sample import Sample, collate, largest_size
from detector.loading.sampler import (
    class_weights,
    draw_in_proportion,
    labelling_factors,
    repeat_factors,
    samples_per_image,
)
from detector.portable.pixels import ReadOptions, resized_size
from detector.portable.tiles import Tiling
from detector.runtime.log import ANY_RANK, log

_MAX_REPLACEMENTS = 30  # if so many images in a row are unreadable, the disk is gone
_ORDER_STREAM, _SAMPLE_STREAM, _TURN_STREAM = 0, 1, 3  # independent random streams; the model's samplers have 2


@dataclass
class TrainingBatches:
    """A step's images are a function of the seed and its number alone, so a run resumes anywhere at once."""

    annotations: Annotations
    augment: AugmentConfig
    min_size: int
    max_size: int
    seed: int
    batch_size: int  # over all ranks
    micro_batch: int | None = None
    rank: int = 0
    ranks: int = 1
    skip_unreadable: bool = False
    balance: float | bool = False
    tiling: Tiling | None = None
    read_options: ReadOptions = field(default_factory=ReadOptions)
    _reported: set[int] = field(default_factory=set)
    _orders: dict[int, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.augment.rotate and self.annotations.objects.keys().isdisjoint(("rotated_boxes", "segmentations")):
            raise UserError(
                "augment.rotate needs model.rotated=true or model.masks=true: an upright box does not tell the box "
                "around its turned object. Set augment.rotate=0; augment.rotate90 serves any labels."
            )

    @cached_property
    def steps_per_epoch(self) -> int:
        return max(1, int(samples_per_image(self.annotations, self.tiling).sum()) // self.batch_size)

    def indices(self, step: int) -> list[list[int]]:
        """Return this rank's images in a step, counted from 0, as one list per forward pass."""
        share = self._order_at(step)[step % self.steps_per_epoch].reshape(self.ranks, -1)[self.rank]
        passes = math.ceil(len(share) / (self.micro_batch or len(share)))
        return [part.tolist() for part in np.array_split(share, passes)]

    def read(self, step: int, progress: float = 0.0) -> list[Batch]:
        """Return this rank's batches for a step, one for each forward pass. `progress` runs from 0 to 1 in a run."""
        batches, first_slot = [], self.rank * self.batch_size // self.ranks
        scale = self.augment.scale_at(progress)
        for indices in self.indices(step):
            samples = [self._sample(index, step, slot, progress) for slot, index in enumerate(indices, first_slot)]
            height, width = (self._bucketed_size(side, scale) for side in largest_size(samples))
            batches.append(collate(samples, (height, width)))
            first_slot += len(indices)
        return batches

    @cached_property
    def _image_weights(self) -> np.ndarray:
        weights = samples_per_image(self.annotations, self.tiling) * labelling_factors(self.annotations)
        return weights * repeat_factors(self.annotations, self.balance) if self.balance else weights

    @cached_property
    def _class_weights(self) -> np.ndarray:
        return class_weights(self.annotations)

    def _order_at(self, step: int) -> np.ndarray:
        epoch = step // self.steps_per_epoch
        if epoch not in self._orders:
            self._orders = {epoch: self._epoch_order(epoch)}
        return self._orders[epoch]

    def _epoch_order(self, epoch: int) -> np.ndarray:
        """Order an epoch's images as [steps, batch size]. To save padding, at most one batch mixes wide and tall."""
        random = np.random.default_rng([self.seed, _ORDER_STREAM, epoch])
        count = self.steps_per_epoch * self.batch_size
        if self.balance or self.tiling or (self._image_weights != 1).any():
            order = draw_in_proportion(self._image_weights, count, random)
        else:
            order = np.resize(random.permutation(len(self.annotations)), count)
        heights, widths = self.annotations.sizes[order].T
        return random.permutation(order[np.argsort(heights > widths, kind="stable")].reshape(-1, self.batch_size))

    def _sample(self, index: int, step: int, slot: int, progress: float) -> Sample:
        """Read and augment the image in place `slot` of a step's batch over all ranks."""
        random = np.random.default_rng([self.seed, _SAMPLE_STREAM, step, slot])
        indices = [index]
        if (chance := self.augment.mosaic_at(progress)) and random.random() < chance:
            indices += random.choice(self._order_at(step).ravel(), MOSAIC_PARTS - 1).tolist()
        sample, *partners = (self._image_or_tile(index, random) for index in indices)
        scale = self.augment.scale_at(progress)
        min_size = min(sample.size) if self.tiling else self.min_size  # a tile is resized already
        # A step's images turn together, so that they keep sharing their shape.
        quarter_turn = np.random.default_rng([self.seed, _TURN_STREAM, step]).random() < self.augment.rotate90
        return augment(sample, self.augment, min_size * scale, self.max_size * scale, random, quarter_turn, partners)

    def _image_or_tile(self, index: int, random: np.random.Generator) -> Sample:
        sample = self._read_or_replace(index, random)
        if self.tiling:
            return cut_tile(sample, random_tile(sample, self.tiling, self._class_weights, random))
        return sample

    def _read_or_replace(self, index: int, random: np.random.Generator) -> Sample:
        """Read the image, or a random other one if it has become unreadable and may be skipped."""
        for _ in range(_MAX_REPLACEMENTS if self.skip_unreadable else 0):
            try:
                return self._read(index)
            except UserError as error:
                if index not in self._reported:
                    self._reported.add(index)
                    log.warning(f"train: skipped, since {error}", extra=ANY_RANK)
                index = int(random.integers(len(self.annotations)))
        return self._read(index)

    def _read(self, index: int) -> Sample:
        largest_zoom = max(1, *self.augment.scales) * max(1, *self.augment.jitter or [1])
        limits = None if self.tiling else (self.min_size * largest_zoom, self.max_size * largest_zoom)
        image = DecodedImage.of(*self.annotations.decode(index, replace(self.read_options, size_limits=limits)))
        return Sample.of(self.annotations, index, image)

    def _bucketed_size(self, side: int, scale: float) -> int:
        """Round a side up to one of about 10 sizes, so that cuDNN's plans and CUDA graphs are reused."""
        short_side = round_up(int(self.min_size * scale * max(self.augment.scales)))
        largest = short_side if side <= short_side else round_up(int(self.max_size * scale))
        bucket = COARSEST_STRIDE * max(1, largest // (10 * COARSEST_STRIDE))
        return largest - (largest - side) // bucket * bucket


def same_shape_groups(annotations: Annotations, min_size: int, max_size: int, batch_size: int) -> list[list[int]]:
    """Group the images into batches for scoring. Padding changes the features, so a batch's images are padded alike."""
    by_shape = defaultdict(list)
    for index, (height, width) in enumerate(annotations.sizes.tolist()):
        by_shape[tuple(map(round_up, resized_size(height, width, min_size, max_size)))].append(index)
    return [group[i : i + batch_size] for group in by_shape.values() for i in range(0, len(group), batch_size)]
