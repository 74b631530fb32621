"""The sandbox's process. It imports PyTorch once and forks a worker for each socket that it is sent."""

import os
import pickle
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection

import pytest
import torch
import torchvision  # noqa: F401  (slow to import, so once for all workers)

import detector.ops.check.doctor  # noqa: F401
from detector.ops.cpu import widened
from tests.emulator import backends


def work(connection):
    connection.send(os.getpid())
    torch.set_num_threads(2)
    widened._HAS_NATIVE_BF16 = False  # it is our kernels that are under test here, not PyTorch's
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            return
        try:
            backend, function, arguments = pickle.loads(request)
            with getattr(backends, backend)():
                connection.send(("returned", function(**arguments)))
        except pytest.skip.Exception as skip:
            connection.send(("skipped", skip.msg))
        except (Exception, pytest.fail.Exception):
            connection.send(("raised", traceback.format_exc()))


def main():
    control = socket.socket(fileno=int(sys.argv[1]))
    # Compilers that a worker starts must not run under the sanitizer.
    del os.environ["LD_PRELOAD"]
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for stream in (1, 2):
                os.dup2(descriptors[1], stream)
            try:
                work(Connection(descriptors[0]))
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


if __name__ == "__main__":
    main()
