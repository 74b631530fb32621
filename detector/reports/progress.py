"""Progress on the screen: a bar in a terminal, and plain lines in a log file or a notebook."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TypeVar

from tqdm import tqdm

from detector.runtime.log import log

Item = TypeVar("Item")
_BAR = "{desc} {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"
_SECONDS_BETWEEN_LINES = 30


class ProgressBar:
    def __init__(self, title: str, total: int, done: int = 0, visible: bool = True, leave: bool = True) -> None:
        self.title, self.total, self.done = title, total, done
        self._first, self._start = done + 1, time.time()
        hidden = not (visible and sys.stderr.isatty())
        self._bar = tqdm(
            None, title, total, leave, initial=done, bar_format=_BAR, disable=hidden, dynamic_ncols=True, smoothing=0
        )

    def advance(self) -> None:
        self.done += 1
        self._bar.update()
        if self.done == self._first:  # it also built kernels and started workers, so the pace is timed from here
            self._start = self._bar.start_t = time.time()
            self._bar.initial = self.done

    def show(self, status: str = "") -> None:
        """Put `status` beside the bar, or without a terminal log a line."""
        if not self._bar.disable:
            self._bar.set_postfix_str(status)
            return
        parts = [f"{self.title} {self.done}/{self.total}", status]
        if self.done > self._first:
            seconds_each = (time.time() - self._start) / (self.done - self._first)
            parts.append(f"{tqdm.format_interval(seconds_each * (self.total - self.done))} left")
        log.info(", ".join(filter(None, parts)))

    def close(self) -> None:
        self._bar.close()


def track(items: Sequence[Item], title: str, visible: bool = True) -> Iterator[Item]:
    with closing(ProgressBar(title, len(items), visible=visible, leave=False)) as bar:
        shown = time.monotonic()
        for item in items:
            yield item
            bar.advance()
            if visible and time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
                bar.show()
                shown = time.monotonic()
