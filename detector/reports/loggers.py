"""Sending a run's scalars and config to MLflow and W&B."""

from collections.abc import Sequence
from importlib.util import find_spec

from detector.errors import UserError


def require_loggers(names: Sequence[str]) -> None:
    if missing := [name for name in names if not find_spec(name)]:
        raise UserError(f"train.loggers needs an extra: pip install 'amp-detector[{','.join(missing)}]'")
