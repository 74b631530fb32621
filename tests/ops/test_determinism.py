"""CPU kernels repeat bit for bit, and CUDA's do when asked for determinism."""

import warnings
from contextlib import contextmanager

import pytest
import torch

from detector.ops import batched_nms, deform_conv2d, roi_align, roi_pool
from detector.ops.match import match_boxes
from tests.emulator import backends
from tests.ops.support import assert_close, on, random_boxes, random_rois, with_gradients

SCATTERS = pytest.mark.parametrize("op", ["roi_align", "roi_pool", "deform_conv2d"])


def problem(op, device, dtype, channels=8, count=4):
    """A function and its input. Many samples fall on each pixel, so the order of a sum matters."""
    torch.manual_seed(0)
    features, rois = torch.randn(2, channels, 6, 7).to(device, dtype), random_rois(count, 2, 7).to(device)
    offset, weight = (torch.randn(shape).to(device, dtype) for shape in [(2, 18, 4, 5), (4, channels, 3, 3)])
    functions = {
        "roi_align": lambda x: roi_align(x, rois, 3),
        "roi_pool": lambda x: roi_pool(x, rois, 3),
        "deform_conv2d": lambda x: deform_conv2d(x, offset, weight),
    }
    return functions[op], features


@contextmanager
def deterministic():
    # torch.use_deterministic_algorithms sets this flag too, but imports the whole compiler first.
    torch._C._set_deterministic_algorithms(True, warn_only=False)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False, warn_only=False)


@pytest.fixture
def kernel_threads(monkeypatch):
    """Sets the count for our kernels alone: PyTorch's matrix products make no such promise."""
    return lambda count: monkeypatch.setattr(torch, "get_num_threads", lambda: count)


@SCATTERS
def test_cpu_results_and_gradients_are_the_same_bits_with_any_number_of_threads(op, dtype, kernel_threads):
    function, features = problem(op, "cpu", dtype, channels=147, count=200)
    gradient, runs = torch.randn_like(function(features)), []
    for threads in (1, 2, 2, 3, 7):
        kernel_threads(threads)
        result = function(features.requires_grad_())
        runs.append((result, *torch.autograd.grad(result, features, gradient)))
    assert all(torch.equal(first, again) for run in runs[1:] for first, again in zip(runs[0], run, strict=True))


def test_cpu_nms_and_matching_are_the_same_with_any_number_of_threads(kernel_threads):
    torch.manual_seed(0)
    boxes, scores, classes = random_boxes(4000), torch.rand(4000), torch.arange(4000) % 2
    runs = []
    for threads in (1, 2, 7):
        kernel_threads(threads)
        matches = match_boxes(boxes, boxes[:40].view(2, 20, 4) + 3, torch.ones(2, 20), 0.3, 0.7, True)
        runs.append((batched_nms(boxes, scores, classes, 0.6).tolist(), matches.tolist()))
    assert len(runs[0][0]) > 2000  # enough kept boxes for NMS to use its threads
    assert runs[0] == runs[1] == runs[2]


@SCATTERS
@on("cpu")
def test_the_cpu_runs_under_deterministic_algorithms(device, op):
    expected = with_gradients(*problem(op, device, torch.float32))
    with deterministic(), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert all(map(torch.equal, with_gradients(*problem(op, device, torch.float32)), expected))


def gradients_under_three_schedules(op, device, dtype):
    function, features = problem(op, device, dtype, count=40)
    gradient, runs = torch.randn_like(function(features)), []
    for seed in range(3):
        if device.type == "cpu":
            backends.stand_in().emulator_seed(seed)
        runs += torch.autograd.grad(function(features.requires_grad_()), features, gradient)
    return runs


@SCATTERS
@on("emulated", "cuda")
def test_cuda_backward_has_the_same_bits_under_deterministic_algorithms(device, op, dtype):
    with deterministic():
        first, *others = gradients_under_three_schedules(op, device, dtype)
    assert all(torch.equal(first, other) for other in others)
    assert_close(first, gradients_under_three_schedules(op, device, dtype)[0], dtype)


@pytest.mark.parametrize("op", ["roi_pool", "deform_conv2d"])
@on("emulated")
def test_the_schedules_do_change_the_bits_of_float_atomics(device, op):
    assert not torch.equal(*gradients_under_three_schedules(op, device, torch.float32)[:2])


@SCATTERS
@on("emulated", "cuda")
def test_exact_sums_take_gradients_of_any_size_and_keep_an_overflow_visible(device, op):
    function, features = problem(op, device, torch.float32)
    result = function(features.requires_grad_())

    def gradient(factor):
        return torch.autograd.grad(result, features, torch.full_like(result, factor), retain_graph=True)[0]

    expected = gradient(1.0)
    with deterministic():
        for factor in (2.0**-100, 2.0**100):
            assert_close(gradient(factor) / factor, expected, torch.float32)
        assert not gradient(0.0).any() and not gradient(torch.inf).isfinite().all()


@on("emulated", "cuda")
def test_exact_sums_show_columns_that_overflow_in_fp16(device):
    features = torch.ones(1, 8, 2, 2, device=device, dtype=torch.float16, requires_grad=True)
    weight = features.new_tensor([300.0, 300]).view(2, 1, 1, 1).expand(2, 8, 1, 1)
    result = deform_conv2d(
        features, features.new_full((1, 2, 2, 2), 0.5), weight, mask=features.new_full((1, 1, 2, 2), 0.01)
    )
    with deterministic():
        assert not torch.autograd.grad(result, features, torch.full_like(result, 300))[0].isfinite().all()
