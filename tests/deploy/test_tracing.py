"""ONNX files, run as a user would: through ONNX Runtime alone, against `detector.load`."""

import copy
import json
import re
import sys
from collections import Counter
from fractions import Fraction
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch.nn import functional

import detector
from detector import UserError
from detector.batch import round_up
from detector.config.inference import ExportConfig
from detector.deploy.comparison import exact_resized_size
from detector.deploy.export import export
from detector.model.backbones.resnet import LAYOUTS
from detector.model.heads import pooler
from detector.portable.migration import FORMAT_VERSION
from detector.portable.pixels import resized_size
from detector.runtime.log import log

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("onnx_export")]

SIZES = [(128, 128), (97, 131), (480, 640), (333, 250), (100, 260), (301, 110), (64, 75), (1080, 1920)]


def open_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def as_session(compiled):
    """A model of OpenVINO, called as ONNX Runtime's session is."""
    return SimpleNamespace(run=lambda names, inputs: itemgetter(*names)(compiled(inputs)))


def detect(session, image):
    names = ["boxes", "scores", "labels"]
    return dict(zip(names, map(torch.from_numpy, session.run(names, {"image": image.numpy()}))))


@torch.no_grad()
def agreement(session, model, images, score_tolerance=1e-3):
    """The share of detections that have a partner of their class within 0.5 px. NaN is nobody's partner."""
    agreed = total = 0
    for image in images:
        found, [wanted] = detect(session, image), model([image])
        close = ((found["boxes"][:, None] - wanted["boxes"]).abs() <= 0.5).all(2)
        close &= (found["scores"][:, None] - wanted["scores"]).abs() <= score_tolerance
        close &= found["labels"][:, None] == wanted["labels"]
        agreed += min(int(close.any(0).sum()), int(close.any(1).sum()))
        total += max(close.shape)
    assert total >= len(images)
    return agreed / total


@pytest.fixture(scope="module")
def files(model, trace_once, tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("detector.deploy.tracing.trace", trace_once)
        return {x: export(ExportConfig(None, "onnx", x, str(folder / x)), model, "fp32") for x in ("fp32", "fp16")}


@pytest.fixture(scope="module")
def sessions(files):
    return {dtype: open_session(path) for dtype, path in files.items()}


@pytest.fixture(scope="module")
def model(trained):
    return detector.load(trained)


both_dtypes = pytest.mark.parametrize("dtype", ["fp32", "fp16"])


@pytest.mark.parametrize("height, width", SIZES)
def test_fp32_agrees_at_any_size(sessions, model, picture, height, width):
    assert agreement(sessions["fp32"], model, [picture(number, height, width) for number in range(3)]) >= 0.95


def test_fp16_agrees(sessions, model, picture):
    images = [picture(number, *size) for number, size in enumerate(SIZES[:-1])]
    assert agreement(sessions["fp16"], model, images, score_tolerance=1e-2) >= 0.95


def test_the_trained_offsets_decide_the_detections(sessions, trained, picture):
    """Or else the tests above would pass with a plain convolution in the file."""
    rigid = detector.load(trained)
    for name, tensor in rigid.state_dict().items():
        if "conv_offset_mask" in name:
            tensor[:18] = 0
    assert agreement(sessions["fp32"], rigid, [picture(number) for number in range(3)]) < 0.5


@both_dtypes
def test_an_image_with_no_detections(sessions, model, dtype):
    image = torch.full((3, 90, 140), 40, dtype=torch.uint8)
    torch.testing.assert_close(detect(sessions[dtype], image), model([image])[0])
    assert detect(sessions[dtype], image)["boxes"].shape == (0, 4)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_an_image_with_no_proposals(altered, exported, picture, dtype):
    off_the_image = altered({"rpn.predictor.bias": lambda bias: bias + torch.tensor([0, 1000, 0, 0, 0]).repeat(3)})
    found = detect(open_session(exported(off_the_image, "onnx", dtype)), picture(0))
    assert [tuple(x.shape) for x in found.values()] == [(0, 4), (0,), (0,)]


def test_slivers_and_single_pixels(trained, exported, picture):
    session, model = (
        open_session(exported(trained, "onnx", score_threshold=0)),
        detector.load(trained, score_threshold=0),
    )
    for size in [(2, 3), (1, 500), (700, 2), (20, 400), (400, 100)]:
        assert agreement(session, model, [picture(0, *size)]) >= 0.95
    boxes = detect(session, picture(0, 1, 1))["boxes"]  # flat, so its scores tie and any of them will do
    assert len(boxes) and ((boxes >= 0) & (boxes <= 1)).all()


def test_a_size_that_fp64_rounds_down_equals_the_model_on_the_exactly_resized_image(sessions, model, picture):
    assert resized_size(98, 147, 128, model.config.max_size) == (127, 191)

    def on_exact_size(images):
        [found] = model([functional.interpolate(images[0][None] / 255, (128, 192), mode="bilinear")[0]])
        return [found | {"boxes": found["boxes"] * 98 / 128}]

    assert agreement(sessions["fp32"], on_exact_size, [picture(number, 98, 147) for number in range(3)]) >= 0.95


@pytest.mark.parametrize("limits", [(800, 1333), (128, 213), (600, 500)])
def test_the_resizing_is_exact_and_at_most_a_pixel_larger_than_the_models(limits):
    from onnxscript import ir

    from detector.deploy.operators import resizing

    session = open_session(ir.to_proto(ir.Model(resizing(*limits, 3, batch=False), ir_version=9)).SerializeToString())
    drawn = torch.randint(1, 400, (12, 2), generator=torch.Generator().manual_seed(0)).tolist()
    # Where the exact size is whole, and fp64 may fall just short of it.
    whole = [(a * n, b * n) for a, b in [(1, 1), (2, 3), (4, 5), (3, 1)] for n in range(1, 110)]
    rounded_down = [size for size in whole if resized_size(*size, *limits) != exact_resized_size(*size, *limits)]
    assert 0 < len(rounded_down) < len(whole) / 4
    for size in [(1, 1), (1, 5000), (3000, 2), *drawn, *rounded_down, *whole[::17]]:
        inputs = {
            "image": torch.ones(3, *size, dtype=torch.uint8).numpy(),
            "resized_size": torch.zeros(2).long().numpy(),
        }
        blocks, sizes, original_sizes = session.run(None, inputs)
        scale = min(Fraction(limits[0], min(size)), Fraction(limits[1], max(size)))
        height, width = (max(1, int(side * scale)) for side in size)
        assert (height, width) == exact_resized_size(*size, *limits)
        assert {ours - models for ours, models in zip((height, width), resized_size(*size, *limits))} <= {0, 1}
        assert (sizes.tolist(), original_sizes.tolist()) == ([[width, height]], [[size[1], size[0]]])
        assert blocks.shape == (1, 3, round_up(height) // 32, 32, round_up(width) // 32, 32)


@both_dtypes
def test_the_interface(sessions, picture, dtype):
    session = sessions[dtype]
    assert [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()] == [
        ("image", "tensor(uint8)", [3, "height", "width"]),
        ("boxes", "tensor(float)", ["detections", 4]),
        ("scores", "tensor(float)", ["detections"]),
        ("labels", "tensor(int64)", ["detections"]),
    ]
    scores = detect(session, picture(0))["scores"].tolist()
    assert len(scores) > 1 and scores == sorted(scores, reverse=True)


@both_dtypes
def test_standard_operators_only(files, dtype):
    stored = onnx.load(files[dtype])
    onnx.checker.check_model(stored, full_check=True)
    assert [(x.domain, x.version) for x in stored.opset_import] == [("", 19)]
    assert stored.ir_version == 9 and not stored.functions
    assert all(node.domain == "" and onnx.defs.has(node.op_type) for node in stored.graph.node)
    assert sum(node.op_type == "DeformConv" for node in stored.graph.node) == 2
    assert sorted(path.name for path in files[dtype].parent.iterdir()) == [".detector", "model.onnx", "run_model.py"]


def test_fp16_is_for_the_layers_and_never_for_geometry(files):
    graph = onnx.shape_inference.infer_shapes(onnx.load(files["fp16"]), strict_mode=True).graph
    types = {x.name: x.type.tensor_type.elem_type for x in [*graph.input, *graph.value_info, *graph.output]}
    types |= {x.name: x.data_type for x in graph.initializer}
    half = {name for name, kind in types.items() if kind == onnx.TensorProto.FLOAT16}
    in_half = {node.op_type for node in graph.node if half & set(node.input)}
    in_full = {node.op_type for node in graph.node if not half & set(node.input)}
    assert {"Conv", "DeformConv", "Gemm"} <= in_half - in_full
    assert {"RoiAlign", "NonMaxSuppression", "TopK", "Exp", "Softmax", "GlobalAveragePool"} <= in_full - in_half
    assert {"Div", "Sub", "GatherElements", "Pad", "Where"} <= in_full - in_half
    assert files["fp16"].stat().st_size < 0.6 * files["fp32"].stat().st_size


@both_dtypes
def test_the_file_says_nothing_of_the_machine(files, dtype):
    content = files[dtype].read_bytes()
    for text in (str(Path(detector.__file__).parent), sys.prefix, "pkg.torch", "pkg.onnxscript", '.py"'):
        assert text.encode() not in content


def test_the_metadata_holds_names_in_any_script(altered, exported):
    classes, ids = ["猫 🐈", 'قطة, "big"\n', "${oc.env:HOME}\udcff"], [17, "n02", 0]
    path = exported(altered(classes=classes, category_ids=ids), "onnx", score_threshold=0.25)
    stored = {key: json.loads(text) for key, text in open_session(path).get_modelmeta().custom_metadata_map.items()}
    assert stored.pop("model").items() >= {"score_threshold": 0.25, "backbone": "resnet10"}.items()
    assert (stored.pop("best_threshold"), stored.pop("training_scale")) == (None, None)
    assert stored == {"format_version": FORMAT_VERSION, "classes": classes, "category_ids": ids, "precision": "fp16"}


def test_the_threshold_goes_into_the_graph(trained, model, exported, picture):
    session, images = open_session(exported(trained, "onnx", score_threshold=0)), [picture(0, 150, 200)]
    assert agreement(session, detector.load(trained, score_threshold=0), images) >= 0.95
    assert agreement(session, model, images) < 0.95


@both_dtypes
def test_openvino_runs_the_file(files, model, picture, dtype, openvino):
    session = as_session(openvino(files[dtype]))
    images = [picture(number, *size) for number, size in enumerate([*SIZES[:-1], (20, 400)])]
    assert agreement(session, model, images, score_tolerance=1e-2) >= 0.95


def test_a_part_that_cannot_be_traced_is_reported(untrained, plain_backbone, export_model, tmp_path):
    class Branching(plain_backbone):
        def forward(self, images):
            return super().forward(images if images.mean() > 0 else -images)

    with pytest.raises(UserError, match=r"(?s)cannot be traced.*data-dependent.*format=safetensors"):
        export_model(untrained(lambda _: {"backbone": Branching()}, backbone="custom"), "onnx")
    assert not list(tmp_path.iterdir())


def shrink_the_stem(model):
    """The same function, from numbers that fp16 cannot hold unless the norm is folded first. Its eps must be 0."""
    for name, factor in {"conv1.weight": 1e-7, "bn1.running_mean": 1e-7, "bn1.running_var": 1e-14}.items():
        model.backbone.state_dict()[name].mul_(factor)


def require_agreement_in_both_dtypes(model, export_model, images):
    for dtype, tolerance in (("fp32", 1e-3), ("fp16", 1e-2)):
        path = export_model(model, "onnx", dtype)
        assert agreement(open_session(path), model, images, tolerance) >= 0.95, dtype
    nodes = onnx.load(path).graph.node
    assert all(all(node.input) for node in nodes if node.op_type == "DeformConv")  # TensorRT takes no empty one
    return Counter(node.op_type for node in nodes)


def test_resnet50_with_frozen_norms_dcn_v1_and_other_settings(untrained, export_model, picture, monkeypatch):
    monkeypatch.setitem(LAYOUTS, "resnet50", ((1, 2, 1, 1), True))  # every kind of block, and a short trace
    layers = {"backbone": "resnet50", "stem_channels": 4, "dcn_version": 1, "dcn_stages": (3, 5)}
    pixels = {"min_size": 160, "max_size": 190, "image_mean": (0.4, 0.5, 0.3), "image_std": (0.3, 0.2, 0.25)}
    pooling = {"roi_aligned": False, "roi_sampling_ratio": 0, "roi_size": 4}
    model = untrained(norm="frozen_bn", norm_eps=0, nms_iou=1, **layers, **pixels, **pooling)
    shrink_the_stem(model)
    operators = require_agreement_in_both_dtypes(model, export_model, [picture(0, 150, 200), picture(1, 140, 90)])
    assert operators["DeformConv"] == 3 and operators["Sqrt"] == 1  # the pooler's, and none of a norm


def test_trained_norms_and_proposals_on_every_level(untrained, export_model, picture, monkeypatch, openvino):
    sizes = {"min_size": 520, "max_size": 640, "anchor_sizes": (32, 128, 256, 512, 600), "anchor_ratios": (0.6, 1.5)}
    model = untrained(norm="bn", norm_eps=1e-30, dcn_stages=(5,), test_candidates=10, **sizes)
    shrink_the_stem(model)
    operators = require_agreement_in_both_dtypes(model, export_model, [picture(0, 300, 350)])
    assert operators["BatchNormalization"] == operators["DeformConv"] == 1
    levels = set()

    def pool(maps, scales, rois, level, *rest, pool=pooler.pyramid_roi_align):
        levels.update(level[rois[:, 0] >= 0].tolist())
        return pool(maps, scales, rois, level, *rest)

    monkeypatch.setattr(pooler, "pyramid_roi_align", pool)
    model([picture(0, 300, 350)])
    assert levels == {0, 1, 2, 3}
    assert agreement(as_session(openvino(export_model(model, "onnx"))), model, [picture(0, 300, 350)]) >= 0.95


def test_a_foreign_backbone_and_several_stages(untrained, plain_backbone, export_model, picture, capfd, monkeypatch):
    def parts(config):
        return {"backbone": plain_backbone((8, 16, 32))}

    caps = {"test_candidates": 20, "test_proposals": 15, "rpn_nms_iou": 0.3, "max_detections": 7}
    model = untrained(parts, backbone="custom", anchor_sizes=(24, 48, 96, 192), cascade_ious=(0.5, 0.6), **caps).train()
    before = copy.deepcopy(model.state_dict())
    copy.deepcopy(model).eval()([picture(0)])  # compiling a kernel prints a line
    capfd.readouterr()
    monkeypatch.setattr(log, "propagate", False)
    export_model(model, "onnx")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    printed = capfd.readouterr()
    assert model.training and not printed.err and len(printed.out.splitlines()) == 5
    assert "ONNX Runtime 1.20" in printed.out

    images = [picture(0, 150, 200), picture(1, 140, 90), picture(2, 20, 300)]
    assert require_agreement_in_both_dtypes(model.eval(), export_model, images)["RoiAlign"] == 2 * 3


def test_the_snippets_in_the_manual(files, picture, tmp_path, monkeypatch, capsys):
    manual = (Path(__file__).parents[2] / "docs" / "export.md").read_text(encoding="utf-8")
    snippets = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(files["fp32"].read_bytes())
    Image.fromarray(picture(1).permute(1, 2, 0).numpy()).save("photo.jpg", quality=95)
    monkeypatch.syspath_prepend(files["fp32"].parent)
    assert len(snippets) == 2
    for snippet in snippets:
        exec(snippet, {})
        assert capsys.readouterr().out.startswith("triangle")
    del sys.modules["run_model"]
