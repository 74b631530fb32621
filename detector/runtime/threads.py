"""Threads that decode images ahead of a model, or draw and write them behind it."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TypeVar

import torch

from detector.runtime.prefetch import core_count

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_THREADS = 12
_MOST_PIXELS = 128_000_000  # of the images that are under way
_LONGEST_WAIT = 2  # seconds for a turn, so that a slow model's results are still written as they come


@dataclass(frozen=True)
class Threads:
    """Work beside the model, on up to `depth` images at a time. Pillow and FFmpeg release the GIL.

    A model that computes on every core waits at each layer for its slowest thread, so a further busy thread would hold
    up all of them. The threads and the model then work `in_turns`, each with all the cores.
    """

    count: int
    depth: int
    in_turns: bool

    @staticmethod
    def beside(device: torch.device, batch_size: int, count: int | None) -> "Threads":
        spare = core_count() - torch.get_num_threads() if device.type == "cpu" else max(1, core_count() - 1)
        if count is None:  # in turns, two for each core: they end together, and one works while one waits for the disk
            count = min(_MOST_THREADS, spare if spare > 0 else 2 * core_count())
        return Threads(count, count + batch_size if spare > 0 else count, in_turns=spare <= 0)

    def map(
        self, work: Callable[[Item], Result], items: Iterable[Item], pixels_of: Callable[[Item], int]
    ) -> Generator[Result, None, None]:
        """Yield `work(item)` for each, in order. However it ends, the work on every item that was taken has ended.

        A huge image is handled alone, so that it cannot take the memory that another needs.
        """
        if not self.count:
            yield from map(work, items)
            return
        pending: deque[tuple[Future[Result], int]] = deque()
        has_turn = threading.Event()

        def work_in_turn(item: Item) -> Result:
            has_turn.wait(_LONGEST_WAIT if self.in_turns else 0)
            return work(item)

        def results_until(most_images: int, most_pixels: int) -> Iterator[Result]:
            while len(pending) > most_images or sum(pixels for _, pixels in pending) > most_pixels:
                if self.in_turns:
                    has_turn.set()
                    wait([future for future, _ in pending])
                    has_turn.clear()
                    most_images = 0
                yield pending.popleft()[0].result()

        with ThreadPoolExecutor(self.count) as pool:
            try:
                for item in items:
                    if (pixels := pixels_of(item)) > _MOST_PIXELS // 2:
                        yield from results_until(0, 0)
                        yield work(item)
                    else:
                        pending.append((pool.submit(work_in_turn, item), pixels))
                        yield from results_until(self.depth - 1, _MOST_PIXELS - pixels)
                yield from results_until(0, 0)
            finally:
                has_turn.set()
