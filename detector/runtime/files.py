"""Stored files: their format version, and writing them so that a crash or a full disk never leaves half of one."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from detector.errors import UserError

# Of checkpoints, exports and a run's config. Raise it only together with a migration from every earlier one.
FORMAT_VERSION = 1


def require_known_format(version: object, path: Path) -> None:
    if type(version) is not int or version < 1:
        raise UserError(f"{path} has no valid format version: {version!r}.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}.\n"
            "Upgrade amp-detector to open it."
        )


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It replaces `path` only if the block ends without an error."""
    partial = path.with_name(f".partial-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        kept = " The earlier file is unchanged." if path.is_file() else ""
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}.{kept}\nFree some space, or set output= to another folder."
        ) from error


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    with atomic_write(path) as partial:
        text = json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False)
        # A file name that is not valid UTF-8 holds lone surrogates, which this turns into JSON's own escapes.
        partial.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
