import os
from unittest.mock import patch

import pytest
import torch

from detector.runtime.prefetch import worker_count
from detector.training import timing, trainer


@pytest.mark.parametrize(
    ("wait", "device", "idle", "warned"),
    [(1.0, "cpu", True, 1), (0.1, "cpu", True, 0), (1.0, "cuda", True, 1), (1.0, "cuda", False, 0)],
)
def test_waiting_for_images_is_said_once_if_the_device_was_idle(monkeypatch, wait, device, idle, warned):
    clock = [0.0]

    def loader():
        for item in range(200):
            clock[0] += 100 if item == 0 else wait
            yield item

    monkeypatch.setattr(timing, "monotonic", lambda: clock[0])
    stopwatch = timing.Stopwatch()
    stopwatch.switch_to("steps")
    with patch.object(timing, "log") as log, patch("torch.cuda.current_stream") as stream:
        stream().query.return_value = idle
        items = stopwatch.waiting_for(loader(), lambda: trainer._is_idle(torch.device(device)), 3)
        for expected, item in zip(range(200), items, strict=True):
            clock[0] += 1
            assert item == expected
    assert ["data.workers=3" in call.args[0] for call in log.warning.call_args_list] == [True] * warned
    waited = 199 * wait if idle else 0
    expected = {"start_up": 100, "steps": 200 + 199 * wait - waited, "data": waited, "validation": 0, "saving": 0}
    assert stopwatch.seconds() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("cores", "ranks", "gpu", "cpu"), [(1, 1, 1, 1), (8, 1, 7, 2), (32, 8, 3, 1), (128, 1, 12, 12)]
)
def test_workers_follow_the_ranks_share_of_the_cores(monkeypatch, cores, ranks, gpu, cpu):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert (worker_count(for_gpu=True), worker_count(for_gpu=False)) == (gpu, cpu)
