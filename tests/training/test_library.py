"""`train` as a function in someone else's program."""

import json
import threading

import pytest
import torch

from detector.training.run import train


@pytest.fixture
def keys(shapes, tmp_path):
    model = {"backbone": "resnet10", "stem_channels": 4, "fpn_channels": 8, "head_channels": 16, "min_size": 64}
    model |= {"dcn_stages": [5], "train_proposals": 50, "test_proposals": 20, "roi_samples": 32}

    def keys(name, workers=0, **train):
        data = {"train": str(shapes / "train.json"), "workers": workers}
        train = {"steps": 4, "loss_scale": 16, **train}
        rest = {"weights": None, "device": "cpu", "output": str(tmp_path / name)}
        return {"model": model, "data": data, "train": train, **rest}

    return keys


def test_a_thread_with_workers_gives_the_same_run(keys, assert_same_run, tmp_path):
    runs = []
    with torch.inference_mode():
        runs.append(train(keys("main")))
    thread = threading.Thread(target=lambda: runs.append(train(keys("thread", workers=1))))
    thread.start()
    thread.join()
    first, second = runs
    assert (first.folder, first.best) == (tmp_path / "main", tmp_path / "main" / "best.pt")
    assert first.metrics == json.loads((first.folder / "metrics.json").read_text()) and first.metrics["step"] == 4
    assert_same_run(first.folder, second.folder)
