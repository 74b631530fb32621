"""tracks.csv, with a row for each object of a video, and crossings.csv, with one for each crossing of the line."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from detector.inference.predictor import Prediction
from detector.inference.sources.video import Frame
from detector.inference.tracking import TRACKS, Track
from detector.inference.writers.counts import as_text, csv_file, csv_line
from detector.runtime.outputs import Outputs

TRACKS_CSV, CROSSINGS_CSV = "tracks.csv", "crossings.csv"
_LONGEST_WAIT = 10  # seconds of video for which a crossing waits for its track's final class


class _Crossing(NamedTuple):
    id: int
    name: str
    frame: Frame
    direction: str


class TrackTables:
    """An object is written when its track ends, since only then is its class known. `close` writes the last ones."""

    def __init__(self, outputs: Outputs, has_line: bool) -> None:
        self._tracks = csv_file(outputs, TRACKS_CSV, ["file_name", "track_id", "class", "first_frame", "last_frame"])
        columns = ["file_name", "track_id", "class", "frame", "time", "direction"]
        self._crossings = csv_file(outputs, CROSSINGS_CSV, columns) if has_line else None
        self._video, self._waiting = "", list[_Crossing]()
        self._alive: Mapping[int, Track] = {}
        self._written: Counter[tuple[str, str]] = Counter()

    @contextmanager
    def adding(self, prediction: Prediction) -> Iterator[None]:
        source, found = prediction
        if source.name != self._video:
            self.close()
        if not source.frame:
            yield
            return
        tracks, now = found.of_image[TRACKS], source.frame.time
        known = {**self._alive, **tracks.alive}
        crossings = [one._replace(name=known[one.id].name) if one.id in known else one for one in self._waiting]
        crossings += [_Crossing(id, known[id].name, source.frame, way) for id, way in tracks.crossings.items()]
        may_change = [one.id in tracks.alive and now - one.frame.time < _LONGEST_WAIT for one in crossings]
        settled = [*may_change, True].index(True)  # the rows stay in the order of time
        ended = {id: track for id, track in self._alive.items() if id not in tracks.alive}
        with self._writing(source.name, ended, crossings[:settled]):
            yield
        self._video, self._alive, self._waiting = source.name, tracks.alive, crossings[settled:]

    def close(self) -> None:
        """End the video."""
        if self._alive or self._waiting:
            with self._writing(self._video, self._alive, self._waiting):
                self._alive, self._waiting = {}, []

    def totals(self) -> Counter[tuple[str, str]]:
        """Return what the files hold once they are closed, in the form of `Tracks.totals`."""
        return self._written + _totals(self._alive, self._waiting)

    @contextmanager
    def _writing(self, video: str, ended: Mapping[int, Track], crossings: list[_Crossing]) -> Iterator[None]:
        objects = [(id, as_text(one.name), one.first_frame, one.last_frame) for id, one in sorted(ended.items())]
        passes = [(one.id, as_text(one.name), one.frame.number, one.frame.time, one.direction) for one in crossings]
        with ExitStack() as undone_on_error:
            for file, rows in ((self._tracks, objects), (self._crossings, passes)):
                if file and (rows or not file.length):
                    text = "".join(csv_line([as_text(video), *row]) for row in rows)
                    undone_on_error.enter_context(file.adding(text))
            yield
        self._written.update(_totals(ended, crossings))


def describe(totals: Mapping[tuple[str, str], int], of_crossings: bool) -> list[str]:
    """Give a text for each class, such as "4 car", or of crossings "car 2 down, 1 up"."""
    if not of_crossings:
        return [f"{count:,} {name}" for (name, direction), count in sorted(totals.items()) if not direction]
    ways: dict[str, list[str]] = {}
    for (name, direction), count in sorted(totals.items()):
        if direction:
            ways.setdefault(name, []).append(f"{count:,} {direction}")
    return [f"{name} {', '.join(counts)}" for name, counts in ways.items()]


def _totals(tracks: Mapping[int, Track], crossings: list[_Crossing]) -> Counter[tuple[str, str]]:
    return Counter([*((one.name, "") for one in tracks.values()), *((one.name, one.direction) for one in crossings)])
