"""Writing files so that a crash or a full disk never leaves half of one."""

import errno
import json
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from detector.errors import UserError

# Windows gives "access denied" or "sharing violation" for replacing a file that any program has open.
_FILE_IN_USE = 5, 32
_RETRY_DELAYS = 0.1, 0.2, 0.5, 1, 2, 4, 8  # seconds


def partial_path(path: Path) -> Path:
    """A name may be as long as a name can be, so a long one's start is replaced by a checksum."""
    name = path.name if len(path.name) <= 50 else f"{zlib.crc32(os.fsencode(path.name)):08x}{path.name[-42:]}"
    return path.with_name(f".partial-{name}")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It replaces `path` only if the block ends without an error."""
    partial = partial_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.unlink(missing_ok=True)  # a link of that name would be written through
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            _replace_when_free(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        kept = " The earlier file is unchanged." if os.path.isfile(path) else ""  # noqa: PTH113 (it never raises)
        raise write_error(path, error, kept) from error


def _replace_when_free(source: Path, target: Path) -> None:
    """Rename `source` to `target`. On Windows, wait for a reader such as a virus scanner to close them."""
    for delay in _RETRY_DELAYS:
        try:
            source.replace(target)
            return
        except OSError as error:
            if not _is_in_use(error):
                raise
        time.sleep(delay)
    source.replace(target)


def _is_in_use(error: OSError) -> bool:
    return getattr(error, "winerror", None) in _FILE_IN_USE


def write_error(what: object, error: OSError, remark: str = "") -> UserError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        advice = "Free some space, or set output= to another folder."
    elif _is_in_use(error):
        advice = "Close any program that has it open, or set output= to another folder."
    else:
        advice = "Set output= to another folder."
    return UserError(f"Cannot write {what}: {error.strerror or error}.{remark}\n{advice}")


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n")


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        # A file name that is not valid UTF-8 holds lone surrogates, which this turns into JSON's own escapes.
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
