"""`detector.train` with a model that the caller has built."""

from unittest.mock import Mock

import pytest
import torch
from torch import nn

import detector

CLASSES = ["triangle", "circle", "square"]  # not in the data's order
WIDTHS = {"stem_channels": 4, "fpn_channels": 8, "head_channels": 16, "min_size": 64, "test_proposals": 20}


class Counting(detector.FasterRCNN):
    """It also learns how many objects an image holds."""

    def __init__(self, config, classes, backbone):
        super().__init__(config, classes, backbone)
        self.counter = nn.Linear(config.fpn_channels, 1)

    def losses(self, batch):
        levels = self.pyramid(batch)
        counts = self.counter(levels[-1].mean((2, 3))).float()[:, 0]
        return super().losses(batch) | {"loss_count": (counts - (batch.gt_labels > 0).sum(1)).abs().mean()}


@pytest.fixture
def build(plain_backbone):
    def build(seed=0, classes=CLASSES):
        torch.manual_seed(seed)
        plain = detector.build("tiny", classes, backbone=plain_backbone(), **WIDTHS)
        return Counting(plain.config, classes, plain.backbone)

    return build


@pytest.fixture
def keys(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train = {"steps": 4, "ema_decay": 0.9, "warmup_steps": 0, "checkpoint_every": 2}
    return {"experiment": "quick", "data": {"train": shapes / "train.json", "workers": 0}, "train": train}


def test_it_is_trained_in_place_and_loaded_again(build, keys, board, stored, shapes):
    model = build()
    run = detector.train(model=model, **keys, device="cpu")
    assert not torch.equal(model.counter.weight, build().counter.weight) and board(run.folder)["train/loss_count"]
    torch.testing.assert_close(model.state_dict(), stored(run.folder)["training"]["stepper"]["raw_weights"])
    assert model.category_ids == [3, 1, 2]

    best = detector.load(run.best, model=build(seed=1))
    torch.testing.assert_close(best.state_dict(), stored(run.folder, "best.pt")["weights"], rtol=0, atol=0)
    scores = detector.evaluate(checkpoint=best, data={"val": shapes / "val.json", "workers": 0})
    assert scores["per_class"] == run.metrics["per_class"] and best.category_ids == [3, 1, 2]
    with pytest.raises(detector.UserError, match="your own"):
        detector.load(detector.save(best, "copy.pt"))


def test_it_resumes_exactly_when_it_is_passed_again(build, keys, before_step, assert_same_run, monkeypatch):
    whole = detector.train(model=build(), **keys, device="cpu")
    before_step([2], Mock(side_effect=[KeyboardInterrupt, None]))
    with pytest.raises(KeyboardInterrupt):
        detector.train(model=build(), **keys, device="cpu", output="halves")
    with pytest.raises(detector.UserError, match=r"detector\.train\(model=model, resume=RUN\)"):
        detector.train(resume="halves")
    assert_same_run(detector.train(model=build(seed=1), resume="halves").folder, whole.folder)


@pytest.mark.parametrize(
    "classes, more, message",
    [
        (["cat"], {}, r"classes are \['cat'\], but data.train has \['circle'"),
        (CLASSES, {"weights": "imagenet"}, "weights cannot change a model that is already built"),
        (CLASSES, {"model.roi_size": 3}, "model.roi_size cannot change"),
    ],
)
def test_what_does_not_fit_it_is_named_and_leaves_nothing(build, keys, tmp_path, classes, more, message):
    with pytest.raises(detector.UserError, match=message):
        detector.train(model=build(classes=classes), **keys, **more)
    assert not list(tmp_path.iterdir())
