"""A run in progress, and last.pt, which holds all of it that resuming needs."""

import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from detector.inference.sources.read_ahead import SplitSource
from detector.loading.loader import TrainingBatches
from detector.reports.board import Board
from detector.reports.progress import ProgressBar
from detector.runtime import ranks
from detector.training.divergence import DivergenceTest
from detector.training.folder import LAST, invalid_state, stored_config
from detector.training.pace import Pace
from detector.training.schedule import Schedule
from detector.training.step import Stepper
from detector.training.timing import Stopwatch
from detector.weights.checkpoint import Weights, in_model_order


@dataclass
class History:
    """What last.pt remembers besides the Stepper."""

    seconds: float = 0.0  # spent on steps, without evaluations and saves
    wall_seconds: dict[str, float] = field(default_factory=dict)  # by phase; releases before 0.3 stored none
    evaluated_step: int = 0
    best_step: int = 0
    best_ap: float = -1.0
    evaluations_since_best: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)
    val_digest: str | None = None  # of the split that the scores are from; 0.1 stored none


@dataclass
class RunState:
    stepper: Stepper
    history: History
    batches: TrainingBatches
    val: SplitSource
    schedule: Schedule
    folder: Path
    stopwatch: Stopwatch
    divergence: DivergenceTest | None = None  # made from the first batch

    def __post_init__(self) -> None:
        self.saved_step = self.logged_step = self.stepper.steps
        self.clock = time.monotonic()  # when the steps since `logged_step` began
        self.pace = Pace(self.schedule, self.stepper.config.augment)
        self.minutes_hint_shown = False
        self.board = Board(self.folder)
        self.bar = ProgressBar("step", self.schedule.known_total(), self.stepper.steps, visible=ranks.index() == 0)

    def seconds_left(self, total: int | None = None) -> float | None:
        """Predict how long the rest of the run takes, or would take with another total."""
        return self.pace.seconds_left(self.stepper.steps, self.history.evaluated_step, total or self.schedule.total)


def save_last(run: RunState) -> None:
    """Write last.pt. All ranks call it together."""
    with run.stopwatch.timing("saving"):
        ranks.on_first(lambda: write_last(run))
    run.saved_step, run.clock = run.stepper.steps, time.monotonic()


def write_last(run: RunState) -> None:
    """Write last.pt from this rank, without the others."""
    run.history.wall_seconds = run.stopwatch.seconds()
    config, stepper = stored_config(run.stepper.config), run.stepper.state_dict()
    training = {"config": config, "stepper": stepper, "history": asdict(run.history)}
    replace(run.stepper.checkpoint(), training=training).save(run.folder / LAST)


def restore(stepper: Stepper, training: dict[str, Any], weights: Weights, path: Path) -> History:
    """Load the training state of the file at `path` into a Stepper that was made from its weights."""
    try:
        optimizer = in_model_order(training["stepper"]["optimizer"], stepper.optimizer, stepper.model, weights)
        stepper.load_state_dict(training["stepper"] | {"optimizer": optimizer})
        return History(**training["history"])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise invalid_state(path, repr(error)) from error
