"""Which layer of keys wins, on the command line and in Python."""

import json
import random
import shutil
from dataclasses import replace

import hydra
import pytest
import yaml

import detector
from detector.cli.overrides import read_jobs
from detector.config.composer import Composer, compose
from detector.config.keys import as_overrides, flatten, nest, to_dict
from detector.config.training import RunConfig
from detector.weights.checkpoint import read_file

# The first value of each is its default, which must win like any other.
VALUES = {
    "autofit": [False, True],
    "precision": ["fp16", "bf16"],
    "weights": ["auto", None, "imagenet"],
    "train.epochs": [12, 3, 40],
    "train.steps": [None, 9],
    "train.min_steps": [0, 500],
    "train.balance": [False, True, 0.5],
    "train.optimizer": ["adamw", "sgd"],
    "train.clip_norm": [10.0, None],
    "augment.scales": [[0.8, 0.85, 0.9, 0.95, 1.0], [0.5]],
    "data.crowds": ["ignore", "objects"],
    "data.workers": [None, 3],
    "model.min_size": [800, 96],
    "model.tile": [None, 256],
    "model.recompute": [False, True],
    "model.shared_regressor": [False, True],
    "model.version": [1, 2],
    "model.dcn_stages": [[3, 4, 5], []],
}


def random_keys(chance):
    return {key: chance.choice(VALUES[key]) for key in chance.sample(list(VALUES), chance.randint(0, 8))}


def config_of(run, *arguments, command="train"):
    return flatten(yaml.safe_load(run(command, "--cfg", "job", *arguments)))


def stored_config(folder):
    return flatten(yaml.safe_load((folder / "config.yaml").read_text()))


def test_a_given_key_wins_and_the_command_line_agrees_with_python():
    chance, composer = random.Random(0), Composer(RunConfig)
    for _ in range(30):
        keys, groups = random_keys(chance) | {"data.root": "coco"}, ("experiment", "model", "data")
        names = {group: chance.choice(composer.choices(group)) for group in groups if chance.random() < 0.4}
        [job] = read_jobs(composer, as_overrides(keys | names), sweep=False)
        nested = nest(keys | {f"{group}.preset": name for group, name in names.items()})
        assert compose(RunConfig, keys | names) == compose(RunConfig, nested) == job.resolved
        assert keys.items() <= flatten(to_dict(job.resolved.config)).items() and job.resolved.layers.user == keys


def test_python_leaves_the_callers_hydra_alone(tmp_path):
    (tmp_path / "train.yaml").write_text("theirs: 1")
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        assert compose(RunConfig, {"experiment": "lite"}).config.model.backbone == "resnet18"
        assert hydra.compose("train") == {"theirs": 1}


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("", None),
        ("model.recompute=true", None),
        ("model.min_size=600 model.anchor_ratios=[1,2] model.max_detections=300", None),
        ("model.dcn_stages=[] model.backbone=resnet50 weights=auto", None),
        ("--config-dir .", None),
        ("weights=coco", "none, since weights= is set"),
        ("model=r50_fpn", "none, since model= is set"),
        ("model.fpn_channels=64", "none, since model.fpn_channels= is set"),
        ("experiment=demo", "demo"),
        ("experiment=null", "none"),
        ("--config-name train", "train.yaml"),
    ],
)
def test_only_other_weights_or_another_architecture_drop_the_default_recipe(run, arguments, cause):
    printed = run("train", "--cfg", "job", "device=cuda", *arguments.split())
    config = yaml.safe_load(printed)
    assert printed.startswith(f"# Recipe: {cause or 'finetune, the default'}")
    expected = (1, False, 0) if cause else (2, True, 3000)
    assert (config["model"]["version"], config["autofit"], config["train"]["min_steps"]) == expected


@pytest.mark.parametrize(
    "has_gpu, device, recipe", [(False, "auto", "quick"), (True, "cpu", "quick"), (True, "auto", "finetune")]
)
def test_the_default_recipe_suits_the_device(run, monkeypatch, has_gpu, device, recipe):
    monkeypatch.setattr("torch.cuda.is_available", lambda: has_gpu)
    assert config_of(run, f"device={device}") == config_of(run, f"device={device}", f"experiment={recipe}")
    assert f"# Recipe: {recipe}, the default" in run("check-data", f"device={device}", "--cfg")


def test_a_floor_that_is_given_holds_beside_a_presets_epochs(run, quick):
    keys = [key for key in quick if not key.startswith("train.steps")]
    printed = run(*keys, "experiment=quick", "weights=null", "train.batch_size=22", "train.min_steps=12")
    assert "12 steps of" in printed and "Recipe  quick" in printed


def test_epochs_in_ones_own_file_lift_only_an_inherited_floor(run, tmp_path):
    (tmp_path / "experiment").mkdir()
    for name, floor in (("plain", ""), ("floor", "  min_steps: 3000\n")):
        text = f"# @package _global_\ndefaults:\n  - finetune\n  - _self_\ntrain:\n  epochs: 9\n{floor}"
        (tmp_path / f"experiment/{name}.yaml").write_text(text)
    cases = ["experiment=plain"], ["experiment=floor"], ["experiment=floor", "train.epochs=2"]
    assert [config_of(run, "--config-dir", ".", *case)["train.min_steps"] for case in cases] == [0, 3000, 0]


@pytest.mark.parametrize("recipe", [[], ["experiment=finetune"], ["experiment=quick"]])
def test_a_presets_cascade_yields_to_the_users_ious(run, recipe):
    iou = "model.roi_positive_iou=0.6"
    cases = [], [iou], ["model.cascade_ious=[0.6,0.7]"]
    cascades = [list(config_of(run, *recipe, *case)["model.cascade_ious"]) for case in cases]
    assert cascades == [[0.5, 0.65], [], [0.6, 0.7]]


def test_cfg_prints_the_config_that_runs(run, quick, trained, shapes, tmp_path):
    tuning = [f"weights={trained}", f"data.train={shapes / 'val.json'}", "device=cpu", "data.workers=0"]
    for folder, keys in [
        ("new", [*quick[1:], "train.steps=1", "output=new"]),
        ("new", ["resume=new", "train.epochs=1", "model.max_detections=7"]),
        ("tuned", [*tuning, "train.epochs=1", "output=tuned"]),
    ]:
        printed = config_of(run, *keys)
        run("train", *keys)
        stored = stored_config(tmp_path / folder)
        assert {key for key in stored if stored[key] != printed.get(key)} == {"format_version", "recipe"}
    assert config_of(run, "train.epochs=3")["train.min_steps"] == 0
    scoring = config_of(run, "checkpoint=new/last.pt", "model.nms_iou=0.3", command="eval")
    expected = {"model.max_detections": 7, "model.nms_iou": 0.3, "data.train": str(shapes / "train.json")}
    assert {key: scoring[key] for key in expected} == expected


def test_eval_keeps_the_runs_way_of_reading_unless_a_key_is_given(run, trained, shapes, tmp_path):
    shutil.copy(trained, tmp_path)
    stored = yaml.safe_load(trained.with_name("config.yaml").read_text())
    stored["data"] |= {"crowds": "objects", "exif": "ignore"}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    content = json.loads((shapes / "val.json").read_text())
    content["annotations"] = [row | {"iscrowd": int(row["category_id"] == 1)} for row in content["annotations"]]
    (tmp_path / "val.json").write_text(json.dumps(content))

    keys = "checkpoint=best.pt", "data.val=val.json", f"data.images={shapes}", "data.workers=0", "device=cpu"
    assert "data.exif=ignore" in run("eval", *keys, "output=stored")
    assert "data.exif" not in run("eval", *keys, "data.crowds=ignore", "data.exif=auto", "output=given")
    stored, given = (json.loads((tmp_path / name / "metrics.json").read_text()) for name in ("stored", "given"))
    assert stored["per_class"]["circle"] > 0 and given["per_class"]["circle"] is None


@pytest.mark.parametrize("named", [[], ["model=tiny"]])
def test_fine_tuning_keeps_the_checkpoints_contrast(run, trained, tmp_path, named):
    checkpoint = read_file(trained)
    replace(checkpoint, config=replace(checkpoint.config, contrast="fixed", tile=96)).save(tmp_path / "fixed.pt")
    assert config_of(run, "weights=fixed.pt", *named)["model.contrast"] == "fixed"
    assert config_of(run, f"weights={trained}", *named)["model.contrast"] == "fixed"  # which null stood for in 0.1
    given = config_of(run, "weights=fixed.pt", "model.contrast=stretch", "model.tile=null", *named)
    assert (given["model.contrast"], given["model.tile"]) == ("stretch", None)
    widths = {"stem_channels": 8, "fpn_channels": 16, "head_channels": 32}
    assert detector.build("tiny", ["a"], "fixed.pt", **widths).config.contrast == "fixed"


@pytest.mark.parametrize(
    ("model", "chosen"),
    [
        ("r18_lite", ["anchor_sizes"]),
        ("r18_dense", ["dense_stride", "train_candidates", "train_proposals", "test_candidates", "test_proposals"]),
    ],
)
def test_check_data_shows_what_train_chooses(model, chosen, run, shapes, tmp_path):
    content = json.loads((shapes / "val.json").read_text())
    specks = [{"image_id": 1, "category_id": 1, "bbox": [i % 15 * 8, i // 15 * 8, 5, 5]} for i in range(150)]
    content["annotations"] += [speck | {"id": 1000 + i} for i, speck in enumerate(specks)]
    (tmp_path / "set.json").write_text(json.dumps(content))
    keys = ["experiment=quick", "weights=null", "model.backbone=resnet10", "model.stem_channels=4"]
    keys += [f"model={model}", "model.min_size=128"]
    keys += ["data.train=set.json", "data.val=set.json", f"data.images={shapes}", "data.workers=0", "train.steps=1"]

    report = run("check-data", *keys, "output=check")
    overrides = json.loads((tmp_path / "check/check.json").read_text())["overrides"]
    changed = [override.partition("=")[0].removeprefix("model.") for override in overrides]
    assert changed == ["max_detections", *chosen]
    assert "As configured" not in report and report.count("model.max_detections=") == 1
    assert f"Autofit {' '.join(overrides)}\n" in run("train", *keys, "device=cpu", "output=run")
    assert stored_config(tmp_path / "run")["model.max_detections"] == 300
    run("check-data", *keys, "autofit=false", "output=advice")
    assert json.loads((tmp_path / "advice/check.json").read_text())["overrides"] == overrides
