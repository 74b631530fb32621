"""Fitting weights from another task to a model: other classes and anchors, deformable layers, more stages, heads."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detector.datasets.skeletons import Skeleton
from detector.model.backbones.stem_bands import for_bands, stems
from detector.model.faster_rcnn import FasterRCNN
from detector.model.heads.pooler import DeformablePooler, Pooler
from detector.model.heads.roi_heads import RoIHeads
from detector.model.layers.conv_linear import DeformableConv
from detector.runtime.log import log
from detector.weights.checkpoint import Checkpoint, Weights, head_keys, head_title, without_heads
from detector.weights.torchvision_import import COCO_CLASSES

# Trained logits sum to about zero, so the more classes lose on a box, the higher the background's logit is. Beside
# that of COCO's 80, a freshly drawn row would all but rule its class out. Beside that of a few, it learns faster.
_MANY_CLASSES = 20
_NEW_CLASS_ODDS = 1 / 3  # of all new classes together, against the background
_FIRST_STAGE = "roi_heads.stages.0."
_ROWS_BY_CLASS = r"(roi_heads\.stages\.\d+\.regressor|heads\.masks\.predictor)\."  # unless `shared_regressor`


def with_new_parts(model: FasterRCNN, state: Weights) -> Weights:
    """Return `state` with the model's deformable layers, box stages and heads."""
    return _with_heads(model, _with_stages(model, with_new_offsets(model, state)))


def _with_stages(model: FasterRCNN, state: Weights) -> Weights:
    """Return `state` with the model's box stages. A new one starts as a copy of the first, and moves boxes alike."""
    assert isinstance(model.roi_heads, RoIHeads)
    first = {name.removeprefix(_FIRST_STAGE): one for name, one in state.items() if name.startswith(_FIRST_STAGE)}
    stages = model.roi_heads.stages
    places = {name: int(match[1]) for name in state if (match := re.match(r"roi_heads\.stages\.(\d+)\.", name))}
    state = {name: tensor for name, tensor in state.items() if places.get(name, 0) < len(stages)}
    if (count := 1 + max(places.values(), default=0)) != len(stages):
        change = "The later ones are left out" if count > len(stages) else "The new ones start as copies of the first"
        log.info(f"The model has {len(stages)} box stages, and the weights {count}. {change}.")
    if type(model.pooler) is Pooler and "roi_heads.pooler.predictor.weight" in state:
        state = {name: tensor for name, tensor in state.items() if not name.startswith("roi_heads.pooler.")}
        log.info("The offsets that the weights' RoI pooling has learnt are left out.")
    for index, stage in enumerate(stages):
        growth = stage.delta_weights[0] / stages[0].delta_weights[0]
        for name, tensor in first.items():
            copy = tensor * growth if name.startswith("regressor.") else tensor
            state.setdefault(f"roi_heads.stages.{index}.{name}", copy)
    return state


def _with_heads(model: FasterRCNN, state: Weights) -> Weights:
    """Return `state` with just the heads that the model has. One that it lacks starts afresh."""
    stored = head_keys(state)
    for key in sorted(stored - set(model.heads)):
        log.info(f"The weights' {head_title(key)} is left out. model.{key}=true keeps it.")
        state = without_heads(state, [key])
    for key, head in model.heads.items():
        if key not in stored:
            log.info(f"The weights have no {head_title(key)}, so it starts afresh.")
            state = state | head.state_dict(prefix=f"heads.{key}.")
    return state


def with_new_rows(model: FasterRCNN, source: Checkpoint) -> Weights:
    """Return the source's weights, with the output layers' rows rearranged for the model's classes and anchors."""
    state, fresh = dict(source.weights), model.state_dict()

    def rearrange(layer: str, old_count: int, old_places: Sequence[int | None]) -> None:
        """Give the layer a group of rows for each of `old_places`: the source's group, or for None a fresh one."""
        for name in (f"{layer}.weight", f"{layer}.bias"):
            if name not in state or name not in fresh or state[name].shape[1:] != fresh[name].shape[1:]:
                continue  # a part that one side lacks, or else load_weights names it
            old_rows = state[name].unflatten(0, (old_count, -1))
            rows = fresh[name].clone().unflatten(0, (len(old_places), -1))
            for place, old_place in enumerate(old_places):
                if old_place is not None:
                    rows[place] = old_rows[old_place]
            state[name] = rows.flatten(0, 1)

    def layers(pattern: str) -> list[str]:
        return sorted({match[1] for name in state if (match := re.match(pattern, name))})

    is_shared = model.config.shared_regressor
    if is_shared != source.config.shared_regressor:
        by_class = [name for name in state if re.match(_ROWS_BY_CLASS, name)]
        state |= {name: _convert_class_rows(state[name], source.classes, is_shared) for name in by_class}
        start = "the mean of the classes' own" if is_shared else "a copy of the shared one, for each class"
        log.info(f"The box regressor starts as {start}.")

    if model.classes != source.classes:
        old_places = match_classes(model.classes, source.classes)
        copies_background = len(source.classes) >= _MANY_CLASSES
        label_for_new = 0 if copies_background else None
        old_labels = [0, *(label_for_new if place is None else place + 1 for place in old_places)]
        for classifier in layers(r"(roi_heads\.stages\.\d+\.classifier)\."):
            rearrange(classifier, 1 + len(source.classes), old_labels)
            if copies_background and (bias := f"{classifier}.bias") in state.keys() & fresh.keys():
                state[bias] = state[bias] + _log_odds_of_new_classes(old_places)
        for layer in [] if is_shared else layers(_ROWS_BY_CLASS):
            rearrange(layer, len(source.classes), old_places)
        kept = [name for name, place in zip(model.classes, old_places) if place is not None]
        new = [name for name, place in zip(model.classes, old_places) if place is None]
        log.info(f"Classes kept from the weights: {_some(kept)}. Started afresh: {_some(new)}.")

    if model.config.keypoints and source.config.keypoints:
        state |= _predictor_for_points(state, fresh, model.config.point_names, source.config.point_names)

    old_ratios, ratios = source.config.anchor_ratios, model.config.anchor_ratios
    if model.config.first_stage != source.config.first_stage:
        state = {name: one for name, one in state.items() if not name.startswith("rpn.")}
        state |= {name: one for name, one in fresh.items() if name.startswith("rpn.")}
        log.info(
            f"The first stage starts afresh. model.first_stage={source.config.first_stage} keeps the weights' own."
        )
    elif model.config.first_stage == "dense" and model.config.dense_stride < source.config.dense_stride:
        log.info(f"The pyramid's levels below stride {source.config.dense_stride} start afresh.")
    elif model.config.first_stage == "rpn" and len(old_ratios) != len(ratios):
        old_places = [old_ratios.index(ratio) if ratio in old_ratios else None for ratio in ratios]
        rearrange("rpn.predictor", len(old_ratios), old_places)
        log.info(f"Anchor ratios started afresh: {_some([str(ratio) for ratio in ratios if ratio not in old_ratios])}.")
    return state


def _predictor_for_points(
    state: Weights, fresh: Weights, names: tuple[str, ...], old_names: tuple[str, ...]
) -> Weights:
    """Return the keypoint head's last layer, with the source's weights for each point that it knows."""
    layer, places = "heads.keypoints.predictor", torch.from_numpy(Skeleton(names).places_among(old_names))
    weight, bias, is_kept = fresh[f"{layer}.weight"].clone(), fresh[f"{layer}.bias"].clone(), places >= 0
    if names == old_names or len(weight) != len(state[f"{layer}.weight"]):
        return {}
    weight[:, is_kept] = state[f"{layer}.weight"][:, places[is_kept]].to(weight.dtype)
    bias[is_kept] = state[f"{layer}.bias"][places[is_kept]].to(bias.dtype)
    kept = [name for name, place in zip(names, places.tolist()) if place >= 0]
    new = [name for name in names if name not in kept]
    log.info(f"Keypoints kept from the weights: {_some(kept)}. Started afresh: {_some(new)}.")
    return {f"{layer}.weight": weight, f"{layer}.bias": bias}


def match_classes(classes: Sequence[str], old_classes: Sequence[str]) -> list[int | None]:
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


def with_new_bands(module: nn.Module, state: Weights, channels: int) -> Weights:
    """Return `state` with stems that take so many bands."""
    names = (f"{name}.weight" for name in stems(module, channels))
    old = {name: state[name] for name in names if name in state and state[name].shape[1:2] not in ((), (channels,))}
    for count in {weight.shape[1] for weight in old.values()}:
        fate = "The new ones start at zero" if channels > count else "The first keep their weights"
        log.info(f"The model takes {channels} bands, and the weights {count}. {fate}.")
    return state | {name: for_bands(weight, channels) for name, weight in old.items()}


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "") or "none"
