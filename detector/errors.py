"""The ways in which a command ends early, with a message and no traceback."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from detector.portable.user_error import UserError as UserError


class TrainingFailed(RuntimeError):
    """The run diverged. The message holds the diagnosis; the exit status is 1."""


class Interrupted(BaseException):
    """A signal ended the command. The exit status is 128 plus its number, as a shell's would be."""

    def __init__(self, signal: int, message: str = "Interrupted.") -> None:
        super().__init__(message)
        self.signal = signal


def is_out_of_memory(error: BaseException) -> bool:
    return bool(re.search("MemoryError|out.of.memory|allocate memory|bad_alloc", repr(error), re.IGNORECASE))


@contextmanager
def advice_on_memory(batch_keys: str, setting: str | None = None) -> Iterator[None]:
    """Turns running out of memory, on any device, into a UserError that names the keys to lower."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        advice = f"Lower {batch_keys}, or model.min_size and model.max_size."
        advice += f" {setting} trades time for memory." if setting else ""
        raise UserError(f"out of memory. {advice}\n{str(error)[:200]}") from error
