"""Each op beside torchvision's, in one run: python -m benchmarks.ops [--device cuda] [--only NAME ...]

Results are compared before anything is timed. torchvision gets the layout in which it is faster. On the CPU it runs
in fp32 throughout; on a GPU it gets our inputs, under autocast if they are half.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torchvision
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection._utils import Matcher

from benchmarks.measure import copy_bandwidth, hardware, median_seconds, peak_bytes
from detector import ops
from detector.ops.match import match_boxes

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
Op = Callable[..., Tensor]


@dataclass
class Case:
    ours: Op
    theirs: Op
    features: list[Tensor]  # the arguments, which take the dtype under test
    differentiable: bool = True
    plain: Op | None = None  # the limit, where that is not the bytes moved


def random_boxes(count: int, height: int, width: int, device: torch.device) -> Tensor:
    """Sides from 16 to 512 px, as many small as large, clipped to the image."""
    size = torch.tensor([width, height])
    centres, sides = torch.rand(count, 2) * size, 16 * 32 ** torch.rand(count, 1) * (0.7 + 0.6 * torch.rand(count, 2))
    return torch.cat([(centres - sides / 2).clamp(min=0), (centres + sides / 2).minimum(size)], 1).to(device)


def deform_conv(channels: int, height: int, width: int, device: torch.device) -> Case:
    def run(op: Op, input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
        return op(input, offset, weight, padding=(1, 1), mask=mask)

    features = [
        torch.randn(2, channels, height, width),
        (torch.randn(2, 18, height, width) * 16).floor() / 8 + 1 / 16,  # off the pixel grid, where gradients jump
        torch.randn(channels, channels, 3, 3) / (3 * channels**0.5),
        torch.rand(2, 9, height, width),
    ]
    return Case(
        partial(run, ops.deform_conv2d),
        partial(run, torchvision.ops.deform_conv2d),
        features,
        plain=lambda input, offset, weight, mask: functional.conv2d(input, weight, padding=1),
    )


def pooling(ours: Op, theirs: Op, device: torch.device, **options: int) -> Case:
    boxes = list(random_boxes(1024, 800, 1344, device).chunk(2))
    ours, theirs = (partial(op, boxes=boxes, output_size=7, spatial_scale=0.25, **options) for op in (ours, theirs))
    return Case(ours, theirs, [torch.randn(2, 256, 200, 336)])


def nms(device: torch.device) -> Case:
    boxes, scores = random_boxes(8000, 800, 1344, device), torch.rand(8000).to(device)
    ours, theirs = (partial(op, scores=scores, iou_threshold=0.7) for op in (ops.nms, torchvision.ops.nms))
    return Case(ours, theirs, [boxes], differentiable=False)


def match(device: torch.device) -> Case:
    gt_boxes = random_boxes(2 * 50, 800, 1344, device).view(2, 50, 4)
    gt_valid = torch.ones(2, 50, dtype=torch.bool, device=device)
    matcher = Matcher(0.7, 0.3, allow_low_quality_matches=True)
    return Case(
        lambda anchors: match_boxes(anchors, gt_boxes, gt_valid, 0.3, 0.7, True),
        lambda anchors: torch.stack([matcher(torchvision.ops.box_iou(gt, anchors.float())) for gt in gt_boxes]),
        [random_boxes(268_569, 800, 1344, device)],  # as many as the anchors of an 800x1344 image
        differentiable=False,
    )


CASES: dict[str, Callable[[torch.device], Case]] = {
    "dcn": partial(deform_conv, 256, 50, 84),
    "dcn_stage3": partial(deform_conv, 128, 75, 100),
    "dcn_stage5": partial(deform_conv, 512, 19, 25),
    "roi_align": partial(pooling, ops.roi_align, torchvision.ops.roi_align, sampling_ratio=2),
    "roi_pool": partial(pooling, ops.roi_pool, torchvision.ops.roi_pool),
    "nms": nms,
    "match": match,
}


class Run:
    """One op on fixed inputs. A call runs it forward and backward, and returns the result and the gradients."""

    def __init__(self, op: Op, features: Sequence[Tensor], differentiable: bool, channels_last: bool) -> None:
        layout = torch.channels_last if channels_last and differentiable else torch.contiguous_format
        self.op = op
        self.features = [x.clone(memory_format=layout).requires_grad_(differentiable) for x in features]
        self.grad: Tensor | None = None

    def __call__(self) -> list[Tensor]:
        like = self.features[0]
        with torch.autocast(like.device.type, like.dtype, enabled=like.is_cuda and like.itemsize == 2):
            result = self.op(*self.features)
        if not result.requires_grad:
            return [result]
        if self.grad is None:  # exact in every dtype, and in the result's layout
            steps = torch.randint(-64, 65, result.shape, generator=torch.Generator().manual_seed(0))
            self.grad = torch.empty_like(result).copy_(steps / 64)
        return [result.detach(), *torch.autograd.grad(result, self.features, self.grad, allow_unused=True)]


def check(name: str, found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    for ours, theirs in zip(found, expected, strict=True):
        if ours.is_floating_point():
            agree = bool((ours.double() - theirs).norm() < tolerance * theirs.double().norm())
        else:
            agree = torch.equal(ours, theirs)
        if not agree:
            raise SystemExit(f"{name}: the result or a gradient differs from torchvision's")


def benchmark(name: str, device: torch.device, bandwidth: float, rounds: int) -> None:
    torch.manual_seed(0)
    case = CASES[name](device)
    # Values that all three dtypes hold exactly, so that one result of torchvision's checks them all.
    wide = [x.to(device).bfloat16().half().float() for x in case.features]
    expected = Run(case.theirs, wide, case.differentiable, channels_last=False)()
    rows: dict[str, list[Run]] = {}  # ours, torchvision's in both layouts, and the plain op if there is one
    for label, dtype in DTYPES.items():
        if device.type == "cuda" and dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(False):
            continue
        features = [x.to(dtype) for x in wide]
        ours = Run(case.ours, features, case.differentiable, channels_last=True)
        check(f"{name} in {label}", ours(), expected, TOLERANCES[dtype])
        if device.type == "cpu" and rows:
            rows[label] = [ours, *rows["fp32"][1:]]
            continue
        peers = [(case.theirs, False), (case.theirs, True), *([(case.plain, True)] if case.plain else [])]
        rows[label] = [ours, *(Run(op, features, case.differentiable, layout) for op, layout in peers)]

    runs = list(dict.fromkeys(run for row in rows.values() for run in row))
    seconds = dict(zip(runs, median_seconds(runs, device, rounds)))
    memory: dict[Run, int] = {}
    for label, (ours, *peers) in rows.items():
        theirs = min(peers[:2], key=seconds.__getitem__)
        memory.update({run: peak_bytes(run, device) for run in (ours, theirs) if run not in memory})
        moved = sum(x.nbytes for x in [*ours.features, *ours(), ours.grad] if x is not None)
        limit = seconds[peers[2]] if case.plain else moved / bandwidth
        print(
            f"| {name} | {label} | {1e3 * seconds[ours]:.2f} | {1e3 * seconds[theirs]:.2f} "
            f"| {seconds[theirs] / seconds[ours]:.1f}x | {memory[ours] / 2**20:.1f} | {memory[theirs] / 2**20:.1f} "
            f"| {seconds[ours] / limit:.1f}x {'conv' if case.plain else 'copy'} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5, help="each time is the median of this many")
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")
    torch.backends.cudnn.allow_tf32 = False  # the plain convolution does the same arithmetic as the rest
    bandwidth = copy_bandwidth(options.device)
    print(f"{hardware(options.device)}; copies {bandwidth / 1e9:.0f} GB/s; torchvision {torchvision.__version__}\n")
    print("| op | dtype | ours, ms | torchvision, ms | speed-up | ours, MiB | torchvision, MiB | ours / limit |")
    print("| --- | --- |" + " ---: |" * 6)
    for name in options.only:
        benchmark(name, options.device, bandwidth, options.rounds)


if __name__ == "__main__":
    main()
