import copy
import math
import re
from dataclasses import replace

import pytest
import torch

import detector
from benchmarks.counting import count_ops
from detector.batch import pad_batch
from detector.config.training import RunConfig, TrainConfig
from detector.training import graphed_step
from detector.training.optimizer import make_optimizer

CPU = torch.device("cpu")


def make_batch(count=2, height=64, width=96, boxes=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    images = list(torch.randint(256, (count, 3, height, width), generator=generator, dtype=torch.uint8))
    corners = torch.rand(count, boxes, 2, generator=generator) * 30
    gt_boxes = torch.cat([corners, corners + 12 + torch.rand(count, boxes, 2, generator=generator) * 20], -1)
    return pad_batch(images, list(gt_boxes), list(torch.ones(count, boxes, dtype=torch.int64)), height, width)


def partly_labelled(batch, seed):
    generator, count = torch.Generator().manual_seed(seed), len(batch.images)
    unlabelled = torch.rand(count, 4, 1, generator=generator) < 0.5
    return batch._replace(unlabelled=unlabelled, seams=torch.randint(64, (count, 2), generator=generator))


def poisoned(batch):
    return batch._replace(images=torch.full(batch.images.shape, math.inf))


def make_stepper(precision="fp32", model=None, device=CPU, compile=False, **train):
    torch.manual_seed(0)
    model = detector.build("tiny", ["a"], **{"stem_channels": 8, "fpn_channels": 8, **(model or {})})
    train = TrainConfig(**{"loss_scale": 16.0, **train})
    return graphed_step.make_stepper(
        model, RunConfig(precision=precision, train=train, compile=compile, compile_backend="aot_eager"), device
    )


def snapshot(stepper):
    return copy.deepcopy([stepper.model.state_dict(), stepper.scored_model().state_dict()])


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_fused_step_equals_the_plain_optimizer(optimizer):
    stepper, batch = make_stepper(optimizer=optimizer, clip_norm=0.5, norm_weight_decay=0.05), make_batch()
    plain = copy.deepcopy(stepper.model)
    options = {"lr": 1e-3, "weight_decay": 0.05, "foreach": False}
    make = {
        "sgd": lambda x: torch.optim.SGD(x, momentum=0.9, **options),
        "adamw": lambda x: torch.optim.AdamW(x, **options),
    }
    reference = make[optimizer](plain.parameters())
    for step in range(2):
        plain.load_state_dict(stepper.model.state_dict())
        stepper.step([batch], 1e-3)
        stepper.seed_samplers(step)
        reference.zero_grad()
        torch.stack(list(plain.losses(batch).values())).sum().backward()
        assert torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5) > 0.5
        reference.step()
        torch.testing.assert_close(stepper.model.state_dict(), plain.state_dict(), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_non_finite_step_is_skipped_and_leaves_no_trace(precision, optimizer):
    settings = {"model": {"norm": "bn"}, "optimizer": optimizer, "ema_decay": 0.9}
    stepper, untroubled, batch = make_stepper(precision, **settings), make_stepper(precision, **settings), make_batch()
    for _ in range(2):  # the very first step, and a later one
        before = snapshot(stepper)
        stepper.step([poisoned(batch)], 1e-3)
        torch.testing.assert_close(snapshot(stepper), before, rtol=0, atol=0)
        untroubled.seed_samplers = lambda _: stepper.seed_samplers(stepper.steps - 1)
        stepper.step([batch], 1e-3)
        untroubled.scaler.load_state_dict(stepper.scaler.state_dict())
        untroubled.step([batch], 1e-3)
        torch.testing.assert_close(snapshot(stepper), snapshot(untroubled), rtol=0, atol=0)
        assert not torch.equal(stepper.model.rpn.conv.weight, before[0]["rpn.conv.weight"])
    reading = stepper.read()
    assert (reading.skipped, reading.skipped_in_a_row, reading.last_skipped) == (2, 0, 2)
    assert reading.loss_scale == reading.lowest_loss_scale == (4 if precision == "fp16" else 1)
    assert all(map(math.isfinite, reading.losses.values()))


def test_every_kind_of_norm_has_the_norms_weight_decay():
    norms = [torch.nn.LayerNorm(2), torch.nn.BatchNorm1d(2), torch.nn.SyncBatchNorm(2), torch.nn.GroupNorm(1, 2)]
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), *norms)
    groups = make_optimizer(model, TrainConfig(norm_weight_decay=0.01)).param_groups
    assert [(len(group["params"]), group["weight_decay"]) for group in groups] == [(2, 0.05), (8, 0.01)]


def test_micro_batches_add_up_to_the_batch():
    # Each image fills the samplers with all its candidates, and they have as many.
    model = {"rpn_samples": 10**6, "roi_samples": 10**6, "rpn_negative_iou": 0.7, "train_proposals": 20}
    whole, split = (make_stepper(model=model, optimizer="sgd", clip_norm=None) for _ in range(2))
    batch, before = make_batch(count=3), whole.model.rpn.conv.weight.clone()
    whole.step([batch], 0.1)
    split.step([batch.map(lambda x: x[:2]), batch.map(lambda x: x[2:])], 0.1)
    assert (whole.model.rpn.conv.weight - before).abs().max() > 1e-4
    torch.testing.assert_close(split.model.state_dict(), whole.model.state_dict(), rtol=1e-4, atol=1e-6)


def test_ema_follows_the_weights_at_its_decay():
    stepper, batch = make_stepper(ema_decay=0.15), make_batch()
    average = stepper.model.rpn.conv.weight.detach().clone()
    for decay in (0.1, 0.15, 0.15):
        stepper.step([batch], 1e-2)
        average = decay * average + (1 - decay) * stepper.model.rpn.conv.weight.detach()
    torch.testing.assert_close(stepper.scored_model().rpn.conv.weight.detach(), average)


@pytest.mark.parametrize("precision, optimizer", [("fp16", "adamw"), ("bf16", "sgd"), ("fp32", "sgd")])
def test_a_step_reads_nothing_from_the_device(precision, optimizer):
    stepper, batch = make_stepper(precision, {"norm": "bn"}, optimizer=optimizer, ema_decay=0.9), make_batch()
    counts = count_ops(lambda: [stepper.step([batch, batch], 1e-3) for _ in range(2)])
    assert counts.ops > 1000 and not counts.host_reads
    assert count_ops(stepper.read).host_reads.total() >= 3


def test_nor_does_a_step_with_the_dense_stage():
    stepper, batch = (
        make_stepper("fp16", {"first_stage": "dense", "box_loss": "giou", "iou_aware": True}, optimizer="muon"),
        make_batch(),
    )
    counts = count_ops(lambda: stepper.step([batch], 1e-3))
    assert counts.ops > 500 and not counts.host_reads


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("precision, optimizer", [("fp16", "adamw"), ("fp32", "sgd")])
def test_a_step_never_waits_for_the_gpu(precision, optimizer):
    stepper = make_stepper(precision, device=torch.device("cuda", 0), optimizer=optimizer, ema_decay=0.9)
    batch = make_batch().map(torch.Tensor.pin_memory)
    stepper.step([batch], 1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        stepper.step([batch], 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(math.isfinite, stepper.read().losses.values()))


@pytest.mark.slow
@pytest.mark.parametrize("has_unlabelled", [False, True])
def test_compiled_step_is_one_graph_for_all_sizes_and_equals_the_eager_one(monkeypatch, has_unlabelled):
    graphs = []

    def recording(graph, inputs):
        graphs.append([getattr(node.meta.get("example_value"), "shape", None) for node in graph.graph.nodes])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **keys: real(function, **keys | {"backend": recording}))
    compiled, eager = (make_stepper("fp16", compile=flag, optimizer="sgd") for flag in (True, False))
    for height, width, boxes in [(128, 160, 2), (192, 128, 40), (128, 128, 0), (224, 352, 70), (160, 224, 5)]:
        for stepper in (compiled, eager):
            batch = make_batch(2, height, width, boxes)
            stepper.step([partly_labelled(batch, boxes) if has_unlabelled else batch], 1e-3)
        assert compiled.read().losses == pytest.approx(eager.read().losses, rel=1e-3, abs=1e-6)
    (shapes,) = graphs
    assert re.search(r"\bs\d+", str(shapes)) and "Min(" not in str(shapes)  # Inductor cannot lay those out
    torch.testing.assert_close(compiled.model.state_dict(), eager.model.state_dict(), rtol=1e-3, atol=1e-5)


def test_learning_rate_warms_up_drops_and_follows_the_batch_size():
    sgd = TrainConfig(
        optimizer="sgd", base_lr=0.02, base_batch_size=16, batch_size=16, schedule="step", warmup_steps=500
    )
    rates = [sgd.learning_rate(step, 12_000) for step in (0, 249, 499, 7999, 8000, 10_999, 11_000)]
    assert rates == pytest.approx([4e-5, 0.01, 0.02, 0.02, 0.002, 0.002, 0.0002])
    assert replace(sgd, batch_size=4).learning_rate(500, 12_000) == pytest.approx(0.005)
    assert replace(sgd, batch_size=4, optimizer="adamw").learning_rate(500, 12_000) == pytest.approx(0.01)
    assert replace(sgd, batch_size=4, lr=0.1, schedule="cosine").learning_rate(6000, 12_000) == pytest.approx(0.05)
