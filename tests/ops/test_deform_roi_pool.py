import itertools
import math

import pytest
import torch
import torchvision
from torch.nn import functional

from detector.ops import deform_roi_pool, reference
from detector.ops.deform_roi_pool import mmcv_deform_roi_pool, pyramid_deform_roi_pool
from tests.emulator import backends
from tests.ops.support import (
    CHANNELS,
    HALVES,
    LAYOUTS,
    WILD,
    assert_close,
    assert_equal,
    assert_matches,
    on,
    random_rois,
    wide,
    with_gradients,
)
from tests.ops.test_determinism import deterministic

# torchvision has no such op, so its fallback is the reference.
BACKENDS = on("cpu", "reference", "sanitized", "emulated", "cuda")
SAMPLINGS = pytest.mark.parametrize("sampling", ["mmcv", "dcnv2"])


def by_definition(features, rois, offset, mask, scale, ratio, gamma, sampling, cells=1):
    """One bin at a time, on `grid_sample`. It shares no step with the kernel or the reference."""
    bins_y, bins_x = offset.shape[2:]
    groups, size = offset.shape[1] // 2, torch.tensor(features.shape[:1:-1]).double()  # pairs are (x, y)
    features = features.unflatten(1, (groups, -1, cells, cells))
    phase, margin = (0, 0.5) if sampling == "dcnv2" else (0.5, 1)
    pooled = []
    for k, row, column, group in itertools.product(*map(range, (len(rois), bins_y, bins_x, groups))):
        near, far = rois[k, 1:].cpu().double().view(2, 2)
        if sampling == "dcnv2":
            near, far = near.round(), far.round() + 1
        side = ((far - near) * scale).clamp(min=0.1 if sampling == "dcnv2" else -math.inf)
        bin_side = side / torch.tensor([bins_x, bins_y])
        corner = near * scale - 0.5 + bin_side * torch.tensor([column, row])
        corner = corner + gamma * side * offset[k, 2 * group : 2 * group + 2, row, column]
        counts = [ratio if ratio > 0 else math.ceil(length) for length in bin_side]
        points = corner + bin_side * torch.cartesian_prod(*((torch.arange(n).double() + phase) / n for n in counts))
        on_map = points[((points >= -margin) & (points <= size - 1 + margin)).all(1)]
        planes = features[int(rois[k, 0]), group, :, row * cells // bins_y, column * cells // bins_x]
        grid = 2 * on_map / (size - 1).clamp(min=1) - 1
        samples = functional.grid_sample(planes[None], grid[None, None], padding_mode="border", align_corners=True)
        count = len(on_map if sampling == "dcnv2" else points)
        pooled.append(samples.sum((0, 2, 3)) / max(count, 1) * mask[k, group, row, column])
    return torch.cat(pooled).view(len(rois), bins_y, bins_x, -1).permute(0, 3, 1, 2)


def with_mmcvs_gradient(features, rois, offset, scale, ratio, gamma):
    """`by_definition`, with the slopes that mmcv's backward kernel takes, sample by sample."""
    bins, (height, width) = offset.shape[2:], features.shape[2:]
    pooled = by_definition(
        features, rois, offset.detach(), torch.ones(len(rois), 1, *bins), scale, ratio, gamma, "mmcv"
    )
    slopes = torch.zeros(*pooled.shape, 2, dtype=torch.float64)
    for k, row, column in itertools.product(*map(range, (len(rois), *bins))):
        near, far = rois[k, 1:].cpu().double().view(2, 2) * scale - 0.5
        bin_side, image = (far - near) / torch.tensor(bins[::-1]), features[int(rois[k, 0])].detach()
        corner = (
            near + bin_side * torch.tensor([column, row]) + gamma * (far - near) * offset[k, :, row, column].detach()
        )
        counts = [ratio if ratio > 0 else math.ceil(length) for length in bin_side]
        within = torch.cartesian_prod(*((torch.arange(n).double() + 0.5) / n for n in counts))
        for x, y in (corner + bin_side * within).tolist():
            if -1 <= x <= width and -1 <= y <= height:
                left, top = min(int(max(x, 0)), width - 1), min(int(max(y, 0)), height - 1)
                right, bottom = min(left + 1, width - 1), min(top + 1, height - 1)
                (a, b), (c, d) = image[:, [top, bottom]][:, :, [left, right]].permute(1, 2, 0)
                slope = (d - c) * (y - top) + (b - a) * (bottom - y), (d - b) * (x - left) + (c - a) * (right - x)
                slopes[k, :, row, column] += torch.stack(slope, 1) * gamma * (far - near) / len(within)
    return pooled + (slopes * (offset - offset.detach()).movedim(1, 3)[:, None]).sum(4)


def check(features, rois, offset, mask, scale, ratio, sampling, cells=1):
    def ours(features, offset, mask):
        return deform_roi_pool(features, rois, offset, offset.shape[2:], scale, ratio, 0.2, mask, sampling, cells)

    def oracle(features, offset, mask):
        return by_definition(features, rois, offset, mask, scale, ratio, 0.2, sampling, cells)

    assert_matches(ours, oracle, [features, offset, mask], features.dtype)


def drawn(device, dtype, *shapes):
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


@BACKENDS
@pytest.mark.parametrize(("size", "ratio"), [((4, 5), 0), ((4, 5), 3), ((1, 3), 2)])
def test_mmcvs_gradient_for_the_offsets_at_every_edge_of_the_map(device, dtype, size, ratio):
    torch.manual_seed(0)
    rois = torch.tensor([[0, -0.7, -0.6, 5.9, 4.8], [0, -0.4, -0.3, 1.2, 1.1], [0, 3.1, 2.2, 5.6, 4.7]], device=device)
    assert_matches(
        lambda features, offset: mmcv_deform_roi_pool(features, rois, offset, (2, 3), 1.0, ratio, 0.1),
        lambda features, offset: with_mmcvs_gradient(features, rois, offset, 1.0, ratio, 0.1),
        drawn(device, dtype, (1, 5, *size), (3, 2, 2, 3)),
        dtype,
    )


@BACKENDS
@SAMPLINGS
def test_matches_its_definition_for_any_channels_groups_cells_and_layout(device, dtype, sampling):
    torch.manual_seed(0)
    sizes = (9, 12), (1, 7), (6, 1), (13, 5), (8, 8), (4, 11)
    cases = zip(CHANNELS, sizes, (1, 3, 2, 1, 1, 2), (3, 2, 1, 2, 1, 1), (2, -1, 4, 1, -1, 3))
    for (channels, size, groups, cells, ratio), layout in zip(cases, itertools.cycle(LAYOUTS.values())):
        shapes = (2, channels * groups * cells**2, *size), (3, 2 * groups, 2, 3), (3, groups, 2, 3)
        features, offset, mask = map(layout, drawn(device, dtype, *shapes))
        check(features, layout(random_rois(3, 2, 4 * max(size)).to(device)), offset, mask, 0.25, ratio, sampling, cells)


@BACKENDS
@SAMPLINGS
def test_boxes_over_the_edge_of_no_size_or_inverted(device, sampling):
    torch.manual_seed(0)
    boxes = [[-2.2, -1.7, 8.4, 7.1], [3, 2, 3, 2], [5.2, 4.1, 1.3, 1.2], [-30, -30, -9, -9], [-40, -30, 50, 60]]
    rois = torch.tensor([[0.0, *box] for box in boxes], device=device)
    features, offset, mask = drawn(device, torch.float64, (1, 4, 6, 7), (5, 2, 2, 2), (5, 1, 2, 2))
    check(features, rois[[0, 2, 3, 4]], offset[1:], mask[1:], 1, 3, sampling)
    check(features, rois[3:], offset[3:], mask[3:], 1, -1, sampling)
    check(features, rois[:2], offset[:2], mask[:2], 0.05, 40, sampling)  # DCNv2 widens a box to a tenth of a pixel


@BACKENDS
@pytest.mark.parametrize("ratio", [2, -1])
def test_without_offsets_it_is_the_aligned_roi_align(device, dtype, ratio):
    torch.manual_seed(0)
    rois = random_rois(9, 2, 60)
    assert_matches(
        lambda x: deform_roi_pool(x, rois.to(device), None, (3, 4), 0.25, ratio),
        lambda x: torchvision.ops.roi_align(x, rois.to(x), (3, 4), 0.25, ratio, aligned=True),
        drawn(device, dtype, (2, 8, 13, 17)),
        dtype,
    )


@BACKENDS
def test_offsets_are_dx_and_dy_in_units_of_the_box(device, dtype):
    ramp = (torch.arange(8) + 8 * torch.arange(8)[:, None]).to(device, dtype)[None, None]
    rois = torch.tensor([[0.0, 1, 2, 5, 4]], device=device)  # 4 wide and 2 high, around x = 2.5 and y = 2.5
    offset = torch.tensor([1.0, -2.0], device=device).view(1, 2, 1, 1).requires_grad_()
    pooled = deform_roi_pool(ramp, rois, offset, 1, sampling_ratio=2, gamma=0.25)
    assert_equal(pooled, [[[[3.5 + 8 * 1.5]]]])
    pooled.backward()
    assert_equal(offset.grad.flatten(), [0.25 * 4 * 1, 0.25 * 2 * 8])


@BACKENDS
def test_dcnv2_rounds_halves_away_and_has_no_slope_on_a_pixel(device):
    ramp = (torch.arange(8.0) + 8 * torch.arange(8)[:, None]).to(device)[None, None]
    offset = torch.zeros(1, 2, 1, 1, device=device, requires_grad=True)
    rois = torch.tensor([[0, 2.5, 4, 4.5, 7]], device=device)  # at scale 1/2 it begins at x = 1 and y = 1.5
    pooled = deform_roi_pool(ramp, rois, offset, 1, 0.5, 1, 0.5, sampling="dcnv2")
    assert_equal(pooled, [[[[1 + 8 * 1.5]]]])
    pooled.backward()
    assert_equal(offset.grad.flatten(), [0, 0.5 * 2 * 8])


@BACKENDS
@HALVES
def test_any_mix_of_dtypes_keeps_the_coordinates_in_fp32(device, half):
    torch.manual_seed(0)
    rois = torch.tensor([[0, 1303.3, 3.1, 1391.7, 60.2]], device=device)  # no coordinate survives either half dtype
    tensors = drawn(device, torch.float32, (1, 8, 5, 90), (1, 2, 2, 3), (1, 1, 2, 3))
    for dtypes in [(half, torch.float32, torch.float64), (half, half, half), (torch.float32, torch.float64, half)]:
        features, offset, mask = (tensor.to(dtype) for tensor, dtype in zip(tensors, dtypes))
        with torch.autocast(device.type, half):
            check(features, rois, offset, mask, 1 / 16, 2, "mmcv")


@BACKENDS
def test_a_pyramid_pools_each_roi_from_its_level(device, dtype):
    torch.manual_seed(0)
    shapes = (2, 8, 12, 14), (2, 8, 6, 7), (2, 8, 3, 4), (5, 2, 2, 2), (5, 1, 2, 2)
    rois, levels, scales = random_rois(5, 2, 28), torch.tensor([2, 0, 2, -1, 3]), [0.5, 0.25, 0.125]

    def ours(*tensors):
        *maps, offset, mask = tensors
        return pyramid_deform_roi_pool(maps, scales, rois.to(device), levels.to(device), offset, mask, (2, 2), 2, 0.2)

    def oracle(*tensors):
        *maps, offset, mask = tensors
        by_level = [by_definition(x, rois, offset, mask, scale, 2, 0.2, "mmcv") for x, scale in zip(maps, scales)]
        return sum(pooled * (levels == level).view(-1, 1, 1, 1) for level, pooled in enumerate(by_level))

    assert_matches(ours, oracle, drawn(device, dtype, *shapes), dtype)


@BACKENDS
def test_offset_and_mask_each_work_alone_and_on_a_frozen_map(device):
    torch.manual_seed(0)
    features, offset, mask = drawn(device, torch.float32, (2, 8, 9, 9), (4, 2, 2, 2), (4, 1, 2, 2))
    rois = random_rois(4, 2, 9).to(device)

    def pool(offset, mask):
        return deform_roi_pool(features, rois, offset, 2, mask=mask)

    def with_both(offset, mask):
        return with_gradients(lambda x, o, m: deform_roi_pool(x, rois, o, 2, mask=m), features, offset, mask)

    result, _, grad_offset, _ = with_both(offset, torch.ones_like(mask))
    torch.testing.assert_close(with_gradients(lambda o: pool(o, None), offset), [result, grad_offset])
    result, _, _, grad_mask = with_both(torch.zeros_like(offset), mask)
    torch.testing.assert_close(with_gradients(lambda m: pool(None, m), mask), [result, grad_mask])


@BACKENDS
def test_empty_inputs_give_zero_gradients(device):
    for batch, channels, count in [(2, 8, 0), (0, 8, 0), (0, 8, 2), (2, 0, 2)]:
        tensors = drawn(device, torch.float32, (batch, channels, 4, 5), (count, 2, 2, 3), (count, 1, 2, 3))
        rois = torch.zeros(count, 5, device=device)
        found = with_gradients(lambda x, o, m, rois=rois: deform_roi_pool(x, rois, o, (2, 3), mask=m), *tensors)
        for ours, shape in zip(found, [(count, channels, 2, 3), *(x.shape for x in tensors)], strict=True):
            assert_equal(ours, torch.zeros(shape))


@BACKENDS
@SAMPLINGS
@pytest.mark.parametrize("ratio", [2, -1])
def test_wild_rois_leave_the_others_alone_and_agree_with_the_reference(device, dtype, sampling, ratio):
    torch.manual_seed(0)
    rois = torch.tensor([1, 1, 0.5, 5, 4], dtype=wide(dtype)).repeat(5 * len(WILD) + 2, 1)
    for index in range(5 * len(WILD)):
        rois[index, index % 5] = WILD[index // 5]
    rois[-2, 1:] = torch.tensor([-1e9, -1e9, 1e9, 1e9])
    features, offset = drawn(device, dtype, (2, 8, 6, 7), (len(rois), 2, 2, 2))

    def pool(features):
        return deform_roi_pool(features, rois.to(device), offset, 2, 1, ratio, 0.1, None, sampling)

    pooled, grad = with_gradients(pool, features)
    assert not pooled[~rois.isfinite().all(1)].any()
    assert grad.isfinite().all()
    settings = (2, 2), ratio, 0.1, sampling == "dcnv2", 1
    expected = reference.pyramid_deform_roi_pool([features.cpu()], [1], rois, None, offset.cpu(), None, *settings)
    assert_close(pooled, expected, dtype)


@BACKENDS
@SAMPLINGS
def test_an_offset_or_mask_that_is_not_finite_gives_nan_in_its_bin_and_a_huge_offset_zero(device, dtype, sampling):
    features = torch.ones(1, 8, 6, 7, device=device, dtype=dtype)
    rois, wild = torch.tensor([[0.0, 1, 1, 4, 4]] * len(WILD), device=device), torch.tensor(WILD, device=device)
    offset, mask = torch.zeros(len(WILD), 2, 1, 3, device=device), torch.ones(len(WILD), 1, 1, 3, device=device)
    offset[:, 0, 0, 0], mask[:, 0, 0, 1] = wild, wild.where(~wild.isfinite(), 0)
    pooled = deform_roi_pool(features, rois, offset, (1, 3), 1, 2, 0.1, mask, sampling)
    assert not pooled[~wild.isfinite(), :, :, :2].isfinite().any()
    assert not pooled[wild.isfinite(), :, :, :2].any()
    assert_close(pooled[..., 2], torch.ones(len(WILD), 8, 1), dtype)


@BACKENDS
def test_an_overflowed_gradient_stays_visible(device, dtype):
    features, offset = (x.requires_grad_() for x in drawn(device, dtype, (1, 8, 4, 4), (1, 2, 1, 1)))
    pooled = deform_roi_pool(features, torch.tensor([[0.0, 1, 1, 3, 3]], device=device), offset, 1, gamma=0.01)
    for value in (math.inf, math.nan):
        grad = torch.zeros_like(pooled)
        grad[:, 5] = value
        grad_map, grad_offset = torch.autograd.grad(pooled, (features, offset), grad, retain_graph=True)
        assert (~grad_map.isfinite()).any(3).any(2).nonzero().tolist() == [[0, 5]]
        assert not grad_offset.isfinite().any()


@BACKENDS
@HALVES
def test_many_small_gradients_add_up_in_fp32(device, half):
    """A half sum of ones stalls at 2,048 or sooner."""
    features = torch.ones(1, 8, 1, 1, device=device, dtype=half, requires_grad=True)
    deform_roi_pool(features, torch.zeros(64, 5, device=device), None, 8, sampling_ratio=1).sum().backward()
    assert_equal(features.grad, torch.full((1, 8, 1, 1), 4096))


def crowded(device, dtype, channels=8):
    """A function and its inputs. Many samples fall on each pixel, so the order of a sum matters."""
    torch.manual_seed(0)
    rois, levels = random_rois(40, 2, 7).to(device), torch.arange(40, device=device) % 2

    def pool(fine, coarse, offset, mask):
        return pyramid_deform_roi_pool([fine, coarse], [1, 0.5], rois, levels, offset, mask, (3, 3), 2, 0.1)

    return pool, *drawn(device, dtype, (2, channels, 6, 7), (2, channels, 3, 4), (40, 4, 3, 3), (40, 2, 3, 3))


def test_the_cpu_gives_the_same_bits_with_any_number_of_threads(dtype, monkeypatch):
    runs = []
    for threads in (1, 2, 3, 7):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        runs.append(with_gradients(*crowded("cpu", dtype, channels=2 * 83)))
    torch.testing.assert_close(runs[1:], runs[:1] * 3, rtol=0, atol=0)


def under_schedule(seed, device, dtype):
    if device.type == "cpu":
        backends.stand_in().emulator_seed(seed)
    return with_gradients(*crowded(device, dtype))


@on("emulated", "cuda")
def test_cuda_gives_the_same_bits_under_deterministic_algorithms(device, dtype):
    with deterministic():
        first, second = (under_schedule(seed, device, dtype) for seed in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for exact, ordinary in zip(first, under_schedule(0, device, dtype), strict=True):
        assert_close(exact, ordinary, dtype)


@on("emulated")
def test_the_schedules_do_change_the_bits_of_float_atomics(device):
    assert not torch.equal(*(under_schedule(seed, device, torch.float32)[1] for seed in range(2)))


@pytest.mark.parametrize("cells", [1, 2])
def test_the_result_has_the_layout_of_the_input(cells):
    for layout in (torch.contiguous_format, torch.channels_last):
        features = torch.ones(2, 8, 9, 9).contiguous(memory_format=layout)
        pooled = deform_roi_pool(features, random_rois(4, 2, 9), None, 3, group_size=cells)
        assert pooled.is_contiguous(memory_format=layout)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"offset": torch.zeros(2, 2, 2, 2)}, ValueError, r"offset must have shape \[3, "),
        ({"offset": torch.zeros(3, 2, 2, 3)}, ValueError, "offset must have shape"),
        ({"offset": torch.zeros(3, 3, 2, 2)}, ValueError, "offset has 3 channels"),
        ({"offset": torch.zeros(3, 6, 2, 2)}, ValueError, "not twice a divisor of the 8"),
        ({"offset": torch.zeros(3, 2, 2, 2).long()}, TypeError, "offset must be float16"),
        ({"mask": torch.zeros(3, 2, 2, 2)}, ValueError, r"mask must have shape \[3, 1, 2, 2\]"),
        ({"mask": torch.zeros(3, 1, 2, 2, device="meta")}, ValueError, "on one device"),
        ({"input": torch.ones(1).expand(1, 8, 2**31 - 1, 1)}, ValueError, r"sides must be at most 2\^29"),
        ({"sampling": "rfcn"}, ValueError, "sampling must be 'mmcv' or 'dcnv2'"),
        ({"group_size": 3}, ValueError, "group_size"),
        ({"group_size": 0}, ValueError, "group_size"),
    ],
)
def test_a_wrong_argument_is_named(changes, error, message):
    arguments = {"input": torch.ones(1, 8, 4, 4), "boxes": torch.zeros(3, 5), "offset": None, "output_size": 2}
    with pytest.raises(error, match=message):
        deform_roi_pool(**arguments | changes)
