"""The training step with a mask head, and runs with one."""

import json
import math
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from benchmarks.counting import count_ops
from detector.model.heads import mask_head, slots
from detector.training import validation
from tests.ops.support import NEEDS_GPU
from tests.training import test_step
from tests.training.test_replay import GPU, assert_same_steps, pair
from tests.training.test_step import make_stepper

MASKS = {"masks": True, "roi_samples": 16}


def make_batch(count=2, height=64, width=96, boxes=2, seed=0):
    """Every third has no mask at all."""
    bitmaps = torch.randint(256, (count, boxes, 56, 56), generator=torch.Generator().manual_seed(seed)).byte()
    has_mask = torch.full((count, boxes), seed % 3 < 2)
    columns = [{"masks": one, "has_mask": has} for one, has in zip(bitmaps, has_mask)]
    return test_step.make_batch(count, height, width, boxes, seed).with_columns(columns)


@pytest.fixture
def in_parts(monkeypatch):
    """The small models here upsample in parts and recompute that, as large ones do."""
    monkeypatch.setattr(mask_head, "_VALUES_AT_A_TIME", 8000)


@pytest.fixture
def fixed_shapes():
    """Eager steps run every slot, as they do on a GPU."""
    with patch.object(slots, "_keeps_shapes", lambda tensor: True):
        yield


@pytest.mark.parametrize(
    ("precision", "optimizer", "model"),
    [
        ("fp16", "muon", {}),
        pytest.param(
            "bf16", "sgd", {"version": 2, "head_norm": "bn", "cascade_ious": [0.5, 0.6]}, marks=pytest.mark.slow
        ),
    ],
)
def test_replayed_steps_equal_eager_ones_bit_for_bit(precision, optimizer, model, fixed_shapes, in_parts):
    graphed, eager = pair(precision=precision, model=MASKS | model, optimizer=optimizer)
    before = eager.model.heads["masks"].upsample.weight.clone()
    assert_same_steps((graphed, eager), 8, lambda step: [make_batch(boxes=1 + step % 4, seed=step)])
    assert graphed.replayed_steps == 5 and eager.read().skipped == 0
    assert not torch.equal(eager.model.heads["masks"].upsample.weight, before)


def test_a_step_reads_nothing_from_the_device(in_parts):
    stepper, batch = make_stepper("fp16", MASKS), make_batch()
    assert not count_ops(lambda: stepper.step([batch], 1e-3)).host_reads
    assert 0.6 < stepper.read().losses["loss_mask"] < 2


@pytest.mark.parametrize("precision", [pytest.param(name, marks=NEEDS_GPU) for name in ("fp16", "bf16")])
def test_steps_replay_on_a_gpu_and_never_wait_for_it(precision, in_parts):
    stepper, batch = make_stepper(precision, MASKS, device=GPU), make_batch().map(torch.Tensor.pin_memory)
    for _ in range(4):
        stepper.step([batch], 1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        stepper.step([batch], 1e-3)
        with torch.autocast("cuda"):
            stepper.model.losses(batch.to(GPU))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert stepper.replayed_steps >= 1 and all(map(math.isfinite, stepper.read().losses.values()))


@pytest.mark.slow
def test_compiled_step_is_one_graph_and_equals_the_eager_one(in_parts):
    torch._dynamo.utils.counters.clear()
    compiled, eager = (make_stepper("fp16", MASKS, compile=flag, optimizer="sgd") for flag in (True, False))
    for height, width, boxes in [(128, 160, 2), (192, 128, 40), (128, 128, 0)]:
        for stepper in (compiled, eager):
            stepper.step([make_batch(2, height, width, boxes)], 1e-3)
        assert compiled.read().losses == pytest.approx(eager.read().losses, rel=1e-3, abs=1e-6)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    torch.testing.assert_close(compiled.model.state_dict(), eager.model.state_dict(), rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_a_head_learns_the_shape_on_a_box_detector(trained, with_masks, run, tmp_path):
    """The masks are triangles, so a head that fills the box gets an IoU of 0.5, and no AP75."""
    steps = "train.steps=120 train.batch_size=4 train.lr=2e-3 train.warmup_steps=5 train.eval_every=0 augment.flip=0"
    keys = [*with_masks, with_masks[1].replace("train", "val", 1), *steps.split(), "precision=fp32", "data.workers=0"]
    run("train", "experiment=null", f"weights={trained}", *keys, f"output={tmp_path / 'run'}")
    assert json.loads((tmp_path / "run/metrics.json").read_bytes())["mask_AP75"] > 0.3


def test_the_best_weights_are_those_of_the_best_mask_ap(run, quick, with_masks, tmp_path, monkeypatch, board):
    score, planned = validation.score, [(0.5, 0.1), (0.2, 0.3), (0.9, 0.2)]

    def planned_score(*arguments):
        scores = score(*arguments)
        assert "mask_AP" in scores.metrics
        return replace(scores, metrics=scores.metrics | dict(zip(("AP", "mask_AP"), planned.pop(0))))

    monkeypatch.setattr(validation, "score", planned_score)
    printed = run(*quick, *with_masks, "train.eval_every=2", "train.val_loss=true", "output=run")
    metrics = json.loads((tmp_path / "run/metrics.json").read_bytes())
    assert (metrics["best_step"], metrics["best_mask_AP"]) == (4, 0.3) and "mask_AP 0.300" in printed
    assert {"val/mask_AP", "val/loss_mask", "val_class_mask_AP/circle"} < board(tmp_path / "run").keys()
