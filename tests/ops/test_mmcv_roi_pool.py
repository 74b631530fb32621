import itertools
import math

import torch

from detector.ops import reference
from detector.ops.roi_pool import mmcv_roi_pool
from tests.ops.support import WILD, assert_equal, assert_matches, random_rois, wide


def by_definition(features, rois, bins, scale):
    def span(near, far, index, count):
        start, side = near * scale, (far + 1 - near) * scale / count
        return slice(max(math.floor(start + index * side), 0), max(math.ceil(start + (index + 1) * side), 0))

    pooled = features.new_zeros(len(rois), features.shape[1], *bins)
    for (k, (image, x1, y1, x2, y2)), y, x in itertools.product(enumerate(rois.tolist()), *map(range, bins)):
        window = features[int(image), :, span(y1, y2, y, bins[0]), span(x1, x2, x, bins[1])].flatten(1)
        if window.numel():
            pooled[k, :, y, x] = window.max(1).values
    return pooled


def test_matches_its_definition(device, dtype):
    torch.manual_seed(0)
    for channels in (72, 5):
        rois = random_rois(6, 2, 60)
        assert_matches(
            lambda x, rois=rois: mmcv_roi_pool(x, rois.to(device), (3, 2), 0.25),
            lambda x, rois=rois: by_definition(x, rois, (3, 2), 0.25),
            [torch.randn(2, channels, 13, 17).to(device, dtype)],
            dtype,
        )


def test_the_box_is_not_rounded_and_an_inverted_one_is_empty(device):
    falling = torch.arange(6.0, 0, -1, device=device).view(1, 1, 1, 6)
    rois = torch.tensor([[0, 0.75, 0, 3.75, 0], [0, 3.5, 0, 2.25, 0]], device=device)
    assert_equal(mmcv_roi_pool(falling, rois, (1, 2)).flatten(1), [[6, 4], [0, 0]])  # torchvision's are 5 and 3


def test_wild_rois_agree_with_the_reference(device, dtype):
    torch.manual_seed(0)
    features, rois = torch.randn(2, 8, 6, 7).to(dtype), torch.tensor([1, 1, 0.5, 5, 4], dtype=wide(dtype))
    rois = rois.repeat(len(WILD), 5, 1).diagonal_scatter(rois.new_tensor(WILD)[:, None].expand(-1, 5), 0, 1, 2)
    pooled = mmcv_roi_pool(features.to(device), rois.flatten(0, 1).to(device), 2)
    assert_equal(pooled, reference.roi_pool(features, rois.flatten(0, 1), (2, 2), 1, True)[0])
