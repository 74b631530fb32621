import math
import random
from unittest.mock import patch

import pytest
import torch
import torchvision
from torch._subclasses import FakeTensorMode
from torch.nn import functional

from detector.ops import DCN, DeformConv2d, deform_conv, deform_conv2d
from tests.ops.support import (
    CHANNELS,
    HALVES,
    LAYOUTS,
    WILD,
    assert_close,
    assert_equal,
    assert_matches,
    gradient_for,
    on,
    with_gradients,
)


def problem(batch=2, channels=8, size=(5, 6), kernel=(3, 3), groups=1, offset_groups=1, outputs=4, **geometry):
    """Named tensors in fp32, with offsets of a few pixels."""
    input, weight = torch.randn(batch, channels, *size), torch.randn(outputs, channels // groups, *kernel)
    out_size = functional.conv2d(input, weight, groups=groups, **geometry).shape[2:]
    taps = offset_groups * math.prod(kernel)
    offset, mask = 1.5 * torch.randn(batch, 2 * taps, *out_size), torch.rand(batch, taps, *out_size)
    return {"input": input, "offset": offset, "weight": weight, "bias": torch.randn(outputs), "mask": mask}


def moved(tensors, *where):
    return {name: tensor.to(*where) for name, tensor in tensors.items()}


def by_position(op, names, **geometry):
    return lambda *tensors: op(**dict(zip(names, tensors)), **geometry)


def check(tensors, dtype, **geometry):
    ours, theirs = (by_position(op, tensors, **geometry) for op in (deform_conv2d, torchvision.ops.deform_conv2d))
    assert_matches(ours, theirs, list(tensors.values()), dtype)


@pytest.mark.parametrize("without", [None, "mask"], ids=["v2", "v1"])
def test_matches_torchvision(device, dtype, without):
    torch.manual_seed(0)
    for channels in (72, 5):
        tensors = problem(channels=channels, size=(4, 5), padding=1)
        tensors.pop(without, None)
        check(moved(tensors, device, dtype), dtype, padding=1)


def test_random_geometry_groups_and_layouts(device, dtype):
    for seed in range(12):
        torch.manual_seed(seed)
        draw = random.Random(seed)
        kernel, stride, dilation = ((draw.randint(1, most), draw.randint(1, most)) for most in (3, 3, 2))
        geometry = {"stride": stride, "padding": (draw.randint(0, 2), draw.randint(0, 1)), "dilation": dilation}
        groups, offset_groups = [(1, 1), (2, 1), (1, 2), (2, 2)][seed % 4]
        channels = CHANNELS[seed % len(CHANNELS)] * max(groups, offset_groups)
        size = draw.randint(5, 6), draw.randint(5, 6)
        tensors = problem(draw.randint(1, 2), channels, size, kernel, groups, offset_groups, 3 * groups, **geometry)
        for name in draw.sample(["mask", "bias"], draw.randint(0, 2)):
            del tensors[name]
        layout = list(LAYOUTS.values())[seed % len(LAYOUTS)]
        check({name: layout(x) for name, x in moved(tensors, device, dtype).items()}, dtype, **geometry)


def test_depthwise_and_groups_that_do_not_line_up(device, dtype):
    torch.manual_seed(0)
    for groups, offset_groups in [(24, 1), (2, 3)]:
        check(moved(problem(1, 24, (4, 4), (3, 3), groups, offset_groups, 24), device, dtype), dtype)


def test_chunks_that_end_within_an_image(device, dtype):
    torch.manual_seed(0)
    with patch.multiple(deform_conv, _CPU_CHUNK_BYTES=2100, _CUDA_CHUNK_BYTES=2100):
        for groups in (1, 2):
            check(moved(problem(size=(4, 5), groups=groups, padding=1), device, dtype), dtype, padding=1)


def test_zero_offsets_give_a_plain_convolution(device, dtype):
    torch.manual_seed(0)
    tensors = moved(problem(padding=1), device, dtype)
    tensors["offset"].zero_()
    del tensors["mask"]
    plain = functional.conv2d(*(tensors[name].cpu().double() for name in ("input", "weight", "bias")), padding=1)
    assert_close(deform_conv2d(**tensors, padding=1), plain, dtype)
    check(tensors, dtype, padding=1)  # the gradient of an offset has a kink here, and training starts on it


def test_one_sample_between_four_pixels(device, dtype):
    def leaf(values, *shape):
        return torch.tensor(values, device=device, dtype=dtype).view(1, *shape).requires_grad_()

    input, offset, mask = leaf([0, 4, 8, 20], 1, 2, 2), leaf([0.5, 0.25], 2, 1, 1), leaf([0.5], 1, 1, 1)
    output = deform_conv2d(input, offset, leaf([2], 1, 1, 1), stride=2, mask=mask)
    output.backward()
    assert output.item() == (1 + 11) / 2  # the upper row gives 1 there and the lower 11; mask and weight cancel
    assert input.grad.flatten().tolist() == [0.375, 0.125, 0.375, 0.125]
    assert offset.grad.flatten().tolist() == [11 - 1, (4 + 12) / 2]
    assert mask.grad.item() == 12


@on("cpu", "reference", "sanitized", "emulated", "cuda")  # torchvision adds an offset to its position in fp32
def test_offsets_keep_their_fraction_on_a_wide_map(device, dtype):
    torch.manual_seed(0)
    geometry = {"stride": (1, 4999)}
    check(moved(problem(1, 2, (2, 30000), (1, 1), **geometry), device, dtype), dtype, **geometry)


@HALVES
@pytest.mark.parametrize("narrow", ["", "offset", "mask", "offset mask"], ids=["neither", "offset", "mask", "both"])
def test_half_input_with_fp32_weights_gives_each_gradient_its_own_dtype(device, half, narrow):
    torch.manual_seed(0)
    tensors = moved(problem(1, size=(4, 4), padding=1), device)
    tensors |= {name: tensors[name].to(half) for name in ["input", *narrow.split()]}
    check(tensors, half, padding=1)


@HALVES
def test_autocast_rounds_features_and_weights_but_not_offsets(device, half):
    torch.manual_seed(0)
    tensors = moved(problem(1, 8, (1, 1100), (1, 1), stride=(1, 1099)), device)
    tensors["offset"] = torch.tensor([[[[0, 0]], [[1050.3, -1040.6]]]], device=device)

    def ours(*leaves):
        with torch.autocast(device.type, half):
            return by_position(deform_conv2d, tensors, stride=(1, 1099))(*leaves)

    oracle = by_position(torchvision.ops.deform_conv2d, tensors, stride=(1, 1099))
    assert_matches(ours, oracle, list(tensors.values()), half)


@HALVES
def test_sums_over_chunks_and_positions_are_fp32(device, half):
    """Each of 4,096 positions reads the first pixel. A half sum of ones stalls at 2,048 or sooner."""
    input, weight = (torch.ones(1, 1, size, size, device=device, dtype=half, requires_grad=True) for size in (64, 1))
    offset = -torch.stack(torch.meshgrid([torch.arange(64.0, device=device)] * 2, indexing="ij"))[None]
    with patch.multiple(deform_conv, _CPU_CHUNK_BYTES=4 * 37, _CUDA_CHUNK_BYTES=2 * 37):
        deform_conv2d(input, offset, weight).sum().backward()
    assert input.grad[0, 0, 0, 0] == input.grad.sum() == weight.grad == 4096


@pytest.mark.parametrize(
    ("narrow", "capability", "unwidened"),
    [(torch.float16, (7, 5), True), (torch.bfloat16, (8, 0), True), (torch.bfloat16, (7, 5), False)],
)
def test_cudas_weight_gradient_is_a_half_product_with_an_fp32_result_where_the_card_has_one(
    narrow, capability, unwidened
):
    """Fake tensors meet PyTorch's own rules for this form, which the emulator replaces."""
    with FakeTensorMode(), patch("torch.cuda.get_device_capability", lambda _: capability):
        left, right = (torch.empty(shape, device="cuda", dtype=narrow) for shape in [(2, 3, 4), (2, 4, 5)])
        with patch("torch.bmm", wraps=torch.bmm) as bmm:
            product = deform_conv._wide_product(left, right)
        assert (product.shape, product.dtype) == ((2, 3, 5), torch.float32)
        assert (bmm.call_args.args[0] is left) == unwidened


def test_a_frozen_input_leaves_the_other_gradients_the_same(device, dtype):
    torch.manual_seed(0)
    input, *others = (tensors := moved(problem(1), device, dtype)).values()
    op = by_position(deform_conv2d, tensors)
    result, _, *expected = with_gradients(op, input, *others)
    for found, wanted in zip(with_gradients(lambda *x: op(input, *x), *others), [result, *expected], strict=True):
        assert_equal(found, wanted)


def test_an_empty_batch(device, dtype):
    tensors = moved(problem(batch=0), device, dtype)
    output, *grads = with_gradients(by_position(deform_conv2d, tensors), *tensors.values())
    assert output.shape == (0, 4, 3, 4)
    for grad, tensor in zip(grads, tensors.values(), strict=True):
        assert_equal(grad, torch.zeros_like(tensor))


def test_a_huge_offset_reads_zero_and_one_that_is_not_finite_shows(device, dtype):
    torch.manual_seed(0)
    tensors = moved(problem(1, size=(3, len(WILD)), kernel=(1, 1)), device, dtype)
    tensors["offset"][0, 0, 0] = tensors["offset"][0, 1, 1] = torch.tensor(WILD).to(device, dtype)
    finite = tensors["offset"].isfinite().all(1, keepdim=True)
    output, _, _, grad_weight, *_ = with_gradients(by_position(deform_conv2d, tensors), *tensors.values())
    assert_equal(output.isfinite(), finite.expand_as(output))
    assert grad_weight.isnan().all()
    tame = tensors | {"offset": tensors["offset"].nan_to_num(99).clamp(-99, 99)}
    expected = torchvision.ops.deform_conv2d(**moved(tame, "cpu", torch.float64))
    assert_close(output.where(finite, 0), expected.where(finite.cpu(), 0), dtype)


def test_an_overflowed_gradient_stays_visible_in_every_gradient(device, dtype):
    torch.manual_seed(0)
    tensors = {name: x.requires_grad_() for name, x in moved(problem(1), device, dtype).items()}
    output = deform_conv2d(**tensors)
    for value in (math.inf, math.nan):
        grad = gradient_for(output)
        grad[0, 1, 1, 1] = value
        for name, found in zip(tensors, torch.autograd.grad(output, list(tensors.values()), grad, retain_graph=True)):
            assert not found.isfinite().all(), name


def test_deform_conv2d_module_loads_torchvisions_state(device):
    torch.manual_seed(0)
    geometry = {"stride": 2, "padding": (1, 2), "dilation": (1, 2)}
    theirs, ours = (kind(8, 4, 3, groups=2, **geometry) for kind in (torchvision.ops.DeformConv2d, DeformConv2d))
    ours.load_state_dict(theirs.state_dict())
    tensors = [problem(**geometry)[name] for name in ("input", "offset", "mask")]
    assert_close(ours.to(device)(*(x.to(device) for x in tensors)), theirs(*tensors), torch.float32)
    assert DeformConv2d(8, 4, 3, bias=False).state_dict().keys() == {"weight"}


@HALVES
@pytest.mark.parametrize("autocast", [False, True], ids=["half_input", "autocast"])
def test_dcn_loads_the_old_extensions_state_strictly_and_computes_as_it_did(device, half, autocast):
    """Small integers keep the predicted offsets exact in half, so that both sides sample the same places."""
    torch.manual_seed(0)
    state = {
        "weight": torch.randn(4, 8, 3, 3),
        "bias": torch.randn(4),
        "conv_offset_mask.weight": torch.randint(-1, 2, (54, 8, 3, 3)) / 16,
        "conv_offset_mask.bias": torch.randint(-8, 9, (54,)) / 16,
    }
    module = DCN(8, 4, 3, 2, 1, deformable_groups=2)
    module.load_state_dict(state, strict=True)
    module.to(device)

    def ours(input, *parameters):
        with torch.autocast(device.type, half, enabled=autocast):
            return torch.func.functional_call(module, dict(zip(state, parameters)), input)

    def oracle(input, weight, bias, *predictor):
        first, second, mask = functional.conv2d(input, *predictor, 2, 1).chunk(3, 1)
        offset = torch.cat([first, second], 1)
        return torchvision.ops.deform_conv2d(input, offset, weight, bias, 2, 1, mask=mask.sigmoid())

    input = torch.randint(-2, 3, (2, 8, 6, 7)).to(device, torch.float32 if autocast else half)
    assert_matches(ours, oracle, [input, *module.parameters()], half)


def test_a_new_dcn_is_half_a_plain_convolution(device):
    torch.manual_seed(0)
    module, input = DCN(8, 4, 3, 1, 2, dilation=2), torch.randn(1, 8, 5, 5)
    expected = functional.conv2d(input, module.weight, padding=2, dilation=2) / 2
    assert_close(module.to(device)(input.to(device)), expected, torch.float32)
