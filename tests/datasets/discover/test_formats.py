"""A file is told by what it holds, and a refusal names its true cause."""

import pytest

from detector.errors import UserError

BOX = [10, 20, 50, 60]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.fixture
def refusal(load):
    def refusal(path):
        with pytest.raises(UserError) as error:
            load(path)
        return str(error.value)

    return refusal


@pytest.mark.parametrize("name", ["set.txt", "labels.txt", "set.xml", "set.csv", "set.labels"])
def test_coco_under_another_suffix(coco, clean, write, write_image, whole, name):
    write_image("a.jpg"), write_image("b.jpg"), write(name, coco), write("set.data", coco)
    for path in (name, ".", "set.data"):
        assert whole(path)[0] == clean


@pytest.mark.parametrize(
    "text",
    [
        "filename,class,xmin,ymin,xmax,ymax\na.png,cat,10,20,50,60",
        '{"shapes": [{"label": "cat", "points": [[10, 20], [50, 60]], "shape_type": "rectangle"}]}',
        '<annotations><image name="a.png"><box label="cat" xtl="10" ytl="20" xbr="50" ybr="60"/></image></annotations>',
        "<annotation><object><name>cat</name><bndbox><xmin>10</xmin><ymin>20</ymin><xmax>50</xmax><ymax>60</ymax>"
        "</bndbox></object></annotation>",
    ],
    ids=["CSV", "LabelMe", "CVAT", "VOC"],
)
def test_other_formats_saved_as_text(write, write_image, whole, text):
    write_image("a.png"), write("a.txt", text)
    assert whole(".")[0] == whole("a.txt")[0] == [[("cat", BOX)]]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("boxes.txt", "a.png cat 10 20 50 60", "not in a known format"),
        ("boxes.txt", {"frames": [{"rects": []}]}, "JSON, but not in a known format (its first keys: frames, rects)"),
        ("boxes.txt", "<boxes/>", "XML, but not in a known format"),
        ("boxes.txt", "", "empty"),
        ("train.txt", "a.png\nb.png", "a list of images, but no labels were found"),
        ("boxes.json", '{"file": "a.png"}\n{"file": "b.png"}\n', "JSON Lines, which is not read"),
        ("boxes.json", LFS_POINTER, "a Git LFS pointer"),
        ("boxes.csv", LFS_POINTER, "a Git LFS pointer"),
        ("info.labels", LFS_POINTER, "a Git LFS pointer"),
        ("boxes.json", "<!DOCTYPE html><html></html>", "a web page"),
        ("export.zip", "PK\x03\x04", "an archive"),
    ],
    ids=range(11),
)
def test_the_cause_is_named_and_no_edit_is_advised(write, write_image, refusal, name, content, cause):
    write_image("a.png"), write(name, content)
    for path in (name, "."):
        message = refusal(path)
        assert name in message and cause in message
        assert not any(word in message for word in ("VOC split list", "remove", "Correct", "Restore"))


def test_a_folders_label_like_files_are_listed(coco, write, write_image, refusal):
    write_image("a.png"), write("README.txt", "Hello"), write("val/set.json", coco), write("test/set.json", coco)
    write("gt/a.txt", "cat: 1 2"), write("gt/b.txt", "cat: 3 4"), write("meta.json", {"a": 1})
    assert refusal(".").splitlines()[1:-1] == [
        "  test/set.json: COCO labels, but their path says test",
        "  val/set.json: COCO labels, but their path says val",
        "  gt/a.txt and 1 more: not in a known format",
        "  meta.json: JSON, but not in a known format (its first keys: a)",
    ]


def test_a_list_of_which_nothing_is_found_is_not_to_be_edited(write, write_image, refusal):
    write_image("JPEGImages/a.png"), write("ImageSets/Main/train.txt", "a")
    assert "no .xml file for" in refusal(".") and "remove" not in refusal(".")


def test_other_labels_under_a_data_yaml_are_named(write, write_image, refusal):
    write("data.yaml", "train: images\nnames: [plane]"), write_image("images/a.png")
    write("labels/a.txt", "plane" + " 0" * 14)
    assert "a.txt is in the format KITTI" in refusal(".")


def test_comments_in_a_class_list_are_counted(write, write_yolo, whole, refusal):
    write("classes.txt", "# of items\ndog"), write_yolo("a")
    assert "taken as comments and not as classes: 1 (# of items)" in whole(".")[1]
    write_yolo("b", 1)
    assert "start with '# ' are comments" in refusal(".")
