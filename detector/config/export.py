"""The keys of `detector export`. The `model.*` keys that are set go over the checkpoint's."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from detector.config.common import CheckpointPath, Output
from detector.config.keys import means
from detector.config.model import ModelConfig


@dataclass(frozen=True)
class ExportConfig:
    checkpoint: CheckpointPath = None
    format: Annotated[Literal["safetensors", "onnx"], means("weights for this package, or a graph")] = "safetensors"
    dtype: Annotated[Literal["fp32", "fp16"], means("of the layers; boxes stay fp32")] = "fp32"
    output: Output = None
    model: ModelConfig = field(default_factory=ModelConfig)
