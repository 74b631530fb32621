"""An exported ONNX file in the place of the model, so that what is shipped can be scored."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from detector.config.layers import override_model
from detector.config.model import ModelConfig
from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.portable import runner
from detector.portable.counting import with_best_threshold
from detector.weights.checkpoint import parse_header


class OnnxDetector(runner.Detector):
    """The detector of run_model.py, with a checked header and the commands' keys."""

    config: ModelConfig

    def __init__(self, path: Path, keys: Mapping[str, Any], device: str = "cpu", provider: str | None = None) -> None:
        if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device)):
            raise UserError(f"device must be auto, cpu, cuda or cuda:N, not {device!r}.")
        provider = provider or (None if device == "auto" else device.partition(":")[0])
        super().__init__(path, torch.get_num_threads(), provider, int(match[1] or os.environ.get("LOCAL_RANK", 0)))
        header = parse_header(self.header, path)
        self.category_ids, self.given_keys = list(header.category_ids), frozenset(keys)
        self.config = override_model(header.model, with_best_threshold(keys, self.best_threshold))
        runner.require_changeable(vars(header.model), {key: getattr(self.config, key) for key in keys}, path)


Detector = FasterRCNN | OnnxDetector
