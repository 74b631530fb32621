"""torchvision's Faster R-CNN, Mask R-CNN and Keypoint R-CNN, as a model or as a state dict, in our form."""

import copy
import hashlib
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchvision import ops
from torchvision.models import detection, resnet

from detector.config.keys import from_dict
from detector.config.model import COCO_KEYPOINTS, LEVELS, ModelConfig
from detector.errors import UserError
from detector.model.backbones.resnet import LAYOUTS
from detector.weights.checkpoint import Checkpoint, Weights

COCO_WEIGHTS = {  # by model.version
    1: detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1,
    2: detection.FasterRCNN_ResNet50_FPN_V2_Weights.COCO_V1,
}
COCO_MASK_WEIGHTS = {
    1: detection.MaskRCNN_ResNet50_FPN_Weights.COCO_V1,
    2: detection.MaskRCNN_ResNet50_FPN_V2_Weights.COCO_V1,
}
COCO_KEYPOINT_WEIGHTS = {1: detection.KeypointRCNN_ResNet50_FPN_Weights.COCO_V1}
COCO_CLASSES = list(COCO_WEIGHTS[1].meta["categories"][1:])  # 90 labels, of which ten are unused and named "N/A"
_CONVENTIONS = {"dcn_stages": [], "roi_aligned": False, "box_loss": "smooth_l1"}
# Before torchvision 0.13 the convolutions of the pyramid, the RPN and the mask head were not wrapped in a Sequential.
_RENAMES = {
    r"backbone\.body\.(.+)": r"backbone.\1",
    r"backbone\.fpn\.inner_blocks\.(\d)(?:\.0)?\.(weight|bias)": r"fpn.lateral.\1.\2",
    r"backbone\.fpn\.layer_blocks\.(\d)(?:\.0)?\.(weight|bias)": r"fpn.output.\1.\2",
    r"backbone\.fpn\.inner_blocks\.(\d)\.1\.(\w+)": r"fpn.lateral_norm.\1.\2",
    r"backbone\.fpn\.layer_blocks\.(\d)\.1\.(\w+)": r"fpn.output_norm.\1.\2",
    r"rpn\.head\.conv\.1\.0\.(weight|bias)": r"rpn.conv2.\1",
    r"roi_heads\.box_head\.([0-3])\.0\.weight": r"roi_heads.stages.0.convs.\1.weight",
    r"roi_heads\.box_head\.([0-3])\.1\.(\w+)": r"roi_heads.stages.0.norms.\1.\2",
    r"rpn\.head\.conv(?:\.0\.0)?\.(weight|bias)": r"rpn.conv.\1",
    r"rpn\.head\.(cls_logits|bbox_pred)\.(weight|bias)": r"rpn.\1.\2",
    r"roi_heads\.box_head\.(?:fc6|5)\.(weight|bias)": r"roi_heads.stages.0.fc1.\1",
    r"roi_heads\.box_head\.fc7\.(weight|bias)": r"roi_heads.stages.0.fc2.\1",
    r"roi_heads\.box_predictor\.cls_score\.(weight|bias)": r"roi_heads.stages.0.classifier.\1",
    r"roi_heads\.box_predictor\.bbox_pred\.(weight|bias)": r"roi_heads.stages.0.regressor.\1",
    r"roi_heads\.mask_head\.([0-3])\.0\.(weight|bias)": r"heads.masks.convs.\1.\2",
    r"roi_heads\.mask_head\.([0-3])\.1\.(\w+)": r"heads.masks.norms.\1.\2",
    **{rf"roi_heads\.mask_head\.mask_fcn{n + 1}\.(weight|bias)": rf"heads.masks.convs.{n}.\1" for n in range(4)},
    r"roi_heads\.mask_predictor\.conv5_mask\.(weight|bias)": r"heads.masks.upsample.\1",
    r"roi_heads\.mask_predictor\.mask_fcn_logits\.(weight|bias)": r"heads.masks.predictor.\1",
    r"roi_heads\.keypoint_predictor\.kps_score_lowres\.(weight|bias)": r"heads.keypoints.predictor.\1",
}


def is_torchvision_detector(weights: Weights) -> bool:
    is_ours = any(name.startswith("fpn.") for name in weights)  # theirs lies in the backbone
    return not is_ours and any(name.startswith(("roi_heads.", "backbone.body.")) for name in weights)


def convert_weights(weights: Weights, source: object) -> Weights:
    ours = {rename(name, source): tensor for name, tensor in weights.items()}
    try:
        for kind in ("weight", "bias"):
            logits, deltas = ours.pop(f"rpn.cls_logits.{kind}"), ours.pop(f"rpn.bbox_pred.{kind}")
            ours[f"rpn.predictor.{kind}"] = torch.cat([logits[:, None], deltas.unflatten(0, (-1, 4))], 1).flatten(0, 1)
            regressor = f"roi_heads.stages.0.regressor.{kind}"
            ours[regressor] = ours[regressor][4:]  # the background's box is never used
            if (predictor := f"heads.masks.predictor.{kind}") in ours:
                ours[predictor] = ours[predictor][1:]  # nor is its mask
        by_channel = ours["roi_heads.stages.0.fc1.weight"].unflatten(1, (len(ours["rpn.conv.weight"]), -1))
    except KeyError as error:
        raise UserError(f"{source} is not a whole Faster R-CNN with FPN: it has nothing for {error}.") from error
    ours["roi_heads.stages.0.fc1.weight"] = by_channel.transpose(1, 2).flatten(1)
    return ours


def rename(name: str, source: object) -> str:
    for pattern, replacement in _RENAMES.items():
        if match := re.fullmatch(pattern, name):
            return match.expand(replacement)
    if match := re.fullmatch(r"roi_heads\.keypoint_head\.(\d*[02468])\.(weight|bias)", name):  # ReLUs lie between
        return f"heads.keypoints.convs.{int(match[1]) // 2}.{match[2]}"
    supported = "fasterrcnn_resnet50_fpn, maskrcnn_resnet50_fpn, their v2s and keypointrcnn_resnet50_fpn"
    raise UserError(f"{source} has '{name}'. Only the architectures of {supported} are supported.")


def from_state_dict(weights: Weights, path: Path) -> Checkpoint:
    """What a state dict does not say is taken from `fasterrcnn_resnet50_fpn`'s defaults."""
    ours = convert_weights(weights, path)
    values = {**_CONVENTIONS, **_architecture(ours, path), "norm": "frozen_bn", "frozen_stages": 2}
    if values["version"] == 2:
        values["head_norm"] = "frozen_bn"
    elif _is_coco_release(path):
        values["norm_eps"] = 0.0  # they were trained before torchvision's FrozenBatchNorm had one
    return _checkpoint(values, ours, None)


def from_model(model: Any, classes: list[str] | None) -> Checkpoint:
    _refuse_other_architectures(model)
    source, rpn, heads, transform = "The torchvision model", model.rpn, model.roi_heads, model.transform
    weights = convert_weights(dict(model.state_dict()), source)
    norm = model.backbone.body.bn1
    if len(transform.min_size) > 1:
        warnings.warn(f"Of min_size={transform.min_size} only the last is kept; see augment.scales.", stacklevel=3)
    values = {
        **_CONVENTIONS,
        **_architecture(weights, source),
        "norm": "bn" if isinstance(norm, nn.BatchNorm2d) else "frozen_bn",
        "norm_eps": norm.eps,
        "frozen_stages": _frozen_stages(model.backbone.body),
        "frozen_statistics": not isinstance(norm, nn.BatchNorm2d) or (model.training and not norm.training),
        "min_size": transform.min_size[-1],
        "max_size": transform.max_size,
        "image_mean": [float(value) for value in transform.image_mean],
        "image_std": [float(value) for value in transform.image_std],
        "score_threshold": heads.score_thresh,
        "nms_iou": heads.nms_thresh,
        "max_detections": heads.detections_per_img,
        "anchor_sizes": [float(sizes[0]) for sizes in rpn.anchor_generator.sizes],
        "anchor_ratios": [float(ratio) for ratio in rpn.anchor_generator.aspect_ratios[0]],
        "rpn_nms_iou": rpn.nms_thresh,
        "roi_sampling_ratio": max(0, heads.box_roi_pool.sampling_ratio),
    }
    for mode in ("train", "test"):
        twin = copy.copy(rpn)
        twin.training = mode == "train"
        values |= {f"{mode}_candidates": twin.pre_nms_top_n(), f"{mode}_proposals": twin.post_nms_top_n()}
    if values["version"] == 2:
        values["head_norm"] = "bn" if isinstance(heads.box_head[0][1], nn.BatchNorm2d) else "frozen_bn"
    for prefix, stage in (("rpn", rpn), ("roi", heads)):
        values[f"{prefix}_negative_iou"] = stage.proposal_matcher.low_threshold
        values[f"{prefix}_positive_iou"] = stage.proposal_matcher.high_threshold
        values[f"{prefix}_samples"] = stage.fg_bg_sampler.batch_size_per_image
        values[f"{prefix}_positive_fraction"] = stage.fg_bg_sampler.positive_fraction
    if values.get("keypoints"):
        values["keypoint_samples"] = max(1, int(values["roi_samples"] * values["roi_positive_fraction"]))
    return _checkpoint(values, weights, classes)


def numbered_classes(count: int) -> list[str]:
    """The names of classes that came without any."""
    return [str(label) for label in range(1, count + 1)]


def _checkpoint(values: dict[str, Any], weights: Weights, classes: list[str] | None) -> Checkpoint:
    count = len(weights["roi_heads.stages.0.classifier.weight"]) - 1
    if not classes and count == 1 and values.get("keypoint_names") == COCO_KEYPOINTS:
        classes = COCO_CLASSES[:1]
    classes = classes or (COCO_CLASSES if count == len(COCO_CLASSES) else numbered_classes(count))
    if len(classes) != count:
        raise UserError(f"The model has {count} classes besides the background, but classes lists {len(classes)}.")
    return Checkpoint(from_dict(ModelConfig, values, "model."), classes, list(range(1, count + 1)), weights)


def _architecture(weights: Weights, source: object) -> dict[str, Any]:
    blocks = tuple(
        sum(bool(re.fullmatch(rf"backbone\.layer{n}\.\d+\.conv1\.weight", key)) for key in weights) for n in "1234"
    )
    layout = blocks, "backbone.layer1.0.conv3.weight" in weights
    backbone = next((name for name, known in LAYOUTS.items() if known == layout), None)
    if backbone is None:
        raise UserError(f"{source} has a backbone that is none of {', '.join(LAYOUTS)}.")
    head_channels, pooled = weights["roi_heads.stages.0.fc1.weight"].shape
    channels = len(weights["rpn.conv.weight"])
    roi_size = round((pooled / channels) ** 0.5)
    sizes = {"fpn_channels": channels, "head_channels": head_channels, "roi_size": roi_size}
    sizes |= _keypoint_keys(weights)
    version = 2 if "roi_heads.stages.0.convs.0.weight" in weights else 1
    has_masks = "heads.masks.predictor.weight" in weights
    return {"backbone": backbone, "version": version, "masks": has_masks, "aligned_masks": not has_masks, **sizes}


def _keypoint_keys(weights: Weights) -> dict[str, Any]:
    if "heads.keypoints.predictor.bias" not in weights:
        return {}
    count = len(weights["heads.keypoints.predictor.bias"])
    biases = (weights.get(f"heads.keypoints.convs.{n}.bias") for n in range(len(weights)))
    return {
        "keypoints": True,
        "keypoint_names": COCO_KEYPOINTS if count == len(COCO_KEYPOINTS) else numbered_classes(count),
        "keypoint_convs": [len(bias) for bias in biases if bias is not None],
        "keypoint_samples": 128,
    }


def _frozen_stages(body: Any) -> int:
    stages = [body.conv1, body.layer1, body.layer2, body.layer3, body.layer4]
    return next((i for i, stage in enumerate(stages) if any(p.requires_grad for p in stage.parameters())), len(stages))


def _is_coco_release(path: Path) -> bool:
    """By its name, or by the start of its SHA-256, which is part of that name."""
    releases = [Path(weights[1].url) for weights in (COCO_WEIGHTS, COCO_MASK_WEIGHTS, COCO_KEYPOINT_WEIGHTS)]
    if any(path.name == release.name for release in releases):
        return True
    return hashlib.sha256(path.read_bytes()).hexdigest().startswith(tuple(release.stem[-8:] for release in releases))


def _refuse_other_architectures(model: Any) -> None:
    def require(condition: object, what: str) -> None:
        if not condition:
            raise UserError(f"This torchvision model cannot be converted: {what}.")

    def require_type(name: str, *kinds: type) -> None:
        found = type(model.get_submodule(name))
        require(found in kinds, f"{name or 'it'} is a {found.__name__}, not a {kinds[0].__name__}")

    require(isinstance(model, nn.Module), f"it is a {type(model).__name__}, not a FasterRCNN")
    require_type("", detection.FasterRCNN, detection.MaskRCNN, detection.KeypointRCNN)
    require_type("backbone", detection.backbone_utils.BackboneWithFPN)
    require_type("roi_heads.box_head", detection.faster_rcnn.TwoMLPHead, detection.faster_rcnn.FastRCNNConvFCHead)
    require_type("roi_heads.box_predictor", detection.faster_rcnn.FastRCNNPredictor)
    require_type("roi_heads.box_roi_pool", ops.MultiScaleRoIAlign)
    require_type("rpn.head", detection.rpn.RPNHead)
    require_type("rpn.anchor_generator", detection.anchor_utils.AnchorGenerator)
    require_type("backbone.fpn.extra_blocks", ops.feature_pyramid_network.LastLevelMaxPool)
    body, anchors, pool = model.backbone.body, model.rpn.anchor_generator, model.roi_heads.box_roi_pool
    require(list(body.return_layers) == [f"layer{n}" for n in "1234"], "backbone is not a ResNet's layer1 to layer4")
    require_type("backbone.body.bn1", ops.FrozenBatchNorm2d, nn.BatchNorm2d)
    containers = (nn.Sequential, resnet.BasicBlock, resnet.Bottleneck, nn.ReLU, nn.MaxPool2d)
    for name, module in list(body.named_modules(prefix="backbone.body"))[1:]:
        require_type(name, nn.Conv2d, type(body.bn1), *containers)
        if isinstance(module, nn.Conv2d):
            require(module.dilation == (1, 1) and module.groups == 1, f"{name} is dilated or grouped")
        elif not isinstance(module, containers):
            require(module.eps == body.bn1.eps, f"{name} has another eps than bn1")
    in_heads = [*model.backbone.fpn.modules(), *model.roi_heads.modules()]
    head_norms = {(type(module), module.eps) for module in in_heads if hasattr(module, "eps")}
    allowed = [{(kind, body.bn1.eps)} for kind in (ops.FrozenBatchNorm2d, nn.BatchNorm2d)]
    require(not head_norms or head_norms in allowed, "its heads' norms are not all one BatchNorm with bn1's eps")
    require(len(anchors.sizes) == LEVELS and {*map(len, anchors.sizes)} == {1}, "it has not one anchor size per level")
    require(len({*map(tuple, anchors.aspect_ratios)}) == 1, "its anchors' aspect_ratios differ between levels")
    require(list(pool.featmap_names) == list(body.return_layers.values()), "box_roi_pool does not use all four levels")
    require((pool.canonical_scale, pool.canonical_level) == (224, 4), "box_roi_pool has its own canonical scale")
    require(pool.output_size[0] == pool.output_size[1], "box_roi_pool's output is not square")
    for kind in ("mask", "keypoint"):
        if getattr(model.roi_heads, f"has_{kind}")():
            package, title = getattr(detection, f"{kind}_rcnn"), kind.title()
            require_type(f"roi_heads.{kind}_roi_pool", ops.MultiScaleRoIAlign)
            require_type(f"roi_heads.{kind}_head", getattr(package, f"{title}RCNNHeads"))
            require_type(f"roi_heads.{kind}_predictor", getattr(package, f"{title}RCNNPredictor"))
            own_pool = getattr(model.roi_heads, f"{kind}_roi_pool")
            require(tuple(own_pool.output_size) == (14, 14), f"{kind}_roi_pool's output is not 14 x 14")
            for name in ("featmap_names", "sampling_ratio", "canonical_scale", "canonical_level"):
                require(getattr(own_pool, name) == getattr(pool, name), f"{kind}_roi_pool has its own {name}")
            layers = getattr(model.roi_heads, f"{kind}_head").modules()
            require(all(getattr(layer, "dilation", (1, 1)) == (1, 1) for layer in layers), f"{kind}_head is dilated")
    if model.roi_heads.has_keypoint():
        require(model.roi_heads.keypoint_predictor.up_scale == 2, "keypoint_predictor's up_scale is not 2")
    require(tuple(model.roi_heads.box_coder.weights) == (10, 10, 5, 5), "bbox_reg_weights is not (10, 10, 5, 5)")
    require(model.rpn.score_thresh == 0, "rpn_score_thresh is not 0")
    require(model.transform.fixed_size is None, "its transform has a fixed_size")
    require(model.transform.size_divisible == 32, "its transform's size_divisible is not 32")
