"""`train.minutes` and the time left. The clock is simulated, so that no test depends on the machine's speed."""

import json
import random
import re
from unittest.mock import Mock

import pytest
import torch
import yaml

from detector.config.keys import to_dict
from detector.config.layers import Layers, resolve
from detector.config.training import RunConfig, TrainConfig
from detector.training import validation
from detector.training.schedule import Schedule
from detector.training.step import Stepper
from detector.training.trainer import Trainer


class Clock:
    """A step takes `fixed` seconds and more by its pixels, with noise. An evaluation takes `evaluation` seconds."""

    now, fixed, per_megapixel, evaluation, trains = 1.0, 0.5, 60.0, 12.0, False

    def slowdown(self):
        return 1


@pytest.fixture
def clock(monkeypatch):
    clock, noise = Clock(), random.Random(0)
    real_step, real_validate = Stepper.step, validation.validate

    def step(stepper, batches, rate):
        megapixels = sum(batch.sizes.prod(1).sum().item() for batch in batches) / 1e6
        clock.now += (clock.fixed + clock.per_megapixel * megapixels) * noise.uniform(0.8, 1.2) * clock.slowdown()
        if clock.trains:
            real_step(stepper, batches, rate)
        else:
            stepper.steps += 1

    def validate(stepper, source):
        clock.now += clock.evaluation * clock.slowdown()
        return real_validate(stepper, source)

    monkeypatch.setattr(Stepper, "step", step)
    monkeypatch.setattr(validation, "validate", validate)
    for module in ("timing", "schedule"):
        monkeypatch.setattr(f"detector.training.{module}.monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def growing(quick):
    keys = [key for key in quick if not key.startswith(("train.steps", "train.eval_every"))]
    return [*keys, "augment.start_scale=0.6", "train.eval_every=null", "output=run"]


def outcome(folder):
    metrics = json.loads((folder / "metrics.json").read_text())
    return sum(metrics["seconds"].values()), metrics["step"], yaml.safe_load((folder / "config.yaml").read_text())


@pytest.mark.parametrize(
    ("keys", "slowdown"),
    [
        ([], lambda now: 1),
        (["data.workers=1"], lambda now: 2 if now > 200 else 1),  # another job starts
        (["train.eval_every=40"], lambda now: 3 if now < 100 else 1),
    ],
)
def test_a_run_ends_within_five_percent_of_its_budget(keys, slowdown, clock, run, growing, stored, tmp_path):
    clock.slowdown = lambda: slowdown(clock.now)
    printed = run(*growing, "train.minutes=6", *keys)
    seconds, evaluated_step, config = outcome(tmp_path / "run")
    assert 0.95 * 360 <= seconds <= 360 and "over train.minutes" not in printed
    assert evaluated_step == stored("run")["training"]["schedule"]["total"] > 50
    assert (config["train"]["minutes"], config["train"]["steps"]) == (6, None)


def test_a_resumed_run_uses_what_is_left_and_can_be_given_more(clock, run, growing, before_step, tmp_path):
    def interrupt_once(interrupts=[KeyboardInterrupt]):  # noqa: B006
        if interrupts:
            raise interrupts.pop()

    before_step([50], interrupt_once)
    command = [*growing, "train.minutes=6", "resume=auto"]
    run(*command, status=130)
    clock.now += 10_000
    assert "resumed at step 50" in run(*command)
    seconds, steps, _ = outcome(tmp_path / "run")
    assert 0.95 * 360 <= seconds <= 360
    run(*command)
    assert outcome(tmp_path / "run")[:2] == (seconds, steps)
    run("train", "resume=run", "train.minutes=9")
    assert 0.95 * 540 <= outcome(tmp_path / "run")[0] <= 540


@pytest.mark.parametrize("format", [3, 4])
def test_a_resumed_run_goes_on_with_its_plans(format, clock, run, growing, before_step, stored, monkeypatch):
    before_step([50], Mock(side_effect=KeyboardInterrupt))
    clock.slowdown = lambda: 2 if clock.now > 30 else 1
    run(*growing, "train.minutes=6", status=130)
    content = stored("run")
    plan = content["training"]["schedule"]
    assert len(plan["earlier_plans"]) > 1
    if format == 3:  # which held them among the keys
        del content["training"]["schedule"], content["training"]["recipe"]
        content["training"]["config"]["train"] |= {"steps": plan["total"], "earlier_plans": plan["earlier_plans"]}
        torch.save(content | {"format_version": 3}, "run/last.pt")
    plans = []
    monkeypatch.setattr(Trainer, "train", lambda self, *_: plans.append(to_dict(self.schedule.plan())))
    assert "6 minutes" in run("train", "resume=run")
    run("train", "resume=run", "train.steps=70")
    assert plans == [plan, {"total": 70, "earlier_plans": []}]


def test_a_budget_that_is_too_short_still_gives_a_scored_model_and_says_so(clock, run, growing, tmp_path):
    assert "over train.minutes=0.02" in run(*growing, "train.minutes=0.02")
    assert outcome(tmp_path / "run")[1] <= 2 and (tmp_path / "run/best.pt").exists()


@pytest.mark.parametrize("fixed", [0.1, 1.5])
def test_the_time_left_allows_for_growing_images_and_evaluations(fixed, clock, run, growing, monkeypatch):
    clock.fixed, clock.evaluation, guesses = fixed, 12.0, []
    show = "detector.reports.progress.ProgressBar.show"
    monkeypatch.setattr(show, lambda bar, status="", left=None: guesses.append((clock.now, left)))
    run(*growing, "train.steps=300", "train.log_every=10", "train.eval_every=25")
    ratios = [left / (clock.now - now) for now, left in guesses if now > 60 and left is not None]
    assert len(ratios) > 20 and all(0.8 < ratio < 1.2 for ratio in ratios), ratios


@pytest.mark.parametrize(("fixed", "times"), [(1, 0), (100, 1)])
def test_a_long_run_names_the_key_once(fixed, times, clock, run, growing):
    clock.fixed = fixed
    assert len(re.findall("train.minutes=N", run(*growing, "train.steps=60", "train.log_every=10"))) == times


@pytest.mark.parametrize(
    ("lower", "higher", "has_budget"),
    [
        ({"train.steps": 5}, {"train.minutes": 1}, True),
        ({"train.epochs": 5}, {"train.minutes": 1}, True),
        ({"train.minutes": 1}, {"train.steps": 5}, False),
        ({"train.minutes": 1}, {"train.epochs": 5}, False),
        ({}, {"train.minutes": 1, "train.steps": 5}, False),
    ],
)
def test_the_length_that_is_given_last_wins(lower, higher, has_budget):
    assert bool(resolve(RunConfig, Layers(presets=lower, user=higher)).config.train.minutes) == has_budget


@pytest.mark.parametrize(
    ("steps_per_epoch", "total", "cost", "patience", "interval"),
    [
        (5, 3000, 1, None, 200),
        (112, 3000, 1, None, 224),
        (112, 784, 1, None, 112),
        (112, 784, 11, None, 224),
        (7, 84, 1, None, 56),
        (5, 3000, 11, 4, 50),
    ],
)
def test_by_default_evaluations_are_few_and_follow_whole_epochs(steps_per_epoch, total, cost, patience, interval):
    schedule = Schedule(TrainConfig(patience=patience), total, steps_per_epoch, cost)
    due = [step for step in range(1, total + 1) if schedule.evaluation_is_due(step, 0)]
    assert due == [*range(interval, total, interval), total] and schedule.evaluations_left(0, 0, total) == len(due)


def test_autofit_measures_the_speed_and_a_queued_job_keeps_its_choice(clock, run, shapes, monkeypatch, tmp_path):
    times = iter([0, 9, 10, 11])  # the second pass takes a second
    monkeypatch.setattr("detector.training.starting_model.monotonic", lambda: next(times))
    small = "weights=null model.stem_channels=4 model.fpn_channels=8 model.head_channels=8 data.workers=0 device=cpu"
    command = ["train", "experiment=quick", *small.split(), f"data.train={shapes / 'train.json'}"]
    command += ["train.minutes=0.03", "output=run", "resume=auto"]
    assert "Autofit model.min_size=224 model.max_size=373" in run(*command)
    assert "resumed at step" in run(*command) and outcome(tmp_path / "run")[2]["model"]["min_size"] == 224
