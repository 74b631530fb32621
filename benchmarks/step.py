"""A training step of R50-FPN, ours beside torchvision's, with the same weights in one process.

python -m benchmarks.step                  # on the CPU at 600x800, or on a GPU at 800x1333
python -m benchmarks.step --only dcn       # one of: plain, dcn, half, memory, default, crowd
"""

import argparse
import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torchvision
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import detector
from benchmarks.counting import count_ops, saved_bytes
from benchmarks.measure import hardware, median_seconds, peak_bytes
from detector.batch import Batch, pad_batch, round_up
from detector.config.training import RunConfig, TrainConfig
from detector.model import faster_rcnn
from detector.runtime.devices import autocast, select_device
from detector.training.step import Stepper
from detector.weights import download

# The weights stay as they are, so every round does the same work.
_LEARNING_RATE = 0.0
_TRAIN = TrainConfig(optimizer="sgd", weight_decay=1e-4, clip_norm=None, loss_scale=128.0)
_MIB = 2**20


@dataclass
class Data:
    images: list[Tensor]  # uint8, on the host, as a loader gives them
    targets: list[dict[str, Tensor]]
    device: torch.device


@dataclass
class Side:
    model: nn.Module
    step: Callable[[], object]
    losses: Callable[[], dict[str, Tensor]]
    infer: Callable[[], object]


def make_data(count: int, size: tuple[int, int], boxes: int, device: torch.device) -> Data:
    generator, limits = torch.Generator().manual_seed(0), torch.tensor(size[::-1])
    images, targets = [], []
    for _ in range(count):
        patches = torch.rand(1, 3, 30, 40, generator=generator)
        images.append((nn.functional.interpolate(patches, size, mode="bilinear")[0] * 255).byte())
        sides = 16 + 240 * torch.rand(boxes, 2, generator=generator)
        corners = (limits - sides) * torch.rand(boxes, 2, generator=generator)
        labels = torch.randint(1, 91, (boxes,), generator=generator)
        targets.append({"boxes": torch.cat([corners, corners + sides], 1), "labels": labels})
    return Data(images, targets, device)


class TorchvisionDCN(torchvision.ops.DeformConv2d):
    """DCNv2 in place of a plain convolution, on torchvision's op."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv.in_channels, conv.out_channels, 3, conv.stride[0], 1, bias=False)
        self.weight = nn.Parameter(2 * conv.weight.detach())
        self.conv_offset_mask = nn.Conv2d(conv.in_channels, 27, 3, conv.stride[0], 1)
        nn.init.normal_(self.conv_offset_mask.weight, std=0.01)

    def forward(self, input: Tensor) -> Tensor:
        offset, mask = self.conv_offset_mask(input).split(18, 1)
        return super().forward(input, offset, mask.sigmoid())


def make_models(size: tuple[int, int], dcn: bool = False) -> tuple[FasterRCNN, faster_rcnn.FasterRCNN]:
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, trainable_layers=3)
    imagenet = load_file(download.from_hub("timm/resnet50.a1_in1k"))
    backbone.body.load_state_dict({name: tensor for name, tensor in imagenet.items() if not name.startswith("fc.")})
    theirs = FasterRCNN(backbone, 91, min_size=size[0], max_size=size[1])
    ours = detector.from_torchvision(theirs)
    if dcn:
        for block in (*backbone.body.layer2, *backbone.body.layer3, *backbone.body.layer4):
            block.conv2 = TorchvisionDCN(block.conv2)
        weights = ours.state_dict() | backbone.body.state_dict(prefix="backbone.")
        ours = faster_rcnn.FasterRCNN(replace(ours.config, dcn_stages=(3, 4, 5)), ours.classes)
        ours.load_state_dict(weights)
    return theirs, ours


def their_side(model: FasterRCNN, data: Data, precision: str) -> Side:
    model, device = model.to(data.device), data.device
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, _LEARNING_RATE, _TRAIN.momentum, weight_decay=_TRAIN.weight_decay)
    scaler = torch.amp.GradScaler(device.type, _TRAIN.loss_scale, enabled=precision == "fp16")

    def losses() -> dict[str, Tensor]:
        targets = [{name: tensor.to(device) for name, tensor in target.items()} for target in data.targets]
        with autocast(device, precision):
            return model.train()([image.to(device) / 255 for image in data.images], targets)

    def step() -> None:
        scaler.scale(sum(losses().values())).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return Side(model, step, losses, lambda: _infer(model, data, precision))


def _padded(data: Data) -> Batch:
    boxes, labels = ([target[name] for target in data.targets] for name in ("boxes", "labels"))
    batch = pad_batch(data.images, boxes, labels, *map(round_up, data.images[0].shape[1:]))
    return Batch(*(tensor.pin_memory() for tensor in batch)) if data.device.type == "cuda" else batch


def our_side(model: faster_rcnn.FasterRCNN, data: Data, precision: str) -> Side:
    stepper = Stepper(copy.deepcopy(model), RunConfig(precision=precision, train=_TRAIN), data.device)
    batch = _padded(data)

    def losses() -> dict[str, Tensor]:
        with autocast(data.device, precision):
            return stepper.model.losses(batch.to(data.device))

    def step() -> None:
        stepper.step([batch], _LEARNING_RATE)

    return Side(stepper.model, step, losses, lambda: _infer(stepper.model, data, precision))


@torch.no_grad()
def _infer(model: nn.Module, data: Data, precision: str) -> object:
    with autocast(data.device, precision):
        found = model.eval()([image.to(data.device) / 255 for image in data.images])
    model.train()
    return found


@torch.no_grad()
def require_same_losses(*sides: Side) -> None:
    """The samples differ, so this catches only a side that does other work. The tests compare exactly."""
    first, *others = (float(sum(side.losses().values())) for side in sides)
    if not all(abs(other - first) < 0.1 * first for other in others):
        raise SystemExit(f"The losses differ: {first} and {others}")


def row(name: str, theirs: float, ours: float, unit: str = "", digits: int = 0) -> None:
    ratio = f"{theirs / ours:.2f}x" if unit == "s" else f"{ours / theirs:.2f}"
    print(f"| {name} | {theirs:,.{digits}f} {unit} | {ours:,.{digits}f} {unit} | {ratio} |", flush=True)


def compare_time(name: str, data: Data, precision: str, rounds: int, dcn: bool) -> None:
    their_model, our_model = make_models(data.images[0].shape[1:], dcn)
    sides = their_side(their_model, data, precision), our_side(our_model, data, precision)
    require_same_losses(*sides)
    row(f"{name}step, {precision}", *median_seconds([side.step for side in sides], data.device, rounds), "s", 3)
    row(f"{name}inference, {precision}", *median_seconds([side.infer for side in sides], data.device, rounds), "s", 3)


def compare_precisions(data: Data, rounds: int) -> None:
    model = make_models(data.images[0].shape[1:])[1]
    sides = {precision: our_side(model, data, precision) for precision in ("fp32", "fp16", "bf16")}
    require_same_losses(*sides.values())
    seconds = dict(zip(sides, median_seconds([side.step for side in sides.values()], data.device, rounds)))
    peaks = {precision: peak_bytes(side.step, data.device) / _MIB for precision, side in sides.items()}
    for name, values, unit in (("step", seconds, "s"), ("peak memory of a step", peaks, "MiB")):
        for precision, value in values.items():
            print(f"| our {name}, {precision} | | {value:.4g} {unit} | {value / values['fp32']:.2f} of fp32 |")


def compare_memory(data: Data, precision: str) -> None:
    their_model, our_model = make_models(data.images[0].shape[1:])
    sides = their_side(their_model, data, precision), our_side(our_model, data, precision)
    for side in sides:
        side.step()  # the optimiser's state is not the step's
    counts = [count_ops(side.step) for side in sides]
    row("host reads per step", *(count.host_reads.total() for count in counts))
    row("dispatched ops per step, without views", *(count.ops for count in counts))
    row(f"peak memory of a step, {precision}", *(peak_bytes(side.step, data.device) / _MIB for side in sides), "MiB")
    for kind in ("fp32", "fp16"):
        sides = their_side(their_model, data, kind), our_side(our_model, data, kind)
        saved = [saved_bytes(side.losses, side.model.state_dict().values()) / _MIB for side in sides]
        row(f"saved for backward, {kind}", *saved, "MiB")


def measure_default_run(device: torch.device) -> None:
    """All tensors of `detector train` with no key set, at its largest batch: wide and tall images together."""
    config = RunConfig()
    model = detector.build("r50_fpn_dcn", [str(label) for label in range(90)], "imagenet")
    data = make_data(config.train.batch_size, (config.model.max_size,) * 2, 100, device)
    stepper, batch = Stepper(model, config, device), _padded(data)
    stepper.step([batch], _LEARNING_RATE)
    optimizer_state = [tensor for state in stepper.optimizer.state.values() for tensor in state.values()]
    held = sum(tensor.nbytes for tensor in (*model.state_dict().values(), *optimizer_state))
    peak = held + peak_bytes(lambda: stepper.step([batch], _LEARNING_RATE), device)
    print(f"| all tensors of the default run, at most | | {peak / _MIB:,.0f} MiB | |", flush=True)


def compare_crowds(device: torch.device, precision: str) -> None:
    """torchvision needs about 20 GB for this."""
    size, growth = (800, 1333), []
    for make_side, model in zip((their_side, our_side), make_models(size)):
        few, many = (make_side(model, make_data(1, size, n, device), precision).losses for n in (10, 2000))
        try:
            base = peak_bytes(few, device)
            growth.append((peak_bytes(many, device) - base) / _MIB)
        except torch.OutOfMemoryError:
            growth.append(math.inf)
    row("2,000 boxes instead of 10: more peak memory", *growth, "MiB", 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=["plain", "dcn", "half", "memory", "default", "crowd"])
    options = parser.parse_args()
    device = select_device(options.device)
    size, precision = ((800, 1333), "fp16") if device.type == "cuda" else ((600, 800), "fp32")
    data = make_data(2, size, 10, device)
    parts = {
        "plain": lambda: compare_time("", data, precision, options.rounds, dcn=False),
        "dcn": lambda: compare_time("DCNv2 ", data, precision, options.rounds, dcn=True),
        "half": lambda: compare_precisions(data, options.rounds),
        "memory": lambda: compare_memory(data, precision),
        "default": lambda: measure_default_run(device),
        "crowd": lambda: compare_crowds(device, precision),
    }
    print(f"{hardware(device)}; torch {torch.__version__}; R50-FPN on two {size[0]}x{size[1]} images\n")
    print(f"| | torchvision {torchvision.__version__} | detector | ratio |\n| --- | --- | --- | --- |")
    for name in options.only or parts:
        parts[name]()


if __name__ == "__main__":
    main()
