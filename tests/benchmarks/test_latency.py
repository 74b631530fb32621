"""The latency benchmark, without its peer YOLO11n: that is AGPL, and no test runs it."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks import latency
from tests.benchmarks.test_benchmarks import table_rows

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_latency_of_every_file_and_runtime(trained, shapes, tmp_path, capsys):
    for package in ("onnxruntime", "openvino"):
        if not find_spec(package):
            pytest.skip(f"no {package}")
    for name in ("fp32", "int8"):  # so that nothing is exported
        (tmp_path / name).mkdir()
        shutil.copy(ROOT / "tests/fixtures/onnx/0.2.onnx", tmp_path / name / "model.onnx")
    arguments = [trained, shapes / "val.json", "--keep", tmp_path]
    latency.main([*map(str, arguments), "--toy", "--rounds=1", "--threads=1"])
    rows = table_rows(capsys.readouterr().out)
    assert len(rows) == 5 + 2 and rows[4][0] == "detector, OpenVINO, int8"
    assert len({row[2] for row in rows[:5]}) == 1 and int(rows[0][2]) > 0  # all find the same number of boxes
