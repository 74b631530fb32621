"""Fitting weights from another task to a model: other classes and anchors, deformable layers, more stages, masks."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detector.model.faster_rcnn import FasterRCNN
from detector.model.heads.deformable_pooler import DeformablePooler
from detector.model.layers.conv_linear import DeformableConv
from detector.runtime.log import log
from detector.weights.checkpoint import Checkpoint, Weights, without_mask_head
from detector.weights.torchvision_import import COCO_CLASSES

# Trained logits sum to about zero, so the more classes lose on a box, the higher the background's logit is. Beside
# that of COCO's 80, a freshly drawn row would all but rule its class out. Beside that of a few, it learns faster.
_MANY_CLASSES = 20
_NEW_CLASS_ODDS = 1 / 3  # of all new classes together, against the background
_MASK_PREDICTOR = "mask_head.predictor"


def with_new_stages(model: FasterRCNN, state: Weights) -> Weights:
    """Return `state` with the box stages that it lacks. Each starts as a copy of the first, and moves boxes alike."""
    state, first = dict(state), {name: tensor for name, tensor in state.items() if name.startswith("box_head.")}
    for index, stage in enumerate(model.stages[1:]):
        growth = stage.delta_weights[0] / model.box_head.delta_weights[0]
        for name, tensor in first.items():
            copy = tensor * growth if name.startswith("box_head.regressor.") else tensor
            state.setdefault(name.replace("box_head", f"later_stages.{index}"), copy)
    return state


def with_mask_head(model: FasterRCNN, state: Weights) -> Weights:
    """Return `state` with a mask head if and only if the model has one. One that it lacks starts afresh."""
    without_head = without_mask_head(state)
    has_head = len(without_head) < len(state)
    if has_head and not model.config.masks:
        log.info("The weights' mask head is left out. model.masks=true keeps it.")
        return without_head
    if model.config.masks and not has_head:
        log.info("The weights have no mask head, so it starts afresh.")
        return state | model.mask_head.state_dict(prefix="mask_head.")
    return state


def with_new_rows(model: FasterRCNN, source: Checkpoint) -> Weights:
    """Return the source's weights, with the output layers' rows rearranged for the model's classes and anchors."""
    state, fresh = dict(source.weights), model.state_dict()

    def rearrange(layer: str, old_count: int, old_places: Sequence[int | None]) -> None:
        """Give the layer a group of rows for each of `old_places`: the source's group, or for None a fresh one."""
        for name in (f"{layer}.weight", f"{layer}.bias"):
            if name not in state or name not in fresh or state[name].shape[1:] != fresh[name].shape[1:]:
                continue  # a mask head that one side lacks, or else load_weights names it
            old_rows = state[name].unflatten(0, (old_count, -1))
            rows = fresh[name].clone().unflatten(0, (len(old_places), -1))
            for place, old_place in enumerate(old_places):
                if old_place is not None:
                    rows[place] = old_rows[old_place]
            state[name] = rows.flatten(0, 1)

    is_shared = model.config.shared_regressor
    if is_shared != source.config.shared_regressor:
        by_class = [name for name in state if ".regressor." in name or name.startswith(f"{_MASK_PREDICTOR}.")]
        state |= {name: _convert_class_rows(state[name], source.classes, is_shared) for name in by_class}

    if model.classes != source.classes:
        old_places = _match_classes(model.classes, source.classes)
        copies_background = len(source.classes) >= _MANY_CLASSES
        label_for_new = 0 if copies_background else None
        old_labels = [0, *(label_for_new if place is None else place + 1 for place in old_places)]
        for stage in ["box_head", *(f"later_stages.{index}" for index in range(len(model.later_stages)))]:
            rearrange(f"{stage}.classifier", 1 + len(source.classes), old_labels)
            if copies_background and (bias := f"{stage}.classifier.bias") in state:
                state[bias] = state[bias] + _log_odds_of_new_classes(old_places)
            if not is_shared:
                rearrange(f"{stage}.regressor", len(source.classes), old_places)
        if not is_shared:
            rearrange(_MASK_PREDICTOR, len(source.classes), old_places)
        kept = [name for name, place in zip(model.classes, old_places) if place is not None]
        new = [name for name, place in zip(model.classes, old_places) if place is None]
        log.info(f"Classes kept from the weights: {_some(kept)}. Started afresh: {_some(new)}.")

    old_ratios, ratios = source.config.anchor_ratios, model.config.anchor_ratios
    if model.config.first_stage != source.config.first_stage:
        state = {name: one for name, one in state.items() if not name.startswith("rpn.")}
        state |= model.rpn.state_dict(prefix="rpn.")
        log.info(
            f"The first stage starts afresh. model.first_stage={source.config.first_stage} keeps the weights' own."
        )
    elif model.config.first_stage == "rpn" and len(old_ratios) != len(ratios):
        old_places = [old_ratios.index(ratio) if ratio in old_ratios else None for ratio in ratios]
        rearrange("rpn.predictor", len(old_ratios), old_places)
        log.info(f"Anchor ratios started afresh: {_some([str(ratio) for ratio in ratios if ratio not in old_ratios])}.")
    return state


def _match_classes(classes: Sequence[str], old_classes: Sequence[str]) -> list[int | None]:
    """Return each class's place in `old_classes`, or None. Failing an exact match, Teddy_Bear matches teddy bear."""

    def simplified(name: str) -> str:
        return re.sub(r"[_-]", " ", name.casefold())

    exact = {old_classes[place]: place for place in _trained_classes(old_classes)}
    similar = {simplified(name): place for name, place in exact.items()}
    return [exact.get(name, similar.get(simplified(name))) for name in classes]


def _trained_classes(classes: Sequence[str]) -> list[int]:
    """Return the places of all classes but COCO's unused ones, whose rows never saw an object."""
    is_coco = list(classes) == COCO_CLASSES
    return [place for place, name in enumerate(classes) if not (is_coco and name == "N/A")]


def _convert_class_rows(rows: Tensor, classes: Sequence[str], to_shared: bool) -> Tensor:
    """Return the mean of the classes' own rows of a layer, or else a copy of the shared ones for each class."""
    if to_shared:
        return rows.unflatten(0, (len(classes), -1))[_trained_classes(classes)].mean(0)
    return torch.cat([rows] * len(classes))


def _log_odds_of_new_classes(old_places: Sequence[int | None]) -> Tensor:
    """Return what to add to the bias of a classifier in which each new class has a copy of the background's row.

    The class then has a fixed share of the background's probability, and kept classes still win on their objects.
    """
    is_new = torch.tensor([False, *(place is None for place in old_places)])
    return torch.where(is_new, (_NEW_CLASS_ODDS / is_new.sum()).log(), 0)


def with_new_offsets(module: nn.Module, state: Weights) -> Weights:
    """Return `state` with plain convolutions and pooling made into deformable ones with the same output."""
    state, added = dict(state), 0
    for name, layer in module.named_modules():
        plain = f"{name}.weight" in state and f"{name}.conv_offset_mask.weight" not in state
        if isinstance(layer, DeformableConv) and plain:
            state |= layer.conv_offset_mask.state_dict(prefix=f"{name}.conv_offset_mask.")
            if layer.version == 2:
                state[f"{name}.weight"] = 2 * state[f"{name}.weight"]  # the mask starts at 0.5
            added += 1
        if isinstance(layer, DeformablePooler) and f"{name}.predictor.weight" not in state:
            state |= layer.state_dict(prefix=f"{name}.")
            log.info("RoI pooling is now deformable, starting from zero offsets.")
    if added:
        log.info(f"{added} convolutions are now deformable, starting from zero offsets.")
    return state


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "") or "none"
