import csv
import io
import json
import math

import pytest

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
        ("x.json", via([(RECT, {"class": "cat"})] * 2 + [(RECT, {})]), "region of a.png has no value for 'class'"),
        ("x.json", via([(RECT, {"class": {"cat": True, "dog": True}})]), "has the values cat, dog"),
        ("x.csv", via([({"name": "rect"}, {})], "csv"), "x.csv, line 2 has no 'x'"),
        ("x.csv", "region_attributes,region_shape_attributes,filename\n{},oops,a.png", "line 2 .*'oops' is not JSON"),
    ],
    ids=range(4),
)
def test_faults_are_named(refused, name, content, message):
    refused(name, content, message)
