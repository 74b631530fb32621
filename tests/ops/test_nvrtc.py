"""What NVRTC makes of the CUDA kernels. None of this needs a GPU."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from detector.ops.backend import cuda
from detector.ops.backend.sources import DTYPES, KERNELS, BuildError
from tests.emulator import sandbox
from tests.emulator.build import VARIANTS, uncached

pytestmark = pytest.mark.slow
ARCHITECTURES = [75, 80, 86, 89, 90, 100, 120]
WIDE_VARIANTS = [variant for variant in VARIANTS if variant[2] > 1]
# The 16-byte loads and stores that one round of a kernel's channel loop needs for its features.
WIDE_ACCESSES = {
    "deform_conv_forward": (4, 1),
    "deform_conv_backward": (5, 1),
    "deform_conv_backward_exact": (5, 1),
    "deform_roi_pool_forward": (1, 1),
    "deform_roi_pool_backward": (2, 0),
    "deform_roi_pool_backward_exact": (2, 0),
    "bias_act_forward": (3, 1),
    "fold_forward": (1, 1),
    "fold_backward": (1, 1),
    "group_norm_sum": (2, 0),
    "group_norm_combine": (0, 0),
    "group_norm_apply": (5, 1),
    "roi_align_forward": (4, 1),
    "roi_align_backward": (4, 4),
    "roi_pool_backward_exact": (1, 0),
    "roi_pool_forward": (1, 1),
    "roi_pool_backward": (1, 0),
}


@pytest.fixture(autouse=True)
def nvrtc():
    sandbox.require_nvrtc()


def variants(chosen):
    ids = [f"{op}-{DTYPES[dtype]}-{pack}" for op, dtype, pack in chosen]
    return pytest.mark.parametrize(("op", "dtype", "pack"), chosen, ids=ids)


def compiled(op, dtype, pack, target, *options):
    return cuda.compile_kernels(op, dtype, pack, target, [*uncached(), *options])


def local_memory(log):
    """By kernel, the bytes of its stack frame, spill stores and spill loads."""
    reports = re.findall(r"properties for (\w+)\n.*?(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+)", log)
    return {kernel: [int(size) for size in sizes] for kernel, *sizes in reports}


def kernels_in_ptx(op, dtype, pack):
    entries = compiled(op, dtype, pack, "compute_75")[0].decode().split(".entry ")[1:]
    return {entry.partition("(")[0]: entry for entry in entries}


def widths(ptx, instruction):
    """In bytes, of each `ld` or `st` on global memory."""
    accesses = re.findall(rf"\b{instruction}\.global(?:\.nc|\.wb)?(?:\.v(\d))?\.[a-z](\d+)", ptx)
    return [int(count or 1) * int(bits) // 8 for count, bits in accesses]


@variants(VARIANTS)
def test_compiles_without_warnings_or_spills(op, dtype, pack):
    if missing := set(ARCHITECTURES) - set(cuda._call("nvrtcGetSupportedArchs")):
        pytest.skip(f"this NVRTC does not know {sorted(missing)}")
    kernels = re.findall(r"^KERNEL\((\w+)", (KERNELS / f"{op}.cu").read_text(), re.MULTILINE)
    architectures = ARCHITECTURES if dtype == torch.float16 else [75, 90]  # the kinds of atomics
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        builds = pool.map(lambda sm: compiled(op, dtype, pack, f"sm_{sm}", "--ptxas-options=-v"), architectures)
    for sm, (image, log) in zip(architectures, builds, strict=True):
        assert image.startswith(b"\x7fELF") and "warning" not in log, f"sm_{sm}: {log}"
        assert local_memory(log).keys() == set(kernels), f"sm_{sm}: {log}"
        if dtype != torch.float64:
            assert local_memory(log) == {kernel: [0, 0, 0] for kernel in kernels}, f"sm_{sm}"


def test_the_report_shows_spills_where_registers_are_short(monkeypatch):
    monkeypatch.setattr(cuda, "defines", lambda *_: ["-DSTORAGE=f32", "-DPACK=64", "-DBLOCK=512", "-DTEAM=8"])
    log = compiled("roi_pool", torch.float32, 64, "sm_75", "--ptxas-options=-v")[1]
    assert all(local_memory(log)["roi_pool_forward"])


@variants(WIDE_VARIANTS)
def test_channel_loops_load_and_store_16_bytes_at_a_time(op, dtype, pack):
    kernels = kernels_in_ptx(op, dtype, pack)
    assert kernels.keys() == {kernel for kernel in WIDE_ACCESSES if kernel.startswith(op)}
    for kernel, ptx in kernels.items():
        loads, stores = WIDE_ACCESSES[kernel]
        assert widths(ptx, "ld").count(16) >= loads and widths(ptx, "st").count(16) >= stores, kernel
    if op.startswith(("roi", "deform")):
        assert min(widths(kernels[f"{op}_forward"], "st")) >= min(16, 4 * pack)  # a pack of RoIPool's winners


@pytest.mark.parametrize("op", ["nms", "match", "box_iou_rotated"])
def test_iou_has_an_exact_division_and_no_fused_multiply_add(op):
    ptx = "".join(kernels_in_ptx(op, torch.float32, 1).values())
    assert "div.rn.f32" in ptx and "mul.rn.f32" in ptx
    assert not re.search(r"\b(fma\S*|mad\S*|mul)\.f32|\.ftz", ptx)  # the assembler may fuse a `mul` without `.rn`


@pytest.mark.parametrize("op", ["deform_conv", "deform_roi_pool", "roi_pool"])
def test_atomics_of_half_kernels_are_fp32(op):
    ptx = kernels_in_ptx(op, torch.float16, 8)[f"{op}_backward"]
    assert set(re.findall(r"\b(?:atom|red)\.\S*?(add\.\w+|cas\.\w+)", ptx)) == {"add.f32"}


def test_dcn_divides_in_32_bits_has_few_registers_and_adds_four_floats_at_once():
    ptx = compiled("deform_conv", torch.float16, 8, "compute_90")[0].decode()
    assert re.search(r"(div|rem)\.u32", ptx) and not re.search(r"(div|rem)\.[su]64", ptx)
    assert set(re.findall(r"\b(?:atom|red)\.\S*", ptx)) == {"atom.global.add.v4.f32", "atom.global.add.u64"}
    log = compiled("deform_conv", torch.float16, 8, "sm_90", "--ptxas-options=-v")[1]
    assert max(map(int, re.findall(r"Used (\d+) registers", log))) <= 64


def test_a_compile_error_comes_with_its_log():
    with pytest.raises(BuildError, match=r"(?s)cannot compile nms.cu for sm_75.*no_such_type"):
        compiled("nms", torch.float32, 1, "sm_75", "-DArithmetic=no_such_type<")
