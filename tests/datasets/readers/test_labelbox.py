import json

import pytest

from tests.datasets.readers.common import BOX, lines

pytestmark = pytest.mark.usefixtures("two_images")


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
    newer = label(
        LABELBOX_BOX,
        polygon,
        {"mask": {"url": ""}},
        {"point": {"x": 1, "y": 1}},
        label_details={"created_at": "2024-02"},
    )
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


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.ndjson", lines(labelbox("a.png")), "Labelbox export without labels"),
        ("x.ndjson", "\n" + lines(labelbox("a.mp4", {"annotations": {"frames": {"1": {}}}})), "line 2 .*video"),
    ],
    ids=range(2),
)
def test_faults_are_named(refused, name, content, message):
    refused(name, content, message)
