"""Inside the sandbox: sending the ops on CPU tensors to the emulated GPU, or to the sanitized CPU kernels."""

import ctypes
import functools
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from detector.ops import dispatch
from detector.ops.backend import cpu, cuda
from tests.emulator import build

STREAM_BASE = 0x100  # as in driver.cpp
CAPABILITIES = [(9, 0), (7, 5), (99, 0)]  # of its three cards


@functools.cache
def stand_in():
    return ctypes.CDLL(str(build.driver()))


def on_card(ordinal):
    """PyTorch's current stream is one of this emulated card."""
    stream = SimpleNamespace(device=torch.device("cuda", ordinal), cuda_stream=STREAM_BASE + ordinal)
    return patch.object(torch.cuda, "current_stream", lambda _: stream)


@contextmanager
def emulated():
    """The real launcher compiles with the real NVRTC. The driver then runs a host build in the image's place."""
    missing_reason, compile_kernels, bmm = dispatch.missing_reason, cuda.compile_kernels, torch.bmm

    def compile_for_both(op, dtype, pack, target):
        image, log = compile_kernels(op, dtype, pack, target, build.uncached())
        add_image(image, int(target.partition("_")[2]), build.emulated_kernels(op, dtype, pack, cuda.KERNELS))
        return image, log

    def is_cuda(_):
        """To our code alone: PyTorch's own would reach for a GPU."""
        return sys._getframe(1).f_globals["__name__"].startswith("detector.")

    def bmm_with_out_dtype(left, right, out_dtype=None, **rest):
        return bmm(left.to(out_dtype or left.dtype), right.to(out_dtype or right.dtype), **rest)

    def capability(card):
        return CAPABILITIES[card if isinstance(card, int) else 0]

    stand_in().emulator_seed(0)
    with ExitStack() as patches, on_card(0):
        for owner, name, replacement in [
            (torch.Tensor, "is_cuda", property(is_cuda)),
            (torch, "bmm", bmm_with_out_dtype),
            (torch.cuda, "is_available", lambda: False),  # or PyTorch would ask the stand-in driver
            (torch.cuda, "get_device_capability", capability),
            (dispatch, "missing_reason", lambda op, _, dtype: missing_reason(op, torch.device("cuda"), dtype)),
            (cuda, "compile_kernels", compile_for_both),
            (cpu, "launch", None),  # so that no test passes on a CPU kernel
        ]:
            patches.enter_context(patch.object(owner, name, replacement))
        yield


def sanitized():
    return patch.object(cpu, "library", _sanitized_library)


def add_image(image, capability, library):
    stand_in().emulator_add_image(image, ctypes.c_size_t(len(image)), capability, bytes(library))


@functools.cache
def _sanitized_library(op, dtype):
    return ctypes.CDLL(str(build.sanitized_cpu_kernels(op, dtype, cpu.KERNELS)))
