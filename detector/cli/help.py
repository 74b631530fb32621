"""The commands' arguments and `--help`."""

import argparse
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from msgspec import inspect

from detector import __version__
from detector.config.command_keys import COMMAND_KEYS, used_keys
from detector.config.common import DoctorConfig
from detector.config.composer import Composer
from detector.config.inference import EvalConfig, ExportConfig, PredictConfig
from detector.config.keys import alternatives, as_typed, declared_keys, flatten, meaning, to_dict
from detector.config.model import DETECTION_KEYS
from detector.config.training import RunConfig


@dataclass(frozen=True)
class Command:
    schema: type
    purpose: str
    example: str
    unlisted: tuple[str, ...] = ()  # patterns of keys that it takes, but that few need
    listed: tuple[str, ...] = ()  # the exceptions among them

    def lists(self, key: str) -> bool:
        is_listed = key in self.listed or not any(fnmatch(key, pattern) for pattern in self.unlisted)
        return is_listed and key in used_keys(self.schema)


_DETECTION = tuple(f"model.{key}" for key in DETECTION_KEYS)
_GEOMETRY = (
    "model.min_size",
    "model.max_size",
    "model.anchor_sizes",
    "model.anchor_ratios",
    "model.max_detections",
    "model.tile",
)
_TRAINING: tuple[str, ...] = ("train.*", "augment.*", "weights", "precision", "device", "resume", "compile*")
_TRAINING += ("deterministic", "cuda_graph")
COMMANDS = {
    "train": Command(RunConfig, "train a detector", "data.train=FILE_OR_FOLDER"),
    "eval": Command(
        EvalConfig,
        "score a checkpoint or a results file",
        "checkpoint=RUN data.val=FILE_OR_FOLDER",
        unlisted=("model.*",),
        listed=_DETECTION,
    ),
    "predict": Command(
        PredictConfig,
        "detect objects in images and videos",
        "checkpoint=RUN source=FILE_FOLDER_OR_GLOB",
        unlisted=("model.*",),
        listed=_DETECTION,
    ),
    "export": Command(
        ExportConfig,
        "write a checkpoint as safetensors, ONNX or pt2",
        "checkpoint=RUN format=onnx",
        unlisted=("model.*", "data.*"),
        listed=(*_DETECTION, "data.val", "data.val_images"),
    ),
    "check-data": Command(
        RunConfig,
        "read a data set and report on it",
        "data.train=FILE_OR_FOLDER",
        unlisted=(*_TRAINING, "model.*", "data.workers", "data.val_batch_size"),
        listed=_GEOMETRY,
    ),
    "doctor": Command(DoctorConfig, "print versions and check every kernel against its reference", "device=cuda"),
}


def command_parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<11} {command.purpose}" for name, command in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "detector",
        usage="detector COMMAND [key=value ...]",
        description=f"Faster R-CNN / DCN in half precision.\n\ncommands:\n{listing}",
        epilog="detector COMMAND --help lists a command's keys. To try it: detector train experiment=demo",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"amp-detector {__version__}")
    return parser


def options_parser(name: str) -> argparse.ArgumentParser:
    command = COMMANDS[name]
    composer = Composer(command.schema)
    presets = "".join(
        f"  {group}={'|'.join(composer.choices(group))}\n" for group in COMMAND_KEYS[command.schema].presets
    )
    parser = argparse.ArgumentParser(
        f"detector {name}",
        usage=f"detector {name} {command.example} [key=value ...]",
        description=f"{command.purpose[0].upper()}{command.purpose[1:]}.",
        epilog=(f"presets:\n{presets}\n" if presets else "") + f"keys, with their defaults:\n{_describe_keys(command)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("-m", "--multirun", action="store_true", help="one job for each value of key=a,b")
    parser.add_argument("-cd", "--config-dir", type=Path, metavar="DIR", help="a folder of your own configs")
    parser.add_argument("-cn", "--config-name", metavar="NAME", help=f"the file to start from, instead of {name}.yaml")
    parser.add_argument("-c", "--cfg", nargs="?", const="job", choices=["job"], help="print the config and stop")
    return parser


def _describe_keys(command: Command) -> str:
    """List the keys with their defaults, choices and meanings. A blank line sets each group apart."""
    defaults = flatten(to_dict(command.schema()))
    groups: dict[str, list[str]] = {"": []}
    for key, hint in declared_keys(command.schema).items():
        if not command.lists(key):
            continue
        group = key.rpartition(".")[0]
        default = "(stored)" if group == "model" and "checkpoint" in defaults else as_typed(defaults.get(key))
        choices = [
            ", ".join(map(str, kind.values)) for kind in alternatives(hint) if isinstance(kind, inspect.LiteralType)
        ]
        groups.setdefault(group, []).append(f"  {f'{key}={default}':<34} {'; '.join([*choices, meaning(hint)])}")
    return "\n\n".join("\n".join(lines) for lines in groups.values())
