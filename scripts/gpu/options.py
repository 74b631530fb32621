"""The options of `make gpu`."""

import argparse
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

DEFAULT_STAGES = ("doctor", "train", "benchmarks", "tests")
STAGE_NAMES = (*DEFAULT_STAGES, "finetune", "quick", "tuning", "dinov2")
# All stages in three calls, for a card that is rented by the minute. Those that time something have it to themselves.
PARTS = {1: ("doctor", "train", "tests", "finetune", "quick", "dinov2"), 2: ("benchmarks",), 3: ("tuning",)}
DEFAULT_MINUTES = {"cuda": 8, "cpu": 60}


@dataclass(frozen=True)
class Options:
    device: str
    stages: Sequence[str]
    side_by_side: bool
    short: bool
    minutes: float
    output: Path
    data: Path | None
    val: Path | None
    images: Path | None
    weights: Path | None
    weights_r50: Path | None
    weights_vit: Path | None
    min_ap: float | None


def parse_options(arguments: Sequence[str] | None = None) -> Options:
    parser = argparse.ArgumentParser("python -m scripts.gpu", description="Check the main job on one device.")
    parser.add_argument("--device", choices=DEFAULT_MINUTES, default="cuda")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--stages", type=_stages, default=DEFAULT_STAGES, help=f"1 to 8, or {','.join(STAGE_NAMES)}")
    choice.add_argument("--part", type=int, choices=PARTS, help="1: all that is not timed, side by side; 2, 3: timings")
    parser.add_argument("--short", action="store_true", help="few steps and toy sizes, to try the script itself")
    parser.add_argument("--minutes", type=float, help="the limit of each stage; 8 on a GPU, 60 on the CPU")
    parser.add_argument("--output", type=Path, help="the report's folder; by default a new one under outputs/")
    parser.add_argument("--data", type=_existing, help="a real set to train on, as data.train")
    parser.add_argument("--val", type=_existing, help="its data.val")
    parser.add_argument("--images", type=_existing, help="its data.images")
    parser.add_argument("--weights", type=_existing, help="ResNet-18's ImageNet weights; by default the cached ones")
    parser.add_argument("--weights-r50", type=_existing, help="ResNet-50's, for the stage finetune")
    parser.add_argument("--weights-vit", type=_existing, help="DINOv2-S's, for the stage dinov2")
    parser.add_argument("--min-ap", type=float, help="the AP that each run on the real set must reach")
    options = parser.parse_args(arguments)
    options.stages = PARTS.get(part := vars(options).pop("part"), options.stages)
    options.side_by_side = part is not None and len(options.stages) > 1
    of_real_set = options.val, options.images, options.weights, options.weights_r50, options.weights_vit
    if not options.data and any(value is not None for value in (*of_real_set, options.min_ap)):
        parser.error("VAL, IMAGES, MIN_AP and the WEIGHTS belong to a real set. Name it with DATA.")
    if not options.data and {"finetune", "quick", "dinov2"} & set(options.stages):
        parser.error("the stages finetune, quick and dinov2 train on a real set. Name it with DATA.")
    if options.minutes is None:
        options.minutes = DEFAULT_MINUTES[options.device]
    options.output = (options.output or Path("outputs", time.strftime("gpu-%Y-%m-%d-%H-%M-%S"))).expanduser().absolute()
    return Options(**vars(options))


def _stages(text: str) -> list[str]:
    by_number = {str(number): name for number, name in enumerate(STAGE_NAMES, 1)}
    chosen = {by_number.get(word, word) for word in text.replace(",", " ").split()}
    if not chosen or not chosen <= set(STAGE_NAMES):
        raise argparse.ArgumentTypeError(f"'{text}' is not a list of 1 to 8, or of {', '.join(STAGE_NAMES)}")
    return [name for name in STAGE_NAMES if name in chosen]


def _existing(text: str) -> Path:
    path = Path(text).expanduser().absolute()
    if not path.exists():
        raise argparse.ArgumentTypeError(f"{path} does not exist")
    return path
