"""What a step keeps besides the weights and the optimiser. It stays on the device, so that no step waits for it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.model.layers.norms import running_statistics
from detector.runtime import ranks
from detector.runtime.torch_private import foreach_add_, foreach_copy_, foreach_mul_, foreach_sub, foreach_zero_


class MovingAverage:
    """An exponential moving average of a model's weights."""

    def __init__(self, source: FasterRCNN, decay: float) -> None:
        self.model, self.decay = copy.deepcopy(source).eval(), decay
        self._current, self.average = _changing_tensors(source), _changing_tensors(self.model)

    @torch.no_grad()
    def update(self, updates: Tensor, skipped: Tensor) -> None:
        """Move towards the current weights, unless the step was skipped. Both arguments are scalars on the device."""
        # Early on the weight is larger, so that the average forgets the initial weights.
        weight = (9 / (10 + updates)).clamp(min=1 - self.decay).where(~skipped, 0)
        differences = foreach_sub(self._current, self.average)
        foreach_mul_(differences, weight)
        foreach_add_(self.average, differences)


def _changing_tensors(model: FasterRCNN) -> list[Tensor]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [*trained, *(tensor for tensor in running_statistics(model) if tensor.is_floating_point())]


class NormBackup:
    """BatchNorm's running statistics from before a step, which come back if that step is skipped or cut short."""

    def __init__(self, model: nn.Module) -> None:
        self.statistics = running_statistics(model)
        self._saved = [tensor.clone() for tensor in self.statistics]

    def save(self) -> None:
        if self.statistics:
            foreach_copy_(self._saved, self.statistics)

    def restore(self) -> None:
        if self.statistics:
            foreach_copy_(self.statistics, self._saved)

    def restore_where(self, condition: Tensor) -> None:
        """Restore if a scalar on the device is true, without waiting for it."""
        for tensor, saved in zip(self.statistics, self._saved):
            torch.where(condition, saved, tensor, out=tensor)


@dataclass(frozen=True)
class StepSummary:
    losses: dict[str, float]  # means over the steps that were not skipped; empty if all were
    loss_scale: float
    lowest_loss_scale: float
    skipped: int
    skipped_in_a_row: int
    last_skipped: int  # that step's number, from 0


class StepLog:
    """The losses and skips since the last log line. The `add_` methods work in place, so graphs can replay them."""

    def __init__(self, loss_scale: float, device: torch.device) -> None:
        self._one = torch.ones((), device=device)
        self.skips = {name: torch.zeros_like(self._one, dtype=torch.int64) for name in ("skipped", "in_a_row", "last")}
        self.lowest_loss_scale = self._one * loss_scale
        self._peak_loss = 0.0

        self._step = torch.zeros_like(self._one, dtype=torch.int64)  # of the current step: its number,
        self._skipped = torch.zeros_like(self._one)  # 1 if it is skipped,
        self._losses: dict[str, Tensor] = {}  # and its losses, under whatever names the model gives them
        self._rows: list[Tensor] = []  # for each step since the last summary: `_skipped`, then its losses

    def begin_step(self, step: int) -> None:
        self._step.fill_(step)
        if self._losses:
            foreach_zero_(list(self._losses.values()))

    def add_losses(self, names: Sequence[str], terms: Tensor) -> None:
        if terms.dim() != 1:
            raise UserError(f"Each loss must be a scalar, but {names[0]} has the shape {list(terms.shape[1:])}.")
        for name in names:
            if name not in self._losses:
                self._losses[name] = torch.zeros_like(self._one)
        foreach_add_([self._losses[name] for name in names], terms.float().unbind())

    def add_outcome(self, skipped: Tensor, scaler: torch.amp.GradScaler) -> None:
        self._skipped.copy_(skipped)
        self.skips["skipped"].add_(skipped)
        self.skips["in_a_row"].add_(1).mul_(skipped)
        self.skips["last"].copy_(self._step.where(skipped, self.skips["last"]))
        self.lowest_loss_scale.clamp_(max=scaler.scale(self._one))

    def end_step(self) -> None:
        self._rows.append(torch.stack([self._skipped, *self._losses.values()]))

    def updates(self) -> Tensor:
        """Return how many steps before the current one were not skipped."""
        return self._step - self.skips["skipped"]

    def loss_tensors(self) -> list[Tensor]:
        """Return what `add_losses` changes."""
        return list(self._losses.values())

    def outcome_tensors(self) -> list[Tensor]:
        """Return what `add_outcome` changes."""
        return [self._skipped, self.lowest_loss_scale, *self.skips.values()]

    def summarise(self, loss_scale: float) -> StepSummary:
        """Read and forget the steps since the last call. Waits for the device. All ranks call it together."""
        # A loss that came up only later is 0 in the rows before.
        rows = torch.nn.utils.rnn.pad_sequence(self._rows, batch_first=True).tolist() if self._rows else []
        self._rows.clear()
        taken = [terms for skipped, *terms in rows if not skipped]
        self._peak_loss = max([self._peak_loss, *map(sum, taken)])
        means = [sum(column) / len(taken) for column in zip(*taken)]
        losses = dict(zip(self._losses, ranks.mean(means))) if taken else {}
        return StepSummary(losses, loss_scale, float(self.lowest_loss_scale), *map(int, self.skips.values()))

    def take_peak_loss(self) -> float:
        """Return the highest loss of a step that was summarised since the last call. All ranks call it together."""
        peak, self._peak_loss = self._peak_loss, 0.0
        return ranks.mean([peak])[0]
