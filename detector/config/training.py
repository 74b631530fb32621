"""The keys of `detector train`. With none set, they fine-tune on a few hundred to a few thousand images."""

import math
from dataclasses import dataclass, field
from typing import Literal

from detector.config.data import AugmentConfig, DataConfig
from detector.config.keys import require_range
from detector.config.model import ModelConfig


@dataclass(frozen=True)
class TrainConfig:
    epochs: int = 12
    steps: int | None = None  # optimiser steps; wins over epochs when set
    batch_size: int = 4  # images per optimiser step, over all ranks
    micro_batch: int | None = None  # the most images in one forward pass; gradients add up to the batch

    optimizer: Literal["adamw", "sgd"] = "adamw"
    lr: float | None = None  # used as it is; null: base_lr, scaled from base_batch_size to batch_size
    base_lr: float = 1e-4
    base_batch_size: int = 4
    momentum: float = 0.9  # SGD's, or AdamW's first beta
    weight_decay: float = 0.05
    norm_weight_decay: float = 0.0  # for the scale and shift of norm layers
    clip_norm: float | None = 10.0  # of all gradients together; null: no clipping
    schedule: Literal["cosine", "step", "constant"] = "cosine"
    warmup_steps: int = 50
    lr_drops: tuple[float, ...] = (8 / 12, 11 / 12)  # step: the rate falls tenfold at these fractions of the run
    loss_scale: float = 4096.0  # where fp16's loss scale starts
    ema_decay: float | None = None  # like 0.999: score and keep a moving average of the weights

    eval_every: int | None = None  # steps; null: every epoch, but at least 50 steps apart; 0: only at the end
    val_loss: bool = False  # also compute the losses on val
    patience: int | None = None  # stop after this many evaluations without a better AP
    checkpoint_every: int = 500  # steps; last.pt is also saved at every evaluation
    log_every: int = 20  # steps; in between, the host never waits for the device

    def __post_init__(self) -> None:
        counts = "epochs steps batch_size micro_batch base_batch_size patience checkpoint_every log_every"
        require_range(self, "train.", counts, 1, 10**9)
        require_range(self, "train.", "lr base_lr weight_decay norm_weight_decay warmup_steps eval_every", 0)
        require_range(self, "train.", "momentum ema_decay", 0, 0.999999)
        require_range(self, "train.", "lr_drops", 0, 1)
        require_range(self, "train.", "clip_norm", 1e-6)
        require_range(self, "train.", "loss_scale", 1, 2**24)

    def learning_rate(self, step: int, total_steps: int) -> float:
        """For a step counted from 0. The peak follows the batch size: linearly for SGD, by the root for AdamW."""
        growth = self.batch_size / self.base_batch_size
        peak = self.base_lr * (growth if self.optimizer == "sgd" else math.sqrt(growth)) if self.lr is None else self.lr
        decay = 1.0
        if self.schedule == "cosine":
            decay = 0.5 + 0.5 * math.cos(math.pi * step / total_steps)
        elif self.schedule == "step":
            decay = 0.1 ** sum(step >= round(fraction * total_steps) for fraction in self.lr_drops)
        return peak * min((step + 1) / max(1, self.warmup_steps), decay)


@dataclass(frozen=True)
class RunConfig:
    weights: str | None = "auto"  # coco, imagenet, null, a file or a hub name; auto: the first of these that fits
    precision: Literal["fp16", "bf16", "fp32"] = "fp16"
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    seed: int = 0
    output: str | None = None  # the run's folder; null: a new one under outputs/
    resume: str | None = None  # a run's folder; or auto, which goes on in output if a run is there
    compile: bool = False  # torch.compile the forward pass and the losses
    compile_backend: str = "inductor"
    data: DataConfig = field(default_factory=DataConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    model: ModelConfig = field(default_factory=ModelConfig)

    def __post_init__(self) -> None:
        require_range(self, "", "seed", 0, 2**63 - 1)
