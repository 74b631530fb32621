"""What a stored file says besides its tensors. docs/formats.md describes it."""

from pathlib import Path

from .errors import UserError
from .migration import FORMAT_VERSION


def require_known_format(version: object, path: Path) -> None:
    if type(version) is not int or version < 1:
        raise UserError(f"{path} has no valid format version: {version!r}.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}.\n"
            "Upgrade amp-detector to open it."
        )
