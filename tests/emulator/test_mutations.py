"""The harness can fail: the ops' own tests run on kernels with one planted bug each."""

import shutil
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
import torchvision

from detector.ops import deform_conv2d
from detector.ops.backend import cpu, cuda
from detector.ops.backend.sources import KERNELS
from tests.emulator import sandbox
from tests.ops import test_deform_conv, test_fused_layers, test_large_maps, test_nms, test_roi_align, test_roi_pool
from tests.ops.support import assert_matches

pytestmark = pytest.mark.slow


def large_map(device, _):
    test_large_maps.test_deform_conv2d(device, *test_large_maps.TALL)


def deform_in_half(device, _):
    """Two rounds of a team, with packs that are dealt out again for the atomics."""
    torch.manual_seed(0)
    tensors = [torch.randn(shape).half() for shape in [(1, 128, 3, 4), (1, 18, 1, 2), (2, 128, 3, 3)]]
    assert_matches(deform_conv2d, torchvision.ops.deform_conv2d, tensors, torch.float16)


def many_rois(device, _):
    test_roi_align.test_more_rois_bins_and_channels_than_a_block_takes_at_once(device)


NMS = test_nms.test_matches_torchvision_around_the_edges_of_tiles_and_blocks
ALIGN = test_roi_align.test_random_shapes_and_layouts
DEFORM = test_deform_conv.test_zero_offsets_give_a_plain_convolution
NORM = test_fused_layers.test_group_norm
WILD_POOL = test_roi_pool.test_wild_rois_leave_the_others_alone_and_agree_with_the_reference
WRONG, DIED, OVERFLOW = "AssertionError", "The sandbox died", "AddressSanitizer: heap-buffer-overflow"
# The backend, the test, the file, its text and what replaces it, and the sign of the bug.
MUTANTS = {
    "barrier_after_loading_a_tile": ("emulated", NMS, "nms.cu", "__syncthreads();\n  if (index", "if (index", WRONG),
    "barrier_after_the_vote": ("emulated", NMS, "nms.cu", "votes;\n    __syncthreads();", "votes;", WRONG),
    "barrier_after_settling": (
        "emulated",
        NMS,
        "nms.cu",
        "__syncthreads();\n\n    u64 kept",
        "u64 kept",
        f"{WRONG}|{OVERFLOW}",
    ),
    "warp_barrier_before_reading": (
        "emulated",
        deform_in_half,
        "scatter.h",
        "[i];\n    __syncwarp(WHOLE_WARP);",
        "[i];",
        WRONG,
    ),
    "warp_barrier_before_reuse": (
        "emulated",
        deform_in_half,
        "scatter.h",
        "__syncwarp(WHOLE_WARP);\n    pack",
        "pack",
        WRONG,
    ),
    "barrier_after_locating": (
        "emulated",
        DEFORM,
        "deform_conv.cu",
        "__syncthreads();\n  return s",
        "return s",
        f"{WRONG}|{DIED}",
    ),
    "barrier_after_the_dots": (
        "emulated",
        deform_in_half,
        "deform_conv.cu",
        "__syncthreads();\n  unsigned",
        "unsigned",
        WRONG,
    ),
    "barrier_after_listing_rois": (
        "emulated",
        ALIGN,
        "roi_align.cu",
        "votes;\n    __syncthreads();",
        "votes;",
        f"{WRONG}|{DIED}",
    ),
    "barrier_before_the_next_rois": (
        "emulated",
        many_rois,
        "roi_align.cu",
        "__syncthreads();  //",
        "//",
        f"{WRONG}|{DIED}",
    ),
    "barrier_after_staging_sums": ("emulated", NORM, "group_norm.cu", "__syncthreads();", "", WRONG),
    "one_team_too_many": ("emulated", ALIGN, "roi_align.cu", "bin >= a.roi_count", "bin > a.roi_count", OVERFLOW),
    "one_box_too_few": ("emulated", NMS, "nms.cu", "i >= 0 &&", "i > 0 &&", WRONG),
    "one_row_too_many": ("sanitized", DEFORM, "deform_conv.h", "y < a.size[0]", "y <= a.size[0]", OVERFLOW),
    "offset_of_32_bits": ("emulated", large_map, "deform_conv.h", "i64 corners[4]", "int corners[4]", WRONG),
    "unclamped_cast": (
        "sanitized",
        WILD_POOL,
        "roi_pool.h",
        "clamp<A>(round(to * scale), -FAR, FAR)",
        "round(to * scale)",
        "outside the range",
    ),
}


def run_with_kernels(folder, test):
    with patch.object(cuda, "KERNELS", folder), patch.object(cpu, "KERNELS", folder):
        test(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize(("backend", "test", "file", "text", "bug", "sign"), MUTANTS.values(), ids=MUTANTS)
def test_a_planted_bug_is_caught(tmp_path, backend, test, file, text, bug, sign):
    folder = shutil.copytree(KERNELS, tmp_path / "kernels")
    sandbox.run(backend, run_with_kernels, folder=KERNELS, test=test)
    source = (folder / file).read_text()
    assert text in source
    (folder / file).write_text(source.replace(text, bug))
    with pytest.raises(sandbox.Failed, match=sign):
        sandbox.run_alone(backend, run_with_kernels, folder=folder, test=test)


def run_without_the_alignment_check():
    with patch.object(import_module("detector.ops.roi_align"), "widest_pack", lambda *_: 4):
        test_roi_align.check(torch.randn(1, 6, 4, 4), torch.tensor([[0.0, 0, 0, 3, 3]]), 2)


def test_a_misaligned_vector_is_caught():
    with pytest.raises(sandbox.Failed, match="misaligned address"):
        sandbox.run_alone("emulated", run_without_the_alignment_check)
