"""Opening an ONNX export in ONNX Runtime, on the CPU or a GPU."""

import json
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from .migration import migrated_file
from .user_error import UserError

INNER = "inner."  # starts the name of a value that a graph keeps for us, without it being an output

_HEADER_KEYS = ("format_version", "model", "classes", "category_ids", "precision", "best_threshold", "training_scale")
# Serialised ModelProtos that hold only a graph's input `resized_size`, int64 [2], and its output `inner.depths`.
# Protobuf merges messages that follow each other, so behind a file they lay those values open without the onnx package.
_RESIZED_SIZE_INPUT = b":\x1cZ\x1a\n\x0cresized_size\x12\n\n\x08\x08\x07\x12\x04\n\x02\x08\x02"
_DEPTHS_OUTPUT = b":\x10b\x0e\n\x0cinner.depths"
_DEPTHS_AS_A_NODES_OUTPUT = b"\x12\x0cinner.depths"
_CPU, _CUDA, _TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"


def open_export(path: Path, threads: int, provider: str | None, gpu: int) -> tuple[Any, dict[str, Any]]:
    """Return the session, and the header in the file's metadata. Without a `provider`, CUDA's is tried first."""
    try:
        import onnxruntime
    except ImportError as error:
        raise UserError(f"{path} needs ONNX Runtime.\nRun: pip install onnxruntime") from error
    available = onnxruntime.get_available_providers()
    if provider is None and _CUDA in available:
        try:
            return open_export(path, threads, _CUDA, gpu)
        except UserError as error:  # the package for GPUs, on a machine without one or without CUDA's libraries
            opened = open_export(path, threads, _CPU, gpu)
            warnings.warn(f"Running on the CPU. {error}", stacklevel=3)
            return opened
    provider = _full_name(provider or _CPU, available)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # errors only: it warns of a constant that is also an input
    try:
        if provider in (_CUDA, _TENSORRT) and hasattr(onnxruntime, "preload_dlls"):
            with redirect_stdout(sys.stderr):
                onnxruntime.preload_dlls()  # CUDA's libraries, if pip installed them
        content = path.read_bytes()
        content += _RESIZED_SIZE_INPUT + (_DEPTHS_OUTPUT if _DEPTHS_AS_A_NODES_OUTPUT in content else b"")
        session = onnxruntime.InferenceSession(content, options, _providers(provider, gpu), enable_fallback=False)
        metadata = session.get_modelmeta().custom_metadata_map
        has_header = "format_version" in metadata
        header = {key: json.loads(metadata[key]) for key in _HEADER_KEYS if key in metadata} if has_header else {}
    except Exception as error:  # the runtime's own errors share no base class
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0][:300]
        raise UserError(f"ONNX Runtime {onnxruntime.__version__} cannot open {path}: {reason}") from error
    if provider not in session.get_providers():
        raise UserError(f"ONNX Runtime cannot start {provider}. Check the driver and that provider's libraries.")
    if not header:
        raise UserError(f"{path} has no classes and config in its metadata, so `detector export` did not write it.")
    header = migrated_file(header, path)
    if not isinstance(header.get("model"), dict) or "score_threshold" not in header["model"]:
        raise UserError(f"{path} is not a valid checkpoint: its metadata holds no config of a model.")
    return session, header


def _full_name(provider: str, available: list[str]) -> str:
    names = {name.lower().removesuffix("executionprovider"): name for name in available}
    wanted = provider.lower().removesuffix("executionprovider")
    if wanted not in names:
        advice = " For a GPU, replace onnxruntime: pip install onnxruntime-gpu" * (wanted in ("cuda", "tensorrt"))
        raise UserError(f"This ONNX Runtime has no provider {provider}, only {', '.join(names)}.{advice}")
    return names[wanted]


def _providers(first: str, gpu: int) -> list[tuple[str, dict[str, str]]]:
    """Each runs the nodes that those before it cannot. TF32 is off, so that a GPU finds what a CPU does."""
    cuda = _CUDA, {"device_id": str(gpu), "use_tf32": "0"}
    on_gpu = {_CUDA: [cuda], _TENSORRT: [(_TENSORRT, {"device_id": str(gpu)}), cuda], _CPU: []}
    return [*on_gpu.get(first, [(first, {})]), (_CPU, {})]
