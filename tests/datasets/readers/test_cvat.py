import pytest

from tests.datasets.readers.common import BOX, TURNED

pytestmark = pytest.mark.usefixtures("two_images")


def cvat(*images):
    return f'<?xml version="1.0" encoding="utf-8"?><annotations><version>1.1</version>{"".join(images)}</annotations>'


def cvat_image(name, shapes='<box label="cat" xtl="10" ytl="20" xbr="50" ybr="60"/>', subset=""):
    return f'<image name="{name}" subset="{subset}" width="100" height="60">{shapes}</image>'


def test_cvat(write, whole):
    shapes = """<box label="cat" xtl="20" ytl="25" xbr="80" ybr="35" rotation="30.00"><attribute name="a"/></box>
        <ellipse label="cat" cx="50" cy="30" rx="30" ry="5" rotation="90"/>
        <polygon label="dog" points="10,20;50.0,30;30,60"/>
        <mask label="dog" rle="0, 1600" left="10" top="20" width="40" height="40"/>
        <polyline label="lane" points="1,2;3,4"/><tag label="day"/>"""
    write("annotations.xml", cvat(cvat_image("a.png", shapes), cvat_image("b.png", "")))
    found, notes = whole(".")
    assert found == [[("cat", TURNED[30]), ("cat", TURNED[90]), ("dog", BOX), ("dog", BOX)], []]
    assert "lines, which have no box, left out: 1" in notes and "<tag>" in notes


def test_a_cvat_project_keeps_its_subsets(write, write_image, load):
    subsets = ["Train", "Validation", "Test"]
    write("annotations.xml", cvat(*(cvat_image("c.png", subset=subset) for subset in subsets)))
    paths = [write_image(f"images/{subset}/c.png") for subset in subsets]
    splits = load(".")
    assert (len(splits.train), splits.train.path(0), len(splits.val), splits.val.path(0)) == (1, paths[0], 1, paths[1])
    assert "test subset, left out" in splits.problems[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xml", cvat(cvat_image("a.png", '<box label="cat"/>')), r"image 1 \(a.png\) has no 'xtl'"),
        ("a.xml", cvat('<track id="0" label="cat"/>'), "CVAT for video"),
    ],
    ids=range(2),
)
def test_faults_are_named(refused, name, content, message):
    refused(name, content, message)


LABELS = {"dog": "rectangle", "cat": "any", "lane": "any", "day": "tag", "background": "polygon", "pose": "skeleton"}
META = "<meta><job><labels>{}{}</labels></job></meta>".format(
    "".join(f"<label><name>{name}</name><type>{kind}</type></label>" for name, kind in LABELS.items()),
    "".join(f"<label><name>{name}</name><parent>pose</parent></label>" for name in ("nose", "tail", "paw")),
)


def test_the_declared_labels_are_the_class_list(write, write_image, load):
    write(
        "one/annotations.xml",
        cvat(META, cvat_image("a.png"), cvat_image("b.png", '<polyline label="lane" points="1,2;3,4"/>')),
    )
    write("two/annotations.xml", cvat(cvat_image("c.png").replace("cat", "dog"))), write_image("two/c.png")
    assert load("one").train.classes == ("cat", "dog")
    train = load(("one", "two"), val=("one", "two")).train
    assert [train.unlabelled_in(index).tolist() for index in (0, 2)] == [[False, False], [True, False]]


def test_skeletons(write, load_with):
    points = """<points label="paw" points="40,50" occluded="1"/><points label="tail" points="1,1" outside="1"/>
        <points label="nose" points="20,30" outside="0" occluded="0"/>"""
    box = '<box label="cat" xtl="10" ytl="20" xbr="50" ybr="60" group_id="4"/>'
    grouped, alone = (f'<skeleton label="pose" {group}>{points}</skeleton>' for group in ('group_id="4"', ""))
    write("annotations.xml", cvat(META, cvat_image("a.png", grouped + box), cvat_image("b.png", alone)))
    split, _ = load_with("keypoints", ".")
    assert split.skeleton.names == ("nose", "tail", "paw")
    assert split.keypoints.tolist() == [[[20, 30, 2], [0, 0, 0], [40, 50, 1]]] * 2
    assert split.boxes.tolist() == [[10, 20, 40, 40], [20, 30, 20, 20]]
    assert [split.classes[index] for index in split.box_categories] == ["cat", "pose"]
