"""Real processes, ended by real signals."""

import os
import random
import signal

import pytest

pytestmark = pytest.mark.slow

KILLED = -signal.SIGKILL


@pytest.fixture(scope="module")
def uninterrupted(launch_once, stateful, stored, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    launch_once(*stateful, f"output={folder}").finish()
    assert 0 < stored(folder)["training"]["stepper"]["counters"]["skipped"] < 6  # so the scaler's state matters
    return folder


@pytest.mark.parametrize("seed, workers", [(0, 0), (1, 1), (2, 2)])
def test_kills_at_seeded_moments_change_no_bit(
    launch, stateful, uninterrupted, assert_same_run, board, tmp_path, seed, workers
):
    draw = random.Random(seed)
    faults = [
        f"in_step({draw.randrange(2)}, kill, {draw.randrange(1, 20_000)})",  # before the first checkpoint
        f"in_save('last.pt', 2, kill, {draw.random()})",
        "in_evaluation(2, kill)",
        f"in_save('best.pt', 1, kill, {draw.random()})",
        f"in_step({draw.randrange(6, 9)}, kill, {draw.randrange(1, 20_000)})",
        f"in_step({draw.randrange(9, 11)}, kill, {draw.randrange(1, 20_000)})",
    ]
    arguments = [*stateful, "output=run", f"data.workers={workers}", "train.log_every=1"]
    for fault in faults:
        launch(*arguments, fault=fault).finish(KILLED)
        arguments = ["train", "resume=run"]
    assert "resumed at step" in launch(*arguments).finish()
    assert_same_run(tmp_path / "run", uninterrupted)
    assert not list(tmp_path.glob("run/.partial*"))
    assert [step for step, _ in board(tmp_path / "run")["train/lr"]] == list(range(1, 13))


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_sgd_resumes_bit_for_bit_from_one_command_line(launch, quick, assert_same_run, tmp_path, precision):
    keys = [f"precision={precision}", "train.optimizer=sgd", "train.micro_batch=3", "train.checkpoint_every=1"]
    launch(*quick, *keys, "output=whole").finish()
    queued = [*quick, *keys, "output=run", "resume=auto"]
    assert "from scratch" in launch(*queued, fault="in_step(3, kill, 5000)").finish(KILLED)
    assert "resumed at step 3" in launch(*queued).finish()
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("method", ["fork", "forkserver"])  # Linux's defaults before and since Python 3.14
def test_no_worker_outlives_a_killed_run(launch, quick, method):
    fault = f"multiprocessing.set_start_method('{method}'); in_step(2, kill)"
    assert "step 1/100" in launch(*quick, "train.steps=100", "data.workers=1", fault=fault).finish(KILLED)


@pytest.mark.parametrize(
    "name, group",
    [("SIGINT", True), ("SIGTERM", True), ("SIGTERM", False), ("SIGHUP", True), ("SIGUSR1", True)],
)
def test_a_signal_ends_the_step_and_saves_it(launch, stateful, uninterrupted, assert_same_run, tmp_path, name, group):
    fault, queued = f"in_step(6, send('{name}', {group}), 5000)", [*stateful, "output=my run", "resume=auto"]
    printed = launch(*queued, "data.workers=2", fault=fault).finish(128 + signal.Signals[name])
    assert "Interrupted at step 7. Go on with: detector train resume='my run'" in printed
    assert "resumed at step 7" in launch(*queued, "data.workers=0").finish()
    assert_same_run(tmp_path / "my run", uninterrupted)


@pytest.mark.parametrize(
    "fault, step",
    [
        ("in_save('last.pt', 1, send('SIGTERM', True))", 2),
        ("in_evaluation(1, send('SIGTERM', True))", 5),
        ("in_save('best.pt', 1, send('SIGTERM', True))", 5),
        ("in_step(11, send('SIGTERM', True))", 12),
    ],
)
def test_a_signal_outside_a_step_loses_nothing(launch, stateful, uninterrupted, assert_same_run, tmp_path, fault, step):
    launch(*stateful, "output=run", "data.workers=1", fault=fault).finish(143)
    assert f"resumed at step {step}" in launch("train", "resume=run", "data.workers=0").finish()
    assert_same_run(tmp_path / "run", uninterrupted)


def test_a_signal_while_workers_start_is_no_crash(launch, quick):
    fault = "multiprocessing.set_start_method('fork'); as_a_worker_starts(send('SIGTERM', True))"
    assert "Interrupted at step" in launch(*quick, "data.workers=2", fault=fault).finish(143)


def test_a_second_ctrl_c_ends_at_once_and_names_the_saved_step(launch, stateful, stored, tmp_path):
    printed = launch(*stateful, "output=run", fault="in_step(3, send('SIGINT', times=2))").finish(130)
    assert stored(tmp_path / "run")["training"]["stepper"]["steps"] == 2
    assert "Interrupted at step 2." in printed


def test_ctrl_c_saves_although_it_has_ended_the_reader_of_the_output(launch, quick, stored, tmp_path):
    job = launch(*quick, "output=run", fault="in_step(2, pause)")  # as in `detector train 2>&1 | tee log`
    job.read_until("paused")
    job.pipe.close()
    os.killpg(job.process.pid, signal.SIGINT)
    os.kill(job.process.pid, signal.SIGUSR2)
    job.finish(130)
    assert stored(tmp_path / "run")["training"]["stepper"]["steps"] == 3


def test_a_run_under_nohup_outlives_its_terminal(launch, quick):
    fault = "signal.signal(signal.SIGHUP, signal.SIG_IGN); in_step(2, send('SIGHUP', True))"
    assert "step 6/6" in launch(*quick, "data.workers=1", fault=fault).finish()


def test_a_closed_terminal_saves_although_nothing_can_be_printed(launch, quick, stored, tmp_path):
    job = launch(*quick, "output=run", fault="in_step(2, in_a_terminal())")
    job.read_until()
    job.process.join()
    assert stored(tmp_path / "run")["training"]["stepper"]["steps"] == 3


def test_a_second_job_cannot_enter_a_running_one(launch, run, quick):
    job = launch(*quick, "output=run", fault="in_step(2, pause)")
    job.read_until("paused")
    assert "another job is writing to run" in run(*quick, "output=run", "resume=auto", status=2)
    os.kill(job.process.pid, signal.SIGUSR2)
    assert "Best AP" in job.finish()


def test_a_killed_worker_ends_the_run_with_the_key_to_lower(launch, quick):
    printed = launch(*quick, "train.steps=100", "data.workers=2", fault="in_step(2, kill_a_worker)").finish(2)
    assert "data.workers" in printed and "last.pt holds step" in printed
