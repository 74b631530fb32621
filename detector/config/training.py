"""The keys of `detector train`."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

from detector.config.common import Device, Output, Precision
from detector.config.data import AugmentConfig, DataConfig
from detector.config.keys import Count, Fraction, NotNegative, means
from detector.config.model import ModelConfig
from detector.errors import UserError

Decay = Annotated[float, Meta(ge=0, le=0.999999)]
Steps = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(ge=1e-6)]
Minutes = Annotated[float, Meta(ge=0.01, le=10**6)]


@dataclass(frozen=True)
class TrainConfig:
    epochs: Annotated[Count, means("an epoch is as many images as the training set has")] = 12
    steps: Annotated[Count | None, means("optimiser steps; overrides epochs and minutes")] = None
    minutes: Annotated[Minutes | None, means("a budget of wall time; the schedule is fitted to it")] = None
    min_steps: Annotated[Steps, means("a floor on the steps of a small set, unless you set the epochs")] = 0
    batch_size: Annotated[Count, means("images per optimiser step, over all ranks")] = 4
    micro_batch: Annotated[Count | None, means("the most images in one forward pass; lower it to save memory")] = None
    balance: Annotated[bool | Fraction, means("repeat-factor sampling of rare classes; true or a threshold")] = False

    optimizer: Annotated[Literal["adamw", "sgd", "muon"], means("muon learns new layers in far fewer steps")] = "adamw"
    lr: Annotated[NotNegative | None, means("the peak learning rate; null: base_lr, scaled to batch_size")] = None
    base_lr: Annotated[NotNegative, means("the peak learning rate at base_batch_size")] = 1e-4
    base_batch_size: Annotated[Count, means("the batch that base_lr is meant for")] = 4
    backbone_lr: Annotated[NotNegative | None, means("the peak rate of the backbone's last block; null: auto")] = None
    layer_decay: Annotated[Fraction, means("the factor on that rate for each block before the last")] = 1.0
    momentum: Annotated[Decay, means("SGD's, or AdamW's first beta")] = 0.9
    weight_decay: Annotated[NotNegative, means("for all but norm layers")] = 0.05
    norm_weight_decay: Annotated[NotNegative, means("for the scale and shift of norm layers")] = 0.0
    clip_norm: Annotated[Positive | None, means("the maximum global gradient norm; null: no clipping")] = 10.0
    schedule: Annotated[Literal["cosine", "step", "constant"], means("learning-rate decay")] = "cosine"
    warmup_steps: Annotated[Steps, means("steps of linear learning-rate warm-up")] = 50
    lr_drops: Annotated[tuple[Fraction, ...], means("schedule=step: when the rate falls tenfold")] = (8 / 12, 11 / 12)
    loss_scale: Annotated[float, Meta(ge=1, le=2**24), means("where fp16's loss scale starts")] = 4096.0
    ema_decay: Annotated[Decay | None, means("like 0.999: score and keep a moving average of the weights")] = None

    eval_every: Annotated[Steps | None, means("steps; null: whole epochs, 15 times at most; 0: at the end")] = None
    val_loss: Annotated[bool, means("also compute the losses on val")] = False
    patience: Annotated[Count | None, means("stop after this many evaluations without a better AP")] = None
    checkpoint_every: Annotated[Count, means("steps; last.pt is also saved at every evaluation")] = 500
    log_every: Annotated[Count, means("steps; in between, the host reads nothing from the device")] = 20
    loggers: Annotated[tuple[Literal["mlflow", "wandb"], ...], means("where the scalars go besides TensorBoard")] = ()

    def __post_init__(self) -> None:
        if self.backbone_lr is not None and not self.peak_lr:
            raise UserError("train.backbone_lr follows the schedule of train.lr, which must then be above 0.")

    @property
    def peak_lr(self) -> float:
        batch_ratio = self.batch_size / self.base_batch_size
        scaling = batch_ratio if self.optimizer == "sgd" else math.sqrt(batch_ratio)
        return self.base_lr * scaling if self.lr is None else self.lr

    def learning_rate(self, step: int, total_steps: int) -> float:
        """Return the learning rate of a step, counted from 0."""
        decay = 1.0
        if self.schedule == "cosine":
            decay = 0.5 + 0.5 * math.cos(math.pi * step / total_steps)
        elif self.schedule == "step":
            decay = 0.1 ** sum(step >= round(fraction * total_steps) for fraction in self.lr_drops)
        return self.peak_lr * min((step + 1) / max(1, self.warmup_steps), decay)


@dataclass(frozen=True)
class RunConfig:
    weights: Annotated[str | None, means("a run, a file, coco, imagenet or null; auto: what fits")] = "auto"
    autofit: Annotated[bool, means("choose tiles, anchors and limits from the boxes; your keys win")] = False
    precision: Annotated[Literal["auto", Precision], means("auto: the fastest; tf32 is fp32 on tensor cores")] = "fp16"
    device: Device = "auto"
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1), means("of the initial weights, the batches and the samples")] = 0
    output: Output = None
    resume: Annotated[str | None, means("a run's folder; auto: go on in output if a run is there")] = None
    deterministic: Annotated[bool, means("the same bits in every run, on a GPU too; slower there")] = False
    cuda_graph: Annotated[Literal["auto"] | bool, means("replay the step as CUDA graphs; auto: where it can")] = "auto"
    compile: Annotated[bool, means("torch.compile the forward pass and the losses")] = False
    compile_backend: Annotated[str, means("torch.compile's backend")] = "inductor"
    data: DataConfig = field(default_factory=DataConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    model: ModelConfig = field(default_factory=ModelConfig)

    def __post_init__(self) -> None:
        if isinstance(self.model.score_threshold, str):
            raise UserError("model.score_threshold=best is what training finds out. Give it to predict or export.")
