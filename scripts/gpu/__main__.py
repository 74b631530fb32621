"""Run the chosen stages and write the report. The exit status is 1 if a check failed."""

import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event

from scripts.gpu import environment
from scripts.gpu.commands import Commands, Failed, Skipped
from scripts.gpu.options import Options, parse_options
from scripts.gpu.report import Outcome, Report, Result
from scripts.gpu.stage import Check, Stage
from scripts.gpu.stages import STAGES

_SECONDS_FOR_VERSIONS = 120


def run(options: Options, stages: Mapping[str, Mapping[str, Check]], scratch: Path) -> Report:
    options.output.mkdir(parents=True, exist_ok=True)
    site = scratch / "site"
    unpacked = environment.unpack_missing(environment.WHEELS, site)
    sys.path.append(str(site))  # a check may ask whether a package is there
    variables = environment.variables(site, options.device)
    if options.side_by_side:
        variables.setdefault("OMP_NUM_THREADS", "2")
    interrupted = Event()

    def commands(name: str, seconds: float) -> Commands:
        log = options.output / f"{name}.log"
        log.unlink(missing_ok=True)
        return Commands(log, variables, time.monotonic() + seconds, interrupted)

    heading = [
        _describe_machine(commands("versions", _SECONDS_FOR_VERSIONS)),
        f"device={options.device}, the {'short' if options.short else 'full'} form, {time.strftime('%Y-%m-%d %H:%M')}",
        f"from wheels/{environment.WHEELS.name}: {', '.join(unpacked) or 'nothing'}",
    ]
    if options.side_by_side:
        heading.append("the stages ran side by side, so each was slower than it is alone")
    print("\n".join(heading), flush=True)
    report = Report(options.output / "report.md", heading)
    report.write()

    def run_stage(name: str) -> None:
        stage = Stage(options, commands(name, 60 * options.minutes), scratch, report.appendices)
        for title, check in stages[name].items():
            start = time.monotonic()
            outcome, finding = _attempt(check, stage)
            report.add(Result(name, title, outcome, time.monotonic() - start, finding))
        report.heading.extend(_warnings(stage.commands.log))

    with ThreadPoolExecutor(len(options.stages) if options.side_by_side else 1) as pool:
        try:
            list(pool.map(run_stage, options.stages))
        finally:
            interrupted.set()
    report.finished = True
    report.write()
    return report


def _attempt(check: Check, stage: Stage) -> tuple[Outcome, str]:
    try:
        return "passed", check(stage)
    except Skipped as reason:
        return "skipped", str(reason)
    except Failed as reason:
        return "FAILED", str(reason)
    except Exception as error:  # such as a missing result file; the other checks are still worth running
        return "FAILED", repr(error)


def _describe_machine(commands: Commands) -> str:
    try:
        description = commands.run(sys.executable, "-m", "scripts.gpu.versions").strip().splitlines()[-1]
    except Failed as reason:
        description = f"{sys.executable} cannot name its device and versions: {reason}"
    if shutil.which("nvidia-smi"):
        with suppress(Failed):
            drivers = commands.run("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
            description += f", driver {' and '.join(set(drivers.split()))}"
    return description


def _warnings(log: Path) -> list[str]:
    """The product's warnings, each once. They say where it left a fast path."""
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    return list(dict.fromkeys(f"{log.name}: {line[:300]}" for line in lines if line.startswith("Warning: ")))


def main() -> None:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running command is stopped too
    try:
        with tempfile.TemporaryDirectory(prefix="detector-gpu-") as scratch:
            report = run(options, STAGES, Path(scratch))
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. What was found until now is in {options.output}")
    print(f"\n{report.verdict()}. The report, with each stage's log beside it: {report.path}")
    sys.exit(1 if report.count("FAILED") else 0)


if __name__ == "__main__":
    main()
