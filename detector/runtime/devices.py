"""Choosing a device and a precision that it really has, and computing in that precision."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from detector.errors import UserError
from detector.runtime.torch_private import enable_amx, has_avx512_bf16

_HALF_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_FIRST_DRIVER = {"12": 525, "13": 580}  # for each major version of CUDA
_WHEELS = "Reinstall torch and torchvision from PyTorch's {} wheels (https://pytorch.org/get-started/locally/)"


def select_device(name: str) -> torch.device:
    """The device that `device=` names, made current. Under torchrun each rank takes the GPU with its local number."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise UserError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        _refuse_old_driver()
        if name == "auto":
            return torch.device("cpu")
        cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        raise UserError(f"device={name}, but torch {torch.__version__} {cause}.\nSet device=cpu, or check nvidia-smi.")
    if ":" in name and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise UserError(f"device={name} would put all ranks on one GPU. Choose GPUs with CUDA_VISIBLE_DEVICES.")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UserError(f"device: there is no GPU {index}; this machine shows {torch.cuda.device_count()}.")
    if torch.version.cuda:  # not on ROCm
        _require_code_for(index)
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _refuse_old_driver() -> None:
    """`is_available` warns of an old driver once per process, whereas `init` gives its reason every time."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # the latter without CUDA in the build
        if found := re.search(r"driver on your system is too old \(found version (\d+)", str(error)):
            major, minor = divmod(int(found[1]) // 10, 100)  # 12080 is CUDA 12.8
            driver = _FIRST_DRIVER.get(str(torch.version.cuda).partition(".")[0])
            advice = f"Install NVIDIA's driver {driver} or later." if driver else "Install a newer NVIDIA driver."
            wheels = f" Or keep this one: {_WHEELS.format('cu126')}." if major == 12 else ""
            raise UserError(
                f"The NVIDIA driver is too old: it runs CUDA {major}.{minor}, and torch {torch.__version__} needs "
                f"{torch.version.cuda}.\n{advice}{wheels} device=cpu does without the GPU."
            ) from error


def _require_code_for(index: int) -> None:
    """Machine code (sm_80) runs on later cards of its major version, and PTX (compute_80) on every later card."""
    card, built_for = torch.cuda.get_device_capability(index), " ".join(torch.cuda.get_arch_list())
    for kind, major, minor, suffix in re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", built_for):
        code = int(major), int(minor)
        any_major = kind == "compute" and not suffix
        if card == code or (card > code and suffix != "a" and (any_major or card[0] == code[0])):
            return
    advice = _WHEELS.format("cu126" if card < (10, 0) else "cu130 or later") if card >= (5, 0) else "Use a newer card"
    raise UserError(
        f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(index)}, which is "
        f"sm_{card[0]}{card[1]}. It was built for {built_for}.\n{advice}, or set device=cpu."
    )


def _has_precision(device: torch.device, precision: str) -> bool:
    needs_ampere = device.type == "cuda" and precision in ("bf16", "tf32")
    return not needs_ampere or torch.cuda.is_bf16_supported(including_emulation=False)


def require_precision(device: torch.device, precision: str) -> None:
    if not _has_precision(device, precision):
        fault, other = ("only emulates it", "fp16") if precision == "bf16" else ("does not have it", "fp32")
        raise UserError(
            f"precision={precision}: the {torch.cuda.get_device_name(device)} {fault}. Set precision={other}."
        )


@cache
def has_amx() -> bool:
    """Whether this CPU has Intel's matrix units, and the system lets us use them."""
    return torch.backends.mkldnn.is_available() and enable_amx()


def has_native_bf16() -> bool:
    """Whether PyTorch multiplies faster in bf16 than in fp32 on this CPU."""
    return has_amx() or (torch.backends.mkldnn.is_available() and has_avx512_bf16())


def fastest_precision(device: torch.device, has_torch_layers: bool = False) -> str:
    """What `precision=auto` trains in. On a CPU, our own fp32 convolutions keep up with bf16, unless it has AMX."""
    if device.type == "cuda":
        return "fp16"
    return "bf16" if has_amx() or (has_torch_layers and has_native_bf16()) else "fp32"


def scoring_precision(device: torch.device, run_precision: str) -> str:
    """The run's precision on a GPU that has it, or else fp32, so that every CPU finds what an export does."""
    return run_precision if device.type == "cuda" and _has_precision(device, run_precision) else "fp32"


@contextmanager
def autocast(device: torch.device, precision: str) -> Iterator[None]:
    """Compute in `precision`. TF32 is on for tf32 alone, whereas PyTorch's default uses it in fp32 convolutions.

    The TF32 flags are global and read at each call, so a backward pass has to lie in the block too.
    """
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    settings: tuple[Any, ...] = cuda.matmul, cudnn.conv, cudnn.rnn  # type: ignore[attr-defined]
    before = [setting.fp32_precision for setting in settings]
    # PyTorch has an older and a newer set of flags, and Inductor fails unless the two agree.
    cuda.matmul.allow_tf32 = cudnn.allow_tf32 = precision == "tf32"
    try:
        for setting in settings:
            setting.fp32_precision = "tf32" if precision == "tf32" else "ieee"
        with torch.autocast(device.type, _HALF_DTYPES.get(precision), enabled=precision in _HALF_DTYPES):
            yield
    finally:
        cuda.matmul.allow_tf32, cudnn.allow_tf32 = before[0] == "tf32", before[1] == "tf32"
        if torch.backends.mkldnn.matmul.fp32_precision == "bf16":  # type: ignore[attr-defined]
            torch.set_float32_matmul_precision("medium")
        for setting, value in zip(settings, before):
            setting.fp32_precision = value


@contextmanager
def deterministic_algorithms(enabled: bool) -> Iterator[None]:
    """Like `torch.use_deterministic_algorithms`, without its filling of each new tensor."""
    settings: Any = torch.utils.deterministic
    before = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("error" if enabled else "default")
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before[0])
        settings.fill_uninitialized_memory = before[1]


def peak_memory_mib(device: torch.device) -> float | None:
    """Of tensors on a GPU; of the whole process on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
