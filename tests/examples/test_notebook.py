"""The notebook, in a real kernel on the CPU. This is also where CI runs the short form of `make gpu`."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
pytest.importorskip("ipykernel")

ROOT = Path(__file__).parents[2]
NOTEBOOK = ROOT / "examples/train_on_a_gpu.ipynb"


def test_it_is_valid_and_stored_without_outputs():
    notebook = nbformat.read(NOTEBOOK, nbformat.NO_CONVERT)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)


@pytest.fixture
def execute(tmp_path):
    """A function that runs a cell, given by its id or as code, and returns what it showed by type."""
    site = tmp_path / "site"
    # pip builds the project and installs it there, offline. It reads the last variable as "build isolation: no".
    pip = {"PIP_TARGET": str(site), "PIP_NO_DEPS": "1", "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    variables = os.environ | pip | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(tmp_path)}
    notebook = nbformat.read(NOTEBOOK, nbformat.NO_CONVERT)
    sources = {cell.id: cell.source for cell in notebook.cells}
    client = nbclient.NotebookClient(notebook, timeout=1800)

    def execute(cell):
        notebook.cells.append(nbformat.v4.new_code_cell(sources.get(cell, cell)))
        shown = {"text": "", "image": 0}
        for output in client.execute_cell(notebook.cells[-1], len(notebook.cells) - 1).outputs:
            data = output.get("data", {})
            shown["text"] += output.get("text", "") + data.get("text/markdown", "")
            shown["image"] += any(kind.startswith("image/") for kind in data)
        return shown

    with client.setup_kernel(cwd=tmp_path, env=variables):
        yield execute


@pytest.mark.slow
def test_every_cell_runs_and_can_run_again(execute, quick, shapes, tmp_path):
    pytest.importorskip("onnxscript")
    execute("settings")
    with pytest.raises(nbclient.exceptions.CellExecutionError, match="Set PROJECT"):
        execute("install")
    small = dict(key.split("=") for key in quick[1:] if not key.startswith("data.train="))
    execute(f'PROJECT, KEYS, OUTPUT = {str(ROOT)!r}, {small}, "Ann\'s runs, 1"')
    execute("install")
    installed = execute("shell(sys.executable, '-c', 'import detector; print(detector.__file__)')")
    assert installed["text"].startswith(str(tmp_path / "site"))
    assert "Every kernel agrees" in execute("card")["text"]

    execute("train")
    [results] = (tmp_path / "Ann's runs, 1").iterdir()
    weights = (results / "run/best.pt").read_bytes()
    execute("train")
    assert (results / "run/best.pt").read_bytes() == weights
    assert execute("pictures")["image"] == 6
    execute("export")
    assert {"model.onnx", "run_model.py"} <= set(zipfile.ZipFile(results / "onnx.zip").namelist())

    archive = shutil.make_archive(tmp_path / "mine", "zip", shapes.parent, shapes.name)
    execute(f"DATA, FORMAT = {archive!r}, 'safetensors'; KEYS |= {{'weights': 'null', 'autofit': False}}")
    execute("train")
    [own] = results.parent.glob("quick-*")
    assert json.loads((own / "run/metrics.json").read_bytes())["step"] == 6
    for _ in range(2):
        assert execute("pictures")["image"] == 6
        execute("export")
    assert "model.safetensors" in zipfile.ZipFile(own / "safetensors.zip").namelist()

    report = execute("check")["text"]
    assert "# make gpu: 8 passed, 0 failed" in report
    with pytest.raises(nbclient.exceptions.CellExecutionError, match="The command failed"):
        execute("detector('train', {'no_such_key': 1})")
