"""Choosing the backbone, and what the detector asks of one."""

from itertools import pairwise

from torch import nn

from detector.batch import COARSEST_STRIDE
from detector.config.model import ModelConfig
from detector.errors import UserError
from detector.model.backbones.resnet import ResNet
from detector.model.backbones.timm_backbone import TimmBackbone
from detector.model.parts import Backbone


def make_backbone(config: ModelConfig) -> nn.Module:
    if config.backbone == "custom":
        raise UserError("model.backbone=custom is a module of your own. Pass it, as in detector.load(path, backbone=).")
    if config.from_timm and config.dcn_stages:
        raise UserError("Only our ResNets have deformable stages. With a timm backbone, set model.dcn_stages=[].")
    return TimmBackbone(config) if config.from_timm else ResNet(config)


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
    doubling = all(coarser == 2 * finer for finer, coarser in pairwise(strides))
    if not doubling or COARSEST_STRIDE % strides[-1]:
        raise UserError(f"A backbone's strides must double up to at most {COARSEST_STRIDE}, unlike {strides}.")
    if len(config.anchor_sizes) != len(strides) + 1:
        raise UserError(f"model.anchor_sizes must hold {len(strides) + 1} numbers: one for each map, and one more.")
    return channels, strides
