"""Reading ahead in worker processes, which end with the run and report their errors briefly."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from importlib.machinery import ModuleSpec
from operator import length_hint
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from detector.errors import UserError
from detector.runtime.stop import STOP_SIGNALS
from detector.runtime.torch_private import end_workers, tree_map_only

Key = TypeVar("Key")
Item = TypeVar("Item")
_MAX_WORKERS = 12  # each holds two batches in shared memory, and a container may have fewer cores than it shows
_main_module_lock = threading.Lock()


class Prefetcher(Generic[Key, Item]):
    """`map(read, keys)`, computed ahead by `workers` processes, and with `pin` in pinned memory for the current GPU.

    It can be iterated many times. The workers start with the first pass, and stay until `close`.
    """

    def __init__(self, read: Callable[[Key], Item], keys: Iterable[Key], workers: int | None, pin: bool) -> None:
        if workers is None:
            workers = min(worker_count(for_gpu=pin), length_hint(keys, _MAX_WORKERS))
        self._loader = DataLoader(
            _Reader(read),
            batch_size=None,
            sampler=keys,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=pin,
            worker_init_fn=_prepare_worker,
            generator=torch.Generator(),  # or it would draw from the caller's
        )
        self._first_pass: Future[Any] | None = None  # its iterator owns the workers

    def __iter__(self) -> Iterator[Item]:
        if self._first_pass is not None:
            return _raising_errors(self._loader)
        # Off the main thread, DataLoader installs no signal handler, and Ctrl-C cannot leave it half started.
        gpu = torch.cuda.current_device() if self._loader.pin_memory else -1
        started: Future[Any] = Future()
        starter = threading.Thread(target=_start, args=(self._loader, gpu, started))
        self._first_pass = started
        starter.start()
        return _raising_errors(started.result())

    def close(self) -> None:
        if self._first_pass and self._loader.num_workers and not self._first_pass.exception():
            end_workers(self._first_pass.result())


@contextmanager
def prefetch(
    read: Callable[[Key], Item], keys: Iterable[Key], workers: int | None, pin: bool
) -> Iterator[Iterator[Item]]:
    """Make a single pass with a `Prefetcher`."""
    with closing(Prefetcher(read, keys, workers, pin)) as prefetcher:
        yield iter(prefetcher)


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worker_count(for_gpu: bool) -> int:
    """Choose by this rank's share of the cores. Driving a GPU needs one of them, and training on the CPU most."""
    share = core_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(_MAX_WORKERS, share - 1 if for_gpu else share // 4))


def _start(loader: DataLoader[Any], gpu: int, started: Future[Any]) -> None:
    if sys.platform != "win32":  # workers inherit this thread's mask, which covers them until `_prepare_worker`
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        torch.cuda.set_device(gpu)  # each thread has its own; -1 changes nothing
        with _main_script_hidden():
            iterator = iter(loader)
        started.set_result(iterator)
    except Exception as error:
        started.set_exception(error)


@contextmanager
def _main_script_hidden() -> Iterator[None]:
    """Keep workers from running the user's script, so that it needs no `if __name__ == "__main__"`.

    Under spawn and forkserver, multiprocessing runs the main module again in every child, unless the module's spec is
    named `__main__`. Our workers need nothing from it.
    """
    with _main_module_lock:
        main = sys.modules["__main__"]
        spec = getattr(main, "__spec__", None)
        main.__spec__ = ModuleSpec("__main__", None)
        try:
            yield
        finally:
            main.__spec__ = spec


class _Reader(Dataset[Any]):
    def __init__(self, read: Callable[[Any], Any]) -> None:
        self.read = read

    def __getitem__(self, key: Any) -> Any:
        try:
            return _shared(self.read(key)) if get_worker_info() else self.read(key)
        except UserError as error:
            return error  # raised in a worker, it would arrive with the traceback in its message


def _shared(item: Any) -> Any:
    """Move the item to shared memory. Left to the worker's queue, a failure would drop it and hang the run."""
    try:
        return tree_map_only(torch.Tensor, torch.Tensor.share_memory_, item)
    except RuntimeError as error:
        raise UserError(
            f"A loader worker found no shared memory: {error}\n"
            "Lower data.workers (0 needs none), or enlarge /dev/shm, as with `docker run --shm-size=8g`."
        ) from error


def _raising_errors(items: Iterable[Any]) -> Iterator[Any]:
    try:
        for item in items:
            if isinstance(item, UserError):
                raise item
            yield item
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker (pid"):
            raise
        raise UserError(f"{error}\nThe system may have ended it for lack of memory. Lower data.workers.") from error


def _prepare_worker(worker: int) -> None:
    """Leave stopping to the main process. Terminals and schedulers signal every process of a job."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """End this worker when the run is killed. PyTorch would watch the fork server, which may live on."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
