"""A neck, a first stage, RoI heads and extra heads of the user's own, by the contracts of docs/extending.md."""

import copy
import re

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

import detector
from detector.config.model import ModelConfig
from detector.config.training import TrainConfig
from detector.model.boxes import Proposals
from detector.model.faster_rcnn import FasterRCNN
from detector.model.heads.pooler import Pooler
from detector.training.optimizer import make_optimizer
from tests.test_docs import blocks

SMALL = {"fpn_channels": 8, "head_channels": 16, "min_size": 64, "max_size": 96, "score_threshold": 0.0}
CONFIG = ModelConfig("resnet10", 4, (), norm="gn", train_proposals=30, test_proposals=10, roi_samples=8, **SMALL)
CLASSES = ["a", "b"]


class Neck(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(channels, 8, 1) for channels in (4, 8, 16, 32))

    def forward(self, maps):
        levels = [conv(one) for conv, one in zip(self.convs, maps)]
        return [*levels, functional.max_pool2d(levels[-1], 1, 2)]


class FirstStage(nn.Module):
    """Proposes one box for each image."""

    def __init__(self):
        super().__init__()
        self.margins = nn.Linear(8, 4)

    def forward(self, levels):
        return self.margins(levels[-1].mean((2, 3))).float().sigmoid()

    def propose(self, levels, predictions, batch, config, training):
        boxes = (predictions / 2 + torch.tensor([0, 0, 0.5, 0.5])) * batch.sizes.repeat(1, 2)
        return Proposals(boxes.detach()[:, None], torch.ones(len(boxes), 1, dtype=torch.bool)), boxes

    def losses(self, levels, boxes, batch, rois):
        return {"loss_first": functional.l1_loss(boxes, batch.gt_boxes[:, 0])}


class RoIHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.pooler, self.classifier = Pooler((4, 8, 16, 32), 1, 2, True), nn.Linear(8, len(CLASSES))

    def forward(self, levels, proposals):
        pooled = self.pooler(levels, proposals.boxes, proposals.valid)
        return self.classifier(pooled.view(*proposals.valid.shape, -1)).float()

    def losses(self, levels, proposals, batch):
        return {"loss_second": functional.cross_entropy(self(levels, proposals)[:, 0], batch.gt_labels[:, 0] - 1)}, None

    def classify(self, levels, proposals, image_sizes):
        scores = self(levels, proposals).softmax(-1).where(proposals.valid[..., None], -1)
        return scores.transpose(1, 2), proposals.boxes[:, None].expand(-1, len(CLASSES), -1, -1)


class ExtraHead(nn.Module):
    def __init__(self, name="loss_extra"):
        super().__init__()
        self.name, self.conv = name, nn.Conv2d(8, 1, 1)

    def forward(self, levels, rois, batch):
        return {self.name: self.conv(levels[0]).float().square().mean()}


@pytest.mark.parametrize("parts", ["neck", "rpn", "roi_heads", "neck rpn roi_heads extra_heads"])
def test_own_parts_train_and_detect_under_autocast(images, targets, parts):
    own = {
        "neck": Neck(),
        "rpn": FirstStage(),
        "roi_heads": RoIHeads(),
        "extra_heads": nn.ModuleDict({"x": ExtraHead()}),
    }
    own = {name: own[name] for name in parts.split()}
    model = FasterRCNN(CONFIG, CLASSES, **own)
    with torch.autocast("cpu", torch.bfloat16):
        sum(model(images, targets).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    for part in own.values():
        assert set(part.parameters()) < set(model.parameters())
        assert any(parameter.grad.any() for parameter in part.parameters())
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert all(len(found["boxes"]) for found in model.eval()(images))


@pytest.mark.parametrize("name, part", [("neck", Neck), ("rpn", FirstStage), ("roi_heads", RoIHeads), ("x", None)])
def test_a_saved_model_fills_one_with_the_same_parts(tmp_path, name, part):
    saved, filled = (
        FasterRCNN(CONFIG, CLASSES, **{name: part()} if part else {"extra_heads": {name: ExtraHead()}}) for _ in "ab"
    )
    loaded = detector.load(detector.save(saved, tmp_path / "model.safetensors"), model=filled)
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_assigned_roi_heads_take_over(images, targets):
    model = FasterRCNN(CONFIG, CLASSES)
    model.roi_heads = RoIHeads()
    assert list(model(images, targets)) == ["loss_second", "loss_objectness", "loss_rpn_box_reg"]
    assert {name.partition(".")[0] for name in model.state_dict()} == {"backbone", "fpn", "rpn", "roi_heads"}


@pytest.mark.parametrize("format", ["onnx", "safetensors"])
def test_an_export_that_cannot_be_checked_names_the_ways_out(tmp_path, format):
    for part in ({"rpn": FirstStage()}, {"roi_heads": RoIHeads()}):
        with pytest.raises(detector.UserError, match=r"format=pt2, or call detector\.save"):
            detector.export(checkpoint=FasterRCNN(CONFIG, CLASSES, **part), format=format, output=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("example", [0, 1], ids=["extra_head", "own_parts"])
def test_the_manuals_examples_train_their_parts(example, tmp_path, monkeypatch):
    script, started, train = blocks("docs/extending.md", "python")[example], {}, detector.train

    def short_train(model, **keys):
        started.update(copy.deepcopy(model.state_dict()))
        return train(model=model, **keys | {"train": {"steps": 3, "batch_size": 2, "weight_decay": 0}})

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(detector, "train", short_train)
    exec(script, names := {"__name__": "__main__"})
    trained, folder = names["model"].state_dict(), names["run"].folder
    own = [name for name in trained if name.startswith(("backbone", "fpn", "roi_heads") if example else "extra_heads")]
    assert len(own) >= 4 and all((trained[name] - started[name]).abs().max() > 0 for name in own)
    if example == 0:
        assert len(script.splitlines()) < 40
        assert any(
            re.search(r'"(loss_\w+)"', script)[1].encode() in path.read_bytes() for path in folder.glob("events.*")
        )


def test_an_extra_head_adds_its_loss_and_changes_nothing_else(images, targets):
    model, backbone_runs, given = FasterRCNN(CONFIG, CLASSES), [], []
    names = list(model.state_dict())
    torch.manual_seed(1)
    expected = model(images, targets)

    model.extra_heads["extra"] = head = ExtraHead()
    model.backbone.register_forward_hook(lambda *_: backbone_runs.append(1))
    head.register_forward_pre_hook(lambda module, inputs: given.extend(inputs))
    torch.manual_seed(1)
    losses = model(images, targets)
    assert losses.pop("loss_extra") > 0 and len(backbone_runs) == 1
    torch.testing.assert_close(losses, expected, rtol=0, atol=0)
    assert list(model.state_dict()) == [*names, "extra_heads.extra.conv.weight", "extra_heads.extra.conv.bias"]
    _, rois, batch = given
    for boxes, positive, gt_index, gt_boxes in zip(rois.boxes, rois.positive, rois.gt_index, batch.gt_boxes):
        assert torchvision.ops.box_iou(boxes[positive], gt_boxes[gt_index[positive]]).diagonal().min() >= 0.5


def test_parts_that_do_not_fit_are_named(images, targets):
    with pytest.raises(detector.UserError, match=r"Two parts .* 'loss_box_reg'"):
        FasterRCNN(CONFIG, CLASSES, extra_heads={"x": ExtraHead("loss_box_reg")})(images, targets)
    head = ExtraHead()
    head.register_forward_hook(lambda module, inputs, losses: losses["loss_extra"])
    with pytest.raises(detector.UserError, match="dict of losses by name, not a Tensor"):
        FasterRCNN(CONFIG, CLASSES, extra_heads={"x": head})(images, targets)
    neck = Neck()
    neck.register_forward_hook(lambda module, inputs, levels: levels[:-1])
    with pytest.raises(detector.UserError, match=r"neck gives 4 levels, but model\.anchor_sizes holds 5"):
        FasterRCNN(CONFIG, CLASSES, neck=neck)(images, targets)


def test_muon_leaves_out_wrapped_output_layers_and_heads_that_name_none():
    def names_for_muon(model):
        groups = make_optimizer(model, TrainConfig(optimizer="muon")).param_groups
        assert {one for group in groups for one in group["params"]} == set(model.parameters())
        weights = {one for group in groups if group.get("muon") == "new" for one in group["params"]}
        return {name for name, one in model.named_parameters() if one in weights and not name.startswith("fpn.")}

    with_a_name = nn.ModuleDict({"hidden": nn.Linear(8, 8), "predictor": nn.Linear(8, 1)})
    model = FasterRCNN(CONFIG, CLASSES, extra_heads={"x": ExtraHead(), "y": with_a_name})
    model.rpn.predictor = nn.Sequential(model.rpn.predictor)
    prune.identity(model.roi_heads.stages[0].classifier, "weight")
    hidden = {
        "rpn.conv.weight",
        "roi_heads.stages.0.fc1.weight",
        "roi_heads.stages.0.fc2.weight",
        "extra_heads.y.hidden.weight",
    }
    assert names_for_muon(model) == hidden
    assert not names_for_muon(FasterRCNN(CONFIG, CLASSES, rpn=FirstStage(), roi_heads=RoIHeads()))
