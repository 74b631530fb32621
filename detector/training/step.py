"""One optimiser step in mixed precision. Nothing here waits for the device, except where a method says so."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from detector.batch import Batch
from detector.config.training import RunConfig
from detector.model.faster_rcnn import FasterRCNN
from detector.runtime import ranks
from detector.runtime.devices import autocast
from detector.runtime.torch_private import found_overflow
from detector.training.objective import make_objective
from detector.training.optimizer import load_states, make_optimizer, parameters_by_kind
from detector.training.step_state import MovingAverage, NormBackup, StepLog, StepSummary

_STEPS_TO_DOUBLE_SCALE = 500
_SAMPLER_STREAM = 2  # the loader has the seed's other random streams


class Stepper:
    """Trains a model step by step, eagerly. `GraphedStepper` replays the same step as CUDA graphs."""

    uses_ddp = True  # ranks average their gradients during backward
    replayed_steps = 0

    def __init__(self, model: FasterRCNN, config: RunConfig, device: torch.device) -> None:
        self.model, self.config, self.device = model.to(device).train(), config, device
        self.ema = None if config.train.ema_decay is None else MovingAverage(model, config.train.ema_decay)
        self.objective = make_objective(model, config, device, self.uses_ddp)
        self.optimizer = make_optimizer(model, config.train)
        self.parameters = [one for kind in parameters_by_kind(model, config.train).values() for one in kind]
        # A disabled scaler would skip no bad step, so the other precisions keep it on at a scale of 1.
        scale = config.train.loss_scale if config.precision == "fp16" else 1.0
        self.scaler = torch.amp.GradScaler(device.type, scale, growth_interval=_STEPS_TO_DOUBLE_SCALE)
        self.norm_backup = NormBackup(model)
        self.log = StepLog(scale, device)
        self.steps = 0  # skipped ones too
        self.is_updating = False  # stays true if an exception cuts an update short
        # Each group's rate is a tensor, because a CUDA graph would freeze a number.
        factors = [group["rate_factor"] for group in self.optimizer.param_groups]
        self._rate_factors = torch.tensor(factors, dtype=torch.float64 if device.type == "cpu" else None, device=device)
        self._rates = torch.zeros_like(self._rate_factors)
        self._share_rates()

    def step(self, batches: Sequence[Batch], learning_rate: float) -> None:
        """Take one step. `batches` are this rank's share of it, one for each forward pass."""
        torch.mul(self._rate_factors, learning_rate, out=self._rates)
        self.seed_samplers(self.steps)
        self.log.begin_step(self.steps)
        self.norm_backup.save()
        image_count = sum(len(batch.images) for batch in batches)
        no_sync = getattr(self.objective, "no_sync", nullcontext)  # DDP averages once, after the last batch
        try:
            for number, batch in enumerate(batches, 1):
                with nullcontext() if number == len(batches) else no_sync():
                    self.forward_backward(batch, len(batch.images) / image_count)
        except BaseException:
            self.norm_backup.restore()
            raise
        self.is_updating = True
        self.update()
        self.log.end_step()
        self.steps += 1
        self.is_updating = False

    def forward_backward(self, batch: Batch, weight: float) -> None:
        """Add one batch's gradients. `weight` is its share of the step's images."""
        with autocast(self.device, self.config.precision):
            losses = self.objective(batch.to(self.device))  # `model.losses`
            with torch.autocast(
                self.device.type, enabled=False
            ):  # backward runs outside autocast, but with our TF32 flags
                terms = torch.stack(list(losses.values())) * weight
                self.scaler.scale(terms.sum()).backward()
        self.log.add_losses(list(losses), terms.detach())

    def update(self) -> None:
        """Update the weights, unless a gradient is not finite. Ranks share their gradients, so they skip together."""
        self.scaler.unscale_(self.optimizer)
        if self.config.train.clip_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters, self.config.train.clip_norm)
        skipped = found_overflow(self.scaler, self.optimizer)
        self.scaler.step(self.optimizer)
        self.scaler.update(None if self.config.precision == "fp16" else 1.0)
        self.optimizer.zero_grad()

        self.norm_backup.restore_where(skipped)
        if self.ema:
            self.ema.update(self.log.updates(), skipped)
        self.log.add_outcome(skipped, self.scaler)

    def seed_samplers(self, step: int) -> None:
        """Derive the model's random state from the step's number, so that resuming and diagnosis meet it again."""
        seeds = np.random.SeedSequence([self.config.seed, _SAMPLER_STREAM, step, ranks.index()])
        seed_device(self.device, int(seeds.generate_state(1)[0]))

    def free_memory(self) -> bool:
        """Give up the device memory that training can do without, and say whether there was any."""
        return False

    def close(self) -> None:
        """Release at once what would otherwise wait for the garbage collector."""

    def read(self) -> StepSummary:
        """Summarise the steps since the last call, and start afresh. Waits for the device. On all ranks together."""
        return self.log.summarise(self.scaler.get_scale())

    def scored_model(self) -> FasterRCNN:
        return self.ema.model if self.ema else self.model

    def state_dict(self) -> dict[str, Any]:
        """Return all that resuming needs besides the weights of `scored_model`. Waits for the device."""
        states = self.optimizer.state
        return {
            "steps": self.steps,
            "raw_weights": _on_cpu(self.model.state_dict()) if self.ema else None,
            "optimizer": {index: _on_cpu(states[one]) for index, one in enumerate(self.parameters) if one in states},
            "scaler": self.scaler.state_dict() if self.config.precision == "fp16" else None,
            "counters": {name: int(counter) for name, counter in self.log.skips.items()},
            "lowest_loss_scale": float(self.log.lowest_loss_scale),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume a Stepper that was made from the stored weights. Rates and decays stay those of the config."""
        self.steps = state["steps"]
        if state["raw_weights"] is not None:
            self.model.load_state_dict(state["raw_weights"])
        load_states(self.optimizer, {self.parameters[index]: one for index, one in state["optimizer"].items()})
        self._share_rates()  # loading has copied the groups
        for name, counter in self.log.skips.items():
            counter.fill_(state["counters"][name])
        if state["scaler"] is not None and self.config.precision == "fp16":
            self.scaler.load_state_dict(state["scaler"])
            self.log.lowest_loss_scale.fill_(state["lowest_loss_scale"])

    def _share_rates(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._rates):
            group["lr"] = rate


def seed_device(device: torch.device, seed: int) -> None:
    """Seed one device's generator. `torch.manual_seed` would seed all."""
    (torch.cuda.manual_seed if device.type == "cuda" else torch.default_generator.manual_seed)(seed)


def _on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.cpu() for name, tensor in tensors.items()}
