"""Telling diverged weights from healthy ones before they are saved. They can be finite and still be lost."""

from detector.batch import Batch
from detector.training.step import Stepper

# Factors on the lowest loss so far, or on 1 if that is lower. An untrained detector's loss is between 2 and 6.
_DIVERGED = 10
_EXPLODED = 100


class DivergenceTest:
    """Follows the loss of one fixed batch, so that a hard batch is not mistaken for bad weights."""

    def __init__(self, stepper: Stepper, batch: Batch) -> None:
        self._stepper, self._batch = stepper, batch
        self._lowest = stepper.trial_loss(batch)

    def fault(self) -> str | None:
        """Why the current weights must not be saved, if so. All ranks call it together, and get one answer."""
        loss, peak, usual = self._stepper.trial_loss(self._batch), self._stepper.take_peak_loss(), max(self._lowest, 1)
        if not loss <= _DIVERGED * usual:  # NaN too
            return f"The loss of one fixed batch rose from {self._lowest:.3g} to {loss:.3g}."
        # After an explosion a network often settles on constant outputs, whose loss looks harmless.
        if peak > _EXPLODED * usual and loss > self._lowest:
            return f"The loss rose to {peak:.3g}, and has not come back to {self._lowest:.3g}."
        self._lowest = min(self._lowest, loss)
        return None
