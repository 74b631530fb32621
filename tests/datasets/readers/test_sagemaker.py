import pytest

from tests.datasets.readers.common import BOX, ONE_CAT, lines

pytestmark = pytest.mark.usefixtures("two_images")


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


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.manifest", "# mine\n" + lines(s3("a.png") | job()), "not valid JSON.*line 1"),
        ("x.manifest", lines(s3("a.png")), "SageMaker manifest without boxes"),
        ("x.manifest", lines(s3("a.png") | job(**{"class-map": {"0": "cat"}})), "line 1 .*class_id 3 is not in"),
        ("x.manifest", lines(s3("a.png") | job()) + "\n{oops", "not valid JSON.*line 3"),
    ],
    ids=range(4),
)
def test_faults_are_named(refused, name, content, message):
    refused(name, content, message)


@pytest.mark.parametrize(("good", "bad"), [("good", "bad"), ("Label(s) Correct", "Incorrect label - missed object")])
def test_rejected_boxes_are_left_out_unless_adjusted_later(write, write_image, whole, good, bad):
    def verdict(name):
        metadata = {"type": "groundtruth/label-verification", "class-name": name, "creation-date": "2024-02"}
        return {"check": "1", "check-metadata": metadata} | job(**{"creation-date": "2024-01"})

    adjusted = job("fix", "dog", **{"adjustment-status": "adjusted", "creation-date": "2024-03"})
    records = s3("a.png") | verdict(good), s3("b.png") | verdict(bad) | adjusted, s3("c.png") | verdict(bad)
    write("output.manifest", lines(*records)), write_image("images/c.png")
    found, notes = whole(".")
    assert found == [[("cat", BOX)], [("dog", BOX)]] and "verification job rejected, left out: 1" in notes
