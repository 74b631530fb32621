"""The detector as a `torch.export` program: the start of every traced export, and itself the pt2 file."""

import copy
import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from detector.batch import Batch, round_up
from detector.datasets.parsing import paused_collector
from detector.deploy.comparison import OUTPUTS, Mismatch, Values
from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.portable.pixels import resized_size
from detector.runtime.torch_private import lazy_graph_modules

OPEN = torch.export.Dim.DYNAMIC
_IN_A_FRESH_PROCESS = """
import sys, torch, detector.ops
module, results = torch.export.load(sys.argv[1]).module(), []
for images, threshold in torch.load(sys.argv[2]):
    if threshold is not None:
        module.score_threshold.fill_(threshold)
    results.append(module(images))
torch.save(results, sys.argv[2])
"""


class _WithoutIdleCasts(TorchFunctionMode):
    """Hides from the tracer each cast to the dtype that a tensor has. They would be a third of the nodes."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is Tensor.to and len(args) == 2 and not kwargs and args[1] is args[0].dtype:
            return args[0]
        return func(*args, **(kwargs or {}))


def padded_outputs(model: FasterRCNN, images: Tensor, sizes: Tensor, original_sizes: Tensor, threshold: Any) -> Values:
    """Each image's detections in its own pixels, then zeros up to the cap. `sizes` are [B, 2], as in a Batch."""
    model = copy.copy(model)  # a threshold that is a tensor can still be changed after tracing
    model.config = replace(model.config, score_threshold=threshold)
    with _WithoutIdleCasts():
        found = model.detect(Batch(images, sizes, torch.empty(1, 0, 4), torch.empty(1, 0)))
        found = model.to_original(found, sizes, original_sizes)
    valid, room = found.valid, model.config.max_detections - found.scores.shape[1]

    def padded(column: Tensor) -> Tensor:
        trailing = column.dim() - 2
        zeroed = column.where(valid[(..., *[None] * trailing)], column.new_zeros(()))
        return functional.pad(zeroed, (*[0, 0] * trailing, 0, room))

    outputs = {name: padded(getattr(found, name)) for name in OUTPUTS} | {"counts": found.counts}
    return outputs | {name: padded(column) for name, column in found.columns.items()}


@contextmanager
def tracing_to(format: str) -> Iterator[None]:
    """Set PyTorch up for a quick trace, and turn a failure into advice."""
    # The tracer would write and compile Python for the graph after each of its passes, and never run it.
    with warnings.catch_warnings(), torch.no_grad(), lazy_graph_modules(), paused_collector():
        warnings.simplefilter("ignore")  # the exporter warns about its own workings
        try:
            yield
        except Exception as error:  # a part of the user's own can raise anything
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UserError(f"The model cannot be traced to {format}: {reason}\nSet format=safetensors.") from error


class _FromPixels(nn.Module):
    score_threshold: Tensor

    def __init__(self, model: FasterRCNN) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("score_threshold", torch.tensor(model.config.score_threshold))

    def forward(self, images: Tensor) -> Values:
        config, (count, _, *original_size) = self.model.config, images.shape
        limits = config.min_size, config.max_size
        height, width = resized_size(original_size[0], original_size[1], *limits, torch.sym_min, torch.sym_max)
        pixels = functional.interpolate(images.float(), (height, width), mode="bilinear") / 255
        padded = functional.pad(pixels, (0, round_up(width) - width, 0, round_up(height) - height))
        sizes, original_sizes = (
            torch.stack([torch.full((count,), side) for side in size[::-1]], 1)
            for size in ((height, width), original_size)
        )
        return padded_outputs(self.model, padded, sizes, original_sizes, self.score_threshold)


def to_pt2(model: FasterRCNN, header: dict[str, object]) -> bytes:
    model = copy.deepcopy(model)
    for parameter in model.parameters():  # torch.export.save warns of channels-last weights
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    with tracing_to("pt2"):
        example = torch.empty(2, model.config.bands, 4096, 4160, dtype=torch.uint8)
        program = torch.export.export(_FromPixels(model), (example,), dynamic_shapes=({0: OPEN, 2: OPEN, 3: OPEN},))
    program.example_inputs = None  # with it, the file would refuse the slivers that tracing assumed away
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else []:
            node.meta.pop("stack_trace", None)  # it holds local paths
    torch.export.save(program, file := BytesIO(), extra_files={"detector.json": json.dumps(header)})
    return file.getvalue()


def run_in_a_fresh_process(path: Path, calls: list[tuple[Tensor, float | None]]) -> list[Values]:
    """The pt2 file's outputs for images, each at a threshold or else the file's own."""
    with tempfile.TemporaryDirectory() as folder:
        torch.save(calls, exchange := Path(folder, "exchange.pt"))
        result = subprocess.run(
            [sys.executable, "-c", _IN_A_FRESH_PROCESS, path, exchange], capture_output=True, text=True
        )
        if result.returncode:
            raise Mismatch(f"a fresh process cannot run it ({result.stderr.strip().splitlines()[-1:]})")
        return torch.load(exchange)
