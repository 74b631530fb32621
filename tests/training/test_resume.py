import errno
import itertools
import json
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import yaml

from detector.cli import main
from detector.loading.loader import TrainingBatches
from detector.training.step import Stepper

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"


@pytest.fixture(scope="module")
def finished(quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    main([*quick, "train.ema_decay=0.9", "train.loss_scale=64", f"output={folder}"])
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    """tmp_path/run, a run that has ended after 6 steps."""
    return shutil.copytree(finished, tmp_path / "run")


def contents(folder):
    return {
        path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(("events", ".detector"))
    }


def test_a_longer_schedule_goes_on_without_replaying_the_loader(run, folder, board, monkeypatch):
    read, steps = TrainingBatches.read, []
    monkeypatch.setattr(TrainingBatches, "read", lambda self, *when: steps.append(when[0]) or read(self, *when))
    assert "resumed at step 6" in run("train", "resume=run", "train.steps=8")
    assert steps == [6, 7]
    assert dict(board(folder)["train/lr"])[7] == pytest.approx(1e-3 * (0.5 - 0.5**0.5 / 2))  # 3/4 along the cosine
    assert yaml.safe_load((folder / "config.yaml").read_text())["train"]["steps"] == 8
    run("train", "resume=run", "train.epochs=2")
    assert steps == [6, 7, 8, 9] and json.loads((folder / "metrics.json").read_text())["step"] == 10


@pytest.mark.slow
def test_each_precision_resumes_from_another(run, folder, board, stored):
    for steps, precision in enumerate(["bf16", "fp32", "fp16"], 7):
        before = stored(folder)["weights"]["rpn.conv.weight"]
        run("train", "resume=run", f"precision={precision}", f"train.steps={steps}")
        after = stored(folder)
        assert after["precision"] == precision and (after["weights"]["rpn.conv.weight"] - before).abs().max() > 0
    assert [scale for _, scale in board(folder)["train/loss_scale"]][-4:] == [64, 1, 1, 64]


@pytest.mark.slow
def test_ema_can_be_turned_off_and_on(run, folder, stored):
    raw = stored(folder)["training"]["stepper"]["raw_weights"]
    for keys in (["train.steps=7", "train.ema_decay=null"], ["train.steps=8", "train.ema_decay=0.9"]):
        run("train", "resume=run", "train.lr=0", *keys)
        torch.testing.assert_close(stored(folder)["weights"], raw, rtol=0, atol=0)


def test_a_finished_run_that_is_queued_again_changes_nothing(run, quick, folder):
    before = contents(folder)
    assert "Best AP" in run(*quick, "output=run", "resume=auto")
    assert contents(folder) == before


def test_resuming_into_another_folder_copies_the_run_before_its_first_step(run, folder, tmp_path, monkeypatch):
    before = contents(folder)
    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "step", Mock(side_effect=KeyboardInterrupt))
        run("train", "resume=run", "output=fork", "train.steps=8", status=130)
    assert (tmp_path / "fork" / "best.pt").read_bytes() == before["best.pt"]
    assert "resumed at step 6" in run("train", "resume=fork", "train.steps=8")
    assert contents(folder) == before


@pytest.mark.slow
def test_a_moved_run_resumes_from_another_working_directory(run, quick, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(shapes)
    run(*quick, "data.train=train.json", "train.steps=1", f"output={tmp_path / 'old'}")
    monkeypatch.chdir(tmp_path)
    Path("old").rename("new")
    assert "resumed at step 1" in run("train", "resume=new", "train.steps=2")
    assert not Path("old").exists()


@pytest.mark.parametrize("keys", [["output=run"], ["output=run", "resume={finished}"]])
def test_a_run_is_never_overwritten(run, quick, folder, finished, keys):
    before = contents(folder)
    assert "run already holds a run" in run(*quick, *(key.format(finished=finished) for key in keys), status=2)
    assert contents(folder) == before


@pytest.mark.parametrize(
    "key, message",
    [
        ("model=r18_lite", "model.backbone was resnet10, not resnet18"),
        ("model.dcn_stages=[]", "model.dcn_stages was [4, 5], not []"),
        ("train.batch_size=2", "train.batch_size was 4, not 2"),
        ("train.optimizer=sgd", "train.optimizer was adamw, not sgd"),
        ("seed=1", "seed was 0, not 1"),
        ("train.steps=3", "at step 6, past the 3 asked for"),
        ("resume=elsewhere", "elsewhere is not a run's folder"),
        ("resume=run/last.pt", "run/last.pt is not a run's folder"),
        ("resume=auto", "set output=FOLDER"),
    ],
)
def test_what_cannot_be_resumed_is_refused_by_name(run, folder, key, message):
    before = contents(folder)
    assert message in run("train", "resume=run", key, status=2)
    assert contents(folder) == before


@pytest.mark.parametrize(
    "keys, advice", [(["output=my run"], "resume='my run'"), (["resume=my run", "seed=1"], "weights='my run/last.pt'")]
)
def test_paths_in_advice_can_be_pasted_into_a_shell(run, folder, keys, advice):
    folder.rename("my run")
    assert advice in run("train", *keys, status=2)


def test_other_classes_are_refused_by_name(run, folder, shapes, tmp_path):
    (tmp_path / "other.json").write_text((shapes / "train.json").read_text().replace("circle", "disc"))
    printed = run("train", "resume=run", "data.train=other.json", f"data.images={shapes}", status=2)
    assert "'circle'" in printed and "'disc'" in printed and "weights=" in printed


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "missing", "weights only"])
def test_a_damaged_last_checkpoint_is_named_and_nothing_is_overwritten(run, quick, folder, damage):
    good, path = (folder / "last.pt").read_bytes(), folder / "last.pt"
    middle = len(good) // 2
    flipped = good[:middle] + bytes(byte ^ 1 for byte in good[middle : middle + 512]) + good[middle + 512 :]
    kinds = {"empty": b"", "cut": good[:middle], "flipped": flipped, "weights only": (folder / "best.pt").read_bytes()}
    path.write_bytes(kinds[damage]) if damage in kinds else path.unlink()
    before = contents(folder)
    printed = run(*quick, "output=run", "resume=auto", status=2)
    assert "last.pt" in printed and "weights=" in printed
    assert contents(folder) == before


MISSING = object()


@pytest.mark.parametrize(
    "key, value",
    [
        ("config", MISSING),
        ("config.train.lr", "fast"),
        ("stepper", MISSING),
        ("stepper.counters.skipped", MISSING),
        ("stepper.raw_weights", {}),
        ("history.unheard_of", 1),
    ],
)
def test_a_wrong_training_state_is_named(run, folder, stored, key, value):
    content = stored(folder)
    *parents, name = key.split(".")
    group = content["training"]
    for parent in parents:
        group = group[parent]
    group.pop(name) if value is MISSING else group.update({name: value})
    torch.save(content, folder / "last.pt")
    printed = run("train", "resume=run", "train.steps=7", status=2)
    assert "run/last.pt" in printed and "is not valid" in printed and "weights=" in printed


@pytest.mark.parametrize("text", ["", "{", "format_version: 1\ntrain: 3", "format_version: 99"])
def test_a_damaged_config_is_named(run, tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    assert "config.yaml" in run("train", f"resume={tmp_path}", "train.steps=7", status=2)


@pytest.mark.parametrize("name", ["last.pt", "config.yaml", "metrics.json"])
@pytest.mark.slow
def test_a_full_disk_keeps_the_earlier_file(run, folder, name, monkeypatch):
    def filling_up(path, *arguments, **options):
        if path.name == f".partial-{name}" and next(calls) == 1:  # as it is flushed
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return open_file(path, *arguments, **options)

    before, open_file, calls = (folder / name).read_bytes(), Path.open, itertools.count()
    monkeypatch.setattr(Path, "open", filling_up)
    printed = run("train", "resume=run", "train.steps=7", status=2)
    assert f"Cannot write run/{name}: No space left on device. The earlier file is unchanged.\nFree some" in printed
    assert (folder / name).read_bytes() == before
    run("train", "resume=run", "train.steps=7")
    assert json.loads((folder / "metrics.json").read_text())["step"] == 7


@pytest.mark.parametrize("step", [None, 6, 7])
@pytest.mark.slow
def test_a_disk_that_fills_up_under_tensorboard_gets_a_short_error(launch, folder, step):
    before = (folder / "last.pt").read_bytes()
    fault = "as_tensorboard_opens(fill_disk)" if step is None else f"in_step({step}, fill_disk)"
    printed = launch("train", "resume=run", "train.steps=8", fault=fault).finish(2)
    assert "Cannot write run/events" in printed and "Free some space" not in printed  # a limit on size
    assert (folder / "last.pt").read_bytes() == before


@pytest.mark.parametrize(
    "files, origin",
    [("last.pt config.yaml", "resumed at step 4"), pytest.param("config.yaml", "scratch", marks=pytest.mark.slow)],
)
def test_a_stored_run_of_format_1_resumes(run, stored, tmp_path, files, origin):
    for name in files.split():
        shutil.copy(FIXTURES / name, tmp_path)
    assert origin in run("train", f"resume={tmp_path}")
    state = stored(tmp_path)["training"]["stepper"]
    assert state["steps"] == 6 and state["optimizer"][0]["step"] == 6 - state["counters"]["skipped"]


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v2", "v3", "v4"])
def test_a_stored_run_of_a_later_format_resumes(version, run, stored, tmp_path):
    shutil.copy(FIXTURES.with_name(version) / "last.pt", tmp_path)
    assert "resumed at step 4" in run("train", f"resume={tmp_path}")
    assert stored(tmp_path)["training"]["stepper"]["steps"] == 6
