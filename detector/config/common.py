"""The keys that several commands share."""

from dataclasses import dataclass
from typing import Annotated, Literal

from detector.config.keys import means

Precision = Literal["fp16", "bf16", "fp32", "tf32"]
Device = Annotated[str, means("auto, cpu, cuda or cuda:N")]
Output = Annotated[str | None, means("a folder; null: a new one under outputs/")]
CheckpointPath = Annotated[str | None, means("a run's folder, a checkpoint, an export or torchvision's state dict")]


@dataclass(frozen=True)
class DoctorConfig:
    device: Device = "auto"
