"""Masks from the model to the scores, the files and the pictures."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from torch.nn import functional

import detector
from detector.model.heads.mask_head import paste
from detector.portable.detecting import paste_masks
from tests.inference.test_tiled import Finder
from tests.scoring.test_coco_metrics import TWELVE
from tests.scoring.test_geometries import official


@pytest.fixture(scope="module")
def segmenter(trained, tmp_path_factory):
    """The stored box detector with an untrained mask head, whose masks are blotchy and mostly filled."""
    boxes_only = detector.load(trained)
    torch.manual_seed(0)
    model = detector.build("tiny", boxes_only.classes, trained, **vars(boxes_only.config) | {"masks": True})
    with torch.no_grad():
        model.heads["masks"].predictor.weight.normal_(std=1)
        model.heads["masks"].predictor.bias.fill_(0.3)
    return detector.save(model, tmp_path_factory.mktemp("segmenter") / "model.pt")


@pytest.mark.parametrize("aligned", [True, False])
def test_compact_pasting_gives_the_pixels_of_dense_pasting(aligned):
    generator = torch.Generator().manual_seed(0)
    grids = functional.interpolate(torch.rand(60, 1, 5, 5, generator=generator), (28, 28), mode="bilinear")[:, 0]
    corners = torch.rand(60, 2, generator=generator) * 100 - 20
    boxes = torch.cat([corners, corners + 100 ** torch.rand(60, 2, generator=generator)], 1).clamp(0, 90)
    dense = paste(grids, boxes, (90, 90), aligned)[:, 0]
    differs = paste_masks(grids.numpy(), boxes.numpy(), (90, 90), aligned).dense() != (dense > 0.5)
    assert (dense > 0.5).sum() > 3000 and not differs[(dense - 0.5).abs() > 1e-5].any()


def test_pasting_makes_nothing_of_the_images_size():
    corners = np.random.default_rng(0).uniform(0, 2900, (1000, 2))
    grids, boxes = np.ones((1000, 28, 28), np.float32), np.concatenate([corners, corners + 60], 1)
    tracemalloc.start()
    masks = paste_masks(grids, boxes, (3000, 4000), True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert masks.areas().min() > 59 * 59 and peak < 3000 * 4000


def test_predict_gives_the_models_own_masks(segmenter, shapes):
    class OwnForward(detector.FasterRCNN):
        def forward(self, images, targets=None):
            return super().forward(images, targets)

    path, model = min((shapes / "val").iterdir()), detector.load(segmenter)
    [found] = detector.predict(segmenter, path, device="cpu")
    with torch.no_grad():
        [expected] = model([torch.from_numpy(np.array(Image.open(path))).permute(2, 0, 1)])
    assert isinstance(found["masks"], detector.Masks) and 0 < found["masks"].areas().max() < 56 * 56
    assert torch.equal(found["masks"].dense(), expected["masks"][:, 0] > 0.5)
    model.__class__ = OwnForward
    assert detector.predict(model, path)[0]["masks"].rle() == found["masks"].rle()
    assert "masks" not in detector.predict(segmenter, path, device="cpu", masks=False)[0]
    assert len(detector.predict(segmenter, path, device="cpu", score_threshold=1.0)[0]["masks"]) == 0

    drawn = [np.array(detector.draw(path, one, model.classes)) for one in (found, expected, found | {"masks": None})]
    assert (drawn[0] == drawn[1]).all() and (drawn[0] != drawn[2]).any(2).sum() > 100


def test_the_command_writes_masks_and_areas_at_the_files_full_size(run, segmenter, shapes, tmp_path):
    Image.open(min((shapes / "val").iterdir())).resize((1024, 768)).save(tmp_path / "large.jpg")  # is decoded reduced
    run("predict", f"checkpoint={segmenter}", "source=large.jpg", "output=out", "device=cpu")
    rows = json.loads((tmp_path / "out/detections.json").read_bytes())
    assert rows and (tmp_path / "out/pictures/large.jpg").is_file()
    for row in rows:
        assert row["segmentation"]["size"] == [768, 1024] and row["area"] == coco_mask.area(row["segmentation"])
    assert coco_mask.iou([coco_mask.toBbox(rows[0]["segmentation"])], [rows[0]["bbox"]], [0]) > 0.8


def test_eval_scores_what_it_writes_as_pycocotools_does(run, segmenter, shapes, tmp_path):
    file = json.loads((shapes / "val.json").read_bytes())
    for row in file["annotations"]:
        x, y, width, height = row["bbox"]
        row["segmentation"] = [[x, y, x + width, y, x + width, y + height, x + 4, y + height]]
    (tmp_path / "val.json").write_text(json.dumps(file))
    printed = run("eval", f"checkpoint={segmenter}", "data.val=val.json", f"data.val_images={shapes}", "output=out")
    metrics, rows = (json.loads((tmp_path / f"out/{name}.json").read_bytes()) for name in ("metrics", "detections"))
    assert [metrics[f"mask_{name}"] for name in TWELVE] == official(tmp_path / "val.json", rows)
    assert metrics["mask_AP50"] > 0.05 and f"mask  AP    {metrics['mask_AP']:.3f}" in printed
    assert f"mask AP<b>{metrics['mask_AP']:.3f}" in (tmp_path / "out/report.html").read_text()


def test_a_split_without_masks_gets_the_box_metrics(segmenter, shapes, tmp_path):
    file = json.loads((shapes / "val.json").read_bytes())
    file["annotations"] = [row | {"segmentation": []} for row in file["annotations"]]
    (tmp_path / "val.json").write_text(json.dumps(file))
    data = {"val": tmp_path / "val.json", "val_images": shapes, "workers": 0}
    metrics = detector.evaluate(checkpoint=segmenter, data=data, output=tmp_path / "out")
    assert metrics["AP"] > 0.1 and "mask_AP" not in metrics


class MaskFinder(Finder):
    """It also gives each object's visible part as a grid."""

    def find(self, image):
        found = super().find(image)
        grids = torch.zeros(len(found["boxes"]), 28, 28)
        for grid, (x1, y1, x2, y2) in zip(grids, found["boxes"].long()):
            grid.copy_(functional.interpolate(image[None, :1, y1:y2, x1:x2] / 255, (28, 28), mode="area")[0, 0])
        return found | {"masks": grids}


@pytest.mark.parametrize("radius", [10, 30, 90])
def test_an_object_on_a_seam_has_one_whole_mask(radius):
    y, x = np.mgrid[:300, :420]
    ring = np.abs(np.hypot(x - 100, y - 100) - 0.7 * radius) < 0.3 * radius  # the first tile ends at its centre
    image = torch.zeros(3, 300, 420, dtype=torch.uint8)
    image[0][ring] = 255
    [mask] = detector.predict(MaskFinder(masks=True), image)[0]["masks"].numpy()
    assert (mask & ring).sum() > 0.85 * (mask | ring).sum()
