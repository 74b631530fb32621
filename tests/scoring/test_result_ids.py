import json

import pytest

from detector.config.data import DataConfig
from detector.datasets.splits import load_val
from detector.errors import UserError
from detector.scoring.results import open_results, read_results

BOX = [10, 20, 40, 40]


@pytest.fixture
def read(tmp_path):
    """The image and category of each row, against a.jpg with the first class and sub/b.jpg with the second."""

    def read(rows, ids=(0, 1, 2), numbering="auto", **keys):
        content = {
            "images": [{"id": 2, "file_name": "a.jpg"}, {"id": 1, "file_name": "sub/b.jpg"}],
            "categories": [{"id": id, "name": name} for id, name in zip(ids, ("cat", "dog", "fox"))],
            "annotations": [{"image_id": 2 - i, "category_id": ids[i], "bbox": BOX} for i in (0, 1)],
        }
        (tmp_path / "val.json").write_text(json.dumps(content))
        (tmp_path / "results.json").write_text(json.dumps([{"bbox": BOX, "score": 0.9} | row for row in rows]))
        val, _ = load_val(DataConfig(val=str(tmp_path / "val.json"), **keys), None)
        found = read_results(open_results(tmp_path / "results.json"), val, numbering)
        return list(zip(found.images.tolist(), found.categories.tolist()))

    return read


def numbered(*numbers):
    return [{"image_id": 2 - index, "category_id": number} for index, number in enumerate(numbers)]


@pytest.mark.parametrize(
    ("ids", "numbers"),
    [((0, 1, 2), (0, 1)), ((0, 1, 2), (1, 2)), ((0, 1), (1, 2)), ((1, 2), (0, 1)), ((3, 17, 90), (1, 2))],
)
def test_the_numbering_is_told_from_the_boxes(read, ids, numbers):
    assert read(numbered(*numbers), ids) == [(0, 0), (1, 1)]


def test_a_model_that_is_just_wrong_stays_wrong(read):
    assert read(numbered(1)) == [(0, 1)]
    assert read(numbered(1, 1)) == [(0, 1), (1, 1)]
    assert read(numbered(1, 2), numbering="ids") == [(0, 1), (1, 2)]


def test_without_evidence_the_remedy_is_named(read):
    rows = [row | {"bbox": [70, 0, 5, 5]} for row in numbered(1, 2)]
    with pytest.raises(UserError, match="numbering=from_0 or from_1") as refusal:
        read(rows, (0, 1))
    assert "remove" not in str(refusal.value).lower()
    assert read(rows, (0, 1), "from_1") == [(0, 0), (1, 1)]


def test_rows_as_predict_writes_them_match_by_name(read):
    names = [
        ("val/a.jpg", "cat"),
        ("val/sub/b.jpg", "dog"),
        ("train/b.jpg", "dog"),
        ("c.jpg", "dog"),
        ("val/a.jpg", "ox"),
    ]
    rows = [{"image_id": 1, "category_id": 2, "file_name": file, "category_name": name} for file, name in names]
    assert read(rows) == [(0, 0), (1, 1)]
    with pytest.raises(UserError, match=r"no file_name, such as c\.jpg"):
        read(rows[3:4])
    with pytest.raises(UserError, match=r"all fit a\.jpg"):
        read([rows[0], rows[0] | {"file_name": "train/a.jpg"}])


def test_rows_of_classes_that_are_not_chosen_are_left_out(read):
    assert read(numbered(0, 1), classes=("dog",)) == [(1, 0)]


def test_thousands_of_images_of_one_name_are_told_apart_by_their_folders(tmp_path):
    images = [{"id": index, "file_name": f"{index}/images/0001.png"} for index in range(3000)]
    box = {"image_id": 0, "category_id": 1, "bbox": BOX}
    content = {"images": images, "categories": [{"id": 1, "name": "cat"}], "annotations": [box]}
    rows = [box | {"score": 1, "file_name": f"copy/{index}/images/0001.jpg"} for index in reversed(range(3000))]
    (tmp_path / "val.json").write_text(json.dumps(content))
    (tmp_path / "results.json").write_text(json.dumps(rows))
    val, _ = load_val(DataConfig(val=str(tmp_path / "val.json")), None)
    assert read_results(open_results(tmp_path / "results.json"), val).images.tolist() == list(reversed(range(3000)))
