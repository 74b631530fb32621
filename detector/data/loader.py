"""Which images make up each batch, and reading them ahead in worker processes."""

import math
import multiprocessing
import os
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, get_worker_info

from detector.batch import COARSEST_STRIDE, Batch, pad_batch, resized_size, round_up
from detector.data.annotations import Annotations
from detector.data.augment import augment
from detector.data.config import AugmentConfig
from detector.errors import UserError

Key = TypeVar("Key")
Item = TypeVar("Item")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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
    _orders: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def steps_per_epoch(self) -> int:
        return max(1, len(self.annotations) // self.batch_size)

    def indices(self, step: int) -> list[list[int]]:
        """This rank's images in a step, counted from 0, as one list per forward pass."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch not in self._orders:
            self._orders = {epoch: self._epoch_order(epoch)}
        share = self._orders[epoch][position].reshape(self.ranks, -1)[self.rank]
        return [
            part.tolist() for part in np.array_split(share, math.ceil(len(share) / (self.micro_batch or len(share))))
        ]

    def read(self, step: int) -> list[Batch]:
        batches, slot = [], self.rank * self.batch_size // self.ranks
        for indices in self.indices(step):
            samples = [self._sample(index, step, slot + i) for i, index in enumerate(indices)]
            images, boxes, labels = zip(*samples)
            height, width = (self._padded(max(image.shape[axis] for image in images)) for axis in (1, 2))
            batches.append(pad_batch(images, boxes, labels, height, width))
            slot += len(indices)
        return batches

    def _epoch_order(self, epoch: int) -> np.ndarray:
        """[steps, batch size]. Wide and tall images share at most one batch, so little is padding."""
        random = np.random.default_rng([self.seed, 0, epoch])
        order = np.resize(random.permutation(len(self.annotations)), self.steps_per_epoch * self.batch_size)
        heights, widths = self.annotations.sizes[order].T
        return random.permutation(order[np.argsort(heights > widths, kind="stable")].reshape(-1, self.batch_size))

    def _sample(self, index: int, step: int, slot: int) -> tuple[Tensor, Tensor, Tensor]:
        random = np.random.default_rng([self.seed, 1, step, slot])
        image, (boxes, labels) = self.annotations.read_image(index), self.annotations.targets(index)
        return augment(image, boxes, labels, self.augment, self.min_size, self.max_size, random)

    def _padded(self, side: int) -> int:
        """Few distinct sizes, counted down from the largest, so that a GPU reuses its plans and its memory."""
        short_side = round_up(int(self.min_size * max(self.augment.scales)))
        largest = short_side if side <= short_side else round_up(self.max_size)
        step = COARSEST_STRIDE * max(1, largest // 320)
        return largest - (largest - side) // step * step


def same_shape_groups(annotations: Annotations, min_size: int, max_size: int, batch_size: int) -> list[list[int]]:
    """Batches for scoring. Padding reaches the features, so an image shares one only with images padded as it is."""
    by_shape = defaultdict(list)
    for index, (height, width) in enumerate(annotations.sizes.tolist()):
        by_shape[tuple(map(round_up, resized_size(height, width, min_size, max_size)))].append(index)
    return [group[i : i + batch_size] for group in by_shape.values() for i in range(0, len(group), batch_size)]


@contextmanager
def prefetch(read: Callable[[Key], Item], keys: Sequence[Key], workers: int, pin: bool) -> Iterator[Iterator[Item]]:
    """`map(read, keys)`, computed ahead by `workers` processes, and in pinned memory for a GPU."""
    loader = DataLoader(
        _Reader(read),
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=_prepare_worker,
    )
    items: Any = None
    try:
        with _signals_held() if workers else nullcontext():
            items = iter(loader)
        yield map(_raise_errors, items)
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker (pid"):
            raise
        raise UserError(
            f"{str(error).strip()}\nThe system may have ended it for lack of memory. Lower data.workers."
        ) from error
    finally:
        if workers and items is not None:
            items._shutdown_workers()
            for worker in items._workers:
                worker.kill()  # one that is stuck in a read has ignored the loader's SIGTERM


class _Reader(Dataset[Any]):
    def __init__(self, read: Callable[[Any], Any]) -> None:
        self.read = read

    def __getitem__(self, key: Any) -> Any:
        try:
            return _shared(self.read(key)) if get_worker_info() else self.read(key)
        except UserError as error:
            return error  # raised in a worker, it would arrive with the traceback in its message


def _shared(item: Any) -> Any:
    """The worker's queue would do this in a thread that drops the item on failure, and the reader would wait on."""
    try:
        return tree_map_only(Tensor, Tensor.share_memory_, item)
    except RuntimeError as error:
        raise UserError(
            f"A loader worker found no shared memory: {error}\n"
            "Lower data.workers (0 needs none), or enlarge /dev/shm, as with `docker run --shm-size=8g`."
        ) from error


def _raise_errors(item: Any) -> Any:
    if isinstance(item, UserError):
        raise item
    return item


@contextmanager
def _signals_held() -> Iterator[None]:
    """Until the block ends. Workers that start in it inherit the mask, which covers them until `_prepare_worker`."""
    received: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in _STOP_SIGNALS}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS) if sys.platform != "win32" else set()
    try:
        yield
    finally:
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def _prepare_worker(worker: int) -> None:
    """Terminals and schedulers signal every process of a job. The main one decides, and then ends its workers."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """PyTorch watches the system's parent, which may be a fork server that outlives a killed run."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
