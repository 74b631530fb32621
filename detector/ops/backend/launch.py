"""Choosing between the CUDA kernel, the CPU kernel and the reference, and launching."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from detector.ops.backend import cpu as _cpu
from detector.ops.backend import cuda as _cuda
from detector.ops.backend.sources import BuildError, pack_arguments

_warned_devices: set[str] = set()


def uses_cuda(tensor: Tensor) -> bool:
    return tensor.is_cuda


@torch.compiler.assume_constant_result
def has_kernel(op: str, device_type: str, dtype: torch.dtype) -> bool:
    """False, after one warning per kind of device, where the op has to run as plain PyTorch."""
    reason = missing_reason(op, device_type, dtype)
    if reason and device_type not in _warned_devices:
        _warned_devices.add(device_type)
        warnings.warn(f"detector's ops run as plain PyTorch on {device_type}, which is slower: {reason}.", stacklevel=1)
    return reason is None


@functools.cache
def missing_reason(op: str, device_type: str, dtype: torch.dtype) -> str | None:
    try:
        if device_type == "cpu":
            _cpu.library(op, dtype)
        elif device_type == "cuda" and not torch.version.hip:
            _cuda.nvrtc_version()
            if _cuda.only_old_cards():
                return "the CUDA kernels need compute capability 7.0 or higher"
        elif device_type != "meta":
            return "there are kernels for the CPU and for NVIDIA GPUs only"
    except BuildError as error:
        return str(error)
    return None


def launch(op: str, kernel: str, like: Tensor, fields: dict[str, Any], threads: int = 0, pack: int = 1) -> None:
    """Run `{op}_{kernel}` in the dtype and on the device of `like`. `threads` and `pack` are CUDA's."""
    arguments = pack_arguments(op, fields)
    if uses_cuda(like):
        _cuda.launch(op, f"{op}_{kernel}", like.dtype, arguments, like.device, threads, pack)
    else:
        _cpu.launch(op, f"{op}_{kernel}", like.dtype, arguments)


def launch_teams(
    op: str, kernel: str, features: Sequence[Tensor], fields: dict[str, Any], items: int, channels: int
) -> None:
    """Launch a kernel in which each item reads runs of `channels` from `features`: 16 bytes at a time if it can."""
    pack = 16 // features[0].element_size()
    aligned = channels % pack == 0 and all(tensor.data_ptr() % 16 == 0 for tensor in features)
    launch(op, kernel, features[0], fields, items * _cuda.TEAM, pack if aligned else 1)


def alert_atomics(op: str, like: Tensor) -> None:
    """Behave as PyTorch's own ops do when asked for a determinism that they lack."""
    if uses_cuda(like) and torch.are_deterministic_algorithms_enabled():
        message = (
            f"The backward of {op} does not have a deterministic implementation on CUDA, where it sums with atomics, "
            "but torch.use_deterministic_algorithms(True) is set. Pass warn_only=True there to run it anyway."
        )
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=1)
