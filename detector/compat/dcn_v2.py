"""The interface of the DCNv2 extension (CharlesShang/DCNv2) on our ops: its names, arguments and state-dict keys."""

import math

import torch
from torch import Tensor, nn

from detector.compat.convolution import original_deform_conv2d
from detector.ops import deform_roi_pool
from detector.ops.arguments import Pair, pair
from detector.ops.cpu.widened import widened_layers

__all__ = ["DCN", "DCNPooling", "DCNv2", "DCNv2Pooling", "dcn_v2_conv", "dcn_v2_pooling"]


def dcn_v2_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    deformable_groups: int,
) -> Tensor:
    """Modulated deformable convolution, in autocast's dtype or else in that of `input`."""
    return original_deform_conv2d(input, offset, mask, weight, bias, stride, padding, dilation, deformable_groups)


class DCNv2(nn.Module):
    """Modulated deformable convolution whose caller brings the offsets and the mask."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair,
        padding: Pair,
        dilation: Pair = 1,
        deformable_groups: int = 1,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.deformable_groups = in_channels, out_channels, deformable_groups
        self.kernel_size, self.stride, self.padding, self.dilation = map(pair, (kernel_size, stride, padding, dilation))
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, *self.kernel_size))
        self.bias = nn.Parameter(torch.empty(out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.weight[0].numel())
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        samples = self.deformable_groups * math.prod(self.kernel_size)
        found = offset.shape[1], mask.shape[1]
        assert found == (2 * samples, samples), f"offset and mask need {2 * samples} and {samples} channels: {found}"
        geometry = self.stride, self.padding, self.dilation
        return dcn_v2_conv(input, offset, mask, self.weight, self.bias, *geometry, self.deformable_groups)


class DCN(DCNv2):
    """`DCNv2` that predicts its own offsets and mask."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair,
        padding: Pair,
        dilation: Pair = 1,
        deformable_groups: int = 1,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, deformable_groups)
        samples = deformable_groups * math.prod(self.kernel_size)
        # The extension leaves the dilation out here, and then reads a map of the wrong size.
        geometry = self.stride, self.padding, self.dilation
        self.conv_offset_mask = nn.Conv2d(in_channels, 3 * samples, self.kernel_size, *geometry)
        self.init_offset()

    def init_offset(self) -> None:
        _zero_parameters(self.conv_offset_mask)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        with widened_layers():
            predicted = self.conv_offset_mask(input)
        offset, mask_logits = predicted.split(2 * predicted.shape[1] // 3, dim=1)
        return super().forward(input, offset, mask_logits.sigmoid())


def dcn_v2_pooling(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    spatial_scale: float,
    pooled_size: int,
    output_dim: int,
    no_trans: bool,
    group_size: int = 1,
    part_size: int | None = None,
    sample_per_part: int = 4,
    trans_std: float = 0.0,
) -> Tensor:
    """Deformable position-sensitive RoI pooling: [K, output_dim, pooled_size, pooled_size], contiguous.

    `offset` is [K, 2 * classes, part_size, part_size], and is ignored with `no_trans`.
    """
    expected = output_dim * group_size**2
    assert input.shape[1] == expected, f"input has {input.shape[1]} channels, not output_dim * group_size² = {expected}"
    if no_trans or offset is None:
        offset = None
    else:
        offset = _offsets_by_bin(offset[: len(rois)], part_size or pooled_size, pooled_size)  # spare rows are allowed
    settings = pooled_size, spatial_scale, sample_per_part, trans_std
    return deform_roi_pool(input, rois, offset, *settings, sampling="dcnv2", group_size=group_size).contiguous()


def _offsets_by_bin(offset: Tensor, parts: int, bins: int) -> Tensor:
    """Give each of a box's bins x bins the offset of the one of its parts x parts in which the bin begins."""
    if offset.shape[2:] != (parts, parts):
        raise ValueError(f"offset must have shape [K, 2 * classes, {parts}, {parts}], not {list(offset.shape)}")
    if parts == bins:
        return offset
    part_of_bin = torch.arange(bins, device=offset.device) * parts // bins
    return offset.index_select(2, part_of_bin).index_select(3, part_of_bin)


class DCNv2Pooling(nn.Module):
    """Deformable RoI pooling whose caller brings the offsets."""

    def __init__(
        self,
        spatial_scale: float,
        pooled_size: int,
        output_dim: int,
        no_trans: bool,
        group_size: int = 1,
        part_size: int | None = None,
        sample_per_part: int = 4,
        trans_std: float = 0.0,
    ) -> None:
        super().__init__()
        self.spatial_scale, self.pooled_size, self.output_dim = spatial_scale, pooled_size, output_dim
        self.no_trans, self.group_size, self.part_size = no_trans, group_size, part_size or pooled_size
        self.sample_per_part, self.trans_std = sample_per_part, trans_std

    def forward(self, input: Tensor, rois: Tensor, offset: Tensor | None) -> Tensor:
        sampling = self.group_size, self.part_size, self.sample_per_part, self.trans_std
        return dcn_v2_pooling(
            input, rois, offset, self.spatial_scale, self.pooled_size, self.output_dim, self.no_trans, *sampling
        )


class DCNPooling(DCNv2Pooling):
    """Modulated deformable RoI pooling. It pools once without offsets, and predicts offsets and mask from that."""

    def __init__(
        self,
        spatial_scale: float,
        pooled_size: int,
        output_dim: int,
        no_trans: bool,
        group_size: int = 1,
        part_size: int | None = None,
        sample_per_part: int = 4,
        trans_std: float = 0.0,
        deform_fc_dim: int = 1024,
    ) -> None:
        sampling = group_size, part_size, sample_per_part, trans_std
        super().__init__(spatial_scale, pooled_size, output_dim, no_trans, *sampling)
        self.deform_fc_dim = deform_fc_dim
        if not no_trans:
            self.offset_mask_fc = nn.Sequential(
                nn.Linear(output_dim * pooled_size**2, deform_fc_dim),
                nn.ReLU(inplace=True),
                nn.Linear(deform_fc_dim, deform_fc_dim),
                nn.ReLU(inplace=True),
                nn.Linear(deform_fc_dim, 3 * pooled_size**2),
            )
            _zero_parameters(self.offset_mask_fc[-1])

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        pooled = super().forward(input, rois, None)
        if self.no_trans:
            return pooled
        with widened_layers():
            predicted = self.offset_mask_fc(pooled.flatten(1))
        offset, mask_logits = predicted.unflatten(1, (3, self.pooled_size, self.pooled_size)).split(2, dim=1)
        return super().forward(input, rois, offset) * mask_logits.sigmoid()


def _zero_parameters(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
