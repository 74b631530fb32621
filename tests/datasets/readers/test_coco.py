import copy
import json
import pickle
import random

import numpy as np
import pytest
from pycocotools import mask as masks

from detector.errors import UserError


def test_a_clean_file_has_no_problems(coco, load_coco, seen, clean):
    train, problems = load_coco(coco)
    assert (seen(train), problems, train.category_ids) == (clean, "", (1, 2))
    assert train.sizes.tolist() == [[60, 100]] * 2


def test_annotations_are_flat_and_survive_pickling(coco, load_coco, seen, clean):
    coco["images"][0]["id"] = coco["annotations"][0]["image_id"] = coco["annotations"][2]["image_id"] = "é"
    train = pickle.loads(pickle.dumps(load_coco(coco)[0]))
    assert (seen(train), train.image_id(0), train.image_id(1)) == (clean, "é", 2)
    fields = vars(train) | {f"objects.{name}": column for name, column in train.objects.items()}
    containers = {name for name, value in fields.items() if isinstance(value, list | tuple | dict)}
    assert containers <= {"classes", "categories", "category_ids", "left_out", "gaps", "objects", "skeleton"}
    assert not any(value.dtype.hasobject for value in fields.values() if isinstance(value, np.ndarray))


@pytest.mark.parametrize("ids", [(0, 1), (7, 900), ("0", "1"), ("9", "10"), (-1, 2**70), ("n01", "n02")])
def test_any_category_ids_are_mapped_and_kept(coco, load_coco, seen, clean, ids):
    for category in coco["categories"]:
        category["id"] = ids[category["id"] - 1]
    for row in coco["annotations"]:
        row["category_id"] = ids[row["category_id"] - 1]
    coco["categories"].reverse()
    train, _ = load_coco(coco)
    assert (seen(train), train.classes, train.category_ids) == (clean, ("cat", "dog"), ids)


@pytest.mark.parametrize("parent", ["pets", "cat"])
def test_a_parent_without_boxes_is_not_a_class(coco, load_coco, parent):
    coco["categories"].append({"id": 3, "name": "fox"})
    coco["categories"] = [{"id": 0, "name": parent, "supercategory": "none"}] + [
        category | {"supercategory": parent} for category in coco["categories"]
    ]
    train, problems = load_coco(coco)
    assert (train.classes, train.category_ids) == (("cat", "dog", "fox"), (1, 2, 3))
    assert f"parent, left out: 1 ({parent})" in problems


def test_a_parent_with_boxes_and_a_class_that_is_its_own_parent_stay(coco, load_coco):
    coco["categories"][1]["supercategory"] = "cat"
    coco["categories"].append({"id": 0, "name": "person", "supercategory": "person"})
    assert load_coco(coco)[0].classes == ("person", "cat", "dog")


def test_untidy_ids_and_numbers_read_as_the_clean_file(coco, load_coco, seen, clean):
    coco["images"][0] |= {"id": "1", "width": "100", "height": 60.0}
    coco["categories"] += [{"id": "2", "name": "dog "}, {"id": 5, "name": "dog"}]
    coco["annotations"][0] |= {"id": 0, "category_id": "1", "bbox": ["10", "1e1", " 30", "20,0"], "iscrowd": "False"}
    coco["annotations"][1] |= {"id": 3, "image_id": "2", "category_id": 5.0, "area": float("nan")}
    train, problems = load_coco(coco)
    assert (seen(train), train.image_id(0), train.category_ids) == (clean, "1", (1, 2))
    for count in ("read once: 1", "merged into it: 1", "renumbered: 2", "as text, converted: 6", "their box's: 1"):
        assert problems.count(count) == 1


def test_missing_fields_are_filled_in(coco, load_coco, seen, clean):
    for row in coco["annotations"]:
        del row["area"], row["iscrowd"], row["id"]
    del coco["images"][0]["width"], coco["images"][1]["height"]
    train, problems = load_coco(coco)
    assert (seen(train), train.areas.tolist()) == (clean, [600, 800, 6000])
    for count in ("given their box's: 3", "single objects: 3", "without a size, measured: 2"):
        assert count in problems


@pytest.mark.parametrize("form", ["polygons", "flat", "points", "runs", "compressed"])
def test_a_segmentation_gives_the_box(coco, load_coco, seen, clean, form):
    mask = np.zeros((60, 100), np.uint8, order="F")
    mask[10:30, 10:40] = 1
    coco["annotations"][0] |= {"bbox": []}
    coco["annotations"][0]["segmentation"] = {
        "polygons": [[10, 10, 20, 10, 20, 20], [30, 20, 40, 30, 30, 30]],
        "flat": [10, 10, 40, 10, 25, 30],
        "points": [[10, 10], [40, 10], [25, 30]],
        "runs": {"size": [60, 100], "counts": [610, *[20, 40] * 29, 20, 3630]},
        "compressed": {"size": [60, 100], "counts": masks.encode(mask)["counts"].decode()},
    }[form]
    train, problems = load_coco(coco)
    assert seen(train) == clean
    assert "only a segmentation" in problems


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("images", {"id": "1"}, r"images\[1\].*same id as images\[0\]"),
        ("images", {"id": None}, r"images\[1\].*needs an id"),
        ("categories", {"id": 1}, r"categories\[1\].*'dog'.*also 'cat'"),
        ("annotations", {"category_id": None}, r"annotations\[1\] with id 2 has no category_id"),
        ("annotations", {"category_id": 9}, r"annotations\[1\].*category_id 9.*1, 2"),
        ("annotations", {"image_id": None}, r"annotations\[1\].*no image_id"),
        ("annotations", {"image_id": 9}, r"annotations\[1\].*image_id 9"),
        ("annotations", {"bbox": [1, 2, 3]}, r"annotations\[1\].*needs a bbox"),
        ("annotations", {"bbox": None, "segmentation": []}, r"annotations\[1\].*no bbox"),
        ("annotations", {"bbox": [1, 2, 3, float("nan")]}, r"annotations\[1\].*bad bbox"),
        ("annotations", {"bbox": [1, 2, 3, "1,234"]}, r"annotations\[1\].*'1,234'"),
        ("annotations", {"iscrowd": "maybe"}, r"annotations\[1\].*bad iscrowd"),
    ],
)
def test_what_is_ambiguous_is_refused_with_file_and_record(coco, load_coco, part, change, message):
    coco[part][1] |= change
    with pytest.raises(UserError, match=f"set.json: .*{message}"):
        load_coco(coco)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ('{"images": [\n', "line 2"),
        ("[]", "not a COCO annotation file"),
        ('{"images": []}', "lists no images"),
        ('{"images": [3]}', r"images\[0\] must be a record"),
        ('{"images": ' + "[" * 200_000, "nested more than 100 levels"),
    ],
    ids=range(6),
)
def test_other_files_are_refused(load_coco, text, message):
    with pytest.raises(UserError, match=message):
        load_coco(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings(coco, load_coco, encoding):
    coco["categories"][0]["name"] = "chèvre"
    text = json.dumps(coco, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    assert load_coco(text, encoding)[0].classes == ("chèvre", "dog")


def test_boxes_are_clipped_then_dropped_for_training_only(coco, load_coco, seen):
    boxes = [[-5, 50, 20, 20], [10, 10, 0, 5], [100, 0, 5, 5], [30, 70, 10, 5], [1, 1, 5, 5]]
    coco["annotations"] = [coco["annotations"][0] | {"id": i, "bbox": box} for i, box in enumerate(boxes, 1)]
    coco["annotations"][-1]["iscrowd"] = 1
    train, problems = load_coco(coco)
    assert (seen(train), train.boxes.tolist()) == ([[("cat", [0, 50, 15, 60])], []], boxes)
    assert train.targets(1)[0].shape == (0, 4)
    for count in ("clipped for training: 1", "not trained on: 3", "kept as background: 1 (b.jpg)"):
        assert count in problems


@pytest.mark.parametrize(("box", "hint"), [([60, 30, 90, 50], "look like xyxy"), ([0.5, 0.5, 0.2, 0.3], "normalised")])
def test_another_box_convention_is_named(coco, load_coco, box, hint):
    for row in coco["annotations"]:
        row["bbox"] = box
    assert hint in load_coco(coco)[1]


def test_any_value_anywhere_is_read_or_refused(coco, load_coco):
    values = [
        None,
        True,
        -1,
        0,
        1.5,
        10**400,
        1e300,
        float("inf"),
        "",
        "x",
        "\ud800",
        "\0",
        [],
        [[]],
        [1] * 4,
        {"a": 1},
    ]
    chance, read = random.Random(0), 0
    for _ in range(300):
        content = copy.deepcopy(coco)
        record = chance.choice([content, *content["images"], *content["categories"], *content["annotations"]])
        record[chance.choice([*record, "segmentation", "supercategory"])] = chance.choice(values)
        try:
            train, problems = load_coco(json.dumps(content))
        except UserError as error:
            assert "set.json" in str(error)
            continue
        read += 1
        assert np.isfinite(train.boxes).all() and np.isfinite(train.areas).all()
        assert (problems + "".join(train.classes)).encode()
    assert 50 < read < 250


def test_an_image_that_predict_did_not_finish_is_left_out(coco, load_coco, seen, clean):
    coco["images"][1] = {"id": 2, "file_name": "?", "unfinished": True}
    assert seen(load_coco(coco)[0]) == clean[:1]


@pytest.mark.parametrize(
    ("singles", "masks", "attributes", "crowds"),
    [
        (1, 1, {"occluded": False}, 0),  # from CVAT
        (0, 2, None, 0),  # nothing but masks
        (1, 1, None, 1),
        (12, 1, None, 1),
        (12, 1, {"occluded": False}, 1),  # COCO's own, after a trip through CVAT
    ],
)
def test_masks_that_are_plainly_single_objects_are_no_crowds(coco, load_coco, singles, masks, attributes, crowds):
    row = coco["annotations"][0] | {"attributes": attributes}
    mask = row | {"iscrowd": 1, "segmentation": {"size": [60, 100], "counts": [610, 20, 5370]}}
    coco["annotations"] = [row] * singles + [mask] * masks + coco["annotations"][1:]
    assert load_coco(coco)[0].crowds.sum() == crowds
    assert load_coco(coco, crowds="ignore")[0].crowds.sum() == masks


def test_among_single_masks_a_rare_class_is_no_crowd(coco, load_coco):
    mask = coco["annotations"][0] | {"iscrowd": 1, "segmentation": {"size": [60, 100], "counts": [610, 20, 5370]}}
    coco["annotations"] = [mask | {"category_id": coco["categories"][place]["id"]} for place in (0, 0, 1)]
    assert load_coco(coco)[0].crowds.tolist() == [False] * 3
