import csv
import io
import json
import math

import pytest

from detector.errors import UserError
from detector.portable.migration import migrated_run_config
from tests.datasets.readers.common import BOX, ONE_CAT

pytestmark = pytest.mark.usefixtures("two_images")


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
        ({"animal": "cat", "blurred": "no", "quality": {"dark": True, "far": True}}, "cat", "'animal' is the class"),
        ({"size": "small", "class_name": "cat"}, "cat", "'class_name' is the class"),
        ({"blurred": "no"}, "object", "the one class 'object'"),
    ],
)
def test_which_attribute_of_via_is_the_class(write, whole, attributes, name, note):
    write("via.json", via([(RECT, attributes)]))
    found, notes = whole(".")
    assert found == [[(name, BOX)], []] and note in notes


def test_a_second_format_in_another_subfolder_is_only_counted(write, write_voc, whole):
    write_voc("voc/c"), write("via/via.json", via([(RECT, {})]))
    found, notes = whole(".")
    assert found == ONE_CAT[:1] and "VIA files outside the splits in use" in notes


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.json", via([(RECT, {"animal": "cat", "colour": "red"})]), "(?s)any of .* animal, colour.*class_attribute"),
        ("x.json", via([(RECT, {"class": {"cat": True, "dog": True}})]), "has the values cat, dog"),
        ("x.csv", via([({"name": "rect"}, {})], "csv"), "x.csv, line 2 has no 'x'"),
        ("x.csv", "region_attributes,region_shape_attributes,filename\n{},oops,a.png", "line 2 .*'oops' is not JSON"),
    ],
    ids=range(4),
)
def test_faults_are_named(refused, name, content, message):
    refused(name, content, message)


def test_a_key_chooses_the_attribute(write, whole):
    write("via.json", via([(RECT, {"class": "cat", "colour": "red"})]))
    assert [whole(".", class_attribute=key)[0][0][0][0] for key in ("colour", "none")] == ["red", "object"]
    with pytest.raises(UserError, match="have class, colour, not size"):
        whole(".", class_attribute="size")


def test_ids_are_no_classes_and_attributes_may_take_turns(write, load):
    regions = [(RECT, {"name": f"number {i}", **({"animal": "cat"} if i % 2 else {"tool": "saw"})}) for i in range(8)]
    write("via.json", via(regions))
    assert load(".").train.classes == ("cat", "saw")


def test_a_region_without_a_class_is_no_background(write, load, seen):
    write("via.json", via([(RECT, {"class": "cat"}), (RECT, {"class": ""})]))
    splits = load(".", val=".")
    assert seen(splits.train) == ONE_CAT and "(a.png, object 2)" in splits.problems[0]
    assert [splits.train.unlabelled_in(index).tolist() for index in (0, 1)] == [[True], [False]]


def test_a_closed_polyline_is_an_object(write, whole):
    line = {"name": "polyline", "all_points_x": [10, 50, 50, 10, 12], "all_points_y": [20, 20, 60, 60, 23]}
    write("via.json", via([(line, {"class": "cat"})]))
    assert whole(".")[0] == ONE_CAT


def test_attributes_left_at_the_sample_projects_defaults_are_no_class(write, whole):
    write("via.json", via([(RECT, {"name": "not_defined", "type": "unknown", "animal": "cat"})]))
    assert whole(".")[0] == [[("cat", BOX)], []]


def test_an_earlier_run_keeps_the_attribute_that_it_took(write, whole, tmp_path):
    write("via.json", via([(RECT, {"colour": "red", "animal": "cat"})]))
    with pytest.raises(UserError, match="could be any of the attributes"):
        whole(".")
    assert whole(".", **migrated_run_config({"format_version": 3}, tmp_path)["data"])[0] == [[("cat", BOX)], []]
