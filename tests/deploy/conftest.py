from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from detector.config.export import ExportConfig
from detector.data.shapes import generate_shapes
from detector.deploy.command import export
from detector.model.faster_rcnn import FasterRCNN
from detector.weights.checkpoint import Checkpoint, read_file


@pytest.fixture(scope="session")
def trained():
    """DCNv2 with GroupNorm, trained on the demo's shapes."""
    return Path(__file__).parents[1] / "fixtures" / "v1" / "best.pt"


@pytest.fixture(scope="session")
def picture(tmp_path_factory):
    """Gives one of eight pictures of shapes as uint8 [3, height, width]."""
    folder = tmp_path_factory.mktemp("shapes")
    generate_shapes(folder, train=0, val=8)
    paths = sorted((folder / "val").iterdir())

    def resized(number, height=128, width=128):
        with Image.open(paths[number]) as image:
            return torch.from_numpy(np.array(image.resize((width, height)))).permute(2, 0, 1).contiguous()

    return resized


@pytest.fixture
def exported(tmp_path):
    """Exports into `tmp_path / "out"`, and gives the file."""

    def run(checkpoint, format, dtype="fp32", **overrides):
        return export(ExportConfig(str(checkpoint), format, dtype, str(tmp_path / "out")), overrides)

    return run


@pytest.fixture
def altered(trained, tmp_path):
    """Stores the trained checkpoint with other fields, or with each named weight put through a function."""

    def save(changes=(), **fields):
        checkpoint = read_file(trained)
        weights = checkpoint.weights | {
            name: change(checkpoint.weights[name]) for name, change in dict(changes).items()
        }
        replace(checkpoint, weights=weights, **fields).save(tmp_path / "altered.pt")
        return tmp_path / "altered.pt"

    return save


@pytest.fixture
def untrained(trained, tmp_path):
    """Stores a model of another architecture, with no bias, norm or offset left at its neutral start."""

    def save(**keys):
        torch.manual_seed(0)
        model = FasterRCNN(replace(read_file(trained).config, **keys), ["a", "b"])
        for name, tensor in model.state_dict().items():
            if "conv_offset_mask" in name:
                tensor.normal_(0, 1 if tensor.dim() == 1 else 0.02)
            elif name.endswith(("bias", "running_mean")):
                tensor.normal_(0, 0.1)
            elif name.endswith("running_var"):
                tensor.uniform_(0.7, 2)
            elif tensor.dim() == 1:
                tensor.uniform_(0.3, 1)
            elif name.startswith(("rpn.", "box_head.classifier", "box_head.regressor")):
                tensor.mul_(4 if name.startswith("rpn.") else 30)  # so that scores do not tie and boxes move
        Checkpoint.of(model).save(tmp_path / "untrained.pt")
        return tmp_path / "untrained.pt"

    return save
