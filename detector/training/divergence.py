"""Telling diverged weights from healthy ones before they are saved. They can be finite and still be useless."""

from operator import itemgetter

import torch

from detector.batch import Batch
from detector.runtime import ranks
from detector.runtime.devices import autocast
from detector.training.step import Stepper

# Factors on the lowest loss so far, or on 1 if that is lower. An untrained detector's loss is between 2 and 6.
_DIVERGED = 10
_EXPLODED = 100


class DivergenceTest:
    """Follows the loss of one fixed batch, so that a hard batch is not mistaken for bad weights."""

    def __init__(self, stepper: Stepper, batch: Batch) -> None:
        self._stepper, self._batch = stepper, batch
        self._lowest = trial_loss(stepper, batch)

    def fault(self) -> str | None:
        """Return why the current weights must not be saved, or None. All ranks call it together, and get one answer."""
        loss, peak = trial_loss(self._stepper, self._batch), self._stepper.log.take_peak_loss()
        usual = max(self._lowest, 1)
        if not loss <= _DIVERGED * usual:  # NaN too
            return f"The loss of one fixed batch rose from {self._lowest:.3g} to {loss:.3g}."
        # After an explosion a network often settles on constant outputs, whose loss looks harmless.
        if peak > _EXPLODED * usual and loss > self._lowest:
            return f"The loss rose to {peak:.3g}, and has not come back to {self._lowest:.3g}."
        self._lowest = min(self._lowest, loss)
        return None


def trial_loss(stepper: Stepper, batch: Batch) -> float:
    """Return the batch's loss in fp32, with fixed samples, and leave the model as it was. On all ranks together."""
    try:
        loss = _mean_loss(stepper, batch)
    except torch.OutOfMemoryError:
        if not stepper.free_memory():
            raise
        loss = None
    # The second try is outside the handler, whose traceback holds the activations.
    return ranks.mean([_mean_loss(stepper, batch) if loss is None else loss])[0]


@torch.no_grad()
def _mean_loss(stepper: Stepper, batch: Batch) -> float:
    """One image at a time: in fp32, a whole batch could take more memory than a step in half precision does."""
    # A BatchNorm that trains needs two values for each channel, which one small image may not have.
    group = 2 if stepper.norm_backup.statistics else 1
    groups = torch.arange(len(batch.images)).tensor_split(max(1, len(batch.images) // group))
    parts = [batch.map(itemgetter(slice(int(rows[0]), int(rows[-1]) + 1))) for rows in groups]
    stepper.seed_samplers(0)
    stepper.norm_backup.save()
    try:
        with autocast(stepper.device, "fp32"):
            losses = [float(sum(stepper.model.losses(part.to(stepper.device)).values())) for part in parts]
    finally:
        stepper.norm_backup.restore()
    return sum(losses) / len(losses)
