import json
import os
from pathlib import Path

import pytest

from detector.cli import main
from detector.datasets.shapes import generate_shapes


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets that docs/development/architecture.md lists."""
    folder = Path(os.environ.get("DETECTOR_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no real data sets: set DETECTOR_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def hub_weights():
    """A function from a model's name on the Hugging Face hub to its file."""
    from detector import UserError
    from detector.weights.download import from_hub

    def fetch(name):
        try:
            return from_hub(name)
        except UserError:
            pytest.skip(f"cannot download {name}")

    return fetch


@pytest.fixture(scope="session")
def trained():
    """A small DCN detector of the demo's shapes, stored in format 1."""
    return Path(__file__).parent / "fixtures" / "v1" / "best.pt"


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A folder with train.json (22 images) and val.json (7)."""
    folder = tmp_path_factory.mktemp("shapes")
    generate_shapes(folder, train=22, val=7)
    return folder


@pytest.fixture(scope="session")
def with_masks(shapes):
    """Further arguments for `quick`. Each object's mask is a triangle in its box, but every fifth has only a box."""
    content = json.loads((shapes / "train.json").read_bytes())
    for row in content["annotations"]:
        x, y, width, height = row["bbox"]
        row["segmentation"] = [[x, y, x + width, y + height, x, y + height]] if row["id"] % 5 else []
    path = shapes.parent / "triangles.json"
    path.write_text(json.dumps(content))
    return ["model.masks=true", f"data.train={path}", f"data.images={shapes}"]


@pytest.fixture(scope="session")
def with_rotated(with_masks):
    """Further arguments for `quick`. The rotated boxes are those around the triangles."""
    return ["model.rotated=true", *with_masks[1:], "augment.rotate=30"]


@pytest.fixture(scope="session")
def with_keypoints(shapes):
    """Further arguments for `quick`. Each object has three points in its box, but every fifth has only a box."""
    content = json.loads((shapes / "train.json").read_bytes())
    for category in content["categories"]:
        category["keypoints"] = ["top", "left_foot", "right_foot"]
    for row in content["annotations"]:
        x, y, side, _ = row["bbox"]
        points = [(x + across * side, y + down * side, 2) for across, down in ((0.5, 0.1), (0.1, 0.9), (0.9, 0.9))]
        row["keypoints"] = [value * bool(row["id"] % 5) for point in points for value in point]
    path = shapes.parent / "points.json"
    path.write_text(json.dumps(content))
    return ["model.keypoints=true", f"data.train={path}", f"data.images={shapes}"]


@pytest.fixture(scope="session")
def quick(shapes):
    """The arguments of a training run whose steps take milliseconds."""
    model = "model=tiny model.stem_channels=4 model.fpn_channels=8 model.head_channels=16 model.min_size=64"
    rest = "model.test_proposals=20 data.workers=0 train.batch_size=4 train.steps=6 train.lr=1e-3 train.warmup_steps=2"
    return ["train", "device=cpu", f"data.train={shapes / 'train.json'}", *model.split(), *rest.split()]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run the command line in tmp_path, check its exit status and return all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        try:
            main([str(argument) for argument in arguments])
            found = 0
        except SystemExit as exit:
            found = exit.code
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run


@pytest.fixture(scope="session")
def plain_backbone():
    """A backbone class of ordinary layers, as a user would write it."""
    from torch import nn

    class Plain(nn.Module):
        def __init__(self, strides=(4, 8, 16, 32)):
            super().__init__()
            self.strides, self.channels = strides, [8] * len(strides)
            self.stages = nn.ModuleList([nn.Conv2d(3, 8, strides[0], strides[0])])
            for _ in strides[1:]:
                self.stages.append(nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1, groups=2), nn.BatchNorm2d(8), nn.GELU()))

        def forward(self, images):
            maps = [images]
            for stage in self.stages:
                maps.append(stage(maps[-1]))
            return maps[1:]

    return Plain
