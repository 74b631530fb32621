"""Starting from COCO weights. The stand-in is the detector of shapes, with its rows spread over COCO's 90 labels."""

import json
import math
from dataclasses import replace

import pytest
import torch
from PIL import Image
from torchvision.ops import box_convert, box_iou
from torchvision.transforms.functional import pil_to_tensor

import detector
from detector.weights.checkpoint import read_file
from detector.weights.torchvision_import import COCO_CLASSES

NAMES_IN_COCO = ["person", "dog", "teddy bear"]  # of the circle, the square and the triangle
UNUSED = torch.tensor([name == "N/A" for name in COCO_CLASSES])


@pytest.fixture(scope="module")
def stand_in(trained, tmp_path_factory):
    source = read_file(trained)
    weights, places = dict(source.weights), torch.tensor([COCO_CLASSES.index(name) for name in NAMES_IN_COCO])
    for kind in ("weight", "bias"):
        rows = weights[f"roi_heads.stages.0.classifier.{kind}"]
        # As after training with 91 labels: the absent classes' logits stay near 0, and the others' rise far above.
        rows, classifier = rows + (7 if kind == "bias" else 0), rows.new_zeros(91, *rows.shape[1:])
        classifier[0], classifier[places + 1] = rows[0], rows[1:]
        rows = weights[f"roi_heads.stages.0.regressor.{kind}"].unflatten(0, (3, 4))
        regressor = torch.stack([rows.mean(0)] * 90)
        regressor[places], regressor[UNUSED] = rows, 0  # weight decay leaves nothing of unused rows
        weights |= {
            f"roi_heads.stages.0.classifier.{kind}": classifier,
            f"roi_heads.stages.0.regressor.{kind}": regressor.flatten(0, 1),
        }
    path = tmp_path_factory.mktemp("coco") / "coco.pt"
    replace(source, classes=COCO_CLASSES, category_ids=list(range(1, 91)), weights=weights).save(path)
    return path


@pytest.fixture(scope="module")
def labelled(shapes):
    """Images and their targets, in which the circle, the square and the triangle are 1, 2 and 3."""
    content, images, targets = json.loads((shapes / "val.json").read_text()), [], []
    for image in content["images"]:
        objects = [one for one in content["annotations"] if one["image_id"] == image["id"]]
        boxes = torch.tensor([one["bbox"] for one in objects], dtype=torch.float32).reshape(-1, 4)
        labels = torch.tensor([one["category_id"] for one in objects], dtype=torch.int64)
        images.append(pil_to_tensor(Image.open(shapes / image["file_name"])))
        targets.append({"boxes": box_convert(boxes, "xywh", "xyxy"), "labels": labels})
    return images, targets


def start(stand_in, classes, **keys):
    torch.manual_seed(0)
    return detector.build("tiny", classes, stand_in, stem_channels=8, fpn_channels=16, head_channels=32, **keys)


@torch.no_grad()
@pytest.mark.parametrize("classes", [["a", "b", "c"], ["Person", "b", "c"], list("abcdefg")], ids="".join)
def test_the_first_loss_is_below_that_of_a_fresh_classifier(stand_in, labelled, classes):
    assert start(stand_in, classes)(*labelled)["loss_classifier"] < 0.7 * math.log(1 + len(classes))


@torch.no_grad()
def test_new_classes_start_at_a_third_of_the_backgrounds_probability(stand_in):
    for stage in start(stand_in, ["a", "dog", "b"], cascade_ious=(0.5, 0.6)).roi_heads.stages:
        logits, _ = stage(torch.rand(5, 16, 7, 7), torch.ones(1, 5, dtype=torch.bool))
        background, a, _, b = logits[0].double().softmax(1).T
        torch.testing.assert_close((a + b) / background, torch.full((5,), 1 / 3).double(), rtol=1e-4, atol=0)


@torch.no_grad()
@pytest.mark.parametrize("shared_regressor", [False, True])
def test_known_classes_are_detected_before_any_step(stand_in, labelled, shared_regressor, caplog):
    model = start(stand_in, ["Person", "DOG", "Teddy_Bear", "axolotl"], shared_regressor=shared_regressor).eval()
    assert "kept from the weights: Person, DOG, Teddy_Bear. Started afresh: axolotl." in caplog.text
    model.score_threshold, is_found = 0.5, []
    for found, target in zip(model(labelled[0]), labelled[1]):
        same_class = target["labels"][:, None] == found["labels"]
        is_found += ((box_iou(target["boxes"], found["boxes"]) >= 0.5) & same_class).any(1).tolist()
        assert 4 not in found["labels"]
    assert len(is_found) > 10 and sum(is_found) >= 0.7 * len(is_found)


def test_the_unused_labels_are_neither_averaged_nor_matched(stand_in, trained, caplog):
    model = start(stand_in, ["N/A", "dog"], shared_regressor=True)
    assert "kept from the weights: dog. Started afresh: N/A." in caplog.text
    for kind, rows in detector.load(trained).roi_heads.stages[0].regressor.named_parameters():
        torch.testing.assert_close(model.roi_heads.stages[0].regressor.get_parameter(kind), sum(rows.chunk(3)) / 3)


def test_the_exact_name_wins_and_n_a_may_be_a_users_own_class(trained, tmp_path):
    replace(read_file(trained), classes=["Cat", "cat", "N/A"]).save(tmp_path / "own.pt")
    rows = start(tmp_path / "own.pt", ["cat", "N/A", "Cat"]).roi_heads.stages[0].classifier.weight
    assert torch.equal(rows, detector.load(trained).roi_heads.stages[0].classifier.weight[[0, 2, 3, 1]])
