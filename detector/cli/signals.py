"""Ctrl-C and SIGTERM."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from detector.runtime.stop import STOP_SIGNALS, Stop


@contextmanager
def stop_on_signals() -> Iterator[Stop]:
    stop = Stop()
    previous = {number: signal.signal(number, lambda number, _: stop.request(number)) for number in STOP_SIGNALS}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
