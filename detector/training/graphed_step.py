"""The training step as CUDA graphs: forward and backward for each shape of batch, and the update."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, distributed, nn

from detector.batch import Batch, round_up
from detector.config.training import RunConfig
from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.ops.backend.launch import missing_reason
from detector.runtime import ranks
from detector.runtime.log import log
from detector.runtime.replay import CudaRecorder, Recorder, Replayer, StepPart
from detector.runtime.torch_private import foreach_add_, forget_unfinished_step, scaler_tensors
from detector.training.objective import gradient_group, trained_norms
from detector.training.step import Stepper

# How far a replay may be from the eager run, as a share of what that run changed.
_BACKWARD_TOLERANCE = 5e-2  # atomics sum in no fixed order
_UPDATE_TOLERANCE = 1e-3


def make_stepper(model: FasterRCNN, config: RunConfig, device: torch.device) -> Stepper:
    """Return a stepper with CUDA graphs where the run can use them, and otherwise the eager one."""
    recorder = recorder_for(model, config, device)
    return GraphedStepper(model, config, device, recorder) if recorder else Stepper(model, config, device)


def recorder_for(model: FasterRCNN, config: RunConfig, device: torch.device) -> Recorder | None:
    """Return what records this run's graphs, or None if it has to do without."""
    if config.cuda_graph is False:
        return None
    obstacle = _obstacle(model, config, device)
    if ranks.highest(1 if obstacle else 0):  # they must all average their gradients in one way
        obstacle = obstacle or "another rank cannot record graphs"
    if obstacle and config.cuda_graph is True:
        raise UserError(f"cuda_graph=true, but {obstacle}.\nSet cuda_graph=auto, which then does without.")
    if obstacle and device.type == "cuda" and not config.compile:
        log.warning(f"Training runs without CUDA graphs, which is slower: {obstacle}.")
    return None if obstacle else CudaRecorder(device)


def _obstacle(model: FasterRCNN, config: RunConfig, device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"the device is {device}"
    if config.compile:
        return "compile=true is set too"
    if ranks.count() > 1 and trained_norms(model):
        return "synchronised BatchNorm waits for the other ranks"
    return missing_reason("roi_align", device, torch.float32)  # the fallbacks wait for the device


class GraphedStepper(Stepper):
    uses_ddp = False  # its hooks cannot be recorded, so the ranks average their gradients between the two graphs

    def __init__(self, model: FasterRCNN, config: RunConfig, device: torch.device, recorder: Recorder | None) -> None:
        super().__init__(model, config, device)
        self.replayer = Replayer(recorder, device)
        self.gradients = GradientSums(self.parameters, device)
        self._backward_part = StepPart(self._backward_into_sums, self._changed_by_backward, _BACKWARD_TOLERANCE)
        self._update_part = StepPart(self._update_from_sums, self._changed_by_update, _UPDATE_TOLERANCE)

    def step(self, batches: Sequence[Batch], learning_rate: float) -> None:
        """An eager pass needs memory beside the graphs'. If there is none, drop them and start the step again."""
        eager_runs = self.replayer.eager_runs
        self.gradients.flat.zero_()
        try:
            super().step(batches, learning_rate)
            self.replayed_steps += self.replayer.eager_runs == eager_runs
            return
        except torch.OutOfMemoryError:
            if self.is_updating or not self.free_memory():
                raise
        self.step(batches, learning_rate)  # outside the handler, whose traceback holds the activations

    def forward_backward(self, batch: Batch, weight: float) -> None:
        self.replayer.run(self._backward_part, weight, tuple(batch.columns), *batch.tensors())

    def update(self) -> None:
        self.gradients.average_over_ranks()
        self.replayer.run(self._update_part)

    def free_memory(self) -> bool:
        return self.replayer.free_memory()

    def close(self) -> None:
        self.replayer.graphs.clear()

    def _backward_into_sums(self, weight: float, column_names: tuple[str, ...], *tensors: Tensor) -> None:
        self.optimizer.zero_grad()  # a pass that failed may have left some
        super().forward_backward(Batch.of_tensors(column_names, tensors), weight)
        self.gradients.collect()

    def _update_from_sums(self) -> None:
        forget_unfinished_step(self.scaler)  # a recording that failed may have left one
        self.gradients.hand_over()
        super().update()

    def _changed_by_backward(self) -> list[Tensor]:
        return [self.gradients.flat, *self.norm_backup.statistics, *self.log.loss_tensors()]

    def _changed_by_update(self) -> list[Tensor]:
        optimizer_state = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        return [
            *self.parameters,
            self.gradients.flat,
            *optimizer_state,
            *scaler_tensors(self.scaler),
            *self.norm_backup.statistics,
            *(self.ema.average if self.ema else []),
            *self.log.outcome_tensors(),
        ]


class GradientSums:
    """A step's gradients at fixed addresses, where several graphs add to them and the ranks average them at once."""

    def __init__(self, parameters: Sequence[nn.Parameter], device: torch.device) -> None:
        starts = [0, *accumulate(round_up(parameter.numel()) for parameter in parameters)]  # aligned for wide loads
        self.flat = parameters[0].new_zeros(starts[-1])
        self._sums = {
            one: self.flat.as_strided(one.shape, one.stride(), start) for one, start in zip(parameters, starts)
        }
        self._used: dict[nn.Parameter, Tensor] = {}  # an optimiser must pass over those that the losses do not reach
        self._group = gradient_group(device)

    def collect(self) -> None:
        """Move the parameters' own gradients into the sums."""
        used = {parameter: sums for parameter, sums in self._sums.items() if parameter.grad is not None}
        foreach_add_(list(used.values()), [parameter.grad for parameter in used])  # type: ignore[misc]
        self._used |= used
        for parameter in used:
            parameter.grad = None

    def average_over_ranks(self) -> None:
        if ranks.count() > 1:
            distributed.all_reduce(self.flat.div_(ranks.count()), group=self._group)

    def hand_over(self) -> None:
        """Make the sums the parameters' gradients."""
        for parameter, sums in self._used.items():
            parameter.grad = sums
