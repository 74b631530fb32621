"""The record of the files that a command wrote in its output folder, by which they are known again.

A file has a line, which is added before the file is written and then updated in place. So the record is true after
`kill -9` and on a full disk, and a further file costs the same however many there are.
"""

import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

from detector.runtime.files import partial_path, write_text

RECORDS = ".detector"  # the subfolder for the records and the locks
_SMALL = 1 << 16  # bytes. Such a file is simply read, whatever its time says
_UNKNOWN = -1


class _Entry(NamedTuple):
    size: int = _UNKNOWN
    time: int = _UNKNOWN  # of the last change, in ns. It saves reading a large file, until that is copied
    checksum: int = _UNKNOWN  # of a large file that grows, taken only at the end


class Record:
    def __init__(self, folder: Path, command: str) -> None:
        self.folder, self.command, self.path = folder, command, folder / RECORDS / f"{command}.files"
        self.open: dict[str, int | None] = {}  # the files that are being written, and the inode that each had
        self._entries: dict[str, _Entry] = {}
        self._offsets: dict[str, int] = {}
        self._length, self._is_edited = 0, False
        for line in self.path.read_bytes().split(b"\n")[:-1] if self.path.is_file() else []:
            with suppress(ValueError, TypeError):  # a damaged line's file counts as the user's
                is_open, size, time, checksum, name = json.loads(line)
                if is_inside(name):
                    self._entries[name], self._offsets[name] = _Entry(size, time, checksum), self._length
                    self.open.update({name: None} if is_open else {})
            self._length += len(line) + 1

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def is_unchanged(self, name: str, if_open: bool = True) -> bool:
        """Whether the file is there as it was written. `if_open` answers for one whose writing has not ended."""
        if name not in self._entries or (path := self.folder / name).is_symlink() or not path.is_file():
            return False
        if name in self.open and not (if_open and partial_path(path).exists()):
            return if_open
        entry, status = self._entries[name], path.stat()
        if status.st_size != entry.size:
            return False
        return (entry.size > _SMALL and status.st_mtime_ns == entry.time) or _checksum(path) == entry.checksum

    def begin(self, name: str) -> None:
        path = self.folder / name
        inode = path.stat().st_ino if path.exists() else None
        self._store(name, self._entries.get(name, _Entry()), is_open=True)
        self.open[name] = inode

    def end(self, name: str) -> None:
        path, entry, inode = self.folder / name, _Entry(), self.open.get(name)
        if path.is_file():
            status = path.stat()
            entry = self._entries[name]
            if status.st_ino != inode or status.st_size <= _SMALL:
                entry = _Entry(status.st_size, status.st_mtime_ns, _checksum(path))
            elif (status.st_size, status.st_mtime_ns) != (entry.size, entry.time):
                entry = _Entry(status.st_size, status.st_mtime_ns)
        self._store(name, entry, is_open=False)
        self.open.pop(name, None)  # last, so that a file stays ours if this is cut short
        if entry.size == _UNKNOWN:
            self.forget(name)

    def forget(self, name: str) -> None:
        del self._entries[name]

    def recover(self, names: Iterable[str]) -> None:
        """Clear up after a command that was killed while it wrote."""
        cut_short = list(self.open)
        for name in cut_short:
            if self.is_unchanged(name):
                self.end(name)
            else:
                del self.open[name]
                self._store(name, self._entries[name], is_open=False)
        for name in [*cut_short, *names, f"{RECORDS}/{self.path.name}"]:
            with suppress(OSError):
                partial_path(self.folder / name).unlink()
        for name in [name for name in self._entries if not os.path.lexists(self.folder / name)]:
            self.forget(name)

    def close(self) -> None:
        """Add the checksums that were put off, and drop the lines of files that are gone."""
        if not self._is_edited:
            return
        with suppress(OSError, ValueError):  # UserError too. The record holds as it is
            for name, entry in self._entries.items():
                if entry.checksum == _UNKNOWN and self.is_unchanged(name):
                    self._entries[name] = entry._replace(checksum=_checksum(self.folder / name))
            if self._entries:
                lines = (_line(name, entry, name in self.open) for name, entry in self._entries.items())
                write_text(self.path, "".join(lines))
            else:
                self.path.unlink()

    def _store(self, name: str, entry: _Entry, is_open: bool) -> None:
        line, offset = _line(name, entry, is_open).encode(), self._offsets.get(name, self._length)
        self._is_edited = True
        with self.path.open("r+b" if self._length else "wb") as file:
            file.seek(offset)
            file.write(line)
        self._entries[name], self._offsets[name] = entry, offset
        self._length = max(self._length, offset + len(line))


def records_in(folder: Path) -> list[Record]:
    try:
        return [Record(folder, path.stem) for path in sorted((folder / RECORDS).glob("[!.]*.files"))]
    except OSError:  # such as another user's
        return []


def is_inside(name: str) -> bool:
    return not PurePath(name).anchor and ".." not in PurePath(name).parts


def _line(name: str, entry: _Entry, is_open: bool) -> str:
    """A JSON list, whose length depends on the name alone."""
    return f"[{is_open:d},{entry.size:15},{entry.time:20},{entry.checksum:10},{json.dumps(name)}]\n"


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum
