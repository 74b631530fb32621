"""Where the package keeps its own files, its cache and its results."""

import itertools
import os
from datetime import datetime
from pathlib import Path

from detector.errors import UserError


def shipped_folder(name: str) -> Path:
    """`kernels` or `configs`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def cache_folder() -> Path:
    if chosen := os.environ.get("DETECTOR_CACHE"):
        return Path(chosen)
    # Unlike Path.home(), this does not raise for a container's user who has no home.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "amp-detector"  # noqa: PTH111


def output_folder(chosen: str | None) -> Path:
    """The folder that `output=` names, or else a new one under outputs/. It exists afterwards."""
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count():
        folder = Path(chosen).expanduser() if chosen else Path("outputs", f"{stamp}_{attempt}" if attempt else stamp)
        try:
            folder.mkdir(parents=True, exist_ok=bool(chosen))
            break
        except OSError as error:
            if chosen or not folder.is_dir():
                raise UserError(f"Cannot create {folder}: {error.strerror}. Set output= to another folder.") from error
    return folder
