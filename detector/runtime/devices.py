"""Choosing a device and a precision that it really has."""

import os
import re
import sys

import torch

from detector.errors import UserError

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def select_device(name: str) -> torch.device:
    """Under torchrun each rank takes the GPU with its local number."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise UserError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        raise UserError(
            f"device={name}, but PyTorch {torch.__version__} {cause}.\nSet device=cpu, or check nvidia-smi."
        )
    if ":" in name and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise UserError(f"device={name} would put all ranks on one GPU. Choose GPUs with CUDA_VISIBLE_DEVICES.")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UserError(f"device: there is no GPU {index}; this machine shows {torch.cuda.device_count()}.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def require_precision(device: torch.device, precision: str) -> None:
    if precision == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise UserError(
            f"precision=bf16: the {torch.cuda.get_device_name(device)} only emulates it. Set precision=fp16."
        )


def scoring_precision(device: torch.device, run_precision: str) -> str:
    """Half precision saves a CPU no time."""
    return run_precision if device.type == "cuda" else "fp32"


def autocast(device: torch.device, precision: str) -> torch.amp.autocast:
    half = precision != "fp32"
    return torch.amp.autocast(device.type, DTYPES[precision] if half else None, enabled=half)


def peak_memory_mib(device: torch.device) -> float | None:
    """Of tensors on a GPU; of the whole process on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
