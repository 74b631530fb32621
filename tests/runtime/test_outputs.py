import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

from detector.errors import UserError
from detector.runtime import written
from detector.runtime.files import atomic_write, write_text
from detector.runtime.outputs import Outputs, without_outputs

NAMES = ["counts.csv", "pictures/"]
LARGE = "x" * 100_000


def write(folder, files, command="predict", names=NAMES, **options):
    with Outputs(folder, command, names, **options) as outputs:
        for name, text in files.items():
            with outputs.writing(name) as path:
                write_text(path, text)
    return outputs.folder


def content(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".files"]
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def refused(folder, message, command="predict", names=NAMES, **options):
    before = content(folder), sorted(folder.rglob("*"))
    with pytest.raises(UserError, match=message), Outputs(folder, command, names, **options):
        pytest.fail("the work began")
    assert (content(folder), sorted(folder.rglob("*"))) == before


def test_an_earlier_result_is_replaced_as_a_whole_beside_the_users_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write(tmp_path, {"counts.csv": "1", "pictures/a/b.jpg": "1", "labels/a.txt": "1"})
    (tmp_path / "pictures/.DS_Store").write_text("")
    write(tmp_path, {"counts.csv": "2", "pictures/a": "2"}, names=["counts.csv", "pictures/a"])
    assert content(tmp_path) == {"notes.txt": "mine", "counts.csv": "2", "pictures/a": "2", "pictures/.DS_Store": ""}
    assert not (tmp_path / "labels").exists()


@pytest.mark.parametrize("name", ["counts.csv", "pictures/deep/a.jpg", "pictures", "counts.csv/a"])
def test_the_users_file_is_not_replaced(tmp_path, name):
    write_text(tmp_path / name, "mine")
    refused(tmp_path, "is not from an earlier predict")


def test_a_further_file_does_not_replace_the_users(tmp_path):
    (tmp_path / "more.txt").write_text("mine")
    with pytest.raises(UserError, match="in the way"):
        write(tmp_path, {"more.txt": "ours"})
    assert content(tmp_path) == {"more.txt": "mine"}


def test_commands_share_a_folder_but_no_file(tmp_path):
    write(tmp_path, {"counts.csv": "1"})
    write(tmp_path, {"model.onnx": "1"}, "export onnx", ["model.onnx"])
    write(tmp_path, {"counts.csv": "2"})
    assert content(tmp_path) == {"counts.csv": "2", "model.onnx": "1"}
    refused(tmp_path, "part of the result of predict", "eval")


@pytest.mark.parametrize("text", ["0 0.5", LARGE], ids=["small", "large"])
def test_a_corrected_file_is_kept_even_if_it_would_not_be_written_again(tmp_path, text):
    write(tmp_path, {"counts.csv": "1", "labels/a.txt": text})
    (tmp_path / "labels/a.txt").write_text("1" + text[1:])
    os.utime(tmp_path / "labels/a.txt", (1, 1))
    refused(tmp_path, r"a\.txt was changed")


def test_a_file_that_is_corrected_while_the_command_starts_is_kept(tmp_path):
    write(tmp_path, {"labels/a.txt": "0"})
    with Outputs(tmp_path, "predict", NAMES) as outputs:
        (tmp_path / "labels/a.txt").write_text("1")
        with outputs.writing("counts.csv") as path:
            path.write_text("2")
    assert content(tmp_path) == {"labels/a.txt": "1", "counts.csv": "2"}


def test_an_input_is_never_replaced_or_removed(tmp_path):
    write(tmp_path, {"counts.csv": "1", "pictures/a.jpg": "1", "pictures/b.jpg": "1"})
    for source in ("pictures", "pictures/a.jpg", "pictures/../counts.csv"):
        refused(tmp_path, "is an input", inputs=[None, tmp_path / source])
    write(tmp_path, {"counts.csv": "2"}, names=["counts.csv"], inputs=[tmp_path / "pictures/a.jpg"])
    assert content(tmp_path) == {"counts.csv": "2", "pictures/a.jpg": "1", "pictures/b.jpg": "1"}


@pytest.mark.parametrize("name", ["counts.csv", "pictures", "pictures/inner", ".detector"])
@pytest.mark.parametrize("target", ["elsewhere", "missing"])
def test_nothing_is_written_through_a_link(tmp_path, name, target):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out" / name).parent.mkdir(parents=True)
    (tmp_path / "out" / name).symlink_to(tmp_path / target)
    refused(tmp_path / "out", "is a link")


def test_a_result_that_was_moved_behind_a_link_is_not_removed(tmp_path):
    write(tmp_path / "out", {"labels/a.txt": "1"})
    (tmp_path / "out/labels").rename(tmp_path / "kept")
    (tmp_path / "out/labels").symlink_to(tmp_path / "kept")
    refused(tmp_path / "out", "is a link")


def test_a_failure_before_the_first_file_keeps_the_earlier_result(tmp_path):
    earlier = {"counts.csv": "1", "pictures/a.jpg": "1"}
    write(tmp_path, earlier)
    with pytest.raises(KeyError), Outputs(tmp_path, "predict", NAMES) as outputs, outputs.writing("counts.csv"):
        raise KeyError
    assert content(tmp_path) == earlier
    write(tmp_path, {"counts.csv": "2"})
    assert content(tmp_path) == {"counts.csv": "2"}


@pytest.mark.parametrize("output", [None, "a/b"])
def test_a_mistake_leaves_nothing_behind(tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KeyError), Outputs(output, "predict", NAMES) as outputs, outputs.writing("pictures/a/b.jpg"):
        raise KeyError
    assert not list(tmp_path.iterdir())


def test_each_command_gets_a_new_default_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {write(None, {"counts.csv": "1"}) for _ in range(3)}
    assert len(folders) == 3 and {folder.parent for folder in folders} == {Path("outputs")}


def test_a_copied_folder_stays_ours(tmp_path):
    with Outputs(tmp_path / "a", "predict", NAMES) as outputs:
        for name in ("counts.csv", "counts.csv", "pictures/a.jpg"):
            with outputs.writing(name) as path, path.open("a") as file:
                file.write(LARGE)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    write(tmp_path / "b", {"counts.csv": "2"})
    assert content(tmp_path / "b") == {"counts.csv": "2"}


def test_a_second_job_is_kept_out_unless_it_writes_other_files(tmp_path):
    with Outputs(tmp_path, "predict", NAMES), ThreadPoolExecutor() as pool:
        for command, names in [("predict", ["other"]), ("eval", NAMES)] * 2:
            with pytest.raises(UserError, match="another job is writing"):
                pool.submit(write, tmp_path, {}, command, names).result()
        write(tmp_path, {"model.onnx": "1"}, "export onnx", ["model.onnx"])
    assert content(tmp_path) == {"model.onnx": "1"}


KILLED = """
import os, sys
from detector.runtime.files import atomic_write
from detector.runtime.outputs import Outputs
with Outputs(sys.argv[1], "predict", ["counts.csv", "pictures/"]) as outputs:
    for name in ["pictures/a.jpg", "counts.csv", "counts.csv"]:
        with outputs.writing(name) as path, path.open("a") as file:
            file.write("x" * 100_000)
    with outputs.writing("pictures/b.jpg") as grown, outputs.writing("pictures/c.jpg") as path:
        grown.write_text("half")
        with atomic_write(path) as partial:
            partial.write_text("half")
            os._exit(9)
"""


@pytest.mark.parametrize("changed", [None, "counts.csv", "pictures/a.jpg", "pictures/c.jpg"])
def test_the_record_survives_a_kill(tmp_path, changed):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == 9
    if changed:
        (tmp_path / changed).write_text("mine")
        with pytest.raises(UserError, match="was changed"):
            write(tmp_path, {"counts.csv": "2"})
    else:
        write(tmp_path, {"counts.csv": "2"})
        assert content(tmp_path) == {"counts.csv": "2"}


@pytest.mark.parametrize("limit", range(0, 400, 37))
def test_the_record_survives_a_full_disk(tmp_path, limit):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        with pytest.raises(UserError, match="Cannot write"):
            write(tmp_path, {f"pictures/{number}.jpg": "1" for number in range(10)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    write(tmp_path, {"counts.csv": "2"})
    assert content(tmp_path) == {"counts.csv": "2"}


def test_a_growing_file_is_not_read_again_for_each_addition(tmp_path, monkeypatch):
    read, checksum = [], written._checksum
    monkeypatch.setattr(written, "_checksum", lambda path: read.append(path) or checksum(path))
    with Outputs(tmp_path, "predict", NAMES) as outputs:
        for _ in range(50):
            with outputs.writing("counts.csv") as path, path.open("a") as file:
                file.write(LARGE)
        assert len((tmp_path / ".detector/predict.files").read_text().splitlines()) == 1
    assert len(read) == 2


def test_resuming_removes_nothing_and_takes_over_only_the_files_named(tmp_path):
    write(tmp_path, {"pictures/a.jpg": "1"})
    (tmp_path / "counts.csv").write_text("unrecorded")
    refused(tmp_path, "in the way", resumes=[])
    write(tmp_path, {"counts.csv": "2"}, resumes=["counts.csv"])
    assert content(tmp_path) == {"counts.csv": "2", "pictures/a.jpg": "1"}


def test_outputs_are_no_sources_unless_named(tmp_path):
    write(tmp_path / "out", {"pictures/a.jpg": "1", "pictures/b.jpg": "1"})
    ours, replaced, photo = tmp_path / "out/pictures/a.jpg", tmp_path / "out/pictures/b.jpg", tmp_path / "out/c.jpg"
    for path in (replaced, photo):
        path.write_text("mine")
    (link := tmp_path / "link.jpg").symlink_to(ours)
    assert without_outputs([ours, replaced, photo, link], tmp_path) == [replaced, photo]
    assert without_outputs([ours, replaced, photo], tmp_path / "out") == [replaced, photo]
    assert without_outputs([ours, replaced], tmp_path / "out/pictures") == [ours, replaced]


def test_nor_are_the_pictures_of_a_release_that_kept_no_record(tmp_path):
    write_text(tmp_path / "old/counts.csv", '\ufeff"file_name","cat"\n"a.jpg",1\n"\'=b/c.tif",0\n')
    write_text(tmp_path / "old/detections.json", "[]")
    *ours, photo = paths = [tmp_path / "old/pictures" / name for name in ("a.jpg", "=b/c.tif.jpg", "mine.jpg")]
    assert without_outputs(paths, tmp_path) == [photo]
    assert without_outputs(ours, tmp_path / "old/pictures") == ours


def test_the_locks_of_a_killed_job_go_and_those_of_a_running_one_stay(tmp_path):
    with Outputs(tmp_path, "train", ["last.pt"]):
        (tmp_path / ".detector/labels.lock").touch()
        write(tmp_path, {})
        assert {path.name for path in tmp_path.rglob("*.lock")} == {"train.lock", "last.pt.lock"}


def test_long_names_that_end_alike_are_written_at_once(tmp_path):
    first, second = (tmp_path / f"{start}{'x' * 240}.jpg" for start in "ab")
    with atomic_write(first) as one, atomic_write(second) as other:
        one.write_text("1"), other.write_text("2")
    assert (first.read_text(), second.read_text(), one.suffix) == ("1", "2", ".jpg")


def test_a_file_stays_ours_if_a_signal_cuts_its_recording_short(tmp_path, monkeypatch):
    write(tmp_path, {"counts.csv": "1"})
    with (
        monkeypatch.context() as patch,
        pytest.raises(KeyboardInterrupt),
        Outputs(tmp_path, "predict", NAMES) as outputs,
        outputs.writing("counts.csv") as path,
    ):
        write_text(path, "2")
        patch.setattr(written, "_checksum", Mock(side_effect=KeyboardInterrupt))
    write(tmp_path, {"counts.csv": "3"})
    assert content(tmp_path) == {"counts.csv": "3"}
