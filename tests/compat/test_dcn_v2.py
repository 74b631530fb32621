import sys

import pytest
import torch
from torch.nn import functional

import detector.compat
from detector import ops
from detector.compat.dcn_v2 import DCN, DCNPooling, DCNv2, DCNv2Pooling, dcn_v2_conv, dcn_v2_pooling
from tests.compat.oracles import DTYPES, GEOMETRY, convolution_inputs, original_convolution, randomized
from tests.ops.support import HALVES, assert_close, assert_matches, random_rois
from tests.ops.test_deform_roi_pool import by_definition


def shapes(module):
    return [(name, list(tensor.shape)) for name, tensor in module.state_dict().items()]


def test_install_makes_it_dcn_v2(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", sys.meta_path[:])
    detector.compat.install()
    import dcn_v2

    assert dcn_v2.DCN is DCN


@DTYPES
def test_the_convolution_has_the_original_kernels_results_and_gradients(device, dtype):
    assert_matches(
        lambda *tensors: dcn_v2_conv(*tensors, *GEOMETRY, 2),
        lambda x, offset, mask, weight, bias: original_convolution(x, offset, weight, bias, mask, *GEOMETRY),
        convolution_inputs(device, dtype),
        dtype,
    )


def test_a_sample_at_exactly_minus_one_gives_its_offset_no_gradient(device):
    ones, offset = torch.ones(1, 1, 1, 1, device=device), torch.zeros(1, 2, 3, 3, device=device, requires_grad=True)
    dcn_v2_conv(ones, offset, ones.expand(1, 1, 3, 3), ones, None, 1, 1, 1, 1).sum().backward()
    assert offset.grad[0, :, 1, 1].tolist() == [-1, -1] and offset.grad.count_nonzero() == 2


def test_state_dicts_have_the_extensions_keys_in_its_order():
    own = [("weight", [6, 4, 3, 2]), ("bias", [6])]
    assert shapes(DCNv2(4, 6, (3, 2), 1, 1)) == own
    predictor = [("conv_offset_mask.weight", [36, 4, 3, 2]), ("conv_offset_mask.bias", [36])]
    assert shapes(DCN(4, 6, kernel_size=(3, 2), stride=1, padding=1, deformable_groups=2)) == own + predictor
    layers = {0: [16, 36], 2: [16, 16], 4: [27, 16]}
    assert shapes(DCNPooling(0.25, 3, 4, False, deform_fc_dim=16)) == [
        (f"offset_mask_fc.{index}.{name}", shape)
        for index, size in layers.items()
        for name, shape in [("weight", size), ("bias", size[:1])]
    ]
    assert shapes(DCNPooling(0.25, 3, 4, no_trans=True)) == []


@pytest.mark.parametrize("dilation", [1, 2])
def test_a_new_dcn_is_half_a_plain_convolution(device, dilation):
    layer, input = DCN(4, 6, 3, 2, dilation, dilation).to(device), torch.randn(2, 4, 9, 8, device=device)
    output = layer(input)
    output *= 2  # callers change the result in place
    assert_close(output, functional.conv2d(input, layer.weight, None, 2, dilation, dilation), torch.float32)
    assert output.is_contiguous() and 0.9 / 6 < layer.weight.abs().max() <= 1 / 6


def test_dcn_predicts_offsets_and_then_the_mask(device):
    layer, input = randomized(DCN(4, 6, 3, 1, 1, deformable_groups=2)).double(), torch.randn(2, 4, 9, 8).double()
    predicted = layer.conv_offset_mask(input)
    tensors = input, predicted[:, :36], layer.weight, layer.bias, predicted[:, 36:].sigmoid()
    expected = original_convolution(*tensors, (1, 1), (1, 1), (1, 1))
    assert_close(layer.to(device)(input.to(device)), expected, torch.float64)


@DTYPES
@pytest.mark.parametrize(("group_size", "part_size"), [(1, 4), (2, 3)])
def test_pooling_matches_its_definition(device, dtype, group_size, part_size):
    rois, part = random_rois(3, 2, 36), [bin * part_size // 4 for bin in range(4)]
    pool = DCNv2Pooling(0.25, 4, 6, False, group_size, part_size, sample_per_part=3, trans_std=0.2)

    def oracle(features, offset):
        by_bin = offset[:3, :, part][:, :, :, part]
        return by_definition(features, rois, by_bin, torch.ones(3, 2, 4, 4), 0.25, 3, 0.2, "dcnv2", group_size)

    tensors = torch.randn(2, 6 * group_size**2, 8, 9), torch.randn(5, 4, part_size, part_size)  # with spare rows
    tensors = [tensor.to(device, dtype) for tensor in tensors]
    assert_matches(lambda x, offset: pool(x, rois.to(device), offset), oracle, tensors, dtype)


def test_no_trans_ignores_the_offsets(device):
    features, rois = torch.randn(2, 4, 8, 9, device=device), random_rois(3, 2, 36).to(device)
    expected = ops.deform_roi_pool(features, rois, None, 3, 0.25, 4, sampling="dcnv2")
    for offset in (features.new(), torch.randn(3, 2, 3, 3, device=device)):
        assert torch.equal(dcn_v2_pooling(features, rois, offset, 0.25, 3, 4, 1, 1, 3, 4, 0.1), expected)
    assert torch.equal(DCNPooling(0.25, 3, 4, True)(features, rois), expected)


def test_modulated_pooling_predicts_offsets_and_then_the_mask(device):
    pool = DCNPooling(0.25, 3, 4, False, trans_std=0.5, deform_fc_dim=16).double()
    features, rois = torch.randn(2, 4, 8, 9).double(), random_rois(3, 2, 36)
    zeros, ones = torch.zeros(3, 2, 3, 3), torch.ones(3, 1, 3, 3)
    unmoved = by_definition(features, rois, zeros, ones, 0.25, 4, 0, "dcnv2")
    assert_close(pool(features, rois), unmoved / 2, torch.float64)
    predicted = randomized(pool).offset_mask_fc(unmoved.flatten(1)).view(3, 3, 3, 3)
    expected = by_definition(features, rois, predicted[:, :2], predicted[:, 2:].sigmoid(), 0.25, 4, 0.5, "dcnv2")
    assert_close(pool.to(device)(features.to(device), rois.to(device)), expected, torch.float64)
    assert pool(features.to(device), rois[:0].to(device)).shape == (0, 4, 3, 3)


@HALVES
def test_the_modules_train_under_autocast(device, half):
    layer, pool = DCN(8, 8, 3, 1, 1), DCNPooling(1 / 16, 3, 8, False, trans_std=0.1, deform_fc_dim=16)
    modules = randomized(torch.nn.ModuleList([layer, pool])).to(device)
    input = torch.randn(1, 8, 5, 90, device=device)
    rois = torch.tensor([[0, 1303.3, 3.1, 1391.7, 60.2]], device=device)  # no x survives bf16
    with torch.autocast(device.type, half):
        pooled = pool(layer(input), rois)
    pooled.sum().backward()
    assert pooled.dtype == half
    assert_close(pooled, pool(layer(input), rois), half)
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in modules.parameters())


def test_wrong_channel_counts_are_refused():
    input, offset, mask, weight, bias = convolution_inputs("cpu", torch.float32)
    with pytest.raises(AssertionError, match="need 12 and 6 channels"):
        DCNv2(8, 6, (3, 2), *GEOMETRY)(input, offset, mask)
    with pytest.raises(RuntimeError, match="offset has 24 channels, but 1 groups need 12"):
        dcn_v2_conv(input, offset, mask, weight, bias, *GEOMETRY, 1)
    with pytest.raises(AssertionError, match="input has 8 channels"):
        DCNv2Pooling(1, 3, 4, True)(input, torch.zeros(1, 5), None)
    with pytest.raises(ValueError, match=r"offset must have shape \[K, 2 \* classes, 3, 3\]"):
        DCNv2Pooling(1, 3, 8, False)(input, torch.zeros(1, 5), torch.zeros(1, 2, 2, 2))
