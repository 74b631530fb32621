import pytest

from tests.datasets.readers.common import BOX, ONE_CAT

ROW = "10 20 50 20 50 60 10 60 cat 0"


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("{}/labelTxt", "{}/images"),
        ("{}/labelTxt-v1.5/DOTA", "{}/images"),
        ("{}/annfiles", "{}/images"),
        ("labelTxt/{}", "images/{}"),
        ("labels/{}", "images/{}"),
    ],
)
@pytest.mark.parametrize("with_yaml", [False, True])
def test_layouts(write, write_image, load, seen, labels, images, with_yaml):
    for split in ("train", "val"):
        write(f"{labels.format(split)}/a.txt", f"imagesource:GoogleEarth\r\ngsd:null\r\n{ROW}\r\n")
        write(f"{labels.format(split)}/b.txt", "")
        write_image(f"{images.format(split)}/a.png"), write_image(f"{images.format(split)}/b.png")
    if with_yaml:  # as Roboflow writes
        write("data.yaml", f"train: {images.format('train')}\nval: {images.format('val')}\nnames: [cat]")
    splits = load(".")
    assert seen(splits.train) == seen(splits.val) == ONE_CAT and splits.val.path(0).match(images.format("val") + "/*")


@pytest.mark.parametrize(
    ("row", "name"),
    [(ROW[:-2], "cat"), (ROW.replace(" ", ","), "cat"), (ROW.replace("cat 0", "black cat 1"), "black cat")],
)
def test_spellings_of_a_row(write, write_image, whole, row, name):
    write("labelTxt/a.txt", row), write_image("images/a.png")
    assert whole(".")[0] == whole("labelTxt")[0] == whole("labelTxt/a.txt")[0] == [[(name, BOX)]]


def test_a_fault_is_named(write_image, refused):
    write_image("images/a.png")
    refused("labelTxt/a.txt", f"{ROW}\n1 2 3 4 cat", "a.txt, line 2 .*four corners and a class")
