"""A run's folder: writing its config, checkpoints and metrics, and reading back what a resumed run needs.

last.pt is written first and holds everything. best.pt and metrics.json follow from it, so a run that was killed
between them writes them when it is resumed.
"""

import json
import shlex
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from detector.config.keys import from_dict, to_dict
from detector.config.run_file import CONFIG, RunFile, has_run_file, read_run_file
from detector.config.training import RunConfig
from detector.errors import UserError
from detector.reports.board import EVENTS
from detector.runtime import ranks
from detector.runtime.files import atomic_write, write_json, write_text
from detector.runtime.outputs import Outputs
from detector.runtime.written import Record
from detector.training.optimizer import parameters_by_kind
from detector.training.schedule import Plan, Schedule
from detector.training.step import Stepper
from detector.training.timing import Stopwatch
from detector.training.validation import History
from detector.weights.checkpoint import Checkpoint, in_model_order, read_file

LAST, BEST, METRICS = "last.pt", "best.pt", "metrics.json"


class Checkpointer:
    """All ranks call its methods together, and rank 0 writes."""

    def __init__(
        self, outputs: Outputs, stepper: Stepper, schedule: Schedule, stopwatch: Stopwatch, recipe: str
    ) -> None:
        self._outputs, self._stepper, self._schedule, self._stopwatch = outputs, stepper, schedule, stopwatch
        self._run = RunFile(stepper.config, recipe)
        self.folder, self.saved_step = outputs.folder, stepper.steps
        self.metrics: dict[str, Any] = {}  # as in metrics.json

    def begin(self, history: History, last: Checkpoint | None, origin: Path) -> None:
        """Make the folder a run that can be resumed by itself. A resumed run's `last` is from the folder `origin`."""
        if last and origin != self.folder:
            self._write(LAST, replace(last, training={**(last.training or {}), **self._plan()}).save)
            self._copy(origin / BEST, BEST)
            self._copy(origin / METRICS, METRICS)
        self._write(CONFIG, lambda path: write_text(path, self._run.text()))
        self.metrics = ranks.on_first(lambda: _read_metrics(self.folder))
        differs = self.metrics | {"seconds": None} != history.metrics | {"seconds": None}
        if last and differs and self.metrics.get("step", 0) <= history.evaluated_step:
            self.save_scores(history, replace(last, training=None))

    def save(self, history: History, alone: bool = False) -> None:
        """Write last.pt. With `alone`, rank 0 does so without the others, which may have ended."""

        def write() -> None:
            past = asdict(history) | {"wall_seconds": self._stopwatch.seconds()}
            training = {**self._plan(), "stepper": self._stepper.state_dict(), "history": past}
            with self._outputs.writing(LAST) as path:
                replace(self._checkpoint(), training=training).save(path)

        with self._stopwatch.timing("saving"):
            if not alone:
                ranks.on_first(write)
            elif ranks.index() == 0:
                write()
        self.saved_step = self._stepper.steps

    def save_scores(self, history: History, weights: Checkpoint | None = None) -> None:
        """Write best.pt if these weights are the best, and then metrics.json."""
        if history.best_step == self._stepper.steps:
            with self._stopwatch.timing("saving"):
                self._write(BEST, (weights or self._checkpoint()).save)
        self.metrics = history.metrics | {"seconds": self._stopwatch.seconds()}
        self._write(METRICS, lambda path: write_json(path, self.metrics))

    def has_best(self) -> bool:
        return ranks.on_first((self.folder / BEST).is_file)

    def set_best_aside(self, step: int) -> Path:
        name = f"best-at-step-{step}.pt"
        self._copy(self.folder / BEST, name)
        return self.folder / name

    def _write(self, name: str, write: Callable[[Path], None]) -> None:
        def on_first() -> None:
            with self._outputs.writing(name) as path:
                write(path)

        ranks.on_first(on_first)

    def _copy(self, source: Path, name: str) -> None:
        def copy(path: Path) -> None:
            with atomic_write(path) as partial:
                shutil.copyfile(source, partial)

        if ranks.on_first(lambda: source.is_file() and not (self.folder / name).exists()):
            self._write(name, copy)

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint.of(self._stepper.scored_model(), self._stepper.config.precision)

    def _plan(self) -> dict[str, Any]:
        plan = to_dict(self._schedule.plan())
        return {"config": self._run.stored_keys(), "recipe": self._run.recipe, "schedule": plan}


def run_outputs(output: str | Path | None, is_resumed: bool, more: Sequence[str], inputs: Sequence[Path]) -> Outputs:
    """Return the claim on a run's folder. A new run never replaces an earlier one that has begun to train."""
    folder, own = Path(output or "").expanduser(), None
    if is_resumed:
        own = [LAST, BEST, *[CONFIG] * has_run_file(folder), *[METRICS] * bool(_read_metrics(folder))]
        record = Record(folder, "train")
        if record.is_unchanged(LAST):  # then the record is of this run, and shows what the user has changed
            own = [name for name in own if name not in record]
    elif output and holds_run(folder):
        can_resume = (folder / LAST).exists() or not (folder / BEST).exists()
        advice = f"Go on with it by resume={quoted(folder)}, or choose" if can_resume else "Choose"
        raise UserError(f"output: {folder} already holds a run.\n{advice} a new folder.")
    return Outputs(output, "train", [CONFIG, LAST, BEST, METRICS, *more], inputs, resumes=own)


def holds_run(folder: Path) -> bool:
    """A config.yaml alone may be the user's copy of a run's, so there must be another sign that a run wrote it."""
    recorded = [name for name in Record(folder, "train") if name in (CONFIG, BEST) and (folder / name).exists()]
    return bool((folder / LAST).exists() or recorded or (has_run_file(folder) and any(folder.glob(f"{EVENTS}*"))))


def read_run(folder: Path) -> tuple[RunConfig, Checkpoint | None]:
    """Read the run's config, and its last checkpoint unless it was stopped before the first."""
    last, best = folder / LAST, folder / BEST
    if not last.exists() and not best.exists():
        if not (folder / CONFIG).is_file():
            raise UserError(
                f"resume: {folder} is not a run's folder: it has neither {LAST} nor {CONFIG}.\n"
                "If a run was stopped there before it wrote them, give its first command again."
            )
        return read_run_file(folder).config, None
    try:
        checkpoint = read_file(last)
    except UserError as error:
        advice = f"\nweights={quoted(best)} and a new output= start a new run from the best weights."
        raise UserError(f"resume: {error}{advice if best.exists() else ''}") from error
    if not isinstance(checkpoint, Checkpoint) or not checkpoint.training:
        raise _invalid_state(last, "there is none.")
    try:
        return from_dict(RunConfig, checkpoint.training.get("config"), "config."), checkpoint
    except UserError as error:
        raise _invalid_state(last, error) from error


def restore(last: Checkpoint, path: Path, stepper: Stepper, stopwatch: Stopwatch) -> tuple[History, Plan]:
    """Load the training state of the file at `path` into a Stepper that was made from its weights."""
    training = last.training or {}
    try:
        kinds = parameters_by_kind(stepper.model, stepper.config.train).values()
        optimizer = in_model_order(training["stepper"]["optimizer"], kinds, stepper.model, last.weights)
        stepper.load_state_dict(training["stepper"] | {"optimizer": optimizer})
        history = dict(training["history"])
        stopwatch.add_earlier(history.pop("wall_seconds"))
        return History(**history), from_dict(Plan, training["schedule"], "schedule.")
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise _invalid_state(path, repr(error)) from error


def quoted(path: Path) -> str:
    """Quote a path for a command that the user may paste into a shell."""
    return shlex.quote(str(path))


def _read_metrics(folder: Path) -> dict[str, Any]:
    """Return nothing unless a run wrote them."""
    try:
        metrics = dict(json.loads((folder / METRICS).read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}
    return metrics if "best_step" in metrics else {}


def _invalid_state(path: Path, reason: object) -> UserError:
    return UserError(
        f"resume: the training state in {path} is not valid: {reason}\n"
        f"weights={quoted(path)} and a new output= start a new run from its weights."
    )
