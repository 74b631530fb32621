"""Turning signals into requests to stop."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from detector.runtime.stop import STOP_SIGNALS, Stop


@contextmanager
def stop_on_signals() -> Iterator[Stop]:
    stop = Stop()
    # A job under nohup has to outlive its terminal.
    numbers = [one for one in STOP_SIGNALS if one.name != "SIGHUP" or signal.getsignal(one) != signal.SIG_IGN]
    previous = {number: signal.signal(number, lambda number, _: stop.request(number)) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
