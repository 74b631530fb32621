"""The keys of `detector export`. The `model.*` keys that are set go over the checkpoint's."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from detector.config.common import CheckpointPath, Output
from detector.config.data import DataConfig
from detector.config.keys import means
from detector.config.model import ModelConfig
from detector.errors import UserError


@dataclass(frozen=True)
class ExportConfig:
    checkpoint: CheckpointPath = None
    format: Annotated[Literal["safetensors", "onnx", "pt2"], means("our weights, or a graph")] = "safetensors"
    dtype: Annotated[Literal["fp32", "fp16", "int8"], means("of the layers; int8 needs data.val")] = "fp32"
    output: Output = None
    model: ModelConfig = field(default_factory=ModelConfig)
    batch: Annotated[bool, means("ONNX that takes a batch and gives padded outputs, as pt2 does")] = False
    data: DataConfig = field(default_factory=DataConfig)

    def __post_init__(self) -> None:
        if self.batch and self.format == "safetensors":
            raise UserError("batch=true is for a graph. Add format=onnx.")
        if self.dtype == "int8" and self.format != "onnx":
            raise UserError("dtype=int8 is for ONNX. Set format=onnx.")
        if self.format == "pt2" and self.dtype == "fp16":
            raise UserError("format=pt2 is written in fp32. Set dtype=fp32, or format=onnx.")
