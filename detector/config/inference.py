"""The keys of `eval`, `predict` and `export`. The `model.*` keys that are set go over the checkpoint's."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

from detector.config.common import CheckpointPath, Device, Output, Precision
from detector.config.data import DataConfig
from detector.config.keys import Count, Fraction, means
from detector.config.model import ModelConfig
from detector.errors import UserError

Numbering = Literal["auto", "ids", "from_0", "from_1"]
LineEnds = Annotated[tuple[float, ...], Meta(min_length=4, max_length=4)]
Checkpoints = Annotated[str | tuple[str, ...] | None, means("a run's folder or a model's file; [A,B] compares them")]


@dataclass(frozen=True)
class InferenceConfig:
    checkpoint: CheckpointPath = None
    precision: Annotated[Precision | None, means("null: fp32 on the CPU, the run's on a GPU")] = None
    device: Device = "auto"
    provider: Annotated[str | None, means("of an ONNX file, like tensorrt; null: by device")] = None
    output: Output = None
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)


@dataclass(frozen=True)
class EvalConfig(InferenceConfig):
    checkpoint: Checkpoints = None  # type: ignore[assignment]
    detections: Annotated[str | None, means("a COCO results file to score, instead of a checkpoint")] = None
    numbering: Annotated[Numbering, means("its category_id: the data's ids, or the class's place in order")] = "auto"


@dataclass(frozen=True)
class StreamConfig(InferenceConfig):
    frame_step: Annotated[Count, means("take every n-th frame of a video")] = 1
    batch_size: Annotated[Count | None, means("images in one call of the model; null: 1 on a CPU, 4 on a GPU")] = None
    track: Annotated[bool, means("follow the objects of a video, and count each once")] = False
    line: Annotated[LineEnds | None, means("[x1,y1,x2,y2] in pixels: track, and count what crosses it")] = None

    def __post_init__(self) -> None:
        if self.line and (self.line[:2] == self.line[2:] or all(0 <= end <= 1 for end in self.line)):
            raise UserError(f"line must be two different points in pixels, like [0,360,1280,360], not {[*self.line]}.")

    @property
    def is_tracking(self) -> bool:
        return self.track or bool(self.line)


@dataclass(frozen=True)
class PredictConfig(StreamConfig):
    source: Annotated[
        str | int | None, means("an image, a video, a folder, a quoted glob, a camera's number or a stream's address")
    ] = None
    pictures: Annotated[bool, means("draw the detections")] = True
    labels: Annotated[Literal["coco", "yolo", "voc"] | None, means("also write annotations, under labels/")] = None
    draw_threshold: Annotated[
        Fraction | None, means("also of counts and labels; null: your model.score_threshold, or else the best")
    ] = None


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
