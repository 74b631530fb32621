"""Where a run's wall time goes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import monotonic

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

    def count_as_waiting(self, seconds: float) -> None:
        """Move that much of the steps' time to the wait for data."""
        self._seconds["steps"] -= seconds
        self._seconds["data"] += seconds

    def seconds(self) -> dict[str, float]:
        self.switch_to(self._phase)
        return dict(self._seconds)

    def total(self) -> float:
        return sum(self.seconds().values())

    def describe(self) -> str:
        seconds = self.seconds()
        parts = ", ".join(f"{title} {_duration(seconds[phase])}" for phase, title in PHASES.items())
        return f"Took {_duration(sum(seconds.values()))}: {parts}."


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.1f} min"
