"""run_model.py, in a Python that has only NumPy, Pillow and ONNX Runtime, against `predict` on the checkpoint."""

import ast
import json
import pickle
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import batched_nms
from torchvision.transforms.v2 import functional

import detector
from detector import UserError
from detector.deploy.comparison import exact_resized_size
from detector.deploy.runner_file import runner_source
from detector.portable import onnx_file, runner
from detector.portable.command_line import main
from detector.portable.detections import Detections
from detector.portable.masks import Masks
from detector.portable.pixels import resize_bilinear, resized_size
from tests.deploy.test_masks import model as mask_model  # noqa: F401

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
OLD_FILES = Path(__file__).parents[1] / "fixtures/onnx"  # of v1/best.pt, as each release exported it
CALLS = """
import importlib.util, pickle, sys
assert not any(map(importlib.util.find_spec, ["torch", "onnx", "detector"]))
from run_model import Detector
calls = pickle.load(sys.stdin.buffer)
pickle.dump([Detector(model, 1, **keys)(image) for model, image, keys in calls], sys.stdout.buffer)
"""


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """Runs Python in a folder, with the standard library and the three packages."""
    packages = tmp_path_factory.mktemp("packages")
    for name in ("numpy", "PIL", "onnxruntime"):
        package = Path(find_spec(name).origin).parent
        for path in (package, *package.parent.glob(f"{name.replace('PIL', 'pillow')}.libs")):
            (packages / path.name).symlink_to(path)

    def run(folder, *arguments, input=None):
        command, variables = [sys.executable, "-S", *arguments], {"PYTHONPATH": str(packages), "OMP_NUM_THREADS": "1"}
        return subprocess.run(command, cwd=folder, env=variables, input=input, capture_output=True)

    return run


@pytest.fixture
def run_model(bare_python):
    """Gives the results of the run_model.py in a folder for each (model, image, keys)."""

    def run(folder, calls):
        result = bare_python(folder, "-c", CALLS, input=pickle.dumps(calls))
        assert (result.returncode, result.stderr.decode()) == (0, "")
        return pickle.loads(result.stdout)

    return run


@pytest.fixture
def array(picture):
    return lambda *arguments: picture(*arguments).permute(1, 2, 0).numpy()


def assert_same(found, expected, pixels=0.02, score=1e-3):
    assert set(found) == set(expected) - {"path", "names"} and len(expected["boxes"]) > 0
    assert [found[name].dtype for name in ("boxes", "scores", "labels")] == [np.float32, np.float32, np.int64]
    assert (np.diff(found["scores"]) <= 0).all() and len(found["boxes"]) == len(expected["boxes"])
    order = torch.cdist(expected["boxes"], torch.from_numpy(found["boxes"])).argmin(1).numpy()
    for name, tolerance in (("boxes", pixels), ("scores", score), ("labels", 0)):
        np.testing.assert_allclose(found[name][order], expected[name], rtol=0, atol=tolerance, equal_nan=False)
    if "masks" in found:
        wanted = expected["masks"].numpy()
        assert found["masks"].dtype == bool and (found["masks"][order] != wanted).sum() < 0.002 * wanted.sum()


def images_of_every_kind(array, folder):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(array(0, 150, 200)).save(folder / "turned.jpg", exif=exif, quality=95)
    Image.fromarray(array(1, 600, 800)).save(folder / "large.jpg")  # it is decoded at a quarter of its size
    dim = array(2, 140, 130).max(2).astype(np.uint16) * 4 + 300
    Image.fromarray(dim).save(folder / "deep.png")
    translucent = np.dstack([array(3), np.full((128, 128), 240, np.uint8)])
    files = [folder / name for name in ("turned.jpg", "large.jpg", "deep.png")]
    assert resized_size(98, 147, 128, 213) != exact_resized_size(98, 147, 128, 213)
    arrays = [array(4, 98, 147), dim, translucent, array(5).max(2), array(6)[:, ::-1] / np.float32(255)]
    return [*files, str(files[0]), Image.fromarray(array(7)).convert("P"), *arrays]


@pytest.mark.slow
@pytest.mark.parametrize("batch", [False, True])
def test_any_image_gives_what_the_checkpoint_does(trained, onnx_export, run_model, array, tmp_path, batch):
    keys = {"contrast": "stretch"}
    path = detector.export(checkpoint=trained, format="onnx", batch=batch, model=keys, output=tmp_path)
    images = images_of_every_kind(array, tmp_path)
    for image, found in zip(images, run_model(tmp_path, [(path, image, {}) for image in images]), strict=True):
        assert_same(found, detector.predict(trained, image, device="cpu", **keys)[0])
        assert_same(found, detector.predict(path, image)[0], pixels=0, score=0)


@pytest.mark.slow
def test_tiles_give_what_the_checkpoint_does(trained, onnx_export, run_model, array, tmp_path):
    path = detector.export(checkpoint=trained, format="onnx", output=tmp_path)
    mosaic = np.concatenate([np.concatenate([array(3 * row + i) for i in range(3)], 1) for row in range(2)])
    # Tiles at their own size, shrunk, enlarged and not square; and a level that is antialiased.
    cases = [(mosaic, 128), (mosaic, 200), (array(0, 70, 150), 96), (array(1, 60, 50), 96)]
    calls = [(path, image, {"tile": tile, "score_threshold": 0.3}) for image, tile in cases]
    for (_, image, keys), found in zip(calls, run_model(tmp_path, calls), strict=True):
        assert_same(found, detector.predict(trained, image, device="cpu", **keys)[0], pixels=0.1, score=5e-3)


@pytest.mark.slow
def test_masks_as_arrays_and_from_the_command(mask_model, onnx_export, run_model, bare_python, array, tmp_path):  # noqa: F811
    path = detector.export(checkpoint=mask_model, format="onnx", output=tmp_path)
    Image.fromarray(array(1, 600, 800)).save(photo := tmp_path / "large.jpg")
    calls = [(path, photo, {}), (path, array(0, 100, 256), {"tile": 128}), (path, photo, {"score_threshold": 1})]
    *results, nothing = run_model(tmp_path, calls)
    for (_, image, keys), found in zip(calls, results):
        assert_same(found, detector.predict(mask_model, image, **keys)[0])
    assert nothing["masks"].shape == (0, 600, 800)
    printed = json.loads(bare_python(tmp_path, "run_model.py", "large.jpg", "--threads=1").stdout)
    assert np.array_equal(Masks.from_rle(printed["masks"], (600, 800)).numpy(), results[0]["masks"])
    assert printed["areas"] == results[0]["masks"].sum((1, 2)).tolist()


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_the_files_of_earlier_releases(release, trained, run_model, array, tmp_path):
    (tmp_path / "run_model.py").write_text(runner_source(), encoding="utf-8")
    path, mosaic = OLD_FILES / f"{release}.onnx", np.concatenate([array(0), array(1)], 1)
    calls = [(path, array(0, 98, 147), {}), (path, mosaic, {"tile": 128, "score_threshold": 0.5})]
    for (_, image, keys), found in zip(calls, run_model(tmp_path, calls), strict=True):
        assert_same(found, detector.predict(trained, image, device="cpu", **keys)[0])
        assert_same(found, detector.predict(path, image, **keys)[0], pixels=0, score=0)


def test_the_command(trained, bare_python, array, tmp_path):
    (tmp_path / "run_model.py").write_text(runner_source(), encoding="utf-8")
    shutil.copy(OLD_FILES / "0.2.onnx", tmp_path / "model.onnx")
    (photos := tmp_path / "фото/inner").mkdir(parents=True)
    Image.fromarray(array(1)).save(photos / "b.PNG")
    for name in ("a.jpg", "._b.png", "notes.txt"):
        (photos / name).write_text("no image")
    result = bare_python(photos, tmp_path / "run_model.py", "..", "--score-threshold=0.5")
    [expected], printed = detector.predict(trained, array(1), score_threshold=0.5), json.loads(result.stdout)
    assert result.returncode == 2 and result.stderr.count(b"Skipped") == 1 and b"a.jpg is not an image" in result.stderr
    assert Path(printed["path"]).name == "b.PNG" and printed["names"][0] == "triangle"
    for name in ("boxes", "scores", "labels"):
        np.testing.assert_allclose(printed[name], expected[name], atol=0.01)


def test_mistakes_are_named(tmp_path, capsys):
    path, blank = OLD_FILES / "0.2.onnx", np.zeros((9, 9, 3), np.uint8)
    for keys, image, message in [
        ({"score_threshold": 0.01}, blank, "Export it again"),
        ({"nms_iou": 0.3}, blank, "Export it again"),
        ({"tiles": 64}, blank, "no key tiles"),
        ({"tile": 0}, blank, "from 32 up"),
        ({"tile_overlap": 1}, blank, "0 to 0.9"),
        ({"contrast": "auto"}, blank, "stretch or fixed"),
        ({}, np.zeros((3, 9, 9), np.uint8), r"\[H, W, channels\]"),
        ({}, blank[None], r"\[H, W, channels\]"),
        ({}, blank[:0], "must hold"),
        ({}, blank.astype(int), "must hold"),
        ({}, blank + 255.0, "divide it by 255"),
        ({}, [blank], "not a list"),
        ({}, tmp_path / "absent.jpg", "absent.jpg cannot be read"),
    ]:
        with pytest.raises(UserError, match=message):
            runner.Detector(path, 1, **keys)(image)
    future = onnx.load(path)
    onnx.helper.set_model_props(future, {"format_version": "999"})
    onnx.save(future, tmp_path / "future.onnx")
    (tmp_path / "empty.onnx").touch()
    for name, message in (("future", "format version 999"), ("absent", "cannot open"), ("empty", "cannot open")):
        assert main([str(tmp_path / f"{name}.onnx"), "photo.jpg"]) == 2 and message in capsys.readouterr().err


def test_the_file_holds_the_package_as_it_is():
    statements = [node for node in ast.parse(runner_source()).body if ast.unparse(node).startswith("SOURCES[")]
    shipped = {node.targets[0].slice.value: node.value.value for node in statements}
    folder = Path(runner.__file__).parent
    assert len(shipped) == len(list(folder.rglob("*.py")))
    assert all((folder / f"{name.replace('.', '/')}.py").read_text("utf-8") == text for name, text in shipped.items())


def test_what_the_runner_restates_equals_the_original():
    size = onnx.helper.make_tensor_value_info("resized_size", onnx.TensorProto.INT64, [2])
    assert onnx.ModelProto(graph=onnx.GraphProto(input=[size])).SerializeToString() == onnx_file._RESIZED_SIZE_INPUT
    depths = onnx.ValueInfoProto(name="inner.depths")
    assert onnx.ModelProto(graph=onnx.GraphProto(output=[depths])).SerializeToString() == onnx_file._DEPTHS_OUTPUT
    assert onnx.NodeProto(output=[depths.name]).SerializeToString() == onnx_file._DEPTHS_AS_A_NODES_OUTPUT


@pytest.mark.parametrize("size, antialias", [((96, 60), False), ((200, 131), False), ((1, 1), False), ((30, 41), True)])
def test_a_tile_is_resized_as_in_training(size, antialias):
    pixels = np.random.default_rng(0).integers(0, 256, (150, 131, 3), np.uint8)
    expected = functional.resize(torch.from_numpy(pixels).permute(2, 0, 1), size, antialias=antialias).permute(1, 2, 0)
    errors = np.abs(resize_bilinear(pixels, *size, antialias).astype(int) - expected.numpy())
    assert errors.max() <= 1
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):  # elsewhere torchvision may round only once
        assert errors.mean() < 0.02


@pytest.mark.parametrize("across_classes", [False, True])
def test_the_merging_keeps_what_torchvisions_nms_does(across_classes):
    random = np.random.default_rng(0)
    corners, scores, labels = random.random((300, 2), "f") * 60, random.random(300, "f"), random.integers(1, 4, 300)
    boxes = np.concatenate([corners, corners + 5 + random.random((300, 2), "f") * 30], 1)
    best = batched_nms(*map(torch.from_numpy, (boxes, scores, labels * (not across_classes))), 0.4).numpy()
    kept = Detections(boxes, scores, labels).without_duplicates(0.4, across_classes)
    assert 20 < len(best) < 300 and np.array_equal(kept.boxes, boxes[best])
