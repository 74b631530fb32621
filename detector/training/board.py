"""What a run writes to TensorBoard."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

from detector.errors import UserError

_PICTURE_SIDE = 640


class Board:
    """With no folder, as on all ranks but the first, it writes nothing."""

    def __init__(self, folder: Path | None, first_step: int) -> None:
        self._folder = folder
        with self._naming_failures():
            # purge_step hides what a killed run logged after its last checkpoint.
            self._writer = SummaryWriter(str(folder), purge_step=first_step + 1) if folder else None

    def write(self, step: int, scalars: Mapping[str, object], pictures: Sequence[Image.Image] = ()) -> None:
        if self._writer is None:
            return
        with self._naming_failures():
            for tag, value in scalars.items():
                if isinstance(value, int | float):
                    self._writer.add_scalar(tag, value, step)
            for number, picture in enumerate(pictures, 1):
                picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
                self._writer.add_image(f"detections/{number}", np.array(picture), step, dataformats="HWC")
            self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            with self._naming_failures():
                self._writer.close()

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._writer = None
            raise UserError(
                f"Cannot write TensorBoard events to {self._folder}: {error.strerror}. "
                "The saved checkpoints are unchanged.\nFree some space, then resume."
            ) from error
