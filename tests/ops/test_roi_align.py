import pytest
import torch
import torchvision

from detector.ops import RoIAlign, reference, roi_align
from detector.ops.roi_align import pyramid_roi_align
from tests.ops.support import (
    LAYOUTS,
    WILD,
    assert_close,
    assert_equal,
    assert_matches,
    random_pooling_cases,
    random_rois,
    wide,
    with_gradients,
)


def check(features, rois, *settings):
    assert_matches(
        lambda x: roi_align(x, rois, *settings),
        lambda x: torchvision.ops.roi_align(x, rois.cpu().double(), *settings),
        [features],
        features.dtype,
    )


@pytest.mark.parametrize("aligned", [False, True], ids=["legacy", "aligned"])
@pytest.mark.parametrize("ratio", [2, -1], ids=["fixed", "adaptive"])
def test_matches_torchvision(device, dtype, ratio, aligned):
    torch.manual_seed(0)
    for channels in (72, 5):
        features = torch.randn(2, channels, 13, 17).to(device, dtype)
        check(features, random_rois(9, 2, 60).to(device), (3, 4), 0.25, ratio, aligned)


def test_random_shapes_and_layouts(device, dtype):
    for features, rois, scale, draw in random_pooling_cases(device, dtype):
        bins = draw.randint(1, 4), draw.randint(1, 4)
        check(features, rois, bins, scale, draw.choice([-1, 0, 1, 2, 3, 5]), draw.random() < 0.5)


def test_a_ramp_pools_to_its_value_at_the_centre_of_each_bin(device, dtype):
    ramp = (8 * torch.arange(6.0)[:, None] + torch.arange(8.0)).to(device, dtype)[None, None].requires_grad_()
    rois = torch.tensor([[0.0, 1, 1, 5, 3]], device=device)
    assert_equal(roi_align(ramp, rois, (1, 2), 1, 2, False), [[[[8 * 2 + 2, 8 * 2 + 4]]]])
    pooled = roi_align(ramp, rois, (1, 2), 1, 2, True)
    assert_equal(pooled, [[[[8 * 1.5 + 1.5, 8 * 1.5 + 3.5]]]])
    pooled.sum().backward()
    expected = torch.zeros(1, 1, 6, 8)
    expected[..., 1:3, 1:5] = 0.25
    assert_equal(ramp.grad, expected)


@pytest.mark.parametrize("aligned", [False, True], ids=["legacy", "aligned"])
def test_rois_outside_the_map_or_of_no_size(device, dtype, aligned):
    torch.manual_seed(0)
    features = torch.randn(1, 8, 6, 7).to(device, dtype)
    boxes = [[3, 2, 3, 2], [2, 1, 2, 5], [-30, -30, -9, -9], [9, 1, 14, 4], [-2, -2, 0, 0], [6, 5, 8, 7]]
    boxes += [[-200, -150, 260, 170], [5, 4, 1, 2]]
    rois = torch.tensor([[0.0, *box] for box in boxes], device=device)
    for ratio in (-1, 2, 4):
        check(features, rois, 2, 1, ratio, aligned)


def test_coordinates_above_1024_keep_their_fraction(device, dtype):
    torch.manual_seed(0)
    rois = torch.tensor([[0, 1300.25, 0.5, 1310.75, 3], [0, 2081.125, 0, 2083.125, 2]], device=device)
    check(torch.randn(1, 8, 4, 2100).to(device, dtype), rois, (2, 4), 1, 2, True)


def test_wild_rois_leave_the_others_alone_and_agree_with_the_reference(device, dtype):
    torch.manual_seed(0)
    features = torch.randn(2, 8, 6, 7).to(device, dtype)
    rois = torch.tensor([1, 1, 0.5, 5, 4], dtype=wide(dtype)).repeat(5 * len(WILD) + 2, 1)
    for index in range(5 * len(WILD)):
        rois[index, index % 5] = WILD[index // 5]
    rois[-2, 1:] = torch.tensor([-1e9, -1e9, 1e9, 1e9])
    for ratio, aligned in [(2, True), (2, False), (-1, True), (-1, False)]:
        settings = (2, 2), ratio, aligned
        pooled, grad = with_gradients(lambda x, s=settings: roi_align(x, rois.to(device), s[0], 1, *s[1:]), features)
        assert not pooled[~rois.isfinite().all(1)].any()
        assert grad.isfinite().all()
        assert_close(pooled, reference.pyramid_roi_align([features.cpu()], [1], rois, None, *settings), dtype)


def test_pyramid_is_each_level_on_its_own(device, dtype):
    torch.manual_seed(0)
    scales, rois = [1 / 4, 1 / 8, 1 / 16, 1 / 32], random_rois(14, 2, 64)
    levels = torch.tensor([0, 1, 3, 0, 1, 3, 3, 0, 1, 0, -1, 4, 8, 2**40])  # none on level 2; the last four on none

    def oracle(*maps):
        pooled = [torchvision.ops.roi_align(x, rois.double(), 3, scale, 2, True) for x, scale in zip(maps, scales)]
        return sum(x * (levels == level).view(-1, 1, 1, 1) for level, x in enumerate(pooled))

    def ours(*maps):
        return pyramid_roi_align(list(maps), scales, rois.to(device), levels.to(device), (3, 3), 2, True)

    layouts = [LAYOUTS[name] for name in ("channels_last", "plain", "channels_last", "unaligned")]
    maps = [torch.randn(2, 16, int(64 * scale), int(64 * scale) + 1).to(device, dtype) for scale in scales]
    assert_matches(ours, oracle, maps, dtype)
    assert_matches(ours, oracle, [layout(x) for layout, x in zip(layouts, maps)], dtype)


def test_pyramid_takes_int32_levels(device):
    torch.manual_seed(0)
    maps, rois = [torch.randn(1, 4, 8, 8).to(device) for _ in range(2)], random_rois(6, 1, 8).to(device)
    levels = torch.arange(6, device=device) % 2
    expected = pyramid_roi_align(maps, [1, 0.5], rois, levels, (2, 2), 2, True)
    assert_equal(pyramid_roi_align(maps, [1, 0.5], rois, levels.int(), (2, 2), 2, True), expected)


def test_module_passes_its_settings_on(device):
    torch.manual_seed(0)
    features, rois = torch.randn(2, 4, 9, 9), random_rois(5, 2, 18)
    expected = torchvision.ops.RoIAlign((2, 3), 0.5, 1, aligned=True)(features, rois)
    assert_close(RoIAlign((2, 3), 0.5, 1, aligned=True)(features.to(device), rois.to(device)), expected, torch.float32)


def test_more_rois_bins_and_channels_than_a_block_takes_at_once(device):
    torch.manual_seed(0)
    check(torch.randn(2, 3, 6, 9, device=device), random_rois(270, 2, 9).to(device), 1)
    check(torch.randn(1, 136, 5, 3, device=device), random_rois(2, 1, 5).to(device), (9, 17))
