"""The v2 heads, a cascade, a timm backbone and tiles go through the whole job."""

import shutil

import pytest
import torch
import yaml

import detector
from detector.training.step import Stepper

PARTS = {
    "v2-cascade": "model.version=2 model.head_norm=bn model.cascade_ious=[0.5,0.6] train.ema_decay=0.9",
    "deformable-pooling": "model.roi_pooling=deformable",
    "dense": "model.first_stage=dense model.dense_stride=4 model.box_loss=giou",
    "timm": "model.backbone=timm/test_efficientnet model.dcn_stages=[]",
    "muon": "train.optimizer=muon model.shared_regressor=true deterministic=true",
    "tiles": "model.tile=96 train.balance=true augment.rotate90=0.5 augment.vertical_flip=0.5 augment.start_scale=0.7",
}


@pytest.fixture(params=PARTS)
def keys(request, quick):
    if request.param == "timm":
        pytest.importorskip("timm")
    return [*quick, *PARTS[request.param].split(), "weights=null", "train.steps=4", "train.loss_scale=64"]


def test_they_train_in_fp16_and_resume_exactly(run, keys, assert_same_run, stored, tmp_path, monkeypatch):
    run(*keys, "output=whole")
    assert stored(tmp_path / "whole")["training"]["stepper"]["counters"]["skipped"] == 0
    step = Stepper.step

    def stop_at_the_third(self, *arguments):
        if self.steps == 2:
            raise KeyboardInterrupt
        step(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "step", stop_at_the_third)
        run(*keys, "train.checkpoint_every=2", "output=halves", status=130)
    assert "resumed at step 2" in run("train", "resume=halves")
    assert_same_run(tmp_path / "whole", tmp_path / "halves")


@pytest.mark.slow
def test_they_export(run, quick):
    parts = "v2-cascade", "timm", "tiles"
    for package in ("onnxscript", "timm"):
        pytest.importorskip(package)
    run(*quick, *" ".join(PARTS[part] for part in parts).split(), "weights=null", "train.steps=2", "output=run")
    printed = run("export", "checkpoint=run", "format=onnx", "model.agnostic_nms=true", "output=out")
    assert "detections agree" in printed and "cuts the model's tiles of 96 pixels" in printed
    run("export", "checkpoint=run", "output=out")
    torch.testing.assert_close(*(detector.load(path).state_dict() for path in ("run", "out/model.safetensors")))


def test_autofit_prints_and_stores_its_choice_and_yields_to_the_user(run, quick, tmp_path):
    keys = [key for key in quick if key != "model=tiny"] + [
        "model=r18_lite",
        "model.backbone=resnet10",
        "train.steps=1",
    ]
    keys += ["model.min_size=32"]  # the shapes shrink to 5 to 14 pixels
    assert "autofit=true" in run(*keys, "output=plain")
    printed = run(*keys, "autofit=true", "model.tile=null", "output=fitted")
    stored = yaml.safe_load((tmp_path / "fitted/config.yaml").read_text())["model"]
    assert stored["anchor_sizes"][0] < 16 and (stored["tile"], stored["test_proposals"]) == (None, 20)
    assert f"Autofit model.anchor_sizes=[{stored['anchor_sizes'][0]:g}," in printed and "autofit=true" not in printed
    assert list(detector.load("fitted").config.anchor_sizes) == stored["anchor_sizes"]
    assert "Autofit" not in run("train", "resume=fitted", "train.steps=2")


def test_the_default_recipe_holds_for_new_runs_alone(run, quick, trained, shapes, tmp_path):
    keys = [f"weights={shutil.copy(trained, tmp_path)}", f"data.train={shapes / 'val.json'}", "data.workers=0"]
    assert "Recipe  quick, the default without a GPU\n" in run(
        "train", *keys, "device=cpu", "train.steps=1", "output=new"
    )
    assert "# Recipe: quick, as stored" in run("train", "resume=new", "device=cuda", "--cfg")

    run(*quick, "train.steps=1", "output=other")
    printed = run("train", "resume=auto", "output=other", "train.steps=2")
    assert "resumed at step 1" in printed and "Recipe  none, as stored" in printed
