"""What the benchmarks' commands share: their options, and printing a Markdown table."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
import torchvision

from benchmarks.measure import hardware
from detector import UserError
from detector.runtime.devices import select_device


def option_parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=_device, default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--rounds", type=_count, default=rounds, help="each figure is the median of this many")
    parser.add_argument("--output", type=Path, help="also write the table to this file")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the benchmark itself")
    return parser


def _device(name: str) -> torch.device:
    try:
        return select_device(name)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a count of 1 or more")
    return int(text)


class Table:
    """Prints each row as soon as it is known, under a line that names the machine and the setting."""

    def __init__(self, options: argparse.Namespace, setting: str, columns: Sequence[str]) -> None:
        self._path: Path | None = options.output
        self._lines: list[str] = []
        versions = f"torch {torch.__version__}, torchvision {torchvision.__version__}"
        toy = "Toy sizes: the figures mean nothing. " if options.toy else ""
        self._print(f"{toy}{hardware(options.device)}; {versions}; rounds: {options.rounds}. {setting}\n")
        self.row(*columns)
        self.row("---", *["---:"] * (len(columns) - 1))

    def row(self, *cells: str) -> None:
        self._print(f"| {' | '.join(cells)} |")

    def _print(self, line: str) -> None:
        print(line, flush=True)
        self._lines.append(line)
        if self._path:
            self._path.write_text("\n".join(self._lines) + "\n", encoding="utf-8")
