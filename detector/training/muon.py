"""Muon: a weight matrix moves along its momentum with all singular values made equal.

Under AdamW a few directions dominate a new layer's updates, and the rest are learnt late. Here all are learnt at once.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detector.runtime.torch_private import foreach_div, foreach_mul_, foreach_norm

# An update's root mean square, over the rate. For new layers it is AdamW's, so that both can share a rate.
_STEP_SIZE = 0.2
# For pretrained layers it is relative, since their weights' scale differs tenfold between training recipes.
_RELATIVE_STEP_SIZE, _LEAST_SCALE = 2.0, 0.01
# Five rounds of x -> a x + b x^3 + c x^5 take singular values from 0.002 up to between 0.7 and 1.2.
_ROUNDS, _A, _B, _C = 5, 3.4445, -4.7750, 2.0315
_MOST_ROWS = 128  # of a block that is made orthogonal by itself; the cost grows with them
# A dead channel's momentum decays for ever. Once its products are subnormal, they take a CPU many times as long.
_LEAST_MOMENTUM = 1e-12
_MOST_MATRICES = 32  # of a batch, whose Gram matrices and copies are all held at once


class Matrix(NamedTuple):
    """A weight whose first axis is its rows, and what moves it."""

    weight: Tensor
    gradient: Tensor
    momentum: Tensor
    step_size: Tensor  # a scalar: about the root mean square of the update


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
    scales = foreach_div(foreach_norm(weights), [math.sqrt(weight.numel()) for weight in weights])
    return _RELATIVE_STEP_SIZE * torch.stack(scales).clamp(min=_LEAST_SCALE)


def muon_update(matrices: Sequence[Matrix], beta: float, decay: Tensor, taken: Tensor) -> None:
    """Update the momenta, multiply the weights by `decay` and move them. The gradients may be overwritten.

    Where the scalar `taken` is false, nothing changes, and the gradients need not be finite.
    """
    batches = defaultdict(list)
    for matrix in matrices:
        batches[min(_block_shape(matrix.weight)), matrix.weight.dtype].append(matrix)
    for batch in batches.values():
        for first in range(0, len(batch), _MOST_MATRICES):
            _update_batch(batch[first : first + _MOST_MATRICES], beta, decay, taken)


def _update_batch(matrices: Sequence[Matrix], beta: float, decay: Tensor, taken: Tensor) -> None:
    """`muon_update` for matrices of one dtype whose blocks have the same shorter side."""
    directions = []
    for _, gradient, momentum, _ in matrices:
        torch.where(taken, gradient, momentum, out=gradient)
        momentum.lerp_(gradient, 1 - beta)
        torch.hardshrink(momentum, _LEAST_MOMENTUM, out=momentum)
        # Nesterov's, in new memory: a product rounds by its operands' alignment, and DDP's changes with a resume.
        directions.append(_blocks(gradient.lerp(momentum, beta)))
    grams = torch.cat([direction @ direction.mT for direction in directions])
    factors = (_orthogonalisers(grams) * taken).split([len(direction) for direction in directions])

    foreach_mul_([matrix.weight for matrix in matrices], decay.where(taken, 1).to(grams.dtype))
    for (weight, _, _, step_size), direction, factor in zip(matrices, directions, factors):
        blocks = _blocks(weight).baddbmm_(factor * step_size, direction, alpha=-math.sqrt(direction.shape[2]))
        if not _has_dense_rows(weight):  # then `blocks` is a copy
            rows = blocks if blocks.shape[1:] == _block_shape(weight) else blocks.mT
            weight.movedim(1, -1).copy_(rows.reshape(weight.movedim(1, -1).shape))


def _orthogonalisers(grams: Tensor) -> Tensor:
    """From the Gram matrices M M^T, return those F for which F M is about U V^T of the SVD of M.

    The Newton-Schulz rounds thus run on small square matrices, however long the rows of M are.
    """
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(1)[:, None, None].clamp(min=1e-30)
    grams = grams / squared_norms
    product = torch.eye(grams.shape[1], dtype=grams.dtype, device=grams.device) / squared_norms.sqrt()
    for remaining in reversed(range(_ROUNDS)):
        factor = torch.baddbmm(grams, grams, grams, beta=_B, alpha=_C)
        factor.diagonal(dim1=1, dim2=2).add_(_A)
        product = factor @ product
        if remaining:
            grams = factor @ grams @ factor
    return product


def _block_shape(weight: Tensor) -> tuple[int, int]:
    rows = weight.shape[0]
    return math.gcd(rows, _MOST_ROWS) if rows > _MOST_ROWS else rows, weight.shape[1:].numel()


def _blocks(tensor: Tensor) -> Tensor:
    """Cut a weight into blocks [count, shorter side, longer side]. They are a view if it has dense rows."""
    rows, length = _block_shape(tensor)
    blocks = tensor.movedim(1, -1).contiguous().view(-1, rows, length)
    return blocks.mT if rows > length else blocks


def _has_dense_rows(tensor: Tensor) -> bool:
    """Whether it is a contiguous matrix, or channels-last."""
    return tensor.movedim(1, -1).is_contiguous()
