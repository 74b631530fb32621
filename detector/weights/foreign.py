"""`.pt` files that other programs wrote: finding the weights in them, and naming those of other detectors."""

import re
from pathlib import Path
from typing import Any

from detector.errors import UserError

# What training scripts commonly save beside the weights.
_BYSTANDERS = (
    *("argparse.Namespace", "types.SimpleNamespace", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{kind}Path" for module in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
)
_WRAPPERS = ("model", "state_dict", "model_state_dict", "model_state", "net")
# A part of a weight's name that gives the detector away.
_OTHER_DETECTORS = {
    "proposal_generator.rpn_head.": "a Detectron2",
    "backbone.bottom_up.": "a Detectron2",
    "roi_head.bbox_head.": "an MMDetection",
    "neck.lateral_convs.": "an MMDetection",
}


class _Ignored:
    """Takes a bystander's place in the loaded file, so that none of its code runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


STAND_INS: list[Any] = [(_Ignored, name) for name in _BYSTANDERS]  # for torch.serialization.safe_globals


def find_state_dict(content: Any) -> Any:
    """The state dict inside a training script's checkpoint, without the prefix that a module around it adds."""
    while isinstance(content, dict) and (keys := [key for key in _WRAPPERS if isinstance(content.get(key), dict)]):
        content = content[keys[0]]
    if not isinstance(content, dict):
        return content
    matches = (re.match(r"(.*\.)rpn\.(head|conv)\.", str(name)) for name in content)
    prefix = next((match[1] for match in matches if match), "model.")  # as in a LightningModule
    inner = {name.removeprefix(prefix): value for name, value in content.items() if str(name).startswith(prefix)}
    return inner or content


def refuse_other_detectors(path: Path, names: bytes) -> None:
    """`names` holds the names of the file's weights. So do the bytes of a file that cannot be unpickled."""
    for marker, detector in _OTHER_DETECTORS.items():
        if marker.encode() in names:
            raise UserError(
                f"{path} is {detector} checkpoint, whose layers differ from this detector's.\n"
                "Use one of ours, or the weights of torchvision's Faster, Mask or Keypoint R-CNN or of a ResNet."
            )
