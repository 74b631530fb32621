import shutil
from pathlib import Path

import pytest

from detector.portable.command_line import main

pytest.importorskip("onnxruntime")
FILE = Path(__file__).parents[1] / "fixtures/onnx/0.2.onnx"


def test_the_pictures_that_predict_drew_are_no_photos_and_a_raw_file_is_named(run, trained, shapes, tmp_path, capsys):
    shutil.copy(shapes / "val/00001.jpg", tmp_path / "é.jpg")
    for output in (".", "found"):
        run("predict", f"checkpoint={trained}", "source=.", f"output={output}")
    (tmp_path / "raw.dng").write_bytes(b"II*\0")
    assert main([str(FILE), "."]) == 2
    printed = capsys.readouterr()
    assert len(printed.out.splitlines()) == 1 and "raw.dng" in printed.err
    assert main([str(FILE), "found/pictures"]) == 0 and len(capsys.readouterr().out.splitlines()) == 1
