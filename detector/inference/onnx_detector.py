"""An exported ONNX file in the place of the model, so that what is shipped can be scored."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from detector.batch import Batch
from detector.config.layers import override_model
from detector.errors import UserError
from detector.inference.inputs import as_bytes
from detector.model.faster_rcnn import FasterRCNN
from detector.model.mask_head import PaddedMasks
from detector.model.selection import PaddedDetections
from detector.weights.checkpoint import parse_header

_OUTSIDE_THE_GRAPH = ("tile", "tile_overlap", "contrast")
_HEADER_KEYS = ("format_version", "model", "classes", "category_ids", "precision")


class OnnxDetector(nn.Module):
    """Offers the part of `FasterRCNN` that prediction uses, and runs on the CPU."""

    def __init__(self, path: Path, keys: Mapping[str, Any]) -> None:
        super().__init__()
        self._session, metadata = _open(path)
        header = parse_header(metadata, path)
        self.classes, self.category_ids = list(header.classes), list(header.category_ids)
        self.config = override_model(header.model, keys)
        for key in keys:
            stored, wanted = getattr(header.model, key), getattr(self.config, key)
            if not (key in _OUTSIDE_THE_GRAPH or wanted == stored or (key == "score_threshold" and wanted > stored)):
                raise UserError(f"model.{key}={stored} is built into {path}. Export it again with the new value.")

    def forward(self, images: Sequence[Tensor], *, pasted: Literal[False] = False) -> list[dict[str, Tensor]]:
        """Return what `FasterRCNN.forward` does. A file's masks are always grids."""
        return [self._detect_one(image) for image in images]

    def detect(self, batch: Batch) -> PaddedDetections | PaddedMasks:
        """Detect in resized tiles. They are padded to squares with the mean colour, or the graph would resize them."""
        side, found = min(self.config.min_size, self.config.max_size), []
        for tile, (width, height) in zip(batch.images, batch.sizes.tolist()):
            square = as_bytes(torch.tensor(self.config.image_mean))[:, None, None].repeat(1, side, side)
            square[:, :height, :width] = as_bytes(tile[:, :height, :width])
            found.append(self._detect_one(square))
        padded = {name: nn.utils.rnn.pad_sequence([one[name] for one in found], batch_first=True) for name in found[0]}
        counts = torch.tensor([len(one["scores"]) for one in found])
        return (PaddedMasks if self.config.masks else PaddedDetections)(**padded, counts=counts)

    def _detect_one(self, image: Tensor) -> dict[str, Tensor]:
        pixels = as_bytes(image).contiguous().numpy()
        names = ["boxes", "scores", "labels", *["masks"] * self.config.masks]
        if self._session.get_inputs()[0].name == "images":
            *padded, [count] = self._session.run([*names, "counts"], {"images": pixels[None]})
            outputs = [output[0, :count] for output in padded]
        else:
            outputs = self._session.run(names, {"image": pixels})
        found = dict(zip(names, map(torch.from_numpy, outputs)))
        return {name: tensor[found["scores"] > self.config.score_threshold] for name, tensor in found.items()}


Detector = FasterRCNN | OnnxDetector


def _open(path: Path) -> tuple[Any, dict[str, Any]]:
    """Return the session, and the header in the file's metadata."""
    try:
        import onnxruntime
    except ImportError as error:
        raise UserError(f"{path} needs ONNX Runtime.\nRun: pip install onnxruntime") from error
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
        metadata = session.get_modelmeta().custom_metadata_map
        if "format_version" in metadata:
            return session, {key: json.loads(metadata[key]) for key in _HEADER_KEYS if key in metadata}
    except Exception as error:  # the runtime's own errors share no base class
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0][:300]
        raise UserError(f"ONNX Runtime {onnxruntime.__version__} cannot open {path}: {reason}") from error
    raise UserError(f"{path} has no classes and config in its metadata, so `detector export` did not write it.")
