"""mmcv-lite's own Python on our ops. `op` gives the patched function, or mmcv's autograd function on `mmcv._ext`."""

import importlib
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
import torchvision
from torch.nn import functional

from tests.compat.oracles import DTYPES, GEOMETRY, convolution_inputs, original_convolution, randomized
from tests.ops import test_deform_roi_pool, test_mmcv_roi_pool, test_rotated, test_soft_nms
from tests.ops.support import HALVES, assert_close, assert_equal, assert_matches, random_boxes, random_rois

AUTOGRAD_FUNCTIONS = {
    "roi_align": ("roi_align", "RoIAlignFunction"),
    "roi_pool": ("roi_pool", "RoIPoolFunction"),
    "deform_roi_pool": ("deform_roi_pool", "DeformRoIPoolFunction"),
    "deform_conv2d": ("deform_conv", "DeformConv2dFunction"),
    "modulated_deform_conv2d": ("modulated_deform_conv", "ModulatedDeformConv2dFunction"),
    "sigmoid_focal_loss": ("focal_loss", "SigmoidFocalLossFunction"),
}


@pytest.fixture(params=["patched", "ext"])
def op(request, mmcv_ops):
    def find(name):
        module, function = AUTOGRAD_FUNCTIONS[name]
        module = importlib.import_module(f"mmcv.ops.{module}")
        return getattr(mmcv_ops, name) if request.param == "patched" else getattr(module, function).apply

    return find


def far_rois():
    """Boxes on a map of stride 16, whose coordinates neither half dtype holds."""
    return random_rois(4, 2, 100) + torch.tensor([0, 1300, 0, 1300, 0])


def far_features(device, dtype):
    return torch.randn(2, 5, 7, 90).to(device, dtype)


@DTYPES
@pytest.mark.parametrize("aligned", [False, True])
def test_average_roi_align(op, device, dtype, aligned):
    rois = far_rois()
    assert_matches(
        lambda x: op("roi_align")(x, rois.to(device), (2, 3), 1 / 16, 0, "avg", aligned),
        lambda x: torchvision.ops.roi_align(x, rois.double(), (2, 3), 1 / 16, 0, aligned),
        [far_features(device, dtype)],
        dtype,
    )


def max_of_samples(features, rois, bins, scale, ratio, aligned):
    size, bins = torch.tensor(features.shape[:1:-1]), torch.tensor(bins[::-1])  # pairs are (x, y)
    pooled = []
    for roi, row, column in itertools.product(rois.double(), range(bins[1]), range(bins[0])):
        start, end = roi[1:].view(2, 2) * scale - 0.5 * aligned
        side = (end - start).clamp(min=-math.inf if aligned else 1) / bins
        counts = [ratio or math.ceil(length) for length in side]
        within = torch.cartesian_prod(*((torch.arange(n).double() + 0.5) / n for n in counts))
        points = start + side * (within + torch.tensor([column, row]))
        grid = (2 * points / (size - 1) - 1)[None, None]
        samples = functional.grid_sample(features[None, int(roi[0])], grid, padding_mode="border", align_corners=True)
        pooled.append((samples[0, :, 0] * ((points >= -1) & (points <= size)).all(1)).max(1).values)
    return torch.stack(pooled).view(len(rois), bins[1], bins[0], -1).permute(0, 3, 1, 2)


@pytest.mark.parametrize(("ratio", "aligned"), [(2, True), (0, True), (0, False)])
def test_max_roi_align(op, device, ratio, aligned):
    rois = random_rois(6, 2, 40)
    assert_matches(
        lambda x: op("roi_align")(x, rois.to(device), (2, 3), 0.5, ratio, "max", aligned),
        lambda x: max_of_samples(x, rois, (2, 3), 0.5, ratio, aligned),
        [torch.randn(2, 3, 18, 21).to(device, torch.float64)],
        torch.float64,
    )


@HALVES
def test_max_roi_align_in_half_finds_its_sample_again_in_backward(op, device, half):
    ramp = (torch.arange(20) + torch.arange(20)[:, None]).to(device, half)[None, None]
    rois = torch.tensor([[0.0, 0, 0, 20, 20]], device=device)  # the last of 400 samples wins
    pooled = op("roi_align")(ramp.requires_grad_(), rois, 1, 1.0, 0, "max", True)
    pooled.backward()
    assert pooled.dtype == half and pooled.item() == 38 and ramp.grad.nonzero().tolist() == [[0, 0, 19, 19]]


@DTYPES
def test_roi_pool(op, device, dtype):
    rois = far_rois()
    assert_matches(
        lambda x: op("roi_pool")(x, rois.to(device), (3, 2), 1 / 16),
        lambda x: test_mmcv_roi_pool.by_definition(x, rois, (3, 2), 1 / 16),
        [far_features(device, dtype)],
        dtype,
    )


@DTYPES
def test_deformable_roi_pooling(op, device, dtype):
    rois, no_offset = far_rois(), torch.zeros(4, 2, 2, 3).double()
    rois[0, 1:] = torch.tensor([-13, -11, 1450, 120])  # over every edge of the map
    features, offset = far_features(device, dtype), torch.randn(4, 2, 2, 3).to(device, dtype)

    def oracle(x, offset=no_offset):
        return test_deform_roi_pool.with_mmcvs_gradient(x, rois, offset, 1 / 16, 0, 0.2)

    def pool(x, offset=None):
        return op("deform_roi_pool")(x, rois.to(device), offset, (2, 3), 1 / 16, 0, 0.2)

    assert_matches(pool, oracle, [features, offset], dtype)
    assert_matches(pool, oracle, [features], dtype)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("roi_align", (2, 1.0, 0, "avg", True)),
        ("roi_align", (2, 1.0, 0, "max", True)),
        ("roi_pool", (2, 1.0)),
        ("deform_roi_pool", (None, 2, 1.0, 0, 0.1)),
    ],
)
def test_pooling_gives_contiguous_results_and_takes_no_boxes(op, device, name, settings):
    features = far_features(device, torch.float32).contiguous(memory_format=torch.channels_last).requires_grad_()
    rois = random_rois(3, 2, 7).to(device)
    assert op(name)(features, rois, *settings).is_contiguous()
    pooled = op(name)(features, rois[:0], *settings)
    pooled.sum().backward()
    assert pooled.shape == (0, 5, 2, 2) and not features.grad.any()
    with pytest.raises(AssertionError):
        op(name)(features, rois[:, 1:], *settings)


@DTYPES
def test_dcn_v1(op, device, dtype):
    input, offset, _, weight, _ = convolution_inputs(device, dtype, groups=2)
    assert_matches(
        lambda *tensors: op("deform_conv2d")(*tensors, *GEOMETRY, 2, 2, False, 32),
        lambda *tensors: original_convolution(*tensors, None, None, *GEOMETRY),
        [input, offset, weight],
        dtype,
    )


@DTYPES
@pytest.mark.parametrize("has_bias", [False, True])
def test_dcn_v2(op, device, dtype, has_bias):
    def ours(input, offset, mask, weight, bias=None):
        return op("modulated_deform_conv2d")(input, offset, mask, weight, bias, *GEOMETRY, 2, 2)

    def oracle(input, offset, mask, weight, bias=None):
        return original_convolution(input, offset, weight, bias, mask, *GEOMETRY)

    assert_matches(ours, oracle, convolution_inputs(device, dtype, groups=2)[: 4 + has_bias], dtype)


def test_dcn_v2_reads_the_first_values_of_offsets_that_are_too_large(op):
    input, offset, mask, weight, bias = convolution_inputs("cpu", torch.float32)
    larger = [torch.cat([x.flatten(1), torch.randn_like(x).flatten(1)], 1).view(2, -1, 8, 8) for x in (offset, mask)]
    convolve = op("modulated_deform_conv2d")
    expected = convolve(input, offset, mask, weight, bias, *GEOMETRY, 1, 2)
    assert torch.equal(convolve(input, *larger, weight, bias, *GEOMETRY, 1, 2), expected)


def test_dcn_takes_the_offsets_dtype_and_refuses_what_mmcv_refuses(op):
    input, offset, _, weight, _ = convolution_inputs("cpu", torch.float32)
    convolve = op("deform_conv2d")
    assert convolve(input.half(), offset, weight, *GEOMETRY, 1, 2).dtype == torch.float32
    with pytest.raises(AssertionError, match="batch size must be divisible by im2col_step"):
        convolve(input.repeat(2, 1, 1, 1), offset.repeat(2, 1, 1, 1), weight, *GEOMETRY, 1, 2, False, 3)
    with pytest.raises(ValueError):
        convolve(input[0], offset, weight, *GEOMETRY, 1, 2)
    with pytest.raises(ValueError):
        convolve(input[:, :, :1, :1], offset, weight, 1, 0, 1, 1, 2)
    for groups in [(2, 2), (1, 1)]:
        with pytest.raises(RuntimeError, match="channels"):
            convolve(input, offset, weight, *GEOMETRY, *groups)


@HALVES
def test_the_modules_train_under_autocast(mmcv_ops, device, half):
    layers = mmcv_ops.DeformConv2dPack(5, 8, 3, padding=1), mmcv_ops.ModulatedDeformConv2dPack(8, 8, 3, padding=1)
    convolutions, pool = torch.nn.Sequential(*layers), mmcv_ops.ModulatedDeformRoIPoolPack(2, 8, 16, 1 / 16)
    modules = randomized(torch.nn.ModuleList([convolutions, pool]), std=0.05).to(device)
    features, rois = far_features(device, torch.float32), far_rois().to(device)
    with torch.autocast(device.type, half):
        pooled = pool(convolutions(features), rois)
    pooled.sum().backward()
    assert pooled.dtype == half
    assert_close(pooled, pool(convolutions(features), rois), half)
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in modules.parameters())


@pytest.mark.parametrize("offset", [0, 1])
def test_nms_and_soft_nms_of_tensors_and_arrays(mmcv_ops, device, offset):
    boxes, scores = random_boxes(60, extent=20), torch.rand(60)
    grown = boxes + torch.tensor([0, 0, offset, offset])
    expected = torchvision.ops.nms(grown, scores, 0.3)
    detections, kept = mmcv_ops.nms(boxes.to(device), scores.to(device), 0.3, offset)
    assert_equal(kept, expected)
    assert_equal(detections, torch.cat([boxes, scores[:, None]], 1)[expected])
    _, kept = mmcv_ops.nms(boxes.numpy(), scores.numpy(), 0.3, offset, score_threshold=0.5, max_num=9)
    assert isinstance(kept, np.ndarray) and kept.tolist() == expected[scores[expected] > 0.5][:9].tolist()
    for method in ("naive", "linear", "gaussian"):
        expected, lowered = test_soft_nms.by_definition(grown, scores, 0.3, 0.4, 0.1, method)
        detections, kept = mmcv_ops.soft_nms(boxes.to(device), scores.to(device), 0.3, 0.4, 0.1, method, offset)
        assert kept.tolist() == expected
        assert_close(detections, torch.cat([boxes[expected], lowered[:, None]], 1), torch.float32)


def test_nms_keeps_an_iou_that_equals_the_threshold_and_takes_no_boxes(mmcv_ops, device):
    boxes, scores = torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1]], device=device), torch.ones(2, device=device)
    assert mmcv_ops.nms(boxes, scores, 0.3)[1].tolist() == [0, 1]
    for suppress in (mmcv_ops.nms, mmcv_ops.soft_nms):
        assert [list(x.shape) for x in suppress(boxes[:0], scores[:0], 0.3)] == [[0, 5], [0]]


@HALVES
@pytest.mark.parametrize("split_thr", [10, 10000])
def test_batched_nms_does_not_round_half_boxes(mmcv_ops, device, half, split_thr):
    boxes, scores = random_boxes(100, extent=1000).to(half), (torch.randperm(100) / 128).to(half)
    classes = 77 + torch.arange(100) % 3  # times 1,000 pixels, beyond fp16
    settings = {"type": "nms", "iou_threshold": 0.2, "split_thr": split_thr}
    detections, kept = mmcv_ops.batched_nms(boxes.to(device), scores.to(device), classes.to(device), settings)
    expected = torchvision.ops.batched_nms(boxes.double(), scores.double(), classes, 0.2)
    assert 10 < len(kept) < 90 and detections.dtype == half
    assert_equal(kept, expected)
    assert_equal(detections[:, :4], boxes[expected])


@pytest.mark.parametrize("clockwise", [True, False])
def test_the_iou_and_nms_of_rotated_boxes_in_radians(mmcv_ops, device, clockwise):
    in_degrees, scores = test_rotated.random_rotated(30, extent=30), torch.rand(30)
    boxes = (in_degrees * torch.tensor([1, 1, 1, 1, math.radians(-1 if clockwise else 1)])).to(device)
    ious, shapes = test_rotated.shapely_iou(in_degrees, in_degrees), test_rotated.polygons(in_degrees)
    over_first = torch.tensor([[one.intersection(other).area / one.area for other in shapes] for one in shapes])
    for mode, expected in (("iou", ious), ("iof", over_first)):
        assert_close(mmcv_ops.box_iou_rotated(boxes[:9], boxes, mode, False, clockwise), expected[:9], torch.float32)
        found = mmcv_ops.box_iou_rotated(boxes[:-1], boxes[1:], mode, True, clockwise)
        assert_close(found, expected.diagonal(1), torch.float32)
    expected = test_rotated.greedy(ious, scores, 0.2)
    for labels in (None, torch.arange(30, device=device)):  # which mmcv's kernels ignore
        detections, kept = mmcv_ops.nms_rotated(boxes, scores.to(device), 0.2, labels, clockwise)
        assert kept.tolist() == expected and len(expected) < 25
        assert_equal(detections, torch.cat([boxes.cpu(), scores[:, None]], 1)[expected])
    settings = {"type": "nms_rotated", "iou_threshold": 0.2, "clockwise": clockwise}
    assert len(mmcv_ops.batched_nms(boxes, scores.to(device), labels, settings)[1]) == 30


@DTYPES
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_sigmoid_focal_loss(op, device, dtype, reduction):
    target, weight = torch.arange(12) % 5, torch.tensor([0.5, 1, 2, 4])  # 4 is the background

    def oracle(logits):
        losses = torchvision.ops.sigmoid_focal_loss(logits, functional.one_hot(target)[:, :4].double(), 0.3, 1.5)
        losses = losses * torch.cat([weight, torch.ones(1)])[target, None]
        return {"none": losses, "mean": losses.sum() / 12, "sum": losses.sum()}[reduction]

    def ours(logits):
        return op("sigmoid_focal_loss")(logits, target.to(device), 1.5, 0.3, weight.to(device), reduction)

    assert_matches(ours, oracle, [3 * torch.randn(12, 4).to(device, dtype)], dtype)


def test_the_focal_loss_of_many_confident_half_logits_is_finite(mmcv_ops, device):
    logits = torch.tensor([[-200.0, 200], [200, -200]], device=device).half().repeat(500, 1).requires_grad_()
    loss, target = mmcv_ops.SigmoidFocalLoss(0.5, 0.25), logits.new_zeros(1000, dtype=torch.int64)
    assert loss(logits, target).item() == 100  # the sum is 100,000
    with torch.autocast(device.type, torch.float16):
        assert loss(logits, target).dtype == torch.float32
        loss(logits, target).backward()
    assert_close(logits.grad[:2] * 1000, torch.tensor([[-0.25, 0.75], [0, 0]]), torch.float16)


def test_any_other_op_is_named_when_it_is_called(mmcv_ops):
    with pytest.raises(NotImplementedError, match="lacks mmcv's op box_iou_quadri"):
        mmcv_ops.box_iou_quadri(torch.ones(1, 8), torch.ones(1, 8))
    assert "detector.compat" in mmcv_ops.get_compiler_version()
    assert isinstance(mmcv_ops.get_compiling_cuda_version(), str)


def test_patched_functions_pickle_and_a_tracer_still_sees_mmcvs(mmcv_ops):
    for name in [*AUTOGRAD_FUNCTIONS, "batched_nms"]:
        assert pickle.loads(pickle.dumps(getattr(mmcv_ops, name))) is getattr(mmcv_ops, name)
    traced = torch.jit.trace(mmcv_ops.RoIAlign(2), (torch.ones(1, 1, 4, 4), torch.zeros(1, 5)), check_trace=False)
    assert "RoIAlignFunction" in str(traced.graph)
