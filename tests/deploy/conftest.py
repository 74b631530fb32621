import os
import pickle
import sys
from dataclasses import replace

import filelock
import numpy as np
import pytest
import torch
from PIL import Image

import detector
from detector.config.inference import ExportConfig
from detector.datasets.shapes import generate_shapes
from detector.deploy.export import export
from detector.model.faster_rcnn import FasterRCNN
from detector.ops.backend.sources import fingerprint
from detector.weights.checkpoint import read_file


@pytest.fixture(scope="session")
def common_folder(tmp_path_factory):
    """One for all workers of a test run."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def trace_once(trained, common_folder):
    """Tracing is slow, so this `trace` does it once per architecture. A later model puts in the weights that differ."""
    for package in ("onnx", "onnxruntime", "onnxscript"):
        pytest.importorskip(package)
    from onnxscript import ir

    from detector.deploy import tracing

    def architecture_of(model):
        return replace(model.config, score_threshold=0), repr(model)

    unaltered = detector.load(trained)

    def trace(model, batch, real_trace=tracing.trace):
        architecture = architecture_of(model), batch
        file = common_folder / f"{fingerprint(repr(architecture).encode())}.trace"
        with filelock.FileLock(f"{file}.lock"):
            if not file.exists():
                traced = unaltered if architecture[0] == architecture_of(unaltered) else model
                proto = ir.to_proto(real_trace(traced, batch))
                file.write_bytes(pickle.dumps((proto, traced.state_dict(prefix="model."))))
        proto, traced_weights = pickle.loads(file.read_bytes())
        result = ir.from_proto(proto)
        for name, tensor in model.state_dict(prefix="model.").items():
            if name in result.graph.initializers and not torch.equal(tensor, traced_weights[name]):
                result.graph.initializers[name].const_value = ir.tensor(tensor.contiguous().numpy())
        return result

    return trace


@pytest.fixture
def onnx_export(trace_once, monkeypatch):
    monkeypatch.setattr("detector.deploy.tracing.trace", trace_once)


@pytest.fixture
def openvino(monkeypatch):
    """Compiles a file for the CPU in fp32."""
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # or importing it would report to its makers
    core = pytest.importorskip("openvino").Core()
    return lambda path: core.compile_model(str(path), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


@pytest.fixture(scope="session")
def picture(tmp_path_factory):
    """Gives one of eight pictures of shapes as uint8 [3, height, width]."""
    folder = tmp_path_factory.mktemp("shapes")
    generate_shapes(folder, train=0, val=8)
    paths = sorted((folder / "val").iterdir())

    def resized(number, height=128, width=128):
        with Image.open(paths[number]) as image:
            return torch.from_numpy(np.array(image.resize((width, height)))).permute(2, 0, 1).contiguous()

    return resized


@pytest.fixture
def exported(tmp_path):
    """Exports into `tmp_path / "out"`, and gives the file."""

    def run(checkpoint, format, dtype="fp32", **overrides):
        config = ExportConfig(str(checkpoint), format, dtype, str(tmp_path / "out"))
        return export(config, detector.load(checkpoint, **overrides), "fp16")

    return run


@pytest.fixture
def altered(trained, tmp_path):
    """Stores the trained checkpoint with other fields, or with each named weight put through a function."""

    def save(changes=(), **fields):
        checkpoint = read_file(trained)
        weights = checkpoint.weights | {
            name: change(checkpoint.weights[name]) for name, change in dict(changes).items()
        }
        replace(checkpoint, weights=weights, **fields).save(tmp_path / "altered.pt")
        return tmp_path / "altered.pt"

    return save


@pytest.fixture
def untrained(trained):
    """Builds a model of another architecture, with no bias, norm or offset left at its neutral start."""

    def build(parts=lambda config: {}, **keys):
        torch.manual_seed(0)
        config = replace(read_file(trained).config, **keys)
        model = FasterRCNN(config, ["a", "b"], **parts(config))
        for name, tensor in model.state_dict().items():
            if "conv_offset_mask" in name:
                tensor.normal_(0, 1 if tensor.dim() == 1 else 0.02)
            elif name.endswith(("bias", "running_mean")):
                tensor.normal_(0, 0.1)
            elif name.endswith("running_var"):
                tensor.uniform_(0.7, 2)
            elif tensor.dim() == 1:
                tensor.uniform_(0.3, 1)
            elif name.startswith("rpn.") or name.endswith(("classifier.weight", "regressor.weight")):
                tensor.mul_(4 if name.startswith("rpn.") else 30)  # so that scores do not tie and boxes move
        return model.eval()

    return build


@pytest.fixture
def export_model(tmp_path):
    """Exports a model that has no checkpoint."""
    return lambda model, format, dtype="fp32": export(ExportConfig(None, format, dtype, str(tmp_path)), model, "fp32")
