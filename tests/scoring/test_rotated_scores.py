"""`rotated_AP` beside pycocotools' matching on Shapely's IoU."""

import copy
import json

import numpy as np
import pytest
import shapely
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detector
from tests.ops.test_rotated import polygons, random_rotated, shapely_iou
from tests.scoring.test_coco_metrics import content


class OnShapely(COCOeval):
    def computeIoU(self, image, category):
        found, truth = sorted(self._dts[image, category], key=lambda row: -row["score"]), self._gts[image, category]
        if not found or not truth:
            return []
        boxes, others = (torch.tensor([row["rotated_box"] for row in rows]).double() for rows in (found, truth))
        ious, areas = shapely_iou(boxes, others), [one[:, 2] * one[:, 3] for one in (boxes, others)]
        over_own = ious / (1 + ious) * (1 + areas[1] / areas[0][:, None])
        return over_own.where(torch.tensor([bool(row["iscrowd"]) for row in truth]), ious).numpy()


def xywh(shape):
    x1, y1, x2, y2 = shape.bounds
    return [x1, y1, x2 - x1, y2 - y1]


@pytest.fixture
def scene(tmp_path):
    """Each object is a polygon of four corners, and is found three times. Some are crowds."""
    torch.manual_seed(0)
    boxes, rows = random_rotated(40).double() + torch.tensor([50, 50, 0, 0, 0]), []
    objects = [(index % 4, index % 3 // 2, xywh(shape)) for index, shape in enumerate(polygons(boxes))]
    file = content(objects, range(4), range(2))
    for index, (row, box) in enumerate(zip(file["annotations"], boxes)):
        row |= {
            "segmentation": [shapely.get_coordinates(polygons(box))[:4].ravel().tolist()],
            "iscrowd": index % 9 // 8,
        }
        row["rotated_box"] = box.tolist()
        for found in box + torch.randn(3, 5) * torch.tensor([2, 2, 1, 1, 5]):
            rows.append({key: row[key] for key in ("image_id", "category_id")} | {"score": torch.rand(1).item()})
            rows[-1] |= {"bbox": xywh(polygons(found)), "rotated_box": found.tolist()}
    (tmp_path / "val.json").write_text(json.dumps(file))
    return rows


def evaluate(folder, rows):
    (folder / "results.json").write_text(json.dumps(rows))
    data = {"val": folder / "val.json", "crowds": "ignore"}
    return detector.evaluate(detections=folder / "results.json", data=data, output=folder / "out")


@pytest.mark.parametrize("with_boxes", [True, False])
def test_rotated_ap_is_cocos_ap_on_shapelys_iou(scene, tmp_path, with_boxes):
    truth = COCO(str(tmp_path / "val.json"))
    official = OnShapely(truth, truth.loadRes(copy.deepcopy(scene)), "bbox")
    official.evaluate(), official.accumulate(), official.summarize()
    metrics = evaluate(tmp_path, [{key: row[key] for key in row if with_boxes or key != "bbox"} for row in scene])
    found = [metrics[f"rotated_{name}"] for name in ("AP", "AP50", "AP75", "APs", "APm")]
    np.testing.assert_allclose(found, official.stats[:5], atol=1e-9)
    assert 0.1 < metrics["rotated_AP"] < metrics["AP"]


@pytest.mark.parametrize("value", [[1, 2, 3, 4], [1, 2, -3, 4, 5], "box", None])
def test_an_unusable_rotated_box_leaves_the_upright_scores(scene, tmp_path, value):
    scene[5]["rotated_box"] = value
    metrics = evaluate(tmp_path, scene)
    assert metrics["AP"] > 0.1 and "rotated_AP" not in metrics
