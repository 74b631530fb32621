"""Finding out why steps keep being skipped."""

from functools import partial

import torch
from torch import Tensor

from detector.batch import Batch
from detector.errors import TrainingFailed
from detector.loading.loader import TrainingBatches
from detector.runtime import ranks
from detector.runtime.devices import autocast
from detector.training.schedule import Schedule
from detector.training.step import Stepper
from detector.training.step_log import StepSummary

_MAX_SKIPS_IN_A_ROW = 16
_MIN_LOSS_SCALE = 1 / 16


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
