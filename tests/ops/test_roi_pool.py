import math

import torch
import torchvision

from detector.ops import RoIPool, reference, roi_pool
from tests.ops.support import (
    WILD,
    assert_equal,
    assert_matches,
    random_pooling_cases,
    random_rois,
    wide,
    with_gradients,
)


def check(features, rois, *settings):
    """The oracle computes in the dtype of our coordinates, because the edges of the bins depend on it."""

    def oracle(x):
        return torchvision.ops.roi_pool(x, rois.to(x), *settings)

    assert_equal(roi_pool(features, rois, *settings), oracle(features.to("cpu", wide(features.dtype))))
    assert_matches(lambda x: roi_pool(x, rois, *settings), oracle, [features], features.dtype, wide(features.dtype))


def test_matches_torchvision(device, dtype):
    torch.manual_seed(0)
    for channels in (72, 5):
        check(torch.randn(2, channels, 13, 17).to(device, dtype), random_rois(9, 2, 60).to(device), (3, 4), 0.25)


def test_random_shapes_and_layouts(device, dtype):
    for features, rois, scale, draw in random_pooling_cases(device, dtype):
        check(features, rois, (draw.randint(1, 7), draw.randint(1, 7)), scale)


def test_the_first_maximum_of_each_bin_gets_the_gradient(device, dtype):
    rows = [[1, 2, -4, -3], [2, 0, -1, -2], [5, 5, 0, 7], [5, 5, 8, 0]]
    features = torch.tensor([[rows]], device=device, dtype=dtype, requires_grad=True)
    pooled = roi_pool(features, torch.tensor([[0.0, 0, 0, 3, 3]], device=device), 2)
    assert_equal(pooled, [[[[2, -1], [5, 8]]]])
    pooled.sum().backward()
    assert_equal(features.grad, [[[[0, 1, 0, 0], [0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 1, 0]]]])


def test_rois_outside_the_map_or_of_no_size(device, dtype):
    torch.manual_seed(0)
    boxes = [[3, 2, 3, 2], [2, 1, 2, 5], [-30, -30, -9, -9], [9, 1, 14, 4], [-2.5, -1.5, 0.5, 2.5], [6, 5, 8, 7]]
    boxes += [[-200, -150, 260, 170], [5, 4, 1, 2]]
    check(torch.randn(1, 8, 6, 7).to(device, dtype), torch.tensor([[0.0, *box] for box in boxes], device=device), 2, 1)


def test_coordinates_above_1024_keep_their_fraction(device, dtype):
    torch.manual_seed(0)
    rois = torch.tensor([[0, 1300.49, 0, 1310.51, 3], [0, 2081, 0, 2087, 2]], device=device)
    check(torch.randn(1, 8, 4, 2100).to(device, dtype), rois, (2, 4), 1)


def test_nan_in_the_map_reaches_the_result(device, dtype):
    features = torch.ones(1, 8, 2, 4, device=device, dtype=dtype)
    features[0, 3, 0, 1] = math.nan
    pooled = roi_pool(features, torch.tensor([[0.0, 0, 0, 3, 1]], device=device), (1, 2))
    assert pooled.isnan().nonzero().tolist() == [[0, 3, 0, 0]]


def test_wild_rois_leave_the_others_alone_and_agree_with_the_reference(device, dtype):
    torch.manual_seed(0)
    features = torch.randn(2, 8, 6, 7).to(device, dtype)
    rois = torch.tensor([1, 1, 0.5, 5, 4], dtype=wide(dtype)).repeat(5 * len(WILD) + 2, 1)
    for index in range(5 * len(WILD)):
        rois[index, index % 5] = WILD[index // 5]
    rois[-2, 1:] = torch.tensor([-1e9, -1e9, 1e9, 1e9])
    pooled, grad = with_gradients(lambda x: roi_pool(x, rois.to(device), 2), features)
    assert not pooled[~rois.isfinite().all(1)].any()
    assert grad.isfinite().all()
    assert_equal(pooled, reference.roi_pool(features.cpu(), rois, (2, 2), 1)[0])


def test_module_passes_its_settings_on(device):
    torch.manual_seed(0)
    features, rois = torch.randn(2, 4, 9, 9), random_rois(5, 2, 18)
    expected = torchvision.ops.RoIPool((2, 3), 0.5)(features, rois)
    assert_equal(RoIPool((2, 3), 0.5)(features.to(device), rois.to(device)), expected)
