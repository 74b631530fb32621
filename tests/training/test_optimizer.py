"""Which rate, decay and rule each parameter gets."""

import copy
from operator import attrgetter

import pytest
import torch
from torch import nn

import detector
from detector.config.training import RunConfig, TrainConfig
from detector.model.backbones.blocks import trained_blocks
from detector.training.optimizer import make_optimizer, parameters_by_kind
from detector.training.step import Stepper
from tests.training.test_replay import SMALL, assert_same_steps, pair
from tests.training.test_step import CPU, make_batch, make_stepper

RATES = {"lr": 1e-3, "backbone_lr": 2e-4, "layer_decay": 0.5}


def with_embeddings():
    torch.manual_seed(0)
    model = detector.build("tiny", ["a"], fpn_channels=8, **SMALL)
    model.backbone.pos_embed, model.backbone.cls_token = (nn.Parameter(torch.ones(1, n, 3)) for n in (4, 1))
    model.backbone.register_forward_pre_hook(lambda own, images: images[0] + (own.pos_embed * own.cls_token).mean())
    return model


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_each_block_moves_by_its_share_of_the_rate(optimizer):
    def moves(**keys):
        stepper = make_stepper(model=SMALL | {"frozen_stages": 0}, optimizer=optimizer, **keys)
        before = copy.deepcopy(stepper.model.state_dict())
        stepper.step([make_batch()], 0.1)
        return {name: (one - before[name]).norm().item() for name, one in stepper.model.named_parameters()}

    plain, slowed = moves(), moves(**RATES)
    shares = {"fpn.output.0": 1, "backbone.layer4.0.conv1": 0.2, "backbone.layer4.0.bn2": 0.2}
    shares |= {"backbone.layer3.0.conv2": 0.1, "backbone.layer1.0.conv1": 0.025, "backbone.conv1": 0.0125}
    for layer, share in shares.items():
        assert slowed[f"{layer}.weight"] / plain[f"{layer}.weight"] == pytest.approx(share, rel=1e-2), layer


@pytest.mark.parametrize(
    ("keys", "firsts"),
    [
        ({"frozen_stages": 3, "freeze_last_stage": True}, ["layer3.0.conv1.weight", "layer3.1.conv1.weight"]),
        (
            {"backbone": "timm/convnext_atto", "frozen_stages": 4},
            [f"body.stages_3.{name}" for name in ("downsample.0.weight", "blocks.0.gamma", "blocks.1.gamma")],
        ),
    ],
)
def test_only_trained_blocks_count(keys, firsts):
    if "backbone" in keys:
        pytest.importorskip("timm")
    backbone = detector.build("tiny", ["a"], **{"backbone": "resnet18", "dcn_stages": [], **keys}).backbone
    blocks = trained_blocks(backbone)
    assert [id(block[0]) for block in blocks] == [id(attrgetter(name)(backbone)) for name in firsts]
    assert [id(one) for block in blocks for one in block] == [id(x) for x in backbone.parameters() if x.requires_grad]


def test_the_rates_of_all_blocks_follow_the_schedule_in_a_replay():
    steppers = pair(optimizer="muon", **RATES)
    assert_same_steps(steppers)
    assert steppers[0].replayed_steps


def test_embeddings_and_tokens_get_neither_muon_nor_decay():
    model = with_embeddings()
    model.backbone.table = nn.Embedding(4, 3)
    groups = make_optimizer(model, TrainConfig(optimizer="muon")).param_groups
    settings = {one: (group.get("muon"), group["weight_decay"]) for group in groups for one in group["params"]}
    for name in ("pos_embed", "cls_token", "table.weight"):
        assert settings[model.backbone.get_parameter(name)] == (None, 0)
    assert settings[model.backbone.conv1.weight] == ("pretrained", 0.05)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_a_state_from_one_rate_resumes_under_many(optimizer):
    first, second = (make_stepper(model=SMALL, optimizer=optimizer, **keys) for keys in ({}, RATES))
    first.step([make_batch()], 1e-3)
    state = first.state_dict()
    torch.testing.assert_close(state["optimizer"], first.optimizer.state_dict()["state"])  # as earlier releases wrote
    second.load_state_dict(state)
    for one, other in zip(first.model.parameters(), second.model.parameters()):
        torch.testing.assert_close(second.optimizer.state[other], first.optimizer.state[one], rtol=0, atol=0)
    torch.testing.assert_close(second.state_dict()["optimizer"], state["optimizer"], rtol=0, atol=0)


def test_an_embedding_that_was_stored_under_muon_starts_afresh_and_the_rest_goes_on():
    config = RunConfig(precision="fp32", train=TrainConfig(optimizer="muon"))
    first, second = (Stepper(with_embeddings(), config, CPU) for _ in range(2))
    first.step([make_batch()], 1e-3)
    state, kinds = first.state_dict(), parameters_by_kind(first.model, config.train)
    state["optimizer"][len(kinds["plain"] + kinds["norm"])] = {"step": torch.zeros(()), "momentum": torch.ones(1, 4, 3)}
    second.load_state_dict(state)
    second.step([make_batch()], 1e-3)
    backbone = second.model.backbone
    assert [second.optimizer.state[one]["step"] for one in (backbone.pos_embed, backbone.cls_token)] == [1, 2]


def test_a_backbones_rate_needs_a_schedule():
    with pytest.raises(detector.UserError, match=r"train\.backbone_lr"):
        TrainConfig(lr=0, backbone_lr=1e-4)
