"""The rules that the ops register with PyTorch: schemas, fake tensors and gradients."""

from unittest.mock import patch

import pytest
import torch

from detector.ops import deform_conv2d, deform_roi_pool, dispatch, roi_pool
from detector.ops.match import match_boxes  # noqa: F401  (importing it registers the op)
from detector.ops.roi_align import pyramid_roi_align
from tests.ops.support import on, random_boxes, random_rois, wide

GEOMETRY = (1, 2), (1, 1), (1, 1)


def calls(op, device, dtype):
    """Pairs of a registered op's name and its arguments."""
    torch.manual_seed(0)

    def features(*shape):
        return torch.randn(shape).to(device, dtype).requires_grad_()

    rois, levels = random_rois(3, 2, 6).to(device, wide(dtype)), torch.tensor([0, 1, 0], device=device)
    boxes, valid = random_boxes(2, 9).to(device, dtype), (torch.rand(2, 9) < 0.8).to(device)
    grad, rotated = features(3, 8, 2, 3).detach(), torch.cat([boxes, boxes[..., :1]], 2)
    if op == "roi_align":
        yield op, ([features(2, 8, 6, 7), features(2, 8, 3, 4)], [1.0, 0.5], rois, levels, (2, 3), 2, True)
        yield f"{op}_backward", (grad, (2, 8, 6, 7, 2, 8, 3, 4), [1.0, 0.5], rois, levels, 2, True)
    elif op == "roi_pool":
        yield op, (features(2, 8, 6, 7), rois, (2, 3), 1.0)
        yield op, (features(2, 8, 6, 7), rois, (2, 3), 1.0, True)
        yield f"{op}_backward", (grad, (2, 8, 6, 7), torch.ones_like(grad, dtype=torch.int32), rois, 1.0)
    elif op == "deform_roi_pool":
        maps, offset, mask = [features(2, 8, 6, 7), features(2, 8, 3, 4)], features(3, 4, 2, 3), features(3, 2, 2, 3)
        settings = (2, 3), 2, 0.1, False, 1
        yield op, (maps, [1.0, 0.5], rois, levels, offset, mask, *settings)
        pyramid = [x.detach() for x in maps], [1.0, 0.5], rois, levels
        yield f"{op}_backward", (grad, True, *pyramid, offset.detach(), mask.detach(), *settings)
        yield f"{op}_backward", (grad, False, *pyramid, offset.detach(), None, *settings)
    elif op == "deform_conv2d":
        tensors = features(3, 4, 2, 5), features(3, 18, 2, 3), features(8, 4, 3, 3)
        mask = features(3, 9, 2, 3)
        yield op, (*tensors, features(8), mask, *GEOMETRY)
        yield f"{op}_backward", (grad, *(x.detach() for x in (*tensors, mask)), *GEOMETRY, True)
        yield f"{op}_backward", (grad, *(x.detach() for x in tensors), None, *GEOMETRY, False)
    elif op == "nms":
        yield op, (boxes, valid, None, 0.3, 5)
        yield op, (rotated, valid, None, 0.3, 5)
    elif op == "box_iou_rotated":
        yield op, (rotated, rotated[:, 2:])
    else:
        yield op, (boxes[0], boxes, valid, 0.3, 0.7, True)


OPS = pytest.mark.parametrize(
    "op", ["roi_align", "roi_pool", "deform_roi_pool", "deform_conv2d", "nms", "box_iou_rotated", "match_boxes"]
)


@OPS
@on("cpu", "emulated", "cuda")
def test_schema_fake_and_autograd_rules(device, dtype, op):
    for name, arguments in calls(op, device, dtype):
        checks = "test_schema", "test_autograd_registration", "test_faketensor"
        torch.library.opcheck(getattr(torch.ops.detector, name).default, arguments, test_utils=checks)


@OPS
@on("torchvision", "reference")
def test_without_kernels_a_registered_op_gives_the_same_results_in_the_same_layout(device, op):
    """An exported program calls the registered ops, wherever it runs."""
    name, arguments = next(calls(op, device, torch.float16))
    registered = getattr(torch.ops.detector, name).default
    torch.library.opcheck(registered, arguments, test_utils=("test_schema", "test_faketensor"))
    with torch.no_grad():
        found = registered(*arguments)
        with patch.object(dispatch, "missing_reason", lambda *_: None):
            expected = registered(*arguments)
    torch.testing.assert_close(found, expected, check_stride=True)


@pytest.mark.slow
@OPS
@on("cpu", "cuda")
def test_ops_trace_with_dynamic_shapes(device, op):
    name, arguments = next(calls(op, device, torch.float32))
    torch.library.opcheck(getattr(torch.ops.detector, name).default, arguments, test_utils="test_aot_dispatch_dynamic")


def gradcheck(function, device, *shapes):
    leaves = [torch.randn(shape, dtype=torch.float64).to(device).requires_grad_() for shape in shapes]
    assert torch.autograd.gradcheck(function, leaves, atol=1e-7, rtol=1e-6, nondet_tol=1e-12)


@pytest.mark.parametrize(("ratio", "aligned"), [(2, True), (-1, False)])
def test_gradcheck_roi_align(device, ratio, aligned):
    torch.manual_seed(0)
    rois, levels = random_rois(3, 1, 4).to(device), torch.tensor([0, 1, 0], device=device)

    def pool(*maps):
        return pyramid_roi_align(list(maps), [1, 0.5], rois, levels, (2, 1), ratio, aligned)

    gradcheck(pool, device, (1, 2, 3, 4), (1, 2, 2, 2))


def test_gradcheck_roi_pool(device):
    torch.manual_seed(0)
    rois = random_rois(3, 1, 4).to(device)
    gradcheck(lambda x: roi_pool(x, rois, (2, 1)), device, (1, 2, 3, 4))


@pytest.mark.parametrize("sampling", ["mmcv", "dcnv2"])
def test_gradcheck_deform_roi_pool(device, sampling):
    torch.manual_seed(0)
    rois = torch.tensor([[0, -0.8, -0.7, 3.2, 2.1], [0, 0.3, 0.4, 4.7, 3.9]], device=device)  # over every edge

    def pool(features, offset, mask):
        return deform_roi_pool(features, rois, offset, (2, 1), 1, 3, 0.1, mask, sampling)

    gradcheck(pool, device, (1, 2, 3, 4), (2, 2, 2, 1), (2, 1, 2, 1))


def test_the_rules_of_soft_nms():
    arguments = random_boxes(9), torch.rand(9), 0.3, 0.5, 0.1, "linear"
    torch.library.opcheck(torch.ops.detector.soft_nms.default, arguments, test_utils=("test_schema", "test_faketensor"))


def test_gradcheck_deform_conv2d(device):
    torch.manual_seed(0)
    shapes = (1, 2, 2, 3), (1, 4, 2, 2), (2, 2, 1, 2), (2,), (1, 2, 2, 2)
    gradcheck(lambda *tensors: deform_conv2d(*tensors[:4], mask=tensors[4]), device, *shapes)
