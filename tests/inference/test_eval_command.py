import json

import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detector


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
    evaluate("one", "model.max_detections=1")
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


def test_a_torchvision_state_dict_takes_the_datas_classes(evaluate, tmp_path):
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    theirs = FasterRCNN(resnet_fpn_backbone(backbone_name="resnet18", weights=None), num_classes=4)
    torch.save(theirs.state_dict(), tmp_path / "theirs.pth")
    assert detector.load(tmp_path / "theirs.pth").classes == ["1", "2", "3"]
    printed = evaluate("out", "checkpoint=theirs.pth", "model.min_size=64", "model.test_proposals=10")
    assert "classes in order" in printed
    assert list(read(tmp_path / "out/metrics.json")["per_class"]) == ["circle", "square", "triangle"]
