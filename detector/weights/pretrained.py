"""Where training starts: turning the `weights` key into an initialised model."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torchvision
from torch import nn

from detector.config.keys import to_dict
from detector.config.model import ModelConfig
from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.model.layers import DeformableConv
from detector.runtime.log import log
from detector.weights import download
from detector.weights.checkpoint import (
    Checkpoint,
    Weights,
    load_weights,
    make_detector,
    model_config,
    read_file,
    weights_file,
)
from detector.weights.torchvision_import import COCO_WEIGHTS, from_state_dict, is_torchvision_detector

# What a detector's weights were trained with, and go on with unless the user sets these keys.
_CONVENTIONS = ("norm", "norm_eps", "frozen_stages", "image_mean", "image_std", "roi_aligned", "roi_sampling_ratio")
_PRETRAINED: dict[str, Any] = {"norm": "frozen_bn", "frozen_stages": 2}
_FROM_SCRATCH: dict[str, Any] = {"norm": "gn", "frozen_stages": 0}
_COCO_SHAPE = {"backbone": "resnet50", "stem_channels": 64, "fpn_channels": 256, "head_channels": 1024, "roi_size": 7}


def initial_model(chosen: Mapping[str, Any], classes: Sequence[str], weights: str | None) -> FasterRCNN:
    """`chosen` holds only the `model.*` keys that the user, or the preset they named, has set."""
    config = model_config(chosen)
    chosen = {"contrast": "stretch"} | {key: value for key, value in chosen.items() if value is not None}
    weights = best_weights_for(config) if weights == "auto" else weights
    if weights is None:
        if config.norm == "frozen_bn":
            raise UserError("model.norm=frozen_bn needs pretrained statistics. Set weights=imagenet, or model.norm=gn.")
        return make_detector(_FROM_SCRATCH | chosen, classes)

    path = _locate(weights, config)
    source = read_file(path)
    if isinstance(source, Checkpoint) and "backbone" not in chosen:
        inherited = to_dict(source.config)  # no model was named, so it is the checkpoint's
    elif isinstance(source, Checkpoint) or is_torchvision_detector(source):
        source = source if isinstance(source, Checkpoint) else from_state_dict(source, path)
        inherited = {key: getattr(source.config, key) for key in _CONVENTIONS}
    else:
        inherited = _PRETRAINED if any(name.endswith("running_var") for name in source) else _FROM_SCRATCH
    model = make_detector(inherited | chosen, classes)

    if isinstance(source, Checkpoint):
        load_weights(model, _with_new_offsets(model, _with_new_rows(model, source)), weights)
    elif any(name.startswith("box_head.") for name in source):  # our own model's state dict
        load_weights(model, _with_new_offsets(model, source), weights)
    else:
        state = {name: tensor for name, tensor in source.items() if not name.startswith("fc.")}
        load_weights(model.backbone, _with_new_offsets(model.backbone, state), weights)
    return model


def best_weights_for(config: ModelConfig) -> str | None:
    """What `weights=auto` means."""
    if _fits_coco(config):
        return "coco"
    return "imagenet" if _fits_imagenet(config) else None


def _fits_coco(config: ModelConfig) -> bool:
    return all(getattr(config, key) == value for key, value in _COCO_SHAPE.items())


def _fits_imagenet(config: ModelConfig) -> bool:
    return config.stem_channels == 64 and config.backbone not in ("resnet10", "custom")


def _locate(weights: str, config: ModelConfig) -> Path:
    if weights == "coco":
        if not _fits_coco(config):
            raise UserError("weights=coco fits only model=r50_fpn and model=r50_fpn_dcn. Set weights=imagenet or null.")
        return download.from_torchvision_url(COCO_WEIGHTS.url, weights)
    if weights_file(Path(weights)).is_file():
        return weights_file(Path(weights))
    if not re.fullmatch(r"imagenet|(timm|torchvision)/[\w.-]+", weights):
        raise UserError(
            f"weights: {weights} is not a file.\nIt takes a file, coco, imagenet, null, "
            "or a name like timm/resnet50.a1_in1k or torchvision/IMAGENET1K_V1."
        )
    if not _fits_imagenet(config):
        raise UserError(f"There are no ImageNet weights for a {config.backbone} of this width. Set weights=null.")
    if not weights.startswith("torchvision/"):
        return download.from_hub(f"timm/{config.backbone}.a1_in1k" if weights == "imagenet" else weights)
    known = {f"torchvision/{entry.name}": entry.url for entry in torchvision.models.get_model_weights(config.backbone)}
    if weights not in known:
        raise UserError(f"weights: for {config.backbone} there are {' and '.join(known)}, but no {weights}.")
    return download.from_torchvision_url(known[weights], weights)


def _with_new_rows(model: FasterRCNN, source: Checkpoint) -> Weights:
    """The source's weights, with the output layers' rows rearranged for the model's classes and anchors."""
    state, fresh = dict(source.weights), model.state_dict()

    def rearrange(layer: str, old: Sequence[object], new: Sequence[object]) -> None:
        for name in (f"{layer}.weight", f"{layer}.bias"):
            if name not in state or state[name].shape[1:] != fresh[name].shape[1:]:
                continue  # load_weights names it
            old_rows, rows = state[name].unflatten(0, (len(old), -1)), fresh[name].clone().unflatten(0, (len(new), -1))
            for index, key in enumerate(new):
                if key in old:
                    rows[index] = old_rows[old.index(key)]
            state[name] = rows.flatten(0, 1)

    if model.classes != source.classes:
        rearrange("box_head.classifier", [None, *source.classes], [None, *model.classes])
        rearrange("box_head.regressor", source.classes, model.classes)
        new = [name for name in model.classes if name not in source.classes]
        kept = [name for name in model.classes if name in source.classes]
        log.info(f"Classes kept from the weights: {_some(kept)}. Started afresh: {_some(new)}.")
    old_ratios, ratios = source.config.anchor_ratios, model.config.anchor_ratios
    if len(old_ratios) != len(ratios):
        rearrange("rpn.predictor", old_ratios, ratios)
        log.info(f"Anchor ratios started afresh: {_some([str(ratio) for ratio in ratios if ratio not in old_ratios])}.")
    return state


def _with_new_offsets(module: nn.Module, state: Weights) -> Weights:
    """`state`, with plain convolutions' weights made into those of deformable ones that give the same output."""
    state, added = dict(state), 0
    for name, layer in module.named_modules():
        plain = f"{name}.weight" in state and f"{name}.conv_offset_mask.weight" not in state
        if isinstance(layer, DeformableConv) and plain:
            state |= layer.conv_offset_mask.state_dict(prefix=f"{name}.conv_offset_mask.")
            if layer.version == 2:
                state[f"{name}.weight"] = 2 * state[f"{name}.weight"]  # the mask starts at 0.5
            added += 1
    if added:
        log.info(f"{added} convolutions are now deformable, starting from zero offsets.")
    return state


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "") or "none"
