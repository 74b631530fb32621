"""Where a run's wall time goes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic
from typing import TypeVar

from detector.runtime.log import ANY_RANK, log

Item = TypeVar("Item")
_MIN_SECONDS, _MIN_SHARE = 10, 0.2  # of waiting, before it is worth a warning
PHASES = {
    "start_up": "start-up",
    "steps": "steps",
    "data": "waiting for data",
    "validation": "validation",
    "saving": "saving",
}


class Stopwatch:
    """Counts every second since it was made towards one phase, at first `start_up`."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._phase, self._since = "start_up", monotonic()

    def add_earlier(self, seconds: Mapping[str, float]) -> None:
        """Count in the time of a run before it was resumed."""
        for phase in PHASES:
            self._seconds[phase] += seconds.get(phase, 0.0)

    def switch_to(self, phase: str) -> None:
        now = monotonic()
        self._seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        outer = self._phase
        self.switch_to(phase)
        try:
            yield
        finally:
            self.switch_to(outer)

    def waiting_for(self, loader: Iterator[Item], is_idle: Callable[[], bool], workers: int) -> Iterator[Item]:
        """Yield the loader's items, count the time that the device is idle for them, and warn once if that is much."""
        with self.timing("start_up"):  # of the workers
            first = next(loader)
        yield first
        began = asked = monotonic()
        waited, warned = 0.0, False
        for item in loader:
            now = monotonic()
            if is_idle():  # while a GPU still has work queued, the wait has cost nothing
                waited += now - asked
                self._seconds["steps"] -= now - asked
                self._seconds["data"] += now - asked
            if not warned and waited > max(_MIN_SECONDS, _MIN_SHARE * (now - began)):
                warned = True
                log.warning(
                    f"Training waits for its images, up to {waited / (now - began):.0%} of the time, with data.workers="
                    f"{workers}. Raise that if cores are free, or use smaller copies of the images or a faster disk.",
                    extra=ANY_RANK,
                )
            yield item
            asked = monotonic()

    def seconds(self) -> dict[str, float]:
        self.switch_to(self._phase)
        return dict(self._seconds)

    def in_steps(self) -> float:
        """Return the time of the steps with their wait for data, without evaluations and saves."""
        seconds = self.seconds()
        return seconds["steps"] + seconds["data"]

    def total(self) -> float:
        return sum(self.seconds().values())

    def describe(self) -> str:
        seconds = self.seconds()
        parts = ", ".join(f"{title} {_duration(seconds[phase])}" for phase, title in PHASES.items())
        return f"Took {_duration(sum(seconds.values()))}: {parts}."


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.1f} min"
