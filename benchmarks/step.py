"""A training step of R50-FPN, ours beside torchvision's, with the same weights in one process.

On the CPU it runs in fp32 at 600x800, and on a GPU in fp16 at 800x1333.
"""

import argparse
import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from benchmarks.command import Table, option_parser
from benchmarks.counting import count_ops, saved_bytes
from benchmarks.measure import MIB, Work, keep_freed_memory, milliseconds, peak_bytes, speed_up, time_rounds
from benchmarks.scenes import CLASSES, make_scenes, with_masks
from benchmarks.sides import LEARNING_RATE, Side, backbone_weights, make_models, our_side, padded, their_side
from detector.config.composer import compose
from detector.config.training import RunConfig
from detector.model.faster_rcnn import FasterRCNN
from detector.training.graphed_step import make_stepper


def step_setting(options: argparse.Namespace) -> tuple[str, tuple[int, int], str]:
    """The backbone, the images' size and the precision."""
    size, precision = ((800, 1333), "fp16") if options.device.type == "cuda" else ((600, 800), "fp32")
    return ("resnet18", (64, 96), precision) if options.toy else ("resnet50", size, precision)


class Comparison:
    """Each public method adds one part's rows to the table."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device, self.toy = options, options.device, options.toy
        self.backbone, self.size, self.precision = step_setting(options)
        self.scenes = make_scenes(2, self.size, objects=10)
        self.weights, origin = backbone_weights(self.backbone, try_imagenet=not (options.seeded or self.toy))
        setting = f"{self.backbone} with an FPN and {origin} weights, on two {self.size[0]}x{self.size[1]} images."
        if options.keep_memory:
            setting += " glibc keeps freed memory."
        self.table = Table(options, setting, ("", "torchvision", "detector", "speed-up or share"))

    def plain(self) -> None:
        sides = self._sides(self.precision)
        require_same_losses(*sides)
        self._time_row("forward and backward", [side.forward_and_backward for side in sides])
        self._time_row("step with the optimiser", [side.step for side in sides])

    def dcn(self) -> None:
        sides = self._sides(self.precision, dcn=True)
        require_same_losses(*sides)
        self._time_row("step with the optimiser and DCNv2", [side.step for side in sides])

    def inference(self) -> None:
        for name, dcn in (("inference", False), ("inference with DCNv2", True)):
            sides = self._sides(self.precision, dcn)
            require_same_losses(*sides)
            self._time_row(name, [side.infer for side in sides])

    def half(self) -> None:
        has_bf16 = self.device.type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
        precisions = ["fp32", "fp16", "bf16"] if has_bf16 else ["fp32", "fp16"]
        _, model = self._models(self.size)
        sides = [our_side(model, self.scenes, self.device, precision) for precision in precisions]
        require_same_losses(*sides)
        times = self._time([side.step for side in sides])
        for precision, seconds in zip(precisions, times):
            share = statistics.median(seconds) / statistics.median(times[0])
            self.table.row(f"our step, {precision}", "", milliseconds(seconds), f"{share:.2f} of fp32")

    def memory(self) -> None:
        for precision in ("fp32", "fp16"):
            sides = self._sides(precision)
            saved = [saved_bytes(side.losses, side.model.state_dict().values()) / MIB for side in sides]
            self._amount_row(f"saved for backward, {precision}", *saved, " MiB")
        sides[1].model.backbone.recompute = True
        recomputing = saved_bytes(sides[1].losses, sides[1].model.state_dict().values()) / MIB
        self._amount_row("saved for backward, fp16, with model.recompute", saved[0], recomputing, " MiB")
        sides = self._sides(self.precision)
        peaks = [peak_bytes(side.forward_and_backward, self.device) / MIB for side in sides]
        self._amount_row(f"peak memory of forward and backward, {self.precision}", *peaks, " MiB")

    def counts(self) -> None:
        sides = self._sides(self.precision)
        for side in sides:
            side.step()  # the first one also makes the optimiser's state
        theirs, ours = (count_ops(side.step) for side in sides)
        self._amount_row("ops that make the host wait, per step", theirs.host_reads.total(), ours.host_reads.total())
        self._amount_row("dispatched ops per step, without views", theirs.ops, ours.ops)

    def crowd(self) -> None:
        size, count = (self.size, 20) if self.toy else ((800, 1333), self.options.crowd)
        growth = []
        for make_side, model in zip((their_side, our_side), self._models(size)):
            few, many = (make_side(model, make_scenes(1, size, n), self.device, self.precision) for n in (10, count))
            try:
                growth.append((peak_bytes(many.losses, self.device) - peak_bytes(few.losses, self.device)) / MIB)
            except torch.OutOfMemoryError:
                growth.append(math.inf)
        self._amount_row(f"more peak memory for {count:,} boxes than for 10, at {size[0]}x{size[1]}", *growth, " MiB")

    def masks(self) -> None:
        """Mask R-CNN. On a CPU our head skips the empty slots, so memory is also counted with all, as on a GPU."""
        scenes, models = (
            with_masks(self.scenes),
            make_models(self.backbone, self.weights, self.size, False, self.toy, True),
        )

        def make_sides(precision: str) -> tuple[Side, Side]:
            return their_side(models[0], scenes, self.device, precision), our_side(
                models[1], scenes, self.device, precision
            )

        sides = make_sides(self.precision)
        require_same_losses(*sides)
        self._time_row("step with the optimiser and masks", [side.step for side in sides])
        sides = make_sides("fp16")
        saved = [saved_bytes(side.losses, side.model.state_dict().values()) / MIB for side in sides]
        self._amount_row("saved for backward with masks, fp16", *saved, " MiB")
        if self.device.type == "cpu":  # while its ops are counted, the model keeps its shapes fixed
            fixed = saved_bytes(lambda: count_ops(sides[1].losses), sides[1].model.state_dict().values()) / MIB
            self._amount_row("saved for backward with masks, fp16, in a GPU's fixed shapes", saved[0], fixed, " MiB")

    def default(self) -> None:
        """All tensors of `detector train` with no key set, at its largest batch: wide and tall images together."""
        config = compose(RunConfig, {"experiment": "finetune"}).config
        as_from_coco = replace(config.model, norm="frozen_bn", head_norm="frozen_bn", frozen_stages=2)
        model = self._models(self.size, dcn=True)[1] if self.toy else FasterRCNN(as_from_coco, CLASSES)
        size = self.size if self.toy else (config.model.max_size, config.model.max_size)
        batch = padded(make_scenes(config.train.batch_size, size, objects=100), self.device)
        weights = sum(tensor.nbytes for tensor in model.state_dict().values())
        stepper = make_stepper(model, config, self.device)

        def two_steps() -> None:  # the second runs beside the optimiser's state
            stepper.step([batch], LEARNING_RATE)
            stepper.step([batch], LEARNING_RATE)

        peak = (weights + peak_bytes(two_steps, self.device)) / MIB
        self.table.row("all tensors of the default run, at its largest batch", "", f"{peak:,.0f} MiB", "")

    def _models(self, size: tuple[int, int], dcn: bool = False) -> tuple[nn.Module, nn.Module]:
        return make_models(self.backbone, self.weights, size, dcn, self.toy)

    def _sides(self, precision: str, dcn: bool = False) -> tuple[Side, Side]:
        theirs, ours = self._models(self.size, dcn)
        setting = self.scenes, self.device, precision
        return their_side(theirs, *setting), our_side(ours, *setting)

    def _time(self, works: Sequence[Work]) -> list[list[float]]:
        return time_rounds(works, self.device, self.options.rounds, burst=0 if self.toy else 1)

    def _time_row(self, name: str, works: Sequence[Work]) -> None:
        theirs, ours = self._time(works)
        self.table.row(f"{name}, {self.precision}", milliseconds(theirs), milliseconds(ours), speed_up(theirs, ours))

    def _amount_row(self, name: str, theirs: float, ours: float, unit: str = "") -> None:
        share = f"{ours / theirs:.2f}" if theirs else ""
        self.table.row(name, f"{theirs:,.0f}{unit}", f"{ours:,.0f}{unit}", share)


@torch.no_grad()
def require_same_losses(*sides: Side) -> None:
    """The samples differ, so this catches only a side that does other work. The tests compare exactly."""
    first, *others = (float(sum(side.losses().values())) for side in sides)
    if not all(abs(other - first) < 0.1 * first for other in others):
        raise SystemExit(f"The losses differ: {first} and {others}")


PARTS = ("plain", "dcn", "inference", "half", "memory", "counts", "crowd", "masks", "default")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = option_parser(__doc__, rounds=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--keep-memory", action="store_true", help="make glibc keep freed memory, for both sides")
    parser.add_argument("--seeded", action="store_true", help="do not look for ImageNet weights")
    parser.add_argument("--crowd", type=int, default=500, help="that part's boxes; torchvision needs 9 MiB for each")
    options = parser.parse_args(arguments)
    if options.keep_memory:
        keep_freed_memory()
    comparison = Comparison(options)
    for part in options.only:
        getattr(comparison, part)()


if __name__ == "__main__":
    main()
