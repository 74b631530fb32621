"""Muon: a weight matrix moves along its momentum with all singular values made equal.

Under AdamW a few directions dominate a new layer's updates, and the rest are learnt late. Here all are learnt at once.
"""

import math
from typing import Any

import torch
from torch import Tensor

# Five rounds of x -> a x + b x^3 + c x^5 take singular values from 0.002 up to between 0.7 and 1.2.
_ROUNDS, _A, _B, _C = 5, 3.4445, -4.7750, 2.0315
_MOST_ROWS = 128  # of a block that is made orthogonal by itself; the cost grows with them
# An update's root mean square, over the rate. For new layers it is AdamW's, so that both can share a rate.
_STEP_SIZE = 0.2
# For pretrained layers it is relative, since their weights' scale differs tenfold between training recipes.
_RELATIVE_STEP_SIZE, _LEAST_SCALE = 2.0, 0.01
# A dead channel's momentum decays for ever. Once its products are subnormal, they take a CPU many times as long.
_LEAST_MOMENTUM = 1e-12


class Muon(torch.optim.AdamW):
    """Muon for the groups whose `muon` is "new" or "pretrained", and fused AdamW for the others."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"] if "muon" in group else []:
                if parameter.grad is not None:
                    self._update(parameter, group)
                    parameter.grad = None  # so that AdamW passes it over
        super().step()

    def _update(self, weight: Any, group: dict[str, Any]) -> None:
        state, share = self.state[weight], 1 - group["betas"][0]
        if not state:  # AdamW wants a step in every state that it loads
            state.update(step=weight.new_zeros(()), momentum=torch.zeros_like(weight))
        taken = getattr(self, "found_inf", weight.new_zeros(())) == 0  # GradScaler sets it
        gradient = weight.grad.where(taken, state["momentum"])
        state["momentum"].lerp_(gradient, share)
        torch.hardshrink(state["momentum"], _LEAST_MOMENTUM, out=state["momentum"])
        direction = gradient.lerp_(state["momentum"], 1 - share).movedim(1, -1)  # Nesterov's, in the order of memory

        rows = math.gcd(len(weight), _MOST_ROWS) if len(weight) > _MOST_ROWS else len(weight)
        blocks = orthogonalised(direction.reshape(len(weight) // rows, rows, -1))
        size = _STEP_SIZE
        if group["muon"] == "pretrained":
            size = _RELATIVE_STEP_SIZE * (weight.norm() / weight.numel() ** 0.5).clamp(min=_LEAST_SCALE)
        rate = group["lr"] * taken
        weight.mul_(1 - rate * group["weight_decay"])
        weight.addcmul_(blocks.view(direction.shape).movedim(-1, 1), -rate * size * max(blocks.shape[1:]) ** 0.5)


def orthogonalised(matrices: Tensor) -> Tensor:
    """About U V^T of each matrix's SVD. The Newton-Schulz rounds run on the small Gram matrices."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalised(matrices.mT).mT.contiguous()
    gram = matrices @ matrices.mT
    squared_norms = gram.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None].clamp(min=1e-30)
    gram = gram / squared_norms
    product = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device) / squared_norms.sqrt()
    for remaining in reversed(range(_ROUNDS)):
        factor = (gram @ gram).mul_(_C).add_(gram, alpha=_B)
        factor.diagonal(dim1=-2, dim2=-1).add_(_A)
        product = factor @ product
        if remaining:
            gram = factor @ gram @ factor
    return product @ matrices
