"""Compiling the CPU kernels with the system's C++ compiler, and calling them."""

import ctypes
import functools
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import torch
from tqdm import tqdm

from detector.ops.backend.sources import DTYPES, KERNELS, BuildError, digest, fingerprint
from detector.runtime.log import log
from detector.runtime.paths import cache_folder

_FLAGS = ["-std=c++17", "-O3", "-shared", "-fPIC", "-pthread"]
_FLAGS += ["-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"]
_ARM = platform.machine().lower() in ("arm64", "aarch64")
_NATIVE = ["-mcpu=native"] if _ARM else ["-march=native", "-mprefer-vector-width=512"]
# Best first. On macOS a second OpenMP runtime beside PyTorch's would abort the process.
_OPTIONAL_FLAGS = [_NATIVE, []] if platform.system() == "Darwin" else [[*_NATIVE, "-fopenmp"], _NATIVE, []]
_WINDOWS = platform.system() == "Windows"
if _WINDOWS:  # Python does not look for MinGW's runtime on the PATH, and MinGW misaligns AVX vectors on the stack
    _OPTIONAL_FLAGS = [["-static"]]
_lock = threading.Lock()


def launch(op: str, kernel: str, dtype: torch.dtype, arguments: bytes) -> None:
    getattr(library(op, dtype), kernel)(arguments, torch.get_num_threads())  # Python aligns bytes to 16


def library(op: str, dtype: torch.dtype) -> ctypes.CDLL:
    with _lock:
        return _load(op, dtype)


@functools.cache
def compiler() -> tuple[list[str], str]:
    """Return the compiler's command, which CXX may give, and its version."""
    name = os.environ.get("CXX", "").strip() or next(filter(shutil.which, ("c++", "g++", "clang++")), "c++")
    try:
        command = _split_command(name)
        answer = subprocess.run([*command, "--version"], capture_output=True, text=True, errors="replace", check=True)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        advice = "install g++ or clang, or set CXX"
        if _WINDOWS:
            advice = "MSVC cannot compile the CPU kernels; use WSL, or set CXX to MinGW's g++"
        raise BuildError(f"no C++ compiler works as '{name}' ({advice})") from error
    return command, answer.stdout.partition("\n")[0]


def _split_command(text: str) -> list[str]:
    """Split a command such as `ccache g++` into words. The path of a program stays whole, even with spaces in it."""
    if shutil.which(text):
        return [text]
    if _WINDOWS:  # a backslash is no escape there
        return [word.strip('"') for word in shlex.split(text, posix=False)]
    return shlex.split(text)


@functools.cache
def _load(op: str, dtype: torch.dtype) -> ctypes.CDLL:
    command, version = compiler()
    command = [*command, *_FLAGS, f"-DSTORAGE={DTYPES[dtype]}"]
    inputs = repr((digest(), command, _OPTIONAL_FLAGS, version, _processor()))
    name, source = f"{op}-{DTYPES[dtype]}-{fingerprint(inputs.encode())}", KERNELS / f"{op}.cpp"
    cache = cache_folder().absolute()
    try:
        return ctypes.CDLL(str(_find_intact(cache, name) or _build(command, source, cache, name)))
    except OSError as error:
        cache_problem = error.strerror or "they do not load"
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            loaded = ctypes.CDLL(str(_build(command, source, Path(folder), name)))
    except OSError as error:
        raise BuildError(
            f"the kernels cannot be built and loaded in {cache} or in a temporary folder: {error} "
            "(set CXX to another compiler, or DETECTOR_CACHE to another folder)"
        ) from error
    _warn_once(f"Cannot keep the CPU kernels in {cache} ({cache_problem})")
    return loaded


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"{problem}, so every run compiles them. Set DETECTOR_CACHE to another folder.", stacklevel=1)


def _find_intact(folder: Path, name: str) -> Path | None:
    """Return a build whose file name ends in the hash of its bytes. Loading a truncated one would kill the process."""
    builds = folder.glob(f"{name}-*.so")
    return next((path for path in builds if path.stem.endswith(fingerprint(path.read_bytes()))), None)


def _build(command: list[str], source: Path, folder: Path, name: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    # Each process builds in its own folder and renames, so several ranks may do this at once.
    with tempfile.TemporaryDirectory(dir=folder) as workspace, _progress_line(name.rpartition("-")[0]):
        built = Path(workspace, f"{name}.so")
        for optional in _OPTIONAL_FLAGS:
            arguments = [*command, *optional, str(source), "-o", str(built)]
            result = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
            if result.returncode == 0:
                target = folder / f"{name}-{fingerprint(built.read_bytes())}.so"
                # Another rank may have loaded the same bytes, and Windows cannot replace a loaded library.
                return _find_intact(folder, name) or built.replace(target)
    raise BuildError(f"'{command[0]}' cannot compile {source.name}: {result.stderr.strip()[:600]}")


def _progress_line(kernel: str) -> tqdm:
    """Show on stderr what is being compiled. A terminal's line is erased afterwards. It is quiet if the logger is."""
    is_quiet = not log.isEnabledFor(logging.INFO) or os.environ.get("RANK", "0") != "0"
    text = f"Compiling the CPU kernel {kernel} for its first use..."
    if not is_quiet and not sys.stderr.isatty():
        tqdm.write(text, file=sys.stderr)
    return tqdm(desc=text, bar_format="{desc}", leave=False, disable=is_quiet or None)


def _processor() -> list[str]:
    """Return this processor's model and features. A cluster's nodes may share a cache but not instruction sets."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return [platform.machine(), platform.processor()]
    return sorted({line for line in lines if line.startswith(("model name", "flags", "Features", "CPU part"))})
