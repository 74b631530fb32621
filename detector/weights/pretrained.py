"""Where training starts: the weights that `weights=` names, the keys that come with them, and loading them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import torchvision
from torch import nn

from detector.config.command_keys import refuse_idle_keys
from detector.config.composer import compose
from detector.config.keys import as_typed, to_dict
from detector.config.layers import Resolved, model_layer
from detector.config.model import SHAPE_KEYS, TRAINING_KEYS, ModelConfig
from detector.config.training import RunConfig
from detector.errors import UserError
from detector.model.backbones.timm_backbone import timm_card
from detector.model.faster_rcnn import FasterRCNN
from detector.runtime.log import log
from detector.weights import download
from detector.weights.checkpoint import Checkpoint, Weights, load_weights, read_file, take_backbone, weights_file
from detector.weights.torchvision_import import (
    COCO_KEYPOINT_WEIGHTS,
    COCO_MASK_WEIGHTS,
    COCO_WEIGHTS,
    from_state_dict,
    is_torchvision_detector,
)
from detector.weights.transfer import with_new_bands, with_new_offsets, with_new_parts, with_new_rows

# What torchvision trains with. Its state dict holds none of this, nor sizes, anchors or caps.
_CONVENTIONS = ["norm", "head_norm", "norm_eps", "frozen_stages", "image_mean", "image_std"]
_CONVENTIONS += ["roi_aligned", "roi_sampling_ratio", "aligned_masks", "keypoint_convs", "keypoint_names"]
_FROM_DATA = ("keypoint_names", "keypoint_sigmas")  # a run takes them from its data, as it does the classes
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

    def decided_keys(self) -> dict[str, Any]:
        """Return the `model.*` keys that say what these weights are, whatever the recipe says."""
        if not isinstance(self.content, Checkpoint):
            return {}
        keys = to_dict(self.content.config)
        if self.from_torchvision:
            return {key: keys[key] for key in (*SHAPE_KEYS, "first_stage")}
        keys = {key: keys[key] for key in keys if key not in (*TRAINING_KEYS, *_FROM_DATA)}
        return keys | {"contrast": keys["contrast"] or "fixed"}

    def suggested_keys(self, config: ModelConfig) -> dict[str, Any]:
        """Return the `model.*` keys that suit these weights, where the recipe says nothing."""
        if not isinstance(self.content, Checkpoint):
            has_statistics = any(name.endswith("running_var") for name in self.content)
            pretrained = has_statistics or (config.from_timm and self.name is not None)
            return _keys_for_new_heads(config, pretrained) | {"contrast": "stretch"}
        keys = to_dict(self.content.config)
        return {key: keys[key] for key in _CONVENTIONS} | {"contrast": "stretch"} if self.from_torchvision else keys

    def load_into(self, model: FasterRCNN) -> None:
        content, config, backbone = self.content, model.config, model.backbone
        if self.name is None:
            return
        now, channels = to_dict(config), config.bands
        decided = [(key, old) for key, old in self.decided_keys().items() if key != "channels"]  # which the data sets
        if changes := [
            f"model.{key} from {as_typed(old)} to {as_typed(now[key])}" for key, old in decided if old != now[key]
        ]:
            log.info(f"The run does not start where the weights left off, since you change {', '.join(changes)}.")
        part: nn.Module = model
        if isinstance(content, Checkpoint):
            state = with_new_parts(model, with_new_rows(model, content))
        elif any(name.startswith("roi_heads.") for name in content):  # our own model's state dict
            state = with_new_parts(model, content)
        elif config.from_timm:
            part, state = backbone.get_submodule("body"), cast(Any, backbone).pretrained_state(self.path)
        else:
            state = {name: tensor for name, tensor in content.items() if not name.startswith("fc.")}
            part, state = backbone, with_new_offsets(backbone, state)
        load_weights(part, with_new_bands(part, state, channels), self.name)


def with_weights(resolved: Resolved[RunConfig]) -> tuple[Resolved[RunConfig], StartingWeights]:
    """Read the starting weights, and add the keys that they bring."""
    resolved = _with_weights_name(resolved)
    weights, recipe = StartingWeights.read(resolved.config.weights, resolved.config.model), resolved.layers.recipe
    suggested = model_layer(weights.suggested_keys(resolved.config.model))
    keys = {key: suggested[key] for key in suggested if key not in recipe} | model_layer(weights.decided_keys())
    resolved = resolved.inheriting(keys)
    refuse_idle_keys(resolved.config, resolved.layers.typed)
    return resolved, weights


def with_local_weights(resolved: Resolved[RunConfig]) -> Resolved[RunConfig]:
    """Like `with_weights`, for a command that only looks at the config, and so downloads nothing."""
    if not needs_download(resolved.config):
        return with_weights(resolved)[0]
    resolved = _with_weights_name(resolved)
    refuse_idle_keys(resolved.config, resolved.layers.typed)
    return resolved


def needs_download(config: RunConfig) -> bool:
    name = _weights_name(config)
    return name is not None and not weights_file(Path(name)).is_file()


def initial_model(preset: str, keys: Mapping[str, Any], classes: Sequence[str], weights: str | None) -> FasterRCNN:
    """Build a model from a preset and `model.*` keys, of which `backbone` may be a module, and load the weights."""
    keys, backbone = take_backbone(keys)
    resolved = compose(RunConfig, {"weights": weights, "model": {"preset": preset, **keys}})
    resolved, start = with_weights(resolved.with_layers(typed=frozenset()))  # the caller's own parts may use any key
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


def _with_weights_name(resolved: Resolved[RunConfig]) -> Resolved[RunConfig]:
    """Settle `weights=auto`, and add what is known of the weights before they are read."""
    name = _weights_name(resolved.config)
    keys: dict[str, Any] = {"dcn_stages": []} if resolved.config.model.from_timm else {}  # timm's have no such stages
    if name == "coco":
        keys |= _COCO_SHAPE | {"first_stage": "rpn"}
    return resolved.inheriting({"weights": name} | model_layer(keys))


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
        by_version = by_version | COCO_KEYPOINT_WEIGHTS if config.keypoints else by_version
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


def starting_classes(config: RunConfig) -> list[str]:
    """Return the classes of the checkpoint that `weights=` names, if `data.classes` may want to keep some."""
    path = weights_file(Path(config.weights or ""))
    content = read_file(path) if config.data.classes and path.is_file() else None
    return content.classes if isinstance(content, Checkpoint) else []
