"""A CUDA graph's two properties on the CPU: a replay uses the recorded addresses, and the recorded Python values."""

from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.counting import reads_values
from detector.ops.backend import cpu


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.inside_an_op, self.cpu_launch = [], False, cpu.launch

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if reads_values(op, args):
            raise RuntimeError(f"{op} would wait for the device")
        self.inside_an_op = True
        try:
            result = op(*args, **kwargs or {})
        finally:
            self.inside_an_op = False
        if not (op.is_view or torch.Tag.inplace_view in op.tags or op.namespace == "profiler"):
            # These aliases keep the memory, and their shapes of this moment.
            self.calls.append(partial(_redo, op, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs, result))))
        return result

    def launch(self, *arguments):
        """Our kernels take addresses, which a replay passes on as they were."""
        self.cpu_launch(*arguments)
        if not self.inside_an_op:
            self.calls.append(partial(self.cpu_launch, *arguments))

    @torch.no_grad()
    def replay(self):
        for call in self.calls:
            call()


def _redo(op, args, kwargs, recorded):
    for old, new in zip(tree_leaves(recorded), tree_leaves(op(*args, **kwargs or {})), strict=True):
        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


def record(work):
    recording = Recording()
    with recording, patch.object(cpu, "launch", recording.launch):
        work()
    return recording.replay


def with_graphs(recorder=record):
    """Steppers that are made in this context replay on the CPU."""
    return patch("detector.training.graphed_step.recorder_for", lambda *_: recorder)
