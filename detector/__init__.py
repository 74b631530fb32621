"""Faster R-CNN / DCN in half precision. The names here and in `detector.ops` are the public interface."""

from typing import TYPE_CHECKING, Any

from detector.errors import UserError

if TYPE_CHECKING:
    from detector.api import (
        FasterRCNN,
        build,
        check_data,
        draw,
        evaluate,
        export,
        from_torchvision,
        load,
        predict,
        save,
        stream,
        train,
    )
    from detector.portable.masks import Masks

__all__ = [
    "FasterRCNN",
    "Masks",
    "UserError",
    "build",
    "check_data",
    "draw",
    "evaluate",
    "export",
    "from_torchvision",
    "load",
    "predict",
    "save",
    "stream",
    "train",
]
__version__ = "0.4.0"


def __getattr__(name: str) -> Any:
    """Imports torch on first use, so that `detector --help` does not."""
    import importlib

    if name == "Masks":
        return importlib.import_module("detector.portable.masks").Masks
    if name in __all__:
        return getattr(importlib.import_module("detector.api"), name)
    if name == "ops":
        return importlib.import_module("detector.ops")
    raise AttributeError(f"module 'detector' has no attribute '{name}'")
