"""Running parts of the step as recorded graphs. Each graph is checked against an eager run before it is relied on."""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from detector.runtime.log import ANY_RANK, log
from detector.runtime.torch_private import abandon_capture

StepFn = Callable[[], None]
Recorder = Callable[[StepFn], StepFn]  # returns the replay. It may or may not run the function itself

MAX_GRAPHS = 32  # further shapes run eagerly


@dataclass(frozen=True)
class StepPart:
    function: Callable[..., None]  # returns nothing
    changed_tensors: Callable[[], list[Tensor]]  # all that the function changes, which it does in place
    tolerance: float  # of a replay's error in a tensor, as a share of the eager run's change to it


@dataclass
class _Graph:
    replay: StepFn
    inputs: list[Any]  # the replay reads the tensors among them
    verified: bool = False

    def run(self, inputs: Sequence[Any]) -> None:
        for own, given in zip(self.inputs, inputs):
            if isinstance(own, Tensor):
                own.copy_(given, non_blocking=True)
        self.replay()


class _Snapshot:
    """A copy of some tensors and of the device's random state."""

    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        self.tensors, self.values = tensors, [tensor.detach().clone() for tensor in tensors]
        on_gpu = device.type == "cuda"
        self.generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        self.random_state = self.generator.get_state()

    def restore(self) -> None:
        for tensor, value in zip(self.tensors, self.values):
            tensor.detach().copy_(value)
        self.generator.set_state(self.random_state)


class Replayer:
    """Keeps a graph for each part and each shape of its inputs.

    The first time, the part runs eagerly. The second time it is recorded too. The third time it runs both ways, which
    shows any Python value that the recording has frozen. From then on it is only replayed.
    """

    def __init__(self, recorder: Recorder | None, device: torch.device) -> None:
        self.recorder, self.device = recorder, device
        self.graphs: dict[Any, _Graph] = {}
        self.eager_runs = 0
        self._seen: set[Any] = set()
        self._warned_of_shapes = False

    def run(self, part: StepPart, *inputs: Any) -> None:
        """Inputs that are not tensors get a graph for each value."""
        key = part, *((one.shape, one.dtype) if isinstance(one, Tensor) else one for one in inputs)
        graph = self.graphs.get(key)
        if graph and graph.verified:
            graph.run(inputs)
            return
        self.eager_runs += 1
        inputs = tuple(one.to(self.device, non_blocking=True) if isinstance(one, Tensor) else one for one in inputs)
        if graph:
            self._run_and_verify(part, inputs, graph)
            return
        part.function(*inputs)
        if key in self._seen:
            self._record(part, inputs, key)
        self._seen.add(key)

    def free_memory(self) -> bool:
        """Drop the graphs after running out of memory, and say whether there were any."""
        had_graphs = bool(self.graphs)
        if had_graphs:
            self._give_up(torch.OutOfMemoryError())
        return had_graphs

    def _record(self, part: StepPart, inputs: Sequence[Any], key: Any) -> None:
        """Record the part, and leave its tensors as they were."""
        if self.recorder is None:
            return
        if len(self.graphs) >= MAX_GRAPHS:
            self._warn_of_shapes()
            return
        state = None
        try:
            state = _Snapshot(part.changed_tensors(), self.device)
            own_inputs = [one.clone() if isinstance(one, Tensor) else one for one in inputs]
            self.graphs[key] = _Graph(self.recorder(lambda: part.function(*own_inputs)), own_inputs)
        except RuntimeError as error:
            self._give_up(error)
        finally:
            if state:
                state.restore()

    def _run_and_verify(self, part: StepPart, inputs: Sequence[Any], graph: _Graph) -> None:
        """Run the part eagerly, then replay it from the same state and compare. The eager result is what remains."""
        before = after = None
        try:
            before = _Snapshot(part.changed_tensors(), self.device)
        except torch.OutOfMemoryError as error:
            self._give_up(error)
        part.function(*inputs)
        if before is None:
            return
        try:
            after = _Snapshot(part.changed_tensors(), self.device)
            before.restore()
            graph.run(inputs)
            difference = _relative_difference(before, after)
            graph.verified = difference is not None
            if difference is not None and not difference <= part.tolerance:
                self._give_up(f"a replay differs from the eager step by {difference:.1e} of its effect")
        except RuntimeError as error:
            self._give_up(error)
        finally:
            if after:
                after.restore()

    def _give_up(self, reason: str | RuntimeError) -> None:
        if isinstance(reason, torch.OutOfMemoryError):
            reason = "there is too little memory for them"
        elif isinstance(reason, RuntimeError):
            first_line = str(reason).strip().partition("\n")[0]
            reason = f"the step cannot be recorded ({first_line[:200]})"
        self.recorder = None
        self.graphs.clear()
        log.warning(f"Training goes on without CUDA graphs, which is slower: {reason}.", extra=ANY_RANK)

    def _warn_of_shapes(self) -> None:
        if not self._warned_of_shapes:
            message = (
                f"Some shapes of batch train without CUDA graphs, which is slower: there are {MAX_GRAPHS} already."
            )
            log.warning(message, extra=ANY_RANK)
        self._warned_of_shapes = True


def _relative_difference(before: _Snapshot, expected: _Snapshot) -> float | None:
    """Return how far the tensors now are from `expected`, relative to the change from `before`, in the worst of them.

    None means that the eager run overflowed, so that nothing can be told.
    """
    if len(before.tensors) != len(expected.tensors):  # the eager run made state that the graph does not know
        return math.inf
    rows = []
    for now, old, wanted in zip(expected.tensors, before.values, expected.values):
        now, old, wanted = now.detach().float(), old.float(), wanted.float()
        rows.append(torch.stack([(now - wanted).norm(), (wanted - old).norm()]))
    differences, changes = torch.stack(rows).unbind(1)
    if not math.isfinite(changes.sum()):
        return None
    return float((differences / changes).where(differences != 0, 0).max())


class CudaRecorder:
    """Its graphs share one pool of memory. They may replay in any order, since none leaves a result in it."""

    def __init__(self, device: torch.device) -> None:
        gc.collect()  # an earlier graph that is freed during a capture would void it
        self.device, self.pool, self.stream = device, torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def __call__(self, function: StepFn) -> StepFn:
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[self.device.index]
        spare_state = generator.clone_state()
        try:
            # thread_local leaves the loader free to pin memory meanwhile.
            with torch.cuda.stream(self.stream), torch.cuda.graph(graph, self.pool, self.stream, "thread_local"):
                function()
        except RuntimeError:
            # A capture that CUDA has voided leaves PyTorch's generator and allocator believing that it goes on.
            generator.graphsafe_set_state(spare_state)
            abandon_capture(self.device, self.pool)
            raise
        return graph.replay
