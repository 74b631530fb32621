"""int8 exports."""

import json
import logging
import re
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

import detector
from detector.deploy import int8
from detector.runtime.log import log
from tests.deploy.test_masks import model as mask_model  # noqa: F401

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.usefixtures("onnx_export")


def table(printed):
    return {
        name: list(map(float, cells.split())) for name, cells in re.findall(r"^(fp32|int8) ([ \d.]+)$", printed, re.M)
    }


def fused_operators(path, tmp_path):
    """What ONNX Runtime really runs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)


def fp32_layers(graph):
    """The names of the weights that a layer reads as they are."""
    stored, layers = {one.name for one in graph.initializer}, ("Conv", "Gemm", "DeformConv", "ConvTranspose")
    return {node.input[1] for node in graph.node if node.op_type in layers and node.input[1] in stored}


@pytest.mark.slow
@pytest.mark.parametrize("keys", [["batch=false"], ["batch=true", "model.tile=96"]], ids=["one", "batch in tiles"])
def test_the_printed_ap_is_the_files_own(run, trained, shapes, tmp_path, openvino, picture, keys):
    data, path = [f"data.val={shapes / 'train.json'}"], tmp_path / "out/model.onnx"
    rows = table(run("export", f"checkpoint={trained}", "format=onnx", "dtype=int8", "output=out", *data, *keys))
    for name, checkpoint in (("fp32", trained), ("int8", path)):
        run("eval", f"checkpoint={checkpoint}", "device=cpu", f"output={name}", "data.workers=0", *data, *keys[1:])
        assert rows[name][0] == pytest.approx(
            json.loads((tmp_path / name / "metrics.json").read_text())["AP"], abs=0.002
        )
    assert rows["int8"][0] > rows["fp32"][0] - 0.03 > 0.2 and rows["int8"][2] < rows["fp32"][2]

    stored = onnx.load(path)
    onnx.checker.check_model(stored, full_check=True)
    assert [(one.domain, one.version) for one in stored.opset_import] == [("", 19)] and stored.ir_version == 9
    assert (tmp_path / "out/run_model.py").is_file() and str(tmp_path.parent).encode() not in path.read_bytes()
    dcn = [f"backbone.layer{stage}.0.conv2{part}" for stage in (3, 4) for part in ("", ".conv_offset_mask")]
    heads = ["rpn.predictor", "roi_heads.stages.0.classifier", "roi_heads.stages.0.regressor"]
    assert fp32_layers(stored.graph) == {f"model.{layer}.weight" for layer in dcn + heads}
    weights = [
        onnx.numpy_helper.to_array(one) for one in stored.graph.initializer if one.data_type == onnx.TensorProto.INT8
    ]
    assert 63 <= max(np.abs(one.astype(int)).max() for one in weights) <= 64  # 2 * 255 * 64 fits in 16 bits
    operators = fused_operators(path, tmp_path)
    assert (operators["QLinearConv"], operators["QGemm"], operators["Conv"]) == (23, 2, 7)

    is_batched = keys[0] == "batch=true"
    inputs = {"images": picture(1)[None].numpy()} if is_batched else {"image": picture(1).numpy()}
    ours = onnxruntime.InferenceSession(path).run(["boxes"], inputs)[0].reshape(-1, 4)
    theirs = openvino(path)(inputs)["boxes"].reshape(-1, 4)
    assert box_iou(torch.tensor(ours[:1]), torch.tensor(theirs[:3])).max() > 0.9


@pytest.mark.slow
def test_a_resnet_runs_in_int8_from_its_stem_to_its_pyramid(untrained, shapes, tmp_path, picture):
    model = untrained(norm="frozen_bn", dcn_stages=())
    model.classes, handlers = ["circle", "square"], logging.root.handlers[:]
    path = detector.export(
        checkpoint=model, format="onnx", dtype="int8", data={"val": shapes / "val.json"}, output=tmp_path
    )
    operators = fused_operators(path, tmp_path)
    assert (operators["QLinearConv"], operators["QLinearAdd"], operators["Relu"]) == (25, 7, 0)
    assert operators["QuantizeLinear"] == 3  # of the image, the coarsest level and the pooled boxes
    assert logging.root.handlers == handlers


@pytest.mark.slow
def test_masks(mask_model, run, with_masks, shapes, tmp_path, picture):  # noqa: F811
    mask_model.classes = ["circle", "square"]
    data = [with_masks[1].replace("train=", "val="), f"data.val_images={shapes}"]
    checkpoint = detector.save(mask_model, tmp_path / "masks.pt")
    printed = run("export", f"checkpoint={checkpoint}", "format=onnx", "dtype=int8", "output=out", *data)
    assert "mask_AP" in printed and len(table(printed)["int8"]) == 4
    path = tmp_path / "out/model.onnx"
    assert len([name for name in fp32_layers(onnx.load(path).graph) if "heads.masks" in name]) == 2
    [found], [expected] = (detector.predict(one, picture(0)) for one in (path, mask_model))
    ious, partners = box_iou(found["boxes"], expected["boxes"]).max(1)
    same = (ious > 0.9) & (found["labels"] == expected["labels"][partners])
    own, wanted = found["masks"][same].dense(), expected["masks"][partners[same]].dense()
    assert (own & wanted).sum() > 0.7 * (own | wanted).sum() > 0


@pytest.mark.slow
def test_a_runs_own_split_serves_and_one_without_boxes_is_not_scored(run, trained, shapes, tmp_path):
    content = json.loads((shapes / "val.json").read_bytes()) | {"annotations": []}
    (tmp_path / "unlabelled.json").write_text(json.dumps(content))
    (folder := tmp_path / "run").mkdir()
    shutil.copy(trained, folder)
    data = {"val": str(tmp_path / "unlabelled.json"), "val_images": str(shapes)}
    (folder / "config.yaml").write_text(json.dumps({"format_version": 2, "data": data}))
    printed = run("export", "checkpoint=run", "format=onnx", "dtype=int8", "output=out")
    assert "has no boxes, so what int8 loses" in printed and len(table(printed)["int8"]) == 2


@pytest.mark.parametrize(
    "aps, warned",
    [((0.495, 0.41), []), ((0.48, 0.4), ["0.020 AP"]), ((0.5, 0.3), ["0.100 mask_AP"]), ((np.nan, 0.4), ["nan AP"])],
)
def test_a_loss_of_more_than_a_point_is_warned_of(aps, warned, capsys, monkeypatch):
    class Split(SimpleNamespace):
        def __len__(self):
            return 9

    monkeypatch.setattr(log, "propagate", False)
    fp32, quantized = (int8.Trial(1, 1, dict(zip(("AP", "mask_AP"), values))) for values in ((0.5, 0.4), aps))
    int8.report(fp32, quantized, Split(source="val.json"))
    assert re.findall(r"int8 loses (\S+ \w+)", capsys.readouterr().err) == warned
