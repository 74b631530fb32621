"""Reading ahead in worker processes, which end with the run and report their errors briefly."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, get_worker_info

from detector.errors import UserError

Key = TypeVar("Key")
Item = TypeVar("Item")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def prefetch(read: Callable[[Key], Item], keys: Sequence[Key], workers: int, pin: bool) -> Iterator[Iterator[Item]]:
    """`map(read, keys)`, computed ahead by `workers` processes, and in pinned memory for a GPU."""
    loader = DataLoader(
        _Reader(read),
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=_prepare_worker,
    )
    items: Any = None
    try:
        with _signals_held() if workers else nullcontext():
            items = iter(loader)
        yield map(_raise_errors, items)
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker (pid"):
            raise
        raise UserError(
            f"{str(error).strip()}\nThe system may have ended it for lack of memory. Lower data.workers."
        ) from error
    finally:
        if workers and items is not None:
            items._shutdown_workers()
            for worker in items._workers:
                worker.kill()  # one that is stuck in a read has ignored the loader's SIGTERM


class _Reader(Dataset[Any]):
    def __init__(self, read: Callable[[Any], Any]) -> None:
        self.read = read

    def __getitem__(self, key: Any) -> Any:
        try:
            return _shared(self.read(key)) if get_worker_info() else self.read(key)
        except UserError as error:
            return error  # raised in a worker, it would arrive with the traceback in its message


def _shared(item: Any) -> Any:
    """The worker's queue would do this in a thread that drops the item on failure, and the reader would wait on."""
    try:
        return tree_map_only(Tensor, Tensor.share_memory_, item)
    except RuntimeError as error:
        raise UserError(
            f"A loader worker found no shared memory: {error}\n"
            "Lower data.workers (0 needs none), or enlarge /dev/shm, as with `docker run --shm-size=8g`."
        ) from error


def _raise_errors(item: Any) -> Any:
    if isinstance(item, UserError):
        raise item
    return item


@contextmanager
def _signals_held() -> Iterator[None]:
    """Until the block ends. Workers that start in it inherit the mask, which covers them until `_prepare_worker`."""
    received: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in _STOP_SIGNALS}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS) if sys.platform != "win32" else set()
    try:
        yield
    finally:
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def _prepare_worker(worker: int) -> None:
    """Terminals and schedulers signal every process of a job. The main one decides, and then ends its workers."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """PyTorch watches the system's parent, which may be a fork server that outlives a killed run."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
