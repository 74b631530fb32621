"""What the way in which idle OpenMP threads wait costs a training step, on free cores and on shared ones."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from benchmarks import checkout
from detector.datasets.shapes import generate_shapes

SETTINGS = {
    "spinning, GNU OpenMP's default": {"GOMP_SPINCOUNT": "300000"},
    "not spinning": {"OMP_WAIT_POLICY": "passive"},
    "the command line's choice": {},
}
JOBS = {
    "tiny": checkout.Job("model=tiny", "tiny", 8, 128, 20),
    "lite": checkout.Job("experiment=lite", "r18_lite", 4, 320, 3),
}


@contextmanager
def busy(processes: int) -> Iterator[None]:
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(processes)]
    try:
        yield
    finally:
        for other in others:
            other.kill()
            other.wait()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=JOBS, default="tiny")
    parser.add_argument("--others", type=int, default=1, help="busy processes that share the cores")
    options = parser.parse_args(arguments)
    print(f"| a step of {options.job} | on free cores | on shared cores |\n| --- | ---: | ---: |")
    with tempfile.TemporaryDirectory() as folder:
        train, val = generate_shapes(Path(folder), train=8, val=1)
        keys = ["device=cpu", f"data.train='{train}'", f"data.val='{val}'"]
        for name, variables in SETTINGS.items():
            cells = []
            for others in (0, options.others):
                with patch.dict(os.environ, variables), busy(others):
                    cells.append(
                        f"{1e3 * checkout.step_seconds(checkout.THIS_TREE, JOBS[options.job], keys, 1):,.0f} ms"
                    )
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
