import pytest

from tests.datasets.readers.common import BOX, TURNED

pytestmark = pytest.mark.usefixtures("two_images")


@pytest.mark.parametrize("degrees", TURNED)
def test_rotated_boxes_of_coco_and_voc(coco, load_coco, seen, write, write_voc, whole, degrees):
    coco["annotations"][1] |= {"bbox": [20, 25, 60, 10], "attributes": {"rotation": degrees}}
    train, problems = load_coco(coco)
    assert (seen(train)[1], "rotated boxes" in problems) == ([("dog", TURNED[degrees])], degrees != 0)
    angle = f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
    write_voc("voc/a", box="20 25 80 35", extra=angle), write_voc("voc/b")
    turned = f"<cx>50</cx><cy>30</cy><w>60</w><h>10</h><angle>{degrees / 180 * 3.14159265359}</angle>"
    write("voc/b.xml", f"<annotation><object><name>cat</name><robndbox>{turned}</robndbox></object></annotation>")
    assert whole("voc")[0] == [[("cat", TURNED[degrees])]] * 2


def test_swapped_corners_are_put_in_order(coco, load_coco, seen, clean, write_voc, whole):
    coco["annotations"][0] |= {"bbox": [40, 10, -30, 20], "area": -600}
    train, problems = load_coco(coco)
    assert (seen(train), train.areas[0]) == (clean, 600) and "swapped corners, put in order: 1" in problems
    write_voc("voc/a", box="50 60 10 20")
    assert whole("voc")[0] == [[("cat", BOX)]]


def test_crowds_and_other_rules_are_counted(coco, load_coco, seen, clean):
    coco["annotations"][1] |= {"iscrowd": 1}
    coco["annotations"][0] |= {"ignore": 1}
    coco["images"][0] |= {"neg_category_ids": []}
    train, problems = load_coco(coco)
    assert seen(train) == [clean[0], []]
    for words in ("data.crowds=objects uses them: 1", "of 3 annotations", "ignore=1", "LVIS"):
        assert words in problems
    assert seen(load_coco(coco, crowds="objects")[0]) == clean
