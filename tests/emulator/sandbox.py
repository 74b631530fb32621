"""Calling a function in a process that has the stand-in driver and the sanitizers, and that a fault may kill."""

import atexit
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
from multiprocessing import Pipe

import pytest

from detector.ops.backend import cuda
from detector.ops.backend.sources import BuildError
from tests.emulator import build

# Only a guard against a kernel that never ends.
_PATIENCE_SECONDS = 300
# Fresh memory is filled with NaN, so an element that a kernel forgets to write shows.
_ASAN_OPTIONS = (
    "detect_leaks=0:detect_stack_use_after_return=0:protect_shadow_gap=0:alloc_dealloc_mismatch=0:"
    "new_delete_type_mismatch=0:intercept_tls_get_addr=0:malloc_context_size=0:quarantine_size_mb=16:"
    "malloc_fill_byte=255:max_malloc_fill_size=16777216:symbolize=0:print_legend=0"
)


class Failed(AssertionError):
    """The function raised, or its process died. The message holds the traceback or the sanitizer's report."""


def run(backend, function, **arguments):
    """Under `backends.emulated` or `backends.sanitized`, in a worker that keeps the kernels it has loaded."""
    _require(backend)
    if _shared_worker().connection.closed:
        _shared_worker.cache_clear()
    return _shared_worker().call(backend, function, arguments)


def run_alone(backend, function, **arguments):
    """The same in a new worker, which has loaded no kernel yet and ends afterwards."""
    _require(backend)
    worker = _Worker()
    with worker.connection, worker.log:
        return worker.call(backend, function, arguments)


def require_nvrtc():
    try:
        cuda.nvrtc_version()
    except BuildError as error:
        pytest.skip(str(error))


def _require(backend):
    if not build.sanitizer_runtime():
        pytest.skip("the emulator and the sanitizers need Linux and g++ with libasan")
    if backend == "emulated":
        require_nvrtc()


class _Worker:
    def __init__(self):
        self.connection, theirs = Pipe()
        self.log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        with theirs:
            socket.send_fds(_server(), [b"."], [theirs.fileno(), self.log.fileno()])
        self.pid = self.connection.recv()

    def call(self, backend, function, arguments):
        self.log.truncate(0)
        self.connection.send((backend, function, arguments))
        try:
            if not self.connection.poll(_PATIENCE_SECONDS):
                os.kill(self.pid, signal.SIGKILL)
                self.log.write(f"No answer in {_PATIENCE_SECONDS} s.")
            outcome, value = self.connection.recv()
        except EOFError:
            self.connection.close()
            self.log.seek(0)
            outcome, value = "died", f"The sandbox died:\n{self.log.read()}"
        if outcome == "skipped":
            pytest.skip(value)
        if outcome != "returned":
            raise Failed(value)
        return value


_shared_worker = functools.cache(_Worker)


@functools.cache
def _server():
    ours, theirs = socket.socketpair()
    environment = os.environ | {
        "LD_PRELOAD": " ".join(build.sanitizer_runtime()),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(build.driver().parent), os.getenv("LD_LIBRARY_PATH")])),
        "ASAN_OPTIONS": _ASAN_OPTIONS,
        "OMP_WAIT_POLICY": "passive",
    }
    with theirs:
        command = [sys.executable, "-m", "tests.emulator.server", str(theirs.fileno())]
        process = subprocess.Popen(command, cwd=build.HERE.parents[1], env=environment, pass_fds=[theirs.fileno()])
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours
