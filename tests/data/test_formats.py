"""LabelMe, CVAT, Label Studio and CSV; shapes that are not upright boxes; and formats that are only named."""

import pytest

from detector.config.data import DataConfig
from detector.datasets.splits import load_val
from detector.errors import UserError

BOX = [10, 20, 50, 60]
TURNED = {90: [45, 0, 55, 60], 30: [21.519, 10.67, 78.481, 49.33], 0: [20, 25, 80, 35]}  # 60 x 10 about (50, 30)


@pytest.fixture(autouse=True)
def images(write_image):
    write_image("images/a.png"), write_image("images/b.png")


def shape(kind, points, label="cat", **keys):
    return {"label": label, "points": points, "shape_type": kind, "group_id": None} | keys


@pytest.mark.parametrize("path", [".", "labels/a.json"])
def test_labelme(write, whole, path):
    shapes = [
        shape("rectangle", [[50, 60], [10, 20]]),
        shape("circle", [[30, 40], [42, 56]], "dog"),
        shape("polygon", [[10, 20], [15, 20], [15, 30]], group_id=0),
        shape("polygon", [[40, 50], [50, 50], [50, 60]], group_id=0),
        shape("point", [[1, 1]], "nose"),
    ]
    write("labels/a.json", {"shapes": shapes, "imagePath": "stale.png", "imageHeight": 60, "imageWidth": 100})
    write("labels/renamed.json", {"imageData": None, "shapes": [], "imagePath": "..\\images\\b.png"}, "utf-16")
    found, notes = whole(path)
    assert found == [[("cat", BOX), ("dog", BOX), ("cat", BOX)], []]
    assert "have no box, left out: 1 (a.json)" in notes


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
    assert "<polyline> annotations, which have no box, left out: 1" in notes and "<tag>" in notes


def test_a_cvat_project_keeps_its_subsets(write, write_image, load):
    subsets = ["Train", "Validation", "Test"]
    write("annotations.xml", cvat(*(cvat_image("c.png", subset=subset) for subset in subsets)))
    paths = [write_image(f"images/{subset}/c.png") for subset in subsets]
    splits = load(".")
    assert (len(splits.train), splits.train.path(0), len(splits.val), splits.val.path(0)) == (1, paths[0], 1, paths[1])
    assert "test subset, left out" in splits.problems[0]


def task(image, *values, **keys):
    sizes = {"original_width": 100, "original_height": 60}
    results = [{"type": list(value)[-1], "value": value} | sizes for value in values]
    return {"annotations": [{"result": results} | keys], "data": {"note": "x", "picture": image}}


def test_label_studio(write, whole):
    corner = {"x": 10, "y": 100 / 3, "width": 40, "height": 200 / 3, "rectanglelabels": ["cat"]}
    turned = {"x": 55, "y": 0, "width": 60, "height": 100 / 6, "rotation": 90, "rectanglelabels": ["cat"]}
    polygon = {"points": [[10, 100 / 3], [50, 50], [30, 100]], "polygonlabels": ["dog"]}
    keypoint = {"x": 1, "y": 1, "width": 0.5, "keypointlabels": ["nose"]}
    tasks = [
        task("/data/upload/3/0a1b2c3d-a.png", corner, turned, keypoint),
        task("/data/local-files/?d=set%201/b.png", polygon),
        task("/data/upload/3/skipped.png", was_cancelled=True),
    ]
    write("project-3.json", tasks)
    found, notes = whole(".")
    assert found == [[("cat", BOX), ("cat", TURNED[90])], [("dog", BOX)]]
    assert "'keypointlabels' results" in notes and "never labelled, left out: 1" in notes


@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,100,60,cat,10,20,50,60\n",
        '"image","xmin","ymin","xmax","ymax","label"\r\n"a.png",50,60,10,20,"cat"\r\n\r\n',
        "sep=;\nMy boxes;;\n\nFile Name;Class;X_Min;Y_Min;X_Max;Y_Max\na.png;cat;10,0;20,00;50;60\n;;;;;\n",
        "image_id\tclass\tx1\ty1\tx2\ty2\twidth\theight\na\tcat\t10\t20\t50\t60\t40\t40\nb\tnone\t\t\t\t\t\t\n",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width\ncat,10,20,40,40,a.png,100\n",
        ',image_id,bbox,label\n0,a,"[10.0, 20.0, 40.0, 40.0]",cat\n1,b,[],\n',
        "path | name | x | y | width | height\na.png | cat | 10 | 20 | 40 | 40\n",
        f"ImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,0.1,0.5,{1 / 3},1\n",
        "file,label,x_center,y_center,w,h\na.png,cat,30,40,40,40\n",
        "a.png,10,20,50,60,cat\nb.png,,,,,\n",
    ],
    ids=range(10),
)
def test_csv(write, whole, text):
    write("boxes.csv", text, "utf-8-sig")
    assert whole(".")[0] == [[("cat", BOX)], []]


def test_a_csv_without_classes_has_one(write, whole):
    write("boxes.csv", 'image_id,bbox,source\na,"[10,20,40,40]",farm')
    found, notes = whole("boxes.csv")
    assert found == [[("object", BOX)], []] and "one class 'object'" in notes


@pytest.mark.parametrize("other", ["test", "val"])
def test_the_images_of_another_table_are_not_background(write, load, other):
    for split, image in (("train", "a"), (other, "b")):
        write(f"{split}_labels.csv", f"filename,class,xmin,ymin,xmax,ymax\n{image}.png,cat,10,20,50,60")
    splits = load(".")
    assert len(splits.train) == 1 and f"{other}_labels.csv" in "".join(splits.problems)


def test_a_csv_column_of_splits(write, load, tmp_path):
    write("boxes.csv", "file,split,x1,y1,x2,y2\na.png,train,10,20,50,60\nb.png,valid,10,20,50,60")
    splits = load(".")
    assert [side.image_id(index) for side in (splits.train, splits.val) for index in range(len(side))] == ["a", "b"]
    assert len(load_val(DataConfig(val=str(tmp_path)), None)[0]) == 1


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


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", {"shapes": [{"label": "cat"}]}, "a.json has no 'points'"),
        ("a.json", {"shapes": [shape("rectangle", [[1, "x"]])]}, "a.json is malformed: 'x'"),
        ("a.xml", cvat(cvat_image("a.png", '<box label="cat"/>')), r"image 1 \(a.png\) has no 'xtl'"),
        ("a.json", [task("a.png", {"height": 1, "rectanglelabels": ["cat"]})], "task 1 has no 'x'"),
        ("a.csv", "file,x1,y1,x2,y2\n\na.png,1,2,3,", "a.csv, line 3 has no 'y2'"),
        ("a.csv", "file,x1,y1,x2,y2\na.png,1,5,2,3,4", "line 2 is malformed: it has 6 cells under 5"),
        ("a.csv", "picture,xmin\na.png,1", "without a known header"),
        ("a.xml", cvat('<track id="0" label="cat"/>'), "CVAT for video"),
        ("ann/a.png.json", {"objects": [{"classTitle": "cat"}]}, "Supervisely"),
        ("labelTxt/a.txt", "10 20 50 20 50 60 10 60 plane 0", "DOTA"),
        ("annotations/a.txt", "10,20,40,40,1,4,0,0", "VisDrone"),
        ("a.json", {"shapes": [shape("rectangle", [[1, 2], [3, 4]], None)]}, "an object of a has an empty name"),
        ("train.json", "", "train.json is not valid JSON: it is empty"),
        ("train/_annotations.csv", "", "without a known header"),
        ("train.tfrecord", "", "TFRecord"),
    ],
    ids=range(15),
)
def test_a_fault_or_a_foreign_format_is_named(write, load, name, content, message):
    write(name, content)
    for path in (".", name):
        with pytest.raises(UserError, match=message):
            load(path)
