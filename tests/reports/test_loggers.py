"""`train.loggers`, on a local MLflow store and with W&B offline, and `on_evaluation`."""

import json
import sys
import threading
from pathlib import Path

import pytest

import detector
from detector.reports import loggers

ODD_NAMES = 'data.rename={circle: "../a (b)", square: "../a [b]", triangle: 魚}'


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    settings = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db", "MLFLOW_DISABLE_TELEMETRY": "true"}
    settings |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    settings |= {f"WANDB_{name}": str(tmp_path) for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def test_mlflow_gets_the_scalars_and_the_config_and_a_resumed_run_goes_on(run, quick, shapes):
    mlflow = pytest.importorskip("mlflow")
    keys = "train.loggers=[mlflow]", f"data.val={shapes / 'val.json'}", ODD_NAMES
    printed = run(*quick, *keys, "train.steps=2", "output=run") + run("train", "resume=run", "train.steps=4")
    client, metrics = mlflow.MlflowClient(), json.loads(Path("run/metrics.json").read_text())
    [logged] = client.search_runs([client.get_experiment_by_name("detector").experiment_id])
    assert "failed" not in printed and (logged.info.run_name, logged.info.status) == ("run", "FINISHED")
    assert (logged.data.params["train.steps"], logged.data.tags["resumed.train.steps"]) == ("2", "4")
    assert [one.step for one in client.get_metric_history(logged.info.run_id, "val/AP")] == [2, 4]
    assert logged.data.metrics["val/AP"] == metrics["AP"] and logged.data.metrics["train/loss"] > 0
    by_class = [name for name in logged.data.metrics if name.startswith("val_class_AP/")]
    assert len(by_class) == 3 and "val_class_AP/魚" in by_class


def test_wandb_gets_the_same_under_one_id(run, quick, shapes, tmp_path):
    wandb = pytest.importorskip("wandb")
    keys = "train.loggers=[wandb]", f"data.val={shapes / 'val.json'}", ODD_NAMES
    try:
        printed = run(*quick, *keys, "train.steps=2", "output=run") + run("train", "resume=run", "train.steps=4")
    finally:
        wandb.teardown()
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert "failed" not in printed and len({file.name for file in files}) == 1
    sent = b"".join(file.read_bytes() for file in files)
    assert all(name.encode() in sent for name in ("train/loss", "val/AP", "val_class_AP/魚", "train.batch_size"))
    assert b"Best AP" not in sent and not list(tmp_path.glob("wandb/*/files/requirements.txt"))


@pytest.mark.parametrize("name", ["mlflow", "wandb"])
def test_a_library_is_needed_only_with_the_key_and_then_before_any_work(run, quick, name, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, name, None)
    assert f"pip install {name}" in run(*quick, f"train.loggers=[{name}]", "data.train=absent", status=2)
    assert not list(tmp_path.iterdir())
    assert "loggers" not in run(*quick, "train.steps=1", "output=run")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize("fault", ["no store", "error", "no answer"])
def test_a_failing_logger_costs_one_warning(run, quick, fault, monkeypatch):
    mlflow, released = pytest.importorskip("mlflow"), threading.Event()
    log_batch = mlflow.MlflowClient.log_batch

    def failing(self, run_id, metrics=(), **others):
        if metrics and fault == "error":
            raise OSError("the disk is full")
        return released.wait() if metrics else log_batch(self, run_id, **others)

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", failing)
    monkeypatch.setattr(loggers, "_PATIENCE_SECONDS", 0.5)
    if fault == "no store":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", "unknown-scheme:store")
    printed = run(*quick, "train.loggers=[mlflow]", "output=run")
    released.set()
    assert printed.count("mlflow failed") == 1 and json.loads(Path("run/metrics.json").read_text())["step"] == 6


def test_on_evaluation_sees_saved_metrics_and_its_error_loses_nothing(shapes, tmp_path):
    steps, folder = [], tmp_path / "run"

    def watch(metrics):
        assert metrics == json.loads((folder / "metrics.json").read_text()) and (folder / "best.pt").exists()
        steps.append(metrics.pop("step"))
        if steps == [1, 2]:
            raise ZeroDivisionError

    model = {"preset": "tiny", "stem_channels": 4, "fpn_channels": 8, "head_channels": 16, "min_size": 64}
    keys = {"data": {"train": shapes / "train.json", "workers": 0}, "train": {"steps": 3, "eval_every": 1}}
    with pytest.raises(ZeroDivisionError):
        detector.train(model=model, **keys, device="cpu", output=folder, on_evaluation=watch)
    assert detector.train(resume=folder, on_evaluation=watch).metrics["step"] == 3 and steps == [1, 2, 3]
