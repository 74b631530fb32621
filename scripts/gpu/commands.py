"""Running a stage's commands, with one log and one deadline."""

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event

from scripts.gpu.environment import ROOT

_POLL_SECONDS = 0.05


class Failed(Exception):
    """A check failed, for this reason."""


class Skipped(Exception):
    """A check cannot run here, for this reason."""


@dataclass
class Commands:
    log: Path
    variables: Mapping[str, str]
    deadline: float  # on time.monotonic's clock
    interrupted: Event = field(default_factory=Event)  # a Ctrl-C reaches only the main thread, which sets this

    def run(self, *command: object, status: int = 0, interrupt_at: Path | None = None, **variables: str) -> str:
        """Return what the command printed. It gets a Ctrl-C once the file `interrupt_at` exists."""
        if time.monotonic() > self.deadline:
            raise Failed("not started: the stage is out of time")
        words = [str(word) for word in command]
        with self.log.open("ab", buffering=0) as log:
            log.write(os.fsencode(f"\n$ {shlex.join(words)}\n"))
            start = log.tell()
            process = subprocess.Popen(
                words,
                cwd=ROOT,
                env={**self.variables, **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that a signal reaches its workers too
            )
        try:
            self._wait(process, interrupt_at)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        printed = self.log.read_bytes()[start:].decode(errors="replace")
        if process.returncode != status:
            raise Failed(f"exit status {process.returncode}, not {status}: {_cause(printed)}")
        return printed

    def _wait(self, process: subprocess.Popen[bytes], interrupt_at: Path | None) -> None:
        while process.poll() is None:
            if self.interrupted.is_set():
                raise KeyboardInterrupt
            if time.monotonic() > self.deadline:
                raise Failed("stopped: the stage is out of time")
            if interrupt_at and interrupt_at.exists():
                os.killpg(process.pid, signal.SIGINT)
                interrupt_at = None
            time.sleep(_POLL_SECONDS)


def _cause(printed: str) -> str:
    """The command line's own error message, or else the last line."""
    lines = printed.strip().splitlines() or ["no output"]
    return next((line for line in lines if line.startswith("Error: ")), lines[-1])[:300]
