"""Whole runs on each device. A GPU's sums have no fixed order, so only the CPU is held to equal bits."""

import json
import socket

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from detector.config.data import AugmentConfig, DataConfig
from detector.datasets.splits import load_splits
from detector.loading.loader import TrainingBatches
from detector.runtime.devices import autocast
from detector.runtime.prefetch import prefetch


@pytest.fixture
def on_device(device, trained, shapes):
    """Arguments that fine-tune a trained detector."""
    data = [f"data.train={shapes / 'train.json'}", f"data.val={shapes / 'val.json'}"]
    return [
        "train",
        f"device={device.type}",
        "experiment=null",
        f"weights={trained}",
        *data,
        "train.loss_scale=64",
        "train.steps=4",
    ]


@pytest.fixture
def smooth(quick, device):
    """A run in which rounding stays small: plain SGD in fp32, with samplers that take every candidate."""
    keys = "precision=fp32 train.optimizer=sgd train.schedule=constant train.warmup_steps=0 augment.scales=[1.0]"
    return [*quick, f"device={device.type}", *keys.split(), "model.rpn_samples=1000000", "model.roi_samples=1000000"]


@pytest.fixture
def deviation(run, stored):
    """How far the weights in `folder` are from those of a plain run, as a share of the way that run has come."""

    def parameters(folder):
        weights = stored(folder)["weights"]
        return torch.cat([weights[name].flatten() for name in weights if name.endswith(("weight", "bias"))]).double()

    def measure(folder, arguments):
        run(*arguments, "output=start", "train.steps=1", "train.lr=0")
        run(*arguments, "output=plain")
        start, plain = parameters("start"), parameters("plain")
        return float((parameters(folder) - plain).norm() / (plain - start).norm())

    return measure


def assert_like_a_plain_run(deviation, device):
    """On the CPU, noise of the size of rounding in every weight and step gives a deviation of 0.001."""
    assert deviation <= (0 if device.type == "cpu" else 0.1)


def metrics_of(folder):
    return json.loads((folder / "metrics.json").read_text())


@pytest.mark.parametrize("precision", ["fp16", *(pytest.param(p, marks=pytest.mark.slow) for p in ("bf16", "tf32"))])
def test_the_loop_trains_scores_and_saves(run, on_device, device, trained, stored, board, tmp_path, precision):
    if precision != "fp16" and device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip(f"this card has no {precision}")
    keys = "data.workers=1 train.eval_every=2 train.val_loss=true train.ema_decay=0.9 train.warmup_steps=0"
    assert f"{precision} on {device}" in run(*on_device, f"precision={precision}", *keys.split(), "output=run")
    metrics, weights = metrics_of(tmp_path / "run"), stored("run")["weights"]
    assert metrics["AP"] > 0.3 and metrics["loss"] < 2 and metrics["skipped_steps"] == 0
    assert [0 < loss < 2 for _, loss in board(tmp_path / "run")["train/loss"]] == [True] * 3
    assert all(tensor.is_cpu and tensor.isfinite().all() for tensor in weights.values())
    before = stored(trained.parent, "best.pt")["weights"]
    offsets = [name for name in weights if name.endswith("conv_offset_mask.weight")]
    assert offsets and not any(torch.equal(weights[name], before[name]) for name in offsets)


def test_fp32_is_not_rounded_to_tf32(device):
    generator = torch.Generator().manual_seed(0)
    image, weight = torch.randn(4, 64, 32, 32, generator=generator), torch.randn(64, 64, 3, 3, generator=generator)

    def results(device, dtype):
        operands = [
            tensor.to(device, dtype, memory_format=torch.channels_last, copy=True) for tensor in (image, weight)
        ]
        output = torch.nn.functional.conv2d(*(tensor.requires_grad_() for tensor in operands), padding=1)
        product = output.flatten(2) @ output.flatten(2).mT
        return output.detach(), product.detach(), *torch.autograd.grad(output, operands, operands[0].detach())

    with autocast(device, "fp32"):
        found = results(device, torch.float32)
    for ours, exact in zip(found, results("cpu", torch.float64)):
        assert (ours.cpu() - exact).norm() / exact.norm() < 5e-5  # TF32 is off by 3e-4


@pytest.mark.parametrize("workers", [0, 1])
def test_the_loader_pins_for_a_gpu_and_changes_no_value(device, shapes, workers):
    split = load_splits(DataConfig(train=str(shapes / "train.json")), 0).train
    batches = TrainingBatches(split, AugmentConfig(), 64, 128, 0, 4, 2)
    with prefetch(batches.read, range(3), workers, pin=device.type == "cuda") as loader:
        found = list(loader)
    assert device.type == "cpu" or all(tensor.is_pinned() for step in found for batch in step for tensor in batch[:4])
    moved = [[batch.to(device) for batch in step] for step in found]
    assert moved[0][0].images.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(moved, [batches.read(step) for step in range(3)], rtol=0, atol=0, check_device=False)


@pytest.mark.slow
def test_scores_are_those_of_the_cpu_in_fp32(run, device, trained, shapes, tmp_path):
    def score(where, precision):
        keys = [f"device={where}", f"precision={precision}", f"output={where}-{precision}", "data.workers=0"]
        run("eval", f"checkpoint={trained}", f"data.val={shapes / 'val.json'}", *keys)
        return metrics_of(tmp_path / f"{where}-{precision}")["AP"]

    expected = score("cpu", "fp32")
    assert expected > 0.3
    # Of so few boxes, one that crosses an IoU threshold is worth about 0.007.
    assert score(device.type, "fp16") == pytest.approx(expected, abs=0.03)
    assert device.type == "cpu" or score(device.type, "fp32") == pytest.approx(expected, abs=0.01)


def test_a_resumed_run_ends_where_an_uninterrupted_one_does(run, smooth, device, deviation):
    run(*smooth, "output=run", "train.steps=3")
    assert "resumed at step 3" in run("train", "resume=run", "train.steps=6")
    assert_like_a_plain_run(deviation("run", smooth), device)  # without SGD's momentum it would be 0.37


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["", "timm/test_vit"])
def test_a_compiled_run_takes_the_same_steps(run, quick, device, deviation, backbone):
    keys = "train.optimizer=sgd train.steps=3 train.loss_scale=16 augment.scales=[1.0] model.min_size=128"
    arguments = [*quick, f"device={device.type}", *keys.split()]
    if backbone:
        pytest.importorskip("timm")
        arguments += [f"model.backbone={backbone}", "model.dcn_stages=[]", "model.attention_windows=2", "weights=null"]
    backend = "inductor" if device.type == "cuda" else "eager"  # Inductor takes minutes over C++
    assert "skipped" not in run(*arguments, "compile=true", f"compile_backend={backend}", "output=compiled")
    # Inductor draws its own random numbers, and so other samples. On the CPU, other samples give 0.07.
    assert deviation("compiled", arguments) < (0.3 if backend == "inductor" else 0.01)


@pytest.mark.slow
def test_a_run_on_a_side_stream_keeps_off_the_default_one(run, smooth, device, deviation, before_step):
    streams = torch.get_device_module(device)
    default = streams.current_stream()

    def delay_the_default_stream():
        """A kernel that is launched there by mistake then runs too late."""
        if device.type == "cuda":
            with streams.stream(default):
                torch.cuda._sleep(10**9)

    before_step(range(1, 6), delay_the_default_stream)
    with streams.stream(streams.Stream()):
        run(*smooth, "output=side")
    streams.synchronize()
    assert_like_a_plain_run(deviation("side", smooth), device)


def test_one_rank_under_ddp_takes_the_steps_of_a_plain_run(run, smooth, device, deviation, monkeypatch):
    forward, backends = DistributedDataParallel.forward, []

    def watched(parallel, batch):
        backends.append(distributed.get_backend(parallel.process_group))
        return forward(parallel, batch)

    monkeypatch.setattr(DistributedDataParallel, "forward", watched)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, socket.if_indextoname(1))  # the loopback interface
    arguments = [*smooth, "model.norm=bn", "train.micro_batch=2", "train.steps=3"]
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        run(*arguments, "output=rank")
    finally:
        distributed.destroy_process_group()
    assert backends == ["nccl" if device.type == "cuda" else "gloo"] * 6
    assert_like_a_plain_run(deviation("rank", arguments), device)
