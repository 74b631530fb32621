"""Keypoints from the files to the batch, the training step with their head, and runs with it."""

import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image

import detector
from benchmarks.counting import count_ops
from detector.loading.sample_keypoints import SampleKeypoints
from detector.model.faster_rcnn import FasterRCNN
from detector.model.heads import slots
from tests.training import test_step
from tests.training.test_replay import assert_same_steps, pair
from tests.training.test_step import make_stepper

KEYPOINTS = {"keypoints": True, "keypoint_names": ["a", "b"], "keypoint_convs": [8, 8], "keypoint_samples": 4}


def make_batch(boxes=2, seed=0):
    """Every third has no labelled point at all."""
    batch = test_step.make_batch(2, 64, 96, boxes, seed)
    corners = batch.gt_boxes.unflatten(2, (2, 2))
    points = 0.8 * corners + 0.2 * corners.flip(2)
    return batch._replace(columns={"keypoints": torch.nn.functional.pad(points, (0, 1), value=seed % 3 < 2)})


def test_replayed_steps_equal_eager_ones_bit_for_bit():
    graphed, eager = pair(precision="fp16", model=KEYPOINTS, optimizer="muon")
    before = eager.model.heads["keypoints"].convs[0].weight.clone()
    with patch.object(slots, "_keeps_shapes", lambda tensor: True):  # as on a GPU
        assert_same_steps((graphed, eager), 6, lambda step: [make_batch(1 + step % 4, step)])
    assert graphed.replayed_steps == 3 and eager.read().skipped == 0
    assert not torch.equal(eager.model.heads["keypoints"].convs[0].weight, before)


def test_neither_a_step_nor_detecting_reads_from_the_device():
    stepper, batch = make_stepper("bf16", KEYPOINTS | {"max_detections": 4}), make_batch()
    assert not count_ops(lambda: stepper.step([batch], 1e-3)).host_reads
    assert 7 < stepper.read().losses["loss_keypoint"] < 10
    assert not count_ops(lambda: stepper.model.eval().detect(batch)).host_reads


@pytest.mark.slow
def test_compiled_step_is_one_graph_and_equals_the_eager_one():
    torch._dynamo.utils.counters.clear()
    compiled, eager = (make_stepper("fp16", KEYPOINTS, compile=flag, optimizer="sgd") for flag in (True, False))
    for stepper in (compiled, eager):
        stepper.step([make_batch()], 1e-3)
    assert compiled.read().losses == pytest.approx(eager.read().losses, rel=1e-3, abs=1e-6)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_points_follow_any_affine_map_and_only_a_mirror_swaps_them():
    points = SampleKeypoints(np.array([[[1.0, 2, 2], [3, 5, 1]]]), (1, 0))
    turn = np.array([[0.6, -0.8, 10], [0.8, 0.6, 0], [0, 0, 1]])
    np.testing.assert_allclose(points.moved(turn).points, [[[9, 2, 2], [7.8, 5.4, 1]]])
    np.testing.assert_allclose(points.moved(np.diag([1, -1, 1]) @ turn).points, [[[7.8, -5.4, 1], [9, -2, 2]]])


@pytest.mark.parametrize(
    ("names", "keys", "mirrors"),
    [
        (["nose", "left", "right"], ["augment.mosaic=0.5"], True),
        (["nose", "left", "right"], ["model.tile=64"], True),
        (["1", "2", "3"], [], False),
    ],
)
def test_the_model_gets_each_point_on_its_dot(run, quick, tmp_path, monkeypatch, names, keys, mirrors):
    """The dots are red, green and blue, clockwise. The photo is stored on its side, with an EXIF tag."""
    dots, pixels, seen = np.array([(41, 21), (75, 61), (29, 53)]), np.zeros((80, 112, 3), np.uint8), []
    for channel, (x, y) in enumerate(dots):
        pixels[y - 5 : y + 5, x - 5 : x + 5, channel] = 255
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save("a.jpg", exif=exif, quality=100, subsampling=0)
    row = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [20, 12, 64, 56]}
    file = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 112, "height": 80}],
        "categories": [{"id": 1, "name": "face", "keypoints": names}],
        "annotations": [row | {"keypoints": np.column_stack([dots, [2, 1, 2]]).ravel().tolist()}],
    }
    Path("a.json").write_text(json.dumps(file))
    losses = FasterRCNN.losses
    monkeypatch.setattr(FasterRCNN, "losses", lambda model, batch: seen.append(batch) or losses(model, batch))
    keys = [*keys, *["augment.vertical_flip=0.5", "augment.rotate90=0.5", "augment.jitter=[0.8,1.8]", "precision=fp32"]]
    keys += ["model.keypoints=true", "model.max_detections=2", "train.val_loss=true", "train.eval_every=0"]
    printed = run(*quick, "data.train=a.json", "data.val=a.json", *keys, "output=run")
    assert ("images are not flipped" in printed) != mirrors

    orders, cut = [], 0
    for batch in seen:
        for image, slot in batch.gt_labels.nonzero().tolist():
            points, (width, height) = batch.columns["keypoints"][image, slot], batch.sizes[image]
            x, y = points[points[:, 2] > 0, :2].long().T
            colours = batch.images[image][:, y.clamp(max=height - 1), x.clamp(max=width - 1)].float()
            assert (colours.amax(0) > 0.4 * batch.images.max()).all()
            if len(x) == 3:
                orders.append(tuple(colours.argmax(0).tolist()))
                assert torch.linalg.det(points[1:, :2] - points[:1, :2]) > 0  # left stays on the face's left
            cut += len(x) < 3
    assert set(orders) == ({(0, 1, 2), (0, 2, 1)} if mirrors else {(0, 1, 2)}) and cut


def test_a_run_names_its_points_and_the_next_goes_on_without_the_key(run, quick, with_keypoints, tmp_path, board):
    small = ["train.steps=2", "model.max_detections=3", "precision=fp32"]
    printed = run(*quick, *with_keypoints, *small, "model.keypoint_sigmas=[0.1]", "output=first")
    metrics = json.loads((tmp_path / "first/metrics.json").read_bytes())
    assert metrics["best_keypoint_AP"] == metrics["keypoint_AP"] and "Best keypoint_AP" in printed
    assert {"val/keypoint_AP", "val_class_keypoint_AP/circle"} < board(tmp_path / "first").keys()
    run("train", "weights=first", *with_keypoints[1:], "train.steps=1", "data.workers=0", "output=second")
    config = detector.load(tmp_path / "second").config
    assert config.keypoint_names == ("top", "left_foot", "right_foot")
    assert (config.keypoint_flips, config.keypoint_sigmas) == ((0, 2, 1), (0.1,) * 3)


@pytest.mark.slow
def test_a_head_learns_the_points_on_a_box_detector(trained, with_keypoints, run, tmp_path):
    steps = "train.steps=60 train.batch_size=4 train.lr=2e-3 train.warmup_steps=5 train.eval_every=0 precision=fp32"
    keys = [*with_keypoints, with_keypoints[1].replace("train", "val", 1), *steps.split(), "data.workers=0"]
    run("train", "experiment=null", f"weights={trained}", *keys, "model.keypoint_samples=4", "output=run")
    metrics = json.loads((tmp_path / "run/metrics.json").read_bytes())
    assert metrics["keypoint_AP50"] > 0.5 and metrics["keypoint_median_error"] < 3
