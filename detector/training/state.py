"""The `training` part of last.pt: putting it together, and checking it before a run goes on from it."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from detector.errors import UserError
from detector.training.folder import invalid_state, stored_config
from detector.training.step import Stepper


@dataclass
class History:
    """What last.pt remembers besides the Stepper."""

    seconds: float = 0.0  # spent on steps, without evaluations and saves
    evaluated_step: int = 0
    best_step: int = 0
    best_ap: float = -1.0
    evaluations_since_best: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)


def training_state(stepper: Stepper, history: History) -> dict[str, Any]:
    return {"config": stored_config(stepper.config), "stepper": stepper.state_dict(), "history": asdict(history)}


def restore(stepper: Stepper, state: dict[str, Any], path: Path) -> History:
    """Load the state from the file at `path` into a Stepper that was made from its weights."""
    try:
        _require_like(state.get("stepper"), stepper.state_outline(), "stepper")
        _require_like(state.get("history"), asdict(History()), "history")
    except UserError as error:
        raise invalid_state(path, error) from error
    stepper.load_state_dict(state["stepper"])
    return History(**state["history"])


_MAY_BE_NULL = ("stepper.raw_weights", "stepper.scaler")  # without EMA; outside fp16
_POSITIVE = ("stepper.scaler.scale", "stepper.scaler.growth_interval", "history.seconds")


def _require_like(value: Any, example: Any, key: str) -> None:
    if value is None and key in _MAY_BE_NULL:
        return
    if isinstance(example, dict):
        if not isinstance(value, dict):
            raise UserError(f"{key} must be a group of keys.")
        for name in example:
            if name not in value:
                raise UserError(f"{key}.{name} is missing.")
            _require_like(value[name], example[name], f"{key}.{name}")
        if example and (unknown := [name for name in value if name not in example]):
            raise UserError(f"{key}.{unknown[0]} is not a known key.")
    elif isinstance(example, Tensor):
        if not isinstance(value, Tensor) or (value.shape, value.dtype) != (example.shape, example.dtype):
            raise UserError(f"{key} must be a {example.dtype} tensor of shape {list(example.shape)}.")
    elif isinstance(example, int):
        if type(value) is not int or not 0 <= value < 2**31:
            raise UserError(f"{key} must be a count.")
    elif type(value) is not float or not math.isfinite(value):
        raise UserError(f"{key} must be a finite number.")
    if key in _POSITIVE and value <= 0:
        raise UserError(f"{key} must be above 0.")
