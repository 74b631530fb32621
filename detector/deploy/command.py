"""`detector export`."""

import copy
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from detector.config.export import ExportConfig
from detector.deploy.comparison import Mismatch, compare_graph, compare_program, compare_weights
from detector.deploy.program import run_in_a_fresh_process, to_pt2
from detector.deploy.weights import stored_weights
from detector.errors import UserError
from detector.model.dense_stage import DenseStage
from detector.model.faster_rcnn import FasterRCNN
from detector.model.rpn import RegionProposalNetwork
from detector.runtime.files import atomic_write
from detector.runtime.log import log
from detector.runtime.paths import output_folder
from detector.weights.checkpoint import Checkpoint, load_weights, read_file

_ONNX_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
_TRACING = "Tracing the model, which can take a few minutes."
_MAX_ONNX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def export(config: ExportConfig, model: FasterRCNN, precision: str) -> Path:
    """Write the model, check the file against it and return its path. `precision` is that of the model's training."""
    has_our_stages = isinstance(model.rpn, RegionProposalNetwork | DenseStage) and model.stages
    if config.format != "pt2" and not has_our_stages:
        raise UserError(
            f"format={config.format} is checked stage by stage, which needs this detector's own RPN and RoI heads.\n"
            "Set format=pt2, or call detector.save(model, 'model.safetensors')."
        )
    model = copy.deepcopy(model).to("cpu", torch.float32).eval()
    dtype = torch.float16 if config.dtype == "fp16" else torch.float32
    checkpoint = Checkpoint.of(model, precision)
    if config.format == "onnx":
        content, runtime = _onnx_file(model, checkpoint, dtype, config.batch)
    elif config.format == "pt2":
        stored_weights(checkpoint.weights, dtype)  # which names a weight that is not finite
        log.info(_TRACING)
        content = to_pt2(model, checkpoint.header())
        release = torch.__version__.partition("+")[0]
        runtime = f"PyTorch {release} or later, and `import detector.ops` before torch.export.load"
    else:
        content = replace(checkpoint, weights=stored_weights(checkpoint.weights, dtype)).to_bytes(".safetensors")
        runtime = "this package: detector.load, or checkpoint= in any command"

    path = output_folder(config.output) / f"model.{config.format}"
    if config.checkpoint and path.exists() and path.samefile(Path(config.checkpoint).expanduser()):
        raise UserError(f"The export would overwrite its own checkpoint, {path}. Set output= to another folder.")
    try:
        with atomic_write(path) as file:
            file.write_bytes(content)
            result = _compare(model, checkpoint, file, dtype)
    except Mismatch as error:
        source = config.checkpoint or "the model"
        advice = "Set dtype=fp32." if dtype == torch.float16 else "If the model itself works, please report this."
        raise UserError(f"The export does not match {source}: {error}.\n{path} was not written. {advice}") from error
    log.info(f"Wrote {path} ({config.dtype}, {len(content) / 1e6:.1f} MB).")
    log.info(f"Compared with the checkpoint on two synthetic images: {result}.")
    log.info(f"It needs {runtime}.")
    if config.format != "safetensors" and model.config.tile:
        log.info(f"Give it one tile of {model.config.tile} pixels at a time, and merge as docs/tiles.md describes.")
    return path


def _onnx_file(model: FasterRCNN, checkpoint: Checkpoint, dtype: torch.dtype, batch: bool) -> tuple[bytes, str]:
    """The file's content, and the runtime that it needs."""
    if missing := [package for package in _ONNX_PACKAGES if not find_spec(package)]:
        raise UserError(f"format=onnx needs {' and '.join(missing)}.\nRun: pip install {' '.join(_ONNX_PACKAGES)}")
    from detector.deploy.tracing import to_onnx

    weights = stored_weights(checkpoint.weights, torch.float32)  # which names a weight that is not finite
    if sum(tensor.numel() for tensor in weights.values()) * dtype.itemsize > _MAX_ONNX_BYTES:
        raise UserError("The weights pass the 2 GiB that an ONNX file can hold. Set format=safetensors.")
    log.info(_TRACING)
    result = to_onnx(model, dtype, checkpoint.header(), batch)
    runtime = "a runtime with opset 19, such as ONNX Runtime 1.20 or later"
    if any(node.op_type == "DeformConv" for node in result.graph.node):
        runtime = "a runtime with opset 19 and its DeformConv operator, such as ONNX Runtime 1.25 or later"
    return result.SerializeToString(), runtime


def _compare(model: FasterRCNN, checkpoint: Checkpoint, path: Path, dtype: torch.dtype) -> str:
    if path.suffix == ".onnx":
        from detector.deploy.runtime import Session

        return compare_graph(model, Session(path).run, dtype)
    if path.suffix == ".pt2":
        return compare_program(model, partial(run_in_a_fresh_process, path))
    stored, reloaded = read_file(path), copy.deepcopy(model)
    if not isinstance(stored, Checkpoint) or stored.header() != checkpoint.header():
        raise Mismatch("its config or classes differ")
    load_weights(reloaded, stored.weights, path)
    return compare_weights(model, reloaded, dtype)
