"""Gather the wheels that `make gpu` needs on an offline Linux machine that has PyTorch and torchvision."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import tomllib

ROOT = Path(__file__).parents[1]
COME_WITH_PYTORCH = {"torch", "torchvision", "numpy", "pillow", "sympy"}
SOURCE_ONLY = "antlr4-python3-runtime==4.9.*"  # Hydra pins a release that has no wheel
WITHOUT_DEPENDENCIES = "timm"  # for the stage dinov2. They are ours too, and would fetch PyTorch
GLIBC_MINORS = range(5, 29)  # PyTorch's own wheels need glibc 2.28


def package_name(text: str) -> str:
    """The normalised name that a requirement, or a line of `pip list`, starts with."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", text.strip())[0]).lower()


def requirements(present: set[str], onnx: bool) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    wanted = [*project["dependencies"], "pytest", *(project["optional-dependencies"]["onnx"] if onnx else [])]
    return [requirement for requirement in wanted if package_name(requirement) not in present]


def download(wanted: Iterable[str], python: str, machine: str, folder: Path) -> None:
    """Fetch the wheels of `wanted`, and of all that they need, for another machine's Python."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--wheel-dir", str(folder), SOURCE_ONLY, WITHOUT_DEPENDENCIES], check=True
    )
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in reversed(GLIBC_MINORS))]
    target = [f"--python-version={python}", "--only-binary=:all:", *(f"--platform={tag}_{machine}" for tag in tags)]
    subprocess.run([*pip, "download", *target, f"--find-links={folder}", f"--dest={folder}", *wanted], check=True)


def replace_wheels(downloaded: Path, folder: Path, present: set[str]) -> list[Path]:
    """Make `folder` hold the downloaded wheels that are not `present`, and no older ones."""
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob("*.whl"):
        old.unlink()
    for wheel in downloaded.glob("*.whl"):
        if package_name(wheel.name.partition("-")[0]) not in present:
            shutil.copy(wheel, folder)
    return sorted(folder.glob("*.whl"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), help="that machine's, such as 3.12")
    parser.add_argument("--machine", default="x86_64", help="what `uname -m` prints there")
    parser.add_argument("--has", type=Path, help="a file with its `pip list`; those packages are left out")
    parser.add_argument("--onnx", action="store_true", help="also what the ONNX export needs")
    options = parser.parse_args()
    version = re.fullmatch(r"(3\.\d+)(\.\d+)?", options.python)
    if not version:
        parser.error(f"the Python version must be like 3.12, not {options.python}")
    if options.has and not options.has.is_file():
        parser.error(f"{options.has} is not a file")
    listed = options.has.read_text(encoding="utf-8-sig").splitlines() if options.has else []
    present = COME_WITH_PYTORCH | set(map(package_name, listed))

    folder = ROOT / "wheels" / version[1]
    with tempfile.TemporaryDirectory() as downloaded:
        try:
            download([SOURCE_ONLY, *requirements(present, options.onnx)], version[1], options.machine, Path(downloaded))
        except subprocess.CalledProcessError:
            sys.exit(f"pip failed, so {folder} is unchanged.")
        wheels = replace_wheels(Path(downloaded), folder, present)
    print(f"{folder} holds {len(wheels)} wheels, {sum(wheel.stat().st_size for wheel in wheels) / 2**20:.1f} MiB.")


if __name__ == "__main__":
    main()
