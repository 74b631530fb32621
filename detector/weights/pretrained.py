"""Where training starts: the weights that `weights=` names, the keys that come with them, and loading them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torchvision

from detector.config.keys import to_dict
from detector.config.layers import Layers, Resolved, model_layer, resolve
from detector.config.model import ModelConfig
from detector.config.training import RunConfig
from detector.errors import UserError
from detector.model.backbones.timm_backbone import timm_card, timm_features
from detector.model.faster_rcnn import FasterRCNN
from detector.weights import download
from detector.weights.checkpoint import Checkpoint, Weights, load_weights, read_file, take_backbone, weights_file
from detector.weights.torchvision_import import (
    COCO_MASK_WEIGHTS,
    COCO_WEIGHTS,
    from_state_dict,
    is_torchvision_detector,
)
from detector.weights.transfer import with_new_offsets, with_new_parts, with_new_rows

# What a detector's weights were trained with. These carry over to any model that starts from them.
_CONVENTIONS = ["norm", "head_norm", "norm_eps", "frozen_stages", "image_mean", "image_std", "contrast"]
_CONVENTIONS += ["version", "roi_aligned", "roi_sampling_ratio", "aligned_masks"]
_COCO_SHAPE = {"backbone": "resnet50", "stem_channels": 64, "fpn_channels": 256, "head_channels": 1024, "roi_size": 7}


@dataclass(frozen=True)
class StartingWeights:
    name: str | None  # as `weights=` gives it; None: from scratch
    path: Path = Path()
    content: Checkpoint | Weights = field(default_factory=dict)  # a whole detector, or bare tensors
    from_torchvision: bool = False

    @staticmethod
    def read(name: str | None, config: ModelConfig) -> "StartingWeights":
        """Read the weights, after downloading them if need be."""
        if name is None:
            if "frozen_bn" in (config.norm, config.head_norm):
                raise UserError("frozen_bn needs pretrained statistics. Set weights=imagenet, or model.norm=gn.")
            return StartingWeights(None)
        path = _locate(name, config)
        content = read_file(path)
        if not isinstance(content, Checkpoint) and is_torchvision_detector(content):
            return StartingWeights(name, path, from_state_dict(content, path), from_torchvision=True)
        return StartingWeights(name, path, content)

    def model_keys(self, config: ModelConfig, backbone_is_named: bool) -> dict[str, Any]:
        """Return the `model.*` keys that these weights bring. One of our files brings all, unless a model is named."""
        if not isinstance(self.content, Checkpoint):
            has_statistics = any(name.endswith("running_var") for name in self.content)
            pretrained = has_statistics or (config.from_timm and self.name is not None)
            return _keys_for_new_heads(config, pretrained) | {"contrast": "stretch"}
        keys = to_dict(self.content.config)
        keys["contrast"] = "stretch" if self.from_torchvision else keys["contrast"] or "fixed"  # as null reads
        return {key: keys[key] for key in _CONVENTIONS} if backbone_is_named or self.from_torchvision else keys

    def load_into(self, model: FasterRCNN) -> None:
        content, config, backbone = self.content, model.config, model.backbone
        if self.name is None:
            return
        if isinstance(content, Checkpoint):
            load_weights(model, with_new_parts(model, with_new_rows(model, content)), self.name)
        elif any(name.startswith("roi_heads.") for name in content):  # our own model's state dict
            load_weights(model, with_new_parts(model, content), self.name)
        elif config.from_timm:
            state = timm_features(config.backbone, self.path).state_dict()
            load_weights(backbone.get_submodule("body"), state, self.name)
        else:
            state = {name: tensor for name, tensor in content.items() if not name.startswith("fc.")}
            load_weights(backbone, with_new_offsets(backbone, state), self.name)


def with_weights(resolved: Resolved[RunConfig]) -> tuple[Resolved[RunConfig], StartingWeights]:
    """Read the starting weights, and add the layer of keys that they bring."""
    weights = StartingWeights.read(_weights_name(resolved.config), resolved.config.model)
    keys = weights.model_keys(resolved.config.model, backbone_is_named="model.backbone" in resolved.layers.given)
    return resolved.with_layers(weights=_implied_keys(resolved.config) | model_layer(keys)), weights


def with_local_weights(resolved: Resolved[RunConfig]) -> Resolved[RunConfig]:
    """Like `with_weights`, for a command that only looks at the config, and so downloads nothing."""
    if needs_download(resolved.config):
        return resolved.with_layers(weights=_implied_keys(resolved.config))
    return with_weights(resolved)[0]


def needs_download(config: RunConfig) -> bool:
    name = _weights_name(config)
    return name is not None and not weights_file(Path(name)).is_file()


def initial_model(keys: Mapping[str, Any], classes: Sequence[str], weights: str | None) -> FasterRCNN:
    """Build a model from `model.*` keys, of which `backbone` may be a module, and load the weights into it."""
    keys, backbone = take_backbone(keys)
    resolved, start = with_weights(resolve(RunConfig, Layers(user={"weights": weights, **model_layer(keys)})))
    model = FasterRCNN(resolved.config.model, classes, backbone)
    start.load_into(model)
    return model


def _weights_name(config: RunConfig) -> str | None:
    """Return `weights`, where auto is the first of coco, imagenet and null that fits the model."""
    if config.weights != "auto":
        return config.weights
    if _fits_coco(config.model):
        return "coco"
    return "imagenet" if _imagenet_name(config.model) else None


def _implied_keys(config: RunConfig) -> dict[str, Any]:
    """Return the keys that follow from the config alone. timm's backbones have no deformable stages."""
    return {"weights": _weights_name(config)} | ({"model.dcn_stages": []} if config.model.from_timm else {})


def _keys_for_new_heads(config: ModelConfig, pretrained: bool) -> dict[str, Any]:
    """Return the keys that depend on the backbone, and on whether it is pretrained."""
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
    """Return the name of the backbone's ImageNet weights on the Hugging Face hub."""
    if config.from_timm:
        return timm_card(config.backbone).hf_hub_id
    has_weights = config.stem_channels == 64 and config.backbone not in ("resnet10", "custom")
    return f"timm/{config.backbone}.a1_in1k" if has_weights else None


def _locate(weights: str, config: ModelConfig) -> Path:
    if weights == "coco":
        if not _fits_coco(config):
            raise UserError("weights=coco fits only model=r50_fpn and its variants. Set weights=imagenet or null.")
        by_version = COCO_MASK_WEIGHTS if config.masks else COCO_WEIGHTS
        return download.from_torchvision_url(by_version[config.version].url, weights)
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
