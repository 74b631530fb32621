"""Asking a long job to stop. The command line turns signals into such requests."""

import signal

from detector.errors import Interrupted

# Ctrl-C, a scheduler's order, a closed terminal and a scheduler's warning. Windows has only the first two.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, name)]


class Stop:
    """While `deferred`, a request is only noted, so that the job can first save its work. Otherwise it raises."""

    def __init__(self) -> None:
        self.deferred = False
        self.signal = 0  # the number of the last one received

    def request(self, number: int) -> None:
        is_first, second_ctrl_c = self.signal == 0, number == self.signal == signal.SIGINT
        self.signal = number
        if second_ctrl_c or (is_first and not self.deferred):  # a launcher's repeats must not cut the ending short
            raise Interrupted(number)
