"""The stages, the most telling first."""

import os
import shutil
import sys
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from xml.etree import ElementTree

from scripts.gpu import main_job
from scripts.gpu.commands import Failed, Skipped
from scripts.gpu.stage import Check, Stage, refuse_fallbacks

_SHORT_FORMS = {"ops": "", "step": "--only dcn", "tuning": "--only dcn"}
_COMPILED = "--only", "dcn", "--compile"  # one model, since compiling takes minutes


def doctor(stage: Stage) -> str:
    return stage.python("detector", "doctor", stage.device_key).strip().splitlines()[-1]


def benchmark(name: str, stage: Stage, flags: Sequence[str] = ()) -> str:
    """A benchmark fails if the two sides' results differ. No speed is required."""
    options, title = stage.options, " ".join([f"benchmarks.{name}", *flags])
    table = stage.scratch / f"{title}.md"
    arguments = [*flags, "--device", options.device, "--output", table]
    if options.short:
        arguments += ["--toy", "--rounds=1", *_SHORT_FORMS[name].split()]
        arguments += ["--compile=eager"] if "--compile" in flags else []
    try:
        stage.python(f"benchmarks.{name}", *arguments)
    finally:
        if table.exists():  # the rows until a failure are worth having too
            stage.appendices.append(f"## {title}\n\n{table.read_text(encoding='utf-8').strip()}")
    return "the results agree with torchvision's; the table is below"


def gpu_tests(stage: Stage) -> str:
    results = stage.scratch / "pytest.xml"
    arguments = ["-m", "gpu", "-q", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    if stage.options.side_by_side and stage.options.device == "cuda" and find_spec("xdist"):
        arguments += ["-n", "4"]
    stage.commands.run(sys.executable, "-m", "pytest", *arguments, f"--junitxml={results}")
    cases = list(ElementTree.parse(results).iter("testcase"))
    skipped = sum(case.find("skipped") is not None for case in cases)
    if skipped == len(cases):
        outcome = Skipped if stage.options.device == "cpu" else Failed
        raise outcome(f"all {skipped} tests were skipped")
    return f"{len(cases) - skipped} passed, {skipped} skipped"


def sanitizer(tool: str, stage: Stage) -> str:
    """Run the doctor, which launches every build of every kernel, under one of compute-sanitizer's tools."""
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=f"{toolkit}/bin")
    if stage.options.device == "cpu" or not program:
        raise Skipped("it needs a GPU and compute-sanitizer")
    # Libraries probe the driver with calls that may fail, and those would count as errors.
    command = [program, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    command += [sys.executable, "-m", "detector", "doctor", stage.device_key]
    # In PyTorch's pool, an access past a tensor's end would land in valid memory.
    printed = stage.commands.run(*command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    refuse_fallbacks(printed)
    return printed.strip().splitlines()[-1].strip("= ")


STAGES: dict[str, dict[str, Check]] = {
    "doctor": {"kernels": doctor},
    "train": {
        "interrupt": main_job.interrupt,
        "resume": main_job.resume,
        "eval": main_job.evaluate,
        "predict": main_job.predict,
        "export safetensors": main_job.export_safetensors,
        "export ONNX": main_job.export_onnx,
        "real data": main_job.real_data,
    },
    "benchmarks": {"ops": partial(benchmark, "ops"), "step": partial(benchmark, "step")},
    "tests": {
        "pytest -m gpu": gpu_tests,
        "memcheck": partial(sanitizer, "memcheck"),
        "racecheck": partial(sanitizer, "racecheck"),
    },
    "finetune": {"real data": main_job.finetune},
    "quick": {"real data": main_job.quick},
    "tuning": {
        "as it is": partial(benchmark, "tuning"),
        "profile": partial(benchmark, "tuning", flags=["--profile"]),
        "cudnn.benchmark": partial(benchmark, "tuning", flags=["--cudnn-benchmark"]),
        "compile": partial(benchmark, "tuning", flags=_COMPILED),
        "both": partial(benchmark, "tuning", flags=[*_COMPILED, "--cudnn-benchmark"]),
    },
    "dinov2": {"real data": main_job.dinov2},
}
