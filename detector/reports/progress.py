"""Progress on the screen: a bar in a terminal, and plain lines in a log file."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
_SECONDS_BETWEEN_LINES = 30


class ProgressBar:
    def __init__(self, title: str, total: int, done: int = 0, visible: bool = True, leave: bool = True) -> None:
        self.title, self.total, self.done, self.visible = title, total, done, visible
        self._first, self._start = done, time.monotonic()
        layout = "{desc} {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"
        hidden = not (visible and sys.stderr.isatty())
        self._bar = tqdm(
            desc=title,
            total=total,
            initial=done,
            bar_format=layout,
            disable=hidden,
            leave=leave,
            dynamic_ncols=True,
            smoothing=0,
        )

    def advance(self) -> None:
        self.done += 1
        self._bar.update()
        if self.done == self._first + 1:  # the first item also builds kernels and starts workers, so it sets no pace
            self._start = time.monotonic()
            self._bar.initial, self._bar.start_t = self.done, time.time()

    def show(self, status: str = "") -> None:
        if not self._bar.disable:
            self._bar.set_postfix_str(status)
        elif self.visible:
            parts = [f"{self.title} {self.done}/{self.total}", status]
            if (timed := self.done - self._first - 1) > 0:
                left = (time.monotonic() - self._start) / timed * (self.total - self.done)
                parts.append(f"{tqdm.format_interval(left)} left")
            self.write(", ".join(filter(None, parts)))

    def write(self, text: str) -> None:
        if not self.visible:
            return
        try:
            tqdm.write(text)
            sys.stdout.flush()
        except OSError:  # Ctrl-C also ends a `tee` that reads this, and the run has yet to save
            _discard_output()

    def close(self) -> None:
        self._bar.close()


def _discard_output() -> None:
    """From now on stdout goes nowhere, and stderr too if it is the same pipe or file."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2) if os.path.sameopenfile(1, 2) else (1,):
        os.dup2(nowhere, stream)
    os.close(nowhere)


def track(items: Sequence[Item], title: str, visible: bool = True) -> Iterator[Item]:
    bar, shown = ProgressBar(title, len(items), visible=visible, leave=False), time.monotonic()
    try:
        for item in items:
            yield item
            bar.advance()
            if time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
                bar.show()
                shown = time.monotonic()
    finally:
        bar.close()
