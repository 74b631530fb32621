"""Whether a device can run our kernels, and launching them on it."""

import functools
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from detector.ops.backend import cpu, cuda
from detector.ops.backend.sources import BuildError, pack_arguments

launches: Counter[str] = Counter()  # by kernel. From it the doctor learns which kernels its checks ran


@functools.cache
def missing_reason(op: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernels in kernels/OP.* cannot run on this device, or None if they can."""
    try:
        if device.type == "cpu":
            cpu.library(op, dtype)
        elif device.type == "cuda" and not torch.version.hip:
            cuda.require_support(device)
        elif device.type != "meta":
            return "there are kernels for the CPU and for NVIDIA GPUs only"
    except BuildError as error:
        return str(error)
    return None


def launch(op: str, kernel: str, like: Tensor, fields: dict[str, Any], threads: int = 0, pack: int = 1) -> None:
    """Run `{op}_{kernel}` in the dtype and on the device of `like`. `threads` and `pack` are CUDA's."""
    name, arguments = f"{op}_{kernel}", pack_arguments(op, fields)
    launches[name] += 1
    if like.is_cuda:
        cuda.launch(op, name, like.dtype, arguments, like.device, threads, pack)
    else:
        cpu.launch(op, name, like.dtype, arguments)


def launch_teams(op: str, kernel: str, features: Sequence[Tensor], fields: dict, items: int, channels: int) -> None:
    """Launch a kernel in which each item reads runs of `channels` from `features`: 16 bytes at a time if it can."""
    pack = 16 // features[0].element_size()
    aligned = channels % pack == 0 and all(tensor.data_ptr() % 16 == 0 for tensor in features)
    launch(op, kernel, features[0], fields, items * cuda.TEAM, pack if aligned else 1)


def alert_atomics(op: str, like: Tensor) -> None:
    """Raise or warn, as PyTorch's own ops do, if a backward that sums with atomics is asked for determinism."""
    if like.is_cuda and torch.are_deterministic_algorithms_enabled():
        message = (
            f"The backward of {op} does not have a deterministic implementation on CUDA, where it sums with atomics, "
            "but torch.use_deterministic_algorithms(True) is set. Pass warn_only=True there to run it anyway."
        )
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=1)
