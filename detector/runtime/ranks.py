"""The processes of one torchrun job. Without torchrun there is one, and all of this is trivial.

They talk over gloo, on the host, so that agreeing on something never waits for a GPU. Only gradients use NCCL.
"""

import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import distributed

from detector.errors import TrainingFailed, UserError

Value = TypeVar("Value")


@contextmanager
def joined() -> Iterator[None]:
    """Connect the ranks for the length of the block, unless they already are."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or distributed.is_initialized():
        yield
        return
    store, index, size = next(distributed.rendezvous("env://"))
    attempt = distributed.PrefixStore(_name_attempt(store, index, size), store)
    distributed.init_process_group("gloo", store=attempt, rank=index, world_size=size)
    try:
        yield
    except RuntimeError as error:
        if not re.search("Connection (closed|reset) by peer|Broken pipe", str(error)):
            raise
        raise TrainingFailed("Stopped because another rank has ended.") from error
    # Not after an error: that would wait for ranks which may never come.
    distributed.barrier()
    distributed.destroy_process_group()


def _name_attempt(store: distributed.Store, index: int, size: int) -> str:
    """A new name, from rank 0. torchrun's store outlives a restart, with the addresses of the ranks that died.

    Its count of restarts cannot serve, because each node keeps its own.
    """
    own = uuid.uuid4().hex
    if index > 0:
        store.set(f"waiting/{index}", own)
        name = store.get(f"answer/{own}").decode()
        store.add(f"arrived/{name}", 1)
        return name
    while store.add(f"arrived/{own}", 0) < size - 1:
        for other in range(1, size):  # until it has started, this answers the rank that it replaces
            store.set("answer/" + store.get(f"waiting/{other}").decode(), own)
        time.sleep(0.05)
    return own


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def index() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def on_first(work: Callable[[], Value]) -> Value:
    """Run `work` on rank 0 alone. Every rank gets its result, or its UserError."""
    if count() == 1:
        return work()
    outcome: list[Any] = [None]
    if index() == 0:
        try:
            outcome[0] = work()
        except UserError as error:
            outcome[0] = error
    distributed.broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


def on_each(work: Callable[[], Value]) -> Value:
    """Run `work` on every rank. If it raises a UserError on one, it does on all."""
    try:
        result = work()
    except UserError:
        highest(1)
        raise
    if highest(0):
        raise UserError("Stopped because of another rank's error.")
    return result


def gather(value: Value) -> list[Value]:
    """Every rank's value on rank 0, and an empty list on the others."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count() if index() == 0 else []
    distributed.gather_object(value, values or None)
    return values


def highest(value: int) -> int:
    if count() == 1:
        return value
    shared = torch.tensor(value)
    distributed.all_reduce(shared, distributed.ReduceOp.MAX)
    return int(shared)


def mean(values: list[float]) -> list[float]:
    if count() == 1:
        return values
    shared = torch.tensor(values, dtype=torch.float64)
    distributed.all_reduce(shared)
    return (shared / count()).tolist()
