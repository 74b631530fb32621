import threading
import time

import pytest
import torch

from detector.runtime import threads
from detector.runtime.threads import Threads

BOTH = pytest.mark.parametrize("in_turns", [False, True])


@BOTH
@pytest.mark.parametrize("pixels, most", [(1, 4), (50_000_000, 2), (65_000_000, 1)])
def test_results_come_in_order_and_few_images_are_under_way(in_turns, pixels, most):
    taken, under_way = [], []

    def work(number):
        time.sleep(0.002 * (number % 3))
        return number

    items = (taken.append(number) or number for number in range(20))
    for done, result in enumerate(Threads(3, 4, in_turns).map(work, items, lambda _: pixels)):
        assert result == done
        under_way.append(len(taken) - done)
    assert max(under_way) == most and len(under_way) == 20


@BOTH
def test_what_was_taken_is_finished_when_the_items_raise(in_turns):
    def items():
        yield from range(3)
        raise KeyError

    done = []
    with pytest.raises(KeyError):
        list(Threads(2, 5, in_turns).map(done.append, items(), lambda _: 1))
    assert sorted(done) == [0, 1, 2]


@pytest.mark.parametrize("in_turns, longest_wait, starts", [(False, 60, True), (True, 60, False), (True, 0.01, True)])
def test_work_starts_beside_the_caller_unless_it_waits_for_its_turn(monkeypatch, in_turns, longest_wait, starts):
    monkeypatch.setattr(threads, "_LONGEST_WAIT", longest_wait)
    started = threading.Event()

    def items():
        yield 0
        assert started.wait(30 if starts else 0.1) == starts

    list(Threads(2, 2, in_turns).map(lambda _: started.set(), items(), lambda _: 1))
    assert started.is_set()


def test_only_a_model_on_every_core_takes_turns(monkeypatch):
    monkeypatch.setattr(threads, "core_count", lambda: 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert Threads.beside(torch.device("cpu"), 1, None) == Threads(4, 4, in_turns=True)
    assert Threads.beside(torch.device("cuda"), 4, None) == Threads(1, 5, in_turns=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert Threads.beside(torch.device("cpu"), 1, 3) == Threads(3, 4, in_turns=False)
