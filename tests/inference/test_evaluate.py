import json
import re
import subprocess
import sys

import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detector
from detector.inference.evaluate import REPORT_NAMES


def read(path):
    return json.loads(path.read_text())


@pytest.fixture
def evaluate(run, trained, shapes, tmp_path):
    def evaluate(name, *arguments, status=0):
        given = f"checkpoint={trained}", f"data.val={shapes / 'val.json'}", "data.workers=0", "device=cpu"
        return run("eval", *given, f"output={name}", *arguments, status=status)

    return evaluate


def test_the_written_detections_give_pycocotools_the_same_score(evaluate, run, shapes, tmp_path):
    printed, metrics = evaluate("out"), read(tmp_path / "out/metrics.json")
    assert metrics["AP50"] > 0.6 and all(name in printed for name in metrics["per_class"])
    truth = COCO(shapes / "val.json")
    theirs = COCOeval(truth, truth.loadRes(str(tmp_path / "out/detections.json")), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    assert [metrics[name] for name in ("AP", "AP50", "AP75")] == theirs.stats[:3].tolist()

    run("eval", "detections=out/detections.json", f"data.val={shapes / 'val.json'}", "output=again")
    assert read(tmp_path / "again/metrics.json") == metrics


def test_the_score_does_not_depend_on_the_batch_size(evaluate, tmp_path):
    for size in (1, 3, 7):
        evaluate(size, f"data.val_batch_size={size}")
    assert read(tmp_path / "1/metrics.json")["AP"] > 0.3
    for size in (3, 7):
        for name in ("AP", "AP50", "AP75", "per_class"):
            assert read(tmp_path / f"{size}/metrics.json")[name] == read(tmp_path / "1/metrics.json")[name]


def test_model_keys_go_over_the_checkpoints(evaluate, tmp_path):
    assert "cuts the curves" not in evaluate("one", "model.max_detections=1")
    assert len(read(tmp_path / "one/detections.json")) == 7
    evaluate("none", "model.score_threshold=1")
    assert read(tmp_path / "none/detections.json") == [] and read(tmp_path / "none/metrics.json")["AP"] == 0
    assert "fpn.lateral" in evaluate("other", "model.fpn_channels=8", status=2)


def test_a_list_of_images_without_annotations(evaluate, shapes, tmp_path):
    listed = {key: value for key, value in read(shapes / "val.json").items() if key != "annotations"}
    listed["categories"] = [category | {"id": 70 + category["id"]} for category in listed["categories"]]
    (tmp_path / "test-dev.json").write_text(json.dumps(listed))
    assert "nothing is scored" in evaluate("out", "data.val=test-dev.json", f"data.images={shapes}")
    found = read(tmp_path / "out/detections.json")
    assert {row["category_id"] for row in found} == {category["id"] for category in listed["categories"]}
    assert {row["image_id"] for row in found} == {image["id"] for image in listed["images"]}
    assert not (tmp_path / "out/metrics.json").exists()


def test_a_runs_metrics_are_not_overwritten(evaluate, tmp_path):
    (tmp_path / "last.pt").touch()
    assert "run's folder" in evaluate(tmp_path, status=2)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("name", [*REPORT_NAMES, "detections.json"])
def test_a_users_file_is_refused_before_the_checkpoint_is_opened(evaluate, name, tmp_path):
    (tmp_path / name).write_text("mine")
    assert name in evaluate(".", "checkpoint=absent.pt", status=2)
    assert files_in(tmp_path) == {name: b"mine"} and len(list(tmp_path.iterdir())) == 1


def test_the_results_file_that_is_scored_is_never_replaced(evaluate, run, shapes, tmp_path):
    evaluate("out")
    rows, val = (tmp_path / "out/detections.json").read_bytes(), f"data.val={shapes / 'val.json'}"
    run("eval", "detections=out/detections.json", val, "output=out")
    assert (tmp_path / "out/detections.json").read_bytes() == rows

    (tmp_path / "detections.json").write_bytes(rows)
    for _ in range(2):
        run("eval", "detections=detections.json", val, "output=.")
    assert "detections.json" in evaluate(".", status=2) and (tmp_path / "detections.json").read_bytes() == rows

    (tmp_path / "errors.json").write_bytes(rows)
    assert "errors.json" in run("eval", "detections=errors.json", val, "output=.", status=2)
    assert (tmp_path / "errors.json").read_bytes() == rows


def test_a_rerun_replaces_the_earlier_result_as_a_whole(evaluate, run, shapes, tmp_path):
    evaluate("out")
    (tmp_path / "out/notes.txt").write_text("mine")
    before = files_in(tmp_path / "out")
    evaluate("out", "data.val=absent.json", status=2)
    assert files_in(tmp_path / "out") == before

    (tmp_path / "none.json").write_text("[]")
    run("eval", "detections=none.json", f"data.val={shapes / 'val.json'}", "output=out")
    assert files_in(tmp_path / "out").keys() == {*REPORT_NAMES, "notes.txt"}
    (tmp_path / "unlabelled.json").write_text(json.dumps(read(shapes / "val.json") | {"annotations": []}))
    evaluate("out", "data.val=unlabelled.json", f"data.images={shapes}")
    assert files_in(tmp_path / "out").keys() == {"detections.json", "notes.txt"}


@pytest.mark.slow
def test_two_ranks_write_one_result_and_both_stop_at_a_users_file(evaluate, trained, shapes, tmp_path):
    def launch(*keys):
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
            "-m",
            "detector",
        ]
        keys = "eval", *keys, f"data.val={shapes / 'val.json'}", "data.workers=0", "device=cpu", "output=two"
        return subprocess.run([*command, *keys], capture_output=True, text=True, timeout=600)

    evaluate("one")
    assert (done := launch(f"checkpoint={trained}")).returncode == 0, done.stderr
    assert files_in(tmp_path / "two").keys() == files_in(tmp_path / "one").keys()
    assert read(tmp_path / "two/metrics.json") == read(tmp_path / "one/metrics.json")
    (tmp_path / "two/metrics.json").write_text("mine")
    refused = launch("detections=one/detections.json")
    assert refused.returncode != 0 and "metrics.json was changed" in refused.stderr
    assert (tmp_path / "two/metrics.json").read_text() == "mine"


def advised_key(printed):
    return re.search(r"Best F1.* with (model.score_threshold=\S+)", printed)[1]


def test_the_advised_threshold_gives_the_best_f1(evaluate, tmp_path):
    printed = evaluate("all")
    assert "Warning" not in printed and "checkpoint's own" not in printed
    evaluate("best", advised_key(printed))
    metrics = read(tmp_path / "all/metrics.json")
    best = [row for row in read(tmp_path / "all/detections.json") if row["score"] >= metrics["best_f1_threshold"]]
    assert read(tmp_path / "best/detections.json") == best != read(tmp_path / "all/detections.json")


def test_the_checkpoints_own_threshold_is_given_with_its_f1(evaluate, trained, tmp_path):
    evaluate("first")
    model, metrics = detector.load(trained), read(tmp_path / "first/metrics.json")
    model.best_threshold = metrics["best_f1_threshold"]
    printed = evaluate("second", f"checkpoint={detector.save(model, tmp_path / 'scored.pt')}")
    assert f"own best threshold, {model.best_threshold:.4f}, which gives F1 {metrics['best_f1']:.3f}" in printed


def test_a_threshold_that_cuts_the_curves_short_is_named_with_its_cure(evaluate, trained, tmp_path):
    printed = evaluate("given", "model.score_threshold=0.95")
    assert "threshold that you set, 0.95, cuts" in printed and "leave that key out" in printed
    strict = f"checkpoint={detector.save(detector.load(trained, score_threshold=0.95), tmp_path / 'strict.pt')}"
    printed = evaluate("stored", strict)
    assert "of this checkpoint, 0.95, cuts" in printed and "set model.score_threshold=0.05." in printed
    assert "0.95, cuts" in (tmp_path / "stored/report.html").read_text()
    assert ", cuts" not in evaluate("cured", strict, "model.score_threshold=0.05")
    assert read(tmp_path / "cured/metrics.json")["AP"] > read(tmp_path / "stored/metrics.json")["AP"] + 0.05


def test_the_usual_threshold_is_named_only_for_a_model_whose_scores_lie_under_it(evaluate, trained, tmp_path):
    model = detector.load(trained)
    with torch.no_grad():
        next(value for name, value in model.named_parameters() if name.endswith("classifier.bias"))[0] += 12
    timid = f"checkpoint={detector.save(model, tmp_path / 'timid.pt')}"
    assert "set model.score_threshold=0.001." in evaluate("usual", timid)
    assert "cuts" not in evaluate("lower", timid, "model.score_threshold=0.001")
    assert read(tmp_path / "lower/metrics.json")["AP"] > read(tmp_path / "usual/metrics.json")["AP"]


@pytest.mark.slow
def test_an_onnx_file_with_a_high_threshold_is_to_be_exported_again(evaluate, run, trained, tmp_path):
    pytest.importorskip("onnxruntime")
    run("export", f"checkpoint={trained}", "format=onnx", "model.score_threshold=0.95", "output=shipped")
    checkpoint = f"checkpoint={next((tmp_path / 'shipped').glob('*.onnx'))}"
    printed = evaluate("out", checkpoint)
    assert ".onnx, 0.95, cuts" in printed and "export it again with model.score_threshold=0.05" in printed
    evaluate("best", checkpoint, advised_key(printed))


def test_a_torchvision_state_dict_takes_the_datas_classes(evaluate, tmp_path):
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    theirs = FasterRCNN(resnet_fpn_backbone(backbone_name="resnet18", weights=None), num_classes=4)
    torch.save(theirs.state_dict(), tmp_path / "theirs.pth")
    assert detector.load(tmp_path / "theirs.pth").classes == ["1", "2", "3"]
    printed = evaluate("out", "checkpoint=theirs.pth", "model.min_size=64", "model.test_proposals=10")
    assert "classes in order" in printed
    assert list(read(tmp_path / "out/metrics.json")["per_class"]) == ["circle", "square", "triangle"]
