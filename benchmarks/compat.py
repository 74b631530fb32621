"""A DCN layer through each shim of detector.compat, beside our op on the same NCHW tensors, forward and backward.

The mmcv rows need mmcv-lite.
"""

import importlib
import importlib.util
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import detector.compat
from benchmarks.command import Table, option_parser
from benchmarks.measure import milliseconds, speed_up, time_rounds
from benchmarks.op_cases import Op
from benchmarks.ops import DTYPE_NAMES, TOLERANCES, Run, require_agreement
from detector.ops import deform_conv2d

COLUMNS = ("layer", "dtype", "our op", "through the shim", "the shim's time over the op's")


def direct(input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor | None = None) -> Tensor:
    return deform_conv2d(input, offset, weight, padding=1, mask=mask)


def shims() -> Iterator[tuple[str, bool, Op]]:
    """Each shim's name, whether it takes a mask, and a function with the arguments of `direct`."""
    detector.compat.install()
    dcn_v2 = importlib.import_module("dcn_v2")
    yield "dcn_v2", True, lambda x, offset, weight, mask: dcn_v2.dcn_v2_conv(x, offset, mask, weight, None, 1, 1, 1, 1)
    if importlib.util.find_spec("mmcv"):
        mmcv = importlib.import_module("mmcv.ops")
        yield "mmcv, DCN v2", True, lambda x, o, weight, m: mmcv.modulated_deform_conv2d(x, o, m, weight, None, 1, 1)
        yield "mmcv, DCN v1", False, lambda x, offset, weight: mmcv.deform_conv2d(x, offset, weight, 1, 1)


def layer_inputs(channels: int, size: tuple[int, int]) -> list[Tensor]:
    """The arguments of `direct`. No offset is whole in half, since at row or column -1 the two sides' slopes differ."""
    generator = torch.Generator().manual_seed(0)
    shapes = (2, channels, *size), (2, 18, *size), (channels, channels, 3, 3), (2, 9, *size)
    input, offset, weight, mask = (torch.randn(shape, generator=generator) for shape in shapes)
    return [input, ((offset * 8).floor() + 0.5) / 8, weight / math.sqrt(9 * channels), mask.sigmoid()]


def main(arguments: Sequence[str] | None = None) -> None:
    options = option_parser(__doc__, rounds=9).parse_args(arguments)
    channels, size = (8, (6, 7)) if options.toy else (256, (50, 84))
    tensors = layer_inputs(channels, size)
    table = Table(options, f"3x3 layers on 2x{channels}x{size[0]}x{size[1]}.", COLUMNS)
    for name, has_mask, shim in shims():
        for dtype in (torch.float32, torch.float16):
            features = [tensor.to(options.device, dtype) for tensor in tensors[: 3 + has_mask]]
            runs = [Run(op, features, torch.contiguous_format) for op in (direct, shim)]
            require_agreement(name, runs[1](), runs[0](), TOLERANCES[dtype])
            ours, shimmed = time_rounds(runs, options.device, options.rounds, 0 if options.toy else 0.1)
            table.row(name, DTYPE_NAMES[dtype], milliseconds(ours), milliseconds(shimmed), speed_up(shimmed, ours))


if __name__ == "__main__":
    main()
