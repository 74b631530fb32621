"""`detector eval checkpoint=[first,second]`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import detector
from detector import UserError
from detector.config.data import DataConfig
from detector.datasets.splits import load_splits


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture
def data(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"val": shapes / "val.json", "workers": 0}


@pytest.fixture
def worse(trained, tmp_path):
    model = detector.load(trained)
    with torch.no_grad():
        model.roi_heads.stages[0].regressor.bias += 1.5
    return detector.save(model, tmp_path / "<worse>.pt")


def test_each_model_gets_its_report_and_its_verdict(run, trained, worse, data):
    keys = f"data.val={data['val']}", "data.workers=0", "output=out"
    run("eval", f"checkpoint={worse}", *keys)
    alone = read("out/metrics.json")
    assert "&lt;worse&gt;.pt" in Path("out/report.html").read_text()
    printed = run("eval", f"checkpoint=[{trained},{trained},{worse}]", *keys)
    assert "model 2 and model 1 may be only noise" in printed and "model 3 is worse than model 1, by more" in printed
    comparison = read("out/comparison.json")
    same, lower = comparison["tables"]["AP"]["all"]["differences"]
    assert same["interval"] == [0, 0] and lower["interval"][1] < 0
    assert lower["gain"] == pytest.approx(alone["AP"] - read("out/1/metrics.json")["AP"])
    assert comparison["models"][2]["metrics"] == read("out/3/metrics.json") == alone
    assert "v1/best.pt" in Path("out/1/report.html").read_text() and not Path("out/metrics.json").exists()
    Path("out/2/metrics.json").write_text("mine")
    assert "was changed" in run("eval", f"checkpoint=[{trained},{worse}]", *keys, status=2)


def test_a_new_class_is_told_apart_from_a_gain_in_the_old_ones(trained, data, caplog):
    first = detector.load(trained)
    first.classes = ["circle", "square", "star"]
    comparison = detector.evaluate(checkpoint=[first, trained], data=data, output="out")
    table = comparison["tables"]["AP"]
    assert comparison == read("out/comparison.json") and comparison["models"][0]["lacks"] == ["triangle"]
    assert table["all"]["differences"][0]["gain"] > 0.1 and table["shared"]["differences"][0]["interval"] == [0, 0]
    assert "Over the classes that every model has" in caplog.text and "is not known" in caplog.text
    first.classes = ["a", "b", "c"]
    with pytest.raises(UserError, match=r"among the model's \(a, b, c\)"):
        detector.evaluate(checkpoint=[first, trained], data=data)


def test_only_what_neither_run_trained_on_is_scored(run, quick, shapes, data):
    whole = data["val"]
    run(*quick, "train.steps=1", f"data.train={whole}", "output=first")
    run(*quick, "train.steps=1", "output=second")
    held = set(load_splits(DataConfig(train=str(whole)), 0).val.image_ids.tolist())
    keys = "data.workers=0", "model.score_threshold=0", "output=out"
    printed = run("eval", "checkpoint=[first,second]", *keys)
    assert f"Left out {7 - len(held)} of the 7 images, since first trained on them" in printed
    assert all({row["image_id"] for row in read(f"out/{number}/detections.json")} == held for number in (1, 2))
    assert "none of the models" in run(
        "eval", "checkpoint=[first,second]", f"data.val={shapes}/train.json", *keys, status=2
    )


def test_masks_are_compared_if_every_model_has_them(trained, shapes, with_masks, data):
    masked = detector.load(trained.parents[1] / "v3/best.pt", score_threshold=0)
    masked.classes = ["circle", "square", "triangle"][: len(masked.classes)]
    data |= {"val": with_masks[1].partition("=")[2], "images": shapes}
    comparison = detector.evaluate(checkpoint=[masked, masked], data=data, model={"max_detections": 5})
    expected = comparison["models"][0]["metrics"]["mask_AP"]
    assert comparison["tables"]["mask_AP"]["all"]["values"] == pytest.approx([expected] * 2, abs=1e-12)
    assert list(detector.evaluate(checkpoint=[masked, trained], data=data, model={"max_detections": 5})["tables"]) == [
        "AP"
    ]


def test_an_onnx_file_is_compared_with_a_checkpoint(trained, data):
    pytest.importorskip("onnxruntime")
    paths = [trained.parents[1] / "onnx/0.2.onnx", trained]
    values = detector.evaluate(checkpoint=paths, data=data)["tables"]["AP"]["all"]["values"]
    assert values == pytest.approx([detector.evaluate(checkpoint=path, data=data)["AP"] for path in paths])


@pytest.mark.parametrize(
    "listed, message", [([], "Set one of"), ([3, 4], "paths or models"), (["a", "b"], "not a file")]
)
def test_a_wrong_list_is_refused_and_leaves_nothing(data, tmp_path, listed, message):
    with pytest.raises(UserError, match=message):
        detector.evaluate(checkpoint=listed, data=data)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_two_ranks_give_the_comparison_of_one(run, trained, worse, data):
    keys = "eval", f"checkpoint=[{trained},{worse}]", f"data.val={data['val']}", "data.workers=0", "device=cpu"
    run(*keys, "output=one")
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 -m detector"
    subprocess.run([sys.executable, *torchrun.split(), *keys, "output=two"], check=True, timeout=600)
    assert read("two/comparison.json") == read("one/comparison.json")
