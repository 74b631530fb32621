"""What every stage has. A check returns its finding, or raises Failed or Skipped."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from scripts.gpu.commands import Commands, Failed
from scripts.gpu.options import Options

# Every way back to a plain path warns "..., which is slower: REASON". The doctor has words of its own.
_FALLBACK = re.compile(r"^.*(, which is slower: |no kernel: ).*$", re.MULTILINE)


@dataclass
class Stage:
    options: Options
    commands: Commands
    scratch: Path
    appendices: list[str] = field(default_factory=list)  # Markdown for the end of the report

    def python(self, *arguments: object, status: int = 0, interrupt_at: Path | None = None) -> str:
        """Return what a module printed. A fallback gives right results too, so only its warning tells it apart."""
        printed = self.commands.run(sys.executable, "-m", *arguments, status=status, interrupt_at=interrupt_at)
        refuse_fallbacks(printed)
        return printed

    @property
    def device_key(self) -> str:
        return f"device={self.options.device}"


Check = Callable[[Stage], str]


def refuse_fallbacks(printed: str) -> None:
    if fallback := _FALLBACK.search(printed):
        raise Failed(f"a fallback ran: {' '.join(fallback[0].split())}")


def path_key(key: str, path: Path) -> str:
    """A key for the command line, quoted because Hydra gives commas, brackets and `=` a meaning."""
    escaped = str(path).replace("'", r"\'")
    return f"{key}='{escaped}'"
