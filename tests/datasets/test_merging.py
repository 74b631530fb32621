"""Copies of an image: in sets that are merged, and between train and val."""

import os
import shutil

import numpy as np
import pytest

from detector.config.data import DataConfig
from detector.datasets.splits import load_splits, load_val
from detector.errors import UserError

BOX = [10, 20, 50, 60]


@pytest.fixture
def export(write_voc, write_image, tmp_path):
    """Write a folder of VOC files for these photos, under names of its own. All photos have one file size."""

    def export(folder, photos, name="cat", box="10 20 50 60"):
        for photo in photos:
            stem = f"{folder}/{folder[0]}{photo}"
            write_voc(stem, name, image=f"{stem}.bmp", box=box)
            shutil.copyfile(write_image(f"photos/{photo}.bmp"), tmp_path / f"{stem}.bmp")

    return export


def photos(split):
    return sorted(int(split.path(index).stem[1:]) for index in range(len(split)))


@pytest.fixture
def sides(load, tmp_path):
    """The photos of train and of val, and the notes. Scoring must get the same val."""

    def sides(train, **keys):
        splits = load(train, **keys)
        val = load_val(DataConfig(root=str(tmp_path), train=train, **keys), splits.train.classes)[0]
        assert (val.paths.tolist(), val.boxes.tolist()) == (splits.val.paths.tolist(), splits.val.boxes.tolist())
        return photos(splits.train), photos(splits.val), "\n".join(splits.problems)

    return sides


def test_two_exports_that_are_split_differently(export, sides, load, seen):
    export("a/train", [0, 1, 2, 3]), export("a/valid", [4])
    export("b/train", [1, 2, 3, 4, 5], box="11 20 50 59"), export("b/valid", [0])
    train, val, notes = sides(("a", "b"))
    assert (train, val) == ([1, 2, 3, 5], [0, 4]) and "in val too, by their content, left out: 2" in notes
    assert seen(load(("a", "b")).train)[:3] == [[("cat", BOX)]] * 3 and "only those copies" not in notes
    train, val, notes = sides(("a", "b"), holdout="name")
    assert (train, val) == ([0, 1, 1, 2, 2, 3, 3, 4, 5], [0, 4]) and "flatters the score: 2" in notes


def test_what_only_a_copy_has_labelled_is_kept(export, sides, load, seen):
    export("a/train", [0]), export("a/valid", [1]), export("b", [0, 1], "dog"), export("c", [0, 1], box="60 0 90 30")
    assert "only those copies have, added to val: 2" in sides(("a", "b", "c"))[2]
    splits = load(("a", "b", "c"))
    assert seen(splits.train) == seen(splits.val) == [[("cat", BOX), ("dog", BOX), ("cat", [60, 0, 90, 30])]]


def test_a_named_val_split_stays_as_it_is(export, sides, load, seen):
    export("a", [0, 1], "dog"), export("b", [2]), export("v", [1])
    train, val, notes = sides(("a", "b"), val="v")
    assert (train, val) == ([0, 2], [1]) and "only those copies have, not used" in notes
    assert seen(load(("a", "b"), val="v").val) == [[("cat", BOX)]]


def test_the_outline_of_a_copy_wins_over_a_box(write, write_voc, load_masks, tmp_path):
    write_voc("a/x")
    write("b/y.json", {"shapes": [{"label": "cat", "points": [[10, 20], [50, 20], [50, 60]]}]})
    shutil.copyfile(tmp_path / "a/x.png", tmp_path / "b/y.png")
    [masks], _, _ = load_masks(("a", "b"), val="b")
    assert len(masks) == 1 and 750 < masks.sum() < 850


def test_copies_within_one_set_and_files_that_only_nearly_are(export, sides, tmp_path):
    export("a/train", [0, 1, 2, 3]), export("a/valid", [1, 2, 3])
    (tmp_path / "a/train/a3.bmp").unlink(), os.link(tmp_path / "a/valid/a3.bmp", tmp_path / "a/train/a3.bmp")
    data = (tmp_path / "a/train/a2.bmp").read_bytes()
    (tmp_path / "a/train/a2.bmp").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert sides("a")[:2] == ([0, 2], [1, 2, 3])


def test_a_val_folder_inside_train(write, write_yolo, sides):
    write_yolo("labels/a0", image="images/a0.png"), write_yolo("labels/val/a1", image="images/val/a1.png")
    write("data.yaml", "train: images\nval: images/val\nnames: [cat]")
    assert sides(".")[:2] == sides(".", val=".")[:2] == ([0], [1])
    write("data.yaml", "train: images\nval: images\nnames: [cat]")
    assert sides(".")[:2] == ([0, 1], [0, 1])


@pytest.mark.parametrize(("train", "val"), [("a", "a"), ("a", "./link"), ("a", "copy"), (("a", "b"), "link")])
def test_one_set_named_as_both(export, sides, tmp_path, train, val):
    export("a", [0, 1]), export("copy", [0, 1]), export("b", [2]), (tmp_path / "link").symlink_to("a")
    trained, scored, notes = sides(train, val=val)
    assert trained[:2] == scored == [0, 1] and "flatters the score: 2" in notes


def test_nothing_left_to_train_on(export, sides):
    export("a", [0]), export("v", [0, 1])
    with pytest.raises(UserError, match="none is left to train on"):
        sides("a", val="v")
    export("b/train", [0]), export("b/valid", [1]), export("c/train", [1]), export("c/valid", [0])
    train, val, _ = sides(("b", "c"))
    assert sorted(train + val) == [0, 1]


@pytest.mark.parametrize("holdout", ["groups", "name", "seed"])
def test_a_run_is_scored_on_what_it_held_out(export, tmp_path, monkeypatch, holdout):
    (
        export("a", range(45, 65)),
        export("b", [*range(10, 22), *range(55, 65)]),
        (tmp_path / "link").symlink_to("a"),
        monkeypatch.chdir(tmp_path),
    )
    run = DataConfig(train=(str(tmp_path / "a"), str(tmp_path / "b")), holdout=holdout)
    held = load_splits(run, 3).val
    for path, own in (("a", "a"), ("link", "a"), ("b/../b", "b")):
        val, notes = load_val(DataConfig(val=path, holdout=holdout), ["cat"], 3, trained_on=run)
        if holdout == "groups":  # the sets' common photos are one image each
            expected = [photo for photo in photos(held) if (photo >= 45 if own == "a" else not 45 <= photo < 55)]
        else:
            expected = photos(held.select(np.array([held.path(i).parent.name == own for i in range(len(held))])))
        assert photos(val) == expected != [] and f"only the {len(val)} held out are scored" in notes[-1]
    assert len(load_val(DataConfig(train="a", val="a"), ["cat"], 3, trained_on=run)[0]) == 20


@pytest.mark.parametrize("path", ["set", "set/data.yaml", "set/train", "set/train/images"])
def test_an_export_with_only_a_train_folder(write, write_yolo, tmp_path, path):
    for number in range(20):
        write_yolo(f"set/train/labels/a{number}", image=f"set/train/images/a{number}.png")
    write("set/data.yaml", "train: ../train/images\nval: ../valid/images\nnames: [cat]")
    run = DataConfig(train=str(tmp_path / "set"))
    val = load_val(DataConfig(val=str(tmp_path / path)), ["cat"], trained_on=run)[0]
    assert photos(val) == photos(load_splits(run, 0).val) and len(val) < 10


def test_other_data_is_scored_in_full(export, tmp_path):
    export("a", range(5)), export("b/train", [5, 6]), export("b/valid", [7])

    def scored(path, train):
        val, notes = load_val(
            DataConfig(val=str(tmp_path / path)), ["cat"], trained_on=DataConfig(train=str(tmp_path / train))
        )
        return photos(val), "".join(notes)

    assert scored("b", "a") == scored("b", "b") == ([7], "")
    assert scored("b/train", "b") == ([5, 6], "val: the run trained on this set, which flatters the score")
    assert "training set cannot be read" in scored("a", "moved")[1]
