"""Running parts of the step as recorded graphs, each of which must first prove itself against an eager run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from detector.runtime.log import ANY_RANK, log

Work = Callable[[], None]
Record = Callable[[Work], Work]  # returns the replay. It may or may not run the work itself

MOST_GRAPHS = 32  # further shapes run eagerly


@dataclass
class _Graph:
    replay: Work
    inputs: list[Any]  # the tensors among them are those that it reads
    proven: bool = False

    def run(self, inputs: Sequence[Any]) -> None:
        for own, given in zip(self.inputs, inputs):
            if isinstance(own, Tensor):
                own.copy_(given, non_blocking=True)
        self.replay()


class _Snapshot:
    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        self.tensors, self.values = tensors, [tensor.detach().clone() for tensor in tensors]
        self.generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        self.random_state = self.generator.get_state()

    def restore(self) -> None:
        for tensor, value in zip(self.tensors, self.values):
            tensor.detach().copy_(value)
        self.generator.set_state(self.random_state)


class Replayer:
    """A work returns nothing, and changes only the tensors of `state`, in place.

    It runs eagerly the first time that it meets a shape, and is recorded the second time. The third time it runs both
    ways, by when a value that the recording froze has moved on. From then on it is only replayed.
    """

    def __init__(self, record: Record | None, state: Callable[[], list[Tensor]], device: torch.device) -> None:
        self.record, self.state, self.device = record, state, device
        self.graphs: dict[Any, _Graph] = {}
        self._seen: set[Any] = set()

    def run(self, work: Callable[..., None], *inputs: Any, tolerance: float) -> None:
        """Inputs that are no tensors get a graph for each value. `tolerance` is relative to the change in a tensor."""
        key = work, *((one.shape, one.dtype) if isinstance(one, Tensor) else one for one in inputs)
        if key in self.graphs and self.graphs[key].proven:
            return self.graphs[key].run(inputs)
        inputs = tuple(one.to(self.device, non_blocking=True) if isinstance(one, Tensor) else one for one in inputs)
        before = self._run_eagerly(work, inputs)
        if self.record and key in self._seen and (key in self.graphs or len(self.graphs) < MOST_GRAPHS):
            self._advance(key, work, inputs, before, tolerance)
        self._seen.add(key)
        return None

    def make_room(self) -> bool:
        """After running out of memory: free that of the graphs, if there are any."""
        had_graphs = bool(self.graphs)
        if had_graphs:
            self._give_up("there is too little memory for them")
        return had_graphs

    def _run_eagerly(self, work: Callable[..., None], inputs: Sequence[Any]) -> _Snapshot | None:
        """Returns the state before the work, if there are graphs."""
        before = None
        try:
            before = _Snapshot(self.state(), self.device) if self.graphs else None
            work(*inputs)
            return before
        except torch.OutOfMemoryError:
            if not self.make_room():
                raise
        if before:  # outside the handler, whose traceback holds the activations
            before.restore()
        work(*inputs)
        return None

    def _advance(self, key: Any, work: Any, inputs: Sequence[Any], before: _Snapshot | None, tolerance: float) -> None:
        """Record the work, or check its graph. Either way, the eager run's result is what remains."""
        after = None
        try:
            after = _Snapshot(self.state(), self.device)
            if before and key in self.graphs:
                before.restore()
                self.graphs[key].run(inputs)
                error = _relative_error(before, after)
                self.graphs[key].proven = error is not None
                if error is not None and not error <= tolerance:
                    self._give_up(f"a replay differs from the eager step by {error:.1e} of its effect")
            elif self.record:
                own = [one.clone() if isinstance(one, Tensor) else one for one in inputs]
                self.graphs[key] = _Graph(self.record(lambda: work(*own)), own)
        except torch.OutOfMemoryError:
            self._give_up("there is too little memory for them")
        except RuntimeError as error:
            self._give_up(f"the step cannot be recorded ({str(error).strip().splitlines()[0][:200]})")
        finally:
            if after:
                after.restore()

    def _give_up(self, reason: str) -> None:
        self.record = None
        self.graphs.clear()
        log.warning(f"Training goes on without CUDA graphs, which is slower: {reason}.", extra=ANY_RANK)


def _relative_error(before: _Snapshot, expected: _Snapshot) -> float | None:
    """Of the state as it is now, in the tensor where it is largest. None if an overflow makes the comparison void."""
    rows = []
    for now, old, wanted in zip(expected.tensors, before.values, expected.values, strict=True):
        now, old, wanted = now.detach().float(), old.float(), wanted.float()
        rows.append(torch.stack([(now - wanted).norm(), (wanted - old).norm()]))
    errors, effects = torch.stack(rows).unbind(1)
    if not math.isfinite(effects.sum()):
        return None
    return float((errors / effects).where(errors != 0, 0).max())
