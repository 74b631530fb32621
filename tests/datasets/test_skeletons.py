import numpy as np
import pytest

from detector.config.data import DataConfig
from detector.datasets.annotations import Wanted
from detector.datasets.skeletons import Skeleton
from detector.datasets.splits import load_splits
from detector.errors import UserError

CAT, DOG = [[15, 15, 2], [35, 25, 1]], [[5, 6, 2], [0, 0, 0]]


@pytest.fixture
def posed(coco, write_image):
    write_image("a.jpg"), write_image("b.jpg")
    for category in coco["categories"]:
        category.update(keypoints=["nose", "tail"], skeleton=[[1, 2]])
    coco["annotations"][0]["keypoints"] = np.ravel(CAT).tolist()
    coco["annotations"][1]["keypoints"] = [5, 6, 2, 70, 70, 0]
    return coco


@pytest.fixture
def points(write, load_with):
    def points(content, **keys):
        write("set.json", content)
        return load_with("keypoints", "set.json", **keys)

    return points


def test_points_follow_their_objects(posed, points):
    split, _ = points(posed)
    assert split.keypoints.tolist() == [CAT, [[0] * 3] * 2, DOG]
    assert split.skeleton == Skeleton(("nose", "tail"))
    assert split.target_objects(1)["keypoints"].tolist() == [DOG]
    assert points(posed, classes=("cat",))[0].keypoints.tolist() == [CAT]


def test_without_the_key_a_note_names_it(posed, load_coco):
    posed["annotations"][2]["keypoints"] = [0, 0, "x"]
    split, notes = load_coco(posed)
    assert split.keypoints is None
    assert "(model.keypoints=true learns them): 2" in notes


def test_each_class_may_have_its_own_points(posed, points):
    posed["categories"][0].update(keypoints=["a", "b"], flip_idx=[1, 0], sigmas=[0.1, 0.2])
    posed["categories"][1].update(flip_idx=[0, 1], sigmas=[0.3, 0.4])
    split, _ = points(posed)
    assert split.skeleton == Skeleton(("a", "b", "nose", "tail"), (1, 0, 2, 3), (0.1, 0.2, 0.3, 0.4))
    assert split.keypoints[[0, 2]].tolist() == [CAT + [[0] * 3] * 2, [[0] * 3] * 2 + DOG]


def test_an_object_of_only_points_gets_their_box(posed, points):
    for row in posed["annotations"][:2]:
        del row["bbox"], row["area"]
    assert points(posed)[0].boxes[[0, 2]].tolist() == [[15, 15, 20, 10], [4, 5, 2, 2]]


def test_sets_and_splits_are_matched_by_name(posed, write, write_image, tmp_path):
    write("one.json", posed), write_image("c.jpg"), write_image("d.jpg")
    posed["images"][0]["file_name"], posed["images"][1]["file_name"] = "c.jpg", "d.jpg"
    for category in posed["categories"]:
        category["keypoints"] = ["Tail", "nose"]
    write("two.json", posed)

    def load(**keys):
        return load_splits(DataConfig(root=str(tmp_path), **keys), 0, wanted=Wanted(keypoints=True))

    assert load(train="one.json", val="two.json").val.keypoints[0].tolist() == CAT[::-1]
    held = load(train=("one.json", "two.json"))
    found = {
        split.path(index).name: split.target_objects(index)["keypoints"][0].tolist()
        for split in (held.train, held.val)
        for index in range(len(split))
    }
    assert found == {"a.jpg": CAT, "b.jpg": DOG, "c.jpg": CAT[::-1], "d.jpg": DOG[::-1]}
    for category in posed["categories"]:
        category["keypoints"] = ["left", "right"]
    write("two.json", posed)
    with pytest.raises(UserError, match="are not the model's 2"):
        load(train="one.json", val="two.json")


@pytest.mark.parametrize(
    ("row", "category", "message"),
    [
        ({"keypoints": [1, 2, 2]}, {}, "has 1 keypoints, but its category has 2"),
        ({"keypoints": [1, 2, 3, 4]}, {}, "x, y and a visibility"),
        ({}, {"flip_idx": [1, 1]}, "flip_idx must swap pairs"),
        ({}, {"sigmas": [0.1]}, "sigmas must be 2"),
    ],
)
def test_faults_are_named(posed, points, row, category, message):
    posed["annotations"][0].update(row), posed["categories"][0].update(category)
    with pytest.raises(UserError, match=message):
        points(posed)


def test_a_set_without_points_is_refused(coco, write_image, points):
    write_image("a.jpg"), write_image("b.jpg")
    with pytest.raises(UserError, match="no keypoints to train on"):
        points(coco)


def test_a_folder_gives_its_file_of_keypoints(posed, write, load_with):
    write("annotations/person_keypoints_all.json", posed)
    write("annotations/instances_all.json", posed | {"categories": [], "annotations": []})
    assert load_with("keypoints", ".")[0].keypoints[0].tolist() == CAT
