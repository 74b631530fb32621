"""Two real processes that talk over gloo on the loopback interface."""

import json
import math
import os
import re
import signal
import socket
from pathlib import Path

import pytest
import torch
from torch import distributed

import detector
from detector.config.data import DataConfig
from detector.datasets.splits import load_splits

pytestmark = pytest.mark.slow

LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
TORCHRUN = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
FAULTY_TRAIN, TRAIN = Path(__file__).with_name("faulty_train.py"), Path(__file__).parents[2] / "train.py"


@pytest.fixture(scope="module")
def start_ranks():
    """As torchrun starts them. One store serves all the tests, so each meets what a restart finds in it."""
    store = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}

    def start(launch, *arguments, faults=("", "")):
        environment = {**LOOPBACK, **shared, "WORLD_SIZE": str(len(faults))}
        return [
            launch(*arguments, fault=fault, environment={**environment, "RANK": str(rank)})
            for rank, fault in enumerate(faults)
        ]

    yield start  # not `return`, which would free the store


@pytest.fixture(scope="module")
def uninterrupted(start_ranks, launch_once, stateful, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two ranks")
    for job in start_ranks(launch_once, *stateful, f"output={folder}"):
        job.finish()
    return folder


def test_torchrun_restarts_a_killed_rank_and_changes_no_bit(launch, stateful, uninterrupted, assert_same_run, tmp_path):
    fault = "if (RANK, ATTEMPT) == (1, 0): in_step(7, kill, 5000)"
    script = [FAULTY_TRAIN, fault, *stateful, "output=run", "resume=auto", "data.workers=1"]
    printed = launch(*TORCHRUN, "--max-restarts=1", *script, environment=LOOPBACK).finish()
    assert "from scratch, fp16 on 2 x cpu" in printed and "resumed at step 6" in printed
    assert_same_run(tmp_path / "run", uninterrupted)


@pytest.fixture
def assert_resumes_exactly(start_ranks, launch, assert_same_run, tmp_path):
    def check(*keys):
        for job in start_ranks(launch, *keys, "output=whole"):
            job.finish()
        for job in start_ranks(launch, *keys, "output=run", faults=["", "in_step(2, send('SIGTERM'))"]):
            job.finish(143)
        for job in start_ranks(launch, "train", "resume=run"):
            job.finish()
        assert_same_run(tmp_path / "run", tmp_path / "whole")

    return check


@pytest.mark.parametrize("head", ["masks", "keypoints", "rotated"])
def test_two_ranks_train_a_head_and_resume_bit_for_bit(assert_resumes_exactly, stateful, head, request, tmp_path):
    assert_resumes_exactly(*stateful, *request.getfixturevalue(f"with_{head}"), "train.steps=6")
    assert f"{head.removesuffix('s')}_AP" in json.loads((tmp_path / "run/metrics.json").read_bytes())


def test_two_ranks_train_a_transformer_and_resume_bit_for_bit(assert_resumes_exactly, quick):
    pytest.importorskip("timm")
    model = "model.backbone=timm/test_vit model.dcn_stages=[] model.attention_windows=2 model.frozen_stages=2"
    training = "weights=null train.steps=4 train.optimizer=muon train.layer_decay=0.8 train.loss_scale=16"
    assert_resumes_exactly(*quick, *model.split(), *training.split())


def test_torchrun_makes_one_folder_and_saves_on_sigterm(launch, quick, stored, tmp_path):
    job = launch(*TORCHRUN, TRAIN, *quick[1:], "train.steps=100000", "train.eval_every=0", environment=LOOPBACK)
    job.read_until("step 1/100000")
    os.kill(job.process.pid, signal.SIGTERM)
    job.read_until()
    job.process.join()
    (folder,), (step,) = (tmp_path / "outputs").iterdir(), re.findall(r"Interrupted at step (\d+)", job.printed)
    assert job.process.exitcode != 0 and stored(folder)["training"]["stepper"]["steps"] == int(step)


def test_a_signal_to_one_rank_saves_and_ends_both(
    start_ranks, launch, stateful, uninterrupted, assert_same_run, tmp_path
):
    first, second = start_ranks(launch, *stateful, "output=run", faults=["", "in_step(6, send('SIGTERM'))"])
    assert "Interrupted at step 7" in first.finish(143) and not second.finish(143)
    for job in start_ranks(launch, "train", "resume=run"):
        job.finish()
    assert_same_run(tmp_path / "run", uninterrupted)


def test_an_image_that_one_rank_cannot_read_saves_and_ends_both(start_ranks, launch, quick, stored, tmp_path):
    first, second = start_ranks(launch, *quick, "output=run", faults=["", "in_step(2, lose_images)"])
    assert "run/last.pt holds step 3" in first.finish(2) and "lost.jpg" in second.finish(2)
    assert stored(tmp_path / "run")["training"]["stepper"]["steps"] == 3


@pytest.mark.parametrize("dying", [0, 1])
def test_a_rank_that_dies_ends_the_other(start_ranks, launch, quick, dying):
    jobs = start_ranks(launch, *quick, faults=["in_step(2, kill, 5000)" * (rank == dying) for rank in range(2)])
    jobs[dying].finish(-signal.SIGKILL)
    assert ("another rank has ended" in jobs[1 - dying].finish(1)) == (dying == 1)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_ranks_skip_together_and_one_writes(start_ranks, launch, quick, board, tmp_path, tmp_path_factory, precision):
    own = tmp_path_factory.mktemp("weights")
    trouble = "forbid_writing(); change_batches(poisoned, [0, 3]); change_batches(without_boxes, [1, 2])"
    faults = [f"keep_weights('{own}/0')", f"keep_weights('{own}/1'); {trouble}"]
    keys = [f"precision={precision}", "train.loss_scale=16", "train.micro_batch=1", "train.log_every=1"]
    first, second = start_ranks(launch, *quick, *keys, faults=faults)
    assert "2 of 6 steps were skipped" in first.finish() and not second.finish()
    torch.testing.assert_close(torch.load(own / "0"), torch.load(own / "1"), rtol=0, atol=0)
    (folder,) = (tmp_path / "outputs").iterdir()
    assert len(list(folder.glob("events*"))) == 1
    assert [math.isfinite(loss) for _, loss in board(folder)["train/loss"]] == [False, True, True, False, True, True]


def test_the_diagnosis_names_the_images_of_the_rank_that_fails(start_ranks, launch, quick):
    first, second = start_ranks(launch, *quick, "train.steps=99", "train.loss_scale=1", faults=["", "poison_reads()"])
    assert re.search(r"First overflow: backbone.*\n  Images: \S+\.jpg, \S+\.jpg\n", first.finish(1))
    second.finish(1)


def test_two_ranks_take_the_step_of_two_micro_batches(start_ranks, launch, quick, stored, tmp_path):
    # The samplers take every candidate, so the ranks' own random numbers change only the order of a sum.
    keys = "model.rpn_samples=1000000 model.roi_samples=1000000 precision=fp32 train.optimizer=sgd train.steps=1"
    arguments = [*quick, *keys.split(), "train.clip_norm=null", "train.lr=0.2", "train.micro_batch=2"]
    jobs = [launch(*arguments, "output=one"), launch(*arguments, "output=start", "train.lr=0")]
    for job in [*jobs, *start_ranks(launch, *arguments, "output=two")]:
        job.finish()
    start, one, two = (stored(tmp_path / name)["weights"] for name in ("start", "one", "two"))
    assert (one["rpn.conv.weight"] - start["rpn.conv.weight"]).abs().max() > 1e-4
    torch.testing.assert_close(two, one, rtol=1e-4, atol=1e-6)


def test_scores_do_not_depend_on_the_number_of_ranks(start_ranks, launch, trained, shapes, tmp_path):
    data = {"train": str(shapes / "train.json"), "val": str(shapes / "val.json")}
    assert len(load_splits(DataConfig(**data), 0).val) == 7  # two batches: uneven on two ranks, and none for a third
    keys = "device=cpu train.steps=1 train.lr=0 train.batch_size=6 train.val_loss=true data.workers=0"
    arguments = [
        "train",
        "experiment=null",
        f"weights={trained}",
        *(f"data.{name}={path}" for name, path in data.items()),
        *keys.split(),
    ]
    scores = []
    for count in (1, 2, 3):
        for job in start_ranks(launch, *arguments, f"output={count}", faults=[""] * count):
            job.finish()
        metrics = json.loads((tmp_path / str(count) / "metrics.json").read_text())
        scores.append({key: metrics[key] for key in ("AP", "AP50", "AP75", "AR100", "per_class", "best_f1", "loss")})
    assert scores[0] == scores[1] == scores[2] and 0.3 < scores[0]["AP"] < 1
    assert detector.load(tmp_path / "3" / "best.pt").classes == list(scores[0]["per_class"])


@pytest.mark.parametrize(
    "key, message", [("train.batch_size=3", "a multiple of the 2 ranks"), ("data.train=nothing.json", "nothing.json")]
)
def test_a_mistake_ends_every_rank_and_leaves_nothing(start_ranks, launch, quick, tmp_path, key, message):
    assert all(message in job.finish(2) for job in start_ranks(launch, *quick, key))
    assert not list(tmp_path.iterdir())


def test_a_sweep_on_two_ranks_gives_each_job_one_folder(start_ranks, launch, quick, stored, tmp_path):
    for job in start_ranks(launch, *quick, "--multirun", "train.steps=1,2"):
        job.finish()
    (parent,) = (tmp_path / "outputs").iterdir()
    steps = {folder.name: stored(folder)["training"]["stepper"]["steps"] for folder in parent.iterdir()}
    assert steps == {"0-train.steps=1": 1, "1-train.steps=2": 2}


def test_ranks_that_replay_graphs_take_the_steps_of_eager_ones(start_ranks, launch, quick, assert_same_run, tmp_path):
    arguments = [*quick, "train.steps=8", "train.ema_decay=0.9", "precision=fp32", "train.micro_batch=1"]
    for job in start_ranks(launch, *arguments, "output=eager"):
        job.finish()
    # One rank has to give its graphs up, and the other goes on with its own.
    faults = [
        "replay_graphs()",
        "replay_graphs(); import detector.runtime.replay as r; r._relative_difference = lambda *_: 1",
    ]
    first, second = (job.finish() for job in start_ranks(launch, *arguments, "output=graphs", faults=faults))
    assert re.search("[2-9] proven", first) and "without CUDA graphs" not in first and "without CUDA graphs" in second
    assert_same_run(tmp_path / "eager", tmp_path / "graphs")


def test_ranks_agree_on_the_steps_that_fit_a_budget(launch, start_ranks, quick, stored, tmp_path):
    keys = [key for key in quick if not key.startswith("train.steps")]
    for job in start_ranks(launch, *keys, "train.minutes=0.15", "data.workers=1", "output=run"):
        job.finish()  # ranks that disagreed would hang, or lose each other
    planned = stored(tmp_path / "run")["training"]["schedule"]["total"]
    assert stored(tmp_path / "run")["training"]["history"]["evaluated_step"] == planned
