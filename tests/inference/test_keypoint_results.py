"""Keypoints from the model to Python, the files and the pictures."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import detector
from tests.inference.test_tiled import Finder
from tests.scoring.test_keypoint_scores import official

NAMES = ["top", "left_foot", "right_foot"]


@pytest.fixture(scope="module")
def pointer(trained, tmp_path_factory):
    """The stored box detector with an untrained keypoint head."""
    keys = {"keypoints": True, "keypoint_names": NAMES, "keypoint_convs": [8], "max_detections": 5}
    boxes_only = detector.load(trained)
    torch.manual_seed(0)
    model = detector.build("tiny", boxes_only.classes, trained, **vars(boxes_only.config) | keys)
    return detector.save(model, tmp_path_factory.mktemp("pointer") / "model.pt")


@pytest.mark.parametrize("keys", [{}, {"test_flip": True}, {"tile": 512}])
def test_points_lie_in_their_boxes_at_the_files_full_size(run, pointer, shapes, keys):
    Image.open(shapes / "val/00001.jpg").resize((1024, 768)).save("large.jpg")  # which is decoded smaller
    [found] = detector.predict(pointer, "large.jpg", device="cpu", **keys)
    points, boxes = found["keypoints"], found["boxes"][:, None]
    assert points.shape == (len(boxes), 3, 3) and points.dtype == torch.float32 and len(boxes)
    assert ((points[..., :2] > boxes[..., :2]) & (points[..., :2] < boxes[..., 2:])).all() and points[..., 2].max() <= 1
    if not keys:
        for name, more in (("with", []), ("without", ["model.keypoints=false"])):
            run("predict", f"checkpoint={pointer}", "source=large.jpg", "device=cpu", *more, f"output={name}")
        rows = json.loads(Path("with/detections.json").read_bytes())
        np.testing.assert_allclose([row["keypoints"] for row in rows], points.flatten(1), atol=1e-3)
        assert Path("with/pictures/large.jpg").read_bytes() != Path("without/pictures/large.jpg").read_bytes()


class PointFinder(Finder):
    def find(self, image):
        found = super().find(image)
        return found | {"keypoints": torch.nn.functional.pad(found["boxes"].view(-1, 2, 2), (0, 1), value=0.5)}


def test_points_move_with_their_tile():
    image = torch.zeros(3, 300, 420, dtype=torch.uint8)
    image[0, 210:240, 300:350] = image[1, 30:190, 40:130] = 255
    [found] = detector.predict(PointFinder(), image)
    assert len(found["boxes"]) == 2 and (found["keypoints"][..., 2] == 0.5).all()
    torch.testing.assert_close(found["keypoints"][..., :2].flatten(1), found["boxes"])


def test_a_point_is_drawn_filled_or_hollow_or_not_at_all():
    keypoints = torch.tensor([[[20, 40, 2], [40, 40, 0.9], [60, 40, 0.1], [80, 40, 0], [1e30, torch.nan, 1]]])
    target = {"boxes": torch.tensor([[5, 20, 95, 60]]), "labels": torch.tensor([1]), "keypoints": keypoints}
    row = np.array(detector.draw(torch.zeros(3, 100, 100, dtype=torch.uint8), target, ["a"]))[40]
    assert row[20].any() and row[40].any() and (row[20] != row[40]).any()
    assert row[55:65].any() and not row[60].any() and not row[70:90].any()


def test_eval_matches_points_by_name_and_equals_pycocotools(run, pointer, with_keypoints, shapes):
    path = Path(with_keypoints[1].partition("=")[2])
    file = json.loads(path.read_bytes())
    file["images"] = file["images"][:4]
    file["annotations"] = [row for row in file["annotations"] if row["image_id"] <= 4]
    for row in file["annotations"]:
        row["num_keypoints"] = 3 * any(row["keypoints"])
    Path("val.json").write_text(json.dumps(file))

    def evaluate(names, status=0):
        for category in file["categories"]:
            category["keypoints"] = names
        Path("other.json").write_text(json.dumps(file))
        data = "data.val=other.json", f"data.val_images={shapes}", "data.workers=0", "model.keypoint_sigmas=[0.4]"
        return run("eval", f"checkpoint={pointer}", "device=cpu", *data, "output=out", status=status)

    for row in file["annotations"]:
        row["keypoints"] = row["keypoints"][3:] + row["keypoints"][:3]
    assert "Median keypoint error" in evaluate([*NAMES[1:], NAMES[0]])
    rows, metrics = (json.loads(Path("out", name).read_bytes()) for name in ("detections.json", "metrics.json"))
    expected = official("val.json", rows, [0.4] * 3)
    assert {name: metrics[name] for name in expected.expected} == expected and metrics["keypoint_AP"] > 0.02
    assert f"keypoint AP<b>{metrics['keypoint_AP']:.3f}" in Path("out/report.html").read_text()
    assert "are not the model's 3" in evaluate(["x", "y", "z"], status=2)
