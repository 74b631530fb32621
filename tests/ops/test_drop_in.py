"""The ops take what programs written for torchvision give them: tracers, TorchScript, NumPy scalars, empty tensors."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torchvision.models.feature_extraction import get_graph_node_names

from detector import ops
from detector.ops.backend.launch import launches
from detector.ops.cpu import widened
from detector.ops.match import match_boxes
from detector.ops.nms import keep_mask
from tests.ops.support import assert_close, assert_equal, on, random_boxes, random_rois, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")


class Calls(nn.Module):
    """A user's module, whose forward calls the functions."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4, 3, 3))

    def forward(self, features, offset, rois):
        features = ops.deform_conv2d(features, offset, self.weight, padding=1)
        boxes, scores = rois[:, 1:], rois[:, 1]
        pooled = ops.roi_align(features, rois, 2, aligned=True) + ops.roi_pool(features, [boxes], (2, 2), 0.5)
        pooled = pooled + ops.deform_roi_pool(features, rois, pooled[:, :2], 2, sampling="dcnv2")
        kept = torch.cat([ops.nms(boxes, scores, 0.1), ops.batched_nms(boxes, scores, rois[:, 0], 0.1)])
        pooled = pooled * ops.box_iou_rotated(rois, rois).sum() + ops.nms_rotated(rois, scores, 0.1).sum()
        return pooled[torch.cat([kept, ops.soft_nms(boxes, scores)[0]])]


MODULES = {
    "RoIAlign": (lambda: ops.RoIAlign([2, 3], 0.5, -1), "features rois"),
    "RoIPool": (lambda: ops.RoIPool(3, 0.5), "features rois"),
    "DeformConv2d": (lambda: ops.DeformConv2d(4, 6, 3, padding=1, groups=2), "features offset"),
    "DCN": (lambda: ops.DCN(4, 6, 3, 1, 1), "features"),
    "functions": (Calls, "features offset rois"),
}
TRACERS = {
    "fx": lambda module, _: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(module))),
    "script": lambda module, _: torch.jit.script(module),
    "trace": torch.jit.trace,
    "export": lambda module, inputs: torch.export.export(module, inputs).module(),
}


def inputs(names, seed):
    torch.manual_seed(seed)
    drawn = {"features": torch.randn(2, 4, 6, 7), "offset": torch.randn(2, 18, 6, 7), "rois": random_rois(9, 2, 7)}
    return tuple(drawn[name] for name in names.split())


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize(("make", "names"), MODULES.values(), ids=MODULES)
def test_a_traced_module_gives_the_same_result_and_gradient_on_other_inputs(make, names, tracer):
    module = make()
    traced = TRACERS[tracer](module, inputs(names, 0))
    features, *others = inputs(names, 1)
    found, expected = (with_gradients(lambda x, run=run: run(x, *others), features) for run in (traced, module))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("op", [ops.roi_align, ops.roi_pool], ids=["align", "pool"])
def test_the_functions_can_be_scripted_themselves(op):
    features, rois = inputs("features rois", 0)
    for boxes in (rois, [rois[:4, 1:], rois[4:, 1:]]):
        assert_equal(torch.jit.script(op)(features, boxes, 2), op(features, boxes, 2))


def test_torchvisions_feature_extraction_sees_a_module_as_one_node():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.pool = ops.DeformConv2d(4, 4, 3), ops.RoIAlign(2, 1.0, 2)

        def forward(self, features, offset, rois):
            return self.pool(self.conv(features, offset), rois)

    assert get_graph_node_names(Network())[0] == ["features", "offset", "rois", "conv", "pool"]


def test_nms_of_an_empty_tensor_without_columns():
    nothing = torch.tensor([])
    for kept in (ops.nms(nothing, nothing, 0.5), ops.batched_nms(nothing.long(), None, None, None)):
        assert kept.shape == (0,) and kept.dtype == torch.int64


@on("cpu", "torchvision", "reference")
def test_numpy_scalars_pass_for_numbers(device):
    features, offset, rois = inputs("features offset rois", 0)
    boxes, weight = random_boxes(2, 30), torch.randn(4, 4, 3, 3)

    def results(whole, real, flag):
        torch.manual_seed(0)
        return [
            ops.roi_align(features, rois, whole(2), real(0.5), whole(2), flag(True)),
            ops.RoIAlign((whole(2), whole(3)), real(0.5), whole(-1), flag(False))(features, rois),
            ops.roi_pool(features, rois, np.array([2, 3]), spatial_scale=real(0.5)),
            ops.deform_conv2d(features, offset, weight, None, whole(1), (whole(1), whole(1)), whole(1)),
            ops.deform_roi_pool(features, rois, None, whole(2), real(0.5), whole(2), real(0.25), group_size=whole(2)),
            ops.soft_nms(boxes[0], boxes[1, :, 0], real(0.25), real(0.5), real(0.125)),
            ops.DCN(whole(4), whole(4), whole(3), whole(2), whole(1), whole(1), whole(2))(features),
            ops.nms(boxes[0], boxes[1, :, 0], real(0.25)),
            ops.batched_nms(boxes[0], boxes[1, :, 0], torch.arange(30) % 2, iou_threshold=real(0.25)),
            keep_mask(boxes, None, None, real(0.25), whole(5)),
            match_boxes(boxes, boxes[:, :3], torch.ones(2, 3), real(0.25), real(0.5), flag(True)),
        ]

    torch.testing.assert_close(results(np.int32, np.float32, np.bool_), results(int, float, bool), rtol=0, atol=0)


class Wide(nn.Module):
    """Large enough for Winograd."""

    def __init__(self):
        super().__init__()
        self.taps, self.rows = nn.Parameter(torch.randn(64, 64, 3, 3) / 24), nn.Parameter(torch.randn(5, 12))

    def forward(self, input):
        return widened.linear(widened.conv2d(input, self.taps, padding=1), self.rows)


WIDE_TRACERS = TRACERS | {
    "make_fx": lambda module, inputs: make_fx(module)(*inputs),
    "vmap": lambda module, _: lambda input: torch.vmap(module)(input[None])[0],
    "compile": lambda module, _: torch.compile(module, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tracer", [name for name in WIDE_TRACERS if name != "script"])
def test_no_tracer_meets_a_bare_winograd_launch(monkeypatch, tracer, dtype):
    monkeypatch.setattr(widened, "_HAS_NATIVE_BF16", False)
    torch.manual_seed(0)
    module, (example, input) = Wide(), torch.randn(2, 1, 64, 12, 12).to(dtype)
    before = launches["winograd_convolve"]
    expected = module(input)
    assert launches["winograd_convolve"] > before
    assert_close(WIDE_TRACERS[tracer](module, (example,))(input), expected, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_export_sees_plain_layers(dtype):
    graph = torch.export.export(Wide().to(dtype), (torch.ones(1, 64, 12, 12, dtype=dtype),)).graph
    called = {str(node.target) for node in graph.nodes if node.op == "call_function"}
    assert called - {"aten.to.dtype", "aten._assert_tensor_metadata.default"} == {
        "aten.conv2d.default",
        "aten.linear.default",
    }


@on("cpu", "torchvision")
def test_export_sees_our_ops_with_or_without_kernels(device):
    graph = torch.export.export(Calls(), inputs("features offset rois", 0)).graph
    ours = {str(node.target).split(".")[1] for node in graph.nodes if str(node.target).startswith("detector.")}
    assert ours == {"deform_conv2d", "deform_roi_pool", "roi_align", "roi_pool", "nms", "soft_nms", "box_iou_rotated"}


def test_compiled_half_layers_are_still_widened():
    graphs, layer = [], nn.Conv2d(4, 4, 3, groups=4)

    def forward(input):
        with torch.autocast("cpu", torch.float16), widened.widened_layers():
            return layer(input)

    input = torch.randn(1, 4, 5, 5)
    compiled = torch.compile(forward, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert_equal(compiled(input), forward(input))
    assert "autograd_function_apply" in graphs[0].code
