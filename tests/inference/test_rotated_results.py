"""Rotated boxes from the model to Python, the files and the pictures."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torchvision.ops import box_convert

import detector
from detector.datasets.readers.rectangles import tightest
from detector.ops import box_iou_rotated
from tests.inference.test_tiled import Finder
from tests.model.test_rotated_head import upright


@pytest.fixture(scope="module")
def tilter(trained, tmp_path_factory):
    """The stored box detector, with a head that puts a box along the rising diagonal of each upright one."""
    boxes_only = detector.load(trained)
    torch.manual_seed(0)
    model = detector.build("tiny", boxes_only.classes, trained, **vars(boxes_only.config) | {"rotated": True})
    torch.nn.init.zeros_(model.heads["rotated"].predictor.weight)
    model.heads["rotated"].predictor.bias.data[4] = -8
    return detector.save(model, tmp_path_factory.mktemp("tilter") / "model.pt")


@pytest.mark.parametrize("keys", [{}, {"test_flip": True}, {"tile": 512}])
def test_rotated_boxes_are_at_the_files_full_size(run, tilter, shapes, keys):
    Image.open(shapes / "val/00001.jpg").resize((1024, 768)).save("large.jpg")  # which is decoded smaller
    [found] = detector.predict(tilter, "large.jpg", device="cpu", max_detections=5, **keys)
    rotated, boxes = found["rotated_boxes"], found["boxes"]
    assert rotated.shape == (len(boxes), 5) and rotated.dtype == torch.float32 and len(boxes)
    assert ((upright(rotated) - boxes).abs() < 0.03 * rotated[:, 2:4].amax(1, keepdim=True)).all()
    assert ((rotated[:, 4] > 0) == (rotated[:, 2] > rotated[:, 3])).all()  # they rise
    if not keys:
        command = "predict", f"checkpoint={tilter}", "source=large.jpg", "device=cpu", "model.max_detections=5"
        run(*command, "output=with"), run(*command, "model.rotated=false", "output=without")
        rows = json.loads(Path("with/detections.json").read_bytes())
        np.testing.assert_allclose([row["rotated_box"] for row in rows], rotated, atol=1e-3)
        assert Path("with/pictures/large.jpg").read_bytes() != Path("without/pictures/large.jpg").read_bytes()


def test_eval_scores_the_model_as_it_scores_its_file_and_reports_it(run, tilter, with_rotated, shapes):
    data = with_rotated[1].replace("data.train", "data.val"), f"data.images={shapes}"
    run("eval", f"checkpoint={tilter}", *data, "device=cpu", "model.max_detections=5", "output=model")
    run("eval", "detections=model/detections.json", *data, "output=file")
    own, again = (json.loads(Path(name, "metrics.json").read_bytes()) for name in ("model", "file"))
    assert own["rotated_AP"] == again["rotated_AP"] < own["AP"]
    assert "rotated" in Path("model/report.html").read_text(encoding="utf-8").lower()


class RotatedFinder(Finder):
    def find(self, image):
        found = super().find(image)
        boxes = [tightest((plane > 127).nonzero().flip(1).numpy() + 0.5) for plane in image[found["channel"]]]
        return found | {"rotated_boxes": torch.tensor(boxes).float().view(-1, 5)}


def test_tiles_keep_tilted_neighbours_and_find_each_once():
    boxes = torch.tensor([[125.0, 125, 36, 6, 45], [130, 130, 36, 6, 45], [125, 125, 36, 6, -45]])
    bands = [Image.new("L", (300, 240)) for _ in boxes]
    for band, corners in zip(bands, box_convert(boxes, "cxcywhr", "xyxyxyxy").tolist()):
        ImageDraw.Draw(band).polygon(corners, 255)
    assert len(detector.predict(Finder(tile_overlap=0.7), Image.merge("RGB", bands))[0]["boxes"]) == 1
    [found] = detector.predict(RotatedFinder(tile_overlap=0.7), Image.merge("RGB", bands))
    assert sorted(found["channel"].tolist()) == [0, 1, 2]
    assert box_iou_rotated(found["rotated_boxes"], boxes[found["channel"]]).diag().min() > 0.65


def test_a_rotated_box_is_drawn_in_the_place_of_the_upright_one():
    rotated = torch.tensor([[100.0, 100, 120, 20, 30], [1e30, torch.nan, 1e30, 5, 0]])
    boxes = torch.cat([upright(rotated[:1]), torch.tensor([[0, 170, 40, 199]])])
    target = {"boxes": boxes, "labels": torch.tensor([1, 1]), "rotated_boxes": rotated}
    drawn = np.array(detector.draw(torch.zeros(3, 200, 200, dtype=torch.uint8), target, ["a"])).any(2)
    for x, y in box_convert(rotated[0], "cxcywhr", "xyxyxyxy").view(4, 2).long().tolist():
        assert drawn[y - 1 : y + 2, x - 1 : x + 2].any()
    assert not drawn[120:145, 120:160].any()
    assert not drawn[40:80, 30:70].any() and drawn[52:59, 149:152].mean() > 0.8  # its name stands on its top corner
