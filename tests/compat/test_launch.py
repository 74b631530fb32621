"""`install()` and `python -m detector.compat`, in fresh processes. None imports PyTorch, which keeps them quick."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
REPORT = """
import importlib.util, json, sys
print(json.dumps([__name__, sys.argv[1:], sys.path[0], bool(importlib.util.find_spec("dcn_v2"))]))
"""


def python(*arguments, folders=()):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)


def output(*arguments, **settings):
    done = python(*arguments, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_install_imports_nothing_and_can_be_repeated():
    script = """
import importlib.util, sys, detector.compat
assert importlib.util.find_spec("dcn_v2") is None
finders = len(sys.meta_path)
detector.compat.install(), detector.compat.install()
assert len(sys.meta_path) == finders + 1 and importlib.util.find_spec("dcn_v2") and "torch" not in sys.modules
"""
    output("-c", script)


def test_a_compiled_mmcv_is_left_alone(tmp_path):
    (tmp_path / "mmcv").mkdir()
    for name, source in {"__init__": "", "_ext": "nms = 'theirs'", "ops": "from mmcv._ext import nms"}.items():
        (tmp_path / "mmcv" / f"{name}.py").write_text(source)
    script = "import sys, detector.compat as c; c.install(); import mmcv.ops as o; print(o.nms, 'torch' in sys.modules)"
    assert output("-c", script, folders=[tmp_path]).split() == ["theirs", "False"]


def test_a_script_or_module_runs_as_under_python(tmp_path):
    (script := tmp_path / "job.py").write_text(REPORT)
    arguments = ["a b", "-m", "--help", "--", "--local-rank=3"]
    found = json.loads(output("-m", "detector.compat", script, *arguments))
    assert found == ["__main__", arguments, str(tmp_path), True]
    found = json.loads(output("-m", "detector.compat", "--local-rank=1", "-m", "job", "x", folders=[tmp_path]))
    assert found == ["__main__", ["--local-rank=1", "x"], str(ROOT), True]


def test_the_exit_status_is_the_scripts_and_a_missing_script_is_named(tmp_path):
    (script := tmp_path / "job.py").write_text("raise SystemExit(7)")
    assert python("-m", "detector.compat", script).returncode == 7
    done = python("-m", "detector.compat", "absent.py")
    assert done.returncode == 2 and "there is no file absent.py" in done.stderr
    assert "usage:" in python("-m", "detector.compat").stderr


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize("has_own_sitecustomize", [False, True])
def test_workers_have_it_before_they_import_the_script(tmp_path, method, has_own_sitecustomize):
    if has_own_sitecustomize:
        (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = True")
    (script := tmp_path / "job.py").write_text(f"""
import importlib.util, multiprocessing, os, sys
FOUND = bool(importlib.util.find_spec("dcn_v2"))
def report():
    print(FOUND, hasattr(sys, "customized"))
if __name__ == "__main__":
    os.chdir({str(tmp_path)!r})
    worker = multiprocessing.get_context({method!r}).Process(target=report)
    worker.start(), worker.join()
""")
    done = python("-m", "detector.compat", script, folders=[tmp_path])
    assert (done.stdout.split(), done.stderr) == (["True", str(has_own_sitecustomize)], "")
