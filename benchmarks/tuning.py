"""The training step of R50-FPN under one setting, beside torchvision's in both layouts; or where our step's time goes.

python -m benchmarks.tuning --cudnn-benchmark --compile

Give each setting a process of its own: PyTorch keeps the first algorithm that it has chosen for a convolution.
"""

import argparse
import copy
import os
import statistics
from collections.abc import Sequence

import torch
from torch.autograd import DeviceType
from torch.profiler import profile

from benchmarks.command import Table, option_parser
from benchmarks.measure import milliseconds, speed_up, time_rounds
from benchmarks.scenes import make_scenes
from benchmarks.sides import Side, backbone_weights, make_models, our_side, their_side
from benchmarks.step import require_same_losses, step_setting

MODELS = {"plain": "R50-FPN", "dcn": "R50-FPN with DCNv2"}
PROFILED_STEPS, LISTED_KERNELS = 3, 25


def make_sides(name: str, options: argparse.Namespace) -> list[Side]:
    """Ours, torchvision's, and torchvision's in channels-last."""
    backbone, size, precision = step_setting(options)
    weights, _ = backbone_weights(backbone, try_imagenet=False)
    theirs, ours = make_models(backbone, weights, size, name == "dcn", options.toy)
    setting = make_scenes(2, size, objects=10), options.device, precision
    compiling = {"compile": True, "compile_backend": options.compile} if options.compile else {}
    layouts = theirs, copy.deepcopy(theirs).to(memory_format=torch.channels_last)
    sides = [our_side(ours, *setting, **compiling), *(their_side(model, *setting) for model in layouts)]
    require_same_losses(*sides)
    return sides


def compare(options: argparse.Namespace, setting: str) -> None:
    table = Table(options, setting, ("", "torchvision", "in channels-last", "detector", "speed-up over the faster"))
    for name in options.only:
        steps = [side.step for side in make_sides(name, options)]
        ours, *theirs = time_rounds(steps, options.device, options.rounds, burst=0 if options.toy else 1)
        ratio = speed_up(min(theirs, key=statistics.median), ours)
        table.row(MODELS[name], *map(milliseconds, (*theirs, ours)), ratio)


def list_kernels(options: argparse.Namespace, setting: str) -> None:
    """On the CPU it lists ops, and lacks the kernels of ours that do not pass PyTorch's dispatcher."""
    table = Table(options, setting, ("", "calls a step", "time a step", "share of the step"))
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    for name in options.only:
        step = make_sides(name, options)[0].step
        [times] = time_rounds([step], options.device, options.rounds, burst=0 if options.toy else 1)
        with profile() as recording:
            for _ in range(PROFILED_STEPS):
                step()
            torch.get_device_module(options.device).synchronize()
        events = recording.key_averages()
        if options.device.type == "cuda":  # an annotation spans kernels that are listed themselves
            kernels = [one for one in events if one.device_type == DeviceType.CUDA and not one.is_user_annotation]
            rows = [(one.self_device_time_total, one.count, one.key) for one in kernels]
        else:
            rows = [(one.self_cpu_time_total, one.count, one.key) for one in events]
        if not rows:
            raise SystemExit("The profiler has recorded no kernel.")
        whole = sum(row[0] for row in rows), sum(row[1] for row in rows), f"all of {MODELS[name]}"
        for microseconds, calls, kernel in [whole, *sorted(rows, reverse=True)[:LISTED_KERNELS]]:
            seconds = microseconds / 1e6 / PROFILED_STEPS
            share = f"{seconds / statistics.median(times):.1%}"
            table.row(f"`{kernel[:100]}`", f"{calls / PROFILED_STEPS:.0f}", milliseconds([seconds]), share)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = option_parser(__doc__, rounds=5)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--cudnn-benchmark", action="store_true", help="cuDNN times its algorithms, for both sides")
    parser.add_argument("--compile", nargs="?", const="inductor", metavar="BACKEND", help="ours has compile=true")
    parser.add_argument("--profile", action="store_true", help="list the costliest kernels of our step")
    options = parser.parse_args(arguments)
    backbone, (height, width), precision = step_setting(options)
    setting = f"{backbone} with seeded weights, on two {height}x{width} images in {precision}; "
    setting += f"cudnn.benchmark: {options.cudnn_benchmark}, compiled by: {options.compile}."
    torch.backends.cudnn.benchmark = options.cudnn_benchmark
    (list_kernels if options.profile else compare)(options, setting)


if __name__ == "__main__":
    main()
