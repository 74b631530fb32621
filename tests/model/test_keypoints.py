"""The keypoint head: against torchvision's, and from one set of weights to another."""

from unittest.mock import patch

import pytest
import torch
from torch.nn import functional
from torchvision.models import detection
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.roi_heads import heatmaps_to_keypoints, keypoints_to_heatmap

import detector
from detector.config.model import COCO_KEYPOINTS
from detector.model.heads import slots
from detector.model.heads.heatmaps import heatmap_cells, peaks, scores_at
from detector.weights.torchvision_import import convert_weights
from tests.model.test_torchvision_import import EVERY_CANDIDATE
from tests.ops.support import NEEDS_GPU

SMALL = {"stem_channels": 4, "fpn_channels": 8, "head_channels": 16, "min_size": 64, "keypoints": True}
THREE = SMALL | {"keypoint_names": ["a", "b", "c"]}
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]


@pytest.fixture
def with_points(targets):
    """A point inside the box, one near its far corner, and one that is unlabelled or else outside it."""
    points = [[[[20, 30, 2], [59, 49, 1], [30, 30, 0]], [[70, 41, 2], [114, 84, 2], [40, 20, 2]]]]
    points += [[[[33, 99, 1], [94, 119, 2], [0, 0, 0]]]]
    return [target | {"keypoints": torch.tensor(one).float()} for target, one in zip(targets, points)]


@pytest.fixture
def keypoint_rcnn(small_torchvision):
    def build(**options):
        parts = small_torchvision()
        heads = {"box_head": parts.roi_heads.box_head, "box_predictor": parts.roi_heads.box_predictor}
        heads |= {"keypoint_head": KeypointRCNNHeads(16, [12, 8]), "keypoint_predictor": KeypointRCNNPredictor(8, 3)}
        heads["keypoint_predictor"].kps_score_lowres.bias.data.normal_()
        return detection.KeypointRCNN(parts.backbone, min_size=96, max_size=160, **heads, **options).double()

    return build


def test_losses_and_gradients_equal_torchvisions(keypoint_rcnn, images, with_points):
    theirs = keypoint_rcnn(rpn_post_nms_top_n_train=100, **EVERY_CANDIDATE)
    ours, images = detector.from_torchvision(theirs), [image.double() for image in [*images, images[0].flip(1)]]
    empty = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0).long(), "keypoints": torch.zeros(0, 3, 3)}
    targets = [target | {"boxes": target["boxes"].double()} for target in [*with_points, empty]]
    expected, found = theirs(images, targets), ours(images, targets)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0, check_dtype=False)
    sum(expected.values()).backward(), sum(found.values()).backward()
    wanted = convert_weights({name: one.grad for name, one in theirs.named_parameters()}, "the gradients")
    for name, gradient in wanted.items():  # the last bias has none, since it shifts a whole heatmap
        assert (ours.get_parameter(name).grad - gradient).norm() < 1e-6 * gradient.norm() + 1e-12, name


@torch.no_grad()
@pytest.mark.parametrize("device", DEVICES)
def test_points_equal_torchvisions(keypoint_rcnn, images, device, tmp_path):
    theirs = keypoint_rcnn(box_detections_per_img=20).eval().to(device)
    torch.save(theirs.state_dict(), tmp_path / "theirs.pth")
    stored = detector.load(tmp_path / "theirs.pth", min_size=96, max_size=160, max_detections=20).to(device).double()
    images = [image.double().to(device) for image in images]
    for ours in (detector.from_torchvision(theirs), stored):
        for found, expected in zip(ours(images), theirs(images), strict=True):
            assert found["keypoints"].shape == (20, 3, 3) and 0 < found["keypoints"][..., 2].min() < 1
            points = found["keypoints"][..., :2].float()  # theirs are fp32 even here
            torch.testing.assert_close(points, expected["keypoints"][..., :2], rtol=0, atol=1e-3)


def test_targets_equal_torchvisions_on_and_beyond_a_boxs_edges():
    keypoints = torch.cartesian_prod(*[torch.tensor([9.99, 10, 33.3, 70, 70.01])] * 2, torch.tensor([0.0, 1]))[None]
    boxes = torch.tensor([[10.0, 10, 70, 70]])
    cells, counted = heatmap_cells(keypoints, boxes)
    assert counted.sum() == 9
    torch.testing.assert_close((cells, counted.long()), keypoints_to_heatmap(keypoints, boxes, 56))


def test_the_search_finds_torchvisions_peak_of_noise_in_boxes_of_any_size():
    sides = torch.cat([torch.tensor([[0.2, 3], [112, 113], [1333, 40], [700, 900]]), 2 ** (9 * torch.rand(60, 2))])
    boxes = torch.cat([corners := 50 * torch.rand(len(sides), 2), corners + sides], 1).double()
    heatmaps = functional.interpolate(torch.randn(len(boxes), 4, 28, 28).double(), scale_factor=2.0, mode="bilinear")
    expected = heatmaps_to_keypoints(heatmaps, boxes)[0][..., :2]
    torch.testing.assert_close(peaks(heatmaps, boxes).float(), expected, rtol=0, atol=1e-3)


def test_a_score_is_the_probability_near_the_point():
    heatmaps, boxes = torch.zeros(1, 3, 56, 56), torch.tensor([[100.0, 200, 156, 256]])
    heatmaps[0, :2, 20, 30] = heatmaps[0, 1, 50, 5] = 50
    scores = scores_at(heatmaps, torch.tensor([130.5, 220.5]).expand(1, 3, 2), boxes)
    assert scores[0].tolist() == pytest.approx([1, 0.5, 0.032], abs=1e-3)


@pytest.mark.slow
def test_coco_weights_are_those_of_torchvisions_keypoint_rcnn(tmp_path, monkeypatch):
    theirs = detection.keypointrcnn_resnet50_fpn(weights_backbone=None)
    weights = detection.KeypointRCNN_ResNet50_FPN_Weights.COCO_V1
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    path = tmp_path / "hub/checkpoints" / weights.url.rpartition("/")[2]
    path.parent.mkdir(parents=True)
    torch.save(theirs.state_dict(), path)
    ours = detector.build("r50_fpn", ["dog", "person"], "coco", keypoints=True)
    assert ours.config.norm_eps == 0 and list(ours.config.point_names) == weights.meta["keypoint_names"]
    head, their_heads = ours.heads["keypoints"], theirs.roi_heads
    assert torch.equal(head.predictor.weight, their_heads.keypoint_predictor.kps_score_lowres.weight)
    assert torch.equal(head.convs[7].weight, their_heads.keypoint_head[14].weight)
    assert torch.equal(ours.roi_heads.stages[0].classifier.weight[2], their_heads.box_predictor.cls_score.weight[1])


def test_other_keypoint_heads_are_refused(keypoint_rcnn):
    for change, message in [
        (lambda heads: setattr(heads.keypoint_roi_pool, "output_size", (7, 7)), "14 x 14"),
        (lambda heads: setattr(heads.keypoint_head[2], "dilation", (2, 2)), "dilated"),
        (lambda heads: setattr(heads.keypoint_predictor, "up_scale", 4), "up_scale"),
    ]:
        change((theirs := keypoint_rcnn()).roi_heads)
        with pytest.raises(detector.UserError, match=message):
            detector.from_torchvision(theirs)


def losses_and_gradients(model, images, targets):
    torch.manual_seed(0)
    model.zero_grad()
    losses = model.train()(images, targets)
    sum(losses.values()).backward()
    return losses, {name: parameter.grad for name, parameter in model.named_parameters()}


def test_running_every_slot_changes_nothing(images, with_points):
    model = detector.build("tiny", ["a", "b"], **THREE, test_proposals=20, nms_iou=0.1).double()
    skipping = losses_and_gradients(model, images, with_points), model.eval()(images)
    with patch.object(slots, "_keeps_shapes", lambda tensor: True):
        torch.testing.assert_close((losses_and_gradients(model, images, with_points), model.eval()(images)), skipping)
    model.score_threshold = 1.0
    assert [one["keypoints"].shape for one in model(images)] == [(0, 3, 3)] * 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_unlabelled_points_give_no_loss_and_coordinates_stay_fp32(images, with_points, dtype):
    model = detector.build("tiny", ["a", "b"], **THREE, max_detections=5, keypoint_samples=1)
    unlabelled = [one | {"keypoints": one["keypoints"] * torch.tensor([torch.nan, 1, 0])} for one in with_points]
    with torch.autocast("cpu", dtype):
        losses, gradients = losses_and_gradients(model, images, unlabelled)
        assert losses["loss_keypoint"] == 0 < losses["loss_box_reg"]
        assert all(gradient.isfinite().all() for gradient in gradients.values())
        assert not any(gradient.any() for name, gradient in gradients.items() if name.startswith("heads."))
        unlabelled[0]["keypoints"][1] = with_points[0]["keypoints"][1]  # so the only sample must go to this object
        assert model(images, unlabelled)["loss_keypoint"] > 5
        [found] = model.eval()([functional.interpolate(images[0][None], scale_factor=9.0)[0]])
    points = found["keypoints"][..., :2]
    assert points.dtype == torch.float32 and (points != points.to(dtype)).float().mean() > 0.9


def test_targets_without_fitting_points_are_named(images, with_points):
    model = detector.build("tiny", ["a", "b"], **SMALL)
    assert model.config.point_names == COCO_KEYPOINTS
    with pytest.raises(ValueError, match=r"targets\[0\]\['keypoints'\].*\[2, 17, 3\], not \[2, 3, 3\]"):
        model(images, with_points)


def test_points_keep_their_weights_by_name(tmp_path):
    boxes_only = detector.save(detector.build("tiny", ["a"], **SMALL | {"keypoints": False}), tmp_path / "boxes.pt")
    first = detector.build("tiny", ["a"], boxes_only, **THREE)
    path, old = detector.save(first, tmp_path / "points.pt"), first.heads["keypoints"].predictor.weight
    assert torch.equal(detector.build("tiny", ["a"], path, **SMALL).heads["keypoints"].predictor.weight, old)
    new = detector.build("tiny", ["a"], path, **SMALL, keypoint_names=["c", "x"]).heads["keypoints"].predictor.weight
    assert torch.equal(new[:, 0], old[:, 2]) and not (new[:, 1:] == old).any()
    assert not detector.load(path, keypoints=False).heads
    with pytest.raises(detector.UserError, match="has no keypoint head"):
        detector.load(boxes_only, keypoints=True)
