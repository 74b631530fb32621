"""Stored detectors: `.pt` checkpoints and `.safetensors` exports. docs/formats.md describes the format."""

import io
import json
import pickle
import zipfile
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import safetensors.torch
import torch
from msgspec import Meta
from torch import Tensor, nn

from detector.config.common import Precision
from detector.config.keys import Fraction, from_dict, to_dict
from detector.config.layers import override_model
from detector.config.model import ModelConfig
from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.portable.migration import FORMAT_VERSION, migrated_file, migrated_state_dict
from detector.runtime.files import atomic_write
from detector.weights.foreign import STAND_INS, find_state_dict, refuse_other_detectors

Weights = dict[str, Tensor]
_METADATA_KEY = "detector"
_COUNTER = "num_batches_tracked"  # only a BatchNorm that trains has one, and its value changes nothing


@dataclass(frozen=True)
class Header:
    """What a file says besides its tensors."""

    model: ModelConfig
    classes: Annotated[tuple[str, ...], Meta(min_length=1)]
    category_ids: tuple[int | str, ...]
    precision: Precision
    best_threshold: Fraction | None = None
    training_scale: Annotated[float, Meta(gt=0)] | None = None


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    classes: list[str]
    category_ids: list[int | str]
    weights: Weights
    precision: str = "fp32"  # of the run that made it
    training: dict[str, Any] | None = None  # in last.pt: all that resuming needs
    best_threshold: float | None = None  # these two are described in `FasterRCNN`
    training_scale: float | None = None

    @staticmethod
    def of(model: FasterRCNN, precision: str = "fp32") -> "Checkpoint":
        weights, measured = _without_wrappers(model.state_dict()), _measured(model)
        return Checkpoint(model.config, model.classes, model.category_ids, weights, precision, **measured)

    def header(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "model": to_dict(self.config),
            "classes": list(self.classes),
            "category_ids": list(self.category_ids),
            "precision": self.precision,
            **_measured(self),
        }

    def to_bytes(self, suffix: str) -> bytes:
        weights = {name: tensor.cpu() for name, tensor in self.weights.items()}
        if suffix == ".safetensors":
            # Copies, since safetensors refuses weights that two parts share.
            packed = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in weights.items()}
            return safetensors.torch.save(packed, {_METADATA_KEY: json.dumps(self.header())})
        buffer = io.BytesIO()  # torch.save itself would report a full disk as an internal error
        torch.save({**self.header(), "weights": weights, "training": self.training}, buffer)
        return buffer.getvalue()

    def save(self, path: Path) -> None:
        with atomic_write(path) as partial:
            partial.write_bytes(self.to_bytes(path.suffix))

    def to_model(self, source: object, overrides: Mapping[str, Any] | None = None) -> FasterRCNN:
        """Build the model, in eval mode and fp32. `overrides` are `model.*` keys; `source` names the file in errors."""
        keys, backbone = take_backbone(overrides or {})
        with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
            model = FasterRCNN(override_model(self.config, keys), self.classes, backbone)
        if (bands := self.config.bands) != model.config.bands:
            advice = "For other bands, train with weights= set to this file."
            raise UserError(f"model.channels: {source} takes {bands} bands, not {model.config.bands}. {advice}")
        for key in model.heads:
            if not getattr(self.config, key):
                advice = "Train one, with weights= set to this file."
                raise UserError(f"model.{key}: {source} has no {head_title(key)}. {advice}")
        turned_off = {key for key in head_keys(self.weights) - set(model.heads) if getattr(self.config, key, False)}
        return replace(self, weights=without_heads(self.weights, turned_off)).fill(model, source)

    def fill(self, model: FasterRCNN, source: object) -> FasterRCNN:
        """Give a model these weights, their classes and what was measured of them. Return it in eval mode."""
        load_weights(model, self.weights, source)
        model.classes, model.category_ids = list(self.classes), list(self.category_ids)
        model.best_threshold, model.training_scale = self.best_threshold, self.training_scale
        return model.eval()


def head_keys(weights: Weights) -> set[str]:
    """Return the keys of `FasterRCNN.heads` for which there are weights."""
    return {name.split(".")[1] for name in weights if name.startswith("heads.")}


def head_title(key: str) -> str:
    return f"{key.removesuffix('s')} head"


def without_heads(weights: Weights, keys: Iterable[str]) -> Weights:
    prefixes = tuple(f"heads.{key}." for key in keys)
    return {name: tensor for name, tensor in weights.items() if not name.startswith(prefixes)}


def in_model_order(
    state: Mapping[int, Any], kinds: Collection[list[nn.Parameter]], model: nn.Module, stored: Weights
) -> dict[int, Any]:
    """Renumber an optimiser's state for `model`, whose parts may be in another order than in the `stored` weights.

    The state goes by position, and within each of the `kinds` of parameters that follows the order of the weights.
    """
    own = _without_wrappers(model.state_dict(keep_vars=True))
    if list(own) == list(stored):
        return dict(state)
    places = {own[name]: place for place, name in reversed([*enumerate(stored)]) if name in own}  # a shared one's first
    positions = {one: position for position, one in enumerate(chain(*kinds))}
    as_stored = [positions[one] for kind in kinds for one in sorted(kind, key=places.__getitem__)]
    if not all(position in range(len(as_stored)) for position in state):
        raise ValueError("the optimiser has a state for more parameters than the model trains")
    return {as_stored[position]: values for position, values in state.items()}


def take_backbone(keys: Mapping[str, Any]) -> tuple[dict[str, Any], nn.Module | None]:
    """If `backbone` among the `model.*` keys is a module, return it apart, and the keys that stand for it."""
    if isinstance(keys.get("backbone"), nn.Module):
        return {**keys, "backbone": "custom", "dcn_stages": []}, keys["backbone"]
    return dict(keys), None


def weights_file(path: Path) -> Path:
    """Return the path itself, or the best checkpoint if it is a run's folder."""
    path = path.expanduser()
    return path / "best.pt" if (path / "best.pt").is_file() else path


def read_file(path: Path) -> Checkpoint | Weights:
    """Read one of our own files, or else whatever named tensors the file holds. No code in it is run."""
    if not path.is_file():
        hint = " It holds no best.pt either, so name a file in it." if path.is_dir() else ""
        raise UserError(f"{path} is not a file.{hint}")
    if path.suffix in (".onnx", ".pt2"):
        use = "which only eval and predict take" if path.suffix == ".onnx" else "for torch.export.load"
        raise UserError(f"{path} is a graph, {use}. Name the .pt or .safetensors file that it was exported from.")
    try:
        content = _read_safetensors(path) if _is_safetensors(path) else _read_torch(path)
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except pickle.UnpicklingError as error:
        refuse_other_detectors(path, path.read_bytes())
        raise UserError(
            f"{path} is damaged, is no checkpoint, or holds Python objects, which are never unpickled.\n"
            "If you trust it, save its weights alone: torch.save(model.state_dict(), ...)."
        ) from error
    except Exception as error:  # damaged bytes raise all kinds of errors in these readers
        if isinstance(error, RuntimeError):  # as for a plain pickle
            refuse_other_detectors(path, path.read_bytes())
        reason = str(error).partition("\n")[0][:200] or type(error).__name__
        raise UserError(f"{path} is damaged or is no checkpoint ({reason}).\nUse another copy of it.") from error
    if isinstance(content, dict) and "format_version" in content:
        return _parse(content, path)
    weights = _named_tensors(find_state_dict(content), path)
    refuse_other_detectors(path, " ".join(weights).encode())
    return migrated_state_dict(weights)


def load_weights(module: nn.Module, weights: Weights, source: object) -> None:
    """Load the weights strictly, or raise a short error that says what does not fit."""
    own = _without_wrappers(module.state_dict())
    shared = [(name, weights[name], tensor) for name, tensor in own.items() if name in weights]
    faults = {
        "missing": [name for name in own if name not in weights and not name.endswith(_COUNTER)],
        "not in the model": [name for name in weights if name not in own and not name.endswith(_COUNTER)],
        "of another shape": [
            f"{name} is {list(found.shape)}, not {list(wanted.shape)}"
            for name, found, wanted in shared
            if found.shape != wanted.shape
        ],
        "not floating-point": [
            f"{name} is {found.dtype}"
            for name, found, wanted in shared
            if wanted.is_floating_point() and not found.is_floating_point()
        ],
    }
    lines = [f"  {len(names)} {fault}: {'; '.join(names[:2])}" for fault, names in faults.items() if names]
    if lines:
        title = f"The weights in {source} do not fit the model."
        advice = "Check model= and model.*. A model with layers of your own is passed as model=, in Python."
        raise UserError("\n".join([title, *lines, advice]))
    module.load_state_dict({name: weights.get(_plain_name(name), own) for name, own in module.state_dict().items()})


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, "pt") as file:
        weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        header = (file.metadata() or {}).get(_METADATA_KEY)
    return weights if header is None else {**json.loads(header), "weights": weights}


def _read_torch(path: Path) -> object:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            # torch.load does not look at the checksums, and torch.save can be told to leave them out.
            if any(entry.CRC for entry in archive.infolist()) and (damaged := archive.testzip()):
                raise ValueError(f"wrong checksum in {damaged}")
    with path.open("rb") as file, torch.serialization.safe_globals(STAND_INS):
        return torch.load(file, map_location="cpu", weights_only=True)  # given a path, it would go by the suffix


def parse_header(content: dict[str, Any], path: Path) -> Header:
    """Check the header of a file that has been migrated."""
    try:
        header = from_dict(Header, {field.name: content.get(field.name) for field in fields(Header)})
        if len(header.category_ids) != len(header.classes):
            raise UserError("category_ids must hold one id for each class.")
    except UserError as error:
        advice = "If a later release wrote it, upgrade amp-detector."
        raise UserError(f"{path} is not a valid checkpoint: {error}\n{advice}") from error
    return header


def _parse(content: dict[str, Any], path: Path) -> Checkpoint:
    if isinstance(content.get("weights"), dict):
        content = content | {"weights": _without_wrappers(content["weights"])}
    content = migrated_file(content, path)
    header, weights = parse_header(content, path), _named_tensors(content.get("weights"), path)
    classes, ids, training = list(header.classes), list(header.category_ids), content.get("training")
    return Checkpoint(header.model, classes, ids, weights, header.precision, training, **_measured(header))


def _measured(holder: FasterRCNN | Checkpoint | Header) -> dict[str, Any]:
    """Return what a run found out about its weights. It is void once they train on."""
    return {"best_threshold": holder.best_threshold, "training_scale": holder.training_scale}


def _named_tensors(content: object, path: Path) -> Weights:
    if not isinstance(content, dict) or not content or not all(isinstance(value, Tensor) for value in content.values()):
        raise UserError(f"{path} holds no weights: expected a checkpoint or a state dict.")
    return _without_wrappers(content)


def _without_wrappers(weights: Weights) -> Weights:
    return {_plain_name(name): tensor for name, tensor in weights.items()}


def _plain_name(name: object) -> str:
    """Drop the parts of a tensor's name that DistributedDataParallel and torch.compile add."""
    return ".".join(part for part in str(name).split(".") if part not in ("module", "_orig_mod"))
