"""The benchmarks run at toy size, and refuse to time a wrong result. No test here judges a speed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

import detector
from benchmarks import (
    checkout,
    launches,
    loading,
    mask_accuracy,
    mask_memory,
    measure,
    mosaics,
    op_cases,
    ops,
    recipes,
    recording,
    scoring,
    step,
    tuning,
)
from benchmarks.scenes import make_scenes
from detector.config.model import ModelConfig

TOY = ["--toy", "--device=cpu", "--rounds=1"]
CPU = torch.device("cpu")


def table_rows(text):
    """The cells of each row below the heading."""
    heading, _, *rows = [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("|")]
    assert all(len(row) == len(heading) for row in rows)
    return [[cell.strip() for cell in row] for row in rows]


@pytest.mark.slow
def test_every_op_case_gives_a_row(capsys, tmp_path):
    ops.main([*TOY, f"--output={tmp_path / 'ops.md'}"])
    printed = capsys.readouterr().out
    assert printed == (tmp_path / "ops.md").read_text() and "seeded steps" in printed
    assert [row[1] for row in table_rows(printed)].count("fp32") == len(op_cases.CASES)


def test_the_ops_take_a_checkpoint_and_images(trained, shapes, capsys):
    images = map(str, sorted(shapes.glob("val/*.jpg"))[:3])
    ops.main([*TOY, f"--checkpoint={trained}", "--only", "nms_1000", "--images", *images])
    printed = capsys.readouterr().out
    assert "best.pt, on 3 given images" in printed and table_rows(printed)[0][0] == "NMS, 1,000 boxes"


def test_the_recording_holds_the_models_own_offsets_and_proposals(trained, shapes):
    paths = sorted(shapes.glob("val/*.jpg"))[:1]
    images = recording.read_images(paths, Image.open(paths[0]).size)
    recorded = recording.record(recording.from_checkpoint(trained), images, CPU)
    assert recorded.offsets[5].shape == (1, 18, 4, 4) and recorded.offsets[5].abs().max() > 0
    assert len(recorded.candidates) > recorded.proposals.shape[1]
    assert torch.equal(recorded.candidates[0], recorded.proposals[0, 0])
    best_object = detector.load(trained)([images[0] / 255])[0]["boxes"][:1]
    assert box_iou(best_object, recorded.proposals[0, :50]).max() > 0.5


@pytest.mark.parametrize("wrong", [1.01, float("nan")])
def test_a_wrong_result_is_not_timed(wrong):
    expected = [torch.ones(3), torch.ones(3)]
    ops.require_agreement("op", expected, expected, 1e-4)
    with pytest.raises(SystemExit, match="differs"):
        ops.require_agreement("op", [torch.ones(3), torch.tensor([1, 1, wrong])], expected, 1e-4)


@pytest.mark.slow
def test_every_part_of_the_step_gives_its_rows(capsys):
    step.main([*TOY, "--only", *(part for part in step.PARTS if part != "dcn")])  # `make gpu SHORT=1` runs that
    printed = capsys.readouterr().out
    rows = {row[0]: row[1:] for row in table_rows(printed)}
    assert "seeded weights" in printed and len(rows) == 18
    assert rows["ops that make the host wait, per step"][1] == "0"


@pytest.mark.slow
def test_tuning_gives_both_layouts_and_a_profile(capsys):
    tuning.main([*TOY, "--only=dcn"])
    [row] = table_rows(capsys.readouterr().out)
    assert [cell.endswith(" ms") for cell in row] == [False, True, True, True, False]
    tuning.main([*TOY, "--only=dcn", "--profile"])
    whole, *kernels = table_rows(capsys.readouterr().out)
    assert len(kernels) == tuning.LISTED_KERNELS and int(whole[1]) > sum(int(row[1]) for row in kernels) > 0


@pytest.mark.slow
def test_the_memory_of_masks_gives_its_rows(capsys):
    mask_memory.main(["--toy", "model=tiny"])
    assert [row[0] for row in table_rows(capsys.readouterr().out)] == ["train", "predict"]


@pytest.mark.slow
def test_both_sides_of_the_mask_accuracy_train_and_are_scored(tmp_path, capsys):
    data = str(mask_memory.write_crowds(tmp_path, 600, 600, 5))
    smaller = ["autofit=false", "model.stem_channels=8", "model.min_size=64", "train.batch_size=2"]
    mask_accuracy.main([data, data, "--minutes=0.1", "--weights=null", "--keys", *smaller])
    ours, theirs = table_rows(capsys.readouterr().out)
    assert (ours[0], theirs[0]) == ("detector", "torchvision, lite") and int(ours[4]) > 0 < int(theirs[4])


@pytest.mark.slow
def test_a_run_gives_a_loss_for_every_step(quick):
    losses = checkout.logged_values(checkout.THIS_TREE, quick[1:], "train/loss")
    assert len(losses) == 6 and min(losses) > 0


@pytest.mark.parametrize(
    ("loss", "verdict"), [(2.0, "identical"), (2.02, "up to 1.0e-02"), (float("nan"), "up to nan")]
)
def test_two_checkouts_are_compared(loss, verdict, tmp_path, monkeypatch, capsys):
    (tmp_path / "detector").mkdir()
    (tmp_path / "detector/__main__.py").touch()
    theirs = {"train/loss": [3.0, 2.0], "train/images_per_second": [0.1, 10.0]}
    ours = {"train/loss": [3.0, loss], "train/images_per_second": [0.1, 20.0]}
    monkeypatch.setattr(checkout, "logged_values", lambda tree, _, tag: (theirs if tree == tmp_path else ours)[tag])
    monkeypatch.setattr(checkout, "inference_seconds", lambda tree, *_: 0.3 if tree == tmp_path else 0.1)
    checkout.main([*TOY, str(tmp_path)])
    *_, losses, speed, inference = table_rows(capsys.readouterr().out)
    assert verdict in losses[-1] and speed[1:] == ["200 ms", "100 ms", "2.00x (2.00 to 2.00)"]
    assert inference[-1].startswith("3.00x")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")
def test_kept_memory_needs_no_fresh_pages():
    script = """
import resource
from benchmarks.measure import keep_freed_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * 2**27
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

by_default = faults()
keep_freed_memory()
faults()
assert 10 * faults() < by_default
"""
    subprocess.run([sys.executable, "-c", script], cwd=checkout.THIS_TREE, check=True)


@pytest.mark.slow
def test_r50_with_dcn_takes_under_900_launches():
    tally = launches.count_step(ModelConfig(norm="frozen_bn", frozen_stages=2), (800, 1333))
    # 53 in the backbone, 13 for offsets, 8 in the pyramid and 2 on each of 5 levels, less the 13 deformable ones.
    assert (tally.launches["convolution"], tally.launches["our deform_conv"]) == (71, 26)
    assert tally.launches.total() < 900


@pytest.mark.slow
def test_scoring_compares_each_side_with_pycocotools(capsys, monkeypatch):
    monkeypatch.setattr(scoring, "in_new_process", lambda function, *arguments: function(*arguments))
    scoring.main(["--images=20", "--classes=3"])
    assert [row[0] for row in table_rows(capsys.readouterr().out)] == ["pycocotools", "detector"]


def test_loading_gives_a_row_for_each_size(shapes, capsys, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    loading.main([f"--photo={next(shapes.glob('val/*.jpg'))}", "--rounds=1"])
    assert [row[0] for row in table_rows(capsys.readouterr().out)] == ["800 px", "320 px"]


def test_mosaics_keep_every_box(shapes, tmp_path):
    mosaics.main([str(shapes / "train.json"), str(tmp_path)])
    before, after = (json.loads(path.read_text()) for path in (shapes / "train.json", tmp_path / "annotations.json"))
    assert (len(after["images"]), len(after["annotations"])) == (3, len(before["annotations"]))


def test_a_speed_up_compares_within_each_round():
    assert measure.speed_up([2, 30, 8], [1, 10, 2]) == "3.00x (2.00 to 4.00)"


def test_every_box_of_a_scene_has_an_area_inside_the_image():
    boxes = make_scenes(1, (64, 96), objects=500).targets[0]["boxes"]
    assert (boxes[:, 2:] > boxes[:, :2]).all() and boxes.min() >= 0 and (boxes[:, 2:] <= torch.tensor([96, 64])).all()


@pytest.mark.slow
def test_recipes_tabulates_each_variant_and_goes_on_after_a_failure(quick, capsys, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    recipes.main([*quick[1:], "--variants", "train.lr=x", "train.steps=1"])
    failed, trained = (line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:])
    assert "train.lr must be" in failed[1] and 0 <= float(trained[1]) <= float(trained[2]) <= 1
