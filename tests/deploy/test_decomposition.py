"""The short way to ONNX's operators computes what the module does, and is left where it would not."""

import pytest
import torch
from torch import nn

from detector.deploy.decomposition import decompose

aten = torch.ops.aten


class Part(nn.Module):
    def __init__(self, writes_through_a_view):
        super().__init__()
        self.conv, self.writes_through_a_view = nn.Conv2d(3, 4, 1), writes_through_a_view

    def forward(self, images):
        features = self.conv(images)
        (features[:, :2] if self.writes_through_a_view else features).relu_()
        rows, columns = torch.broadcast_tensors(features[..., :1], features[:, :, :1])
        return (rows - columns).to(torch.float64).flatten(2), features.log().nan_to_num()


@pytest.mark.parametrize("writes_through_a_view", [False, True])
def test_it_computes_the_same_at_another_size(writes_through_a_view):
    torch.manual_seed(0)
    part, shapes = Part(writes_through_a_view), ({2: torch.export.Dim.DYNAMIC},)
    defaults = torch.export.default_decompositions()
    table = {operator: defaults[operator] for operator in (aten.nan_to_num.default, aten.broadcast_tensors.default)}
    with torch.no_grad():
        program = torch.export.export(part, (torch.rand(2, 3, 9, 7),), dynamic_shapes=shapes)
        result, images = decompose(program, table), torch.randn(2, 3, 5, 7)
        assert (result is program) != writes_through_a_view
        assert not {node.target for node in result.graph.nodes} & {*table, aten.relu_.default, aten.to.dtype}
        torch.testing.assert_close(result.module()(images), part(images))
