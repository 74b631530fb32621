"""Noticing that training waits for its images."""

from collections.abc import Iterator
from time import monotonic
from typing import TypeVar

import torch

from detector.runtime.log import ANY_RANK, log
from detector.training.timing import Stopwatch

Item = TypeVar("Item")
_MIN_SECONDS, _MIN_SHARE = 10, 0.2  # of waiting, before it is worth a warning


def measure_data_wait(
    loader: Iterator[Item], device: torch.device, workers: int, stopwatch: Stopwatch
) -> Iterator[Item]:
    """Yield the loader's items, count the time that the device is idle for them, and warn once if that is much."""
    with stopwatch.timing("start_up"):  # of the workers
        first = next(loader)
    yield first
    began = asked = monotonic()
    waited, warned = 0.0, False
    for item in loader:
        now = monotonic()
        # The host runs ahead of a GPU. While that still has work queued, the wait has cost nothing.
        if device.type != "cuda" or torch.cuda.current_stream(device).query():
            waited += now - asked
            stopwatch.count_as_waiting(now - asked)
        if not warned and waited > max(_MIN_SECONDS, _MIN_SHARE * (now - began)):
            warned = True
            log.warning(
                f"Training waits for its images, up to {waited / (now - began):.0%} of the time, with data.workers="
                f"{workers}. Raise that if cores are free, or use smaller copies of the images or a faster disk.",
                extra=ANY_RANK,
            )
        yield item
        asked = monotonic()
