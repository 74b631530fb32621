"""Which keys have an effect on which command. Typing another is an error, while a file may serve several commands."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache
from typing import Any

from detector.config.common import DoctorConfig
from detector.config.inference import EvalConfig, ExportConfig, PredictConfig, StreamConfig
from detector.config.keys import declared_keys, flatten, to_dict, unknown_key
from detector.config.model import TRAINING_KEYS
from detector.config.training import RunConfig
from detector.errors import UserError


@dataclass(frozen=True)
class CommandKeys:
    name: str
    presets: tuple[str, ...] = ()  # the groups of shipped files that it can name
    unused: tuple[str, ...] = ()  # patterns of the keys that its config has only because a group is shared
    used: tuple[str, ...] = ()  # the exceptions among them


_TRAINING = tuple(f"model.{key}" for key in TRAINING_KEYS)
_ON_IMAGES = ("data.exif", "data.classes", "data.rename")
COMMAND_KEYS: dict[type, CommandKeys] = {
    RunConfig: CommandKeys("train", ("experiment", "model", "data")),  # check-data takes a training command as it is
    EvalConfig: CommandKeys("eval", ("data",), (*_TRAINING, "data.generate")),
    PredictConfig: CommandKeys("predict", (), (*_TRAINING, "data.*"), (*_ON_IMAGES, "data.workers")),
    StreamConfig: CommandKeys("predict", (), (*_TRAINING, "data.*"), _ON_IMAGES),
    ExportConfig: CommandKeys(
        "export", ("data",), (*_TRAINING, "data.generate", "data.workers", "data.val_batch_size")
    ),
    DoctorConfig: CommandKeys("doctor"),
}


@cache
def used_keys(schema: type) -> list[str]:
    command = COMMAND_KEYS[schema]
    return [key for key in declared_keys(schema) if key in command.used or not _matches(key, command.unused)]


def is_for_others(schema: type, key: str) -> bool:
    return bool(_commands_using(key)) and key not in used_keys(schema)


def require_used(schema: type, keys: Iterable[str]) -> None:
    used = used_keys(schema)
    for key in keys:
        if key in used:
            continue
        others = _commands_using(key)
        if others and "." in key:  # a bare word, such as batch or weights, more likely means a key of this command
            name = "detector.predict" if schema is StreamConfig else COMMAND_KEYS[schema].name
            raise UserError(f"{key} has no effect on {name}, so leave it out. It is a key of {' and '.join(others)}.")
        raise unknown_key(key, used, _as_keyword if schema is StreamConfig else str)


def refuse_idle_keys(config: Any, typed: Collection[str]) -> None:
    """Raise if a typed key, other than with its default, has no effect because of another key."""
    values, defaults = flatten(to_dict(config)), flatten(to_dict(type(config)()))
    for patterns, reason in _idle_keys(config):
        for key in sorted(typed):
            if _matches(key, patterns.split()) and values[key] != defaults[key]:
                raise UserError(f"{key} has no effect {reason}.")


def _idle_keys(config: Any) -> Iterator[tuple[str, str]]:
    if isinstance(config, RunConfig):
        if config.model.first_stage == "dense":
            anchors = "model.anchor_* model.rpn_*tive_* model.rpn_samples"
            yield anchors, "on the dense first stage, which has no anchors. Leave it out, or set model.first_stage=rpn"
        else:
            yield "model.dense_stride", "on an RPN. Leave it out, or set model.first_stage=dense"
        if not config.model.keypoints:
            yield "model.keypoint_*", "without model.keypoints=true"
        if config.model.cascade_ious:
            yield "model.roi_*tive_iou", "beside model.cascade_ious, which gives each box stage its IoU"
    elif isinstance(config, ExportConfig) and config.dtype != "int8":
        yield "data.*", "without dtype=int8, the only export that reads a data set"
    elif isinstance(config, EvalConfig) and config.detections:
        detecting = "model.score_threshold model.*nms* model.voting_iou model.test_* precision provider"
        yield detecting, "on the detections of a results file, which are scored as they are"
    elif isinstance(config, EvalConfig):
        yield "numbering", "without detections=, a results file"


def _commands_using(key: str) -> list[str]:
    return list(dict.fromkeys(command.name for schema, command in COMMAND_KEYS.items() if key in used_keys(schema)))


def _matches(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(key, pattern) for pattern in patterns)


def _as_keyword(key: str) -> str:
    """Write a key as `detector.predict` takes it."""
    group, _, name = key.rpartition(".")
    return f'data={{"{name}": ...}}' if group == "data" else name
