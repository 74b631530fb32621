"""Checkpoints as tutorials and other frameworks save them."""

import argparse
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import detector
from detector import UserError
from detector.weights.checkpoint import read_file

LAYOUTS = {
    "model_state_dict": lambda weights: {"epoch": 3, "model_state_dict": weights, "loss": torch.tensor(0.4)},
    "arguments": lambda weights: {"model": weights, "args": argparse.Namespace(lr=0.02, data=Path("coco"))},
    "numpy": lambda weights: {"model": weights, "best_map": np.float64(0.41), "losses": np.ones(3, np.float32)},
    "lightning": lambda weights: {"state_dict": {f"model.{name}": tensor for name, tensor in weights.items()}},
    "lightning with more": lambda weights: {
        "state_dict": {"steps": torch.ones(1), **{f"net.module.{name}": tensor for name, tensor in weights.items()}}
    },
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weights_are_found(tmp_path, layout, zipped):
    weights = {"backbone.body.conv1.weight": torch.rand(2), "rpn.head.conv.0.0.weight": torch.rand(3)}
    torch.save(LAYOUTS[layout](weights), tmp_path / "file.pth", _use_new_zipfile_serialization=zipped)
    allowed = set(torch.serialization.get_safe_globals())
    torch.testing.assert_close(read_file(tmp_path / "file.pth"), weights, rtol=0, atol=0)
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_nothing_beside_the_weights_is_run(tmp_path, monkeypatch):
    torch.save(LAYOUTS["arguments"]({"weight": torch.ones(1)}), tmp_path / "file.pth")
    states = []
    monkeypatch.setattr(argparse.Namespace, "__setstate__", lambda self, state: states.append(state), raising=False)
    assert list(read_file(tmp_path / "file.pth")) == ["weight"] and not states
    assert torch.load(tmp_path / "file.pth", weights_only=False) and states  # as unpickling would


@pytest.mark.slow
def test_checkpoint_and_weights_both_take_such_a_file(tmp_path):
    weights = FasterRCNN(resnet_fpn_backbone(backbone_name="resnet18", weights=None), num_classes=3).state_dict()
    torch.save(weights, tmp_path / "plain.pth")
    torch.save(LAYOUTS["lightning"](weights) | {"args": argparse.Namespace()}, tmp_path / "file.ckpt")
    expected = detector.load(tmp_path / "plain.pth").state_dict()
    started = detector.build("r50_fpn", ["1", "2"], weights=tmp_path / "file.ckpt", backbone="resnet18")
    for model in (detector.load(tmp_path / "file.ckpt"), started):
        torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("container", ["tensors", "objects", "pickle 2", "pickle 4"])
@pytest.mark.parametrize(
    "names, framework",
    [
        (["proposal_generator.rpn_head.conv.weight", "roi_heads.mask_head.deconv.weight"], "Detectron2"),
        (["backbone.conv1.weight", "roi_head.bbox_head.fc_cls.weight"], "MMDetection"),
    ],
)
def test_another_detector_is_named(tmp_path, names, framework, container):
    path = tmp_path / "file"
    if container.startswith("pickle"):  # as in Detectron2's model zoo
        path.write_bytes(pickle.dumps({"model": dict.fromkeys(names, np.ones(2))}, int(container[-1])))
    else:
        torch.save(
            {"state_dict": dict.fromkeys(names, torch.ones(2)), "log": range(3) if container == "objects" else 0}, path
        )
    for opening in (lambda: detector.load(path), lambda: detector.build("tiny", ["a"], weights=path)):
        with pytest.raises(UserError, match=f"is an? {framework} checkpoint"):
            opening()
