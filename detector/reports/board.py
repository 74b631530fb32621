"""What a run writes to TensorBoard. SummaryWriter would meet a full disk in its own thread, so this writes at once."""

import io
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from detector.errors import UserError

_PICTURE_SIDE = 640


class Board:
    """One events file in a run's folder. Only rank 0 may write."""

    def __init__(self, folder: Path) -> None:
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # TensorBoard reads the files in the order of their names
        self._path = folder / f"events.out.tfevents.{seconds}.{nanoseconds:09}"

    def start(self, steps_done: int) -> None:
        """Hides what a killed run logged after its last checkpoint."""
        restart = Event(step=steps_done + 1, session_log=SessionLog(status=SessionLog.START))
        self._append(Event(file_version="brain.Event:2"), restart)

    def write(self, step: int, scalars: Mapping[str, object], pictures: Sequence[Image.Image] = ()) -> None:
        summary = Summary()
        for tag, value in scalars.items():
            if isinstance(value, int | float):
                summary.value.add(tag=tag, simple_value=value)
        for number, picture in enumerate(pictures, 1):
            summary.value.add(tag=f"detections/{number}", image=_encoded(picture))
        self._append(Event(step=step, summary=summary))

    def _append(self, *events: Event) -> None:
        try:
            with self._path.open("ab") as file:
                for event in events:
                    event.wall_time = time.time()
                    RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            raise UserError(
                f"Cannot write TensorBoard events to {self._path.parent}: {error.strerror}. "
                "The saved checkpoints are unchanged.\nFree some space, then resume."
            ) from error


def _encoded(picture: Image.Image) -> Summary.Image:
    picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=90, subsampling=0)
    return Summary.Image(
        height=picture.height, width=picture.width, colorspace=3, encoded_image_string=buffer.getvalue()
    )
