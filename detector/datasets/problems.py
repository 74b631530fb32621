"""Counting what was repaired, so that each kind of fault is said once."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np


class Problems:
    """Counts the faults of each kind, and keeps the first example."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, object] = {}

    def add(self, kind: str, example: object, count: int = 1) -> None:
        self._counts[kind] += count
        self._first.setdefault(kind, example)

    def add_where(self, kind: str, mask: np.ndarray, describe: Callable[[int], object]) -> None:
        """Count a fault wherever `mask` is true. `describe` names the first by its index."""
        if mask.any():
            self.add(kind, describe(int(mask.argmax())), int(mask.sum()))

    def lines(self, split: str) -> list[str]:
        return [
            f"{split}: {kind}: {count:,} ({'first: ' if count > 1 else ''}{self._first[kind]})"
            for kind, count in self._counts.items()
        ]


def some(items: Sequence[object], separator: str = ", ", most: int = 10) -> str:
    """Join the first few items, and give the number of the rest."""
    rest = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return separator.join([*map(str, items[:most]), *rest])
