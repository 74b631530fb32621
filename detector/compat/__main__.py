"""`python -m detector.compat SCRIPT ...` runs a script after `install()`, which its child processes get too."""

import argparse
import os
import runpy
import sys
from pathlib import Path

from detector.compat import install


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m detector.compat",
        description="Run a Python program with detector's kernels as dcn_v2 and as mmcv's compiled ops.",
        allow_abbrev=False,
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as in python -m")
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)  # torch.distributed.launch adds it
    parser.add_argument("program", help="a script, such as tools/train.py")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, default=[], help="passed on to the program")
    options = parser.parse_args()
    if not options.is_module and not Path(options.program).exists():
        parser.error(f"there is no file {options.program}")

    install()
    _install_in_child_processes()
    rank = [] if options.local_rank is None else [f"--local-rank={options.local_rank}"]
    sys.argv = [options.program, *rank, *options.arguments]
    if options.is_module:
        runpy.run_module(options.program, run_name="__main__", alter_sys=True)
    else:
        script_folder = str(Path(options.program).resolve().parent)
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = script_folder  # as `python SCRIPT` has it
        runpy.run_path(options.program, run_name="__main__")


def _install_in_child_processes() -> None:
    """A spawned worker imports the script before any code of ours could run, so it needs a `sitecustomize`."""
    startup = str(Path(__file__).with_name("startup"))
    others = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder not in ("", startup)]
    os.environ["PYTHONPATH"] = os.pathsep.join([startup, *others])


if __name__ == "__main__":
    main()
