"""Mistakes on the command line, and the ways to give a config."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from detector.cli.help import COMMANDS as DECLARED
from detector.config.keys import declared_keys, meaning
from detector.runtime.paths import shipped_folder

COMMANDS = ["train", "eval", "predict", "export", "check-data", "doctor"]


def config_of(run, *arguments):
    return yaml.safe_load(run("train", "--cfg", "job", *arguments))


def test_help_and_mistakes_do_not_import_torch():
    script = f"""
import contextlib, sys
from detector.cli import main
for arguments in [["--help"], ["train", "train.epoch=3"], *([name, "--help"] for name in {COMMANDS})]:
    with contextlib.suppress(SystemExit):
        main(arguments)
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for text in ("train.micro_batch=null", "experiment=coco_1x|", "format=safetensors", "draw_threshold"):
        assert text in result.stdout


@pytest.mark.parametrize(
    "arguments, named",
    [
        ("train", "data.train"),
        ("train data.train=nowhere.json", "nowhere.json"),
        ("train train.epoch=3", "Did you mean 'train.epochs'"),
        ("train +train.epoch=3", "Did you mean 'train.epochs'"),
        ("train ++lr=3", "Did you mean 'train.lr'"),
        ("train train.lr=nan", "train.lr must be a finite number"),
        ("train train.lr=inf", "train.lr must be a finite number"),
        ("train model.image_mean=[1,2]", "model.image_mean must be a list of 3 items"),
        ("train model.dcn_stages=[1]", "each item a whole number from 2 to 5"),
        ("train train.lr=-1", "train.lr must be a finite number of at least 0"),
        ("train train.epochs=1.5", "train.epochs must be a whole number"),
        ("train train.epochs=true", "train.epochs must be a whole number"),
        ("train train.lr=1,2", "--multirun"),
        ("train train.lr=[1", "Cannot read 'train.lr=[1'"),
        ("train precision=fp8", "one of auto, bf16, fp16, fp32, tf32"),
        ("train model=r51", "r50_fpn_dcn"),
        ("train experiment=lit", "lite"),
        ("train model.anchor_sizes=[8,16]", "model.anchor_sizes must hold 5"),
        ("train data=coco", "data.root"),
        ("train seed=${nothing}", "nothing"),
        ("train demo", "key=value"),
        ("train --config-dir nowhere", "nowhere"),
        ("train --config-name nothing", "nothing"),
        ("eval", "checkpoint="),
        ("eval checkpoint=nowhere.pt data.val=nowhere.json", "nowhere"),
        ("predict", "source"),
        ("check-data", "data.train"),
    ],
)
def test_a_mistake_gets_a_short_error_and_leaves_nothing(run, tmp_path, arguments, named):
    printed = run(*arguments.split(), status=2)
    assert named in printed and len(printed.splitlines()) <= 5
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("weights, named", [("nowhere.pt", "nowhere.pt"), ("coco", "r50_fpn"), ("imagenet", "null")])
def test_wrong_weights_leave_nothing(run, quick, tmp_path, weights, named):
    assert named in run(*quick, f"weights={weights}", status=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["2024_01", "a,b", "x=(1)", "été 数据", "it's", "1e3", "true", "a\\b", "[1]", "#1"])
def test_paths_need_no_quoting(run, name):
    config = config_of(run, f"output={name}", f"data.train={name}/train.json")
    assert (config["output"], config["data"]["train"]) == (name, f"{name}/train.json")


@pytest.mark.parametrize("group", ["experiment", "model"])
def test_every_preset_is_valid_and_a_key_goes_over_it(run, group):
    presets = list((shipped_folder("configs") / group).glob("*.yaml"))
    assert len(presets) >= 4
    for path in presets:
        config = config_of(run, f"{group}={path.stem}", "data.root=coco", "model.min_size=77", "train.epochs=3")
        assert (config["model"]["min_size"], config["train"]["epochs"]) == (77, 3)


@pytest.mark.parametrize(
    "command, listed, left_out",
    [
        ("eval", "data.val model.max_detections detections", "data.generate model.rpn_samples"),
        ("predict", "source data.exif model.score_threshold", "data.val model.backbone"),
        ("export", "format model.min_size", "model.box_loss"),
        ("check-data", "data.train model.anchor_sizes", "train.lr precision model.fpn_channels"),
    ],
)
def test_help_lists_only_the_keys_that_a_command_uses(run, command, listed, left_out):
    keys = set(re.findall(r"^  ([\w.]+)=", run(command, "--help"), re.MULTILINE))
    assert set(listed.split()) <= keys and not keys & set(left_out.split())


def test_every_key_says_what_it_means():
    hints = {key: hint for command in DECLARED.values() for key, hint in declared_keys(command.schema).items()}
    assert len(hints) > 80 and not [key for key, hint in hints.items() if not meaning(hint)]


def test_a_model_goes_over_the_experiments(run):
    config = config_of(run, "experiment=lite", "model=r18_lite_dcn")
    assert (config["model"]["dcn_stages"], config["train"]["epochs"]) == ([3, 4, 5], 6)


@pytest.mark.parametrize(
    "experiment, weights, optimizer",
    [
        ("coco_1x", "torchvision/IMAGENET1K_V1", {"optimizer": "sgd", "base_lr": 0.02, "weight_decay": 1e-4}),
        ("coco_1x_adamw", "imagenet", {"optimizer": "adamw", "base_lr": 2e-4, "weight_decay": 0.05}),
    ],
)
def test_the_coco_recipes_are_the_published_ones(run, experiment, weights, optimizer):
    config = config_of(run, f"experiment={experiment}", "data.root=coco")
    schedule = {"epochs": 12, "batch_size": 16, "base_batch_size": 16, "warmup_steps": 500, "schedule": "step"}
    model = {"min_size": 800, "train_norm_affine": True, "roi_aligned": True, "box_loss": "l1", "dcn_stages": []}
    assert (schedule | optimizer).items() <= config["train"].items() and model.items() <= config["model"].items()
    assert config["weights"] == weights and config["train"]["lr_drops"] == [8 / 12, 11 / 12]


def test_a_users_own_config_folder(run, tmp_path):
    folder = tmp_path / "my configs"
    (folder / "experiment").mkdir(parents=True)
    (folder / "experiment/mine.yaml").write_text(
        "# @package _global_\ndefaults:\n  - lite\n  - _self_\ntrain:\n  epochs: 9\nseed: ${train.epochs}\n"
    )
    (folder / "whole.yaml").write_text("defaults:\n  - train\n  - _self_\nprecision: bf16\n")
    config = config_of(run, "--config-dir", folder, "experiment=mine")
    assert (config["train"]["epochs"], config["seed"], config["model"]["backbone"]) == (9, 9, "resnet18")
    config = config_of(run, "--config-dir", folder, "--config-name", "whole", "model=tiny")
    assert (config["precision"], config["model"]["backbone"]) == ("bf16", "resnet10")


@pytest.mark.parametrize(
    "text, named",
    [("train:\n  epoch: 3\n", "'train.epoch'"), ("train: 3\n", "train must be a group"), ("a: [\n", "bad.yaml")],
)
def test_a_mistake_in_a_config_file(run, tmp_path, text, named):
    (tmp_path / "bad.yaml").write_text(text)
    assert named in run("train", "--config-dir", tmp_path, "--config-name", "bad", status=2)


def test_a_runs_config_starts_the_same_run_again(run, quick, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "${odd} name")
    run(*quick, f"data.train={data / 'train.json'}", "train.steps=1", "output=first")
    run("train", "--config-dir", "first", "--config-name", "config", "output=second")
    assert (tmp_path / "first/config.yaml").read_text() == (tmp_path / "second/config.yaml").read_text()


def test_a_closed_pipe_gives_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-u", "-m", "detector", "train", "--cfg"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "Stopped: a pipe was closed.\n")
