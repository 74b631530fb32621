"""The keys of `detector eval` and `detector predict`."""

from dataclasses import dataclass, field
from typing import Literal

from detector.config.data import DataConfig
from detector.config.keys import require_range
from detector.config.model import ModelConfig


@dataclass(frozen=True)
class InferenceConfig:
    checkpoint: str | None = None  # a .pt or .safetensors file, or torchvision's state dict
    precision: Literal["fp16", "bf16", "fp32"] | None = None  # null: fp32 on the CPU, the run's on a GPU
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    output: str | None = None  # a folder; null: a new one under outputs/
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)  # the keys you set go over the checkpoint's


@dataclass(frozen=True)
class EvalConfig(InferenceConfig):
    detections: str | None = None  # a COCO results file to score, instead of a checkpoint


@dataclass(frozen=True)
class PredictConfig(InferenceConfig):
    source: str | None = None  # an image, a folder or a quoted glob
    pictures: bool = True  # draw the detections
    draw_threshold: float | None = None  # the lowest score drawn; null: model.score_threshold if you set it, or 0.5

    def __post_init__(self) -> None:
        require_range(self, "", "draw_threshold", 0, 1)
