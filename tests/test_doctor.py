import math
import re
import shutil
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

import detector
from detector.errors import UserError
from detector.ops.backend import cuda, sources
from detector.ops.backend.sources import KERNELS
from detector.ops.check import cases as problems
from detector.ops.check import doctor
from tests.emulator import sandbox
from tests.emulator.build import OPS
from tests.ops.support import NEEDS_GPU, TOLERANCES

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
CPU_OPS = sorted(path.stem for path in KERNELS.glob("*.cpp"))


def findings(printed):
    """The verdict for each op and dtype."""
    rows = [line.split() for line in printed.splitlines()]
    return {tuple(words[:2]): words[2] for words in rows if words and words[0] in (*CPU_OPS, *OPS)}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_prints_versions_and_passes_every_kernel(run, device):
    printed = run("doctor", f"device={device}")
    assert torch.__version__.partition("+")[0] in printed and "compiler" in printed
    assert f"amp-detector  {detector.__version__}" in printed
    builds = {(op, dtype) for op in sources.kernel_names(device) for dtype in ("f16", "f32")}
    assert findings(printed).keys() >= builds
    assert (("winograd", "f16") in findings(printed)) == (device == "cpu")
    assert set(findings(printed).values()) == {"ok"}
    assert "Every kernel agrees" in printed
    assert doctor.TOLERANCES == TOLERANCES


@pytest.mark.parametrize("amx", [False, True])
def test_the_bf16_gradient_is_checked_with_or_without_amx(monkeypatch, amx):
    monkeypatch.setattr("detector.ops.cpu.widened._HAS_NATIVE_BF16", amx)
    passed, finding = doctor._check("conv_gradient", torch.bfloat16, torch.device("cpu"))
    assert passed, finding


def crash(result):
    raise RuntimeError("illegal memory access")


def double_the_gradient(result):
    return 2 * result - result.detach()


def one_nan(result):
    result = result.clone()
    result[0, 0, 0, 0] = math.nan
    return result


@pytest.mark.parametrize(
    ("name", "op", "spoil"),
    [
        ("pyramid_roi_align", "roi_align", lambda result: result * 1.05),
        ("pyramid_roi_align", "roi_align", double_the_gradient),
        ("roi_pool", "roi_pool", one_nan),
        ("deform_conv2d", "deform_conv", crash),
        ("keep_mask", "nms", lambda keep: keep & (keep.cumsum(1) != 100)),
        ("match_boxes", "match", lambda matches: matches.clamp(min=-1)),
    ],
    ids=["result", "gradient", "nan", "crash", "one_box_lost", "nothing_ignored"],
)
def test_a_wrong_op_fails_alone_and_sets_the_exit_status(run, monkeypatch, name, op, spoil):
    right = getattr(problems, name)
    monkeypatch.setattr(problems, name, lambda *arguments, **named: spoil(right(*arguments, **named)))
    other = "roi_align" if op == "match" else "match"
    monkeypatch.setattr(doctor, "kernel_names", lambda kind: {x: sources.kernel_names(kind)[x] for x in (op, other)})
    printed = run("doctor", "device=cpu", status=1)
    assert {(key[0], verdict) for key, verdict in findings(printed).items()} == {(op, "FAILED"), (other, "ok")}
    assert "Do not train" in printed


def test_a_wrong_winograd_gradient_fails(monkeypatch):
    right = problems.winograd._weight_gradient
    monkeypatch.setattr(problems.winograd, "_weight_gradient", lambda *maps: right(*maps).flip(2))
    assert not doctor._check("winograd", torch.float32, CPU)[0]


@pytest.mark.parametrize("op", ["nms", "deform_conv"], ids=["new_kernel", "new_op"])
def test_a_kernel_in_the_sources_that_no_check_launches_is_named(run, monkeypatch, tmp_path, op):
    monkeypatch.delitem(problems.PROBLEMS, "deform_conv")
    sources.digest()  # of the real sources, from which the kernels are built
    for source in ("nms.h", f"{op}.cpp"):
        shutil.copy(KERNELS / source, tmp_path)
    with (tmp_path / f"{op}.cpp").open("a") as file:
        file.write(f"KERNEL({op}_new, NmsArgs) {{}}\n")
    monkeypatch.setattr(sources, "KERNELS", tmp_path)
    printed = run("doctor", "device=cpu", status=1)
    assert re.search(f"FAILED +no check launches .*{op}_new", printed) and "Every kernel agrees" not in printed


def test_a_missing_kernel_is_reported_and_not_called_right(run, monkeypatch):
    monkeypatch.setattr(doctor, "missing_reason", lambda *_: "no C++ compiler works")
    printed = run("doctor", "device=cpu")
    assert set(findings(printed).values()) == {"no"}
    assert "no C++ compiler works" in printed and "Some kernels are missing" in printed


def test_the_callers_settings_neither_count_nor_change(monkeypatch):
    gpu, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul

    def settings():
        precisions = gpu.fp32_precision, cpu.fp32_precision
        return *precisions, torch.are_deterministic_algorithms_enabled(), torch.is_autocast_enabled("cpu")

    seen, right = set(), problems.deform_conv2d
    monkeypatch.setattr(problems, "deform_conv2d", lambda *arguments: seen.add(settings()) or right(*arguments))
    random_state, before = torch.get_rng_state(), settings()
    gpu.fp32_precision, cpu.fp32_precision = "tf32", "bf16"
    torch.use_deterministic_algorithms(True)
    try:
        with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
            assert doctor.run_doctor(CPU)
            assert settings() == ("tf32", "bf16", True, True)
    finally:
        torch.use_deterministic_algorithms(False)
        gpu.fp32_precision, cpu.fp32_precision = before[:2]
    assert seen == {("ieee", "ieee", False, False)}
    assert torch.equal(torch.get_rng_state(), random_state)


@contextmanager
def card(name="Card A", check=doctor._check, ops=OPS):
    """PyTorch reports a GPU, and the check's tensors stay on the host. Yields the check, to count its calls."""
    with (
        patch.multiple(torch.cuda, get_device_name=lambda _: name, get_device_capability=lambda _: (9, 0)),
        patch.object(doctor, "kernel_names", lambda _: {op: sources.kernel_names("cuda")[op] for op in ops}),
        patch.object(doctor, "_check", side_effect=lambda op, dtype, _: check(op, dtype, CPU)) as counted,
    ):
        yield counted


def check_before_training(cache, kernels=KERNELS, ops=OPS):
    """The checks of a first and of a second run."""
    with (
        patch.object(cuda, "KERNELS", kernels),
        patch.object(doctor, "cache_folder", lambda: cache),
        card(ops=ops) as check,
    ):
        doctor.ensure_kernels_checked(CUDA)
        first = check.call_count
        doctor.ensure_kernels_checked(CUDA)
        return first, check.call_count - first


@pytest.mark.slow
def test_the_emulated_kernels_pass_before_the_first_training_and_are_not_checked_again(tmp_path):
    assert sandbox.run("emulated", check_before_training, cache=tmp_path) == (4 * len(OPS), 0)


@pytest.mark.slow
def test_a_wrong_cuda_kernel_stops_training_and_leaves_no_record(tmp_path):
    kernels = shutil.copytree(KERNELS, tmp_path / "kernels")
    source = kernels / "roi_align.cu"
    source.write_text(source.read_text().replace("weight_y * roi.sample_weight", "weight_y"))
    with pytest.raises(sandbox.Failed, match="UserError: The roi_align kernel fails its check in f16 on cuda:0"):
        sandbox.run_alone(
            "emulated", check_before_training, cache=tmp_path / "cache", kernels=kernels, ops=["roi_align"]
        )
    assert not (tmp_path / "cache").exists()


@pytest.fixture
def checks_run(monkeypatch, tmp_path):
    """For the record keeping alone: whether a start of training runs the checks, which give `verdict`."""
    monkeypatch.setenv("DETECTOR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(doctor, "missing_reason", lambda *_: None)
    monkeypatch.setattr(cuda, "nvrtc_version", lambda: (13, 0))
    monkeypatch.setattr(cuda, "driver_version", lambda: (13, 0))

    def checks_run(device=CUDA, name="Card A", verdict=True):
        with card(name, lambda *_: (verdict, "3.0e-01")) as check:
            doctor.ensure_kernels_checked(device)
        return check.called

    return checks_run


def test_other_sources_or_another_card_compiler_or_driver_are_checked_again(checks_run, monkeypatch):
    assert checks_run() and not checks_run()
    assert checks_run(name="Card B") and not checks_run()
    changes = [(doctor, "digest", "0" * 64), (cuda, "nvrtc_version", (13, 1)), (cuda, "driver_version", (13, 2))]
    for module, name, value in changes:
        monkeypatch.setattr(module, name, lambda value=value: value)
        assert checks_run() and not checks_run(), name


def test_a_failed_check_fails_every_time(checks_run):
    for _ in range(2):
        with pytest.raises(UserError, match=r"(?s)3.0e-01.*detector doctor device=cuda:0"):
            checks_run(verdict=False)


def test_the_check_repeats_where_it_cannot_be_recorded(checks_run, tmp_path):
    (tmp_path / "cache").touch()
    assert checks_run() and checks_run()


def test_nothing_is_checked_or_recorded_on_the_cpu_or_without_kernels(checks_run, monkeypatch, tmp_path):
    assert not checks_run(device=CPU)
    monkeypatch.setattr(doctor, "missing_reason", lambda *_: "NVRTC is missing")
    assert not checks_run() and not (tmp_path / "cache").exists()


@pytest.mark.slow
def test_training_stops_on_a_failed_check_before_its_first_step(run, quick, tmp_path):
    with patch("detector.training.run.ensure_kernels_checked", side_effect=UserError("The kernel fails")) as ensure:
        assert "The kernel fails" in run(*quick, "output=run", status=2)
    ensure.assert_called_once_with(CPU)
    assert not (tmp_path / "run" / "last.pt").exists()
