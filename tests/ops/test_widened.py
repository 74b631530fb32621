"""The convolutions that the model runs on a CPU, against PyTorch's in fp64."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from detector.ops.backend.launch import launches
from detector.ops.cpu import widened, winograd
from tests.ops.support import HALVES, assert_close, gradient_for, on, with_gradients

TOLERANCES = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


@pytest.fixture(autouse=True)
def without_native_bf16(monkeypatch):
    monkeypatch.setattr(widened, "_HAS_NATIVE_BF16", False)


def operands(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


def assert_same_with_gradients(ours, theirs, tensors):
    wide = [tensor.detach().double().requires_grad_() for tensor in tensors]
    found, expected = ours(*tensors), theirs(*wide)
    (grad,) = operands(found.dtype, found.shape)
    pairs = zip(torch.autograd.grad(found, tensors, grad), torch.autograd.grad(expected, wide, grad.double()))
    for one, other in [(found, expected), *pairs]:
        assert one.dtype == tensors[0].dtype
        assert (one.double() - other).norm() < TOLERANCES[one.dtype] * other.norm()
    return found


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2), (7, 2)])
def test_convolution(dtype, size, stride):
    geometry = {"stride": stride, "padding": size // 2}
    tensors = operands(dtype, (2, 5, 11, 9), (6, 5, size, size), (6,))
    assert_same_with_gradients(
        lambda *x: widened.conv2d(*x, **geometry), lambda *x: functional.conv2d(*x, **geometry), tensors
    )


@on("cpu", "sanitized")
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_weight_gradient_of_a_strided_convolution(device, dtype):
    cases = [
        ((3, 64, 13, 10), (320, 64, 3, 3), {"stride": 2, "padding": 1}),
        ((1, 128, 1, 1), (64, 128, 3, 3), {"stride": 2, "padding": 1}),
        ((2, 64, 9, 17), (64, 64, 2, 5), {"stride": (1, 3), "padding": (0, 4)}),
    ]
    for input, weight, geometry in cases:
        ours, theirs = (partial(op, **geometry) for op in (widened.conv2d, functional.conv2d))
        before = launches["conv_gradient_weight"]
        assert_same_with_gradients(ours, theirs, operands(dtype, input, weight, weight[:1]))
        assert launches["conv_gradient_weight"] == before + 1


@on("cpu", "sanitized")
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_weight_gradient_of_a_depthwise_convolution(device, dtype):
    cases = [
        ((3, 48, 13, 10), (5, 5), {"stride": 2, "padding": 2}, 1),
        ((2, 32, 7, 9), (5, 5), {"padding": 1}, 1),
        ((1, 16, 1, 1), (7, 7), {"padding": 3}, 1),
        ((2, 16, 9, 17), (2, 5), {"stride": (1, 3), "padding": (0, 4)}, 1),
        ((2, 24, 7, 9), (5, 5), {"padding": 1}, 0),
        ((2, 16, 9, 9), (5, 5), {"dilation": 2}, 0),
    ]
    for input, size, geometry, expected_launches in cases:
        ours, theirs = (partial(op, **geometry, groups=input[1]) for op in (widened.conv2d, functional.conv2d))
        before = launches["conv_gradient_depthwise"]
        assert_same_with_gradients(ours, theirs, operands(dtype, input, (input[1], 1, *size), input[1:2]))
        assert launches["conv_gradient_depthwise"] == before + expected_launches


def test_a_strided_convolution_has_a_second_derivative():
    def penalty(op, input, weight):
        (grad,) = torch.autograd.grad(op(input, weight, stride=2).square().sum(), weight, create_graph=True)
        return grad

    tensors = operands(torch.float32, (1, 64, 5, 5), (64, 64, 3, 3))
    assert_same_with_gradients(partial(penalty, widened.conv2d), partial(penalty, functional.conv2d), tensors)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_linear(dtype):
    assert_same_with_gradients(widened.linear, functional.linear, operands(dtype, (9, 20), (7, 20), (7,)))


@on("cpu", "sanitized")
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    "shape", [(1, 64, 16, 16), (3, 80, 13, 15), (1, 64, 1, 201), (2, 64, 46, 43), (1, 144, 35, 90)]
)
def test_winograd(device, dtype, shape):
    """Whole and cut tiles, a single row, many tiles, and a gradient that is summed in several rounds."""
    tensors = operands(dtype, shape, (96, shape[1], 3, 3), (96,))
    found = assert_same_with_gradients(
        lambda *x: widened.conv2d(*x, padding=1), lambda *x: functional.conv2d(*x, padding=1), tensors
    )
    assert "Winograd" in found.grad_fn.name()


@on("cpu", "sanitized")
@pytest.mark.parametrize(("inputs", "outputs", "size"), [(64, 64, (46, 43)), (64, 1040, (5, 150))])
def test_winograd_with_a_residual_and_a_relu(device, inputs, outputs, size):
    """A narrow layer's gradient in parts, and a large weight over several groups of tiles."""
    tensors = operands(torch.float32, (2, inputs, *size), (outputs, inputs, 3, 3), (outputs,), (2, outputs, *size))
    with torch.no_grad():  # away from the ReLU's corner
        sums = functional.conv2d(*tensors[:3], padding=1) + tensors[3]
        tensors[3] += sums.abs() < 0.01
    assert_same_with_gradients(
        lambda *x: winograd.conv2d(*x, relu=True),
        lambda *x: (functional.conv2d(*x[:3], padding=1) + x[3]).relu(),
        tensors,
    )


@pytest.mark.parametrize("shape", [(2, 64, 46, 43), (1, 272, 37, 50), (1, 80, 30, 30)])
def test_winograd_has_the_same_bits_with_any_number_of_threads(monkeypatch, shape):
    tensors, runs = operands(torch.float32, shape, (shape[1], shape[1], 3, 3)), []
    for threads in (1, 13):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        runs.append(with_gradients(lambda *x: winograd.conv2d(*x, None), *tensors))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_winograd_keeps_an_overflow_visible():
    input, weight = operands(torch.float16, (1, 64, 16, 16), (64, 64, 3, 3))
    output = winograd.conv2d(input, weight, None)
    grad = torch.zeros_like(output)
    grad[0, 3, 5, 5] = torch.inf
    assert not any(one.isfinite().all() for one in torch.autograd.grad(output, [input, weight], grad))


@pytest.mark.parametrize("channels", [8, 64])
def test_only_half_operands_are_saved(channels):
    input, weight = operands(torch.float32, (1, channels, 16, 16), (channels, channels, 3, 3))
    with torch.autocast("cpu", torch.float16):
        output = widened.conv2d(input, weight, padding=1)
    assert [tensor.dtype for tensor in output.grad_fn.saved_tensors if tensor is not None] == [torch.float16] * 2


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("channels", [3, 4, 7, 12])
def test_narrow_strided_1x1_in_channels_last(dtype, channels):
    def ours(input, weight):
        return widened.conv2d(input.contiguous(memory_format=torch.channels_last), weight, stride=2)

    tensors = operands(dtype, (4, channels, 16, 24), (2 * channels, channels, 1, 1))
    assert_same_with_gradients(ours, lambda *x: functional.conv2d(*x, stride=2), tensors)


class ConvolutionDtypes(TorchDispatchMode):
    """The dtypes in which PyTorch is asked for convolutions and matrix products."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("convolution", "convolution_backward", "mm", "addmm", "bmm"):
            self.seen.add(args[0].dtype)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2), (7, 2)])
@pytest.mark.parametrize("channels", [3, 64])
def test_native_bf16_is_left_to_pytorch(monkeypatch, size, stride, channels):
    def ours(input, weight, bias):
        input = input.contiguous(memory_format=torch.channels_last)
        return widened.conv_bias_act(input, weight, bias, stride, None, relu=False)

    monkeypatch.setattr(widened, "_HAS_NATIVE_BF16", True)
    theirs = partial(functional.conv2d, stride=stride, padding=size // 2)
    for dtype, expected in ((torch.bfloat16, {torch.bfloat16}), (torch.float16, set())):
        tensors = operands(dtype, (2, channels, 11, 9), (64, channels, size, size), (64,))
        with ConvolutionDtypes() as dtypes:
            assert_same_with_gradients(ours, theirs, tensors)
        assert dtypes.seen - {torch.float32, torch.float64} == expected


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2)

    def forward(self, input):
        input = self.attention(input, input, input)[0]
        return functional.scaled_dot_product_attention(input, input, input) @ input.mT


ORDINARY_LAYERS = {
    "depthwise": (lambda: nn.Conv2d(6, 6, 7, padding=3, groups=6), (2, 6, 9, 8)),
    "grouped": (lambda: nn.Conv2d(6, 4, 3, 2, 1, groups=2, bias=False), (2, 6, 9, 8)),
    "grouped strided 1x1": (lambda: nn.Conv2d(6, 4, 1, 2, groups=2), (2, 6, 9, 8)),
    "same": (lambda: nn.Conv2d(6, 4, (4, 3), padding="same", dilation=(1, 2)), (2, 6, 9, 8)),
    "valid": (lambda: nn.Conv2d(6, 4, 3, padding="valid"), (2, 6, 9, 8)),
    "reflect": (lambda: nn.Conv2d(6, 4, 3, padding=1, padding_mode="reflect"), (2, 6, 9, 8)),
    "no batch": (lambda: nn.Conv2d(6, 4, 3), (6, 9, 8)),
    "winograd": (lambda: nn.Conv2d(64, 64, 3, padding=1), (1, 64, 12, 12)),
    "linear on a map": (lambda: nn.Linear(8, 5), (2, 6, 9, 8)),
    "linear on a vector": (lambda: nn.Linear(8, 5, bias=False), (8,)),
    "transposed": (lambda: nn.ConvTranspose2d(6, 4, 2, 2), (2, 6, 9, 8)),
    "one dimension": (lambda: nn.Conv1d(6, 4, 3), (2, 6, 9)),
    "attention": (Attention, (5, 6, 8)),
}


@HALVES
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("make", "shape"), ORDINARY_LAYERS.values(), ids=ORDINARY_LAYERS)
def test_ordinary_layers_are_widened(half, make, shape):
    torch.manual_seed(0)
    layer = make()
    (input,) = operands(torch.float32, shape)
    tensors = [input, *layer.parameters()]
    expected = layer(input)
    grad = gradient_for(expected)
    with ConvolutionDtypes() as dtypes:
        with torch.autocast("cpu", half), widened.widened_layers():
            found = layer(input)
        gradients = torch.autograd.grad(found, tensors, grad.to(half))
    assert dtypes.seen <= {torch.float32}
    assert found.dtype == half and found.is_contiguous()
    for ours, theirs in zip([found, *gradients], [expected, *torch.autograd.grad(expected, tensors, grad)]):
        assert_close(ours, theirs, half)


@pytest.mark.parametrize("options", [{"attn_mask": None, "dropout_p": 0.0}, {"is_causal": True}, {"scale": 0.1}])
def test_attention_in_native_bf16_keeps_no_scores(monkeypatch, options):
    monkeypatch.setattr(widened, "_HAS_NATIVE_BF16", True)
    monkeypatch.setattr(widened, "_MOST_SCORES", 4 * 20**2)  # four of the six heads at a time
    tensors, saved = operands(torch.bfloat16, *[(2, 3, 20, 8)] * 3), []
    expected = functional.scaled_dot_product_attention(*(one.float() for one in tensors), **options)
    grad = gradient_for(expected)
    saving = torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one.shape[-2:]) or one, lambda one: one)
    with ConvolutionDtypes() as dtypes, saving, widened.widened_layers():
        found = functional.scaled_dot_product_attention(*tensors, **options)
    assert (torch.bfloat16 in dtypes.seen) == ("attn_mask" in options) and saved and (20, 20) not in saved
    ours = found, *torch.autograd.grad(found, tensors, grad.bfloat16())
    for one, other in zip(ours, (expected, *torch.autograd.grad(expected, tensors, grad))):
        assert_close(one, other.float(), torch.bfloat16)


def test_ordinary_layers_in_fp32_are_left_alone():
    with widened.widened_layers():
        assert nn.Conv2d(64, 64, 3, padding=1)(torch.ones(1, 64, 12, 12)).grad_fn.name() == "ConvolutionBackward0"


def test_linear_without_rows():
    assert widened.linear(torch.ones(2, 0, 4), torch.ones(3, 4)).shape == (2, 0, 3)
