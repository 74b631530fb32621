import pytest

pytestmark = pytest.mark.usefixtures("two_images")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("ann/a.png.json", {"objects": [{"classTitle": "cat"}]}, "Supervisely"),
        ("annotations/a.txt", "10,20,40,40,1,4,0,0", "VisDrone"),
        ("train.json", "", "train.json is not valid JSON: it is empty"),
        ("train.tfrecord", "", "TFRecord"),
    ],
    ids=range(4),
)
def test_foreign_formats_and_empty_files_are_named(refused, name, content, message):
    refused(name, content, message)
