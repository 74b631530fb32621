"""Where training starts: turning the `weights` key into an initialised model."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torchvision

from detector.config.keys import to_dict
from detector.config.model import ModelConfig
from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.model.timm_backbone import timm_card, timm_features
from detector.weights import download
from detector.weights.checkpoint import (
    Checkpoint,
    load_weights,
    make_detector,
    model_config,
    read_file,
    weights_file,
)
from detector.weights.torchvision_import import COCO_WEIGHTS, from_state_dict, is_torchvision_detector
from detector.weights.transfer import with_new_offsets, with_new_rows, with_new_stages

# What a detector's weights were trained with, and go on with unless the user sets these keys.
_CONVENTIONS = ["norm", "head_norm", "norm_eps", "frozen_stages", "image_mean", "image_std"]
_CONVENTIONS += ["version", "roi_aligned", "roi_sampling_ratio"]
_COCO_SHAPE = {"backbone": "resnet50", "stem_channels": 64, "fpn_channels": 256, "head_channels": 1024, "roi_size": 7}


def initial_model(chosen: Mapping[str, Any], classes: Sequence[str], weights: str | None) -> FasterRCNN:
    """`chosen` holds only the `model.*` keys that the user, or the preset they named, has set."""
    config = model_config(chosen)
    chosen = {"contrast": "stretch"} | {key: value for key, value in chosen.items() if value is not None}
    weights = best_weights_for(config) if weights == "auto" else weights
    if weights is None:
        if "frozen_bn" in (config.norm, config.head_norm):
            raise UserError("frozen_bn needs pretrained statistics. Set weights=imagenet, or model.norm=gn.")
        return make_detector(_defaults(config, pretrained=False) | chosen, classes)

    path = _locate(weights, config)
    source = read_file(path)
    if not isinstance(source, Checkpoint) and is_torchvision_detector(source):
        source, chosen = from_state_dict(source, path), {"backbone": config.backbone} | chosen
    if isinstance(source, Checkpoint):
        stored = to_dict(source.config)
        # If no model was named, it is the checkpoint's.
        inherited = {key: stored[key] for key in _CONVENTIONS} if "backbone" in chosen else stored
        model = make_detector(inherited | chosen, classes)
        load_weights(model, with_new_stages(model, with_new_offsets(model, with_new_rows(model, source))), weights)
        return model

    pretrained = config.from_timm or any(name.endswith("running_var") for name in source)
    model = make_detector(_defaults(config, pretrained) | chosen, classes)
    if any(name.startswith("box_head.") for name in source):  # our own model's state dict
        load_weights(model, with_new_stages(model, with_new_offsets(model, source)), weights)
    elif config.from_timm:
        load_weights(model.backbone.body, timm_features(config.backbone, path).state_dict(), weights)
    else:
        state = {name: tensor for name, tensor in source.items() if not name.startswith("fc.")}
        load_weights(model.backbone, with_new_offsets(model.backbone, state), weights)
    return model


def best_weights_for(config: ModelConfig) -> str | None:
    """What `weights=auto` means."""
    if _fits_coco(config):
        return "coco"
    return "imagenet" if _imagenet_name(config) else None


def _defaults(config: ModelConfig, pretrained: bool) -> dict[str, Any]:
    """The keys that depend on the backbone and on whether it has weights, where the heads are new."""
    keys: dict[str, Any] = {"norm": "gn", "frozen_stages": 0}
    if config.from_timm:
        card = timm_card(config.backbone)
        keys |= {"norm": "bn", "image_mean": card.mean, "image_std": card.std}
    if pretrained:
        keys |= {"norm": "frozen_bn", "frozen_stages": 2}
    if config.version == 2:
        keys["head_norm"] = "gn" if (config.norm or keys["norm"]) == "gn" else "bn"
    return keys


def _fits_coco(config: ModelConfig) -> bool:
    return all(getattr(config, key) == value for key, value in _COCO_SHAPE.items())


def _imagenet_name(config: ModelConfig) -> str | None:
    """The backbone's ImageNet weights on the Hugging Face hub."""
    if config.from_timm:
        return timm_card(config.backbone).hf_hub_id
    has_weights = config.stem_channels == 64 and config.backbone not in ("resnet10", "custom")
    return f"timm/{config.backbone}.a1_in1k" if has_weights else None


def _locate(weights: str, config: ModelConfig) -> Path:
    if weights == "coco":
        if not _fits_coco(config):
            raise UserError("weights=coco fits only model=r50_fpn and its variants. Set weights=imagenet or null.")
        return download.from_torchvision_url(COCO_WEIGHTS[config.version].url, weights)
    if weights_file(Path(weights)).is_file():
        return weights_file(Path(weights))
    if not re.fullmatch(r"imagenet|(timm|torchvision)/[\w.-]+", weights):
        raise UserError(
            f"weights: {weights} is not a file.\nIt takes a file, coco, imagenet, null, "
            "or a name like timm/resnet50.a1_in1k or torchvision/IMAGENET1K_V1."
        )
    imagenet = _imagenet_name(config)
    if imagenet is None or (config.from_timm and weights.startswith("torchvision/")):
        raise UserError(f"There are no weights '{weights}' for this {config.backbone}. Set weights=null.")
    if not weights.startswith("torchvision/"):
        return download.from_hub(imagenet if weights == "imagenet" else weights)
    known = {f"torchvision/{entry.name}": entry.url for entry in torchvision.models.get_model_weights(config.backbone)}
    if weights not in known:
        raise UserError(f"weights: for {config.backbone} there are {' and '.join(known)}, but no {weights}.")
    return download.from_torchvision_url(known[weights], weights)
