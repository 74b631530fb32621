"""The detector's layers as ONNX nodes: all that has weights, and so all that an fp16 export runs in fp16."""

from typing import Any

import torch
from torch import Tensor, nn

from detector.deploy.builder import Graph, Value
from detector.deploy.weights import rounded
from detector.model.faster_rcnn import FasterRCNN
from detector.model.layers import DeformableConv, GroupNorm
from detector.model.resnet import Block, Stage


class Network:
    """Its public methods take and return fp32."""

    def __init__(self, graph: Graph, model: FasterRCNN, dtype: torch.dtype) -> None:
        self._graph, self._model, self._dtype = graph, model, dtype
        self._names = {layer: name for name, layer in model.named_modules()}
        self._stored: dict[str, Value] = {}

    def pyramid(self, pixels: Value) -> tuple[list[Value], list[Value]]:
        """Per level, the features [1, C, H, W] and the RPN's predictions [anchors, 5]."""
        fpn, rpn = self._model.fpn, self._model.rpn
        levels: list[Value] = []
        above = None
        for features, lateral, output in reversed(list(zip(self._backbone(pixels), fpn.lateral, fpn.output))):
            merged = self._conv(lateral, features)
            if above is not None:  # the padding makes each map exactly twice the next
                rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
                merged += above.op("Resize", None, [1.0, 1.0, 2.0, 2.0], mode="nearest", **rule)
            levels.insert(0, self._conv(output, merged))
            above = merged
        levels.append(levels[-1].op("MaxPool", kernel_shape=[1, 1], strides=[2, 2]))
        maps = [self._conv(rpn.predictor, self._conv(rpn.conv, level).op("Relu")) for level in levels]
        predictions = [x.to(torch.float32).op("Transpose", perm=[0, 2, 3, 1]).reshape(-1, 5) for x in maps]
        return [level.to(torch.float32) for level in levels], predictions

    def box_head(self, pooled: Value) -> tuple[Value, Value]:
        """Logits [R, 1 + K] and deltas [R, K, 4] for pooled features [R, C, S, S]."""
        head = self._model.box_head
        hidden = pooled.to(self._dtype).op("Transpose", perm=[0, 2, 3, 1]).op("Flatten")
        for layer in (head.fc1, head.fc2):
            hidden = self._linear(layer, hidden).op("Relu")
        logits, deltas = (self._linear(layer, hidden).to(torch.float32) for layer in (head.classifier, head.regressor))
        return logits, deltas.reshape(0, len(self._model.classes), 4)

    def _backbone(self, pixels: Value) -> list[Value]:
        backbone = self._model.backbone
        x = self._conv_norm(backbone.conv1, backbone.bn1, pixels.to(self._dtype)).op("Relu")
        x = x.op("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        maps = []
        for stage in backbone.children():
            if isinstance(stage, Stage):
                for block in stage:
                    assert isinstance(block, Block)
                    x = self._block(block, x)
                maps.append(x)
        return maps

    def _block(self, block: Block, input: Value) -> Value:
        pairs = block.pairs()
        x = self._conv_norm(*pairs[0], input)
        for conv, norm in pairs[1 : block.depth]:
            x = self._conv_norm(conv, norm, x.op("Relu"))
        return (x + (input if block.downsample is None else self._conv_norm(*pairs[-1], input))).op("Relu")

    def _conv_norm(self, conv: Any, norm: Any, input: Value) -> Value:
        if isinstance(norm, GroupNorm):
            return self._group_norm(norm, self._conv(conv, input))
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()  # folded in fp32, before any rounding
        return self._conv(conv, input, (conv.weight * scale.view(-1, 1, 1, 1), norm.bias - norm.running_mean * scale))

    def _group_norm(self, norm: GroupNorm, input: Value) -> Value:
        # GroupNormalization has a scale per channel only from opset 21 on.
        ones, groups = torch.ones(norm.num_groups), input.to(torch.float32).reshape(1, norm.num_groups, -1)
        normal = groups.op("InstanceNormalization", ones, 0 * ones, epsilon=float(norm.eps)).to(self._dtype)
        weight, bias = self._parameters(norm, norm.weight.view(-1, 1, 1), norm.bias.view(-1, 1, 1))
        return normal.op("Reshape", input.op("Shape")) * weight + bias

    def _conv(self, conv: Any, input: Value, folded: tuple[Tensor, Tensor] | None = None) -> Value:
        weight, bias = self._parameters(conv, *(folded or (conv.weight, conv.bias)))
        geometry = {"kernel_shape": conv.kernel_size, "strides": conv.stride, "pads": conv.padding * 2}
        if not isinstance(conv, DeformableConv):
            return input.op("Conv", weight, bias, **geometry)
        predicted = self._conv(conv.conv_offset_mask, input)
        mask = predicted.slice(18, axis=1).op("Sigmoid") if self._model.config.dcn_version == 2 else None
        return input.op("DeformConv", weight, predicted.slice(0, 18, axis=1), bias, mask, **geometry)

    def _linear(self, layer: nn.Linear, input: Value) -> Value:
        return input.op("Gemm", *self._parameters(layer, layer.weight, layer.bias), transB=1)

    def _parameters(self, layer: nn.Module, weight: Tensor, bias: Tensor | None) -> list[Value | None]:
        """Stored once, though the RPN's layers run on every level."""
        tensors = {f"{self._names[layer]}.weight": weight, f"{self._names[layer]}.bias": bias}
        for name, tensor in tensors.items():
            if tensor is not None and name not in self._stored:
                self._stored[name] = self._graph.constant(rounded(name, tensor, self._dtype), name)
        return [self._stored.get(name) for name in tensors]
