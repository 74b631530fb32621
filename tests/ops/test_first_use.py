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

from detector.ops import dispatch, nms, roi_align, torchvision_ops
from detector.ops.backend import cpu, cuda, launch
from tests.emulator import sandbox
from tests.ops.support import assert_close, random_boxes

CPU = torch.device("cpu")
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
    caches = [(cpu, "compiler"), (cpu, "_load"), (cuda, "nvrtc_version")]
    for module, name in [*caches, (launch, "missing_reason"), (dispatch, "missing_reason")]:
        monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
    monkeypatch.setattr(dispatch, "_warned_devices", set())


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
    return count_builds_of_racing_threads(cuda, "compile_kernels")


def test_threads_share_one_cpu_build_which_the_next_process_finds(cache, monkeypatch):
    assert count_builds_of_racing_threads(cpu, "_build") == 1
    forget_builds(monkeypatch)
    assert count_builds_of_racing_threads(cpu, "_build") == 0


@pytest.mark.slow
def test_threads_share_one_cuda_build():
    assert sandbox.run_alone("emulated", race_for_the_cuda_kernels) == 1


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_processes_build_into_one_cache_at_once(cache):
    command = [sys.executable, "-W", "error:detector's ops run on", "-c", RANKS]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert result.stdout == "[0, 0, 0]\n", result.stderr
    assert {path.suffix for path in cache.iterdir()} == {".so"}


@pytest.mark.parametrize("zeros", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["cut", "zeros"])
def test_a_spoilt_library_is_built_again(cache, monkeypatch, zeros):
    with patch("ctypes.CDLL"):  # a library that this process had loaded could not be spoilt safely
        cpu.library("nms", torch.float32)
    (path,) = cache.iterdir()
    size = path.stat().st_size
    path.write_bytes(bytes(size) if zeros else path.read_bytes()[: size // 2])
    forget_builds(monkeypatch)
    assert count_builds_of_racing_threads(cpu, "_build") == 1
    forget_builds(monkeypatch)
    assert count_builds_of_racing_threads(cpu, "_build") == 0


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_costs_only_a_warning(cache):
    cache.touch()
    with pytest.warns(UserWarning, match="Set DETECTOR_CACHE"):
        assert nms_is_right()
    assert launch.missing_reason("nms", CPU, torch.float32) is None


def test_compiling_shows_a_line_and_loading_does_not(cache, monkeypatch, capsys):
    for is_compiled in (True, False):
        cpu.library("nms", torch.float32)
        printed = capsys.readouterr()
        assert ("Compiling the CPU kernel nms-f32" in printed.err) == is_compiled and not printed.out
        forget_builds(monkeypatch)


def test_a_library_that_loads_from_no_folder_gives_one_warning_with_the_cause(cache):
    with patch("ctypes.CDLL", side_effect=OSError("libgomp is missing")), pytest.warns(UserWarning) as caught:
        assert nms_is_right()
    (warning,) = caught
    assert "libgomp is missing (set CXX" in str(warning.message)


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-compiler", "set CXX"), ("c++ -include no-such-header.h", "cannot compile")]
)
def test_without_a_working_compiler_torchvision_runs_after_one_warning(cache, monkeypatch, compiler, reason):
    monkeypatch.setenv("CXX", compiler)
    torch.manual_seed(0)
    features, boxes = torch.randn(1, 3, 9, 9), random_boxes(4, extent=9)
    spy = patch.object(torchvision_ops, "nms", wraps=torchvision_ops.nms)
    with warnings.catch_warnings(record=True) as caught, spy as fallback:
        warnings.simplefilter("always")
        assert nms_is_right() and nms_is_right()
        assert_close(roi_align(features, [boxes], 2), torchvision.ops.roi_align(features, [boxes], 2), torch.float32)
    (warning,) = caught
    assert fallback.call_count == 2
    assert "on cpu as torchvision's ops" in str(warning.message) and reason in str(warning.message)


@pytest.mark.parametrize(
    ("version", "packages"),
    [("12.8", '"cuda-bindings==12.*" "nvidia-cuda-nvrtc-cu12"'), ("13.0", '"nvidia-cuda-nvrtc==13.*"')],
)
def test_without_nvrtc_the_warning_names_the_packages_for_this_pytorch(cache, monkeypatch, version, packages):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(torch.version, "cuda", version)
    with pytest.warns(UserWarning, match="run on cuda as") as caught:
        assert not any(dispatch.has_kernel(op, torch.device("cuda"), torch.float16) for op in ("nms", "roi_align"))
    (warning,) = caught
    assert packages in str(warning.message)


@pytest.mark.parametrize(("oldest_known", "supported"), [(50, [False, True, True]), (75, [False, False, True])])
def test_each_card_of_a_machine_gets_the_kernels_if_nvrtc_can_build_them(cache, monkeypatch, oldest_known, supported):
    cards = [(6, 1), (7, 0), (8, 6)]
    monkeypatch.setattr(cuda, "_call", {"nvrtcVersion": (12, 8), "nvrtcGetSupportedArchs": [oldest_known, 86]}.get)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: cards[device.index])
    with pytest.warns(UserWarning, match="need compute capability 7") as caught:
        assert [dispatch.has_kernel("nms", torch.device("cuda", i), torch.float16) for i in range(3)] == supported
    assert len(caught) == supported.count(False)


@pytest.mark.parametrize("device_type", ["mps", "cuda"], ids=["apple", "rocm"])
def test_other_makers_devices_fall_back(cache, monkeypatch, device_type):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.warns(UserWarning, match="for NVIDIA GPUs only"):
        assert not dispatch.has_kernel("nms", torch.device(device_type), torch.float32)


def test_torchvision_is_used_only_where_it_has_the_op_and_its_backward(monkeypatch):
    ops = ["nms", "roi_align", "roi_pool", "deform_conv2d", "match_boxes"]
    assert [torchvision_ops.runs_on(op, "cpu") for op in ops] == [True] * 4 + [False]
    assert not any(torchvision_ops.runs_on(op, "hpu") for op in ops)
    with torch.library._scoped_library("torchvision", "IMPL") as library:
        library.impl("deform_conv2d", lambda *_: None, "HPU")
        assert not torchvision_ops.runs_on("deform_conv2d", "hpu")
        library.impl("_deform_conv2d_backward", lambda *_: None, "HPU")
        assert torchvision_ops.runs_on("deform_conv2d", "hpu")
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)  # it sums with atomics
        assert not torchvision_ops.runs_on("deform_conv2d", "hpu")
