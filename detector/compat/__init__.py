"""Our kernels under the names that other detectors import: `dcn_v2` and `mmcv._ext`. See docs/compat.md."""

import sys

from detector.compat.finder import Finder

__all__ = ["install"]


def install() -> None:
    """Make `import dcn_v2` and `import mmcv.ops` work in this process. It imports neither, nor PyTorch."""
    if not any(isinstance(finder, Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, Finder())
