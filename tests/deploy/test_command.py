import copy
import shutil
import sys

import pytest
import torch

import detector
from detector import UserError
from detector.cli import main
from detector.deploy import export as command


@pytest.fixture(params=["safetensors", pytest.param("onnx", marks=pytest.mark.slow)])
def format(request):
    if request.param == "onnx":
        request.getfixturevalue("onnx_export")
    return request.param


def test_the_command_line(trained, format, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(trained, "лучший, (1).pt")
    main(["export", "checkpoint=лучший, (1).pt", f"format={format}", "dtype=fp16", "model.score_threshold=0.25"])
    [path] = tmp_path.glob("outputs/*/model.*")
    printed = capsys.readouterr().out
    assert path.name == f"model.{format}" and str(path.relative_to(tmp_path)) in printed
    assert path.stat().st_size < 0.7 * trained.stat().st_size
    assert "Compared with the checkpoint" in printed
    if format == "onnx":
        assert "DeformConv" in printed and "ONNX Runtime 1.25" in printed
    else:
        assert "detector.load" in printed and detector.load(path).config.score_threshold == 0.25


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_model_of_ones_own_is_left_as_it_was(untrained, export_model, dtype):
    model = untrained(norm="bn").to(dtype).train()
    before = copy.deepcopy(model)
    with torch.autocast("cpu", torch.bfloat16):
        stored = detector.load(export_model(model, "safetensors"))
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [module.training for module in model.modules()] == [module.training for module in before.modules()]
    torch.testing.assert_close(stored.state_dict(), before.float().state_dict(), rtol=0, atol=0)


def test_an_export_can_be_exported(trained, exported, format, tmp_path):
    source = shutil.move(exported(trained, "safetensors", "fp16"), tmp_path / "first.safetensors")
    assert exported(source, format).stat().st_size > 1.9 * source.stat().st_size


@pytest.mark.parametrize(
    "arguments, named",
    [
        ([], "checkpoint="),
        (["checkpoint=absent.pt"], "absent.pt"),
        (["checkpoint=best.pt", "format=tflite"], "onnx, pt2, safetensors"),
        (["checkpoint=best.pt", "batch=true"], "format=onnx"),
        (["checkpoint=best.pt", "format=pt2", "dtype=fp16"], "dtype=fp32"),
        (["checkpoint=best.pt", "dtype=bf16"], "fp16, fp32"),
        (["checkpoint=best.pt", "dtype=int8"], "format=onnx"),
        (["checkpoint=best.pt", "format=onnx", "dtype=int8"], "Set data.val="),
        (["checkpoint=best.pt", "format=onnx", "dtype=int8", "data.val=absent.json"], "absent.json"),
        (["checkpoint=best.pt", "model.fpn_channels=8"], "do not fit"),
        (["checkpoint=best.pt", "output=best.pt"], "output="),
    ],
)
def test_a_mistake_ends_with_status_2(trained, tmp_path, monkeypatch, capsys, arguments, named):
    monkeypatch.chdir(tmp_path)
    shutil.copy(trained, "best.pt")
    with pytest.raises(SystemExit, match="2"):
        main(["export", *arguments])
    assert named in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["best.pt"]


@pytest.mark.parametrize("through_a_link", [False, True])
def test_the_source_is_never_overwritten(trained, exported, tmp_path, through_a_link):
    source = exported(trained, "safetensors")
    before = source.read_bytes()
    (tmp_path / "link").symlink_to(source.parent)
    output = tmp_path / "link" if through_a_link else source.parent
    with pytest.raises(UserError, match="is an input of this command"):
        detector.export(checkpoint=source, dtype="fp16", output=output)
    assert source.read_bytes() == before


@pytest.mark.parametrize("package", ["onnx", "onnxruntime", "onnxscript"])
def test_a_missing_package_gets_the_install_command(trained, exported, tmp_path, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UserError, match=f"(?s)needs .*{package}.*pip install onnx onnxruntime onnxscript"):
        exported(trained, "onnx")
    assert not (tmp_path / "out").exists()
    assert exported(trained, "safetensors").is_file()


@pytest.mark.parametrize(
    "value, dtype, message",
    [
        (torch.nan, "fp32", "NaN .* first in roi_heads.stages.0.fc2.bias"),
        (7e4, "fp16", "roi_heads.stages.0.fc2.bias reaches 7e.04.*dtype=fp32"),
    ],
)
def test_a_weight_that_cannot_be_stored_is_named(altered, exported, tmp_path, format, value, dtype, message):
    path = altered({"roi_heads.stages.0.fc2.bias": lambda bias: bias.index_fill(0, torch.tensor(0), value)})
    with pytest.raises(UserError, match=message):
        exported(path, format, dtype)
    assert not (tmp_path / "out").exists()


def test_a_live_model_with_a_nan_is_not_exported(trained, tmp_path):
    model = detector.load(trained)
    model.roi_heads.stages[0].fc2.bias.data[0] = torch.nan
    with pytest.raises(UserError, match=r"roi_heads\.stages\.0\.fc2\.bias holds NaN"):
        detector.export(checkpoint=model, output=tmp_path)


def test_weights_beyond_what_onnx_holds(trained, exported, onnx_export, monkeypatch):
    monkeypatch.setattr(command, "_MAX_ONNX_BYTES", 400_000)
    with pytest.raises(UserError, match="format=safetensors"):
        exported(trained, "onnx")


@pytest.mark.parametrize("name", ["run_model.py", "model.onnx"])
def test_the_users_file_is_refused_before_any_work(trained, tmp_path, monkeypatch, name):
    (tmp_path / name).write_text("mine")
    monkeypatch.delattr(command, "_onnx_file")
    with pytest.raises(UserError, match=f"{name} is not from an earlier export"):
        detector.export(checkpoint=trained, format="onnx", output=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_second_export_to_one_folder_waits_its_turn(trained, tmp_path, monkeypatch):
    compare = command._compare

    def compare_beside_another(*arguments):
        with pytest.raises(UserError, match="another job is writing"):
            detector.export(checkpoint=trained, output=tmp_path)
        return compare(*arguments)

    monkeypatch.setattr(command, "_compare", compare_beside_another)
    size = detector.export(checkpoint=trained, output=tmp_path).stat().st_size
    assert detector.export(checkpoint=trained, dtype="fp16", output=tmp_path).stat().st_size < 0.6 * size


@pytest.mark.slow
def test_a_runner_that_does_not_work_is_not_shipped(trained, onnx_export, tmp_path, monkeypatch):
    monkeypatch.setattr("detector.deploy.runner_file._TAIL", "\nimport a_missing_package")
    with pytest.raises(UserError, match=r"run_model\.py cannot run it.*a_missing_package"):
        detector.export(checkpoint=trained, format="onnx", output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_caps_past_tensorrts_limit_are_named(run, trained, onnx_export):
    arguments = "export", f"checkpoint={trained}", "format=onnx", "batch=true"
    assert "TensorRT" not in run(*arguments)
    assert "export with model.test_candidates=3840, and" in run(*arguments, "model.test_candidates=3900")
