"""`make wheels`, without the downloads."""

import pytest

wheels = pytest.importorskip("scripts.wheels", reason="it needs Python 3.11")


def names(requirements):
    return set(map(wheels.package_name, requirements))


def test_it_asks_for_the_projects_requirements_that_the_machine_lacks():
    pip_list = ["Package Version", "------- -------", "PyYAML 6.0", "huggingface_hub==1.33.0", "tensorboard", ""]
    wanted = names(wheels.requirements(wheels.COME_WITH_PYTORCH | names(pip_list), onnx=False))
    assert {"hydra-core", "pycocotools", "hotcoco", "msgspec", "matplotlib", "pytest"} <= wanted
    assert not {"torch", "torchvision", "pyyaml", "huggingface-hub", "tensorboard", "onnx"} & wanted
    assert {"onnx", "onnxruntime"} <= names(wheels.requirements(set(), onnx=True))


def test_the_folder_keeps_one_version_of_what_is_lacking(tmp_path):
    downloaded, folder = tmp_path / "downloaded", tmp_path / "wheels"
    for path in (downloaded / "hydra_core-2-any.whl", downloaded / "numpy-2-any.whl", folder / "hydra_core-1-any.whl"):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert wheels.replace_wheels(downloaded, folder, {"numpy"}) == [folder / "hydra_core-2-any.whl"]
