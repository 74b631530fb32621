"""Stored detectors: `.pt` checkpoints and `.safetensors` exports. docs/export.md describes the format."""

import io
import json
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from detector.errors import UserError
from detector.files import FORMAT_VERSION, atomic_write, require_known_format
from detector.model.config import ModelConfig
from detector.model.faster_rcnn import FasterRCNN
from detector.schema import from_dict, to_dict

Weights = dict[str, Tensor]
_METADATA_KEY = "detector"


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
    try:
        content = _read_safetensors(path) if _is_safetensors(path) else _read_torch(path)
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
    # Only a BatchNorm that trains counts its batches, and the count changes nothing.
    counters = {name: weights.get(name, own[name]) for name in own if name.endswith("num_batches_tracked")}
    weights = {name: tensor for name, tensor in weights.items() if not name.endswith("num_batches_tracked")} | counters
    faults = {
        "missing": [name for name in own if name not in weights],
        "not in the model": [name for name in weights if name not in own],
        "of another shape": [
            f"{name} is {list(weights[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in own.items()
            if name in weights and weights[name].shape != tensor.shape
        ],
    }
    lines = [f"  {len(names)} {fault}: {'; '.join(names[:2])}" for fault, names in faults.items() if names]
    if lines:
        raise UserError(
            "\n".join([f"The weights in {source} do not fit the model.", *lines, "Check model= and model.*."])
        )
    module.load_state_dict(weights)


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, "pt") as file:
        weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        header = (file.metadata() or {}).get(_METADATA_KEY)
    return {**json.loads(header), "weights": weights} if header else weights


def _read_torch(path: Path) -> object:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
            if any(entry.CRC for entry in archive.infolist()) and (damaged := archive.testzip()):
                raise ValueError(f"wrong checksum in {damaged}")
    return torch.load(path, map_location="cpu", weights_only=True)


def _parse(content: dict[str, Any], path: Path) -> Checkpoint:
    require_known_format(content["format_version"], path)
    classes, ids = content.get("classes"), content.get("category_ids")
    try:
        config = from_dict(ModelConfig, content.get("model"), "model.")
        if not (isinstance(classes, list) and classes and all(isinstance(name, str) for name in classes)):
            raise UserError("classes must be a list of names.")
        if not (isinstance(ids, list) and len(ids) == len(classes)):
            raise UserError("category_ids must hold one id per class.")
        if content.get("precision") not in ("fp16", "bf16", "fp32"):
            raise UserError("precision must be fp16, bf16 or fp32.")
    except UserError as error:
        raise UserError(f"{path} is not a valid checkpoint: {error}") from error
    checkpoint = Checkpoint(config, classes, ids, _named_tensors(content.get("weights"), path), content["precision"])
    return replace(checkpoint, training=content.get("training"))


def _named_tensors(content: object, path: Path) -> Weights:
    """Without the prefixes that DistributedDataParallel and torch.compile add."""
    if not isinstance(content, dict) or not content or not all(isinstance(value, Tensor) for value in content.values()):
        raise UserError(f"{path} holds no weights: expected a checkpoint or a state dict.")
    return {
        ".".join(part for part in str(name).split(".") if part not in ("module", "_orig_mod")): tensor
        for name, tensor in content.items()
    }
