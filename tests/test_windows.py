"""What differs on Windows, with its behaviour imitated here."""

import errno
from pathlib import Path

import pytest

from detector import UserError
from detector.ops.backend import cpu
from detector.ops.backend.sources import BuildError
from detector.runtime import files


@pytest.fixture
def compiler_for(monkeypatch):
    """The command that a value of CXX gives."""

    def find(value):
        monkeypatch.setenv("CXX", value)
        return cpu.compiler.__wrapped__()[0]

    monkeypatch.setattr(cpu, "_WINDOWS", True)
    return find


def write_program(path, status):
    path.write_text(f"#!/bin/sh\nexit {status}\n")
    path.chmod(0o755)
    return str(path)


def test_cxx_keeps_its_backslashes_and_spaces(compiler_for, tmp_path):
    plain = write_program(tmp_path / r"C:\mingw\bin\g++.exe", 0)
    spaced = write_program(tmp_path / r"C:\Program Files\g++.exe", 0)
    assert compiler_for(spaced) == compiler_for(f'"{spaced}"') == [spaced]
    assert compiler_for(f'"{spaced}" -m64') == [spaced, "-m64"]
    assert compiler_for(rf"{plain} -IC:\include") == [plain, r"-IC:\include"]


def test_msvc_is_named_as_unable(compiler_for, tmp_path):
    for value in (write_program(tmp_path / "cl.exe", 2), "no-such-compiler", '"unclosed'):
        with pytest.raises(BuildError, match="MSVC cannot compile the CPU kernels; use WSL"):
            compiler_for(value)


@pytest.fixture
def open_elsewhere(monkeypatch, tmp_path):
    """Gives a last.pt that another program has open for some seconds, of a clock that only sleeping moves."""

    def hold(seconds, winerror=5):
        slept, replace = [], Path.replace

        def replace_unless_open(source, target):
            if sum(slept) < seconds:
                error = PermissionError(errno.EACCES, "Access is denied")
                error.winerror = winerror
                raise error
            return replace(source, target)

        monkeypatch.setattr(Path, "replace", replace_unless_open)
        monkeypatch.setattr(files.time, "sleep", slept.append)
        (tmp_path / "last.pt").write_text("old")
        return tmp_path / "last.pt"

    return hold


@pytest.mark.parametrize("winerror", [5, 32])
def test_an_open_file_is_replaced_once_it_is_closed(open_elsewhere, winerror):
    files.write_text(path := open_elsewhere(10, winerror), "new")
    assert path.read_text() == "new"


@pytest.mark.parametrize("seconds, winerror, advice", [(60, 5, "Close any program"), (0.01, None, "Set output=")])
def test_a_file_that_cannot_be_replaced_is_named_and_kept(open_elsewhere, seconds, winerror, advice):
    path = open_elsewhere(seconds, winerror)
    with pytest.raises(UserError, match=rf"last\.pt: Access is denied. The earlier file is unchanged.\n{advice}"):
        files.write_text(path, "new")
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "old"
