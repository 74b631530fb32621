"""ResNet, with the parameter names of torchvision and timm."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from detector.config.model import ModelConfig
from detector.model.backbones.recompute import recomputed
from detector.model.layers.conv_linear import CONVOLUTIONS, Conv, DeformableConv, Folds
from detector.model.layers.folding import conv_norm, fold_layers, is_fused, is_unmodified
from detector.model.layers.norms import NORMS, make_norm
from detector.ops.cpu import stem
from detector.ops.tensors import compute_dtype

# Blocks per stage, and whether they are bottlenecks.
LAYOUTS = {
    "resnet10": ((1, 1, 1, 1), False),
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
}


class Block(nn.Module):
    """Two 3x3 convolutions, or a bottleneck of 1x1, 3x3 and 1x1. In both, `conv2` is the one that may deform."""

    def __init__(self, config: ModelConfig, inputs: int, width: int, stride: int, deformable: bool) -> None:
        super().__init__()
        self.bottleneck = LAYOUTS[config.backbone][1]
        self.outputs = 4 * width if self.bottleneck else width
        dcn_version = config.dcn_version if deformable else 0
        self.conv1 = _make_conv(inputs, width, 1, 1) if self.bottleneck else _make_conv(inputs, width, 3, stride)
        self.bn1 = make_norm(config.norm, width, config)
        self.conv2 = _make_conv(width, width, 3, stride if self.bottleneck else 1, dcn_version)
        self.bn2 = make_norm(config.norm, width, config)
        if self.bottleneck:
            self.conv3 = _make_conv(width, self.outputs, 1, 1)
            self.bn3 = make_norm(config.norm, self.outputs, config)
        self.downsample = None
        if stride != 1 or inputs != self.outputs:
            projection = _make_conv(inputs, self.outputs, 1, stride)
            self.downsample = nn.Sequential(projection, make_norm(config.norm, self.outputs, config))

    def pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        """Return each convolution with its norm."""
        pairs: list[tuple[nn.Module, nn.Module]] = [(self.conv1, self.bn1), (self.conv2, self.bn2)]
        if self.bottleneck:
            pairs.append((self.conv3, self.bn3))
        shortcut = self._shortcut_pair()
        return pairs if shortcut is None else [*pairs, shortcut]

    def forward(self, input: Tensor, folds: Folds | None = None) -> Tensor:
        folds = fold_layers(self.pairs(), compute_dtype(input)) if folds is None else folds
        x = conv_norm(self.conv1, self.bn1, input, folds, relu=True)
        shortcut = self._shortcut_pair()
        if shortcut is not None:
            input = conv_norm(*shortcut, input, folds)
        elif self.downsample is not None:
            input = self.downsample(input)
        if not self.bottleneck:
            return conv_norm(self.conv2, self.bn2, x, folds, residual=input, relu=True)
        x = conv_norm(self.conv2, self.bn2, x, folds, relu=True)
        return conv_norm(self.conv3, self.bn3, x, folds, residual=input, relu=True)

    def _shortcut_pair(self) -> tuple[nn.Module, nn.Module] | None:
        """Return the convolution and the norm of `downsample`, unless there is none or the user has modified it."""
        if self.downsample is None or not is_unmodified(self.downsample, nn.Sequential) or len(self.downsample) != 2:
            return None
        return self.downsample[0], self.downsample[1]


class Stage(nn.Sequential):
    """Folds the layers of all its blocks at once. A block that the user has modified folds its own."""

    def forward(self, input: Tensor) -> Tensor:
        our_blocks: list[Any] = [block for block in self if is_unmodified(block, Block)]
        folds = fold_layers([pair for block in our_blocks for pair in block.pairs()], compute_dtype(input))
        for block in self:
            input = block(input, folds) if is_unmodified(block, Block) else block(input)
        return input


class ResNet(nn.Module):
    strides = (4, 8, 16, 32)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        inputs = config.stem_channels
        self.conv1, self.bn1 = _make_conv(3, inputs, 7, 2), make_norm(config.norm, inputs, config)
        self.channels = []
        for index, count in enumerate(LAYOUTS[config.backbone][0]):
            width, deformable = config.stem_channels * 2**index, index + 2 in config.dcn_stages
            blocks: list[Block] = []
            for _ in range(count):
                stride = 2 if index > 0 and not blocks else 1
                blocks.append(Block(config, inputs, width, stride, deformable))
                inputs = blocks[-1].outputs
            self.add_module(f"layer{index + 1}", Stage(*blocks))
            self.channels.append(inputs)
        self.frozen_stages, self.frozen_statistics = config.frozen_stages or 0, config.frozen_statistics
        self.freeze_last_stage = config.freeze_last_stage and 5 not in config.dcn_stages  # offsets have yet to learn
        self.recompute = config.recompute
        for module in self._frozen_modules():
            module.requires_grad_(False)

    def train(self, mode: bool = True) -> "ResNet":
        super().train(mode)
        for module in self._frozen_modules() if self.frozen_statistics else []:
            module.eval()
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the maps of stages 2 to 5."""
        x = self._stem(images)
        maps = []
        for stage in self._stages():
            x = recomputed(stage, x, draws_random_numbers=_is_modified(stage)) if self.recompute else stage(x)
            maps.append(x)
        return maps

    def _stem(self, images: Tensor) -> Tensor:
        folds = fold_layers([(self.conv1, self.bn1)], compute_dtype(images))
        if is_fused(self.conv1, self.bn1, folds):
            weight, bias = folds[self.conv1]
            if bias is not None and stem.supports(images, weight, bias):
                return stem.stem(images, weight, bias)
        x = conv_norm(self.conv1, self.bn1, images, folds)
        return functional.max_pool2d(x, 3, 2, 1).relu_()  # the same as ReLU first, on a quarter of the pixels

    def _stages(self) -> list[nn.Module]:
        return [getattr(self, f"layer{number}") for number in range(1, 5)]

    def _frozen_modules(self) -> list[nn.Module]:
        if not self.frozen_stages:
            return []
        # The last stage holds three quarters of a ResNet-18's weights, and a short run gains nothing by moving them.
        last = self._stages()[-1:] if self.freeze_last_stage else []
        return [self.conv1, self.bn1, *self._stages()[: self.frozen_stages - 1], *last]


def _is_modified(stage: nn.Module) -> bool:
    """Return whether `stage` holds a hook or a layer of the user's, which could be dropout."""
    return not all(is_unmodified(one, Stage, Block, nn.Sequential, *CONVOLUTIONS, *NORMS) for one in stage.modules())


def _make_conv(inputs: int, outputs: int, size: int, stride: int, dcn_version: int = 0) -> nn.Module:
    conv: DeformableConv | Conv
    if dcn_version:
        conv = DeformableConv(inputs, outputs, stride, dcn_version)
    else:
        conv = Conv(inputs, outputs, size, stride, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv
