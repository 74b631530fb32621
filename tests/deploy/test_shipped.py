"""ONNX for batches, pt2, and scoring an ONNX file."""

import json
import subprocess
import sys
import zipfile
from collections import Counter
from operator import itemgetter
from pathlib import Path

import filelock
import pytest
import torch

import detector
from detector import UserError
from detector.deploy import program
from detector.deploy.comparison import Mismatch, compare_program
from tests.test_docs import blocks

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("onnx_export")]
NAMES = ["boxes", "scores", "labels", "counts"]
# The inputs of each operator whose values decide the shape of its output.
SHAPE_INPUTS = {name: slice(0, None) for name in ("ConstantOfShape", "Range")}
SHAPE_INPUTS |= {name: slice(1, None) for name in ("Expand", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK")}
SHAPE_INPUTS |= {"Pad": slice(1, 2)}


def assert_equals_the_model(outputs, model, images):
    boxes, scores, labels, counts = outputs
    assert boxes.shape == (len(images), model.config.max_detections, 4) and counts.sum() >= len(images) - 1
    for i, (image, count) in enumerate(zip(images, counts.tolist(), strict=True)):
        found = {"boxes": boxes[i, :count], "scores": scores[i, :count], "labels": labels[i, :count]}
        with torch.no_grad():
            [expected] = model([image])
        torch.testing.assert_close(found, expected, rtol=0, atol=0.02)
        assert not (boxes[i, count:].any() or scores[i, count:].any() or labels[i, count:].any())


def batches(picture):
    blank = torch.full((3, 97, 131), 40, dtype=torch.uint8)
    yield torch.stack([picture(0, 97, 131), blank, picture(1, 97, 131)])
    yield picture(2, 333, 250)[None]
    yield torch.stack([picture(number, 100, 400) for number in range(2)])


@pytest.fixture
def batched(trained, tmp_path):
    return lambda **keys: detector.export(
        checkpoint=trained, format="onnx", batch=True, output=tmp_path / "batch", **keys
    )


def test_a_batched_file_gives_each_image_its_own_detections(batched, trained, picture):
    session = onnxruntime.InferenceSession(batched())
    assert [(x.name, x.shape) for x in session.get_inputs() + session.get_outputs()] == [
        ("images", ["batch", 3, "height", "width"]),
        *zip(NAMES, (["batch", 100, 4], ["batch", 100], ["batch", 100], ["batch"])),
    ]
    for images in batches(picture):
        outputs = map(torch.from_numpy, session.run(NAMES, {"images": images.numpy()}))
        assert_equals_the_model(outputs, detector.load(trained), images)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_a_batched_file_holds_nothing_that_tensorrt_handles_badly(batched, dtype):
    graph = onnx.shape_inference.infer_shapes(onnx.load(batched(dtype=dtype))).graph
    operators, constants = Counter(node.op_type for node in graph.node), {one.name: one for one in graph.initializer}
    assert (operators["NonZero"], operators["NonMaxSuppression"], operators["If"], operators["Loop"]) == (0, 2, 0, 0)
    types = {one.type.tensor_type.elem_type for one in graph.value_info} | {one.data_type for one in graph.initializer}
    assert onnx.TensorProto.FLOAT in types and onnx.TensorProto.DOUBLE not in types
    sizes = [
        onnx.numpy_helper.to_array(constants[node.input[1]]).item() for node in graph.node if node.op_type == "TopK"
    ]
    assert len(sizes) == 8 and max(sizes) <= 3840


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_deformable_convolutions_have_no_empty_input(batched, dtype):
    """TensorRT's parser reads the type of every input that is listed."""
    inputs = [node.input for node in onnx.load(batched(dtype=dtype)).graph.node if node.op_type == "DeformConv"]
    assert len(inputs) == 2 and all(len(names) == 5 and all(names) for names in inputs)


def test_shapes_are_computed_from_at_most_64_elements(batched):
    """That is TensorRT's limit for every tensor whose values decide a shape."""
    model = onnx.load(batched())
    producers = {name: node for node in model.graph.node for name in node.output}
    pending = [name for node in model.graph.node for name in node.input[SHAPE_INPUTS.get(node.op_type, slice(0))]]
    shape_tensors = set()
    while pending:
        name = pending.pop()
        if name and name not in shape_tensors:
            shape_tensors.add(name)
            if name in producers and producers[name].op_type not in ("Shape", "Size"):
                pending += producers[name].input

    computed = sorted(shape_tensors & producers.keys())
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, computed))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    values = session.run(computed, {"images": torch.zeros(2, 3, 97, 131, dtype=torch.uint8).numpy()})
    values += [onnx.numpy_helper.to_array(one) for one in model.graph.initializer if one.name in shape_tensors]
    assert len(values) == len(shape_tensors) > 50
    assert max(value.size for value in values) <= 64


def test_openvino_runs_a_batched_file(batched, trained, picture, openvino):
    compiled = openvino(batched())
    for images in batches(picture):
        outputs = compiled({"images": images.numpy()})
        assert_equals_the_model([torch.tensor(outputs[name]) for name in NAMES], detector.load(trained), images)


@pytest.mark.parametrize("keys", [{}, {"tile": 96}], ids=["whole", "tiles"])
@pytest.mark.parametrize("batch", [False, True])
def test_an_onnx_file_scores_what_its_checkpoint_does(trained, shapes, tmp_path, batch, keys):
    path = detector.export(checkpoint=trained, format="onnx", batch=batch, output=tmp_path)
    data = {"val": shapes / "train.json", "workers": 0}
    shipped, own = (
        detector.evaluate(checkpoint=one, data=data, model=keys, device="cpu", output=tmp_path)
        for one in (path, trained)
    )
    assert own["AP"] > 0.2 and abs(shipped["AP"] - own["AP"]) <= 0.002


def test_predict_takes_an_onnx_file_and_names_what_is_built_in(run, trained, exported, shapes, tmp_path):
    path, image = exported(trained, "onnx"), next(shapes.glob("val/*.jpg"))
    found, expected = (detector.predict(one, image, score_threshold=0.5, device="cpu")[0] for one in (path, trained))
    assert len(found["boxes"]) and torch.allclose(found["boxes"], expected["boxes"], atol=0.02)
    arguments = "predict", f"checkpoint={path}", f"source={image}", "output=found"
    run(*arguments, "labels=coco")
    assert json.loads((tmp_path / "found/labels/annotations.json").read_text())["annotations"]
    for key in ("model.score_threshold=0.01", "model.nms_iou=0.3", "model.min_size=64"):
        assert "Export it again" in run(*arguments, key, status=2)
    assert "runs in its own precision" in run(*arguments, "precision=fp16", status=2)

    foreign = onnx.load(path)
    foreign.ClearField("metadata_props")
    for content, message in [
        (foreign.SerializeToString(), "did not write it"),
        (path.read_bytes()[:999], "cannot open"),
    ]:
        path.write_bytes(content)
        assert message in run(*arguments, status=2)


@pytest.fixture(scope="module")
def pt2(trained, common_folder):
    with filelock.FileLock(common_folder / "pt2.lock"):
        path = common_folder / "pt2/model.pt2"
        return path if path.exists() else detector.export(checkpoint=trained, format="pt2", output=path.parent)


def test_a_pt2_file_takes_any_size_as_the_manual_loads_it(pt2, trained, picture, monkeypatch):
    monkeypatch.chdir(pt2.parent)
    exec(blocks("docs/export.md", "py")[0], names := {})
    module, model, sliver = names["module"], detector.load(trained), picture(0, 3, 500)
    module.score_threshold.fill_(0.05)
    assert names["classes"] == model.classes
    for images in batches(picture):
        assert_equals_the_model(itemgetter(*NAMES)(module(images)), model, images)
    assert module(sliver[None])["counts"] == len(model([sliver])[0]["boxes"])


def test_a_pt2_file_holds_its_header_and_nothing_of_the_machine(pt2):
    with zipfile.ZipFile(pt2) as archive:
        files = {Path(name).name: archive.read(name) for name in archive.namelist()}
    assert json.loads(files["detector.json"])["classes"] == ["circle", "square", "triangle"]
    for text in (str(Path(detector.__file__).parent), sys.prefix):
        assert not any(text.encode() in content for content in files.values())
    with pytest.raises(UserError, match=r"torch\.export\.load"):
        detector.load(pt2)


def test_a_wrong_or_broken_pt2_file_is_a_mismatch(trained, monkeypatch):
    model, wrapped = detector.load(trained), program._FromPixels(detector.load(trained, nms_iou=0.2))

    @torch.no_grad()
    def run(calls):
        return [(wrapped.score_threshold.fill_(0.05 if x is None else x), wrapped(images))[1] for images, x in calls]

    with torch.no_grad(), pytest.raises(Mismatch, match="detections agree"):
        compare_program(model, run)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 1, "", "KeyError: x"))
    with pytest.raises(Mismatch, match="KeyError"):
        program.run_in_a_fresh_process(Path("a.pt2"), [])
