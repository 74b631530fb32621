"""Images that change while a run lasts, and a val split that changes between two runs."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from detector import UserError
from detector.config.data import AugmentConfig, DataConfig
from detector.datasets.splits import load_splits
from detector.loading.loader import TrainingBatches

DAMAGES = {
    "No such file": Path.unlink,
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:1000]),
    "is now 50x40, but its boxes are for": lambda path: Image.open(path).resize((50, 40)).save(path),
}


@pytest.fixture
def data(shapes, tmp_path):
    return shutil.copytree(shapes, tmp_path / "data")


@pytest.fixture
def arguments(quick):
    return [*quick, "data.root=data", "data.train=train.json", "output=run", "precision=fp32", "train.steps=3"]


def batches_of(data, **options):
    split = load_splits(DataConfig(train=str(data / "train.json")), 0).train
    return TrainingBatches(split, AugmentConfig(), 64, 128, 0, 4, **options)


@pytest.mark.parametrize("message", DAMAGES)
def test_a_damaged_image_is_named_or_replaced_by_another(data, message):
    strict, lenient = batches_of(data), batches_of(data, skip_unreadable=True)
    [before], path = strict.read(0), strict.annotations.path(strict.indices(0)[0][1])
    DAMAGES[message](path)
    with pytest.raises(UserError, match=f"{path.name}.*{message}"):
        strict.read(0)
    [after] = lenient.read(0)
    assert [torch.equal(*boxes) for boxes in zip(before.gt_boxes, after.gt_boxes)] == [True, False, True, True]
    shutil.rmtree(data / "train")
    with pytest.raises(UserError, match="No such file"):
        lenient.read(0)


@pytest.mark.parametrize("split, step", [("train", 2), ("val", 3)])
def test_a_run_saves_before_a_lost_image_ends_it(run, arguments, data, before_step, stored, split, step):
    before_step([1], lambda: shutil.rmtree(data / split))
    printed = run(*arguments, status=2)
    assert f"data/{split}/0" in printed and f"run/last.pt holds step {step}. Go on with" in printed
    assert stored("run")["training"]["stepper"]["steps"] == step


def test_skip_unreadable_holds_in_mid_run(run, arguments, data, before_step):
    batches = batches_of(data)
    lost = batches.annotations.path(batches.indices(2)[0][0]), data / "val" / "00001.jpg"
    before_step([0], lambda: [path.unlink() for path in lost])
    printed = run(*arguments, "data.skip_unreadable=true")
    assert f"train: skipped, since {lost[0]}" in printed and f"val: left out, since {lost[1]}" in printed


@pytest.mark.parametrize("from_0_1", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_another_val_split_starts_the_best_score_afresh(run, arguments, data, stored, tmp_path, from_0_1):
    run(*arguments, "train.steps=1", "train.patience=2")
    content, earlier_best = stored("run"), Path("run/best.pt").read_bytes()
    content["training"]["history"] |= {"best_ap": 0.9, "evaluations_since_best": 2}
    if from_0_1:
        del content["training"]["history"]["val_digest"]
        content["format_version"] = 1
    torch.save(content, "run/last.pt")
    data.rename("moved")
    resume = ["train", "resume=run", "train.steps=2"]
    assert "Stopped early" in run(*resume, "data.root=moved")  # the same split in another place

    Path("moved").rename(data)
    other = json.loads((data / "val.json").read_text())
    (data / "other.json").write_text(json.dumps({**other, "annotations": other["annotations"][1:]}))
    assert "the best AP and the patience start afresh" in run(*resume, "data.val=other.json")  # in the stored root
    assert json.loads(Path("run/metrics.json").read_text())["best_step"] == 2
    assert Path("run/best-at-step-1.pt").read_bytes() == earlier_best != Path("run/best.pt").read_bytes()
    assert "afresh" not in run(*resume)
