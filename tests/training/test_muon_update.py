"""Muon's update of many weights at once, against its definition in fp64, one block at a time."""

import math

import torch

from detector.training.muon import Matrix, muon_update
from tests.ops.support import LAYOUTS, assert_close, on

BETA, DECAY = 0.9, 0.8


def by_definition(weight, gradient, momentum, step_size):
    momentum = BETA * momentum + (1 - BETA) * gradient
    direction = (BETA * momentum + (1 - BETA) * gradient).flatten(1)
    updates = []
    for block in direction.split(len(weight) if len(weight) <= 128 else math.gcd(len(weight), 128)):
        left, values, right = torch.linalg.svd(block / block.norm(), full_matrices=False)
        for _ in range(5):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        updates.append(left * values @ right * max(block.shape) ** 0.5)
    return DECAY * weight - step_size * torch.cat(updates).view(weight.shape), momentum


def drawn(shapes, device, layout=LAYOUTS["channels_last"]):
    torch.manual_seed(0)
    return [
        Matrix(*(layout(torch.randn(shape).to(device)) for _ in range(3)), torch.rand(()).to(device) + 0.5)
        for shape in shapes
    ]


def update(matrices):
    device = matrices[0].weight.device
    muon_update(matrices, BETA, torch.tensor(DECAY, device=device), torch.tensor(True, device=device))


def check(matrices):
    expected = [by_definition(*(tensor.cpu().double() for tensor in matrix)) for matrix in matrices]
    update(matrices)
    for matrix, (weight, momentum) in zip(matrices, expected, strict=True):
        assert_close(matrix.weight, weight, torch.float32)
        assert_close(matrix.momentum, momentum, torch.float32)


@on("cpu", "cuda")
def test_blocks_of_any_shape(device):
    check(drawn([(64, 64, 3, 3), (192, 128), (128, 64, 1, 1), (256, 192), (130, 7), (5, 3, 4), (64, 80)], device))


@on("cpu", "cuda")
def test_any_layout(device):
    for layout in LAYOUTS.values():
        check(drawn([(64, 64, 2, 1), (64, 128), (9, 2, 2, 2)], device, layout))


def test_more_weights_than_one_batch_holds():
    check(drawn([(8, 16)] * 34 + [(256, 192)], "cpu"))
