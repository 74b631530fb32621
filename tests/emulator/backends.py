"""Inside the sandbox: sending the ops on CPU tensors to the emulated GPU, or to the sanitized CPU kernels."""

import ctypes
import functools
import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from detector.ops.backend import cpu as _cpu
from detector.ops.backend import cuda as _cuda
from detector.ops.backend import launch as _launch
from tests.emulator import build

STREAM_BASE = 0x100  # as in driver.cpp


@functools.cache
def stand_in():
    return ctypes.CDLL(str(build.driver()))


@contextmanager
def emulated():
    """The real launcher compiles with the real NVRTC. The driver then runs a host build in the image's place."""
    uses_cuda, missing_reason, compile_kernels = _launch.uses_cuda, _launch.missing_reason, _cuda.compile_kernels

    def compile_for_both(op, dtype, pack, target):
        image, log = compile_kernels(op, dtype, pack, target, build.uncached())
        add_image(image, int(target.partition("_")[2]), build.emulated_kernels(op, dtype, pack, _cuda.KERNELS))
        return image, log

    stand_in().emulator_seed(0)
    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("detector.") and vars(module).get("uses_cuda") is uses_cuda:
                patches.enter_context(patch.object(module, "uses_cuda", lambda _: True))
        for module, name, replacement in [
            (_launch, "missing_reason", lambda op, _, dtype: missing_reason(op, "cuda", dtype)),
            (_cuda, "current_stream", lambda _: (0, STREAM_BASE)),
            (_cuda, "only_old_cards", lambda: False),
            (_cuda, "compile_kernels", compile_for_both),
            (_cpu, "launch", None),  # so that no test passes on a CPU kernel
        ]:
            patches.enter_context(patch.object(module, name, replacement))
        yield


def sanitized():
    return patch.object(_cpu, "library", _sanitized_library)


def add_image(image, capability, library):
    stand_in().emulator_add_image(image, ctypes.c_size_t(len(image)), capability, bytes(library))


@functools.cache
def _sanitized_library(op, dtype):
    return ctypes.CDLL(str(build.sanitized_cpu_kernels(op, dtype, _cpu.KERNELS)))
