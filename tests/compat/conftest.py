import importlib
import importlib.util

import pytest
import torch

import detector.compat
from tests.ops.support import NEEDS_GPU


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    torch.manual_seed(0)
    cudnn = torch.backends.cudnn.conv
    before, cudnn.fp32_precision = cudnn.fp32_precision, "ieee"  # TF32 is too coarse for the comparisons
    yield torch.device(request.param)
    cudnn.fp32_precision = before


@pytest.fixture(scope="session")
def mmcv_ops():
    """`mmcv.ops` of mmcv-lite, on our kernels."""
    if importlib.util.find_spec("mmcv") is None:
        pytest.skip("mmcv-lite is not installed")
    detector.compat.install()
    return importlib.import_module("mmcv.ops")
