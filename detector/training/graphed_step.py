"""The training step as CUDA graphs: forward and backward for each shape of batch, and the update."""

from collections.abc import Sequence

import torch
from torch import Tensor

from detector.batch import Batch
from detector.config.training import RunConfig
from detector.model.faster_rcnn import FasterRCNN
from detector.training.cuda_graphs import recorder_for
from detector.training.gradients import GradientSums
from detector.training.replay import Recorder, Replayer, StepPart
from detector.training.step import Stepper

# How far a replay may be from the eager run, as a share of what that run changed.
_BACKWARD_TOLERANCE = 5e-2  # atomics sum in no fixed order
_UPDATE_TOLERANCE = 1e-3


def make_stepper(model: FasterRCNN, config: RunConfig, device: torch.device) -> Stepper:
    """Return a stepper with CUDA graphs where the run can use them, and otherwise the eager one."""
    recorder = recorder_for(model, config, device)
    return GraphedStepper(model, config, device, recorder) if recorder else Stepper(model, config, device)


class GraphedStepper(Stepper):
    uses_ddp = False  # its hooks cannot be recorded, so the ranks average their gradients between the two graphs

    def __init__(self, model: FasterRCNN, config: RunConfig, device: torch.device, recorder: Recorder | None) -> None:
        super().__init__(model, config, device)
        self.replayer = Replayer(recorder, device)
        self.gradients = GradientSums(self.parameters, device)
        self._backward_part = StepPart(self._backward_into_sums, self._changed_by_backward, _BACKWARD_TOLERANCE)
        self._update_part = StepPart(self._update_from_sums, self._changed_by_update, _UPDATE_TOLERANCE)

    def step(self, batches: Sequence[Batch], learning_rate: float) -> None:
        eager_runs = self.replayer.eager_runs
        super().step(batches, learning_rate)
        self.replayed_steps += self.replayer.eager_runs == eager_runs

    def free_memory(self) -> bool:
        return self.replayer.free_memory()

    def close(self) -> None:
        self.replayer.graphs.clear()

    def _accumulate_gradients(self, batches: Sequence[Batch]) -> None:
        """An eager pass needs memory beside the graphs'. If there is none, drop them and start the step again."""
        self.gradients.flat.zero_()
        try:
            return super()._accumulate_gradients(batches)
        except torch.OutOfMemoryError:
            if not self.free_memory():
                raise
        self.norm_backup.restore()  # outside the handler, whose traceback holds the activations
        return self._accumulate_gradients(batches)

    def _add_gradients(self, batch: Batch, weight: float) -> None:
        self.replayer.run(self._backward_part, weight, tuple(batch.columns), *batch.tensors())

    def _apply_gradients(self) -> None:
        self.gradients.average_over_ranks()
        self.replayer.run(self._update_part)

    def _backward_into_sums(self, weight: float, column_names: tuple[str, ...], *tensors: Tensor) -> None:
        self.optimizer.zero_grad()  # a pass that failed may have left some
        self._forward_backward(Batch.of_tensors(column_names, tensors), weight)
        self.gradients.collect()

    def _update_from_sums(self) -> None:
        self.scaler._per_optimizer_states.clear()  # a recording that failed may have left one
        self.gradients.hand_over()
        self._optimizer_step()

    def _changed_by_backward(self) -> list[Tensor]:
        return [self.gradients.flat, *self.norm_backup.statistics, *self.log.loss_tensors()]

    def _changed_by_update(self) -> list[Tensor]:
        optimizer_state = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        scaler_state = [tensor for tensor in (self.scaler._scale, self.scaler._growth_tracker) if tensor is not None]
        return [
            *self.parameters,
            self.gradients.flat,
            *optimizer_state,
            *scaler_state,
            *self.norm_backup.statistics,
            *(self.ema.average if self.ema else []),
            *self.log.outcome_tensors(),
        ]
