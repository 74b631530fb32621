import pytest

from tests.datasets.readers.common import BOX

pytestmark = pytest.mark.usefixtures("two_images")


def kitti(name="cat", box="10.00 20.00 50.00 60.00"):
    return f"{name} 0.00 0 -1.57 {box} 1.50 1.60 3.60 -0.60 1.70 46.70 -1.59\n"


@pytest.mark.parametrize("path", [".", "labels", "labels/a.txt"])
def test_kitti(write, whole, path):
    write("labels/a.txt", kitti() + kitti("traffic light").replace("\n", " 0.9\r\n")), write("labels/b.txt", "")
    write("labels/README.txt", "Labelled in May.")
    assert whole(path)[0] == [[("cat", BOX), ("traffic light", BOX)], []]


@pytest.mark.parametrize("crowds", ["ignore", "objects"])
def test_dont_care_is_a_crowd_of_every_class(write, load, seen, crowds):
    write("labels/a.txt", kitti("DontCare", "60 0 90 30") + kitti()), write("labels/b.txt", kitti("dog"))
    splits = load(".", val=".", crowds=crowds)
    val = splits.val
    assert (val.classes, seen(val)) == (("cat", "dog"), [[("cat", BOX)], [("dog", BOX)]])
    assert val.boxes[val.crowds].tolist() == [[60, 0, 30, 30]] * 2 and val.box_categories[val.crowds].tolist() == [0, 1]
    assert "DontCare regions" in splits.problems[0] and ": 1 (a)" in splits.problems[0]


@pytest.mark.parametrize("lists", [False, True])
def test_kittis_own_layout(write, write_image, load, lists):
    for stem in ("000000", "000001"):
        (
            write(f"kitti/training/label_2/{stem}.txt", kitti("Car")),
            write(f"kitti/training/calib/{stem}.txt", "P0: 7 0 6"),
        )
        write_image(f"kitti/testing/image_2/{stem}.png"), write_image(f"kitti/training/image_2/{stem}.png")
    if lists:
        write("kitti/ImageSets/train.txt", "000001"), write("kitti/ImageSets/val.txt", "000000")
    splits = load("kitti")
    paths = [split.path(0) for split in (splits.train, splits.val)]
    assert {path.stem for path in paths} == {"000000", "000001"} and all("training" in path.parts for path in paths)
    assert any("own split" in note for note in splits.problems) == lists


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels/a.txt", "My labels\n" + kitti(), "a.txt, line 1 is malformed"),
        ("labels/a.txt", kitti() + "cat 1 2 3", "a.txt, line 2 is malformed: .* but this has 3"),
    ],
    ids=range(2),
)
def test_faults_are_named(refused, name, content, message):
    refused(name, content, message)
