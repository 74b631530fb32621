"""CreateML, VIA, KITTI, Edge Impulse, SageMaker and Labelbox, laid out as their tools export them."""

import csv
import io
import json
import math

import pytest

from detector.config.data import DataConfig
from detector.datasets.splits import load_val
from detector.errors import UserError

BOX = [10, 20, 50, 60]
ONE_CAT = [[("cat", BOX)], []]


@pytest.fixture(autouse=True)
def images(write_image):
    write_image("images/a.png"), write_image("images/b.png")


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def createml(image, *labels, keys=("image", "annotations")):
    items = [{"label": label, "coordinates": {"x": 30, "y": 40, "width": 40, "height": 40}} for label in labels]
    return dict(zip(keys, (image, items)))


@pytest.mark.parametrize("keys", [("image", "annotations"), ("imagefilename", "annotation")])
@pytest.mark.parametrize("path", [".", "set.json"])
def test_createml(write, whole, keys, path):
    write("set.json", [createml("a.png", "cat", keys=keys), createml("b.png", keys=keys)], "utf-16")
    assert whole(path)[0] == ONE_CAT


@pytest.mark.parametrize("path", [".", "images/a.json"])
def test_createml_with_a_file_for_each_image(write, whole, path):
    write("images/a.json", [createml("a.png", "cat")]), write("images/b.json", [createml("b.png")])
    found, notes = whole(path)
    assert found == ONE_CAT and "unused" not in notes


def test_createml_in_split_folders(write, write_image, load, seen):
    for split, label in (("train", "cat"), ("valid", "cat"), ("test", "dog")):
        write(f"set/{split}/_annotations.createml.json", [createml("c.png", label)]), write_image(f"set/{split}/c.png")
    splits = load("set")
    assert seen(splits.train) == seen(splits.val) == ONE_CAT[:1] and splits.val.path(0).parent.name == "valid"
    assert "test split (1 images, 1 boxes)" in splits.problems[-1]


RECT = {"name": "rect", "x": 10, "y": 20, "width": 40, "height": 40}


def via(regions, form="export"):
    """a.png with these pairs of shape and attributes, and b.png without any."""
    if form == "csv":
        text = io.StringIO()
        rows = [["a.png", 9, "{}", len(regions), i, *map(json.dumps, pair)] for i, pair in enumerate(regions)]
        csv.writer(text).writerows([*rows, ["b.png", 9, "{}", 0, 0, "{}", "{}"]])
        header = "#filename,file_size,file_attributes,region_count,region_id,region_shape_attributes,region_attributes"
        return f"{header}\n{text.getvalue()}"
    items = [{"shape_attributes": shape, "region_attributes": attributes} for shape, attributes in regions]
    export = {
        f"{name}9": {"filename": name, "size": 9, "regions": dict(enumerate(own)) if form == "version 1" else own}
        for name, own in (("a.png", items), ("b.png", []))
    }
    return {"_via_settings": {}, "_via_img_metadata": export, "_via_attributes": {}} if form == "project" else export


@pytest.mark.parametrize("form", ["export", "project", "version 1", "csv"])
def test_via(write, whole, form):
    shapes = [
        RECT,
        {"name": "circle", "cx": 30, "cy": 40, "r": 20},
        {"name": "polygon", "all_points_x": [10, 50, 30], "all_points_y": [20, 30, 60]},
        {"name": "ellipse", "cx": 50, "cy": 30, "rx": 30, "ry": 5, "theta": math.pi / 2},
    ]
    regions = [(shape, {"animal": "cat"}) for shape in shapes] + [({"name": "point", "cx": 1, "cy": 1}, {})]
    write("via.csv" if form == "csv" else "via.json", via(regions, form))
    found, notes = whole(".")
    assert found == [[("cat", BOX)] * 3 + [("cat", [45, 0, 55, 60])], []] and "have no box, left out: 1" in notes


@pytest.mark.parametrize(
    ("attributes", "name", "note"),
    [
        ({}, "object", "the one class 'object'"),
        ({"kind": {"cat": True, "dog": False}, "name": ""}, "cat", "background"),
        ({"name": "Tom", "Type": "cat", "blur": "no"}, "cat", "'Type' is the class and not blur, name"),
    ],
)
def test_which_attribute_of_via_is_the_class(write, whole, attributes, name, note):
    write("via.json", via([(RECT, attributes)]))
    found, notes = whole(".")
    assert found == [[(name, BOX)], []] and note in notes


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


EDGE_BOXES = [{"label": "cat", "x": 10, "y": 20, "width": 40, "height": 40}]


def edge_info(*samples):
    return {"version": 1, "files": [{"path": p, "category": c, "boundingBoxes": EDGE_BOXES} for p, c in samples]}


@pytest.mark.parametrize("path", [".", "images/bounding_boxes.labels"])
def test_edge_impulse(write, whole, path):
    content = {"version": 1, "type": "bounding-box-labels", "boundingBoxes": {"a.png": EDGE_BOXES, "b.png": []}}
    write("images/bounding_boxes.labels", content)
    assert whole(path)[0] == ONE_CAT


@pytest.mark.parametrize("path", ["set", "set/info.labels"])
def test_an_edge_impulse_export_holds_its_labels_three_times(write, write_image, load, seen, tmp_path, path):
    for split in ("training", "testing"):
        write_image(f"set/{split}/c.png"), write(f"set/{split}/info.labels", edge_info(("c.png", split)))
        write(f"set/{split}/bounding_boxes.labels", {"boundingBoxes": {"c.png": EDGE_BOXES}})
    write("set/info.labels", edge_info(("testing/c.png", "testing"), ("training/c.png", "training")))
    splits = load(path)
    assert seen(splits.train) == ONE_CAT[:1] and splits.train.path(0).parent.name == "training"
    notes = "\n".join(splits.problems)
    assert "data.val=" in notes and "unused" not in notes
    assert load_val(DataConfig(val=str(tmp_path / path)), ["cat"])[0].path(0).parent.name == "testing"


def job(name="job", label="cat", boxes=1, **metadata):
    items = [{"class_id": 3, "left": 10, "top": 20, "width": 40, "height": 40}] * boxes
    return {
        name: {"annotations": items, "image_size": [{"width": 100, "height": 60, "depth": 3}]},
        f"{name}-metadata": {"class-map": {"3": label} if boxes else {}, "type": "groundtruth/object-detection"}
        | metadata,
    }


def s3(name):
    return {"source-ref": f"s3://bucket/photos/{name}"}


@pytest.mark.parametrize("path", [".", "manifests/output/output.manifest"])
def test_sagemaker(write, whole, path):
    failed = s3("c.png") | {"job-metadata": {"failure-reason": "ClientError"}}
    write("manifests/output/output.manifest", lines(failed, s3("a.png") | job(), s3("b.png") | job(boxes=0)))
    write("manifests/intermediate/1/output.manifest", lines(s3("a.png") | job()))
    found, notes = whole(path)
    assert found == ONE_CAT and "failed or was never done, left out: 1" in notes


def test_sagemakers_jobs_add_up_unless_one_adjusts(write, whole):
    adjusted = job("fix", "dog", **{"adjustment-status": "adjusted", "creation-date": "2024-02"})
    first = job(**{"creation-date": "2024-01"})
    write("output.manifest", lines(s3("a.png") | adjusted | first, s3("b.png") | job() | job("dogs", "dog")))
    write("input.manifest", lines(s3("a.png"), s3("b.png")))
    assert whole(".")[0] == [[("dog", BOX)], [("cat", BOX), ("dog", BOX)]]


def labelbox(name, *labels):
    return {
        "data_row": {"id": "x", "external_id": name, "row_data": f"https://example.invalid/1%2F2-{name}?Expires=1"},
        "media_attributes": {"height": 60, "width": 100},
        "projects": {"p": {"labels": list(labels)}},
    }


def label(*objects, **keys):
    return {"annotations": {"objects": [{"name": "cat"} | one for one in objects], "classifications": []}} | keys


LABELBOX_BOX = {"bounding_box": {"top": 20.0, "left": 10.0, "height": 40.0, "width": 40.0}}


@pytest.mark.parametrize("as_text", [lines, lambda *records: json.dumps(records, indent=2)], ids=["lines", "list"])
def test_labelbox(write, whole, as_text):
    polygon = {"polygon": [{"x": 10, "y": 20}, {"x": 50, "y": 30}, {"x": 30, "y": 60}]}
    newer = label(LABELBOX_BOX, polygon, {"mask": {"url": ""}}, {"point": {}}, label_details={"created_at": "2024-02"})
    rows = [
        labelbox("a.png", newer, label(label_details={"created_at": "2024-01"})),
        labelbox("b.png", label()),
        labelbox("skipped.png", label(performance_details={"skipped": True})),
        labelbox("waiting.png"),
    ]
    write("export-result.ndjson", as_text(*rows))
    found, notes = whole(".")
    assert found == [[("cat", BOX)] * 2, []]
    for words in ("never labelled, left out: 2", "more than once", "only links to, left out: 1", "no box, left out: 1"):
        assert words in notes


def test_a_second_format_in_another_subfolder_is_only_counted(write, write_voc, whole):
    write_voc("voc/c"), write("via/via.json", via([(RECT, {})]))
    found, notes = whole(".")
    assert found == ONE_CAT[:1] and "VIA files outside the splits in use" in notes


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.json", [{"image": "a.png", "annotations": [{"coordinates": {}}]}], "x.json: image 1 has no 'x'"),
        ("x.json", via([(RECT, {"class": "cat"})] * 2 + [(RECT, {})]), "region of a.png has no value for 'class'"),
        ("x.json", via([(RECT, {"class": {"cat": True, "dog": True}})]), "has the values cat, dog"),
        ("x.csv", via([({"name": "rect"}, {})], "csv"), "x.csv, line 2 has no 'x'"),
        ("x.csv", "region_attributes,region_shape_attributes,filename\n{},oops,a.png", "line 2 .*'oops' is not JSON"),
        ("labels/a.txt", "My labels\n" + kitti(), "a.txt, line 1 is malformed"),
        ("x.manifest", "# mine\n" + lines(s3("a.png") | job()), "not valid JSON.*line 1"),
        ("labels/a.txt", kitti() + "cat 1 2 3", "a.txt, line 2 is malformed: .* but this has 3"),
        ("info.labels", {"files": [{"path": "a.png", "label": {}}]}, "not of object detection"),
        ("x.manifest", lines(s3("a.png")), "SageMaker manifest without boxes"),
        ("x.manifest", lines(s3("a.png") | job(**{"class-map": {"0": "cat"}})), "line 1 .*class_id 3 is not in"),
        ("x.manifest", lines(s3("a.png") | job()) + "\n{oops", "not valid JSON.*line 3"),
        ("x.ndjson", lines(labelbox("a.png")), "Labelbox export without labels"),
        ("x.ndjson", "\n" + lines(labelbox("a.mp4", {"annotations": {"frames": {"1": {}}}})), "line 2 .*video"),
    ],
    ids=range(14),
)
def test_faults_are_named(write, load, name, content, message):
    write(name, content)
    for path in (".", name):
        with pytest.raises(UserError, match=message):
            load(path)
