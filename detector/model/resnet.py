"""ResNet, with the parameter names of torchvision and timm."""

from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn import functional

from detector.config.model import ModelConfig
from detector.model.layers import Conv, DeformableConv, Fold, conv_norm, fold_norms, make_norm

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
        bottleneck = LAYOUTS[config.backbone][1]
        self.outputs = 4 * width if bottleneck else width
        # (inputs, outputs, size, stride)
        if bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        else:
            shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        self.depth = len(shapes)
        for number, shape in enumerate(shapes, 1):
            version = config.dcn_version if deformable and number == 2 else 0
            self.add_module(f"conv{number}", _make_conv(*shape, dcn_version=version))
            self.add_module(f"bn{number}", make_norm(config, shape[1]))
        self.downsample = None
        if stride != 1 or inputs != self.outputs:
            self.downsample = nn.ModuleList(
                [_make_conv(inputs, self.outputs, 1, stride), make_norm(config, self.outputs)]
            )

    def pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        """Each convolution with its norm, the shortcut's last."""
        pairs = [(getattr(self, f"conv{number}"), getattr(self, f"bn{number}")) for number in range(1, self.depth + 1)]
        return pairs if self.downsample is None else [*pairs, (self.downsample[0], self.downsample[1])]

    def forward(self, input: Tensor, folds: Iterator[Fold | None]) -> Tensor:
        pairs = self.pairs()
        x = conv_norm(*pairs[0], input, next(folds))
        for conv, norm in pairs[1 : self.depth]:
            x = conv_norm(conv, norm, x.relu_(), next(folds))
        shortcut = input if self.downsample is None else conv_norm(*pairs[-1], input, next(folds))
        return x.add_(shortcut).relu_()


class Stage(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        blocks = [block for block in self if isinstance(block, Block)]
        folds = iter(fold_norms([norm for block in blocks for _, norm in block.pairs()], input.dtype))
        for block in blocks:
            input = block(input, folds)
        return input


class ResNet(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        inputs = config.stem_channels
        self.conv1, self.bn1 = _make_conv(3, inputs, 7, 2), make_norm(config, inputs)
        self.channels = []
        for index, count in enumerate(LAYOUTS[config.backbone][0]):
            blocks: list[Block] = []
            for _ in range(count):
                stride = 2 if index > 0 and not blocks else 1
                blocks.append(
                    Block(config, inputs, config.stem_channels << index, stride, index + 2 in config.dcn_stages)
                )
                inputs = blocks[-1].outputs
            self.add_module(f"layer{index + 1}", Stage(*blocks))
            self.channels.append(inputs)
        self.frozen_stages = config.frozen_stages or 0
        for module in self._frozen_modules():
            module.requires_grad_(False)

    def train(self, mode: bool = True) -> "ResNet":
        super().train(mode)
        for module in self._frozen_modules():
            module.eval()  # a frozen stage keeps its BatchNorm statistics too
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        """The maps of stages 2 to 5, at strides 4 to 32."""
        x = conv_norm(self.conv1, self.bn1, images, fold_norms([self.bn1], images.dtype)[0])
        x = functional.max_pool2d(x, 3, 2, 1).relu_()  # the same as ReLU first, on a quarter of the pixels
        maps = []
        for stage in self._stages():
            x = stage(x)
            maps.append(x)
        return maps

    def _stages(self) -> list[nn.Module]:
        return [getattr(self, f"layer{number}") for number in range(1, 5)]

    def _frozen_modules(self) -> list[nn.Module]:
        return [self.conv1, self.bn1, *self._stages()[: self.frozen_stages - 1]] if self.frozen_stages else []


def _make_conv(inputs: int, outputs: int, size: int, stride: int, dcn_version: int = 0) -> nn.Module:
    conv = (
        DeformableConv(inputs, outputs, stride, dcn_version)
        if dcn_version
        else Conv(inputs, outputs, size, stride, False)
    )
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv
