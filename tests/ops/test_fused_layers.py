"""The kernels that save passes over memory around a convolution, against PyTorch's layers in fp64."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from detector.model.layers.conv_linear import Conv
from detector.model.layers.folding import fold_layers
from detector.ops.backend.launch import launches
from detector.ops.cpu.stem import stem
from detector.ops.fused.bias_act import bias_act
from detector.ops.fused.fold import FrozenNorm, Layer, fold
from detector.ops.fused.group_norm import group_norm
from tests.ops.support import CHANNELS, LAYOUTS, assert_close, assert_equal, assert_matches, gradient_for, on, wide

EVERYWHERE = on("cpu", "reference", "sanitized", "emulated", "cuda")


@EVERYWHERE
def test_bias_act(device, dtype):
    torch.manual_seed(0)
    for number, (channels, layout) in enumerate(zip(CHANNELS, [*LAYOUTS.values()] * 2)):
        padding, relu = -channels % 8 * (number % 2), number % 3 > 0
        # In eighths, so that the sum is exact and the ReLU cuts where the oracle's does.
        shapes = (2, channels + padding, 3, 5), (channels,), (2, channels, 3, 5)
        tensors = [layout((torch.randint(-30, 30, shape) / 8).to(device, dtype)) for shape in shapes]

        def plain(sums, bias, residual, relu=relu):
            result = sums[:, : len(bias)] + bias[:, None, None] + residual
            return result.relu() if relu else result

        assert_matches(lambda x, *rest, relu=relu: bias_act(x.clone(), *rest, relu), plain, tensors, dtype)


@EVERYWHERE
def test_bias_act_keeps_an_overflow_visible(device, dtype):
    sums = torch.tensor([torch.nan, torch.inf, -1, 1] * 2).view(1, 8, 1, 1).to(device, dtype)
    found = bias_act(sums, torch.ones(8, device=device), relu=True).flatten().cpu()
    assert found[0].isnan() and found[1:4].tolist() == [torch.inf, 0, 2]


@EVERYWHERE
@pytest.mark.parametrize("inputs", [8, 5])
def test_fold_takes_any_number_of_layers(device, dtype, inputs):
    torch.manual_seed(0)
    layers = []
    for number in range(35):
        weight = torch.randn(1 + number % 4, inputs * (1 + 9 * (number == 2)), *[1 + number % 3] * 2)
        norm = FrozenNorm(*torch.rand(4, len(weight)).to(device, wide(dtype)), 1e-3 * number) if number % 5 else None
        layers.append(Layer(weight.to(device, wide(dtype)).requires_grad_(number != 7), norm, number % 2))
    results = fold(layers, dtype)
    grads = [torch.randn_like(weight) for weight, _ in results]
    sum((weight * grad).sum() for (weight, _), grad in zip(results, grads)).backward()
    for (weight, norm, _), (folded, shift), grad in zip(layers, results, grads, strict=True):
        scale = norm.weight.double() / (norm.variance.double() + norm.eps).sqrt() if norm else torch.ones(len(weight))
        scale = scale.to(device).view(-1, 1, 1, 1)
        assert folded.dtype == dtype and not folded[len(weight) :].any()
        assert_close(folded[: len(weight)], weight * scale, dtype)
        assert folded.requires_grad == weight.requires_grad == (weight.grad is not None)
        if weight.requires_grad:
            assert_close(weight.grad, grad[: len(weight)] * scale, wide(dtype))
        if norm:
            assert_close(shift, norm.bias - norm.mean * scale.flatten(), wide(dtype))


@on("emulated", "cuda")
def test_group_norm(device, dtype):
    torch.manual_seed(0)
    for channels, groups, size in [(5, 1, (1, 3)), (24, 6, (23, 25)), (72, 2, (2, 9)), (80, 1, (3, 3))]:
        tensors = [torch.randn(shape).to(device, dtype) for shape in [(2, channels, *size), (channels,), (channels,)]]
        ours, theirs = (
            partial(lambda op, g, x, w, b: op(x, g, w, b, 1e-5), op, groups) for op in (group_norm, torch.group_norm)
        )
        before = launches["group_norm_apply"]
        assert_matches(ours, theirs, tensors, dtype)
        assert launches["group_norm_apply"] == before + 2
    assert ours(*tensors).is_contiguous(memory_format=torch.channels_last)


@on("emulated", "cuda")
def test_group_norm_with_a_mean_far_above_the_deviation_or_an_overflow(device):
    torch.manual_seed(0)
    input, weight = (1000 + torch.randn(2, 8, 9, 9)).to(device), torch.ones(8, device=device)
    input[1, 0, 0, 0] = torch.inf
    found = group_norm(input, 2, weight, 0 * weight, 1e-5)
    assert_close(found[:1], torch.group_norm(input[:1].double(), 2), torch.float32)
    assert_equal(found[1].isnan().all(2).all(1), [True] * 4 + [False] * 4)


@on("cpu", "sanitized")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["f16", "f32"])
def test_stem(device, dtype):
    def plain(*operands):
        return functional.max_pool2d(functional.conv2d(*(x.double() for x in operands), 2, 3).relu(), 3, 2, 1)

    torch.manual_seed(0)
    weight, bias = torch.randn(64, 3, 7, 7).to(dtype), torch.randn(64)
    for size in [(1, 1), (2, 7), (5, 4), (67, 14), (8, 33)]:
        images = torch.randn(2, 3, *size).to(dtype)
        assert_close(stem(images, weight, bias), plain(images, weight, bias), dtype)
    images[0, 0, 4, 20] = torch.nan
    assert_equal(stem(images, weight, bias).isnan(), plain(images, weight, bias).isnan())


@on("emulated", "cuda")
def test_outputs_that_are_padded_for_tensor_cores_are_the_same(device):
    torch.manual_seed(0)
    conv, input = Conv(8, 27, 3).to(device), torch.randn(1, 8, 3, 4).to(device, torch.float16).requires_grad_()
    folds, inputs = fold_layers([(conv, None)], torch.float16), [input, *conv.parameters()]
    outputs = conv(input, folds), conv(input)
    assert len(folds[conv][0]) == 32
    for found, expected in zip(*([one, *torch.autograd.grad(one, inputs, gradient_for(one))] for one in outputs)):
        assert_close(found, expected, torch.float16)
