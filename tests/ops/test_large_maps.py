"""Offsets past 2^31 elements. An op on the last rows of a huge map must equal the same op on those rows alone.

Backward goes through the ops' launchers, because the ops themselves would clear and round gigabytes.
"""

import ctypes
import math
import mmap
import os
from importlib import import_module

import pytest
import torch

from detector.ops import deform_conv, deform_conv2d, roi_align, roi_pool
from detector.ops.backend import cpu
from tests.ops.support import assert_close, assert_equal, gradient_for, on, with_gradients

# In detector.ops these two names are the functions.
launch_roi_align = import_module("detector.ops.roi_align")._launch
launch_roi_pool = import_module("detector.ops.roi_pool")._launch
CHANNELS, WIDTH, TAIL = 64, 1024, 8  # 2^15 rows make 2^31 elements
HALF = torch.float16
TALL, MANY = (1, 2**15 + TAIL), (65, 512)
SHAPES = pytest.mark.parametrize(("batch", "height"), [TALL, MANY], ids=["tall", "many"])
KERNELS = on("cpu", "emulated", "cuda")


def huge_map(batch, height, dtype, device):
    """Zeros, channels-last. On the host the first 2^31 elements are one small block, mapped over and over."""
    shape = batch, height, WIDTH, CHANNELS
    size = math.prod(shape) * dtype.itemsize
    if device.type == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info(device)[0] < size + 2**28:
            pytest.skip("too little GPU memory for a map of 2^31 elements")
        return torch.zeros(shape, dtype=dtype, device=device).permute(0, 3, 1, 2)
    if not hasattr(os, "memfd_create"):
        pytest.skip("a map of 2^31 elements in little memory needs Linux")
    map_at = ctypes.CDLL(None).mmap
    map_at.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    map_at.restype = ctypes.c_void_p
    block, fixed = 8 << 20, 0x10  # MAP_FIXED
    with os.fdopen(os.memfd_create("map"), "r+b") as file:
        file.truncate(size)
        flat = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype)
        for address in range(flat.data_ptr(), flat.data_ptr() + 2**31 * dtype.itemsize, block):
            access = mmap.PROT_READ | mmap.PROT_WRITE
            assert map_at(address, block, access, mmap.MAP_SHARED | fixed, file.fileno(), 0) == address
    return flat.view(shape).permute(0, 3, 1, 2)


def tail_of(features):
    tail = features[-1:, :, -TAIL:]
    assert tail.storage_offset() >= 2**31
    return tail


def random_map(batch, height, device):
    """The huge map, and a copy of its tail."""
    torch.manual_seed(0)
    features = huge_map(batch, height, HALF, device)
    return features, tail_of(features).copy_(torch.randn(1, CHANNELS, TAIL, WIDTH)).clone()


def rois_in_tail(batch, height, device):
    """For the tail alone and for the huge map. Quarters of a pixel are exact in both."""
    rois = torch.tensor([[0, 3.25, 1.5, 9.25, 5.5], [0, 1010, 2, 1022, 6]], device=device)
    return rois, rois + rois.new_tensor([batch - 1, 0, height - TAIL, 0, height - TAIL])


@SHAPES
@KERNELS
def test_roi_align(device, batch, height):
    (features, tail), (near, far) = random_map(batch, height, device), rois_in_tail(batch, height, device)
    expected, expected_grad = with_gradients(lambda x: roi_align(x, near, 2, 1, 2, True), tail)
    assert_equal(roi_align(features, far, 2, 1, 2, True), expected)
    if cpu.launch is None:  # the emulator would take hours, since backward visits every pixel
        return
    del features
    grad_map = huge_map(batch, height, HALF, device)
    grad = gradient_for(expected).contiguous(memory_format=torch.channels_last)
    launch_roi_align("backward", [grad_map], grad, [1.0], far, None, 2, True)
    assert_close(tail_of(grad_map), expected_grad, HALF)


@SHAPES
@KERNELS
def test_roi_pool(device, batch, height):
    (features, tail), (near, far) = random_map(batch, height, device), rois_in_tail(batch, height, device)
    expected, expected_grad = with_gradients(lambda x: roi_pool(x, near, 2), tail)
    pooled, winners = torch.ops.detector.roi_pool(features, far, (2, 2), 1.0)
    assert_equal(pooled, expected)
    del features
    grad_map = huge_map(batch, height, torch.float32, device)
    launch_roi_pool("backward", grad_map, pooled.copy_(gradient_for(expected)), winners, far, scale=1.0)
    assert_close(tail_of(grad_map), expected_grad, HALF)


@SHAPES
@KERNELS
def test_deform_conv2d(device, batch, height):
    features, tail = random_map(batch, height, device)
    weight, stride = torch.eye(CHANNELS, device=device, dtype=HALF)[:, :, None, None], (height, WIDTH)
    near = torch.tensor([2.25, 1000.5], device=device).view(1, 2, 1, 1)
    far = near.repeat(batch, 1, 1, 1)
    far[:, 0] += height - TAIL
    expected, expected_grad, expected_grad_offset = with_gradients(
        lambda x, offset: deform_conv2d(x, offset, weight, stride=stride), tail, near
    )
    assert_equal(deform_conv2d(features, far, weight, stride=stride)[-1:], expected)
    plan = deform_conv._Columns(features, far, weight, None, stride, (0, 0), (1, 1))
    ((chunk, columns),) = plan.chunks()
    columns.copy_(gradient_for(expected).flatten())
    grad_map, grad_offset = huge_map(batch, height, torch.float32, device), torch.empty_like(far)
    plan.launch("backward", chunk, columns, grad_input=grad_map, grad_offset=grad_offset)
    assert_close(tail_of(grad_map), expected_grad, HALF)
    assert_equal(grad_offset[-1:], expected_grad_offset)
