"""How idle OpenMP threads wait. On free cores spinning is faster, and on shared ones it holds up the others."""

import os
import sys
import time
from pathlib import Path

_LOAD = Path("/proc/loadavg")  # as in "0.20 0.18 0.12 2/80 11206", where 2 threads can run at this moment


def stop_spinning_on_shared_cores() -> None:
    """Make idle threads sleep if the cores are busy. OpenMP reads this setting once, when PyTorch loads."""
    chosen = os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}
    if not chosen and "torch" not in sys.modules and _LOAD.exists() and _other_threads() > (os.cpu_count() or 1) / 4:
        os.environ["OMP_WAIT_POLICY"] = "passive"


def _other_threads() -> int:
    """Count the other threads that keep running. The load averages would still count the previous command."""
    counts = []
    for _ in range(4):
        time.sleep(0.005)
        counts.append(int(_LOAD.read_text().split()[3].partition("/")[0]))
    return min(counts) - 1
