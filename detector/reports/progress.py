"""Progress on the screen: a bar in a terminal, and plain lines in a log file or a notebook."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TypeVar

from tqdm import tqdm

from detector.runtime.log import log

Item = TypeVar("Item")
_BAR = "{desc} {n_fmt}/{total_fmt} |{bar}| "
_SECONDS_BETWEEN_LINES = 30


class ProgressBar:
    def __init__(self, title: str, total: int | None, done: int = 0, visible: bool = True, leave: bool = True) -> None:
        self.title, self.total, self.done = title, total, done
        self._first, self._start = done + 1, time.time()
        hidden = not (visible and sys.stderr.isatty())
        layout = _BAR + "{remaining} left{postfix}"
        self._bar = tqdm(
            None, title, total, leave, initial=done, bar_format=layout, disable=hidden, dynamic_ncols=True, smoothing=0
        )

    def set_total(self, total: int) -> None:
        self.total = self._bar.total = total

    def advance(self) -> None:
        self.done += 1
        self._bar.update()
        if self.done == self._first:  # it also built kernels and started workers, so the pace is timed from here
            self._start = self._bar.start_t = time.time()
            self._bar.initial = self.done

    def show(self, status: str = "", seconds_left: float | None = None) -> None:
        """Put `status` beside the bar, or without a terminal log a line. `seconds_left` replaces the bar's guess."""
        if not self._bar.disable:
            if seconds_left is not None:
                self._bar.bar_format = _BAR + f"{tqdm.format_interval(seconds_left)} left{{postfix}}"
            self._bar.set_postfix_str(status)
            return
        if seconds_left is None and self.total and self.done > self._first:
            seconds_left = (time.time() - self._start) / (self.done - self._first) * (self.total - self.done)
        time_left = "" if seconds_left is None else f"{tqdm.format_interval(seconds_left)} left"
        log.info(", ".join(filter(None, [f"{self.title} {self.done}/{self.total or '?'}", status, time_left])))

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
