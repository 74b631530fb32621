"""What a run does to its folder, and what is left of it after a kill or a full disk."""

import errno
import itertools
import json
import os
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest

from detector.cli import main
from detector.datasets import shapes
from detector.runtime import files
from detector.runtime.written import Record


@pytest.fixture
def demo(quick, monkeypatch):
    monkeypatch.setattr(shapes, "generate_shapes", partial(shapes.generate_shapes, train=4, val=2))
    keys = [key for key in quick[1:] if not key.startswith("data.train")]
    return ["train", "experiment=demo", *keys, "precision=fp32", "train.steps=2", "train.eval_every=1"]


@pytest.fixture(scope="module")
def finished(quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    main([*quick, "train.steps=1", f"output={folder}"])
    return folder


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("resume", ["null", "auto"])
@pytest.mark.parametrize("name", ["data/train.json", "data/val/a.jpg", "config.yaml", "metrics.json", "best.pt"])
def test_the_users_files_are_refused_before_any_work(run, demo, tmp_path, name, resume):
    files.write_text(tmp_path / name, '{"format_version": 3, "best_step": 1}')  # even a copy of a run's
    before = tree(tmp_path)
    printed = run(*demo, "output=.", f"resume={resume}", status=2)
    assert f"{name} is not from an earlier train" in printed and "resume=" not in printed
    assert tree(tmp_path) == before


def test_a_run_lives_beside_the_users_other_files_and_leaves_no_litter(run, demo, tmp_path):
    files.write_text(tmp_path / "data/mine.json", "mine")
    run(*demo, "output=.")
    run("train", "resume=.", "train.steps=3")
    assert (tmp_path / "data/mine.json").read_text() == "mine"
    assert [path.name for path in [*tmp_path.rglob(".*"), *Path(".detector").iterdir()]] == [".detector", "train.files"]


@pytest.mark.parametrize("name", ["config.yaml", "metrics.json"])
def test_resuming_keeps_what_the_user_has_changed(run, finished, tmp_path, name):
    shutil.copytree(finished, "run", copy_function=shutil.copyfile)
    with Path("run", name).open("a") as file:
        file.write("\n")
    before = tree(tmp_path)
    assert f"run/{name} was changed" in run("train", "resume=run", "train.steps=2", status=2)
    assert tree(tmp_path) == before
    Path("run", name).rename(name)  # as it advises
    assert "resumed at step 1" in run("train", "resume=run", "train.steps=2")


@pytest.mark.parametrize("name", ["config.yaml", "metrics.json"])
def test_a_last_checkpoint_in_the_users_folder_does_not_make_the_rest_ours(run, finished, tmp_path, name):
    shutil.copy(finished / "last.pt", tmp_path)
    Path(name).write_text('{"mine": 1}')
    assert f"{name} is not from an earlier train" in run("train", "resume=.", "train.steps=2", status=2)
    assert Path(name).read_text() == '{"mine": 1}'


def test_a_folder_without_a_record_is_a_run_all_the_same(run, quick, finished):
    shutil.copytree(finished, "run", ignore=shutil.ignore_patterns(".detector"))
    Path("run/.partial-last.pt").write_text("half")
    assert "already holds a run" in run(*quick, "output=run", status=2)
    assert "resumed at step 1" in run(*quick, "output=run", "resume=auto", "train.steps=2")
    assert json.loads(Path("run/metrics.json").read_text())["step"] == 2 and not list(Path("run").glob(".partial*"))


def test_files_that_are_restored_from_another_copy_of_the_run_resume(run, finished):
    shutil.copytree(finished, "run")
    run("train", "resume=run", "train.steps=2")
    shutil.copytree(finished, "run", ignore=shutil.ignore_patterns(".detector"), dirs_exist_ok=True)
    assert "resumed at step 1" in run("train", "resume=run", "train.steps=2")


def test_a_best_checkpoint_that_is_left_alone_is_not_replaced(run, quick, finished, tmp_path):
    shutil.copytree(finished, "run", ignore=shutil.ignore_patterns("last.pt", "config.yaml"))
    before = tree(tmp_path)
    assert "resume=" not in run(*quick, "output=run", status=2)
    assert "weights=run/best.pt and a new output=" in run(*quick, "output=run", "resume=auto", status=2)
    assert tree(tmp_path) == before


def test_a_run_whose_best_checkpoint_is_gone_ends_with_one(run, finished):
    shutil.copytree(finished, "run")
    run("train", "resume=run", "train.steps=2", "train.lr=0")
    Path("run/best.pt").unlink()
    assert "best.pt is missing" in run("train", "resume=run") and Path("run/best.pt").is_file()


def around_every_write(patch, action):
    """Call `action` before and after each change to a file's name or to the record."""

    def surrounded(original, *arguments, **options):
        action()
        original(*arguments, **options)
        action()

    for owner, name in [(files, "_replace_when_free"), (Record, "_store")]:
        original = partial(surrounded, getattr(owner, name))
        patch.setattr(owner, name, lambda *arguments, call=original, **options: call(*arguments, **options))


def assert_whole(folder, assert_same_run):
    assert_same_run(folder, "whole")
    assert json.loads((folder / "metrics.json").read_text())["step"] == 2
    assert not [*folder.rglob(".partial*"), *folder.rglob("*.lock")]


@pytest.mark.slow
def test_a_run_that_is_killed_at_any_write_goes_on_to_the_same_end(run, demo, assert_same_run, tmp_path):
    """A copy of the folder, taken in mid-run, is what `kill -9` leaves at that moment."""
    moments = {}

    def copy():
        state = str(sorted((path, hash(content)) for path, content in tree(Path("whole")).items()))
        if state not in moments and len(list(Path("whole").rglob("*.jpg"))) in (0, 1, 6):
            moments[state] = shutil.copytree("whole", tmp_path / str(len(moments)))

    with pytest.MonkeyPatch.context() as patch:
        around_every_write(patch, copy)
        run(*demo, "output=whole")
    stages = {tuple(sorted(path.name for path in folder.glob("[!.]*.pt"))) for folder in moments.values()}
    assert stages == {(), ("last.pt",), ("best.pt", "last.pt")}
    for number, folder in enumerate(moments.values()):
        if not (folder / "config.yaml").exists():
            assert "give its first command again" in run("train", f"resume={folder}", status=2)
            run(*demo, f"output={folder}", f"resume={'auto' if number % 2 else 'null'}")
        else:
            assert f"resume={folder}" in run(*demo, f"output={folder}", status=2)
            run(*([*demo, f"output={folder}", "resume=auto"] if number % 2 else ["train", f"resume={folder}"]))
        assert_whole(folder, assert_same_run)


@pytest.mark.slow
def test_after_a_disk_that_fills_up_at_any_write_the_advice_is_true(run, demo, assert_same_run, stored, tmp_path):
    def fill_up():
        if len(list(folder.rglob("*.jpg"))) == 6 and next(calls) >= room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder, calls, room = Path("whole"), itertools.count(), 10**6
    with pytest.MonkeyPatch.context() as patch:
        around_every_write(patch, fill_up)
        run(*demo, "output=whole")
    for room in range(0, next(calls) - 2, 3):  # the last two tidy the record
        folder, calls = Path(f"run {room}"), itertools.count()
        with pytest.MonkeyPatch.context() as patch:
            around_every_write(patch, fill_up)
            printed = run(*demo, f"output={folder}", status=2)
        assert "Free some space" in printed
        if step := re.search(r"holds step (\d)", printed):
            assert stored(folder)["training"]["stepper"]["steps"] >= int(step[1])
        advice = re.search("Go on with: detector (.*)", printed)
        run(*(shlex.split(advice[1]) if advice else [*demo, f"output={folder}", "resume=auto"]))
        assert_whole(folder, assert_same_run)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["last.pt", "best.pt"])
def test_a_real_kill_in_the_first_checkpoints_loses_nothing(launch, run, quick, assert_same_run, name):
    keys = [*quick, "train.steps=2", "train.eval_every=1"]
    run(*keys, "output=whole")
    launch(*keys, "output=run", fault=f"in_save('{name}', 1, kill)").finish(-9)
    run("train", "resume=run")
    assert_whole(Path("run"), assert_same_run)
