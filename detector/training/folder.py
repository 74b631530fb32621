"""A run's folder: claiming it, and finding in it what a resumed run needs."""

import errno
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from detector.config.keys import from_dict, to_dict
from detector.config.training import RunConfig
from detector.errors import UserError
from detector.runtime.files import FORMAT_VERSION, atomic_write, require_known_format
from detector.weights.checkpoint import Checkpoint, read_file

CONFIG, LAST, BEST, METRICS = "config.yaml", "last.pt", "best.pt", "metrics.json"


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (CONFIG, LAST, BEST, METRICS))


def require_free(folder: Path) -> None:
    if holds_run(folder):
        raise UserError(
            f"output: {folder} already holds a run.\nGo on with it by resume={folder}, or choose a new folder."
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps a second job out. The system frees the lock when this process dies, and workers do not inherit it."""
    try:
        file = (folder / ".lock").open("w")
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Set output= to another folder.") from error
    with file:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):  # others mean a file system without locks
                    raise UserError(f"Another process is training in {folder}. Stop it, or set output=.") from error
        yield


def stored_config(config: RunConfig) -> dict[str, Any]:
    """Without `output` and `resume`, so that the folder can be moved and the config can start another run."""
    return {key: value for key, value in to_dict(config).items() if key not in ("output", "resume")}


def write_config(folder: Path, config: RunConfig) -> None:
    text = yaml.safe_dump(
        {"format_version": FORMAT_VERSION, **stored_config(config)}, sort_keys=False, allow_unicode=True
    )
    with atomic_write(folder / CONFIG) as partial:
        partial.write_text(text, encoding="utf-8")


def read_run(folder: Path) -> tuple[Mapping[str, Any], Checkpoint | None]:
    """The run's config, and its last checkpoint unless it was stopped before the first."""
    if (folder / LAST).exists():
        try:
            checkpoint = read_file(folder / LAST)
        except UserError as error:
            if not (folder / BEST).exists():
                raise
            raise UserError(f"{error}\nweights={folder / BEST} starts a new run from the best weights.") from error
        if not isinstance(checkpoint, Checkpoint) or not checkpoint.training:
            raise UserError(f"resume: {folder / LAST} holds no training state. Start from it with weights=.")
        try:
            from_dict(RunConfig, checkpoint.training.get("config"), "config.")
        except UserError as error:
            raise invalid_state(folder / LAST, error) from error
        return checkpoint.training["config"], checkpoint
    if (folder / BEST).exists():
        raise UserError(
            f"resume: {folder} has no {LAST}.\nweights={folder / BEST} starts a new run from its best weights."
        )
    path = folder / CONFIG
    if not path.is_file():
        raise UserError(f"resume: {folder} is not a run's folder: it has neither {LAST} nor {CONFIG}.")
    try:
        values = dict(yaml.safe_load(path.read_bytes()))
    except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
        raise UserError(f"resume: {path} is damaged. Start a new run.") from error
    require_known_format(values.pop("format_version", None), path)
    try:
        from_dict(RunConfig, values)
    except UserError as error:
        raise UserError(f"resume: {path} is not a valid config: {error}") from error
    return values, None


def invalid_state(path: Path, reason: UserError) -> UserError:
    return UserError(
        f"resume: the training state in {path} is not valid: {reason}\n"
        f"weights={path} starts a new run from its weights."
    )
