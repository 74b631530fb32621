"""A run that starts from weights starts where they left off."""

import json
import random
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.transforms.functional import pil_to_tensor

import detector
from detector.config.keys import flatten

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {"stem_channels": 4, "fpn_channels": 8, "head_channels": 16, "test_proposals": 20}
RECIPES = ["quick", "finetune", "lite", "demo", "coco_1x", "coco_1x_adamw", None, "unnamed"]
MODELS = {
    "first_stage": ["rpn", "dense"],
    "dense_stride": [4, 8, 16],
    "cascade_ious": [(), (0.5, 0.6), (0.5, 0.6, 0.7)],
    "roi_pooling": ["align", "deformable"],
    "dcn_stages": [(), (4, 5)],
    "version": [1, 2],
    "shared_regressor": [False, True],
    "iou_aware": [False, True],
    "voting_iou": [None, 0.7],
    "min_size": [32, 64, 96],
    "anchor_sizes": [(16, 32, 48, 96, 192), (128, 160, 192, 256, 512)],  # autofit would not leave the latter
    "anchor_ratios": [(1,), (0.5, 1, 2)],
    "roi_sampling_ratio": [0, 2],
    "rpn_nms_iou": [0.5, 0.7],
    "test_proposals": [3, 20],  # nor these caps
    "max_detections": [2, 100],
}


def config_of(run, *arguments):
    return flatten(yaml.safe_load(run("train", "--cfg", "job", *arguments)))


def saved(path, **keys):
    """An untrained detector of shapes, in which no layer is left at zero."""
    torch.manual_seed(0)
    model = detector.build("tiny", ["circle", "square", "triangle"], **SMALL | keys)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return detector.save(model, path)


@pytest.fixture
def standing_still(shapes):
    keys = f"data.root={shapes} data.train=val.json data.val=val.json data.workers=0 device=cpu precision=fp32"
    return ["train", *keys.split(), "train.lr=0", "train.steps=1", "train.batch_size=2"]


@pytest.mark.parametrize("seed", range(8))
def test_a_run_first_detects_what_its_weights_do(seed, run, standing_still, shapes, tmp_path):
    chance, recipe = random.Random(seed), RECIPES[seed % len(RECIPES)]
    keys = {key: chance.choice(values) for key, values in MODELS.items()}
    weights = saved(tmp_path / chance.choice(["start.pt", "start.safetensors"]), **keys)
    named = [] if recipe == "unnamed" else [f"experiment={recipe or 'null'}"]
    printed = run(*standing_still, *named, f"weights={weights}", "output=run")
    image = pil_to_tensor(Image.open(shapes / "val/00001.jpg"))
    with torch.no_grad():  # not by predict, which goes past a cap from the threshold that a run has measured
        before, after = (detector.load(one)([image])[0] for one in (weights, "run"))
    assert len(before["scores"]) > 1 and "afresh" not in printed and "left off" not in printed
    for column in ("boxes", "scores", "labels"):
        torch.testing.assert_close(after[column], before[column], rtol=0, atol=0)


@pytest.mark.parametrize(
    "key, said",
    [
        ("model.roi_positive_iou=0.7", "has 1 box stages, and the weights 2. The later ones are left out"),
        ("model.cascade_ious=[0.5,0.6,0.7]", "The new ones start as copies of the first"),
        ("model.first_stage=rpn", "The first stage starts afresh"),
        ("model.dense_stride=4", "levels below stride 8 start afresh"),
        ("model.roi_pooling=align", "RoI pooling has learnt are left out"),
        ("model.shared_regressor=true", "starts as the mean"),
        ("model.min_size=96", "you change model.min_size from 64 to 96."),
        ("model=tiny", "model.min_size from 64 to 128"),
    ],
)
def test_the_users_key_changes_the_model_and_the_run_says_how(key, said, run, standing_still, tmp_path):
    own = {"first_stage": "dense", "cascade_ious": (0.5, 0.6), "roi_pooling": "deformable", "min_size": 64}
    widths = [f"model.{name}={width}" for name, width in SMALL.items()]
    printed = run(*standing_still, f"weights={saved(tmp_path / 'start.pt', **own)}", *widths, key, "output=run")
    assert said in printed and "does not start where the weights left off" in printed
    if "positive_iou" in key:
        assert [stage.thresholds for stage in detector.load("run").roi_heads.stages] == [(0.5, 0.7)]


def test_a_run_hands_on_its_recipe_but_not_its_data(run, standing_still, tmp_path):
    start = saved(tmp_path / "start.pt")
    run(*standing_still, "experiment=quick", f"weights={start}", "augment.color=0.3", "seed=3", "output=first_run")
    shutil.copy("first_run/last.pt", "alone.pt")
    for weights, origin in [("first_run", "first_run"), ("first_run/last.pt", "first_run"), ("alone.pt", "alone.pt")]:
        assert f"# Recipe: quick, as in {origin}\n" in run("train", f"weights={weights}", "--cfg")
        config = config_of(run, f"weights={weights}")
        expected = {"train.optimizer": "muon", "augment.color": 0.3, "train.steps": 1, "model.roi_samples": 64}
        expected |= {"data.train": None, "data.root": None, "data.workers": None, "device": "auto", "seed": 0}
        assert {key: config[key] for key in expected} == expected
    config = config_of(run, "weights=first_run", "train.epochs=2", "train.base_lr=0.1")
    assert (config["train.steps"], config["train.lr"]) == (None, None)
    assert config_of(run, "weights=first_run", "experiment=lite")["train.optimizer"] == "adamw"
    assert "Recipe  quick, as in first_run\n" in run(*standing_still, "weights=first_run", "output=second_run")
    assert "# Recipe: quick, as in second_run\n" in run("train", "weights=second_run", "--cfg")
    assert "experiment was quick, not lite" in run("train", "resume=second_run", "experiment=lite", status=2)


def test_a_run_of_an_earlier_release_hands_on_its_keys(run):
    assert "# Recipe: as in v3\n" in run("train", f"weights={FIXTURES / 'v3'}", "--cfg")
    config = config_of(run, f"weights={FIXTURES / 'v3'}")
    assert (config["train.optimizer"], config["train.batch_size"], config["data.train"]) == ("muon", 2, None)


def test_a_checkpoint_without_its_run_takes_the_default_recipe(run, tmp_path):
    config = config_of(run, f"weights={saved(tmp_path / 'start.pt')}", "device=cpu")
    assert (config["train.optimizer"], config["model.first_stage"]) == ("muon", "rpn")


def test_the_recipe_decides_what_torchvisions_weights_do_not_hold(run, tmp_path):
    theirs = FasterRCNN(resnet_fpn_backbone(backbone_name="resnet18", weights=None), num_classes=3)
    torch.save(theirs.state_dict(), tmp_path / "theirs.pt")
    held = {"model.backbone": "resnet18", "model.fpn_channels": 256, "model.version": 1, "model.first_stage": "rpn"}
    for recipe, size in [("quick", 384), ("finetune", 800)]:
        expected = held | {"model.min_size": size, "model.cascade_ious": [0.5, 0.65], "model.roi_aligned": False}
        assert expected.items() <= config_of(run, f"experiment={recipe}", "weights=theirs.pt").items()
    assert config_of(run, "experiment=coco_1x", "data.root=.", "weights=theirs.pt")["model.roi_sampling_ratio"] == 0
    config = config_of(run, "experiment=quick", "weights=coco")
    assert (config["model.backbone"], config["model.min_size"]) == ("resnet50", 384)


def test_classes_that_a_set_lacks_are_named_and_the_advice_keeps_them(run, quick, shapes, tmp_path):
    content = json.loads((shapes / "val.json").read_text())
    content["categories"] = content["categories"][:1]
    content["annotations"] = [row for row in content["annotations"] if row["category_id"] == 1]
    shutil.copytree(shapes / "val", tmp_path / "new set/val")
    (tmp_path / "new set/circles.json").write_text(json.dumps(content))
    assert "will not find" not in run(*quick, "train.steps=1", "output=first")

    second = ["train", "weights=first", "device=cpu", "data.workers=0", "data.train=new set/circles.json"]
    printed = run(*second, "output=narrow")
    assert "will not find them: square, triangle." in printed and detector.load("narrow").classes == ["circle"]
    [advice] = shlex.split(printed.partition("their images as well: ")[2].partition("\n")[0])
    assert "will not find" not in run(*second, advice, "output=wide")
    assert sorted(detector.load("wide").classes) == ["circle", "square", "triangle"]
    run(*second, "data.classes=[circle,square]", "output=kept")
    run("train", "resume=kept", "train.steps=2")
    assert detector.load("kept").classes == ["circle", "square"]


def test_a_run_resumes_when_its_set_lists_a_further_class_but_not_when_it_labels_one(run, quick, shapes, tmp_path):
    content, path = json.loads((shapes / "val.json").read_text()), tmp_path / "set.json"
    path.write_text(json.dumps(content))
    data = [f"data.train={path}", f"data.val={path}", f"data.images={shapes}"]
    run(*quick, *data, "train.steps=1", "output=first")
    content["categories"].append({"id": 9, "name": "star"})
    path.write_text(json.dumps(content))
    run("train", "resume=first", "train.steps=2")
    assert detector.load("first/last.pt").classes == ["circle", "square", "triangle"]
    content["annotations"][0]["category_id"] = 9
    path.write_text(json.dumps(content))
    assert "the run's classes are" in run("train", "resume=first", "train.steps=3", status=2)
