"""`detector export`."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

from detector.config.inference import ExportConfig
from detector.config.layers import Resolved
from detector.config.model import ModelConfig
from detector.datasets.annotations import Annotations, Wanted
from detector.deploy import int8
from detector.deploy.comparison import Mismatch, compare_graph, compare_program, compare_weights
from detector.deploy.program import run_in_a_fresh_process, to_pt2
from detector.deploy.runner_file import run_shipped, runner_source
from detector.deploy.stored_weights import stored_weights
from detector.errors import UserError
from detector.inference.run_data import with_run_data
from detector.inference.scored_split import read_val
from detector.model.faster_rcnn import FasterRCNN
from detector.model.heads.roi_heads import RoIHeads
from detector.model.proposals.dense_stage import DenseStage
from detector.model.proposals.rpn import RegionProposalNetwork
from detector.runtime.files import atomic_write, write_text
from detector.runtime.log import log
from detector.runtime.outputs import Outputs
from detector.weights.checkpoint import Checkpoint, load_weights, read_file
from detector.weights.opening import open_detector

_ONNX_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
_TRACING = "Tracing the model, which can take a minute."
_RUNNER = "run_model.py"
_TENSORRT_TOP_K = 3840
_MAX_ONNX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes


def export_checkpoint(resolved: Resolved[ExportConfig], custom_model: nn.Module | None = None) -> Path:
    """Export the config's checkpoint, or else the caller's own model."""
    source = resolved.config.checkpoint if custom_model is None else custom_model
    model, precision = open_detector(source, resolved.given_model_keys())
    return export(resolved.config, model, precision, partial(_int8_split, resolved, model))


def export(
    config: ExportConfig, model: FasterRCNN, precision: str, read_split: Callable[[], Annotations] | None = None
) -> Path:
    """Claim the output folder, and export into it. `precision` is that of the model's training."""
    names = [f"model.{config.format}", *[_RUNNER] * (config.format == "onnx")]
    with Outputs(config.output, f"export {config.format}", names, [config.checkpoint]) as outputs:
        val = read_split() if read_split and config.dtype == "int8" else None
        return _write(config, model, precision, val, outputs)


def _int8_split(resolved: Resolved[ExportConfig], model: FasterRCNN) -> Annotations:
    _require_onnx_packages()
    resolved, seed = with_run_data(resolved)
    data = resolved.config.data
    if not data.val and not data.train:
        raise UserError("dtype=int8 needs images to calibrate and score on. Set data.val=FILE_OR_FOLDER.")
    return read_val(data, seed, model.classes, model.config, Wanted.by(model.config))


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _write(config: ExportConfig, model: FasterRCNN, precision: str, val: Annotations | None, outputs: Outputs) -> Path:
    """Write the model, check the file against it and return its path.

    With `val`, an ONNX file is quantised to int8 on those images.
    """
    has_our_stages = isinstance(model.rpn, RegionProposalNetwork | DenseStage) and isinstance(model.roi_heads, RoIHeads)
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

    path = outputs.folder / f"model.{config.format}"
    try:
        with outputs.writing(path.name), atomic_write(path) as file:
            file.write_bytes(content)
            result = _compare(model, checkpoint, file, dtype)
            if val is not None:
                _quantize(file, val, model.config, config.batch)
            if config.format == "onnx":
                run_shipped(file)
    except Mismatch as error:
        source = config.checkpoint or "the model"
        advice = "Set dtype=fp32." if dtype == torch.float16 else "If the model itself works, please report this."
        raise UserError(f"The export does not match {source}: {error}.\n{path} was not written. {advice}") from error
    log.info(f"Wrote {path} ({config.dtype}, {path.stat().st_size / 1e6:.1f} MB).")
    when = "" if val is None else ", before quantising"
    log.info(f"Compared with the checkpoint on two synthetic images{when}: {result}.")
    log.info(f"It needs {runtime}.")
    if config.format == "onnx":
        _write_runner(outputs, model.config)
        if config.batch:
            _warn_of_tensorrts_limit(model.config)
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


def _warn_of_tensorrts_limit(config: ModelConfig) -> None:
    """Each of these caps is the K of a TopK. Autofit raises them for crowded images."""
    shares = {
        "test_candidates": 1,
        "test_proposals": 1 + config.test_flip,
        "max_detections": 1 + 2 * config.agnostic_nms,
    }
    limits = {cap: _TENSORRT_TOP_K // share for cap, share in shares.items()}
    if keys := [f"model.{cap}={limit}" for cap, limit in limits.items() if getattr(config, cap) > limit]:
        log.warning(
            f"Warning: TensorRT will refuse this file, since its TopK takes at most {_TENSORRT_TOP_K:,} values. "
            f"For TensorRT, export with {' '.join(keys)}, and detect crowded images in tiles."
        )


def _write_runner(outputs: Outputs, config: ModelConfig) -> None:
    with outputs.writing(_RUNNER) as path:
        write_text(path, runner_source())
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
