import json
import math
import re
from unittest.mock import Mock

import pytest
import torch

from detector.loading.loader import TrainingBatches
from detector.model.faster_rcnn import FasterRCNN
from detector.model.layers.conv_linear import Linear
from detector.training.step import Stepper


@pytest.mark.parametrize("precision", ["fp16", *(pytest.param(p, marks=pytest.mark.slow) for p in ("bf16", "fp32"))])
def test_steps_that_keep_failing_stop_at_the_next_log_line(run, quick, stored, tmp_path, monkeypatch, precision):
    run(*quick, f"precision={precision}", "train.steps=1", "train.loss_scale=16", "output=run")
    good, read, images = (tmp_path / "run" / "last.pt").read_bytes(), TrainingBatches.read, {}

    def read_with_a_bad_last_pass(self, step, progress):
        first, last = read(self, step, progress)
        images[step] = ", ".join(str(self.annotations.path(index)) for index in self.indices(step)[-1])
        return [first, last._replace(images=torch.full(last.images.shape, math.inf))]

    monkeypatch.setattr(TrainingBatches, "read", read_with_a_bad_last_pass)
    printed = run("train", "resume=run", "train.steps=99", "train.micro_batch=2", "train.log_every=18", status=1)
    assert "Stopped at step 18: gradients are not finite (17 steps skipped, 17 in a row" in printed
    assert re.search("not finite: .*loss_objectness", printed) and f"Images: {images[17]}\n" in printed
    assert "First overflow: backbone.conv1, in its output" in printed
    assert "train.lr" in printed and ("precision=bf16" in printed) == (precision == "fp16")
    assert (tmp_path / "run" / "last.pt").read_bytes() == good


@pytest.mark.slow
def test_the_diagnosis_finds_the_layer_that_leaves_fp16s_range(run, quick, stored, tmp_path):
    run(*quick, "train.steps=1", "output=start")
    content = stored("start", "best.pt")
    content["weights"]["roi_heads.stages.0.fc1.bias"].fill_(1000)
    content["weights"]["roi_heads.stages.0.fc2.weight"].fill_(1000)
    torch.save(content, "large.pt")
    arguments = [*quick, "weights=large.pt", "train.loss_scale=1", "train.log_every=1"]
    printed = run(*arguments, status=1)
    assert "not finite: loss_classifier" in printed and "loss_objectness" not in printed
    assert "First overflow: roi_heads.stages.0.fc2, in its output" in printed
    assert "skipped" not in run(*arguments, "precision=bf16")  # as the message advises


@pytest.mark.slow
def test_the_diagnosis_finds_an_overflow_in_backward(run, quick, monkeypatch):
    forward = Linear.forward
    # The root's value at 0 is finite and its slope is not.
    monkeypatch.setattr(Linear, "forward", lambda self, x: (y := forward(self, x)) + (y - y.detach()).sqrt())
    printed = run(*quick, "train.loss_scale=1", "train.log_every=1", status=1)
    assert "Loss terms that are not finite: none" in printed
    assert re.search(r"First overflow: roi_heads\.stages\.0\.fc2, in the gradient of its output", printed)


@pytest.mark.slow
def test_a_loss_scale_that_starts_too_high_is_no_failure(run, quick, tmp_path):
    printed = run(*quick, f"train.loss_scale={2**24}", "train.steps=16", "train.log_every=1", "output=run")
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert 4 < metrics["skipped_steps"] < 16 and metrics["lowest_loss_scale"] == 2 ** (24 - metrics["skipped_steps"])
    assert f"{metrics['skipped_steps']} of 16 steps were skipped" in printed


@pytest.mark.parametrize(
    "method, failure",
    [
        ("losses", lambda *_: torch.empty(2**60, dtype=torch.uint8)),  # the CPU allocator's own error
        ("losses", Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."))),
        ("detect", Mock(side_effect=MemoryError)),
    ],
)
def test_out_of_memory_names_the_keys_to_lower(run, quick, monkeypatch, method, failure):
    monkeypatch.setattr(FasterRCNN, method, failure)
    printed = run(*quick, "train.steps=1", status=2)
    assert all(key in printed for key in ("out of memory", "train.micro_batch", "data.val_batch_size", "min_size"))


def test_another_error_is_not_mistaken_for_the_users(run, quick, monkeypatch):
    monkeypatch.setattr(Stepper, "step", Mock(side_effect=RuntimeError("a bug")))
    with pytest.raises(RuntimeError, match="a bug"):
        run(*quick)


@pytest.mark.slow
def test_full_shared_memory_is_named(launch, quick):
    fault = "multiprocessing.set_start_method('fork'); as_a_worker_starts(fill_disk)"
    assert "/dev/shm" in launch(*quick, "data.workers=1", fault=fault).finish(2)


def test_compiling_without_kernels_is_refused_at_the_start(run, quick, tmp_path, monkeypatch):
    monkeypatch.setattr("detector.training.objective.missing_reason", lambda *_: "no C++ compiler works")
    assert "no C++ compiler works.\nSet compile=false" in run(*quick, "compile=true", status=2)
    assert not list(tmp_path.iterdir())


def test_an_unknown_compile_backend_is_refused_at_the_start(run, quick, tmp_path):
    assert "no backend 'fast'" in run(*quick, "compile=true", "compile_backend=fast", status=2)
    assert not list(tmp_path.iterdir())
