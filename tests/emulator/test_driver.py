"""The stand-in driver refuses what a GPU refuses, and the real launcher satisfies it on any device and thread."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from detector.ops import roi_align
from detector.ops.backend import cuda
from detector.ops.backend.sources import pack_arguments
from tests.emulator import backends, sandbox
from tests.ops import test_match
from tests.ops.support import random_rois, with_gradients

pytestmark = pytest.mark.slow
REFUSALS = {
    "empty_grid": ({"grid": (0, 1, 1)}, "INVALID_VALUE"),
    "grid_y": ({"grid": (1, 65536, 1)}, "INVALID_VALUE"),
    "grid_z": ({"grid": (1, 1, 65536)}, "INVALID_VALUE"),
    "threads": ({"threads": 1025}, "INVALID_VALUE"),
    "launch_bounds": ({"threads": 2 * cuda.BLOCK}, "LAUNCH_OUT_OF_RESOURCES"),
    "shared_memory": ({"shared": 48 * 1024 + 1}, "INVALID_VALUE"),
    "struct_size": ({"missing_bytes": 8}, "INVALID_VALUE"),
    "no_context": ({"ordinal": None}, "INVALID_CONTEXT"),
    "another_context": ({"ordinal": 1}, "INVALID_HANDLE"),
    "another_devices_stream": ({"stream": backends.STREAM_BASE + 1}, "INVALID_HANDLE"),
}


def launch_by_hand(grid=(1, 1, 1), threads=cuda.BLOCK, shared=0, missing_bytes=0, ordinal=0, stream=0):
    with cuda._context(0):
        function = cuda._function("match", "match_assign", torch.float32, 1, 0)
    arguments = pack_arguments("match", {})
    struct, size = ctypes.create_string_buffer(arguments), ctypes.c_size_t(len(arguments) - missing_bytes)
    extra = (ctypes.c_void_p * 5)(1, ctypes.addressof(struct), 2, ctypes.addressof(size), None)
    call = "cuLaunchKernel", function, *grid, threads, 1, 1, shared, stream, 0, ctypes.addressof(extra)
    if ordinal is None:
        cuda._call(*call)
    else:
        with cuda._context(ordinal):
            cuda._call(*call)


@pytest.mark.parametrize(("mistake", "status"), REFUSALS.values(), ids=REFUSALS)
def test_the_driver_refuses(mistake, status):
    sandbox.run("emulated", launch_by_hand)
    with pytest.raises(sandbox.Failed, match=f"cuLaunchKernel failed: CUDA_ERROR_{status}"):
        sandbox.run("emulated", launch_by_hand, **mistake)


def match_on(ordinal):
    with backends.on_card(ordinal):
        test_match.test_thresholds_ties_and_rescue(torch.device("cpu"), torch.float32)
    return cuda._target(ordinal)


def test_each_card_gets_its_own_machine_code_and_an_unknown_one_gets_ptx():
    targets = [sandbox.run("emulated", match_on, ordinal=ordinal) for ordinal in range(3)]
    assert targets[:2] == ["sm_90", "sm_75"] and targets[2].startswith("compute_")


def pool():
    torch.manual_seed(0)
    rois = random_rois(40, 1, 3)
    backends.stand_in().emulator_seed(0)
    return with_gradients(lambda x: roi_align(x, rois, 3), torch.randn(1, 4, 3, 3))


def pool_with_and_without_a_context():
    def on_a_new_thread():
        assert int(cuda._call("cuCtxGetCurrent")) == 0
        found = pool()
        assert int(cuda._call("cuCtxGetCurrent")) == 0
        return found

    with cuda._context(1), ThreadPoolExecutor(1) as threads:
        expected = pool()
        assert int(cuda._call("cuCtxGetCurrent")) == int(cuda._primary_context(1))
        assert all(map(torch.equal, threads.submit(on_a_new_thread).result(), expected))


def test_the_launcher_brings_its_context_and_leaves_the_threads_own_as_it_was():
    sandbox.run("emulated", pool_with_and_without_a_context)


def test_a_grid_beyond_the_limit_is_refused_before_the_driver_sees_it():
    with pytest.raises(ValueError, match="too large for one launch"):
        cuda.launch("match", "match_assign", torch.float32, b"", torch.device("cuda"), 2**31 * cuda.BLOCK, 1)
