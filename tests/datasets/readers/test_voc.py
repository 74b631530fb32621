import pytest

from detector.config.data import DataConfig
from detector.datasets.splits import load_splits
from detector.errors import UserError


def xml(objects, filename="", size=(100, 60)):
    items = "".join(
        f"<object><name>{name}</name><bndbox>"
        + "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box))
        + "</bndbox></object>"
        for name, box in objects
    )
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{filename}</filename>{sides}{items}</annotation>"


@pytest.fixture
def voc(write, write_image, clean):
    for name, objects in zip("ab", clean):
        write(f"voc/Annotations/{name}.xml", xml(objects, f"{name}.jpg"))
        write_image(f"voc/JPEGImages/{name}.jpg")


@pytest.mark.parametrize("path", ["voc", "voc/Annotations", "."])
def test_a_folder(voc, load, seen, clean, path):
    train = load(path, val=path).train
    assert (seen(train), train.image_id(1), train.category_ids) == (clean, "b", (1, 2))


@pytest.mark.parametrize("path", ["voc", "voc/ImageSets/Main/train.txt"])
@pytest.mark.parametrize("text", ["\r\na \r\n\r\n", "a  1\na -1\n", "C:\\old\\JPEGImages\\A.JPG"])
def test_split_lists(voc, write, load, seen, clean, path, text):
    write("voc/ImageSets/Main/train.txt", text, "utf-8-sig")
    write("voc/ImageSets/Main/val.txt", "b")
    splits = load(path)
    assert seen(splits.train) + seen(splits.val) == clean
    assert splits.val.targets(0)[1].tolist() == [2]  # val has only dogs, and still gives them train's label


def test_a_listed_file_that_is_missing(voc, write, load):
    write("voc/train.txt", "a\n\nlost")
    with pytest.raises(UserError, match=r"(?s)train\.txt.*line 3: lost"):
        load("voc/train.txt")


def test_stale_names_zero_sizes_parts_and_difficult_objects(voc, write, write_image, load, seen, clean, tmp_path):
    part = "<part><name>paw</name><bndbox><xmin>1</xmin></bndbox></part><difficult>1</difficult>"
    write("voc/Annotations/a.xml", xml(clean[0], "b.jpg", (0, 0)).replace("<object>", f"<object>{part}"))
    (tmp_path / "voc/Annotations/b.xml").rename(tmp_path / "voc/Annotations/other.xml")
    splits = load("voc", val="voc")
    assert (seen(splits.train), [splits.train.path(i).name for i in (0, 1)]) == (clean, ["a.jpg", "b.jpg"])
    for count in ("like the rest: 2", "their own name: 1", "without a size, measured: 1"):
        assert count in "".join(splits.problems)


def test_a_declared_encoding(voc, write, load):
    write("voc/Annotations/b.xml", '<?xml version="1.0" encoding="GBK"?>' + xml([("狗", [1, 2, 3, 4])]), "gbk")
    assert load("voc").train.classes == ("cat", "dog", "狗")


def test_names_that_are_the_same_number_get_different_ids(write, write_image, load, clean):
    for name in ("1", "01"):
        write(f"{name}.xml", xml(clean[0])), write_image(f"{name}.png")
    train = load(".", val=".").train
    assert [train.image_id(0), train.image_id(1)] == [1, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (xml([("", [1, 2, 3, 4])]), "object 1 has no <name>"),
        (xml([("cat", [1, 2, 3])]), "object 1 has no <bndbox/ymax>"),
        (xml([("cat", [1, 2, 3, "nan"])]), "object 1 has a bad <bndbox/ymax>"),
        ("<annotation>\n<object>", "not valid XML.*line 2"),
        ("<annotations/>", "not a Pascal VOC annotation"),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_bad_files_are_named(voc, write, load, text, message, encoding):
    write("voc/Annotations/b.xml", text, encoding)
    with pytest.raises(UserError, match=f"b.xml.*{message}"):
        load("voc")


def test_bccd_is_the_same_as_voc_and_as_coco(real_data, seen):
    voc = load_splits(DataConfig(root=str(real_data), train="bccd/voc"), 0)
    coco = load_splits(DataConfig(root=str(real_data), train="bccd/coco", images="bccd/voc/JPEGImages"), 0)
    for ours, theirs in ((voc.train, coco.train), (voc.val, coco.val)):
        assert (ours.paths.tolist(), seen(ours)) == (theirs.paths.tolist(), seen(theirs))
