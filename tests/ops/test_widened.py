"""The convolutions that the model runs on a CPU, against PyTorch's in fp64."""

import pytest
import torch
from torch.nn import functional

from detector.ops import widened as _widened
from detector.ops import winograd as _winograd

TOLERANCES = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def operands(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


def assert_same_with_gradients(ours, theirs, tensors):
    wide = [tensor.detach().double().requires_grad_() for tensor in tensors]
    found, expected = ours(*tensors), theirs(*wide)
    (grad,) = operands(found.dtype, found.shape)
    pairs = zip(torch.autograd.grad(found, tensors, grad), torch.autograd.grad(expected, wide, grad.double()))
    for one, other in [(found, expected), *pairs]:
        assert one.dtype == tensors[0].dtype
        assert (one.double() - other).norm() < TOLERANCES[one.dtype] * other.norm()
    return found


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2), (7, 2)])
def test_convolution(dtype, size, stride):
    geometry = {"stride": stride, "padding": size // 2}
    tensors = operands(dtype, (2, 5, 11, 9), (6, 5, size, size), (6,))
    assert_same_with_gradients(
        lambda *x: _widened.conv2d(*x, **geometry), lambda *x: functional.conv2d(*x, **geometry), tensors
    )


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_linear(dtype):
    assert_same_with_gradients(_widened.linear, functional.linear, operands(dtype, (9, 20), (7, 20), (7,)))


@pytest.mark.parametrize("device", ["cpu", "sanitized"], indirect=True)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(1, 64, 16, 16), (3, 80, 13, 15), (1, 64, 1, 201), (2, 64, 70, 67)])
def test_winograd(device, dtype, shape):
    """Whole and cut tiles, a single row, and several chunks."""
    tensors = operands(dtype, shape, (96, shape[1], 3, 3), (96,))
    found = assert_same_with_gradients(
        lambda *x: _widened.conv2d(*x, padding=1), lambda *x: functional.conv2d(*x, padding=1), tensors
    )
    assert found.grad_fn.name() == "WinogradBackward"


def test_winograd_keeps_an_overflow_visible():
    input, weight = operands(torch.float16, (1, 64, 16, 16), (64, 64, 3, 3))
    output = _winograd.Winograd.apply(input, weight, None)
    grad = torch.zeros_like(output)
    grad[0, 3, 5, 5] = torch.inf
    assert not any(one.isfinite().all() for one in torch.autograd.grad(output, [input, weight], grad))


@pytest.mark.parametrize("channels", [8, 64])
def test_only_half_operands_are_saved(channels):
    input, weight = operands(torch.float32, (1, channels, 16, 16), (channels, channels, 3, 3))
    with torch.autocast("cpu", torch.float16):
        output = _widened.conv2d(input, weight, padding=1)
    assert [tensor.dtype for tensor in output.grad_fn.saved_tensors] == [torch.float16] * 2


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("channels", [3, 4, 7, 12])
def test_narrow_strided_1x1_in_channels_last(dtype, channels):
    def ours(input, weight):
        return _widened.conv2d(input.contiguous(memory_format=torch.channels_last), weight, stride=2)

    tensors = operands(dtype, (4, channels, 16, 24), (2 * channels, channels, 1, 1))
    assert_same_with_gradients(ours, lambda *x: functional.conv2d(*x, stride=2), tensors)
