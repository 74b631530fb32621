"""Ctrl-C and SIGTERM."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from detector.errors import Interrupted


class Signals:
    """While `deferred`, a signal is only noted, so that the step can end and be saved. Otherwise it raises."""

    def __init__(self) -> None:
        self.deferred, self.received = False, 0

    def handle(self, number: int, frame: object) -> None:
        insists = number == self.received == signal.SIGINT
        self.received = number
        if insists or not self.deferred:
            raise Interrupted(number)


@contextmanager
def caught_signals() -> Iterator[Signals]:
    signals = Signals()
    previous = {number: signal.signal(number, signals.handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield signals
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
