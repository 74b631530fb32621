"""`detector export`."""

import importlib
from dataclasses import replace
from pathlib import Path

import torch

from detector.config.export import ExportConfig
from detector.deploy.comparison import Mismatch, compare_graph, compare_weights
from detector.deploy.weights import stored_weights
from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.runtime.files import atomic_write
from detector.runtime.paths import output_folder
from detector.weights.checkpoint import Checkpoint
from detector.weights.opening import open_detector

_MAX_ONNX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes


def export(config: ExportConfig, model: FasterRCNN, precision: str) -> Path:
    if config.format == "onnx":
        _require_onnx()
    source = Path(config.checkpoint or "the model").expanduser()
    dtype = torch.float16 if config.dtype == "fp16" else torch.float32
    content = _serialize(model, precision, config.format, dtype)

    path = output_folder(config.output) / f"model.{config.format}"
    if config.checkpoint and path.exists() and path.samefile(source):
        raise UserError(f"The export would overwrite its own checkpoint, {source}. Set output= to another folder.")
    try:
        with atomic_write(path) as partial:
            partial.write_bytes(content)
            result = _compare(model, partial, dtype)
    except Mismatch as error:
        advice = "Set dtype=fp32." if dtype == torch.float16 else "If the checkpoint itself works, please report this."
        raise UserError(f"The export does not match {source}: {error}.\n{path} was not written. {advice}") from error
    print(f"Wrote {path} ({config.dtype}, {len(content) / 1e6:.1f} MB).")
    print(f"Compared with the checkpoint on two synthetic images: {result}.")
    print(f"It needs {_runtime(model, config.format)}.")
    return path


def _require_onnx() -> None:
    for package in ("onnx", "onnxruntime"):
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise UserError(
                f"format=onnx needs the package {package} ({error}).\nInstall both: pip install onnx onnxruntime"
            ) from error


def _serialize(model: FasterRCNN, precision: str, format: str, dtype: torch.dtype) -> bytes:
    checkpoint = Checkpoint.of(model, precision)
    if format == "safetensors":
        return replace(checkpoint, weights=stored_weights(model, dtype)).to_bytes(".safetensors")
    from detector.deploy.graph import to_onnx

    if sum(tensor.numel() for tensor in checkpoint.weights.values()) * dtype.itemsize > _MAX_ONNX_BYTES:
        raise UserError("The weights pass the 2 GiB that an ONNX file can hold. Set format=safetensors.")
    return to_onnx(model, dtype, checkpoint.header()).SerializeToString()


def _compare(model: FasterRCNN, path: Path, dtype: torch.dtype) -> str:
    if path.suffix == ".safetensors":
        return compare_weights(model, open_detector(path, {})[0], dtype)
    from detector.deploy.runtime import Session

    return compare_graph(model, Session(path).run, dtype)


def _runtime(model: FasterRCNN, format: str) -> str:
    if format == "safetensors":
        return "this package: detector.load, or checkpoint= in any command"
    if model.config.dcn_stages:
        return "a runtime with opset 19 and its DeformConv operator, such as ONNX Runtime 1.25 or later"
    return "a runtime with opset 19, such as ONNX Runtime 1.20 or later"
