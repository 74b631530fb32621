"""A test that takes `device` runs on every backend. The two sandboxed ones use CPU tensors in another process."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from detector.ops import dispatch, torchvision_ops
from detector.ops.backend.sources import DTYPES
from tests.emulator import build, sandbox
from tests.ops.support import BACKENDS

_SANDBOXED = ("sanitized", "emulated")


@pytest.fixture(params=BACKENDS.values(), ids=BACKENDS)
def device(request, monkeypatch):
    if request.param in ("torchvision", "reference"):
        monkeypatch.setattr(dispatch, "missing_reason", lambda *_: "this is a test of the fallback")
        monkeypatch.setattr(dispatch, "_warned_devices", {torch.device("cpu")})
    if request.param == "reference":
        monkeypatch.setattr(torchvision_ops, "runs_on", lambda *_: False)
    if request.param in _SANDBOXED:
        request.getfixturevalue("builds_ahead")
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture(scope="session")
def builds_ahead():
    """A second core compiles what later tests will need, unless other test workers keep it busy."""
    with ThreadPoolExecutor(1) as pool:
        if build.sanitizer_runtime() and "PYTEST_XDIST_WORKER" not in os.environ:
            for op, dtype, pack in reversed(build.VARIANTS):
                pool.submit(build.emulated_kernels, op, dtype, pack)
                pool.submit(build.sanitized_cpu_kernels, op, dtype)
        yield
        pool.shutdown(cancel_futures=True)


@pytest.fixture(params=DTYPES, ids=DTYPES.values())
def dtype(request):
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    backend = pyfuncitem.callspec.params.get("device") if hasattr(pyfuncitem, "callspec") else None
    if backend not in _SANDBOXED:
        return None
    code = pyfuncitem.function.__code__
    arguments = {name: pyfuncitem.funcargs[name] for name in code.co_varnames[: code.co_argcount]}
    sandbox.run(backend, pyfuncitem.function, **arguments)
    return True
