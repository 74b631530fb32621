"""Exports as tools lay them out. Every label under the path is used or counted."""

import shlex

import pytest

from detector.config.data import DataConfig
from detector.datasets.splits import load_val
from detector.errors import UserError

BOX = [10, 20, 50, 60]


@pytest.fixture
def sides(load):
    """For train and val, each image's stem and class, as in "a:cat b:dog"."""

    def text(split):
        names = ["".join(split.classes[label - 1] for label in split.targets(i)[1]) for i in range(len(split))]
        return " ".join(f"{split.path(i).stem}:{name}" for i, name in enumerate(names))

    def sides(path, **keys):
        splits = load(path, **keys)
        return text(splits.train), text(splits.val)

    return sides


@pytest.mark.parametrize("path", [".", "obj.data", "train.txt"])
def test_darknet(write, write_yolo, sides, path):
    write("obj.data", "classes = 2\ntrain = data/train.txt\nvalid=data/valid.txt\nnames = data/obj.names")
    (
        write("obj.names", "cat\ndog"),
        write("train.txt", "data/obj/a.png\ndata/obj/b.png"),
        write("valid.txt", "obj/c.png"),
    )
    write_yolo("obj/a"), write_yolo("obj/b", 1), write_yolo("obj/c", 1)
    assert sides(path) == ("a:cat b:dog", "c:dog")


@pytest.mark.parametrize(
    "lists",
    [{"Train": "a\nb", "Validation": "c"}, {"cat_train": "a.png 1\nb.png -1", "cat_val": "c.png -1", "dog_val": "c 1"}],
)
def test_the_lists_of_cvat_and_vott(write, write_voc, sides, load, lists):
    for stem, name in zip("abc", ("cat", "dog", "dog")):
        write_voc(f"Annotations/{stem}", name, f"JPEGImages/{stem}.png")
    for name, text in lists.items():
        write(f"ImageSets/Main/{name}.txt", text)
    assert sides(".") == ("a:cat b:dog", "c:dog")
    assert "held out by seed" in load(".", holdout="seed").problems[-2]  # as a run of 0.1 has it


@pytest.mark.parametrize(
    "files",
    [
        {"cats/a": None, "dogs/b": None},
        {"labels/a": "data/a.png", "labels/b": "data/b.png"},
        {"Annotations/a": "JPEGImages/a.png", "Annotations/day2/b": "JPEGImages/day2/b.png"},
        {"one/Annotations/a": "one/JPEGImages/a.png", "two/Annotations/b": "two/JPEGImages/b.png"},
        {"xml/cats/a": "images/cats/a.png", "xml/dogs/b": "images/dogs/b.png"},
    ],
)
def test_subfolders(write_voc, write, whole, files):
    for (stem, image), name in zip(files.items(), ("cat", "dog")):
        write_voc(stem, name, image)
    write_voc("outputs/earlier/labels/c"), write("outputs/earlier/detections.json", [])
    found, notes = whole(".")
    assert found == [[("cat", BOX)], [("dog", BOX)]] and "unused" not in notes


def test_folders_in_different_formats_are_not_merged_unasked(write_voc, write_yolo, load):
    write_voc("voc/a"), write_yolo("yolo/a")
    with pytest.raises(UserError, match=r"(?s)could mean any of .*voc.*yolo.*\[A,B\]"):
        load(".")


@pytest.mark.parametrize("format", ["voc", "yolo"])
def test_a_test_split_is_named_by_a_command_that_scores_it(write, write_voc, write_yolo, load, sides, format):
    for stem in ("train/a", "train/b", "test/c"):
        (write_voc if format == "voc" else write_yolo)(f"my set/{stem}")
    if format == "yolo":
        write("my set/data.yaml", "train: train\ntest: test\nnames: [cat]")
    note = load("my set").problems[-1]
    assert "test split (1 images, 1 boxes) is not used" in note
    [command] = shlex.split(note.partition("To score it: ")[2])
    assert sides("my set", val=command.removeprefix("data.val=")) == ("a:cat b:cat", "c:cat")


def test_what_is_not_read_is_counted_and_the_remedy_reads_it(write, write_image, write_voc, write_yolo, load, sides):
    write_voc("a"), write_yolo("b", 1), write_yolo("c"), write("classes.txt", "cat\ndog"), write_image("bare.png")
    write_voc("more/d"), write("old.json", [{"image": "a.png", "annotations": [{"coordinates": {}}]}])
    notes = "\n".join(load(".").problems)
    for words in ("YOLO files", "sets): 2", "Pascal VOC files", "more/d.xml", "CreateML", "entry for, left out: 1"):
        assert words in notes
    assert sides((".", "classes.txt", "more"), val="more")[0] == "a:cat b:dog bare: c:cat d:cat"


def test_xml_among_yolo_labels_is_counted(write, write_voc, write_yolo, load):
    (
        write("data.yaml", "train: images\nnames: [cat]"),
        write_yolo("labels/a", image="images/a.png"),
        write_voc("images/b"),
    )
    assert "Pascal VOC files outside the splits in use" in load("data.yaml").problems[-1]


@pytest.mark.parametrize("name", ["labels.txt", "labels/classes.txt", "pets.names"])
def test_class_lists(write, write_yolo, whole, name):
    write(name, "# my classes\n#\n#1\ndog")
    for stem, label in zip("abc", range(3)):
        write_yolo(f"labels/{stem}", label, f"images/{stem}.png")
    for path in (".", name):
        assert whole(path)[0] == [[("#", BOX)], [("#1", BOX)], [("dog", BOX)]]


def test_without_a_class_list_classes_are_numbers(write_yolo, whole):
    write_yolo("a", 2)
    found, notes = whole(".")
    assert found == [[("2", BOX)]] and "data.rename" in notes
    assert whole(".", rename={2: "dog"})[0] == [[("dog", BOX)]]


def test_class_lists_that_disagree(write, write_yolo, sides, load):
    for split, names in (("train", "cat\ndog"), ("val", "dog\ncat")):
        write(f"labels/{split}/classes.txt", names), write_yolo(f"labels/{split}/a", image=f"images/{split}/a.png")
    assert sides(".") == ("a:cat", "a:dog")
    write("data.yaml", "train: images/train\nval: images/val\nnames: [cat, dog]")
    [note] = load(".").problems
    assert "val/classes.txt calls class 0 'dog', not 'cat'" in note


@pytest.mark.parametrize("keypoints", ["0.2 0.4 2", "0.2 0.4 2 0.4 0.6 1", "0.2 0.4 2.000000 0 0 0"])
def test_keypoints_without_kpt_shape(write_yolo, whole, keypoints):
    write_yolo("a", row=f"0.3 {2 / 3} 0.4 {2 / 3} {keypoints}")
    assert whole(".")[0] == [[("0", BOX)]]


def test_a_polygon_along_the_edge_is_not_keypoints(write, write_image, whole):
    write("a.txt", "0 0 0 .5 0 1 0 1 1 0 1\n0 .1 .5 .2 .5 .3 .5 .5 .75 .1 .75"), write_image("a.png")
    assert whole(".")[0] == [[("0", [0, 0, 100, 60]), ("0", [10, 30, 50, 45])]]


def test_a_folder_of_images_means_the_annotations_of_its_name_beside_it(shapes):
    by_folder, by_file = (load_val(DataConfig(val=str(shapes / name)), None)[0] for name in ("val", "val.json"))
    assert by_folder.source == shapes / "val.json" and len(by_folder.boxes) == len(by_file.boxes) > 0
