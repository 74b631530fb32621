"""What the ops' tests share: backends, tolerances, random inputs and the comparison with an oracle."""

import math
import random

import pytest
import torch

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
BACKENDS = {name: name for name in ("cpu", "torchvision", "reference")}
BACKENDS |= {name: pytest.param(name, marks=pytest.mark.slow) for name in ("sanitized", "emulated")}
BACKENDS["cuda"] = pytest.param("cuda", marks=NEEDS_GPU)
HALVES = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=["f16", "bf16"])
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 1e-4, torch.float64: 1e-10}
WILD = [math.nan, math.inf, -math.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 1e9, -1e9, 7e4]
# One channel at a time, whole 16-byte loads, several rounds of a team, and each width of the CPU's packs.
CHANNELS = [1, 5, 8, 24, 72, 83]


def on(*backends):
    """Narrows a test that takes `device`."""
    return pytest.mark.parametrize("device", [BACKENDS[name] for name in backends], indirect=True)


def wide(dtype):
    return torch.promote_types(dtype, torch.float32)


def assert_close(found, expected, dtype, what="result"):
    """By relative L2 error. NaN or inf on either side fails."""
    assert found.shape == expected.shape, f"{what}: shape {found.shape}, expected {expected.shape}"
    error, norm = (found.detach().cpu().double() - expected.detach().cpu()).norm(), expected.detach().double().norm()
    assert norm.isfinite(), f"{what}: the oracle is not finite"
    assert error <= TOLERANCES[dtype] * float(norm), f"{what}: relative error {error / float(norm):.2e} in {dtype}"


def assert_equal(found, expected):
    torch.testing.assert_close(found.cpu(), torch.as_tensor(expected).cpu().to(found.dtype), rtol=0, atol=0)


def gradient_for(result):
    """Exact in every dtype."""
    return (torch.randint(-64, 65, result.shape, generator=torch.Generator().manual_seed(0)) / 64).to(result)


def with_gradients(function, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    result = function(*leaves)
    return [result.detach(), *torch.autograd.grad(result, leaves, gradient_for(result))]


def assert_matches(function, oracle, tensors, dtype, oracle_dtype=torch.float64):
    """Result and gradients, against the oracle on the CPU with the same rounded inputs. The result is in `dtype`."""
    found = with_gradients(function, *tensors)
    expected = with_gradients(oracle, *(tensor.to("cpu", oracle_dtype).contiguous() for tensor in tensors))
    assert [x.dtype for x in found] == [dtype, *(tensor.dtype for tensor in tensors)]
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        coarser = max(dtype, ours.dtype, key=TOLERANCES.get)
        assert_close(ours, theirs, coarser, f"gradient {index - 1}" if index else "result")


def random_boxes(*shape, extent=100.0):
    """Corners from a quarter of `extent` outside the image; sides from a hundredth of it to more than half."""
    corners = (torch.rand(*shape, 2) * 1.25 - 0.25) * extent
    return torch.cat([corners, corners + (0.01 + 0.6 * torch.rand(*shape, 2)) * extent], -1)


def random_rois(count, batch, extent):
    return torch.cat([torch.randint(batch, (count, 1)), random_boxes(count, extent=extent)], 1)


def _unaligned(tensor):
    """Dense, channels-last if a map, and one element past an aligned address."""
    dense = _channels_last(tensor)
    return dense.new_empty(dense.numel() + 1).as_strided(dense.shape, dense.stride(), 1).copy_(dense)


def _channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last if tensor.dim() == 4 else torch.contiguous_format)


def _strided(tensor):
    """Every other element along each dimension."""
    return tensor.new_empty([2 * size for size in tensor.shape])[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def _reversed_strides(tensor):
    backwards = tuple(reversed(range(tensor.dim())))
    return tensor.permute(backwards).contiguous().permute(backwards)


# Each keeps the values and changes where they lie.
LAYOUTS = {
    "plain": torch.Tensor.contiguous,
    "channels_last": _channels_last,
    "unaligned": _unaligned,
    "strided": _strided,
    "reversed": _reversed_strides,
}


def random_pooling_cases(device, dtype):
    """Features, RoIs and scale, with the generator that drew them for the op's own options."""
    for seed in range(12):
        torch.manual_seed(seed)
        draw = random.Random(seed)
        batch, height, width = draw.randint(1, 3), draw.choice([1, 2, 9, 20]), draw.choice([1, 3, 14])
        scale, layout = draw.choice([1, 0.5, 0.3]), list(LAYOUTS.values())[seed % len(LAYOUTS)]
        features = layout(torch.randn(batch, CHANNELS[seed % len(CHANNELS)], height, width).to(device, dtype))
        rois = layout(random_rois(draw.randint(1, 6), batch, max(height, width) / scale).to(device))
        yield features, rois, scale, draw
