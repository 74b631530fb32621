"""`detector export`."""

import copy
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

from detector.config.export import ExportConfig
from detector.config.layers import Resolved
from detector.config.model import ModelConfig
from detector.datasets.annotations import Annotations
from detector.deploy import int8
from detector.deploy.comparison import Mismatch, compare_graph, compare_program, compare_weights
from detector.deploy.program import run_in_a_fresh_process, to_pt2
from detector.deploy.runner_file import runner_source
from detector.deploy.stored_weights import stored_weights
from detector.errors import UserError
from detector.inference.evaluate import read_val
from detector.inference.run_data import with_run_data
from detector.model.faster_rcnn import FasterRCNN
from detector.model.proposals.dense_stage import DenseStage
from detector.model.proposals.rpn import RegionProposalNetwork
from detector.runtime.files import atomic_write
from detector.runtime.log import log
from detector.runtime.paths import output_folder
from detector.weights.checkpoint import Checkpoint, load_weights, read_file
from detector.weights.opening import open_detector

_ONNX_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
_TRACING = "Tracing the model, which can take a minute."
_MAX_ONNX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes


def export_checkpoint(resolved: Resolved[ExportConfig], custom_model: nn.Module | None = None) -> Path:
    """Export the config's checkpoint, or else the caller's own model."""
    source = resolved.config.checkpoint if custom_model is None else custom_model
    model, precision = open_detector(source, resolved.given_model_keys())
    if resolved.config.dtype != "int8":
        return export(resolved.config, model, precision)
    _require_onnx_packages()
    resolved, seed = with_run_data(resolved)
    data = resolved.config.data
    if not data.val and not data.train:
        raise UserError("dtype=int8 needs images to calibrate and score on. Set data.val=FILE_OR_FOLDER.")
    val = read_val(data, seed, model.classes, model.config, model.config.masks)
    return export(resolved.config, model, precision, val)


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def export(config: ExportConfig, model: FasterRCNN, precision: str, val: Annotations | None = None) -> Path:
    """Write the model, check the file against it and return its path.

    `precision` is that of the model's training. With `val`, an ONNX file is quantised to int8 on those images.
    """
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
            if val is not None:
                _quantize(file, val, model.config, config.batch)
    except Mismatch as error:
        source = config.checkpoint or "the model"
        advice = "Set dtype=fp32." if dtype == torch.float16 else "If the model itself works, please report this."
        raise UserError(f"The export does not match {source}: {error}.\n{path} was not written. {advice}") from error
    log.info(f"Wrote {path} ({config.dtype}, {path.stat().st_size / 1e6:.1f} MB).")
    when = "" if val is None else ", before quantising"
    log.info(f"Compared with the checkpoint on two synthetic images{when}: {result}.")
    log.info(f"It needs {runtime}.")
    if config.format == "onnx":
        _write_runner(path.with_name("run_model.py"), model.config)
    elif config.format == "pt2" and model.config.tile:
        log.info(f"Give it one tile of {model.config.tile} pixels at a time, and merge as docs/tiles.md describes.")
    return path


def _require_onnx_packages() -> None:
    if missing := [package for package in _ONNX_PACKAGES if not find_spec(package)]:
        raise UserError(f"format=onnx needs {' and '.join(missing)}.\nRun: pip install {' '.join(_ONNX_PACKAGES)}")


def _onnx_file(model: FasterRCNN, checkpoint: Checkpoint, dtype: torch.dtype, batch: bool) -> tuple[bytes, str]:
    """The file's content, and the runtime that it needs."""
    _require_onnx_packages()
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


def _quantize(file: Path, val: Annotations, config: ModelConfig, batch: bool) -> None:
    """Replace an fp32 ONNX file by its int8 form, and report how the two do on `val`."""
    from detector.deploy.quantization import to_int8

    before = int8.try_file(file, val, "fp32")
    file.write_bytes(to_int8(file.read_bytes(), int8.calibration_inputs(val, config, batch)))
    int8.report(before, int8.try_file(file, val, "int8"), val)


def _write_runner(path: Path, config: ModelConfig) -> None:
    with atomic_write(path) as file:
        file.write_text(runner_source(), encoding="utf-8")
    log.info(f"To run it without PyTorch: python {path} photo.jpg")
    if config.tile:
        log.info(f"{path.name} cuts the model's tiles of {config.tile} pixels. The graph alone does not.")


def _compare(model: FasterRCNN, checkpoint: Checkpoint, path: Path, dtype: torch.dtype) -> str:
    if path.suffix == ".onnx":
        from detector.deploy.session import Session

        return compare_graph(model, Session(path).run, dtype)
    if path.suffix == ".pt2":
        return compare_program(model, partial(run_in_a_fresh_process, path))
    stored, reloaded = read_file(path), copy.deepcopy(model)
    if not isinstance(stored, Checkpoint) or stored.header() != checkpoint.header():
        raise Mismatch("its config or classes differ")
    load_weights(reloaded, stored.weights, path)
    return compare_weights(model, reloaded, dtype)
