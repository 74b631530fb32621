"""Where the package keeps its own files and its cache."""

import os
from pathlib import Path


def shipped_folder(name: str) -> Path:
    """`kernels` or `configs`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def cache_folder() -> Path:
    if chosen := os.environ.get("DETECTOR_CACHE"):
        return Path(chosen)
    # Unlike Path.home(), this does not raise for a container's user who has no home.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "amp-detector"  # noqa: PTH111
