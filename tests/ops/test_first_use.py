"""Building the kernels on first use: at once from many callers, with a spoilt cache, or with no compiler."""

import functools
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torchvision

from detector.ops import nms, roi_align
from detector.ops.backend import cpu as _cpu
from detector.ops.backend import cuda as _cuda
from detector.ops.backend import launch as _launch
from tests.emulator import sandbox
from tests.ops.support import assert_close, random_boxes

# Forked after the import, so that all three reach the empty cache together.
RANKS = """
import multiprocessing, torch
from detector.ops import nms

def rank():
    start.wait()
    assert nms(torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, 8], [9, 9, 12, 12]]), torch.arange(3.0), 0.5).tolist() == [2, 1]

context = multiprocessing.get_context("fork")
start, ranks = context.Barrier(3), [context.Process(target=rank) for _ in range(3)]
for process in ranks:
    process.start()
for process in ranks:
    process.join()
print([process.exitcode for process in ranks])
"""


def forget_builds(monkeypatch):
    """As in a new process."""
    caches = [(_cpu, "compiler"), (_cpu, "_load"), (_cpu, "_writable_cache"), (_cuda, "nvrtc_version")]
    for module, name in [*caches, (_launch, "missing_reason")]:
        monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
    monkeypatch.setattr(_launch, "_warned_devices", set())


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("DETECTOR_CACHE", str(tmp_path / "cache"))
    forget_builds(monkeypatch)
    return tmp_path / "cache"


def nms_is_right():
    generator = torch.Generator().manual_seed(0)
    boxes, scores = torch.rand(50, 2, 2, generator=generator).cumsum(1).flatten(1), torch.rand(50, generator=generator)
    return torch.equal(nms(boxes, scores, 0.3), torchvision.ops.nms(boxes, scores, 0.3))


def count_builds_of_racing_threads(module, builder):
    start = threading.Barrier(6)

    def use(_):
        start.wait()
        return nms_is_right()

    with patch.object(module, builder, wraps=getattr(module, builder)) as build, ThreadPoolExecutor(6) as pool:
        assert all(pool.map(use, range(6)))
    return build.call_count


def race_for_the_cuda_kernels():
    return count_builds_of_racing_threads(_cuda, "compile_kernels")


def test_threads_share_one_cpu_build_which_the_next_process_finds(cache, monkeypatch):
    assert count_builds_of_racing_threads(_cpu, "_build") == 1
    forget_builds(monkeypatch)
    assert count_builds_of_racing_threads(_cpu, "_build") == 0


def test_threads_share_one_cuda_build():
    assert sandbox.run_alone("emulated", race_for_the_cuda_kernels) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_processes_build_into_one_cache_at_once(cache):
    command = [sys.executable, "-W", "error:detector's ops run as plain", "-c", RANKS]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert result.stdout == "[0, 0, 0]\n", result.stderr
    assert [path.suffix for path in cache.iterdir()] == [".so"]


def test_a_spoilt_library_is_built_again(cache):
    def spoil(command, source, path):
        path.write_bytes(b"not a library")

    with patch.object(_cpu, "_build", spoil), pytest.raises(_cpu.BuildError):
        _cpu.library("nms", torch.float32)
    assert _launch.has_kernel("nms", "cpu", torch.float32) and nms_is_right()


def test_a_cache_that_cannot_be_written_costs_only_a_warning(cache):
    cache.touch()
    with pytest.warns(UserWarning, match="Set DETECTOR_CACHE"):
        assert nms_is_right()
    assert _launch.missing_reason("nms", "cpu", torch.float32) is None


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-compiler", "set CXX"), ("c++ -include no-such-header.h", "cannot compile")]
)
def test_without_a_working_compiler_the_reference_runs_after_one_warning(cache, monkeypatch, compiler, reason):
    monkeypatch.setenv("CXX", compiler)
    torch.manual_seed(0)
    features, boxes = torch.randn(1, 3, 9, 9), random_boxes(4, extent=9)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert nms_is_right() and nms_is_right()
        assert_close(roi_align(features, [boxes], 2), torchvision.ops.roi_align(features, [boxes], 2), torch.float32)
    (warning,) = caught
    assert "plain PyTorch on cpu" in str(warning.message) and reason in str(warning.message)


@pytest.mark.parametrize(
    ("version", "packages"),
    [("12.8", '"cuda-bindings==12.*" "nvidia-cuda-nvrtc-cu12"'), ("13.0", '"nvidia-cuda-nvrtc==13.*"')],
)
def test_without_nvrtc_the_warning_names_the_packages_for_this_pytorch(cache, monkeypatch, version, packages):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(torch.version, "cuda", version)
    with pytest.warns(UserWarning, match="plain PyTorch on cuda") as caught:
        assert not any(_launch.has_kernel(op, "cuda", torch.float16) for op in ("nms", "roi_align"))
    (warning,) = caught
    assert packages in str(warning.message)


@pytest.mark.parametrize(("cards", "supported"), [([(6, 1)], False), ([(7, 0)], True), ([(6, 1), (8, 6)], True)])
def test_cards_older_than_volta_get_the_reference(cache, monkeypatch, cards, supported):
    sandbox.require_nvrtc()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_capability", cards.__getitem__)
    assert (_launch.missing_reason("nms", "cuda", torch.float16) is None) == supported


def test_other_devices_get_the_reference(cache):
    with pytest.warns(UserWarning, match="plain PyTorch on mps"):
        assert not _launch.has_kernel("nms", "mps", torch.float32)
