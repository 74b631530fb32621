import shutil

import pytest

from detector.config.data import DataConfig
from detector.datasets.splits import load_val
from detector.training.checkpoints import read_run


@pytest.fixture
def held(write, write_image, load, tmp_path):
    """The names that are held out of a set of these images."""
    picture = write_image("picture.png", (4, 4))

    def held(names, folder="set", seed=0):
        write(f"{folder}/boxes.csv", "file,x1,y1,x2,y2\n" + "".join(f"{name},0,0,2,2\n" for name in names))
        for name in names:
            shutil.copyfile(picture, tmp_path / folder / name)
        val = load(folder, seed).val
        assert load_val(DataConfig(train=str(tmp_path / folder)), ["object"])[0].paths.tolist() == val.paths.tolist()
        return {val.path(index).name for index in range(len(val))}

    return held


def test_the_tenth_stays_when_the_set_grows_or_moves(held):
    names = [f"{number}.png" for number in range(300)]
    before, after = held(names[:200]), held(names[::-1], "moved", seed=5)
    assert before == after & set(names[:200])
    assert 20 <= len(after) <= 40


def test_augmented_copies_stay_together(held):
    val = held([f"{picture}_jpg.rf.{copy}.png" for picture in range(30) for copy in "ab"])
    assert val and {name.replace(".rf.a", ".rf.b") for name in val} < val
    assert len(val) == 2 * len({name.partition(".")[0] for name in val})


@pytest.mark.parametrize("names", [["a.png", "b.png"], ["x.rf.1.png", "x.rf.2.png"]])
def test_each_side_of_a_tiny_set_gets_boxes(held, names):
    assert len(held(names)) == 1


def test_a_run_of_the_first_release_keeps_its_rule(trained, tmp_path):
    shutil.copyfile(trained.parent / "config.yaml", tmp_path / "config.yaml")
    for folder in (trained.parent, tmp_path):
        config, _ = read_run(folder)
        assert (config.data.holdout, config.model.contrast) == ("seed", None)
