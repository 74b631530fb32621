"""Choosing the backbone, and what the detector asks of one."""

from itertools import pairwise

from torch import nn

from detector.config.model import ModelConfig
from detector.errors import UserError
from detector.model.backbones.resnet import ResNet
from detector.model.backbones.stem_bands import take_bands
from detector.model.backbones.timm_backbone import TimmBackbone, is_plain_vit
from detector.model.backbones.vit import VitBackbone
from detector.model.parts import Backbone


def make_backbone(config: ModelConfig) -> nn.Module:
    if config.backbone == "custom":
        raise UserError("model.backbone=custom is a module of your own. Pass it, as in detector.load(path, backbone=).")
    if config.from_timm and config.dcn_stages:
        raise UserError("Only our ResNets have deformable stages. With a timm backbone, set model.dcn_stages=[].")
    backbone = _backbone_class(config)(config)
    if config.channels and config.channels != 3:
        take_bands(backbone, config.channels)
    return backbone


def _backbone_class(config: ModelConfig) -> type[nn.Module]:
    if config.from_timm and is_plain_vit(config.backbone):
        return VitBackbone
    if config.attention_windows > 1:
        raise UserError(f"{config.backbone} is no plain vision transformer. Set model.attention_windows=1.")
    return TimmBackbone if config.from_timm else ResNet


def finest_level(strides: list[int], config: ModelConfig) -> int:
    """Return the index of the finest map that the pyramid uses. An RPN has anchors for all of them."""
    if config.first_stage != "dense":
        return 0
    if strides[-1] < config.dense_stride:
        raise UserError(f"model.dense_stride={config.dense_stride} is above all the backbone's strides, {strides}.")
    return sum(stride < config.dense_stride for stride in strides)


def checked_pyramid(backbone: Backbone, config: ModelConfig) -> tuple[list[int], list[int]]:
    """Return the channels and strides of the backbone's maps, or raise if the detector cannot use them."""
    channels, strides = list(getattr(backbone, "channels", [])), list(getattr(backbone, "strides", []))
    if not channels or len(channels) != len(strides):
        raise UserError("A backbone needs the attributes `channels` and `strides`, with one number for each map.")
    if any(coarser != 2 * finer for finer, coarser in pairwise(strides)):
        raise UserError(f"A backbone's strides must double, unlike {strides}.")
    if len(config.anchor_sizes) != len(strides) + 1:
        raise UserError(f"model.anchor_sizes must hold {len(strides) + 1} numbers: one for each map, and one more.")
    return channels, strides
