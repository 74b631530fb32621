"""Time and peak memory of a function, on the CPU or a GPU."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

Work = Callable[[], object]


def median_seconds(works: Sequence[Work], device: torch.device, rounds: int = 5, burst: float = 0.1) -> list[float]:
    """Seconds per call of each function, after a warm-up. They take turns, so a machine's drift reaches all alike.

    A quick function is repeated for about `burst` seconds, and a GPU is waited for only at the end of that.
    """
    for work in works:
        work()
    calls = [max(1, int(burst / _seconds(work, device, 1))) for work in works]
    times = [[_seconds(work, device, count) for work, count in zip(works, calls)] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times)]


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
    source = torch.ones(64 << 20, device=device)
    target = torch.zeros_like(source)
    return 2 * source.nbytes / median_seconds([lambda: target.copy_(source)], device)[0]


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads"
