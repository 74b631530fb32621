"""This tree beside another checkout of the project: the demo's first losses, and the speed of R50-FPN and lite.

Both run `detector train` in turns, and the figures are those that the runs write for TensorBoard. Inference
is timed through the Python interface.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.command import Table, option_parser
from benchmarks.measure import milliseconds, speed_up
from detector.datasets.shapes import generate_shapes

THIS_TREE = Path(__file__).parents[1]
DEMO_STEPS = 20
UNTIMED_STEPS = {"cpu": 1, "cuda": 10}  # they build kernels, and on a GPU tune convolutions and record graphs
_INFERENCE = """
import statistics, timeit, torch, detector
torch.manual_seed(0)
model = detector.build({job.model!r}, list("abcdefg"), {weights!r}).to({device!r}).eval()
image = torch.rand(3, 480, 640)
half = dict(fp16=torch.float16, bf16=torch.bfloat16).get({precision!r})
with torch.no_grad(), torch.autocast(torch.device({device!r}).type, half, enabled=half is not None):
    print(statistics.median(timeit.repeat(lambda: model([image]), number=1, repeat={job.timed_steps} + 2)[2:]))
"""


@dataclass(frozen=True)
class Job:
    keys: str
    model: str  # the preset that they name
    batch_size: int
    side: int  # of its square images
    timed_steps: int


JOBS = {"R50-FPN": Job("model=r50_fpn", "r50_fpn", 2, 704, 3), "lite": Job("experiment=lite", "r18_lite", 4, 384, 10)}
TOY_JOBS = {"tiny": Job("model=tiny", "tiny", 2, 64, 1)}


def logged_values(tree: Path, keys: Sequence[str], tag: str) -> list[float]:
    """Train with the code of `tree`, and return one of the run's scalars at every step."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "detector", "train", *keys, "train.log_every=1", f"output='{folder}'"]
        variables = {**os.environ, "PYTHONPATH": str(tree)}
        result = subprocess.run(command, cwd=tree, env=variables, capture_output=True, text=True)
        if result.returncode:
            raise SystemExit(f"Training with {tree} failed:\n{result.stderr}")
        return [event.value for event in EventAccumulator(folder).Reload().Scalars(tag)]


def compare_losses(trees: Sequence[Path], keys: Sequence[str], steps: int, table: Table) -> None:
    keys = ["experiment=demo", f"train.steps={steps}", *keys]
    other, ours = (torch.tensor(logged_values(tree, keys, "train/loss")) for tree in trees)
    for step in (1, steps):
        table.row(f"the demo's loss at step {step}", f"{other[step - 1]:.7f}", f"{ours[step - 1]:.7f}", "")
    difference = float(((ours - other).abs() / other).max())  # NaN if any loss is
    verdict = "identical" if difference == 0 else f"differ by up to {difference:.1e} of their value"
    table.row(f"the demo's first {steps} losses", "", "", verdict)


def step_seconds(tree: Path, job: Job, keys: Sequence[str], untimed: int) -> float:
    """The median step of one run, with reading its images."""
    sizes = f"train.batch_size={job.batch_size} model.min_size={job.side} model.max_size={job.side}"
    fixed = f"augment.scales=[1.0] data.workers=0 train.steps={untimed + job.timed_steps}"
    speeds = logged_values(tree, [*f"{job.keys} {sizes} {fixed}".split(), *keys], "train/images_per_second")
    return job.batch_size / statistics.median(speeds[untimed:])


def inference_seconds(tree: Path, job: Job, device: torch.device, precision: str, weights: str) -> float:
    """The median call of the model on one 4:3 image, with its resizing."""
    script = _INFERENCE.format(
        job=job, device=str(device), precision=precision, weights=None if weights == "null" else weights
    )
    variables = {**os.environ, "PYTHONPATH": str(tree)}
    return float(
        subprocess.check_output([sys.executable, "-c", script], cwd=tree, env=variables, text=True).split()[-1]
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = option_parser(__doc__, rounds=2)
    parser.add_argument("other", type=Path, help="the other checkout's folder")
    parser.add_argument("--precision", default="fp16", choices=["fp16", "bf16", "fp32"])
    parser.add_argument(
        "--weights", default="imagenet", help="as `weights=`, for the timed runs; null needs no network"
    )
    parser.add_argument("--only", nargs="+", choices=["losses", *JOBS], default=["losses", *JOBS])
    options = parser.parse_args(arguments)
    if not (options.other / "detector/__main__.py").is_file():
        parser.error(f"{options.other} is not a checkout of this project")
    trees = options.other.resolve(), THIS_TREE
    keys = [f"device={options.device}", f"precision={options.precision}"]
    weights = "null" if options.toy else options.weights
    setting = f"precision={options.precision}, weights={weights}."
    table = Table(options, setting, ("", trees[0].name, "this tree", "speed-up"))

    if "losses" in options.only:
        compare_losses(trees, keys, 2 if options.toy else DEMO_STEPS, table)
    with tempfile.TemporaryDirectory() as folder:
        train, val = generate_shapes(Path(folder), train=8, val=1)
        keys += [f"data.train='{train}'", f"data.val='{val}'", f"weights={weights}"]
        untimed = UNTIMED_STEPS[options.device.type]
        for name, job in (
            TOY_JOBS if options.toy else {name: JOBS[name] for name in JOBS if name in options.only}
        ).items():
            rounds = [[step_seconds(tree, job, keys, untimed) for tree in trees] for _ in range(options.rounds)]
            other, ours = zip(*rounds)
            title = f"step of {name}, {job.batch_size} x {job.side}x{job.side}"
            table.row(title, milliseconds(other), milliseconds(ours), speed_up(other, ours))
            setting = job, options.device, options.precision, weights
            other, ours = zip(*([inference_seconds(tree, *setting) for tree in trees] for _ in range(options.rounds)))
            table.row(f"inference of {name}, one image", milliseconds(other), milliseconds(ours), speed_up(other, ours))


if __name__ == "__main__":
    main()
