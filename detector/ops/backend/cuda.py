"""Compiling the CUDA kernels with NVRTC, and launching them through the driver."""

import ctypes
import functools
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from detector.ops.backend.sources import DTYPES, KERNELS, BuildError

BLOCK = 256  # threads per block, in every kernel
TEAM = 8  # threads that share one item; see device.h
_MAX_BLOCKS = 2**31 - 1
_BUFFER_POINTER, _BUFFER_SIZE = 1, 2  # CU_LAUNCH_PARAM_* in cuda.h
_lock = threading.Lock()


def launch(
    op: str, kernel: str, dtype: torch.dtype, arguments: bytes, device: torch.device, threads: int, pack: int
) -> None:
    """Queue at least `threads` threads on PyTorch's current stream, and return without waiting."""
    blocks = math.ceil(threads / BLOCK)
    if blocks == 0:
        return
    if blocks > _MAX_BLOCKS:
        raise ValueError(f"{op}: the input is too large for one launch ({threads} threads). Split it.")
    stream = torch.cuda.current_stream(device)
    ordinal = stream.device.index
    struct = ctypes.create_string_buffer(arguments, len(arguments))
    size = ctypes.c_size_t(len(arguments))
    # Unlike a list of parameters, this form tells the driver how long the struct is.
    extra = (ctypes.c_void_p * 5)(_BUFFER_POINTER, ctypes.addressof(struct), _BUFFER_SIZE, ctypes.addressof(size), None)
    with _context(ordinal):
        with _lock:
            function = _function(op, kernel, dtype, pack, ordinal)
        _call("cuLaunchKernel", function, blocks, 1, 1, BLOCK, 1, 1, 0, stream.cuda_stream, 0, ctypes.addressof(extra))


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    try:
        major, minor = _call("nvrtcVersion")
    except Exception as error:  # cuda-bindings has its own error for a library that it cannot find
        major = (torch.version.cuda or "13").partition(".")[0]
        nvrtc = "nvidia-cuda-nvrtc-cu12" if major == "12" else f"nvidia-cuda-nvrtc=={major}.*"
        raise BuildError(f'NVRTC is missing ({error}); pip install "cuda-bindings=={major}.*" "{nvrtc}"') from error
    return major, minor


def require_support(device: torch.device) -> None:
    """Raise BuildError unless NVRTC is there and can compile the kernels for this card."""
    nvrtc_version()
    # Before 7.0 there is no `__grid_constant__`, and a warp's teams cannot synchronise on their own.
    oldest = max(70, min(_call("nvrtcGetSupportedArchs")))
    if torch.cuda.is_available() and _capability(device) < oldest:  # fake tensors have no card to ask
        raise BuildError(f"the CUDA kernels need compute capability {oldest / 10} or higher with this NVRTC")


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver runs."""
    return divmod(_call("cuDriverGetVersion") // 10, 100)


def defines(dtype: torch.dtype, pack: int) -> list[str]:
    return [f"-DSTORAGE={DTYPES[dtype]}", f"-DPACK={pack}", f"-DBLOCK={BLOCK}", f"-DTEAM={TEAM}"]


def compile_kernels(
    op: str, dtype: torch.dtype, pack: int, target: str, extra_options: Sequence[str] = ()
) -> tuple[bytes, str]:
    """Machine code for a target like `sm_90`, or PTX for one like `compute_90`, and the compiler's log."""
    # Headers go in as text, so that the install path may hold any character.
    headers = sorted(KERNELS.glob("*.h"))
    texts, names = [path.read_bytes() for path in headers], [path.name.encode() for path in headers]
    source = KERNELS / f"{op}.cu"
    program = _call("nvrtcCreateProgram", source.read_bytes(), source.name.encode(), len(headers), texts, names)
    options = [f"-arch={target}", "-std=c++17", "--fmad=false", "-default-device", *defines(dtype, pack)]
    options += extra_options

    def fetch(what: str) -> bytes:
        buffer = bytearray(_call(f"nvrtcGet{what}Size", program))
        _call(f"nvrtcGet{what}", program, buffer)
        return bytes(buffer)

    try:
        _call("nvrtcCompileProgram", program, len(options), [option.encode() for option in options])
        return fetch("CUBIN" if target.startswith("sm_") else "PTX"), fetch("ProgramLog").decode(errors="replace")
    except RuntimeError as error:
        log = fetch("ProgramLog").decode(errors="replace")
        raise BuildError(f"NVRTC cannot compile {source.name} for {target}:\n{log}") from error
    finally:
        _call("nvrtcDestroyProgram", program)


@functools.cache
def _function(op: str, kernel: str, dtype: torch.dtype, pack: int, ordinal: int) -> Any:
    return _call("cuModuleGetFunction", _module(op, dtype, pack, ordinal), kernel.encode())


@functools.cache
def _module(op: str, dtype: torch.dtype, pack: int, ordinal: int) -> Any:
    image, _ = compile_kernels(op, dtype, pack, _target(ordinal))
    return _call("cuModuleLoadData", image)


def _target(ordinal: int) -> str:
    wanted, known = _capability(ordinal), _call("nvrtcGetSupportedArchs")
    if wanted in known:
        return f"sm_{wanted}"
    older = max(capability for capability in known if capability < wanted)
    return f"compute_{older}"  # a card newer than NVRTC: the driver finishes the PTX


def _capability(device: torch.device | int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@contextmanager
def _context(ordinal: int) -> Iterator[None]:
    """Backward runs on a thread of its own, where another context, or none, may be current."""
    _call("cuCtxPushCurrent", _primary_context(ordinal))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


@functools.cache
def _primary_context(ordinal: int) -> Any:
    """The context that PyTorch uses too."""
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", ordinal))


def _call(name: str, *arguments: Any) -> Any:
    """Call the driver or NVRTC, check the return code and hand back the results."""
    from cuda.bindings import driver, nvrtc

    status, *results = getattr(nvrtc if name.startswith("nvrtc") else driver, name)(*arguments)
    if int(status) != 0:
        kind = torch.OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
        raise kind(f"{name} failed: {status.name}")
    return results[0] if len(results) == 1 else results
