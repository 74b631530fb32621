"""Adding an image's results to the output folder, so that they are there at once, and gone again if the rest fails."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from detector.errors import UserError
from detector.runtime.files import atomic_write
from detector.runtime.outputs import Outputs

_BLOCK = 1 << 16  # bytes
as_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


class GrowingFile:
    """A text file that is whole after every addition: `head`, all that was added, and `tail`."""

    def __init__(self, outputs: Outputs, name: str, head: str, tail: str = "") -> None:
        self._outputs, self._name, self._head, self._tail = outputs, name, encode(head), encode(tail)
        self.length = 0  # in bytes, without the tail; 0 until the file exists

    def create(self) -> None:
        if not self.length:
            with self._outputs.writing(self._name) as path, atomic_write(path) as partial:
                partial.write_bytes(self._head + self._tail)
            self.length = len(self._head)

    @contextmanager
    def adding(self, text: str) -> Iterator[None]:
        """Add the text, and take it back if that or the block fails."""
        self.create()
        before = self.length
        try:
            self._write_end(before, encode(text))
            yield
        except BaseException:
            with suppress(UserError):
                self._write_end(before, b"")
            raise

    def replace(self, start: int, stop: int, data: bytes) -> None:
        """Replace these bytes of the head. Unless their number stays, that copies the file."""
        self.create()
        with self._outputs.writing(self._name) as path:
            if len(data) == stop - start:
                with path.open("r+b") as file:
                    file.seek(start)
                    file.write(data)
                return
            with atomic_write(path) as partial, path.open("rb") as old, partial.open("wb") as new:
                for _ in range(0, start, _BLOCK):
                    new.write(old.read(min(_BLOCK, start - old.tell())))
                new.write(data)
                old.seek(stop)
                shutil.copyfileobj(old, new)
            self.length += len(data) - (stop - start)

    def _write_end(self, start: int, data: bytes) -> None:
        with self._outputs.writing(self._name) as path, path.open("r+b") as file:
            file.seek(start)
            file.write(data + self._tail)
            file.truncate()
        self.length = start + len(data)


class GrowingList(GrowingFile):
    """A JSON file that ends in a list, with an item on each line."""

    is_empty = True

    @contextmanager
    def adding_items(self, items: Iterable[object]) -> Iterator[None]:
        text = "".join(f",\n{as_json(item)}" for item in items)
        with self.adding(text.removeprefix(",") if self.is_empty else text):
            yield
        self.is_empty &= not text


def object_up_to(list_name: str, fields: Mapping[str, object]) -> str:
    """Return the start of a JSON object: its fields, and the opening of a list."""
    return "{\n" + "".join(f'"{key}": {as_json(value)},\n' for key, value in fields.items()) + f'"{list_name}": ['


@contextmanager
def adding_file(outputs: Outputs, name: str, write: Callable[[Path], object]) -> Iterator[None]:
    """Write a whole file, and remove it if the block fails."""
    with outputs.writing(name) as path, atomic_write(path) as partial:
        write(partial)
    try:
        yield
    except BaseException:
        with suppress(UserError), outputs.writing(name):
            path.unlink()
        raise


def encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a file name that is not valid UTF-8 holds lone surrogates
