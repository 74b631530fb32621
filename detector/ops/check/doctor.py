"""Checking each kernel on the user's own device against the plain PyTorch reference on the CPU."""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torchvision
from torch import Generator, Tensor
from tqdm import tqdm

from detector import __version__
from detector.errors import UserError
from detector.ops.backend import cpu, cuda
from detector.ops.backend.launch import launches, missing_reason
from detector.ops.backend.sources import DTYPES, BuildError, digest, fingerprint, kernel_names
from detector.ops.check.cases import PROBLEMS
from detector.ops.tensors import wide_dtype
from detector.runtime.devices import deterministic_algorithms
from detector.runtime.log import log
from detector.runtime.paths import cache_folder

# Of the relative L2 error of a result or a gradient.
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 1e-4, torch.float64: 1e-10}
_WITHOUT_FP64 = "conv_gradient", "stem", "winograd"


def run_doctor(device: torch.device) -> bool:
    """Report the versions, the device and each kernel's error. True if no kernel fails its check."""
    for name, value in (_environment(device) | {"cache": str(cache_folder())}).items():
        log.info(f"{name:<14}{value}")
    log.info("\nRelative error against the reference on the CPU:")
    passed, absent = True, False
    for op, dtype in _builds(device):
        if reason := missing_reason(op, device, dtype):
            absent, finding = True, f"no kernel: {reason}"
        else:
            agrees, finding = _check(op, dtype, device)
            passed &= agrees
            finding = f"{'ok' if agrees else 'FAILED':<8}{finding}"
        log.info(f"{op:<17}{DTYPES[dtype]:<6}{finding}")
    if not passed:
        log.info("\nSome kernels fail their check on this device. Do not train on it, and report this output.")
    elif absent:
        log.info("\nSome kernels are missing. Everything works, more slowly, on torchvision's ops or plain PyTorch.")
    else:
        log.info("\nEvery kernel agrees with its reference.")
    return passed


def ensure_kernels_checked(device: torch.device) -> None:
    """On a GPU, run the doctor's check unless this build of the kernels has already passed it on such a card."""
    if device.type != "cuda":
        return
    stamp = cache_folder() / f"checked-{fingerprint(repr(_environment(device)).encode())}"
    with suppress(OSError):
        if stamp.exists():
            return
    builds = _builds(device)
    if any(missing_reason(op, device, dtype) for op, dtype in builds):
        return  # nothing to check: the ops warn, and fall back
    log.info(f"Compiling the kernels and checking them on the {torch.cuda.get_device_name(device)}. This is done once.")
    for op, dtype in tqdm(builds, "Kernels", leave=False, disable=None):
        agrees, finding = _check(op, dtype, device)
        if not agrees:
            raise UserError(
                f"The {op} kernel fails its check in {DTYPES[dtype]} on {device}: {finding}.\n"
                f"Set device=cpu, and report the output of: detector doctor device={device}"
            )
    # The file is empty, so ranks cannot spoil it for each other. Without it the check only runs again.
    with suppress(OSError):
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.touch()


def _environment(device: torch.device) -> dict[str, str]:
    """Everything that a build of the kernels depends on."""
    found = {"python": f"{platform.python_version()} on {platform.system()} {platform.machine()}"}
    found |= {"amp-detector": __version__, "torch": torch.__version__, "torchvision": torchvision.__version__}
    found["kernels"] = digest()
    try:
        if device.type == "cuda":
            major, minor = torch.cuda.get_device_capability(device)
            found["device"] = f"{torch.cuda.get_device_name(device)}, compute capability {major}.{minor}"
            found["compiler"] = "NVRTC {}.{}".format(*cuda.nvrtc_version())
            found["driver"] = "CUDA {}.{}".format(*cuda.driver_version())
        else:
            found["device"] = f"{device}, {torch.get_num_threads()} threads"
            found["compiler"] = cpu.compiler()[1]
    except BuildError as error:
        found["compiler"] = str(error)
    return found


def _builds(device: torch.device) -> list[tuple[str, torch.dtype]]:
    """Each op in the sources, with each dtype that it runs in on this device."""
    has_bf16 = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
    dtypes = [dtype for dtype in DTYPES if has_bf16 or dtype != torch.bfloat16]
    builds = [(op, dtype) for op in kernel_names(device.type) for dtype in dtypes]
    return [(op, dtype) for op, dtype in builds if dtype != torch.float64 or op not in _WITHOUT_FP64]


def _check(op: str, dtype: torch.dtype, device: torch.device) -> tuple[bool, str]:
    """Whether all of the op's kernels ran and agree with the reference, and the worst error or what went wrong."""
    errors, earlier_launches = [], launches.copy()
    problems = PROBLEMS[op](Generator().manual_seed(0)) if op in PROBLEMS else ()
    with _plain_arithmetic(device):
        for problem in problems:
            features = [tensor.to(dtype) for tensor in problem.features]
            others = [x.to(wide_dtype(dtype)) if x.is_floating_point() else x for x in problem.others]
            expected = _run(problem.reference, [tensor.to(wide_dtype(dtype)) for tensor in features], others)
            for exact in (False, True) if f"{op}_backward_exact" in kernel_names(device.type)[op] else (False,):
                try:
                    with deterministic_algorithms(exact):
                        found = _run(problem.kernel, [x.to(device) for x in features], [x.to(device) for x in others])
                except RuntimeError as error:
                    return False, str(error).strip()
                errors += [_relative_error(*pair) for pair in zip(found, expected, strict=True)]
    if unchecked := kernel_names(device.type)[op] - set(launches - earlier_launches):
        return False, f"no check launches {', '.join(sorted(unchecked))}"
    worst = float(torch.stack(errors).max())  # unlike Python's max, this keeps a NaN
    return worst < TOLERANCES[dtype], f"{worst:.1e} (limit {TOLERANCES[dtype]:.1e})"


def _run(function: Callable[..., Tensor], features: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    """The result and any gradients, on the CPU."""
    features = [tensor.detach().requires_grad_() for tensor in features]
    result = function(*features, *others)
    if not result.requires_grad:
        return [result.cpu()]
    grad = torch.randint(-64, 65, result.shape, generator=Generator().manual_seed(1)) / 64  # exact in bf16
    return [tensor.detach().cpu() for tensor in (result, *torch.autograd.grad(result, features, grad.to(result)))]


def _relative_error(found: Tensor, expected: Tensor) -> Tensor:
    if not expected.is_floating_point():
        return torch.tensor(not torch.equal(found, expected), dtype=torch.float64)
    return (found.double() - expected).norm() / expected.double().norm()


@contextmanager
def _plain_arithmetic(device: torch.device) -> Iterator[None]:
    """Turn off TF32 and autocast, whatever the caller has set."""
    backends: Any = torch.backends
    with ExitStack() as restore:
        for setting in (backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv):
            restore.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
            setting.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False), torch.autocast("cpu", enabled=False), torch.enable_grad():
            yield
