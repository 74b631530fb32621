"""What a run writes to TensorBoard, and passes on to `train.loggers`.

SummaryWriter would meet a full disk in its own thread, so this writes at once.
"""

import io
import time
from collections.abc import Mapping, Sequence

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from detector.config.keys import flatten, to_dict
from detector.config.training import RunConfig
from detector.reports.loggers import Logger
from detector.runtime.outputs import Outputs

EVENTS = "events.out.tfevents."
_PICTURE_SIDE = 640


class Board:
    """One events file in a run's folder. Only rank 0 may write."""

    def __init__(self, outputs: Outputs, config: RunConfig) -> None:
        self._outputs, self._config = outputs, config
        self._name = f"{EVENTS}{time.time():.6f}"  # TensorBoard reads them in the order of names
        self._loggers: list[Logger] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: object, *_: object) -> None:
        for logger in self._loggers:
            logger.end(is_complete=error is None)

    def start(self, steps_done: int, logger_runs: dict[str, str]) -> dict[str, str]:
        """Hide what a killed run logged after its last checkpoint. Go on in the loggers' runs, and return their ids."""
        self._append(file_version="brain.Event:2")
        self._append(step=steps_done + 1, session_log=SessionLog(status=SessionLog.START))
        title, keys = self._outputs.folder.absolute().name, flatten(to_dict(self._config))
        for name in dict.fromkeys(self._config.train.loggers):
            self._loggers.append(Logger(name, logger_runs.get(name), title, keys))
        return logger_runs | {logger.name: logger.run_id for logger in self._loggers if logger.run_id}

    def write(self, step: int, scalars: Mapping[str, object], pictures: Sequence[Image.Image] = ()) -> None:
        summary, numbers = Summary(), {tag: value for tag, value in scalars.items() if isinstance(value, int | float)}
        for logger in self._loggers:
            logger.write(step, numbers)
        for tag, value in numbers.items():
            summary.value.add(tag=tag, simple_value=value)
        for number, picture in enumerate(pictures, 1):
            picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
            picture.save(jpeg := io.BytesIO(), "JPEG", quality=90, subsampling=0)
            image = Summary.Image(height=picture.height, width=picture.width, encoded_image_string=jpeg.getvalue())
            summary.value.add(tag=f"detections/{number}", image=image)
        self._append(step=step, summary=summary)

    def _append(self, **event: object) -> None:
        with self._outputs.writing(self._name) as path, path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())
