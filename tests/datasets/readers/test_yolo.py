import pytest

from detector.errors import UserError

NAMES = "names: [cat, dog]\n"


@pytest.fixture
def export(write, write_image):
    """Write the clean set with a.jpg in train and b.jpg in val."""

    def export(settings, train="train/{}", val="valid/{}"):
        write("set/data.yaml", settings)
        write(f"set/{train.format('labels')}/a.txt", f"0 0.25 {1 / 3} 0.3 {1 / 3}\n1 0.605 {25 / 60} 0.2 {2 / 3}\n")
        write(f"set/{val.format('labels')}/b.txt", "1 0.5 0.5 1 1")
        write_image(f"set/{train.format('images')}/a.jpg"), write_image(f"set/{val.format('images')}/b.JPG")

    return export


@pytest.mark.parametrize(
    "settings",
    [
        "train: train/images\nval: valid/images\n",
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 2\n",
        "train: C:\\Users\\me\\train\\images\r\nval: /gone/set/valid/images\r\n",
        "path: ../datasets/gone\ntrain: [train]\nvalid: valid\n",
        "train: train/images\nval:\n",
    ],
)
@pytest.mark.parametrize("path", ["set", "set/data.yaml", "set/train", "set/train/images"])
def test_an_export_is_found_however_it_is_named(export, load, seen, clean, settings, path):
    export(settings + NAMES)
    splits = load(path)
    assert seen(splits.train) + seen(splits.val) == clean
    assert splits.val.category_ids == (0, 1)


def test_splits_under_images_and_lists_of_images(export, write, write_image, load, seen, clean):
    export("train: images/train\nval: val.txt\nnames:\n  1: dog\n  0: cat\n", "{}/train", "{}/val")
    write("set/val.txt", "/gone/images/val/b.JPG\r\n\r\n")
    write_image("set/images/val/unlisted.jpg")
    splits = load("set")
    assert seen(splits.train) + seen(splits.val) == clean
    unscored, unused = splits.problems
    assert unscored.endswith("not scored: cat") and "unlisted.jpg" in unused


def test_a_class_list_in_place_of_the_yaml_file(write, write_image, load, seen, clean):
    write("classes.txt", "cat\ndog\n"), write("b.txt", "1 0.5 0.5 1 1"), write_image("b.png")
    assert seen(load(".").train) == clean[1:]


def test_a_validation_folder_that_the_export_lacks_is_held_out(write, write_image, load):
    write("data.yaml", "train: ../train/images\nval: ../valid/images\n" + NAMES)
    for name in "abc":
        write(f"train/labels/{name}.txt", "0 .5 .5 .1 .1"), write_image(f"train/images/{name}.jpg")
    splits = load("data.yaml")
    assert (len(splits.train), len(splits.val)) == (2, 1)


def test_class_names_stay_text_and_tags_run_nothing(export, load, tmp_path):
    tag = f"download: !!python/object/apply:os.mkdir ['{tmp_path}/ran']\n"
    export("train: train\nval: valid\nnames: [no, 007, null, 1.10, 猫]\n" + tag)
    assert load("set").train.classes == ("no", "007", "null", "1.10", "猫")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "row",
    [
        "\ufeff1.0\t0.5\t0.5\t1\t1\r\n\r\n",
        "1 0,5 0,5 1,0 1,0",
        "1,0.5,0.5,1,1",
        '"1"; "0.5"; "0.5"; "1"; "1"',
        "1 5e-1 .5 1 1 0.93 # a note",
        "1 0 0 1 0 0.5 1",
    ],
)
def test_spellings_of_a_row(export, write, load, seen, clean, row):
    export("train: train\nval: valid\n" + NAMES)
    write("set/valid/labels/b.txt", row)
    assert seen(load("set").val) == clean[1:]


def test_keypoints_are_not_a_polygon(export, write, load, seen, clean):
    export("train: train\nval: valid\nkpt_shape: [1, 2]\n" + NAMES)
    write("set/valid/labels/b.txt", "1 0.5 0.5 1 1 0.2 0.2")
    assert seen(load("set").val) == clean[1:]


def test_images_without_labels_and_labels_without_images(export, write, write_image, load):
    export("train: train\nval: valid\n" + NAMES)
    write_image("set/train/images/bare.jpg"), write("set/train/labels/lost.txt", "0 .5 .5 .1 .1")
    splits = load("set")
    assert len(splits.train) == 2
    assert "lost.txt" in splits.problems[0] and "background: 1 (bare.jpg)" in splits.problems[1]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("train/labels/a.txt", "\n2 .5 .5 .1 .1", "a.txt, line 2: class 2 is not among the 2"),
        ("train/labels/a.txt", "0.5 .5 .5 .1 .1", "a.txt, line 1: class 0.5"),
        ("train/labels/a.txt", "0 .5 .5 .1", "a.txt, line 1: .*4 numbers"),
        ("train/labels/a.txt", "0 .5 nan .1 .1", "a.txt, line 1: 'nan'"),
        ("train/labels/a.txt", "0 50 30 20 20", "(?s)no boxes to train on.*may be pixels"),
        ("data.yaml", "train: train\nnc: 3\n" + NAMES, "data.yaml: nc is 3"),
        ("data.yaml", "train: train\nnames: {0: cat, 0: dog}", "data.yaml.*line 2: the key 0 has two values"),
        ("data.yaml", "train: train\n", "data.yaml: 'names' must list"),
        ("data.yaml", "train: gone\n" + NAMES, "data.yaml: 'train: gone' is not found"),
        ("data.yaml", "train: {a: b}\n" + NAMES, "data.yaml: 'path' must be"),
        ("data.yaml", "names: " + "[" * 50, "data.yaml is not valid YAML"),
    ],
    ids=range(11),
)
def test_bad_files_are_named(export, write, load, name, text, message):
    export("train: train\nval: valid\n" + NAMES)
    write(f"set/{name}", text)
    with pytest.raises(UserError, match=message):
        load("set")


def test_a_path_in_another_letter_case(write, write_yolo, load):
    write_yolo("train/labels/a", image="train/images/a.png"), write("data.yaml", f"train: Train\\Images\n{NAMES}")
    assert load(".").train.path(0).name == "a.png"
