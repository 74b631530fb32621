"""The training step with the rotated head, and runs with it."""

import json

import pytest
import torch
from PIL import Image, ImageDraw
from torchvision.ops import box_convert

import detector
from benchmarks.counting import count_ops
from tests.model.test_rotated_head import upright
from tests.training import test_step
from tests.training.test_replay import assert_same_steps, pair
from tests.training.test_step import make_stepper

ROTATED = {"rotated": True, "voting_iou": 0.6}


def make_batch(boxes=2, seed=0):
    batch = test_step.make_batch(2, 64, 96, boxes, seed)
    sizes = batch.gt_boxes[..., 2:] - batch.gt_boxes[..., :2]
    rotated = torch.cat([batch.gt_boxes[..., :2] + sizes / 2, 0.8 * sizes, 10.0 * batch.gt_labels[..., None]], 2)
    return batch._replace(columns={"rotated_boxes": rotated})


def test_replayed_steps_equal_eager_ones_bit_for_bit():
    graphed, eager = pair(precision="fp16", model=ROTATED, optimizer="muon")
    before = eager.model.heads["rotated"].fc1.weight.clone()
    assert_same_steps((graphed, eager), 6, lambda step: [make_batch(1 + step % 4, step)])
    assert graphed.replayed_steps == 3 and eager.read().skipped == 0
    assert not torch.equal(eager.model.heads["rotated"].fc1.weight, before)


def test_neither_a_step_nor_detecting_reads_from_the_device():
    stepper, batch = make_stepper("bf16", ROTATED), make_batch()
    assert not count_ops(lambda: stepper.step([batch], 1e-3)).host_reads
    assert 0.2 < stepper.read().losses["loss_rotated"] < 3
    assert not count_ops(lambda: stepper.model.eval().detect(batch)).host_reads


@pytest.mark.slow
def test_compiled_step_is_one_graph_and_equals_the_eager_one():
    torch._dynamo.utils.counters.clear()
    compiled, eager = (make_stepper("fp16", ROTATED, compile=flag, optimizer="sgd") for flag in (True, False))
    for stepper in (compiled, eager):
        stepper.step([make_batch()], 1e-3)
    assert compiled.read().losses == pytest.approx(eager.read().losses, rel=1e-3, abs=1e-6)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_a_run_is_judged_by_rotated_ap_and_the_next_goes_on_without_the_key(run, quick, with_rotated, tmp_path, board):
    printed = run(*quick, *with_rotated, "train.steps=2", "model.max_detections=3", "precision=fp32", "output=first")
    metrics = json.loads((tmp_path / "first/metrics.json").read_bytes())
    assert metrics["best_rotated_AP"] == metrics["rotated_AP"] and "rotated  AP" in printed
    assert {"val/rotated_AP", "val_class_rotated_AP/circle"} < board(tmp_path / "first").keys()
    data = [key for key in with_rotated if key.startswith("data.")]
    run("train", "weights=first", *data, "train.steps=1", "data.workers=0", "output=second")
    assert detector.load(tmp_path / "second").config.rotated


@pytest.mark.slow
def test_a_head_learns_the_angles_of_bars_and_squares(trained, run, tmp_path):
    torch.manual_seed(0)
    images, rows, angles = [], [], 180 * torch.rand(40, 2)
    for number in range(40):
        images.append({"id": number, "file_name": f"{number}.png"})
        picture = Image.new("RGB", (128, 128), "grey")
        for place, angle in zip(((34, 34), (94, 94)), angles[number]):
            box = torch.tensor([*place, *[(50, 14), (36, 36)][number % 2], angle])
            corners, (x1, y1, x2, y2) = box_convert(box, "cxcywhr", "xyxyxyxy").tolist(), upright(box).tolist()
            ImageDraw.Draw(picture).polygon(corners, "red")
            rows.append({"image_id": number, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1]})
            rows[-1]["segmentation"] = [corners]
        picture.save(tmp_path / f"{number}.png")
    file = {"images": images, "annotations": rows, "categories": [{"id": 1, "name": "square"}]}
    (tmp_path / "set.json").write_text(json.dumps(file))
    keys = "train.steps=300 train.batch_size=4 train.lr=2e-3 train.warmup_steps=5 train.eval_every=0 precision=fp32"
    keys += " data.train=set.json data.val=set.json data.workers=0 model.rotated=true augment.rotate=20"
    run("train", "experiment=null", f"weights={trained}", *keys.split(), "output=run")
    metrics = json.loads((tmp_path / "run/metrics.json").read_bytes())
    assert metrics["rotated_AP50"] > 0.9 and metrics["rotated_AP75"] > 0.7
    squares = [found["rotated_boxes"][:2] for found in detector.predict("run", [f"{n}.png" for n in range(1, 40, 2)])]
    found = torch.stack([boxes[boxes[:, 0].argsort(), 4] for boxes in squares])
    assert ((found - angles[1::2] + 45) % 90 - 45).abs().median() < 22.5 / 2  # half of what chance gives
