import pytest

pytest.importorskip("trackers")
from benchmarks import tracking


@pytest.mark.slow
def test_a_row_for_each_step_of_the_generated_clips(capsys):
    tracking.main(["--toy", "--device=cpu"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert [row[:2] for row in rows] == [["| 1", "1"], ["| 3", "1"]]
