"""The report: the machine, a line for each check, and the benchmarks' tables."""

from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import Literal

Outcome = Literal["passed", "FAILED", "skipped"]


@dataclass(frozen=True)
class Result:
    stage: str
    check: str
    outcome: Outcome
    seconds: float
    finding: str


@dataclass
class Report:
    """Written after every check, so that a machine that is taken away leaves what was found until then."""

    path: Path
    heading: list[str]
    results: list[Result] = field(default_factory=list)
    appendices: list[str] = field(default_factory=list)
    finished: bool = False
    _lock: Lock = field(default_factory=Lock)

    def add(self, result: Result) -> None:
        with self._lock:
            self.results.append(result)
            print(f"{result.outcome:<8}{result.stage}, {result.check}: {result.finding}", flush=True)
            self.write()

    def count(self, outcome: Outcome) -> int:
        return sum(result.outcome == outcome for result in self.results)

    def verdict(self) -> str:
        counts = f"{self.count('passed')} passed, {self.count('FAILED')} failed, {self.count('skipped')} skipped"
        return counts if self.finished else f"Unfinished: {counts}"

    def write(self) -> None:
        lines = [f"# make gpu: {self.verdict()}", "", *(f"- {line}" for line in self.heading), ""]
        lines += ["| stage | check | result | seconds | finding |", "| --- | --- | --- | ---: | --- |"]
        for result in self.results:
            finding = result.finding.replace("|", r"\|")
            lines.append(f"| {result.stage} | {result.check} | {result.outcome} | {result.seconds:.0f} | {finding} |")
        self.path.write_text("\n\n".join(["\n".join(lines), *self.appendices]) + "\n", encoding="utf-8")
