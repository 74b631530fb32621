"""An exported ONNX file in the place of the model, so that what is shipped can be scored."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from detector.config.layers import override_model
from detector.config.model import ModelConfig
from detector.inference.sources.inputs import as_bytes
from detector.loading.decoding import DecodedImage
from detector.model.faster_rcnn import FasterRCNN
from detector.model.preprocess import require_unit_range
from detector.portable import runner
from detector.portable.detections import Detections
from detector.weights.checkpoint import parse_header


class OnnxDetector(runner.Detector):
    """The detector of run_model.py, with a checked header and for images that are tensors."""

    config: ModelConfig

    def __init__(self, path: Path, keys: Mapping[str, Any]) -> None:
        super().__init__(path, torch.get_num_threads())
        header = parse_header(self.header, path)
        self.category_ids = list(header.category_ids)
        self.best_threshold, self.training_scale = header.best_threshold, header.training_scale
        self.config = override_model(header.model, keys)
        runner.require_changeable(vars(header.model), {key: getattr(self.config, key) for key in keys}, path)

    def detect_decoded(self, image: DecodedImage) -> Detections:
        require_unit_range([image.pixels], self.config)
        return self.detect_pixels(as_bytes(image.pixels).permute(1, 2, 0).numpy(), image.reduction)


Detector = FasterRCNN | OnnxDetector
