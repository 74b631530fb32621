"""Muon: a weight matrix moves along its momentum with all singular values made equal.

Under AdamW a few directions dominate a new layer's updates, and the rest are learnt late. Here all are learnt at once.
"""

import math
from typing import Any

import torch
from torch import Tensor

from detector.ops.muon import Matrix, muon_update

# An update's root mean square, over the rate. For new layers it is AdamW's, so that both can share a rate.
_STEP_SIZE = 0.2
# For pretrained layers it is relative, since their weights' scale differs tenfold between training recipes.
_RELATIVE_STEP_SIZE, _LEAST_SCALE = 2.0, 0.01


class Muon(torch.optim.AdamW):
    """Muon for the groups whose `muon` is "new" or "pretrained", and fused AdamW for the others."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if "muon" in group and weights:
                self._update(weights, group)
        super().step()

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        taken = getattr(self, "found_inf", weights[0].new_zeros(())) == 0  # GradScaler sets it
        rate = group["lr"] * taken
        matrices = []
        for weight, step_size in zip(weights, rate * _step_sizes(weights, group["muon"])):
            state = self.state[weight]
            if not state:  # AdamW wants a step in every state that it loads
                state.update(step=weight.new_zeros(()), momentum=torch.zeros_like(weight))
            matrices.append(Matrix(weight, weight.grad, state["momentum"], step_size))
            weight.grad = None  # so that AdamW passes it over
        muon_update(matrices, group["betas"][0], 1 - rate * group["weight_decay"], taken)


def _step_sizes(weights: list[Tensor], kind: str) -> Tensor:
    """Return the root mean square of each weight's update, over the rate."""
    if kind == "new":
        return weights[0].new_full((len(weights),), _STEP_SIZE)
    scales = torch._foreach_div(torch._foreach_norm(weights), [math.sqrt(weight.numel()) for weight in weights])
    return _RELATIVE_STEP_SIZE * torch.stack(scales).clamp(min=_LEAST_SCALE)
