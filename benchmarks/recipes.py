"""Train variants of a recipe one after another, and tabulate their AP and time.

python -m benchmarks.recipes experiment=quick data.train=DATA --variants train.optimizer=adamw "seed=1 train.epochs=4"
"""

import argparse
import json
import resource
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path


def measure(keys: Sequence[str], folder: Path) -> list[str]:
    """AP, AP50 and AP75 after the last step, and the processor's time, which other jobs disturb less than the clock."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "detector", "train", *keys, f"output={folder}"]
    result = subprocess.run(command, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if result.returncode:
        return [f"failed: {result.stderr.strip().splitlines()[:1]}", "", "", ""]
    metrics = json.loads((folder / "metrics.json").read_text(encoding="utf-8"))
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return [*(f"{metrics[name]:.3f}" for name in ("AP", "AP50", "AP75")), f"{seconds / 60:.1f}"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("keys", nargs="+", help="those of `detector train` that all variants share")
    parser.add_argument("--variants", nargs="+", default=[""], help='the keys that each adds; "" is the recipe itself')
    parser.add_argument("--keep", type=Path, help="a folder for the runs, which are otherwise deleted")
    options = parser.parse_args(arguments)
    print("| variant | AP | AP50 | AP75 | CPU minutes |\n| --- | ---: | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as scratch:
        for number, variant in enumerate(options.variants):
            cells = measure([*options.keys, *shlex.split(variant)], Path(options.keep or scratch, str(number)))
            print("| " + " | ".join([f"`{variant}`" if variant else "the recipe", *cells]) + " |", flush=True)


if __name__ == "__main__":
    main()
