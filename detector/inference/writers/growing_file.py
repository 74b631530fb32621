"""A file that results are added to as they come, so that none are kept in memory."""

from contextlib import suppress
from io import FileIO
from pathlib import Path

from detector.runtime.files import write_error


class GrowingFile:
    """A text file that is whole after every `append`: `head`, all that was appended, and `tail`.

    It replaces an earlier file only at the first `append`.
    """

    def __init__(self, path: Path, head: str, tail: str = "") -> None:
        self._path, self._head, self._tail = path, _encode(head), _encode(tail)
        self._file: FileIO | None = None
        self._length = 0  # in bytes, without the tail

    def append(self, text: str) -> None:
        try:
            if self._file is None:
                self._file = FileIO(self._path, "w")
                self._write(self._file, self._head)
            self._write(self._file, _encode(text))
        except OSError as error:
            raise write_error(self._path, error) from error

    def close(self) -> None:
        """Close the file, without any part of an `append` that a full disk or a signal cut short."""
        if self._file is not None:
            with self._file, suppress(OSError):  # `append` has reported it
                self._file.truncate(self._length)
                self._write(self._file, b"")

    def _write(self, file: FileIO, data: bytes) -> None:
        file.seek(self._length)
        rest = data + self._tail
        while rest:
            rest = rest[file.write(rest) :]
        self._length += len(data)


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a file name that is not valid UTF-8 holds lone surrogates
