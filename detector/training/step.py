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
from detector.training.cuda_graphs import recorder_for
from detector.training.ema import MovingAverage
from detector.training.gradients import GradientSums
from detector.training.objective import make_objective
from detector.training.optimizer import make_optimizer
from detector.training.replay import Replayer
from detector.weights.checkpoint import Checkpoint

_STEPS_TO_DOUBLE_SCALE = 500
# How far a replay may be from the eager run, as a share of what that run changed.
_ATOMICS_NOISE, _ROUNDING_NOISE = 5e-2, 1e-3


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
        record = recorder_for(model, config, device)
        self._objective = make_objective(model, config, device, averaging=record is None)
        self.optimizer = make_optimizer(model, config.train)
        self._parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self._sums = GradientSums(self._parameters, device) if record else None
        self.replayer = Replayer(record, self._changing_tensors, device)
        # A disabled scaler would skip nothing, so the other precisions keep it on at a scale of 1.
        scale = config.train.loss_scale if config.precision == "fp16" else 1.0
        self.scaler = torch.amp.GradScaler(device.type, scale, growth_interval=_STEPS_TO_DOUBLE_SCALE)
        self.steps = 0  # skipped ones too
        self.half_updated = False  # stays true if an exception cuts an update short
        self._window: list[Tensor] = []  # the rows of the steps since the last reading
        self._loss_names: list[str] = []
        self._peak_loss = 0.0

        # All that a step reads or writes lives in tensors that change in place, since a graph would freeze the rest.
        self._one = torch.ones((), device=device)
        self._rate = self._one.to(torch.float64 if device.type == "cpu" else torch.float32, copy=True)
        self._number = self._one.long()
        self._counters = {name: self._one.new_zeros((), dtype=torch.int64) for name in ("skipped", "in_a_row", "last")}
        self._lowest_scale = self._one * scale
        self._row = self._one.new_zeros(2 * len(model.stages) + 3)  # the step's losses, then whether it was skipped
        self._statistics = running_statistics(model)
        self._earlier_statistics = [tensor.clone() for tensor in self._statistics]

    def step(self, batches: Sequence[Batch], learning_rate: float) -> None:
        """The batches are this rank's share of the step, one per forward pass."""
        self._begin(learning_rate)
        images = sum(len(batch.images) for batch in batches)
        no_sync = getattr(self._objective, "no_sync", nullcontext)  # ranks average once, after the last batch
        try:
            for number, batch in enumerate(batches, 1):
                with nullcontext() if number == len(batches) else no_sync():
                    self.replayer.run(self._add_gradients, len(batch.images) / images, *batch, tolerance=_ATOMICS_NOISE)
        except BaseException:
            self._undo_statistics(self._one.bool())
            raise
        self.half_updated = True
        if self._sums:
            self._sums.average_over_ranks()
        self.replayer.run(self._update, tolerance=_ROUNDING_NOISE)
        self._window.append(self._row.clone())
        self.steps += 1
        self.half_updated = False

    def _begin(self, learning_rate: float) -> None:
        self.seed_samplers(self.steps)
        self._rate.fill_(learning_rate)
        self._number.fill_(self.steps)
        self._row.zero_()
        self._keep_statistics()
        if self._sums:
            self._sums.flat.zero_()

    def _add_gradients(self, share: float, *batch: Tensor) -> None:
        """Forward and backward for a batch that is that share of the step."""
        if self._sums:
            self.optimizer.zero_grad()  # of a recording that failed
        with autocast(self.device, self.config.precision):
            losses = self._objective(Batch(*batch))
            with torch.autocast(self.device.type, enabled=False):
                terms = torch.stack(list(losses.values())) * share
                self.scaler.scale(terms.sum()).backward()
        self._loss_names = list(losses)
        self._row[:-1].add_(terms.detach())
        if self._sums:
            self._sums.collect()

    def _update(self) -> None:
        """The weights, and all that follows them. The gradients are the ranks' average, so they all skip together."""
        if self._sums:
            self._sums.hand_over()
            self.scaler._per_optimizer_states.clear()  # of a recording that failed
        self.scaler.unscale_(self.optimizer)
        if self.config.train.clip_norm is not None:
            nn.utils.clip_grad_norm_(self._parameters, self.config.train.clip_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = self._rate
        skipped = torch.stack([*self.scaler._found_inf_per_device(self.optimizer).values()]).any()
        self.scaler.step(self.optimizer)
        self.scaler.update(None if self.config.precision == "fp16" else 1.0)
        self.optimizer.zero_grad()

        self._undo_statistics(skipped)
        counters = self._counters
        if self.ema:
            self.ema.update(self._number - counters["skipped"], skipped)
        counters["skipped"].add_(skipped)
        counters["in_a_row"].add_(1).mul_(skipped)
        counters["last"].copy_(self._number.where(skipped, counters["last"]))
        self._lowest_scale.clamp_(max=self.scaler.scale(self._one))
        self._row[-1].copy_(skipped)

    def _changing_tensors(self) -> list[Tensor]:
        of_optimizer = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        own = [self._row, self._lowest_scale, *self._counters.values(), *([self._sums.flat] if self._sums else [])]
        of_scaler = [tensor for tensor in (self.scaler._scale, self.scaler._growth_tracker) if tensor is not None]
        return [
            *self._parameters,
            *self._statistics,
            *of_optimizer,
            *of_scaler,
            *own,
            *(self.ema.average if self.ema else []),
        ]

    def _keep_statistics(self) -> None:
        if self._statistics:
            torch._foreach_copy_(self._earlier_statistics, self._statistics)

    def _undo_statistics(self, condition: Tensor) -> None:
        for tensor, before in zip(self._statistics, self._earlier_statistics):
            torch.where(condition, before, tensor, out=tensor)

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
        self._keep_statistics()
        self.seed_samplers(0)
        try:
            with autocast(self.device, "fp32"):
                losses = self.model.losses(batch.to(self.device))
        finally:
            self._undo_statistics(self._one.bool())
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
