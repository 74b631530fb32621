"""A run's folder: claiming it, and finding in it what a resumed run needs."""

import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import yaml

from detector.config.data import with_old_defaults
from detector.config.keys import from_dict, to_dict
from detector.config.training import RunConfig
from detector.errors import UserError
from detector.portable.header import FORMAT_VERSION, require_known_format
from detector.runtime.files import atomic_write, write_text
from detector.weights.checkpoint import Checkpoint, read_file

CONFIG, LAST, BEST, METRICS = "config.yaml", "last.pt", "best.pt", "metrics.json"


def quoted(path: Path) -> str:
    """Quote a path for a command that the user may paste into a shell."""
    return shlex.quote(str(path))


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (CONFIG, LAST, BEST, METRICS))


def require_free(folder: Path) -> None:
    if holds_run(folder):
        raise UserError(
            f"output: {folder} already holds a run.\nGo on with it by resume={quoted(folder)}, or choose a new folder."
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep a second job out. The system frees the lock when this process dies."""
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise UserError(
            f"Another process is training in {folder}, and holds {lock.lock_file}. Stop it, or set output=."
        ) from error
    except (OSError, NotImplementedError):
        pass  # some clusters' file systems have no locks; an unwritable folder is reported at the first write
    try:
        yield
    finally:
        lock.release()


def stored_config(config: RunConfig) -> dict[str, Any]:
    """Return the config without `output` and `resume`, so that the folder can move and the config start a new run."""
    return {key: value for key, value in to_dict(config).items() if key not in ("output", "resume")}


def write_config(folder: Path, config: RunConfig) -> None:
    values = {"format_version": FORMAT_VERSION, **stored_config(config)}
    write_text(folder / CONFIG, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))


def copy_run(last: Checkpoint, origin: Path, folder: Path, config: RunConfig) -> None:
    """Give `folder` the checkpoints of the run in `origin`, so that it can be resumed by itself."""
    replace(last, training={**(last.training or {}), "config": stored_config(config)}).save(folder / LAST)
    copy_best(origin, folder / BEST)


def copy_best(folder: Path, to: Path) -> None:
    if (folder / BEST).is_file():
        with atomic_write(to) as partial:
            shutil.copyfile(folder / BEST, partial)


def read_run(folder: Path) -> tuple[RunConfig, Checkpoint | None]:
    """Read the run's config, and its last checkpoint unless it was stopped before the first."""
    last, best = folder / LAST, folder / BEST
    if not last.exists() and not best.exists():
        return _read_config(folder), None
    try:
        checkpoint = read_file(last)
    except UserError as error:
        advice = f"\nweights={quoted(best)} starts a new run from the best weights." if best.exists() else ""
        raise UserError(f"resume: {error}{advice}") from error
    if not isinstance(checkpoint, Checkpoint) or not checkpoint.training:
        raise invalid_state(last, "there is none.")
    try:
        return from_dict(RunConfig, with_old_defaults(checkpoint.training.get("config")), "config."), checkpoint
    except UserError as error:
        raise invalid_state(last, error) from error


def _read_config(folder: Path) -> RunConfig:
    path = folder / CONFIG
    if not path.is_file():
        raise UserError(f"resume: {folder} is not a run's folder: it has neither {LAST} nor {CONFIG}.")
    try:
        values = dict(yaml.safe_load(path.read_bytes()))
        require_known_format(values.pop("format_version", None), path)
        return from_dict(RunConfig, with_old_defaults(values))
    except (OSError, yaml.YAMLError, TypeError, ValueError) as error:  # UserError too
        raise UserError(f"resume: {path} is not a valid config: {error}") from error


def invalid_state(path: Path, reason: object) -> UserError:
    return UserError(
        f"resume: the training state in {path} is not valid: {reason}\n"
        f"weights={quoted(path)} starts a new run from its weights."
    )
