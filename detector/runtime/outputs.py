"""The one owner of output folders: it locks them, knows which files are ours, and replaces no others."""

import itertools
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import cache
from pathlib import Path, PurePosixPath

import filelock

from detector.errors import UserError
from detector.portable.migration import unrecorded_pictures
from detector.runtime.files import write_error
from detector.runtime.log import log
from detector.runtime.written import RECORDS, Record, is_inside, records_in

_LITTER = (".", "__pycache__", "Thumbs.db", "desktop.ini")  # how the names begin that other programs leave in a folder


class Outputs:
    """A command's result in the folder that `output=` names, or else in a new one under outputs/.

    `names` are the files that it will write, and the folders, ending in "/", that it will fill. Entering locks them,
    and refuses if anything would be lost that is not this command's own earlier result, unchanged. That result is
    removed once the first new file is written, but for the part that holds any of `inputs`.

    A command that `resumes` its earlier result removes nothing. It names there the files that it knows to be its own.
    """

    def __init__(
        self,
        output: str | Path | None,
        command: str,
        names: Collection[str],
        inputs: Iterable[str | Path | None] = (),
        resumes: Collection[str] | None = None,
    ) -> None:
        self.folder = Path(output).expanduser() if output else Path()  # a new one is named on entering
        self._is_new, self._command, self._names = not output, command, names
        self._inputs, self._resumes = inputs, resumes
        self._stale: set[str] = set()
        self._written: set[str] = set()

    def __enter__(self) -> "Outputs":
        self._guard = threading.Lock()
        with ExitStack() as cleanup:
            self._make_folder(cleanup)
            try:
                self._check_parents(f"{RECORDS}/")
                (self.folder / RECORDS).mkdir(exist_ok=True)
                cleanup.callback(_remove_if_empty, [self.folder / RECORDS])
                for name in (locks := sorted({self._command, *map(_top, self._names)})):
                    cleanup.enter_context(self._locked(name))
                self._record = Record(self.folder, self._command)
                self._check()
                for path in (self.folder / RECORDS).glob("*.lock"):
                    if path.stem not in locks:
                        with suppress(UserError), self._locked(path.stem, seconds=0):  # it goes, if its job was killed
                            pass
                cleanup.callback(self._record.close)
                self._record.recover(self._names)
            except OSError as error:
                raise write_error(f"to {self.folder}", error) from error
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield the path of a file that the block writes, replaces or adds to. Its folder exists."""
        path = self.folder / name
        try:
            with self._guard:
                if name not in self._written:
                    self._check_parents(name)
                    self._check_file(name)
                self._record.begin(name)
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                yield path
            finally:
                with self._guard:
                    self._record.end(name)
                    if name not in self._record:
                        self._remove_empty_parents([name])
            with self._guard:
                self._written.add(name)
                self._remove_stale()
        except OSError as error:
            raise write_error(path, error) from error

    def _make_folder(self, cleanup: ExitStack) -> None:
        stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
        for attempt in itertools.count():
            if self._is_new:
                self.folder = Path("outputs", f"{stamp}_{attempt}" if attempt else stamp)
            missing = [path for path in (self.folder, *self.folder.parents) if not os.path.lexists(path)]
            cleanup.callback(_remove_if_empty, missing)
            try:
                self.folder.mkdir(parents=True, exist_ok=not self._is_new)
                return
            except OSError as error:
                if not (self._is_new and self.folder.is_dir()):
                    advice = "Set output= to another folder."
                    raise UserError(f"Cannot create {self.folder}: {error.strerror}. {advice}") from error

    @contextmanager
    def _locked(self, name: str, seconds: float = 0.2) -> Iterator[None]:
        """Each name has its own lock, so that a run can be exported into its folder while it trains."""
        path = self.folder / RECORDS / f"{name}.lock"
        lock = filelock.FileLock(path, timeout=seconds)
        try:
            lock.acquire()  # the system frees it when this process dies
        except filelock.Timeout as error:
            raise UserError(
                f"output: another job is writing to {self.folder}. Wait for it or stop it, or choose another folder."
            ) from error
        except (OSError, NotImplementedError):
            pass  # some clusters' file systems have no locks; an unwritable folder is reported at the first write
        try:
            yield
        finally:
            with suppress(OSError):  # Windows refuses, and there `release` removes it
                path.unlink()
            lock.release()

    def _check(self) -> None:
        """Refuse unless all that is in the way is ours to replace, and note what is left of the earlier result."""
        if self._record.path.is_symlink():
            self._check_file(f"{RECORDS}/{self._record.path.name}")
        if self._resumes is None:
            self._stale = self._earlier_result()
        our_folders = {str(parent) for name in self._stale for parent in PurePosixPath(name).parents}
        for name in [*self._names, *sorted(self._stale)]:
            self._check_parents(name)
            if name.endswith("/") or name in our_folders:
                for found in self._files_under(name):
                    self._check_file(found)
            else:
                self._check_file(name)

    def _earlier_result(self) -> set[str]:
        earlier = {name for name in self._record if os.path.lexists(self.folder / name)}
        if not earlier:
            return earlier
        root, inputs = _real(self.folder), {_real(Path(path).expanduser()) for path in self._inputs if path}
        inside = {path.relative_to(root) for path in inputs if root in path.parents}
        read = {_top(name): name for name in earlier if not inside.isdisjoint([Path(name), *Path(name).parents])}
        for top in read.keys() & map(_top, self._names):
            raise self._refusal(read[top], "is an input of this command, and would be replaced")
        return {name for name in earlier if _top(name) not in read}

    def _files_under(self, name: str) -> Iterator[str]:
        for path in sorted((self.folder / name).iterdir()) if (self.folder / name).is_dir() else []:
            found = path.relative_to(self.folder).as_posix()
            if not path.name.startswith(_LITTER):
                yield from self._files_under(found) if path.is_dir() and not path.is_symlink() else [found]

    def _check_parents(self, name: str) -> None:
        if not is_inside(name):
            raise UserError(f"output: {name} would lie outside {self.folder}.")
        for parent in itertools.accumulate(name.split("/")[:-1], "{}/{}".format):
            if (self.folder / parent).is_symlink() or (self.folder / parent).is_file():
                self._check_file(parent)

    def _check_file(self, name: str) -> None:
        path = self.folder / name
        if path.is_symlink():
            raise self._refusal(name, "is a link, which is neither followed nor replaced")
        if not path.exists() or name in (self._resumes or ()) or self._record.is_unchanged(name):
            return
        if name in self._record:
            raise self._refusal(name, "was changed after it was written, and the changes would be lost")
        owner = next((record.command for record in records_in(self.folder) if name in record), None)
        origin = f"is part of the result of {owner}" if owner else f"is not from an earlier {self._command}"
        raise self._refusal(name, f"{origin}, and is in the way")

    def _refusal(self, name: str, reason: str) -> UserError:
        return UserError(f"output: {self.folder / name} {reason}.\nMove it away, or set output= to another folder.")

    def _remove_stale(self) -> None:
        stale, self._stale = self._stale, set()
        # Another thread may be replacing one, and the user may have changed one since the check.
        stale = {name for name in stale - self._written if self._record.is_unchanged(name, if_open=False)}
        for name in stale:
            (self.folder / name).unlink()
            self._record.forget(name)
        self._remove_empty_parents(stale)
        if stale:
            log.info(f"Replacing the earlier result of {self._command} in {self.folder}")

    def _remove_empty_parents(self, names: Iterable[str]) -> None:
        parents = {parent for name in names for parent in PurePosixPath(name).parents[:-1]}
        parents -= {parent for name in self._record.open for parent in PurePosixPath(name).parents}
        _remove_if_empty(self.folder / parent for parent in sorted(parents, reverse=True))


def without_outputs(paths: Iterable[Path], source: Path) -> list[Path]:
    """Leave out of the files found under the folder `source` those that a command wrote, and that are unchanged.

    The files of an output folder stay if `source` lies inside that, since the user has then named them.
    """
    named = set(_real(source).parents)

    @cache
    def results_over(folder: Path) -> list[tuple[Path, Callable[[str], bool]]]:
        if folder in named:
            return []
        tests: dict[str, Callable[[str], bool]] = {record.command: record.is_unchanged for record in records_in(folder)}
        if "predict" not in tests and (pictures := unrecorded_pictures(folder)):
            tests["predict"] = pictures.__contains__
        return [(folder, test) for test in tests.values()] + (results_over(folder.parent) if folder.name else [])

    def is_output(path: Path) -> bool:
        return any(holds(path.relative_to(folder).as_posix()) for folder, holds in results_over(path.parent))

    return [path for path in paths if not is_output(_real(path))]


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike `resolve`, it takes a loop of links


def _top(name: str) -> str:
    return name.partition("/")[0]


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
