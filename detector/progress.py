"""Progress on the screen: a bar in a terminal, and plain lines in a log file."""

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

    def show(self, status: str = "") -> None:
        if not self._bar.disable:
            self._bar.set_postfix_str(status)
        elif self.visible:
            left = (time.monotonic() - self._start) / max(1, self.done - self._first) * (self.total - self.done)
            parts = [f"{self.title} {self.done}/{self.total}", status, f"{tqdm.format_interval(left)} left"]
            print(", ".join(filter(None, parts)), flush=True)

    def write(self, text: str) -> None:
        if self.visible:
            tqdm.write(text)
            sys.stdout.flush()

    def close(self) -> None:
        self._bar.close()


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
