"""Sets that are merged: the classes that each labels, where its images are, and the val split of them all."""

import shutil

import numpy as np
import pytest

from detector.config.data import DataConfig
from detector.datasets.splits import load_splits, load_val
from detector.errors import UserError
from detector.scoring.coco_metrics import score
from detector.scoring.results import Results

BOX = [10, 10, 30, 20]


@pytest.fixture
def write_set(write, write_image):
    """Write a COCO file with these classes, and beside it an image for each item of `shown`, with those objects."""

    def write_set(name, classes, shown, images=None):
        folder, _, stem = name.rpartition("/")
        files = [f"{stem}{number}.png" for number in range(len(shown))]
        for file in files:
            write_image(f"{images or folder}/{file}")
        rows = [(image, classes.index(one)) for image, objects in enumerate(shown) for one in objects.split()]
        content = {
            "images": [{"id": id, "file_name": file} for id, file in enumerate(files)],
            "categories": [{"id": id, "name": one} for id, one in enumerate(classes)],
            "annotations": [{"image_id": image, "category_id": id, "bbox": BOX} for image, id in rows],
        }
        return str(write(f"{name}.json", content))

    return write_set


def unlabelled(split):
    """By the folder of the images: the classes that are unlabelled in them."""
    found = {
        (split.path(index).parent.name, " ".join(np.array(split.classes)[split.unlabelled_in(index)]))
        for index in range(len(split))
    }
    assert len(dict(found)) == len(found)
    return dict(found)


def test_a_class_outside_a_sets_list_is_unlabelled_there_and_one_in_it_absent(write_set, load):
    sets = write_set("old/a", ["cat", "dog"], ["cat"] * 3), write_set("new/b", ["dog", "fox"], ["fox"] * 3)
    splits = load(sets, val=sets)
    assert unlabelled(splits.train) == unlabelled(splits.val) == {"old": "fox", "new": "cat"}
    assert any(sets[1] in note and note.endswith("against them: cat") for note in splits.problems)


def test_without_a_list_a_set_labels_what_occurs_under_its_path(write_voc, load):
    for stem, name in ("pets/cats/a", "cat"), ("pets/dogs/b", "dog"), ("foxes/c", "fox"):
        write_voc(stem, name)
    assert not any(load("pets", val="pets").train.gaps)
    assert unlabelled(load(("pets", "foxes"), val=("pets", "foxes")).train) == {
        "cats": "fox",
        "dogs": "fox",
        "foxes": "cat dog",
    }


@pytest.mark.parametrize(("classes", "gap"), [([], ""), (["nothing"], ""), (["cat", "dog"], ""), (["cat"], "dog")])
def test_a_set_without_boxes_is_background_unless_it_lists_only_some_classes(write_set, load, classes, gap):
    sets = write_set("old/a", ["cat", "dog"], ["cat", "dog"]), write_set("empty/b", classes, ["", ""])
    assert unlabelled(load(sets, val=sets).train) == {"old": "", "empty": gap}


@pytest.mark.parametrize(
    ("old", "keys", "gaps"),
    [
        (["cat", "dog"], {"rename": {"puppy": "dog"}}, ("", "cat")),
        (["cat", "dog"], {"rename": {"puppy": "dog"}, "classes": ("dog",)}, ("", "")),
        (["cat", "dog"], {"classes": ("puppy", "cat")}, ("puppy", "cat")),
        (["cat", "puppy"], {"rename": {"puppy": "pet", "cat": "pet"}}, ("", "pet")),  # its cats have no boxes
        (["Puppy", "puppy"], {"rename": {"Puppy": "puppy"}}, ("", "")),
    ],
)
def test_lists_are_compared_after_renaming_and_choosing(write_set, load, old, keys, gaps):
    sets = write_set("old/a", old, old), write_set("new/b", ["puppy"], ["puppy"])
    assert unlabelled(load(sets, val=sets, **keys).train) == dict(zip(["old", "new"], gaps))


def test_an_image_in_two_sets_is_labelled_for_the_classes_of_both(write_set, load, tmp_path):
    sets = write_set("old/a", ["cat"], ["cat"] * 2), write_set("new/b", ["dog"], ["dog"] * 2)
    shutil.copy(tmp_path / "old/a1.png", tmp_path / "new/b0.png")
    train = load(sets, val=sets).train
    assert [train.unlabelled_in(index).tolist() for index in range(3)] == [[False, True], [False, False], [True, False]]


def test_detections_of_an_unlabelled_class_count_only_on_its_boxes(write_set, load):
    sets = write_set("old/a", ["cat", "dog", "fox"], ["cat dog fox"]), write_set("new/b", ["dog"], ["dog"])
    val = load(sets, val=sets, rename={"cat": "pet", "dog": "pet"}).val
    far = [60, 30, 20, 20]
    rows = [(0, 0, far, True), (0, 1, far, True), (1, 1, BOX, False), (1, 0, far, False), (1, 0, BOX, True)]
    *detections, expected = map(np.array, zip(*rows))
    assert val.are_scored(*detections[:2], detections[2].astype(float)).tolist() == expected.tolist()


@pytest.mark.parametrize(("classes", "expected"), [(["dog"], 1), (["cat", "dog"], 0.5)])
def test_a_false_detection_lowers_the_score_only_where_its_class_is_labelled(write_set, load, classes, expected):
    sets = write_set("old/a", ["cat"], ["cat"]), write_set("new/b", classes, ["dog"])
    cats = Results(np.array([0, 1]), np.array([0, 0]), np.array([BOX, BOX], float), np.array([0.8, 0.9]))
    assert score(load(sets, val=sets).val, cats).metrics["per_class"]["cat"] == pytest.approx(expected)


def test_data_classes_keeps_a_class_of_the_starting_weights(write_set, seen):
    config = DataConfig(train=write_set("new/b", ["dog", "fox"], ["fox"] * 9), classes=("cat", "fox", "dog"))
    splits = load_splits(config, 0, starting_classes=["bird", "cat"])
    assert splits.train.classes == splits.val.classes == ("cat", "fox", "dog")
    assert splits.train.category_ids == (2, 1, 0) and seen(splits.train)[0][0][0] == "fox"
    assert unlabelled(splits.train) == {"new": "cat"}
    assert list(load_val(config, splits.train.classes)[0].paths) == list(splits.val.paths)
    with pytest.raises(UserError, match=r"has no class cat\. It and the starting weights have dog, fox, bird"):
        load_splits(config, 0, starting_classes=["bird"])


def test_keys_may_name_a_class_that_only_val_has(write_set, load, seen):
    train, val = write_set("a/a", ["bolt"], ["bolt"]), write_set("b/b", ["object", "nut"], ["object nut"])
    splits = load(train, val=val, rename={"object": "bolt"}, classes=("bolt", "nut"))
    assert splits.train.classes == ("bolt",) and seen(splits.val) == [[("bolt", [10, 10, 40, 30])]]
    assert "count as missed: nut (1 boxes)" in "\n".join(splits.problems)
    with pytest.raises(UserError, match=r"has no class objet\. It has bolt, object, nut"):
        load(train, val=val, rename={"objet": "bolt"})


@pytest.fixture
def grown(write_set):
    """A set with its own val split, and one without that brings a class."""
    write_set("old/val", ["cat"], ["cat"] * 2)
    return write_set("old/train", ["cat"], ["cat"] * 6), write_set("new/b", ["fox"], ["fox"] * 4)


def test_a_new_class_gets_val_images_from_its_own_set(grown, load):
    splits = load(grown)
    assert unlabelled(splits.val) == {"old": "fox", "new": "cat"}
    assert len(splits.train) + len(splits.val) == 12 and not set(splits.train.paths) & set(splits.val.paths)
    assert list(load_val(DataConfig(train=grown), ["cat", "fox"])[0].paths) == list(splits.val.paths)


@pytest.mark.parametrize("keys", [{"val": "old/val.json"}, {"holdout": "name"}, {"holdout": "seed"}])
def test_a_named_val_and_an_earlier_runs_stay_as_they_are(grown, load, keys):
    splits = load(grown, **keys)
    assert (len(splits.train), len(splits.val)) == (10, 2)
    assert "val: classes with no boxes in val, which are not scored: fox" in splits.problems


@pytest.mark.parametrize("stem", "abcdef")
def test_a_held_out_tenth_has_every_class_that_can_spare_an_image(write_set, load, seen, stem):
    splits = load(write_set(f"set/{stem}", ["cat", "fox"], ["cat"] * 20 + ["fox"] * 5))
    assert all({name for ((name, _),) in seen(split)} == {"cat", "fox"} for split in (splits.train, splits.val))


def test_an_image_that_moves_to_val_takes_its_copies_along(grown, load, tmp_path):
    for number in (0, 2):
        shutil.copy(tmp_path / f"new/b{number}.png", tmp_path / f"new/b{number + 1}.png")
    splits = load(grown)
    train, val = ({one.path(index).read_bytes() for index in range(len(one))} for one in (splits.train, splits.val))
    assert len(splits.val) == 4 and not train & val


def test_data_images_serves_the_merged_sets_that_lack_theirs(write_set, write_yolo, write, write_image, load):
    write_set("old/val", ["cat"], ["cat"]), write_image("photos/val0.png")
    write_yolo("yolo/labels/c", image="yolo/images/c.png"), write("yolo/classes.txt", "cat")
    sets = write_set("old/train", ["cat"], ["cat"]), write_set("new/train", ["cat"], ["cat"], images="photos"), "yolo"
    splits = load((sets[0], sets[2], shutil.move(sets[1], sets[1].replace("train.json", "b.json"))), images="photos")
    assert list(unlabelled(splits.val)) == ["old"]
    assert [splits.train.path(index).parent.name for index in range(3)] == ["old", "images", "photos"]
