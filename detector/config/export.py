"""The keys of `detector export`."""

from dataclasses import dataclass, field
from typing import Literal

from detector.config.model import ModelConfig


@dataclass(frozen=True)
class ExportConfig:
    checkpoint: str | None = None
    format: Literal["safetensors", "onnx"] = "safetensors"
    dtype: Literal["fp32", "fp16"] = "fp32"
    output: str | None = None  # a folder; null: a new one under outputs/
    model: ModelConfig = field(default_factory=ModelConfig)  # the keys you set go over the checkpoint's
