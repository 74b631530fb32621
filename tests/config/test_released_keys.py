"""Every key and preset that a release's `--help` listed still works for its command, unless it has no effect there.

0.1 listed whole groups. Typing one of their idle keys is now an error, and a file may still hold it.
"""

from pathlib import Path

import pytest
import yaml

import detector
from detector.config.keys import as_typed, flatten, nest, to_dict
from detector.config.model import TRAINING_KEYS

RELEASED = yaml.safe_load(Path(__file__).with_name("released_keys.yaml").read_text())
PRESET_GROUPS = ("experiment", "model", "data")
TRAINING = {f"model.{key}" for key in TRAINING_KEYS}
DATA = {f"data.{key}" for key in ("train", "val", "images", "val_images", "root", "skip_unreadable", "val_batch_size")}
IDLE = {"eval": {*TRAINING, "data.generate"}, "predict": {*TRAINING, *DATA, "data.generate"}, "export": TRAINING}


def listed(release, command):
    """The keys as a dict, and the presets as arguments."""
    pairs = [argument.partition("=")[::2] for argument in RELEASED[release][command].split()]
    presets = [f"{key}={value}" for key, value in pairs if key in PRESET_GROUPS]
    return {key: value for key, value in pairs if key not in PRESET_GROUPS}, presets


@pytest.mark.parametrize("release", RELEASED)
@pytest.mark.parametrize("command", ["train", "eval", "predict", "export", "check-data"])
def test_a_command_runs_with_all_of_a_releases_keys(run, trained, shapes, tmp_path, release, command):
    keys, _ = listed(release, command)
    model = {key: as_typed(value) for key, value in flatten(to_dict(detector.load(trained).config), "model.").items()}
    own = {"checkpoint": trained, "source": shapes / "val/00001.jpg", "output": "out", "device": "cpu"}
    own |= {"data.train": shapes / "val.json", "data.val": shapes / "val.json", "data.workers": 0, "train.steps": 1}
    keys |= {key: value for key, value in (model | own).items() if key in keys}
    assert len(keys) > 15
    idle = {key: keys.pop(key) for key in IDLE.get(command, set()) & keys.keys()}
    assert not idle or release == "0.1"
    for key, value in idle.items():
        assert f"{key} has no effect" in run(command, f"{key}={value}", status=2)
    (tmp_path / "idle.yaml").write_text(yaml.safe_dump(nest({key: str(value) for key, value in idle.items()})))
    run(command, "--config-dir=.", "--config-name=idle", *(f"{key}={value}" for key, value in keys.items()))
    assert list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("release", RELEASED)
def test_a_releases_presets_and_the_doctors_keys_are_taken(run, release):
    assert listed(release, "doctor")[0] == {"device": "auto"} and "auto" in run("doctor", "device=auto", "--cfg")
    for command in ("train", "eval", "check-data"):
        for preset in listed(release, command)[1]:
            assert "root: coco" in run(command, preset, "data.root=coco", "--cfg")
