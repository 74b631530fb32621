"""Validation during training: its workers and its losses."""

import json
import multiprocessing
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image

import detector
from detector.runtime.prefetch import Prefetcher
from detector.training import validation


def test_its_workers_last_from_the_first_evaluation_to_the_end(run, quick, monkeypatch):
    validate, others, workers = validation.validate, set(multiprocessing.active_children()), []

    def recording(*arguments):
        found = validate(*arguments)
        workers.append(set(multiprocessing.active_children()) - others)
        return found

    monkeypatch.setattr(validation, "validate", recording)
    run(*quick, "data.workers=1", "train.steps=3", "train.eval_every=1")
    assert len(workers[0]) == 2 and workers == [workers[0]] * 3  # one is training's
    assert not set(multiprocessing.active_children()) - others


def test_a_kept_worker_starts_each_pass_afresh_and_its_death_is_named():
    others = set(multiprocessing.active_children())
    with closing(Prefetcher(abs, range(-9, 0), workers=1, pin=False)) as numbers:
        assert next(iter(numbers)) == 9
        assert list(numbers) == list(numbers) == list(range(9, 0, -1))
        [worker] = set(multiprocessing.active_children()) - others
        worker.kill()
        with pytest.raises(detector.UserError, match="lack of memory"):
            list(numbers)


def test_with_tiles_the_loss_is_that_of_the_tiles(trained, shapes, tmp_path, monkeypatch):
    content = json.loads((shapes / "val.json").read_text())
    wide = Image.new("RGB", (256, 128))
    boxes = []
    for number, left in ((1, 0), (2, 128)):
        wide.paste(Image.open(shapes / f"val/{number:05}.jpg"), (left, 0))
        own = [row for row in content["annotations"] if row["image_id"] == number]
        boxes.append([[x, y, x + w, y + h] for x, y, w, h in (row["bbox"] for row in own)])
        for row in own:
            row["bbox"][0] += left
    wide.save(tmp_path / "wide.png")
    content["images"] = [{"id": 1, "file_name": "wide.png"}]
    content["annotations"] = [row | {"image_id": 1} for row in content["annotations"] if row["image_id"] <= 2]
    (tmp_path / "wide.json").write_text(json.dumps(content))

    losses, seen = detector.FasterRCNN.losses, []

    def recording(model, batch):
        found = losses(model, batch)
        if not model.training:
            seen.append((batch, float(sum(found.values()))))
        return found

    monkeypatch.setattr(detector.FasterRCNN, "losses", recording)
    run = detector.train(
        experiment=None,
        weights=trained,
        model={"tile": 128, "tile_overlap": 0, "min_size": 128},
        data={"train": tmp_path / "wide.json", "val": tmp_path / "wide.json", "workers": 0},
        train={"steps": 1, "batch_size": 1, "val_loss": True},
        device="cpu",
        precision="fp32",
        output=tmp_path / "run",
    )
    batches, totals = zip(*seen[-3:])
    assert [batch.sizes.tolist() for batch in batches] == [[[128, 128]], [[128, 128]], [[128, 64]]]
    assert [batch.gt_boxes[batch.gt_labels > 0].tolist() for batch in batches[:2]] == boxes
    assert run.metrics["loss"] == pytest.approx(sum(totals) / 3)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_script_without_a_main_guard_runs_once(trained, shapes, tmp_path, method):
    (tmp_path / "script.py").write_text(f"""
import multiprocessing
import detector

print("the script begins", flush=True)
multiprocessing.set_start_method({method!r})
data = {{"train": {str(shapes / "train.json")!r}, "workers": 1}}
run = detector.train(experiment=None, weights={str(trained)!r}, data=data,
    train={{"steps": 2, "eval_every": 1}}, device="cpu")
assert run.metrics["step"] == 2 and run.metrics["AP50"] > 0.5 and __spec__ is None
""")
    variables = {**os.environ, "PYTHONPATH": str(Path(detector.__file__).parents[1])}
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("the script begins") == 1 and "Traceback" not in result.stderr
