"""Choosing ONNX Runtime's provider. A GPU's is a stand-in here, which runs the file on the CPU."""

from pathlib import Path

import numpy as np
import pytest

import detector
from detector.portable.command_line import main
from detector.portable.runner import Detector

onnxruntime = pytest.importorskip("onnxruntime")
FILE, BLANK = Path(__file__).parents[1] / "fixtures/onnx/0.2.onnx", np.zeros((40, 40, 3), np.uint8)
CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"


@pytest.fixture
def gpu_package(monkeypatch):
    class Session(onnxruntime.InferenceSession):
        asked, has_card = None, True

        def __init__(self, content, options, providers, **keys):
            Session.asked = dict(providers)
            super().__init__(content, options, [CPU], **keys)

        def get_providers(self):
            return list(self.asked) if self.has_card else [CPU]

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    return Session


@pytest.mark.parametrize(
    "keys, first, card",
    [
        ({}, CUDA, "0"),
        ({"device": "cuda:1"}, CUDA, "1"),
        ({"device": "cpu"}, CPU, None),
        ({"provider": "TensorRT"}, TENSORRT, "0"),
        ({"provider": CPU}, CPU, None),
    ],
)
def test_cuda_is_the_default_where_it_is_installed(gpu_package, keys, first, card):
    detector.predict(FILE, BLANK, **keys)
    asked = gpu_package.asked
    assert (next(iter(asked)), asked[first].get("device_id")) == (first, card)
    assert CUDA not in asked or asked[CUDA]["use_tf32"] == "0"


def test_without_a_card_the_default_warns_and_a_chosen_provider_raises(gpu_package):
    gpu_package.has_card = False
    with pytest.warns(UserWarning, match="Running on the CPU"):
        assert "boxes" in Detector(FILE)(BLANK)
    with pytest.raises(detector.UserError, match=f"cannot start {CUDA}"):
        Detector(FILE, provider="cuda")


def test_a_provider_that_is_not_installed_is_named(monkeypatch, trained, capsys):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    assert main([str(FILE), "photo.jpg", "--provider=cuda"]) == 2 and "onnxruntime-gpu" in capsys.readouterr().err
    with pytest.raises(detector.UserError, match="onnxruntime-gpu"):
        detector.predict(FILE, BLANK, device="cuda")
    with pytest.raises(detector.UserError, match=r"is for checkpoint=FILE\.onnx"):
        detector.predict(trained, BLANK, provider="cpu")


@pytest.mark.gpu
@pytest.mark.skipif(CUDA not in onnxruntime.get_available_providers(), reason="needs onnxruntime-gpu and a GPU")
def test_cuda_finds_what_the_cpu_does(shapes):
    found, expected = (Detector(FILE, provider=name)(shapes / "val/00001.jpg") for name in ("cuda", "cpu"))
    np.testing.assert_allclose(found["boxes"], expected["boxes"], atol=0.05, equal_nan=False)
