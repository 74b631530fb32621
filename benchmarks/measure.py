"""Time and peak memory of a function, on the CPU or a GPU."""

import ctypes
import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

Work = Callable[[], object]
MIB = 2**20

# A GPU's first calls also tune convolutions and record graphs.
_WARM_UP_CALLS = {"cpu": 1, "cuda": 8}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def time_rounds(works: Sequence[Work], device: torch.device, rounds: int, burst: float = 0.1) -> list[list[float]]:
    """For each function, the seconds per call in each round. They take turns, so a machine's drift reaches all alike.

    A quick function is repeated for about `burst` seconds, and a GPU is waited for only at the end of that.
    """
    calls = [_calls_per_burst(work, device, burst) for work in works]
    times = [[_seconds(work, device, count) for work, count in zip(works, calls)] for _ in range(rounds)]
    return [list(column) for column in zip(*times)]


def _calls_per_burst(work: Work, device: torch.device, burst: float) -> int:
    fastest = min(_seconds(work, device, 1) for _ in range(_WARM_UP_CALLS[device.type]))
    return max(1, int(burst / fastest))


def _seconds(work: Work, device: torch.device, calls: int) -> float:
    _wait(device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    _wait(device)
    return (time.perf_counter() - start) / calls


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def speed_up(their_seconds: Sequence[float], our_seconds: Sequence[float]) -> str:
    """The median of the rounds' ratios, then the lowest and the highest."""
    ratios = [theirs / ours for theirs, ours in zip(their_seconds, our_seconds, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def milliseconds(seconds: Sequence[float]) -> str:
    """The median of the rounds."""
    median = 1e3 * statistics.median(seconds)
    return f"{median:,.0f} ms" if median >= 100 else f"{median:.3g} ms"


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks. By default it returns them to the system, and each reuse pays for fresh pages."""
    mallopt = ctypes.CDLL("libc.so.6").mallopt
    if not (mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1)):
        raise SystemExit("glibc refuses to keep freed memory")


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most that one call holds in tensors at once, beyond what existed before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        work()
    assert recording.profiler is not None
    changes = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(changes, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second, between two buffers that are larger than any cache."""
    source = torch.ones(64 * MIB, device=device)
    target = torch.zeros_like(source)
    [seconds] = time_rounds([lambda: target.copy_(source)], device, rounds=5)
    return 2 * source.nbytes / statistics.median(seconds)


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads"
