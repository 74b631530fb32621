"""Trading time for memory: a part keeps only its input, and runs again in backward."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from detector.model.layers.norms import running_statistics
from detector.ops.cpu.widened import widened_layers


def recomputed(part: nn.Module, input: Any, *, draws_random_numbers: bool, has_torch_layers: bool = False) -> Any:
    """Return `part(input)` without saving its activations. Backward runs it again, with the same result."""
    if not torch.is_grad_enabled() or not any(parameter.requires_grad for parameter in part.parameters()):
        return part(input)
    statistics, has_run = running_statistics(part), False

    def run(input: Any) -> Any:
        nonlocal has_run
        before = [tensor.clone() for tensor in statistics] if has_run else []
        with widened_layers() if has_torch_layers and input.is_cpu else nullcontext():
            output = part(input)
        for tensor, value in zip(statistics, before):  # the second run must not count the batch again
            tensor.data.copy_(value)
        has_run = True
        return output

    if not statistics and not has_torch_layers:
        return checkpoint(part, input, use_reentrant=False, preserve_rng_state=draws_random_numbers)
    with set_checkpoint_early_stop(False):
        return checkpoint(run, input, use_reentrant=False, preserve_rng_state=draws_random_numbers)
