"""Asking a long job to stop. The command line turns signals into such requests."""

import signal

from detector.errors import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stop:
    """While `deferred`, a request is only noted, so that the job can first save its work. Otherwise it raises."""

    def __init__(self) -> None:
        self.deferred = False
        self.signal = 0  # the number of the last one received

    def request(self, number: int) -> None:
        insists = number == self.signal == signal.SIGINT
        self.signal = number
        if insists or not self.deferred:
            raise Interrupted(number)
