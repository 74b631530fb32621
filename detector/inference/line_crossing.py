"""Telling when an object crosses a line."""

import math
from collections.abc import Sequence

Box = Sequence[float]  # x1, y1, x2, y2


class Line:
    """A segment from x1, y1 to x2, y2. Its directions are the picture's, whichever end comes first."""

    def __init__(self, ends: Sequence[float]) -> None:
        self.ends = x1, y1, x2, y2 = ends
        self.length = math.hypot(x2 - x1, y2 - y1)
        self._along = x, y = (x2 - x1) / self.length, (y2 - y1) / self.length
        is_level = abs(x) >= abs(y)
        self.directions = ("up", "down") if is_level else ("left", "right")
        sign = math.copysign(1, x if is_level else -y)
        self._across = -y * sign, x * sign  # towards the second direction

    def place_of(self, box: Box) -> tuple[float, float]:
        """Return how far the box's centre lies along the line, and how far across it."""
        x, y = (box[0] + box[2]) / 2 - self.ends[0], (box[1] + box[3]) / 2 - self.ends[1]
        return x * self._along[0] + y * self._along[1], x * self._across[0] + y * self._across[1]

    def reach_of(self, box: Box) -> float:
        """Return how far across the line the box reaches from its centre."""
        return ((box[2] - box[0]) * abs(self._across[0]) + (box[3] - box[1]) * abs(self._across[1])) / 2


class LineWatch:
    """Follows one object. It crosses when its centre does, but then not again until its box has been clear of the line.

    So an object that jitters on the line crosses once, and one that only ever stands on it does not.
    """

    def __init__(self, line: Line, box: Box) -> None:
        self._line, self._place = line, line.place_of(box)
        self._side = self._place[1] > 0  # on which it is counted
        self._has_been_clear = abs(self._place[1]) > line.reach_of(box)
        self._passed_between_ends = False

    def moved_to(self, box: Box) -> str | None:
        """Return the direction, if it has now crossed."""
        (last_along, last_across), (along, across) = self._place, self._line.place_of(box)
        self._place, side, is_clear = (along, across), across > 0, abs(across) > self._line.reach_of(box)
        if side != (last_across > 0):
            passed_at = last_along + (along - last_along) * last_across / (last_across - across)
            self._passed_between_ends = 0 <= passed_at <= self._line.length
        if side == self._side or not (self._has_been_clear or is_clear):
            self._has_been_clear |= is_clear
            return None
        self._side, self._has_been_clear = side, is_clear
        return self._line.directions[side] if self._passed_between_ends else None
