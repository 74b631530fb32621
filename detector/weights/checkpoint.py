"""Stored detectors: `.pt` checkpoints and `.safetensors` exports. docs/export.md describes the format."""

import io
import json
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from detector.config.keys import from_dict, to_dict
from detector.config.model import ModelConfig
from detector.errors import UserError
from detector.model.faster_rcnn import FasterRCNN
from detector.runtime.files import FORMAT_VERSION, atomic_write, require_known_format

Weights = dict[str, Tensor]
_METADATA_KEY = "detector"
_COUNTER = "num_batches_tracked"  # only a BatchNorm that trains has one, and its value changes nothing
_MAX_COMPRESSION = 20  # torch.save does not compress, and weights that someone has zipped shrink far less


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    classes: list[str]
    category_ids: list[int | str]
    weights: Weights
    precision: str = "fp32"  # of the run that made it
    training: dict[str, Any] | None = None  # in last.pt: all that resuming needs

    @staticmethod
    def of(model: FasterRCNN, precision: str = "fp32") -> "Checkpoint":
        return Checkpoint(model.config, model.classes, model.category_ids, dict(model.state_dict()), precision)

    def header(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "model": to_dict(self.config),
            "classes": list(self.classes),
            "category_ids": list(self.category_ids),
            "precision": self.precision,
        }

    def to_bytes(self, suffix: str) -> bytes:
        weights = {name: tensor.cpu() for name, tensor in self.weights.items()}
        if suffix == ".safetensors":
            packed = {name: tensor.contiguous() for name, tensor in weights.items()}
            return safetensors.torch.save(packed, {_METADATA_KEY: json.dumps(self.header())})
        buffer = io.BytesIO()  # torch.save itself would report a full disk as an internal error
        torch.save({**self.header(), "weights": weights, "training": self.training}, buffer)
        return buffer.getvalue()

    def save(self, path: Path) -> None:
        with atomic_write(path) as partial:
            partial.write_bytes(self.to_bytes(path.suffix))

    def to_model(self, source: object, overrides: Mapping[str, Any] | None = None) -> FasterRCNN:
        """In eval mode and fp32. `overrides` are `model.*` keys; `source` names the file in errors."""
        config = from_dict(ModelConfig, {**to_dict(self.config), **(overrides or {})}, "model.")
        _require_fit(_outline(config, self.classes), self.weights, source)
        with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
            model = FasterRCNN(config, self.classes)
        model.category_ids = list(self.category_ids)
        load_weights(model, self.weights, source)
        return model.eval()


def read_file(path: Path) -> Checkpoint | Weights:
    """One of our own files, or else whatever named tensors the file holds. Nothing in it is run."""
    if not path.is_file():
        hint = " Name a file in it, such as best.pt." if path.is_dir() else ""
        raise UserError(f"{path} is not a file.{hint}")
    if path.suffix == ".onnx":
        raise UserError(f"{path} is for an ONNX runtime. Name the .pt or .safetensors file that it was exported from.")
    try:
        content = _read_safetensors(path) if _is_safetensors(path) else _read_torch(path)
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is damaged, is no checkpoint, or holds Python objects, which are never unpickled.\n"
            "If you trust it, save its weights alone: torch.save(model.state_dict(), ...)."
        ) from error
    except Exception as error:  # damaged bytes raise all kinds of errors in these readers
        reason = str(error).partition("\n")[0][:200] or type(error).__name__
        raise UserError(f"{path} is damaged or is no checkpoint ({reason}).\nUse another copy of it.") from error
    if isinstance(content, dict) and "format_version" in content:
        return _parse(content, path)
    for wrapper in ("model", "state_dict"):
        if isinstance(content, dict) and isinstance(content.get(wrapper), dict):
            content = content[wrapper]
    return _named_tensors(content, path)


def load_weights(module: torch.nn.Module, weights: Weights, source: object) -> None:
    """Strictly, with a short error."""
    own = module.state_dict()
    _require_fit(own, weights, source)
    module.load_state_dict({name: weights.get(name, tensor) for name, tensor in own.items()})


def _outline(config: ModelConfig, classes: list[str]) -> Weights:
    """The model's tensors without their memory, of which a wrong config may ask for terabytes."""
    with torch.device("meta"):
        return FasterRCNN(config, classes).state_dict()


def _require_fit(own: Weights, weights: Weights, source: object, advice: str = "Check model= and model.*.") -> None:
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
        raise UserError("\n".join([f"The weights in {source} do not fit the model.", *lines, advice]))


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
            entries = archive.infolist()
            if sum(entry.file_size for entry in entries) > _MAX_COMPRESSION * path.stat().st_size:
                raise ValueError(f"it unpacks to over {_MAX_COMPRESSION} times its size")
            # torch.load does not look at the checksums, and torch.save can be told to leave them out.
            if any(entry.CRC for entry in entries) and (damaged := archive.testzip()):
                raise ValueError(f"wrong checksum in {damaged}")
    with path.open("rb") as file:  # given a path, torch.load would go by its suffix
        return torch.load(file, map_location="cpu", weights_only=True)


def _parse(content: dict[str, Any], path: Path) -> Checkpoint:
    header = {key: value for key, value in content.items() if _is_plain(value, depth=2)}
    require_known_format(header.get("format_version"), path)
    classes, ids, training = header.get("classes"), header.get("category_ids"), content.get("training")
    try:
        if not isinstance(header.get("model"), dict):
            raise UserError("model must be a group of keys that hold numbers, text or lists of them.")
        config = from_dict(ModelConfig, header["model"], "model.")
        if not (isinstance(classes, list) and classes and all(isinstance(name, str) for name in classes)):
            raise UserError("classes must be a list of names.")
        if not (isinstance(ids, list) and len(ids) == len(classes) and all(type(id) in (int, str) for id in ids)):
            raise UserError("category_ids must hold one whole number or text per class.")
        if header.get("precision") not in ("fp16", "bf16", "fp32"):
            raise UserError("precision must be fp16, bf16 or fp32.")
        if not isinstance(training, dict | None):
            raise UserError("training must be a group of keys.")
    except UserError as error:
        advice = "If a later release wrote it, upgrade amp-detector."  # a new model key keeps the format version
        raise UserError(f"{path} is not a valid checkpoint: {error}\n{advice}") from error
    weights = _named_tensors(content.get("weights"), path)
    _require_fit(_outline(config, classes), weights, path, "Its own config describes another one. Use another copy.")
    return Checkpoint(config, classes, ids, weights, header["precision"], training)


def _is_plain(value: object, depth: int) -> bool:
    """Numbers and text, at most `depth` containers down. A few pickled lists that nest can print as gigabytes."""
    if isinstance(value, list | tuple | dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and all(_is_plain(item, depth - 1) for item in items)
    return isinstance(value, int | float | str | None)


def _named_tensors(content: object, path: Path) -> Weights:
    """Without the prefixes that DistributedDataParallel and torch.compile add."""
    if not isinstance(content, dict) or not content or not all(isinstance(value, Tensor) for value in content.values()):
        raise UserError(f"{path} holds no weights: expected a checkpoint or a state dict.")
    dense = all(tensor.is_cpu and tensor.layout == torch.strided for tensor in content.values())
    # An expanded tensor has any size at no cost to the file, and the model is built to that size.
    if not dense or sum(tensor.numel() for tensor in content.values()) > _MAX_COMPRESSION * path.stat().st_size:
        raise UserError(f"{path} does not hold the values of its tensors: they are sparse, expanded or meta tensors.")
    return {
        ".".join(part for part in str(name).split(".") if part not in ("module", "_orig_mod")): tensor
        for name, tensor in content.items()
    }
