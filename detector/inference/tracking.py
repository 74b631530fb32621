"""The stage between the predictor and the writers that follows objects from frame to frame.

ByteTrack, from Roboflow's `trackers`, links the boxes. What is ours is when a track counts, and under which class.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from detector.errors import UserError
from detector.inference.line_crossing import Box, Line, LineWatch
from detector.inference.predictor import Prediction, Predictor
from detector.inference.sources.inputs import Input
from detector.inference.sources.video import DEFAULT_RATE, Frame
from detector.portable.detections import Detections
from detector.runtime.log import log

TRACKS = "detector.tracks"  # the key of a frame's `Tracks` in its detections' `of_image`

_LOWEST_SCORE = 0.1  # of a detection that continues a track, as in ByteTrack's paper
_LOST_SECONDS, _LOST_FRAMES = 1.0, 3  # an object keeps its id if it is seen again within either
# The library gives each frame the same leeway for a change of speed, and scales that by the frames' times. At a
# video's full rate, a box that shrinks as it is covered would send its track astray.
_FILTER_RATE = 7  # frames a second, or a quarter of a faster video's
_BOX_MARGIN = 0.7  # of its sides, by which a box grows for matching, so that a fast or turning object is not lost
_SPARSE_INTERVAL = 0.15  # seconds between frames, from which two sure detections confirm a track, and not three
_DOUBT_SECONDS = 0.4  # after which a doubtful box is believed
_TRAIL_SECONDS, _TRAIL_POINTS = 1.0, 30


class Track(NamedTuple):
    name: str  # of the class that it has had most
    first_frame: int
    last_frame: int
    trail: tuple[tuple[float, float], ...]  # its latest centres


class Tracks(NamedTuple):
    """What is known of a video at one of its frames."""

    alive: Mapping[int, Track]  # by id; also those that are hidden now
    crossings: Mapping[int, str]  # the direction of each that crosses in this frame, by id
    totals: Mapping[tuple[str, str], int]  # so far: crossings by class and direction, and under "" the objects
    line: Line | None


class Tracking:
    """Adds the column `track_ids`, and gives each tracked detection its track's class.

    It lowers the threshold of the predictor's model. What lies under the former one stays only as part of a track.
    """

    def __init__(self, predictor: Predictor, line: Sequence[float] | None) -> None:
        try:
            import trackers  # noqa: F401
        except ImportError as error:
            remedy = "Run: pip install trackers"
            if error.name != "trackers":
                remedy = f"It fails to load: {error}. On a server, OpenCV may need: apt-get install libgl1 libglib2.0-0"
            raise UserError(f"Tracking needs Roboflow's trackers, 2.6 or later. {remedy}") from error
        config = predictor.model.config
        self._classes, self._line = predictor.classes, Line(line) if line else None
        self._sure_score, self._kept_score, self._nms_iou = (
            predictor.counted_score,
            config.score_threshold,
            config.nms_iou,
        )
        predictor.model.config = replace(config, score_threshold=min(config.score_threshold, _LOWEST_SCORE))

    def follow(self, predictions: Iterable[Prediction]) -> Iterator[Prediction]:
        """Start afresh with each video. Images from memory are taken for the frames of one, and photos have no ids."""
        video, path, has_noted_photo = None, None, False
        for source, found in predictions:
            if source.path and not source.frame:
                if not has_noted_photo:
                    log.warning(f"Photos, such as {source.path}, are not tracked.")
                video, has_noted_photo = None, True
                found = found.with_columns(track_ids=np.full(len(found), -1, np.int64))
            else:
                if video is None or source.path != path or (source.frame and source.frame.number == 0):
                    video, path = self._start(source), source.path
                found = video.add(found, source.frame)
            yield Prediction(source, found.select((found.scores > self._kept_score) | (found.extra["track_ids"] >= 0)))

    def _start(self, first: Input) -> "_VideoTracker":
        height, width = first.image.original_size
        if self._line:
            x1, y1, x2, y2 = self._line.ends
            if min(x1, x2) >= width or min(y1, y2) >= height or max(x1, x2) <= 0 or max(y1, y2) <= 0:
                log.warning(f"line lies outside {first.path or 'the frames'}, of {width}x{height}, so nothing crosses.")
        interval = first.frame.interval if first.frame else 1 / DEFAULT_RATE
        return _VideoTracker(interval, self._sure_score, self._nms_iou, self._classes, self._line)


@dataclass
class _Object:
    """What we know of one of the library's tracks."""

    first_frame: int
    watch: LineWatch | None
    last_frame: int = 0
    sure_time: float = 0  # of its last sure detection
    id: int = -1  # until it is confirmed
    votes: Counter[int] = field(default_factory=Counter)  # its sure detections, by label
    crossed: Counter[str] = field(default_factory=Counter)  # by direction
    trail: deque[tuple[float, float, float]] = field(default_factory=lambda: deque(maxlen=_TRAIL_POINTS))  # time, x, y

    @property
    def label(self) -> int:
        return max(self.votes, key=self.votes.__getitem__)


def _is_confirmed(sure_frames: int, interval: float, box: Box, known: np.ndarray) -> bool:
    """The library alone would confirm a false alarm in one frame by any faint box in the next."""
    if sure_frames < (2 if interval >= _SPARSE_INTERVAL else 3):
        return False
    # A new box on a known object is mostly of its part, or of it and its neighbour.
    shared = (np.minimum(known[:, 2:], box[2:]) - np.maximum(known[:, :2], box[:2])).clip(min=0).prod(1)
    smaller = np.minimum((known[:, 2:] - known[:, :2]).prod(1), (box[2] - box[0]) * (box[3] - box[1]))
    return sure_frames * interval >= _DOUBT_SECONDS or not (shared > smaller / 2).any()


class _VideoTracker:
    """Keeps nothing of an object that is gone but its share in the totals."""

    def __init__(
        self, interval: float, sure_score: float, nms_iou: float, classes: Sequence[str], line: Line | None
    ) -> None:
        from trackers import BIoU, ByteTrackTracker

        self._interval, self._sure_score, self._nms_iou = interval, sure_score, nms_iou
        self._classes, self._line = classes, line
        self._tracker = ByteTrackTracker(
            frame_rate=min(1 / interval, max(_FILTER_RATE, 1 / interval / 4)),
            track_activation_threshold=sure_score,
            high_conf_det_threshold=sure_score,
            iou=BIoU(_BOX_MARGIN),
        )
        self._objects: dict[Any, _Object] = {}  # by the library's track
        self._times: deque[float] = deque(maxlen=_LOST_FRAMES + 1)  # of the latest frames
        self._ended: Counter[tuple[str, str]] = Counter()
        self._frame_count = self._last_id = 0

    def add(self, found: Detections, frame: Frame | None) -> Detections:
        frame = frame or Frame(self._frame_count, self._frame_count * self._interval, self._interval)
        self._frame_count += 1
        self._times.append(frame.time)
        gap = frame.time - self._times[-2] if len(self._times) > 1 else self._interval
        ids, labels, crossings = np.full(len(found), -1, np.int64), found.labels.copy(), {}
        tracks = self._link(found, frame.time)
        known = found.boxes[[row for row, key in tracks.items() if key in self._objects and self._objects[key].id >= 0]]
        for row, track in tracks.items():
            box: Box = found.boxes[row].tolist()
            if (one := self._objects.get(track)) is None:
                one = self._objects[track] = _Object(frame.number, LineWatch(self._line, box) if self._line else None)
            one.last_frame = frame.number
            one.trail.append((frame.time, (box[0] + box[2]) / 2, (box[1] + box[3]) / 2))
            if found.scores[row] >= self._sure_score or not one.votes:
                one.sure_time = frame.time
                one.votes[int(labels[row])] += 1
            if one.id < 0 and _is_confirmed(one.votes.total(), gap, box, known):
                one.id = self._last_id = self._last_id + 1
            if one.id >= 0:
                ids[row], labels[row] = one.id, one.label
                # While an object is hidden for a moment, its track may stray to faint boxes nearby.
                may_be_stray = 0 < frame.time - one.sure_time < _DOUBT_SECONDS
                if one.watch and not may_be_stray and (direction := one.watch.moved_to(box)):
                    crossings[one.id] = direction
                    one.crossed[direction] += 1
        found = found.with_columns(labels=labels, track_ids=ids)
        return replace(found, of_image={**found.of_image, TRACKS: self._tracks(frame.time, crossings)})

    def _link(self, found: Detections, time: float) -> dict[int, Any]:
        """Return by row the library's track of each detection that continues or starts one."""
        import supervision

        is_usable = (found.scores >= min(_LOWEST_SCORE, self._sure_score)) & np.isfinite(found.boxes).all(1)
        boxes = found.with_columns(masks=None, rows=np.arange(len(found))).select(is_usable)
        # A model that wavers between classes gives a box for each.
        boxes = boxes.without_duplicates(self._nms_iou, across_classes=True)
        # Where frames lie seconds apart, the library's limit in seconds alone would end every track at once.
        self._tracker.maximum_time_without_update = max(_LOST_SECONDS, time - self._times[0]) + 1e-4
        given = supervision.Detections(boxes.boxes, confidence=boxes.scores, data={"rows": boxes.extra["rows"]})
        linked = self._tracker.update(given, timestamp=time)
        assert linked.tracker_id is not None
        rows = dict(zip(linked.tracker_id.tolist(), linked.data.get("rows", [])))
        tracks = {}
        for track in self._tracker.tracks:
            if track.tracker_id < 0:  # it has no id in its first frame, but its box is the detection's
                tracks[boxes.extra["rows"][np.abs(boxes.boxes - track.get_state_bbox()).sum(1).argmin()]] = track
            elif track.tracker_id in rows:
                tracks[rows[track.tracker_id]] = track
        return tracks

    def _tracks(self, time: float, crossings: Mapping[int, str]) -> Tracks:
        for track in self._objects.keys() - set(self._tracker.tracks):
            self._tally(self._objects.pop(track), self._ended)
        alive, totals = {}, self._ended.copy()
        for one in self._objects.values():
            self._tally(one, totals)
            if one.id >= 0:
                trail = tuple((x, y) for seen, x, y in one.trail if time - seen <= _TRAIL_SECONDS)
                alive[one.id] = Track(self._classes[one.label - 1], one.first_frame, one.last_frame, trail)
        return Tracks(alive, crossings, totals, self._line)

    def _tally(self, one: _Object, totals: Counter[tuple[str, str]]) -> None:
        if one.id >= 0:
            for direction, count in {"": 1, **one.crossed}.items():
                totals[self._classes[one.label - 1], direction] += count
