import pytest
import yaml

from detector.config.data import DataConfig
from detector.datasets.splits import load_val
from detector.errors import UserError

BOX = [10, 20, 50, 60]


def test_sets_are_merged_by_class_name(coco, load_coco, write, write_yolo, load, seen, clean):
    load_coco(coco), write("more/classes.txt", "fox\ncat"), write_yolo("more/a", 1), write_yolo("more/b", 0)
    splits = load(("set.json", "more"), val="set.json")
    assert seen(splits.train) == [*clean, [("cat", BOX)], [("fox", BOX)]]
    assert (splits.train.classes, splits.train.category_ids) == (("cat", "dog", "fox"), (1, 2, 3))
    assert len({splits.train.image_id(index) for index in range(4)}) == 4


def test_each_set_brings_its_own_validation_split(write_voc, load, seen):
    for folder, name in (("one", "cat"), ("two", "dog")):
        write_voc(f"{folder}/train/a", name), write_voc(f"{folder}/val/a", name)
    splits = load(("one", "two"))
    assert seen(splits.train) == seen(splits.val) == [[("cat", BOX)], [("dog", BOX)]]
    assert splits.val.path(1).parts[-3:] == ("two", "val", "a.png")


def test_renaming_merges_and_keeps_the_ids(coco, load_coco, seen, clean):
    train, _ = load_coco(coco, rename={"cat": "pet", "dog": "pet"})
    assert seen(train) == [[("pet", box) for _, box in image] for image in clean]
    assert train.categories == ((1, "pet", (2,)),)
    assert load_coco(coco, rename={"cat": "dog", "dog": "cat"})[0].classes == ("dog", "cat")


def test_a_subset_counts_what_it_leaves_out(coco, load_coco, seen, clean):
    train, problems = load_coco(coco, rename={"cat": "tiger"}, classes=("tiger",))
    assert seen(train) == [[("tiger", clean[0][0][1])], []]
    assert "left out by data.classes: 2 (first: dog)" in problems
    val, _ = load_val(DataConfig(val=str(train.source), classes=("fox", "dog")), ["fox", "dog"])
    assert (val.category_ids, len(val.boxes)) == ((None, 2), 2)
    assert load_coco(coco, classes=("dog", "cat"))[0].category_ids == (2, 1)


@pytest.mark.parametrize("keys", [{"classes": ("Cat",)}, {"rename": {"Cat": "x"}}])
def test_an_unknown_name_is_refused(coco, load_coco, keys):
    with pytest.raises(UserError, match=rf"data\.{next(iter(keys))}: .* no class Cat\. It has cat, dog"):
        load_coco(coco, **keys)


def test_a_background_category_is_pointed_out(coco, load_coco):
    coco["categories"].append({"id": 0, "name": "_background_"})
    assert "background categories, kept as a class" in load_coco(coco)[1]


def test_names_on_the_command_line_stay_text(run):
    keys = "data.train=[a b,été/1.json]", "data.classes=[007,no,猫,'#']", "data.rename={0:no,big dog: 猫,'a,b': c}"
    data = yaml.safe_load(run("check-data", "--cfg", "job", *keys))["data"]
    assert (data["train"], data["classes"]) == (["a b", "été/1.json"], ["007", "no", "猫", "#"])
    assert data["rename"] == {"0": "no", "big dog": "猫", "a,b": "c"}
    assert "data.rename needs a name" in run("check-data", "data.rename={cat}", status=2)
