"""Files with the names and the order of formats 1 to 3."""

import copy
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

import detector
from detector.config.training import TrainConfig
from detector.portable.migration import FORMAT_VERSION, migrated_file, migrated_run_config
from detector.training.optimizer import parameters_by_kind
from detector.weights.checkpoint import in_model_order, read_file
from tests.model.test_own_parts import ExtraHead, RoIHeads

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {"stem_channels": 4, "fpn_channels": 8, "head_channels": 16}


def stored(version, name="last.pt"):
    return torch.load(FIXTURES / f"v{version}" / name, weights_only=True)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_weight_is_renamed_and_keeps_its_place(version):
    before, path = stored(version), FIXTURES / f"v{version}/last.pt"
    after, model = read_file(path), detector.load(path)
    assert list(after.weights) == list(model.state_dict())
    torch.testing.assert_close(list(after.weights.values()), list(before["weights"].values()), rtol=0, atol=0)


def test_the_weights_beside_a_moving_average_are_renamed_too():
    content = stored(3)
    content["training"]["stepper"]["raw_weights"] = content["weights"]
    found = migrated_file(content, Path())
    assert list(found["training"]["stepper"]["raw_weights"]) == list(found["weights"]) != list(content["weights"])


def test_a_bare_state_dict_starts_a_model(tmp_path):
    content = stored(3, "best.pt")
    torch.save(content["weights"], tmp_path / "bare.pt")
    model = detector.build("tiny", content["classes"], tmp_path / "bare.pt", **content["model"])
    torch.testing.assert_close(list(model.state_dict().values()), list(content["weights"].values()), rtol=0, atol=0)


def test_todays_bare_state_dict_is_not_taken_for_torchvisions(tmp_path):
    saved = detector.build("tiny", ["a"], **SMALL, masks=True).state_dict()
    torch.save(saved, tmp_path / "bare.pt")
    found = detector.build("tiny", ["a"], tmp_path / "bare.pt", **SMALL, masks=True).state_dict()
    torch.testing.assert_close(found, saved, rtol=0, atol=0)


def test_the_names_of_the_users_own_parts_stay():
    names = ["roi_heads.pooler.fc1.bias", "roi_heads.box_head.bias", "extra_heads.pooler.bias", "mask_head.bias"]
    content = {"format_version": 2, "model": {}, "weights": dict.fromkeys(names)}
    assert list(migrated_file(content, Path())["weights"]) == names


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_optimisers_state_follows_parts_that_were_stored_in_another_order(optimizer):
    model = detector.build("tiny", ["a", "b"], **SMALL, masks=True)
    model.roi_heads, model.extra_heads["x"] = RoIHeads(), ExtraHead()
    earlier = copy.deepcopy(model)  # up to format 3, RoI heads that were assigned came last
    roi_heads = earlier.roi_heads
    del earlier.roi_heads
    earlier.roi_heads = roi_heads

    def names_by_position(model: nn.Module):
        made, names = parameters_by_kind(model, TrainConfig(optimizer=optimizer)).values(), {}
        names.update((one, name) for name, one in model.named_parameters())
        return made, dict(enumerate(names[one] for kind in made for one in kind))

    (_, state), (todays, expected) = names_by_position(earlier), names_by_position(model)
    assert state != expected == in_model_order(state, todays, model, earlier.state_dict())


def test_a_run_from_before_the_key_keeps_its_split():
    path = FIXTURES / "v1/config.yaml"
    keys = migrated_run_config(yaml.safe_load(path.read_bytes()), path)
    assert keys["data"]["holdout"] == read_file(path.with_name("last.pt")).training["config"]["data"]["holdout"]
    assert keys["data"]["holdout"] == "seed" and "format_version" not in keys
    assert migrated_run_config({"format_version": FORMAT_VERSION, "data": {}}, path) == {"data": {}}
