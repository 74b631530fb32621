"""Each fault is built into a real export, which the comparison then has to refuse."""

from dataclasses import replace

import pytest
import torch

import detector
from detector import UserError
from detector.deploy import export as command
from detector.deploy.comparison import Mismatch, compare_graph
from detector.runtime.outputs import Outputs

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("onnx_export")]


@pytest.fixture
def refused(trained, exported, tmp_path):
    """Exports over an earlier file, which has to stay."""

    def run(message, format="onnx", dtype="fp32", source=trained):
        name = f"model.{format}"
        with Outputs(tmp_path / "out", f"export {format}", [name]) as outputs, outputs.writing(name) as earlier:
            earlier.write_text("an earlier export")
        with pytest.raises(UserError, match=message):
            exported(source, format, dtype)
        assert sorted(path.name for path in earlier.parent.iterdir()) == [".detector", name]
        assert earlier.read_text() == "an earlier export"

    return run


def attribute(kind, name, value):
    def change(graph):
        for node in graph.node:
            for old in node.attribute:
                if node.op_type == kind and old.name == name:
                    old.CopyFrom(onnx.helper.make_attribute(name, value))

    return change


def constant(name, function):
    def change(graph):
        [old] = [x for x in graph.initializer if x.name.endswith(name)]
        old.CopyFrom(onnx.numpy_helper.from_array(function(onnx.numpy_helper.to_array(old)), old.name))

    return change


def operand(kind, occurrence, place, value):
    def change(graph):
        graph.initializer.append(onnx.numpy_helper.from_array(torch.tensor(value).numpy(), "wrong"))
        [node for node in graph.node if node.op_type == kind][occurrence].input[place] = "wrong"

    return change


OFFSETS = "backbone.layer4.0.conv2.conv_offset_mask.weight"
FAULTS = {
    "resizing": (attribute("Resize", "mode", "nearest"), "fp32", "features_0 differs"),
    "offsets": (constant(OFFSETS, lambda x: x * 0.9), "fp32", r"features_\d differs"),
    "offsets in fp16": (constant(OFFSETS, lambda x: x * 0), "fp16", r"features_\d differs"),
    "NaN": (constant("roi_heads.stages.0.regressor.bias", lambda x: x * torch.nan), "fp32", "deltas_0 holds NaN"),
    "pooling": (
        attribute("RoiAlign", "coordinate_transformation_mode", "output_half_pixel"),
        "fp32",
        "logits_0 differs",
    ),
    "first NMS": (operand("NonMaxSuppression", 0, 3, 0.6), "fp32", "proposals agree"),
    "second NMS": (operand("NonMaxSuppression", 1, 3, 0.3), "fp16", "detections agree"),
    "decoding": (operand("Exp", 1, 0, [[[[0.0, 0.0]]]]), "fp16", "detections agree"),
    "threshold": (constant("score_threshold", lambda x: x * 0), "fp32", "detections agree"),
}


@pytest.mark.parametrize("fault, dtype, message", FAULTS.values(), ids=FAULTS)
def test_a_wrong_graph_is_not_put_in_place(refused, monkeypatch, fault, dtype, message):
    from detector.deploy import tracing

    def faulty(*arguments, to_onnx=tracing.to_onnx):
        result = to_onnx(*arguments)
        fault(result.graph)
        return result

    monkeypatch.setattr(tracing, "to_onnx", faulty)
    refused(f"(?s){message}.*was not written", dtype=dtype)


def test_wrong_outputs_are_refused(trained, exported):
    from detector.deploy.session import Session

    model, session = detector.load(trained), Session(exported(trained, "onnx"))
    for names, change, message in [
        ("boxes", lambda x: x + 0.6, "detections agree"),
        ("boxes", lambda x: x * torch.nan, "NaN"),
        ("scores", lambda x: x * 0.99, "detections agree"),
        ("labels", lambda x: x - 1, "detections agree"),
        ("boxes scores labels", lambda x: x[:0], "only 0 of"),
        ("boxes scores labels", lambda x: torch.cat([x, x]), "detections agree"),
        ("rpn_4", lambda x: x[:, 1:], "rpn_4 has the shape"),
    ]:

        def run(*inputs, names=names, change=change):
            return {name: change(x) if name in names.split() else x for name, x in session.run(*inputs).items()}

        with pytest.raises(Mismatch, match=message):
            compare_graph(model, run, torch.float32)


def test_activations_that_overflow_fp16(altered, refused):
    # GroupNorm undoes the factor, and each weight still fits. Only the convolution's sums do not.
    source = altered({"backbone.conv1.weight": lambda weight: weight * (6e4 / weight.abs().max())})
    refused(r"(?s)overflows in fp16.*dtype=fp32", dtype="fp16", source=source)


def test_scores_that_all_tie_are_no_mismatch(altered, exported, caplog, monkeypatch):
    monkeypatch.setattr(command.log, "propagate", True)
    names = [
        f"{layer}.{kind}" for layer in ("rpn.predictor", "roi_heads.stages.0.classifier") for kind in ("weight", "bias")
    ]
    exported(altered(dict.fromkeys(names, torch.zeros_like)), "onnx")
    assert "200 of 200 detections agree" in caplog.text


def test_wrong_weights_are_not_put_in_place(refused, monkeypatch):
    def faulty(*arguments, stored_weights=command.stored_weights):
        weights = stored_weights(*arguments)
        return weights | {"roi_heads.stages.0.fc2.weight": weights["roi_heads.stages.0.fc2.weight"].T}

    monkeypatch.setattr(command, "stored_weights", faulty)
    refused("logits_0 differs", "safetensors")


def test_wrong_classes_are_not_put_in_place(refused, monkeypatch):
    monkeypatch.setattr(command, "replace", lambda old, **fields: replace(old, classes=old.classes[::-1], **fields))
    refused("classes differ", "safetensors")


def test_a_runtime_without_deform_conv(refused, monkeypatch):
    def old_runtime(*_):
        raise onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented("no implementation for DeformConv(19)")

    monkeypatch.setattr(onnxruntime, "InferenceSession", old_runtime)
    refused(r"(?s)DeformConv.*pip install --upgrade onnxruntime")
