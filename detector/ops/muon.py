"""Muon's update of many weights at once: in a kernel on the CPU, and otherwise in batched matrix products."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from detector.ops.backend.launch import launch
from detector.ops.dispatch import has_kernel, is_eager

# Five rounds of x -> a x + b x^3 + c x^5 take singular values from 0.002 up to between 0.7 and 1.2.
_ROUNDS, _A, _B, _C = 5, 3.4445, -4.7750, 2.0315
_MOST_ROWS = 128  # of a block that is made orthogonal by itself; the cost grows with them
# A dead channel's momentum decays for ever. Once its products are subnormal, they take a CPU many times as long.
_LEAST_MOMENTUM = 1e-12
_MOST_MATRICES, _WIDTH = 32, 64  # as in muon.h


class Matrix(NamedTuple):
    """A weight whose first axis is its rows, and what moves it."""

    weight: Tensor
    gradient: Tensor
    momentum: Tensor
    step_size: Tensor  # a scalar: about the root mean square of the update


def muon_update(matrices: Sequence[Matrix], beta: float, decay: Tensor, taken: Tensor) -> None:
    """Update the momenta, multiply the weights by `decay` and move them. The gradients may be overwritten.

    Where the scalar `taken` is false, nothing changes, and the gradients need not be finite.
    """
    batches = defaultdict(list)
    for matrix in matrices:
        update = _kernel_update if _kernel_supports(matrix) else plain_muon_update
        batches[update, min(_block_shape(matrix.weight)), matrix.weight.dtype].append(matrix)
    for (update, *_), batch in batches.items():
        for first in range(0, len(batch), _MOST_MATRICES):
            update(batch[first : first + _MOST_MATRICES], beta, decay, taken)


def plain_muon_update(matrices: Sequence[Matrix], beta: float, decay: Tensor, taken: Tensor) -> None:
    """`muon_update` in PyTorch, for matrices of one dtype whose blocks have the same shorter side."""
    directions = []
    for _, gradient, momentum, _ in matrices:
        torch.where(taken, gradient, momentum, out=gradient)
        momentum.lerp_(gradient, 1 - beta)
        torch.hardshrink(momentum, _LEAST_MOMENTUM, out=momentum)
        directions.append(_blocks(gradient.lerp_(momentum, beta)))  # Nesterov's
    grams = torch.cat([direction @ direction.mT for direction in directions])
    factors = (orthogonalisers(grams) * taken).split([len(direction) for direction in directions])

    torch._foreach_mul_([matrix.weight for matrix in matrices], decay.where(taken, 1).to(grams.dtype))
    for (weight, _, _, step_size), direction, factor in zip(matrices, directions, factors):
        blocks = _blocks(weight).baddbmm_(factor * step_size, direction, alpha=-math.sqrt(direction.shape[2]))
        if not _has_dense_rows(weight):  # then `blocks` is a copy
            rows = blocks if blocks.shape[1:] == _block_shape(weight) else blocks.mT
            weight.movedim(1, -1).copy_(rows.reshape(weight.movedim(1, -1).shape))


def orthogonalisers(grams: Tensor) -> Tensor:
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


def _kernel_supports(matrix: Matrix) -> bool:
    weight = matrix.weight
    rows, length = _block_shape(weight)
    return (
        weight.is_cpu
        and rows % _WIDTH == length % _WIDTH == 0
        and 0 < rows <= length
        and all(is_eager(one) and one.dtype == torch.float32 and _has_dense_rows(one) for one in matrix[:3])
        and weight.shape == matrix.gradient.shape == matrix.momentum.shape
        and has_kernel("muon", weight.device, weight.dtype)
    )


def _kernel_update(matrices: Sequence[Matrix], beta: float, decay: Tensor, taken: Tensor) -> None:
    weights, gradients, momenta, step_sizes = zip(*matrices)
    rows = _block_shape(weights[0])[0]
    ends = list(accumulate(weight.shape[0] // rows for weight in weights))
    fields = {
        "weights": weights,
        "gradients": gradients,
        "momenta": momenta,
        "lengths": [_block_shape(weight)[1] for weight in weights],
        "ends": ends,
        "block_count": ends[-1],
        "rows": rows,
        "taken": taken.bool(),
        "decay": decay.float(),
        "step_sizes": torch.stack(step_sizes).float(),
        "beta": beta,
        "least_momentum": _LEAST_MOMENTUM,
        "coefficients": (_A, _B, _C),
        "rounds": _ROUNDS,
    }
    launch("muon", "update", weights[0], fields)
    torch.autograd.graph.increment_version(weights)
