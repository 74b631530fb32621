import pytest
import torch

from detector.errors import UserError
from detector.loading.decoding import DecodedImage, decode_image
from detector.portable.pixels import ReadOptions


@pytest.mark.parametrize(
    ("written", "real"),
    [
        ("sub\\c.jpg", "sub/c.jpg"),
        ("C:\\Users\\me\\sub\\c.jpg", "sub/c.jpg"),
        ("/gone/away/c.jpg", "c.jpg"),
        ("c.jpg", "c.JPG"),
        ("c.png", "c.jpg"),
        ("c.rf.1", "c.rf.1.jpg"),
        ("my%20photo.jpg", "my photo.jpg"),
        ("caf\u00e9 猫.jpg", "cafe\u0301 猫.jpg"),
    ],
)
def test_images_are_found(coco, load_coco, write_image, written, real):
    coco["images"][0]["file_name"] = written
    path = write_image(real)
    assert load_coco(coco)[0].path(0).samefile(path)


def test_a_missing_image_does_not_borrow_another_of_its_name(coco, load_coco):
    coco["images"][0]["file_name"] = "camera2/b.jpg"
    with pytest.raises(UserError, match="both lead to"):
        load_coco(coco)


def test_no_images_at_all_names_the_key(coco, write, load):
    write("set.json", coco)
    with pytest.raises(UserError, match=r"(?s)such as a\.jpg.*Set data\.images"):
        load("set.json")


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:900])])
def test_a_bad_image_is_named_and_skipped_only_on_request(coco, load_coco, seen, clean, tmp_path, damage):
    damage(tmp_path / "a.jpg")
    with pytest.raises(UserError, match=r"(?s)1 of 2 images.*a\.jpg.*data\.skip_unreadable=true"):
        load_coco(coco)
    train, problems = load_coco(coco, skip_unreadable=True)
    assert (seen(train), train.image_id(0)) == (clean[1:], 2)
    assert "left out: 1" in problems and "a.jpg" in problems


@pytest.mark.parametrize(
    ("declared", "exif", "turned"),
    [
        ((60, 100), "auto", True),
        ((100, 60), "auto", False),
        ((None, None), "auto", True),
        ((100, 60), "apply", True),
        ((60, 100), "ignore", False),
    ],
)
def test_the_declared_size_settles_a_quarter_turn(coco, load_coco, write_image, declared, exif, turned):
    path = write_image("a.jpg", (100, 60), orientation=6)
    coco["images"][0] |= dict(zip(("width", "height"), declared))
    train, problems = load_coco(coco, exif=exif)
    assert train.sizes[0].tolist() == ([100, 60] if turned else [60, 100])
    assert torch.equal(
        DecodedImage.of(*train.decode(0)).pixels,
        decode_image(path, ReadOptions(exif="auto" if turned else "ignore")).pixels,
    )
    assert ("turned upright" in problems) == turned


def test_a_half_turn_is_questioned_where_others_were_labelled_as_stored(coco, load_coco, write_image):
    write_image("a.jpg", orientation=6), write_image("b.jpg", orientation=3)
    assert "data.exif): 1 (b.jpg)" in load_coco(coco)[1]


def test_a_size_that_the_boxes_disprove_is_corrected(coco, load_coco, seen, clean):
    for image in coco["images"]:
        image |= {"width": 60, "height": 100}
    train, problems = load_coco(coco)
    assert seen(train) == clean
    assert "wrong declared size, measured: 2" in problems


@pytest.mark.parametrize("size", [(50, 30), (200, 120)])
def test_an_image_that_was_resized_after_labelling_is_refused(coco, load_coco, write_image, size):
    write_image("a.jpg", size)
    with pytest.raises(UserError, match=f"a.jpg is {size[0]}x{size[1]}, but was labelled at 100x60"):
        load_coco(coco)
