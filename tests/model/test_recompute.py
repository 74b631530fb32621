import pytest
import torch

import detector
from benchmarks.counting import saved_bytes
from detector.config.model import ModelConfig
from detector.model.faster_rcnn import FasterRCNN

SMALL = {"fpn_channels": 8, "head_channels": 8, "min_size": 96, "max_size": 128, "roi_samples": 8, "stem_channels": 4}


@pytest.mark.parametrize(
    "keys",
    [
        {"norm": "frozen_bn", "frozen_stages": 2},
        {"norm": "bn", "backbone": "resnet18"},
        {"norm": "bn", "backbone": "timm/regnetx_002", "dcn_stages": ()},
    ],
    ids=["frozen_bn", "bn", "timm"],
)
def test_recomputing_saves_less_and_changes_no_bit(images, targets, keys):
    if "timm" in keys.get("backbone", ""):
        pytest.importorskip("timm")
    results, saved = [], []
    for recompute in (False, True):
        torch.manual_seed(0)
        model, losses = FasterRCNN(ModelConfig(recompute=recompute, **SMALL | keys), ["a", "b"]), {}
        with torch.autocast("cpu", torch.bfloat16):
            saved.append(saved_bytes(lambda: losses.update(model(images, targets)), model.parameters()))  # noqa: B023
        sum(losses.values()).backward()
        results.append([losses, model.state_dict(), [one.grad for one in model.parameters() if one.requires_grad]])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert saved[1] < 0.6 * saved[0]


def test_running_out_of_memory_names_the_key_which_a_resumed_run_may_set(run, quick, monkeypatch):
    run(*quick, "train.steps=1", "output=run")
    with monkeypatch.context() as patch:
        patch.setattr(FasterRCNN, "losses", lambda *_: torch.empty(2**50))
        assert "model.recompute=true" in run("train", "resume=run", "train.steps=2", status=2)
    run("train", "resume=run", "train.steps=2", "model.recompute=true")
    assert detector.load("run/last.pt").config.recompute
