"""The keys of `detector export`. The `model.*` keys that are set go over the checkpoint's."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from detector.config.common import CheckpointPath, Output
from detector.config.keys import means
from detector.config.model import ModelConfig
from detector.errors import UserError


@dataclass(frozen=True)
class ExportConfig:
    checkpoint: CheckpointPath = None
    format: Annotated[Literal["safetensors", "onnx", "pt2"], means("our weights, or a graph")] = "safetensors"
    dtype: Annotated[Literal["fp32", "fp16"], means("of the layers; boxes stay fp32")] = "fp32"
    output: Output = None
    model: ModelConfig = field(default_factory=ModelConfig)
    batch: Annotated[bool, means("ONNX that takes a batch and gives padded outputs, as pt2 does")] = False

    def __post_init__(self) -> None:
        if self.batch and self.format == "safetensors":
            raise UserError("batch=true is for a graph. Add format=onnx.")
        if self.format == "pt2" and self.dtype == "fp16":
            raise UserError("format=pt2 is written in fp32. Set dtype=fp32, or format=onnx.")
