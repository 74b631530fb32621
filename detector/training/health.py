"""Noticing a run that has gone wrong: steps that keep being skipped, and weights that are finite but useless."""

from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from detector.batch import Batch
from detector.errors import TrainingFailed
from detector.loading.loader import TrainingBatches
from detector.runtime import ranks
from detector.runtime.devices import autocast
from detector.training.schedule import Schedule
from detector.training.step import Stepper
from detector.training.step_state import StepSummary

_MAX_SKIPS_IN_A_ROW = 16
_MIN_LOSS_SCALE = 1 / 16
# Factors on the lowest loss so far, or on 1 if that is lower. An untrained detector's loss is between 2 and 6.
_DIVERGED = 10
_EXPLODED = 100


def require_healthy(stepper: Stepper, summary: StepSummary, batches: TrainingBatches, schedule: Schedule) -> None:
    """Raise TrainingFailed if steps keep being skipped, with what a rerun of the last shows. On all ranks."""
    if stepper.config.precision == "fp16":
        failing = summary.loss_scale < _MIN_LOSS_SCALE  # every skip halves it
    else:
        failing = summary.skipped_in_a_row >= _MAX_SKIPS_IN_A_ROW
    if not failing:
        return
    step = summary.last_skipped
    stepper.seed_samplers(step)
    findings = []
    for indices, batch in zip(batches.indices(step), batches.read(step, schedule.image_progress(step))):
        if faults := _faults(stepper, batch.to(stepper.device), summary.loss_scale):
            findings.append([*faults, "Images: " + ", ".join(str(batches.annotations.path(i)) for i in indices)])
    found = [finding for part in ranks.gather(findings) for finding in part]
    lines = ranks.on_first(lambda: found[0] if found else ["Nothing overflowed this time."])
    advice = "precision=bf16, whose range is fp32's, " if stepper.config.precision == "fp16" else ""
    raise TrainingFailed(
        f"Stopped at step {stepper.steps}: gradients are not finite ({summary.skipped} steps skipped, "
        f"{summary.skipped_in_a_row} in a row, loss scale {summary.loss_scale:g}). Step {step + 1}, run again:\n"
        + "".join(f"  {line}\n" for line in lines)
        + f"Try {advice}a lower train.lr or more train.warmup_steps, and look at these images' boxes with "
        "`detector check-data`."
    )


def _faults(stepper: Stepper, batch: Batch, loss_scale: float) -> list[str]:
    """Run forward and backward, and name what is not finite. Empty if everything is."""
    model, overflows = stepper.model, []

    def check(where: str, tensor: Tensor) -> None:
        if not tensor.isfinite().all():
            overflows.append(where)

    def after_forward(name: str, module: object, inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            check(f"{name}, in its output", output)
            if output.requires_grad:
                output.register_hook(partial(check, f"{name}, in the gradient of its output"))

    hooks = [module.register_forward_hook(partial(after_forward, name)) for name, module in model.named_modules()]
    with autocast(stepper.device, stepper.config.precision):
        losses = model.losses(batch)
    for hook in hooks:
        hook.remove()
    model.zero_grad()
    (torch.stack(list(losses.values())).sum() * loss_scale).backward()
    for name, parameter in reversed(list(model.named_parameters())):
        if parameter.grad is not None:
            check(f"{name}, in its gradient", parameter.grad)
    terms = ", ".join(name for name, loss in losses.items() if not loss.isfinite())
    if not overflows and not terms:
        return []
    first = overflows[0] if overflows else "in the loss"
    return [f"Loss terms that are not finite: {terms or 'none'}", f"First overflow: {first}"]


class DivergenceTest:
    """Follows the loss of one fixed batch, so that a hard batch is not mistaken for bad weights."""

    def __init__(self, stepper: Stepper, batch: Batch) -> None:
        self._stepper, self._batch = stepper, batch
        self._lowest = trial_loss(stepper, batch)

    def check(self) -> None:
        """Raise TrainingFailed if the current weights must not be saved. All ranks call it together, and agree."""
        loss, peak = trial_loss(self._stepper, self._batch), self._stepper.log.take_peak_loss()
        usual = max(self._lowest, 1)
        if not loss <= _DIVERGED * usual:  # NaN too
            fault = f"The loss of one fixed batch rose from {self._lowest:.3g} to {loss:.3g}."
        # After an explosion a network often settles on constant outputs, whose loss looks harmless.
        elif peak > _EXPLODED * usual and loss > self._lowest:
            fault = f"The loss rose to {peak:.3g}, and has not come back to {self._lowest:.3g}."
        else:
            self._lowest = min(self._lowest, loss)
            return
        raise TrainingFailed(
            f"Stopped at step {self._stepper.steps}: training has diverged, so these weights are not saved. {fault}\n"
            "Try a lower train.lr or more train.warmup_steps."
        )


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
