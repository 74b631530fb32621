"""Noticing that training waits for its images."""

from collections.abc import Iterator
from time import monotonic
from typing import TypeVar

import torch

from detector.runtime.log import ANY_RANK, log

Item = TypeVar("Item")
_LEAST_SECONDS, _LEAST_SHARE = 10, 0.2


def noting_waits(loader: Iterator[Item], device: torch.device, workers: int) -> Iterator[Item]:
    """The loader's items. If the device is often idle when one arrives, that is said once."""
    yield next(loader)  # which waits for the workers to start
    began = asked = monotonic()
    waited = 0.0
    for item in loader:
        now = monotonic()
        if device.type != "cuda" or torch.cuda.current_stream(device).query():  # the host runs ahead of a GPU
            waited += now - asked
        if waited > max(_LEAST_SECONDS, _LEAST_SHARE * (now - began)):
            log.warning(
                f"Training waits for its images, up to {waited / (now - began):.0%} of the time, with data.workers="
                f"{workers}. Raise that if cores are free, or use smaller copies of the images or a faster disk.",
                extra=ANY_RANK,
            )
            yield item
            yield from loader
            return
        yield item
        asked = monotonic()
