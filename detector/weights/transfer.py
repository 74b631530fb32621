"""Fitting weights from another task to a model: other classes and anchors, deformable layers, more box stages."""

from collections.abc import Sequence

import torch
from torch import nn

from detector.model.faster_rcnn import FasterRCNN
from detector.model.layers import DeformableConv
from detector.runtime.log import log
from detector.weights.checkpoint import Checkpoint, Weights


def with_new_stages(model: FasterRCNN, state: Weights) -> Weights:
    """A box stage that `state` lacks starts as a copy of the first, and moves boxes as that does."""
    state, first = dict(state), {name: tensor for name, tensor in state.items() if name.startswith("box_head.")}
    for index, stage in enumerate(model.stages[1:]):
        growth = stage.delta_weights[0] / model.box_head.delta_weights[0]
        for name, tensor in first.items():
            copy = tensor * growth if name.startswith("box_head.regressor.") else tensor
            state.setdefault(name.replace("box_head", f"later_stages.{index}"), copy)
    return state


def with_new_rows(model: FasterRCNN, source: Checkpoint) -> Weights:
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

    shared = model.config.shared_regressor
    for name in [name for name in state if ".regressor." in name and shared != source.config.shared_regressor]:
        # One regressor starts as the mean of the classes' own, and each of those as a copy of the one.
        rows = state[name]
        state[name] = rows.unflatten(0, (-1, 4)).mean(0) if shared else torch.cat([rows] * len(source.classes))
    if model.classes != source.classes:
        for stage in ["box_head", *(f"later_stages.{index}" for index in range(len(model.later_stages)))]:
            rearrange(f"{stage}.classifier", [None, *source.classes], [None, *model.classes])
            if not shared:
                rearrange(f"{stage}.regressor", source.classes, model.classes)
        new = [name for name in model.classes if name not in source.classes]
        kept = [name for name in model.classes if name in source.classes]
        log.info(f"Classes kept from the weights: {_some(kept)}. Started afresh: {_some(new)}.")
    old_ratios, ratios = source.config.anchor_ratios, model.config.anchor_ratios
    if len(old_ratios) != len(ratios):
        rearrange("rpn.predictor", old_ratios, ratios)
        log.info(f"Anchor ratios started afresh: {_some([str(ratio) for ratio in ratios if ratio not in old_ratios])}.")
    return state


def with_new_offsets(module: nn.Module, state: Weights) -> Weights:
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
