"""Trading time for memory: a part keeps only its input, and runs again in backward."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from detector.model.norms import running_statistics
from detector.ops.widened import widened_layers


def recomputed(part: nn.Module, input: Any, plain_layers: bool = False) -> Any:
    """`part(input)`. Only with `plain_layers`, which are PyTorch's own, may it draw random numbers."""
    if not torch.is_grad_enabled() or not any(parameter.requires_grad for parameter in part.parameters()):
        return part(input)
    statistics, has_run = running_statistics(part), False

    def run(input: Any) -> Any:
        nonlocal has_run
        before = [tensor.clone() for tensor in statistics] if has_run else []
        with widened_layers() if plain_layers and input.is_cpu else nullcontext():
            output = part(input)
        for tensor, value in zip(statistics, before):  # a batch counts once
            tensor.data.copy_(value)
        has_run = True
        return output

    if not statistics and not plain_layers:
        return checkpoint(part, input, use_reentrant=False, preserve_rng_state=False)
    with set_checkpoint_early_stop(False):
        return checkpoint(run, input, use_reentrant=False, preserve_rng_state=plain_layers)
