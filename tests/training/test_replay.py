"""The step as recorded graphs. The CPU's stand-in for them is in recording.py."""

import copy
import logging
from dataclasses import replace
from operator import itemgetter
from unittest.mock import Mock, patch

import pytest
import torch

import detector
from detector.config.training import RunConfig
from detector.runtime import replay
from detector.training import graphed_step
from detector.training.health import trial_loss
from detector.training.step import Stepper
from tests.ops.support import NEEDS_GPU
from tests.training.recording import record, with_graphs
from tests.training.test_step import make_batch, make_stepper, partly_labelled

SMALL = {"stem_channels": 4, "train_proposals": 40, "roi_samples": 16, "rpn_samples": 32}
GPU = torch.device("cuda", 0)


def pair(recorder=record, precision="fp32", model=None, **train):
    """A stepper with graphs, and one without."""
    with with_graphs(recorder):
        graphed = make_stepper(precision, SMALL | (model or {}), **train)
    return graphed, make_stepper(precision, SMALL | (model or {}), **train)


def assert_same_steps(steppers, steps=5, batches=lambda step: [make_batch(seed=step)]):
    for step in range(steps):
        for stepper in steppers:
            stepper.step(batches(step), 1e-3 * (1 + step % 7))
    ours, eager = ([one.scored_model().state_dict(), one.state_dict(), vars(one.read())] for one in steppers)
    torch.testing.assert_close(ours, eager, rtol=0, atol=0)


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("detector"), "propagate", True)
    return lambda: [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize(
    ("precision", "optimizer", "model"),
    [
        ("fp16", "adamw", {"norm": "bn"}),
        pytest.param("bf16", "muon", {"version": 2, "head_norm": "bn"}, marks=pytest.mark.slow),
        pytest.param("fp16", "muon", {"roi_pooling": "deformable", "roi_aligned": False}, marks=pytest.mark.slow),
        pytest.param(
            "fp16", "muon", {"first_stage": "dense", "box_loss": "giou", "iou_aware": True}, marks=pytest.mark.slow
        ),
        pytest.param("fp32", "sgd", {"cascade_ious": [0.5, 0.6], "recompute": True}, marks=pytest.mark.slow),
    ],
)
def test_30_replayed_steps_equal_eager_ones_bit_for_bit(precision, optimizer, model, warnings):
    def batches(step):
        return [make_batch(2, *[(64, 96), (96, 64)][step % 3 == 0], boxes=1 + step % 4, seed=step)]

    graphed, eager = pair(precision=precision, model=model, optimizer=optimizer, ema_decay=0.9)
    if optimizer == "adamw":  # an overflow on the way back, which a replay meets
        batches = overflowing(batches, graphed, eager)
    with patch.object(graphed.model, "losses", wraps=graphed.model.losses) as in_python:
        assert_same_steps((graphed, eager), 30, batches)
    assert in_python.call_count == 2 * 4 and not warnings()  # for each shape: three eager runs and the recording
    assert [graph.verified for graph in graphed.replayer.graphs.values()] == [True] * 3
    assert eager.read().skipped == (optimizer == "adamw")
    assert (graphed.replayed_steps, eager.replayed_steps) == (30 - 2 * 3, 0)


def overflowing(batches, *steppers):
    def with_a_huge_scale(step):
        for stepper in steppers if step in (15, 16) else []:
            stepper.scaler._scale.fill_(2.0**60 if stepper.steps == 15 else 16.0)
        return batches(step)

    return with_a_huge_scale


def test_uneven_micro_batches_of_a_frozen_backbone_accumulate(warnings):
    def batches(step):
        whole = make_batch(5, seed=step)
        return [whole.map(itemgetter(part)) for part in (slice(2), slice(2, 4), slice(4, 5))]

    def frozen(stepper):
        model = type(stepper.model)(replace(stepper.model.config, norm="frozen_bn", frozen_stages=2), ["a"])
        model.load_state_dict(stepper.model.state_dict(), strict=False)
        return model

    plain = make_stepper("fp16", SMALL)
    with with_graphs():
        graphed = graphed_step.make_stepper(frozen(plain), plain.config, plain.device)
    assert_same_steps((graphed, Stepper(frozen(plain), plain.config, plain.device)), 5, batches)
    assert len(graphed.replayer.graphs) == 3 and not warnings()


def test_a_planted_python_scalar_is_caught_and_costs_no_step(warnings):
    steppers = pair(ema_decay=0.9)
    for stepper in steppers:
        update = stepper.ema.update
        stepper.ema.update = lambda _, skipped, s=stepper, update=update: update(torch.full((), s.steps), skipped)
    assert_same_steps(steppers)
    [warning] = warnings()
    assert "a replay differs from the eager step" in warning and not steppers[0].replayer.graphs


def test_a_replay_that_gives_nan_is_a_mismatch(warnings):
    def spoiling(work):
        replay = record(work)
        return lambda: (replay(), steppers[0].gradients.flat[:1].fill_(torch.nan))

    steppers = pair(spoiling)
    assert_same_steps(steppers)
    assert "by nan" in warnings()[0]


@pytest.mark.parametrize("failing", [1, 2], ids=["gradients", "update"])
@pytest.mark.parametrize(
    ("error", "reason"), [(RuntimeError("not permitted"), "not permitted"), (torch.OutOfMemoryError(), "memory")]
)
def test_a_recording_that_fails_halfway_costs_no_step(failing, error, reason, warnings):
    def breaking(work):
        calls.append(work)
        if len(calls) != failing:
            return record(work)
        last_thing = (graphed.gradients, "collect") if failing == 1 else (graphed.scaler, "update")
        with patch.object(*last_thing, side_effect=error):
            return record(work)

    calls, (graphed, eager) = [], pair(breaking, model={"norm": "bn"})
    assert_same_steps((graphed, eager))
    [warning] = warnings()
    assert reason in warning and len(calls) == failing


@pytest.mark.parametrize("first_stage", ["rpn", "dense"])
def test_a_replay_heeds_each_batchs_unlabelled_classes(first_stage, warnings):
    graphed, eager = pair(precision="fp16", model={"first_stage": first_stage})
    assert_same_steps((graphed, eager), 6, lambda step: [partly_labelled(make_batch(seed=step), step)])
    assert graphed.replayed_steps == 3 and not warnings()


def test_graphs_give_way_when_an_eager_step_finds_no_memory(warnings):
    graphed, eager = pair(model={"norm": "bn"})
    losses = graphed.model.rpn.losses

    def short_of_memory(levels, anchors, batch, rois):
        if graphed.replayer.graphs and batch.images.shape[2] == 128:
            raise torch.OutOfMemoryError
        return losses(levels, anchors, batch, rois)

    graphed.model.rpn.losses = short_of_memory
    assert_same_steps((graphed, eager), 6, lambda step: [make_batch(height=128 if step == 4 else 64, seed=step)])
    assert ["too little memory" in warning for warning in warnings()] == [True]


def test_graphs_give_way_to_an_evaluation(run, quick, assert_same_run, tmp_path):
    run(*quick, "train.eval_every=4", "output=eager")
    detect, failures = detector.model.faster_rcnn.FasterRCNN.detect, [torch.OutOfMemoryError()]

    def failing_once(*arguments):
        if failures:
            raise failures.pop()
        return detect(*arguments)

    with with_graphs(), patch("detector.model.faster_rcnn.FasterRCNN.detect", failing_once):
        assert run(*quick, "train.eval_every=4", "output=graphs").count("too little memory") == 1
    assert_same_run(tmp_path / "eager", tmp_path / "graphs")


def test_shapes_beyond_the_bound_run_eagerly(monkeypatch, warnings):
    monkeypatch.setattr(replay, "MAX_GRAPHS", 2)
    steppers = pair()
    assert_same_steps(steppers, 8, lambda step: [make_batch(width=96 + 32 * (step % 2), seed=step)])
    assert len(steppers[0].replayer.graphs) == 2
    assert ["Some shapes of batch train without CUDA graphs" in warning for warning in warnings()] == [True]


def test_what_stands_in_the_way_of_graphs_is_named(monkeypatch):
    def obstacle(device=GPU, norm="gn", **keys):
        model = detector.build("tiny", ["a"], norm=norm)
        assert graphed_step.recorder_for(model, RunConfig(**keys), device) is None
        with pytest.raises(detector.UserError, match="cuda_graph=true, but") as error:
            graphed_step.recorder_for(model, RunConfig(cuda_graph=True, **keys), device)
        return str(error.value)

    monkeypatch.setattr(graphed_step, "missing_reason", lambda *_: "NVRTC is missing")
    monkeypatch.setattr(graphed_step.ranks, "count", lambda: 2)
    monkeypatch.setattr(graphed_step.ranks, "highest", lambda own: own)
    assert "device is cpu" in obstacle(torch.device("cpu")) and "compile" in obstacle(compile=True)
    assert "BatchNorm" in obstacle(norm="bn") and "NVRTC" in obstacle()
    monkeypatch.setattr(graphed_step, "missing_reason", lambda *_: None)
    monkeypatch.setattr(graphed_step.ranks, "highest", lambda own: 1)
    assert "another rank" in obstacle()


@pytest.mark.parametrize("optimizer", [pytest.param(name, marks=NEEDS_GPU) for name in ("adamw", "sgd", "muon")])
def test_real_graphs_prove_themselves_and_equal_deterministic_eager_steps(optimizer, warnings):
    steppers = [make_stepper("fp16", device=GPU, optimizer=optimizer, ema_decay=0.9) for _ in range(2)]
    steppers[1].replayer.recorder = None
    with detector.runtime.devices.deterministic_algorithms(True):
        assert_same_steps(steppers, 12, lambda step: [make_batch(width=96 + 32 * (step % 2), seed=step)])
    assert not warnings() and [graph.verified for graph in steppers[0].replayer.graphs.values()] == [True] * 3


@pytest.mark.parametrize("wait", [pytest.param(torch.cuda.synchronize, marks=NEEDS_GPU)])
def test_training_survives_a_capture_that_cuda_voids(wait, warnings):
    stepper = make_stepper(device=GPU)
    stepper.model.fpn.register_forward_hook(lambda *_: wait())
    for step in range(4):
        stepper.step([make_batch(seed=step)], 1e-3)
    assert len(warnings()) == 1 and stepper.read().skipped == 0


def test_an_eager_step_between_replays_copies_no_state(monkeypatch):
    graphed, _ = pair()
    for step in range(4):
        graphed.step([make_batch(seed=step)], 1e-3)
    copied, snapshot = [], replay._Snapshot
    monkeypatch.setattr(
        replay, "_Snapshot", lambda tensors, device: copied.append(tensors) or snapshot(tensors, device)
    )
    graphed.step([make_batch(height=96)], 1e-3)
    assert not copied and graphed.replayed_steps == 1
    for _ in range(2):  # recording and verifying the new shape copy its gradients, and neither weights nor moments
        graphed.step([make_batch(height=96)], 1e-3)
    assert [sum(map(torch.numel, tensors)) for tensors in copied] == [graphed.gradients.flat.numel() + 4] * 3


def test_the_trial_loss_takes_one_image_at_a_time_and_graphs_give_way_to_it(warnings):
    graphed, eager = pair()
    assert_same_steps((graphed, eager), 3)
    losses, sizes = graphed.model.losses, []

    def short_of_memory(batch):
        if graphed.replayer.graphs:
            raise torch.OutOfMemoryError
        sizes.append(len(batch.images))
        return losses(batch)

    graphed.model.losses = short_of_memory
    assert trial_loss(graphed, make_batch(3)) == trial_loss(eager, make_batch(3))
    assert sizes == [1, 1, 1] and ["too little memory" in warning for warning in warnings()] == [True]


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_further_losses_are_logged_and_unused_parameters_left_alone(optimizer, warnings):
    def with_more(model):
        losses = model.losses
        model.unused = torch.nn.Linear(4, 4)
        model.losses = lambda batch: losses(batch) | {"loss_extra": model.rpn.conv.bias.sum() * 0 + 0.25}
        return model

    plain = make_stepper("fp32", SMALL, optimizer=optimizer)
    torch.manual_seed(1)
    eager = Stepper(with_more(copy.deepcopy(plain.model)), plain.config, plain.device)
    torch.manual_seed(1)
    graphed = graphed_step.GraphedStepper(with_more(plain.model), plain.config, plain.device, record)
    unused = eager.model.unused.weight.clone()
    assert_same_steps((graphed, eager))
    graphed.step([make_batch()], 1e-3)
    assert graphed.read().losses["loss_extra"] == 0.25 and not warnings()
    assert torch.equal(graphed.model.unused.weight, unused)


def test_a_recording_leaves_the_sync_debug_mode_alone():
    """Under "error", PyTorch 2.14's own first random draw in a capture raises."""
    with patch("torch.cuda") as cuda:
        function = Mock()
        assert replay.CudaRecorder(GPU)(function) is cuda.CUDAGraph().replay
    function.assert_called_once_with()
    cuda.set_sync_debug_mode.assert_not_called()
