"""The wheel, installed outside the checkout, on a machine that lacks what the CPU kernels want."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in ("detector", "kernels", "configs"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", source, source], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", site, *source.glob("*-py3-none-any.whl")], check=True)
    return site


def demo(installed, folder, **environment):
    """What a short demo writes to stderr."""
    command = [installed / "bin/detector", "train", "experiment=demo", "train.steps=2", "device=cpu", "output=run"]
    environment = os.environ | {"PYTHONPATH": str(installed), **environment}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads((folder / "run/metrics.json").read_text())["step"] == 2
    return result.stderr


def test_the_wheel_holds_one_package_with_every_file(installed):
    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if path.suffix != ".pyc"}

    assert {path.name for path in installed.iterdir() if path.suffix != ".dist-info"} == {"bin", "detector"}
    expected = files(ROOT / "detector") | {
        name / path for name in map(Path, ("kernels", "configs")) for path in files(ROOT / name)
    }
    assert files(installed / "detector") == expected


def test_the_wheel_runs_on_its_own_files(installed, tmp_path):
    script = "from detector.runtime.paths import shipped_folder; print(shipped_folder('kernels'))"
    environment = os.environ | {"PYTHONPATH": str(installed)}
    found = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert Path(found.strip()) == installed.resolve() / "detector/kernels"
    assert "Warning" not in demo(installed, tmp_path)


def test_it_trains_without_a_compiler(installed, tmp_path):
    printed = demo(installed, tmp_path, CXX=str(tmp_path / "no-compiler"))
    assert printed.count("Warning") == 1 and "C++ compiler" in printed


def test_it_trains_without_a_writable_cache(installed, tmp_path):
    (tmp_path / "home").touch()  # nothing can be made under a file, even by root
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"], str(tmp_path / "home"))
    printed = demo(installed, tmp_path, DETECTOR_CACHE="", **folders)
    [warning] = [line for line in printed.splitlines() if not line.startswith("Compiling the CPU kernel ")]
    assert "DETECTOR_CACHE" in warning
