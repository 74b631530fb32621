"""Each op beside torchvision's, forward and backward, on a trained model's own offsets and proposals.

Results are compared before anything is timed. torchvision gets the layout in which it is faster. On the CPU it runs
in fp32 throughout; on a GPU it gets our inputs, under autocast if they are half.
"""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.command import Table, option_parser
from benchmarks.measure import MIB, copy_bandwidth, milliseconds, peak_bytes, speed_up, time_rounds
from benchmarks.op_cases import CASES, Case, Op, Setting
from benchmarks.recording import Recording, from_checkpoint, from_seeded_training, read_images, record
from benchmarks.scenes import make_scenes

DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}  # of the relative L2 error
TRAINING_STEPS = 120
COLUMNS = ("op", "dtype", "torchvision", "ours", "speed-up", "peak MiB, theirs / ours", "ours over the limit")


class Run:
    """One op on fixed inputs. A call runs it forward and backward, and returns the result and the gradients."""

    def __init__(self, op: Op, features: Sequence[Tensor], layout: torch.memory_format) -> None:
        self.op = op
        self.features = [x.clone(memory_format=layout).requires_grad_() if x.dim() == 4 else x for x in features]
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
        gradients = torch.autograd.grad(result, self.features, self.grad, allow_unused=True)
        return [result.detach(), *gradients]


def require_agreement(name: str, found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    for ours, theirs in zip(found, expected, strict=True):
        if ours.is_floating_point():
            agree = bool((ours.float() - theirs).norm() <= tolerance * theirs.norm())  # false for a NaN
        else:
            agree = torch.equal(ours, theirs)
        if not agree:
            raise SystemExit(f"{name}: the result or a gradient differs from torchvision's")


def dtypes_for(case: Case, device: torch.device) -> list[torch.dtype]:
    if not case.on_maps or case.our_layout != torch.channels_last:
        return [torch.float32]
    has_bf16 = device.type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    return [dtype for dtype in DTYPE_NAMES if has_bf16 or dtype != torch.bfloat16]


def in_faster_layout(op: Op, features: Sequence[Tensor], burst: float) -> Run:
    runs = [Run(op, features, layout) for layout in (torch.contiguous_format, torch.channels_last)]
    contiguous, channels_last = time_rounds(runs, features[0].device, 1, burst)
    return runs[0] if contiguous <= channels_last else runs[1]


def benchmark(case: Case, table: Table, options: argparse.Namespace, bandwidth: float) -> None:
    device, burst = options.device, 0 if options.toy else 0.1
    wide = [x.to(device) for x in case.features]
    if case.on_maps:  # values that all three dtypes hold exactly, so that one result of torchvision's checks them all
        wide = [x.bfloat16().half().float() for x in wide]
    expected = Run(case.oracle or case.theirs, wide, torch.contiguous_format)()

    ours: dict[torch.dtype, Run] = {}
    theirs: dict[torch.dtype, Run] = {}
    plain: dict[torch.dtype, Run] = {}
    for dtype in dtypes_for(case, device):
        features = [x.to(dtype) for x in wide]
        ours[dtype] = Run(case.ours, features, case.our_layout)
        require_agreement(f"{case.title}, {DTYPE_NAMES[dtype]}", ours[dtype](), expected, TOLERANCES[dtype])
        if device.type == "cuda" or dtype == torch.float32:
            theirs[dtype] = in_faster_layout(case.theirs, features, burst)
            if case.plain:
                plain[dtype] = Run(case.plain, features, torch.channels_last)

    runs = [*theirs.values(), *ours.values(), *plain.values()]
    seconds = dict(zip(runs, time_rounds(runs, device, options.rounds, burst)))
    memory = {run: peak_bytes(run, device) / MIB for run in (*theirs.values(), *ours.values())}
    for dtype, run in ours.items():
        peer_dtype = dtype if dtype in theirs else torch.float32
        peer, our_seconds = theirs[peer_dtype], statistics.median(seconds[run])
        if case.plain:
            over_limit = f"{our_seconds / statistics.median(seconds[plain[peer_dtype]]):.1f}x conv"
        elif case.oracle:
            over_limit = f"{our_seconds / statistics.median(seconds[peer]):.1f}x upright"
        elif run.grad is not None:
            moved = sum(x.nbytes for x in [*run.features, *run(), run.grad])
            over_limit = f"{our_seconds / (moved / bandwidth):.1f}x copy"
        else:
            over_limit = ""
        times = milliseconds(seconds[peer]), milliseconds(seconds[run]), speed_up(seconds[peer], seconds[run])
        table.row(case.title, DTYPE_NAMES[dtype], *times, f"{memory[peer]:.1f} / {memory[run]:.1f}", over_limit)


def make_recording(options: argparse.Namespace) -> tuple[Recording, str]:
    """The model's inputs to its ops, and where they come from."""
    size, steps = ((64, 96), 1) if options.toy else ((800, 1344), TRAINING_STEPS)
    if options.checkpoint:
        source, model = from_checkpoint(options.checkpoint), options.checkpoint.name
    else:
        source, model = from_seeded_training(steps, options.device), f"a small model after {steps} seeded steps"
    images = read_images(options.images, size) if options.images else make_scenes(2, size, objects=10).images
    origin = f"{model}, on {len(images)} {'given' if options.images else 'generated'} images of {size[0]}x{size[1]}"
    return record(source, images, options.device), origin


def main(arguments: Sequence[str] | None = None) -> None:
    parser = option_parser(__doc__, rounds=5)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--checkpoint", type=Path, help="a trained detector, in place of the seeded one")
    parser.add_argument("--images", type=Path, nargs="+", help="files, in place of the two generated images")
    options = parser.parse_args(arguments)
    torch.backends.cudnn.allow_tf32 = False  # the plain convolution does the same arithmetic as the rest

    recording, origin = make_recording(options)
    if len(recording.offsets) < 3 and any(name.startswith("dcn") for name in options.only):
        parser.error("the DCN cases need a checkpoint with DCN in stages 3 to 5. Choose other cases with --only.")
    setting = Setting(recording, 8 if options.toy else 256, options.device)
    bandwidth = copy_bandwidth(options.device)
    table = Table(options, f"Copies move {bandwidth / 1e9:.0f} GB/s. Offsets and boxes are from {origin}.", COLUMNS)
    for name in options.only:
        torch.manual_seed(0)
        benchmark(CASES[name](setting), table, options, bandwidth)


if __name__ == "__main__":
    main()
