"""Compiling the CPU kernels with the system's C++ compiler, and calling them."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
import warnings
from pathlib import Path

import torch

from detector.ops.backend.sources import DTYPES, KERNELS, BuildError, digest
from detector.runtime.paths import cache_folder

_FLAGS = ["-std=c++17", "-O3", "-shared", "-fPIC", "-pthread"]
_FLAGS += ["-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"]
_ARM = platform.machine().lower() in ("arm64", "aarch64")
_NATIVE = ["-mcpu=native"] if _ARM else ["-march=native", "-mprefer-vector-width=512"]
# Best first. On macOS a second OpenMP runtime beside PyTorch's would abort the process.
_OPTIONAL_FLAGS = [_NATIVE, []] if platform.system() == "Darwin" else [[*_NATIVE, "-fopenmp"], _NATIVE, []]
_lock = threading.Lock()


def launch(op: str, kernel: str, dtype: torch.dtype, arguments: bytes) -> None:
    aligned = (ctypes.c_int64 * (len(arguments) // 8)).from_buffer_copy(arguments)
    getattr(library(op, dtype), kernel)(aligned, torch.get_num_threads())


def library(op: str, dtype: torch.dtype) -> ctypes.CDLL:
    with _lock:
        return _load(op, dtype)


@functools.cache
def compiler() -> tuple[list[str], str]:
    """The command, which CXX may give, and its version."""
    command = shlex.split(os.environ.get("CXX") or next(filter(shutil.which, ("c++", "g++", "clang++")), "c++"))
    try:
        answer = subprocess.run([*command, "--version"], capture_output=True, text=True, errors="replace", check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(
            f"no C++ compiler works as '{shlex.join(command)}' (install g++ or clang, or set CXX)"
        ) from error
    return command, answer.stdout.partition("\n")[0]


@functools.cache
def _load(op: str, dtype: torch.dtype) -> ctypes.CDLL:
    command, version = compiler()
    command = [*command, *_FLAGS, f"-DSTORAGE={DTYPES[dtype]}"]
    key = repr((digest(), command, _OPTIONAL_FLAGS, version, _processor()))
    path = _writable_cache() / f"{op}-{DTYPES[dtype]}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    try:
        return ctypes.CDLL(str(path))
    except OSError:  # not built yet, or damaged
        pass
    try:
        _build(command, KERNELS / f"{op}.cpp", path)
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"{error} (set DETECTOR_CACHE to another folder)") from error


def _build(command: list[str], source: Path, path: Path) -> None:
    # Each process builds in its own folder and renames, so several ranks may do this at once.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        built = Path(folder, path.name)
        for optional in _OPTIONAL_FLAGS:
            arguments = [*command, *optional, str(source), "-o", str(built)]
            result = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
            if result.returncode == 0:
                built.replace(path)
                return
    raise BuildError(f"'{command[0]}' cannot compile {source.name}: {result.stderr.strip()[:600]}")


@functools.cache
def _writable_cache() -> Path:
    folder = cache_folder().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warnings.warn(
            f"Cannot write to {folder} ({error.strerror}), so the CPU kernels are compiled again in every run. "
            "Set DETECTOR_CACHE to a writable folder.",
            stacklevel=1,
        )
        return Path(_temporary_cache().name)
    return folder


@functools.cache
def _temporary_cache() -> tempfile.TemporaryDirectory[str]:
    """Held by the cache, so it lasts until the process ends."""
    return tempfile.TemporaryDirectory(prefix="amp-detector-")


def _processor() -> list[str]:
    """A cluster's nodes may share a home folder and not their instruction sets."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return [platform.machine(), platform.processor()]
    return sorted({line for line in lines if line.startswith(("model name", "flags", "Features", "CPU part"))})
