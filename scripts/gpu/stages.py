"""The four stages, the most telling first."""

import os
import shutil
import sys
from functools import partial
from xml.etree import ElementTree

from scripts.gpu import main_job
from scripts.gpu.commands import Failed, Skipped
from scripts.gpu.stage import Check, Stage, refuse_fallbacks

_SHORT_FORMS = {"ops": "--toy --rounds 1", "step": "--toy --rounds 1 --only dcn"}


def doctor(stage: Stage) -> str:
    return stage.python("detector", "doctor", stage.device_key).strip().splitlines()[-1]


def benchmark(name: str, stage: Stage) -> str:
    """A benchmark fails if the two sides' results differ. No speed is required."""
    options, table = stage.options, stage.scratch / f"{name}.md"
    arguments = ["--device", options.device, "--output", table, *(_SHORT_FORMS[name].split() if options.short else [])]
    try:
        stage.python(f"benchmarks.{name}", *arguments)
    finally:
        if table.exists():  # the rows until a failure are worth having too
            stage.appendices.append(f"## benchmarks.{name}\n\n{table.read_text(encoding='utf-8').strip()}")
    return "the results agree with torchvision's; the table is below"


def gpu_tests(stage: Stage) -> str:
    results = stage.scratch / "pytest.xml"
    arguments = ["-m", "gpu", "-q", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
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
}
