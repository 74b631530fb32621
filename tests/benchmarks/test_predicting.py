from dataclasses import replace

import pytest

from benchmarks import predicting
from detector.inference import predict


@pytest.fixture
def arguments(trained, shapes):
    return [str(trained), "--toy", "--device=cpu", "--rounds=1", f"--folder={shapes / 'val'}"]


def test_a_row_for_the_generated_photos_and_one_for_a_folder(arguments, capsys):
    predicting.main(arguments)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert [row[:2] for row in rows] == [["| 640x480", "3"], ["| val", "7"]]
    assert int(rows[1][2]) > 0 and all(float(row[5].partition("x")[0]) > 0 for row in rows)


def test_other_detections_are_not_timed(arguments, monkeypatch):
    read_options = predict.read_options
    monkeypatch.setattr(predict, "read_options", lambda *given: replace(read_options(*given), size_limits=(8, 8)))
    with pytest.raises(SystemExit, match="not those of the model alone"):
        predicting.main(arguments)
