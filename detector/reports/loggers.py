"""Sending a run's scalars and config to MLflow and W&B, which their own environment variables set up."""

import os
import re
import threading
import time
import uuid
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from queue import SimpleQueue
from typing import Any

from detector.errors import UserError
from detector.runtime.log import log

_PROJECT = "detector"
_PATIENCE_SECONDS = 60  # at the end of a run, for what is yet to be sent


class _Mlflow:
    def __init__(self, run_id: str | None, title: str, keys: Mapping[str, Any]) -> None:
        from mlflow import MlflowClient, MlflowException
        from mlflow.entities import Param, RunTag

        self._client, run = MlflowClient(), None
        with suppress(MlflowException):  # it was deleted, or is in another store
            run = self._client.get_run(run_id) if run_id else None
        if run is None or run.info.lifecycle_stage != "active":
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            known = self._client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else self._client.create_experiment(name)
            run = self._client.create_run(experiment, run_name=title)
        self.run_id, stored, texts = run.info.run_id, run.data.params, {key: str(keys[key])[:500] for key in keys}
        new = [Param(key, text) for key, text in texts.items() if key not in stored]
        # A parameter cannot be changed.
        changed = [RunTag(f"resumed.{key}", text) for key, text in texts.items() if stored.get(key, text) != text]
        self._client.update_run(self.run_id, "RUNNING")
        self._client.log_batch(self.run_id, params=new, tags=changed)

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self._client.log_batch(self.run_id, [Metric(name, value, now, step) for name, value in scalars.items()])

    def end(self, is_complete: bool) -> None:
        self._client.set_terminated(self.run_id, "FINISHED" if is_complete else "FAILED")


class _Wandb:
    def __init__(self, run_id: str | None, title: str, keys: Mapping[str, Any]) -> None:
        import wandb

        self.run_id = run_id or uuid.uuid4().hex
        # By default it would also send the terminal's text, the repository, the packages and the machine's details.
        quiet: Any = {"console": "off", "disable_git": True, "x_disable_meta": True, "x_save_requirements": False}
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", title),
            id=self.run_id,
            resume="allow",
            reinit="create_new",  # the caller may have a run of its own
            settings=wandb.Settings(save_code=False, x_disable_stats=True, **quiet),
        )
        self._run.config.update(dict(keys), allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # its own step cannot go back, as a killed run's does

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def end(self, is_complete: bool) -> None:
        self._run.finish(exit_code=int(not is_complete))


class Logger:
    """One service, written to from a thread, so that no step or checkpoint waits for it. A failure ends only this."""

    def __init__(self, name: str, run_id: str | None, title: str, keys: Mapping[str, Any]) -> None:
        self.name, self.run_id = name, run_id
        self._calls: SimpleQueue[Any] = SimpleQueue()
        self._thread = threading.Thread(target=self._send, daemon=True)
        try:
            self._service: _Mlflow | _Wandb = (_Mlflow if name == "mlflow" else _Wandb)(run_id, title, keys)
        except Exception as error:
            self._give_up(error)
        else:
            self.run_id = self._service.run_id
            self._thread.start()

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        if self._thread.is_alive():
            named = {_metric_name(tag): float(value) for tag, value in scalars.items()}
            self._calls.put(partial(self._service.write, step, named))

    def end(self, is_complete: bool) -> None:
        if self._thread.is_alive():
            self._calls.put(partial(self._service.end, is_complete))
            self._calls.put(None)
            self._thread.join(_PATIENCE_SECONDS)
        if self._thread.is_alive():
            self._give_up(f"no answer in {_PATIENCE_SECONDS} s")

    def _send(self) -> None:
        try:
            while call := self._calls.get():
                call()
        except Exception as error:
            self._give_up(error)

    def _give_up(self, cause: object) -> None:
        log.warning(f"train.loggers: {self.name} failed, and gets no more of this run. TensorBoard has all.\n{cause}")


def require_loggers(names: Sequence[str]) -> None:
    if missing := [name for name in names if not find_spec(name)]:
        packages = " ".join("mlflow-skinny sqlalchemy alembic" if name == "mlflow" else name for name in missing)
        raise UserError(f"train.loggers needs {' and '.join(missing)}.\nRun: pip install {packages}")


def _metric_name(tag: str) -> str:
    """Replace what MLflow refuses in a class's name, or W&B reads as nesting. A checksum keeps such names apart."""
    group, _, name = tag.partition("/")
    plain = re.sub(r"[^\w -]", "_", name)[:100]
    return tag if plain == name else f"{group}/{plain}-{zlib.crc32(ascii(name).encode()):08x}"
