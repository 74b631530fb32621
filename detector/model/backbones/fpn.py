"""The neck: a feature pyramid network (FPN)."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from detector.config.model import ModelConfig
from detector.model.layers.conv_linear import Conv
from detector.model.layers.folding import conv_norm, fold_layers
from detector.model.layers.norms import make_norm
from detector.ops.tensors import compute_dtype, without_autocast


class FeaturePyramid(nn.Module):
    def __init__(self, input_channels: Sequence[int], config: ModelConfig, finest: int = 0) -> None:
        """The maps before `finest` get no level. Their layers exist untrained, so that weights fit any `finest`."""
        super().__init__()
        channels, has_norms = config.fpn_channels, config.version == 2
        self.lateral = nn.ModuleList(Conv(inputs, channels, 1, bias=not has_norms) for inputs in input_channels)
        self.output = nn.ModuleList(Conv(channels, channels, 3, bias=not has_norms) for _ in input_channels)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.kaiming_uniform_(parameter, a=1)
            else:
                nn.init.zeros_(parameter)

        def norm() -> nn.Module:
            return make_norm(config.head_norm, channels, config) if has_norms else nn.Identity()

        self.lateral_norm = nn.ModuleList(norm() for _ in input_channels)
        self.output_norm = nn.ModuleList(norm() for _ in input_channels)
        self.finest = finest
        for layers in (self.lateral, self.output, self.lateral_norm, self.output_norm):
            layers[:finest].requires_grad_(False)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """Return a level for each of the backbone's maps from `finest` on and one coarser level, finest first."""
        pairs = [*zip(self.lateral, self.lateral_norm), *zip(self.output, self.output_norm)]
        folds = fold_layers(pairs, compute_dtype(maps[0]))
        levels: list[Tensor] = []
        merged = None
        for index in reversed(range(self.finest, len(maps))):
            if merged is not None:
                with without_autocast(merged.device.type):  # it would enlarge the map in fp32
                    merged = functional.interpolate(merged, size=maps[index].shape[2:], mode="nearest")
            merged = conv_norm(self.lateral[index], self.lateral_norm[index], maps[index], folds, residual=merged)
            levels.insert(0, conv_norm(self.output[index], self.output_norm[index], merged, folds))
        # Every second pixel, taken as [B, H, W, C]: otherwise PyTorch 2.11 compiles odd and even heights apart.
        coarsest = levels[-1].permute(0, 2, 3, 1)[:, ::2, ::2].contiguous()
        return [*levels, coarsest.permute(0, 3, 1, 2)]
