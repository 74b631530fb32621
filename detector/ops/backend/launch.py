"""Whether a device can run our kernels, and launching them on it."""

import functools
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
    """Launch a kernel in which each item has a team of threads, which reads runs of `channels` from `features`."""
    launch(op, kernel, features[0], fields, items * cuda.TEAM, widest_pack(features, channels))


def widest_pack(features: Sequence[Tensor], *channels: int) -> int:
    """How many channels a CUDA thread takes at once: 16 bytes of the first tensor, if counts and addresses allow."""
    pack = 16 // features[0].element_size()
    aligned = all(count % pack == 0 for count in channels) and all(one.data_ptr() % 16 == 0 for one in features)
    return pack if aligned else 1
