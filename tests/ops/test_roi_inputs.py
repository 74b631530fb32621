"""What RoIAlign and RoIPool have in common: the forms, dtypes and layouts of their inputs."""

import math

import pytest
import torch
import torchvision

from detector import ops
from tests.ops.support import HALVES, LAYOUTS, assert_close, assert_equal, random_boxes, random_rois, with_gradients

pytestmark = pytest.mark.parametrize("op", [ops.roi_align, ops.roi_pool], ids=["align", "pool"])


@HALVES
def test_half_features_with_fp32_boxes_give_a_half_gradient(device, op, half):
    torch.manual_seed(0)
    features = torch.randn(1, 8, 5, 90).to(half)
    rois = torch.tensor([[0, 1303.3, 3.1, 1391.7, 60.2]])  # no coordinate survives either half dtype
    expected = with_gradients(lambda x: getattr(torchvision.ops, op.__name__)(x, rois, 3, 1 / 16), features.float())
    for autocast in (False, True):
        with torch.autocast(device.type, half, enabled=autocast):
            found = with_gradients(lambda x: op(x, rois.to(device), 3, 1 / 16), features.to(device))
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.dtype == half
            assert_close(ours, theirs, half)


def test_boxes_may_have_any_dtype(device, op, dtype):
    torch.manual_seed(0)
    features, rois = torch.randn(2, 8, 9, 9).to(device), random_rois(5, 2, 9).to(device, dtype)
    assert_equal(op(features, rois, 2), op(features, rois.float(), 2))


def test_a_list_holds_the_boxes_of_each_image(device, op):
    torch.manual_seed(0)
    features, boxes = torch.randn(3, 4, 9, 9), [random_boxes(count, extent=9) for count in (2, 0, 3)]
    expected = getattr(torchvision.ops, op.__name__)(features, boxes, 2)
    assert_close(op(features.to(device), [x.to(device) for x in boxes], 2), expected, torch.float32)


def test_empty_inputs(device, op, dtype):
    for batch, channels, count in [(2, 8, 0), (0, 8, 0), (0, 8, 2), (2, 0, 2)]:
        features = torch.ones(batch, channels, 4, 5, device=device, dtype=dtype)
        for boxes in [torch.zeros(count, 5, device=device)] + [[]] * (count == 0):
            pooled, grad = with_gradients(lambda x, boxes=boxes: op(x, boxes, (2, 3)), features)
            assert_equal(pooled, torch.zeros(count, channels, 2, 3))
            assert_equal(grad, torch.zeros_like(features))


def test_a_bad_batch_index_pools_to_zero(device, op, dtype):
    rois = torch.tensor([[image, 0, 0, 3, 3] for image in (-1, 2, 3, 1e9, math.nan)], device=device)
    pooled, grad = with_gradients(lambda x: op(x, rois, 2), torch.ones(2, 8, 4, 4, device=device, dtype=dtype))
    assert not pooled.any() and not grad.any()


def test_the_gradient_may_have_any_layout(device, op, dtype):
    torch.manual_seed(0)
    features = torch.randn(2, 8, 9, 9).to(device, dtype).requires_grad_()
    pooled = op(features, random_rois(4, 2, 9).to(device), (2, 3))
    grad = torch.randn(pooled.shape).to(pooled)
    (expected,) = torch.autograd.grad(pooled, features, grad, retain_graph=True)
    for layout in LAYOUTS.values():
        assert_close(torch.autograd.grad(pooled, features, layout(grad), retain_graph=True)[0], expected, dtype)


def test_the_result_has_the_layout_of_the_input(device, op):
    features, rois = torch.ones(2, 8, 9, 9, device=device), random_rois(4, 2, 9).to(device)
    for layout in (torch.contiguous_format, torch.channels_last):
        assert op(features.contiguous(memory_format=layout), rois, 3).is_contiguous(memory_format=layout)


def test_an_overflowed_gradient_stays_visible(device, op, dtype):
    features = torch.ones(1, 8, 4, 4, device=device, dtype=dtype, requires_grad=True)
    pooled = op(features, torch.tensor([[0.0, 1, 1, 1, 1]] * 8, device=device), 1)
    for value in (math.inf, -math.inf, math.nan, torch.finfo(dtype).max):  # the last overflows only in the sum
        grad = torch.zeros_like(pooled)
        grad[:, 5] = value
        (found,) = torch.autograd.grad(pooled, features, grad, retain_graph=True)
        assert (~found.isfinite()).any(3).any(2).nonzero().tolist() == [[0, 5]], value


@HALVES
def test_many_small_gradients_add_up_in_fp32(device, op, half):
    """A half sum of ones stalls at 2,048 or sooner."""
    features = torch.ones(1, 8, 1, 1, device=device, dtype=half, requires_grad=True)
    op(features, torch.zeros(64, 5, device=device), 8).sum().backward()
    assert_equal(features.grad, torch.full((1, 8, 1, 1), 4096))
