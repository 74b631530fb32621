import copy

import pytest
import torch

from detector.training.muon import Muon


def orthogonalised(matrix):
    """The direction of a first step, whose size is 0.2 times the rate times the root of the longer side."""
    weight = torch.zeros_like(matrix, requires_grad=True)
    weight.grad = matrix.clone()
    Muon([{"params": [weight], "muon": "new"}], lr=1, fused=True).step()
    return weight.detach() / (-0.2 * max(min(len(matrix), 128), matrix.shape[1]) ** 0.5)


@pytest.mark.parametrize("shape", [(8, 72), (72, 8), (32, 32), (64, 128), (128, 128)])
def test_singular_values_become_alike_and_directions_stay(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = left * torch.logspace(3, 1, min(shape)) @ right
    in_its_basis = left.T @ orthogonalised(matrix) @ right.T
    assert ((in_its_basis.diag() > 0.65) & (in_its_basis.diag() < 1.25)).all()
    torch.testing.assert_close(in_its_basis, in_its_basis.diag().diag(), rtol=0, atol=1e-2)


def test_a_matrix_of_zeros_or_of_low_rank_stays_bounded():
    torch.manual_seed(0)
    for rows, length in ((4, 9), (120, 3136), (128, 3136)):
        assert not orthogonalised(torch.zeros(rows, length)).any()
        assert 0.65 < torch.linalg.matrix_norm(orthogonalised(torch.randn(rows, 1) * torch.randn(length)), 2) < 1.25


def test_it_moves_a_convolution_as_pytorchs_muon_moves_its_matrix():
    torch.manual_seed(0)
    start = torch.randn(8, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    ours, theirs = start.clone().requires_grad_(), start.flatten(1).clone().requires_grad_()
    optimizers = (
        Muon([{"params": [ours], "muon": "new"}], lr=0.1, weight_decay=0.05, fused=True),
        torch.optim.Muon([theirs], lr=0.1, weight_decay=0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(4):
        ours.grad = torch.randn_like(ours)
        theirs.grad = ours.grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    moved, expected = (ours - start).flatten(1), theirs - start.flatten(1)
    assert (moved - expected).norm() < 0.03 * expected.norm()  # theirs iterates in bf16


def test_a_pretrained_layer_moves_by_a_share_of_its_own_scale():
    torch.manual_seed(0)
    start, gradient = torch.randn(256, 64, 3, 3), torch.randn(256, 64, 3, 3)
    for scale in (0.02, 0.25):
        weight = (start * scale).requires_grad_()
        weight.grad = gradient.clone()
        Muon([{"params": [weight], "muon": "pretrained"}], lr=2e-3, weight_decay=0, fused=True).step()
        assert (weight.detach() / scale - start).std().item() == pytest.approx(4e-3, rel=0.3)


@pytest.mark.parametrize("shape", [(4, 6), (64, 64)])
def test_an_overflow_changes_neither_weights_nor_momentum(shape):
    weight, bias = torch.randn(shape, requires_grad=True), torch.randn(4, requires_grad=True)
    optimizer = Muon([{"params": [bias]}, {"params": [weight], "muon": "new"}], fused=True)
    scaler = torch.amp.GradScaler("cpu", 4.0)

    def step(factor):
        before = copy.deepcopy([weight.detach(), bias.detach(), optimizer.state_dict()["state"]])
        optimizer.zero_grad()
        scaler.scale(weight.square().sum() * factor + bias.sum()).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        return before

    assert not torch.equal(step(1)[0], weight)
    torch.testing.assert_close(step(torch.nan), [weight, bias, optimizer.state_dict()["state"]], rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(4, 6), (64, 64)])
def test_the_momentum_of_a_dead_channel_reaches_zero(shape):
    weight = torch.ones(shape, requires_grad=True)
    optimizer = Muon([{"params": [weight], "muon": "new"}], betas=(0.5, 0.999), fused=True)
    for step in range(50):
        weight.grad = torch.ones(shape)
        weight.grad[0] = step == 0
        optimizer.step()
    assert optimizer.state[weight]["momentum"].any(1).tolist() == [False] + [True] * (shape[0] - 1)
