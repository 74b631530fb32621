"""The benchmarks that have YOLO11n as a peer, without it: it is AGPL, and no test runs it."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from benchmarks import latency, yolo_accuracy
from tests.benchmarks.test_benchmarks import table_rows

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_latency_of_every_file_and_runtime(trained, shapes, tmp_path, capsys):
    for package in ("onnxruntime", "openvino"):
        if not find_spec(package):
            pytest.skip(f"no {package}")
    for name in ("fp32", "int8", "other"):  # so that nothing is exported
        (tmp_path / name).mkdir()
        shutil.copy(ROOT / "tests/fixtures/onnx/0.2.onnx", tmp_path / name / "model.onnx")
    arguments = [trained, shapes / "val.json", "--other", ROOT, trained, "--keep", tmp_path]
    latency.main([*map(str, arguments), "--toy", "--rounds=1", "--threads=1"])
    rows = table_rows(capsys.readouterr().out)
    assert len(rows) == 5 + 3 + 2 and rows[4][0] == "this tree, OpenVINO, int8"
    assert len({row[2] for row in rows[:8]}) == 1 and int(rows[0][2]) > 0  # all find the same number of boxes
    assert [bool(row[3]) for row in rows] == [True] * 5 + [False] * 3 + [True] * 2


@pytest.mark.parametrize("shift, ap", [(0, "1.000"), (0.5, "0.000")])
def test_a_peer_that_returns_its_labels_scores_1(shapes, tmp_path, monkeypatch, capsys, shift, ap):
    def echo(python, job, folder):
        found = []
        for image in map(Path, job["val"]):
            rows = np.loadtxt(folder / "val/labels" / f"{image.stem}.txt", ndmin=2).reshape(-1, 5)
            centres, sizes = (rows[:, 1:3] + shift * rows[:, 3:]) * 128, rows[:, 3:] * 128
            found.append(np.c_[centres - sizes / 2, centres + sizes / 2, np.ones(len(rows)), rows[:, 0]].tolist())
        return {"found": found, "version": "0", "images": 44, "cpu_minutes": 1}

    content = json.loads((shapes / "val.json").read_bytes())
    content["categories"].reverse()
    (tmp_path / "val.json").write_text(json.dumps(content))
    monkeypatch.setattr(yolo_accuracy, "run_peer", echo)
    yolo_accuracy.main(["python", f"{shapes}/train.json", f"{tmp_path}/val.json", f"--images={shapes}", "--minutes=1"])
    assert table_rows(capsys.readouterr().out)[0][1:] == [ap, ap, ap, "2.0", "1.0"]
