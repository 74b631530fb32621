"""One optimiser step. Nothing here reads a value from the device, except where a method says so."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from detector.batch import Batch
from detector.config.training import RunConfig
from detector.model.faster_rcnn import FasterRCNN
from detector.model.norms import running_statistics
from detector.runtime import ranks
from detector.runtime.devices import autocast
from detector.training.ema import MovingAverage
from detector.training.objective import make_objective
from detector.training.optimizer import make_optimizer
from detector.weights.checkpoint import Checkpoint

_STEPS_TO_DOUBLE_SCALE = 500


@dataclass(frozen=True)
class Reading:
    losses: dict[str, float]  # means since the last reading, over the steps that were taken; empty if none was
    loss_scale: float
    lowest_loss_scale: float
    skipped: int
    skipped_in_a_row: int
    last_skipped: int  # that step's number, from 0


class Stepper:
    def __init__(self, model: FasterRCNN, config: RunConfig, device: torch.device) -> None:
        self.model, self.config, self.device = model.to(device).train(), config, device
        self.ema = None if config.train.ema_decay is None else MovingAverage(model, config.train.ema_decay)
        self._objective = make_objective(model, device, config.compile_backend if config.compile else None)
        self._statistics = running_statistics(model)
        self.optimizer = make_optimizer(model, config.train)
        self._parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        # A disabled scaler would skip nothing, so the other precisions keep it on at a scale of 1.
        scale = config.train.loss_scale if config.precision == "fp16" else 1.0
        self.scaler = torch.amp.GradScaler(device.type, scale, growth_interval=_STEPS_TO_DOUBLE_SCALE)
        self.steps = 0  # skipped ones too
        self.half_updated = False  # stays true if an exception cuts an update short
        self._one = torch.ones((), device=device)
        self._counters = {name: self._one.new_zeros((), dtype=torch.int64) for name in ("skipped", "in_a_row", "last")}
        self._lowest_scale = self._one * scale
        self._window: list[Tensor] = []  # per step since the last reading: its losses, then whether it was skipped
        self._loss_names: list[str] = []
        self._peak_loss = 0.0

    def step(self, batches: Sequence[Batch], learning_rate: float) -> None:
        """The batches are this rank's share of the step, one per forward pass."""
        statistics = [tensor.clone() for tensor in self._statistics]
        try:
            losses = self._accumulate_gradients(batches)
        except BaseException:
            self._undo_statistics(statistics, self._one.bool())
            raise
        self.half_updated = True
        skipped = self._update_weights(learning_rate)
        self._undo_statistics(statistics, skipped)

        counters = self._counters
        if self.ema:
            self.ema.update(self.steps - counters["skipped"], skipped)
        counters["skipped"] += skipped
        counters["in_a_row"] = (counters["in_a_row"] + 1) * skipped
        counters["last"] = counters["last"].masked_fill(skipped, self.steps)
        self._lowest_scale = self._lowest_scale.minimum(self.scaler.scale(self._one))
        self._window.append(torch.cat([losses, skipped[None]]))
        self.steps += 1
        self.half_updated = False

    def _accumulate_gradients(self, batches: Sequence[Batch]) -> Tensor:
        """Forward and backward for each batch. Returns the loss terms of all together."""
        self.seed_samplers(self.steps)
        images, total = sum(len(batch.images) for batch in batches), self._one * 0
        no_sync = getattr(self._objective, "no_sync", nullcontext)  # ranks average once, after the last batch
        for batch in batches:
            with nullcontext() if batch is batches[-1] else no_sync(), autocast(self.device, self.config.precision):
                losses = self._objective(batch.to(self.device))
                with torch.autocast(self.device.type, enabled=False):
                    terms = torch.stack(list(losses.values())) * (len(batch.images) / images)
                    self.scaler.scale(terms.sum()).backward()
            total, self._loss_names = total + terms.detach(), list(losses)
        return total

    def _update_weights(self, learning_rate: float) -> Tensor:
        """Returns whether the step was skipped. The gradients are the ranks' average, so they all skip together."""
        self.scaler.unscale_(self.optimizer)
        if self.config.train.clip_norm is not None:
            nn.utils.clip_grad_norm_(self._parameters, self.config.train.clip_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        skipped = torch.stack([*self.scaler._found_inf_per_device(self.optimizer).values()]).any()
        self.scaler.step(self.optimizer)
        self.scaler.update(None if self.config.precision == "fp16" else 1.0)
        self.optimizer.zero_grad()
        return skipped

    def _undo_statistics(self, earlier: list[Tensor], condition: Tensor) -> None:
        for tensor, before in zip(self._statistics, earlier):
            tensor.copy_(before.where(condition, tensor))

    def seed_samplers(self, step: int) -> None:
        """Derive the model's random state from the step's number, so that resuming and diagnosis meet it again."""
        seeds = np.random.SeedSequence([self.config.seed, 2, step, ranks.index()])
        seed_device(self.device, int(seeds.generate_state(1)[0]))

    def read(self) -> Reading:
        """Waits for the device. All ranks call it together."""
        rows = torch.stack(self._window).tolist() if self._window else []
        taken = [terms for *terms, skipped in rows if not skipped]
        self._window.clear()
        self._peak_loss = max([self._peak_loss, *map(sum, taken)])
        losses = dict(zip(self._loss_names, ranks.mean(np.mean(taken, 0).tolist()))) if taken else {}
        return Reading(losses, self.scaler.get_scale(), float(self._lowest_scale), *map(int, self._counters.values()))

    def take_peak_loss(self) -> float:
        """The highest loss of a step that was read since the last call. All ranks call it together."""
        peak, self._peak_loss = self._peak_loss, 0.0
        return ranks.mean([peak])[0]

    @torch.no_grad()
    def trial_loss(self, batch: Batch) -> float:
        """The loss in fp32, with fixed samples and without a trace. Waits for the device. On all ranks together."""
        statistics = [tensor.clone() for tensor in self._statistics]
        self.seed_samplers(0)
        try:
            with autocast(self.device, "fp32"):
                losses = self.model.losses(batch.to(self.device))
        finally:
            self._undo_statistics(statistics, self._one.bool())
        return ranks.mean([float(sum(losses.values()))])[0]

    def scored_model(self) -> FasterRCNN:
        return self.ema.model if self.ema else self.model

    def checkpoint(self) -> Checkpoint:
        return Checkpoint.of(self.scored_model(), self.config.precision)

    def state_dict(self) -> dict[str, Any]:
        """All that `checkpoint` does not hold. Waits for the device."""
        return {
            "steps": self.steps,
            "raw_weights": _on_cpu(self.model.state_dict()) if self.ema else None,
            "optimizer": {index: _on_cpu(state) for index, state in self.optimizer.state_dict()["state"].items()},
            "scaler": self.scaler.state_dict() if self.config.precision == "fp16" else None,
            "counters": {name: int(counter) for name, counter in self._counters.items()},
            "lowest_loss_scale": float(self._lowest_scale),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """For a Stepper that was made from the stored weights. Rates and decays stay those of the config."""
        self.steps = state["steps"]
        if state["raw_weights"] is not None:
            self.model.load_state_dict(state["raw_weights"])
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state["optimizer"]})
        for name, counter in self._counters.items():
            counter.fill_(state["counters"][name])
        if state["scaler"] is not None and self.config.precision == "fp16":
            self.scaler.load_state_dict(state["scaler"])
            self._lowest_scale.fill_(state["lowest_loss_scale"])


def seed_device(device: torch.device, seed: int) -> None:
    """Unlike `torch.manual_seed`, this leaves the other devices' generators alone."""
    (torch.cuda.manual_seed if device.type == "cuda" else torch.default_generator.manual_seed)(seed)


def _on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.cpu() for name, tensor in tensors.items()}
